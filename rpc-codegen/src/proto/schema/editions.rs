//! Lowers the features of an edition to the labels, types and options that prost goes by.
//!
//! The result is proto2, which can say all of it but that a field has no presence. Such a field
//! has `proto3_optional` set to false, which [`has_presence`] reads.

use std::collections::HashSet;

use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, UninterpretedOption,
};

use super::{File, Header, place};
use crate::Error;

/// The editions with their numbers. Their defaults are the same for all that reaches the wire.
const EDITIONS: [(&str, i32); 2] = [("2023", 1000), ("2024", 1001)];
const USE_ANOTHER: &str = "is not supported; use edition 2023 or 2024";

/// The features of `FeatureSet` that decide a field's form.
#[derive(Clone, Copy, Message)]
struct Features {
    #[prost(int32, optional, tag = 1)]
    field_presence: Option<i32>,
    #[prost(int32, optional, tag = 2)]
    enum_type: Option<i32>,
    #[prost(int32, optional, tag = 3)]
    repeated_field_encoding: Option<i32>,
    #[prost(int32, optional, tag = 5)]
    message_encoding: Option<i32>,
}

/// Each feature's default is 1: explicit presence, open enums, packed, prefixed by a length.
const DEFAULT: i32 = 1;
const IMPLICIT: i32 = 2;
const LEGACY_REQUIRED: i32 = 3;
const CLOSED: i32 = 2;
const EXPANDED: i32 = 2;
const DELIMITED: i32 = 2;

/// The number of the edition with this name.
pub(super) fn named(name: &str) -> Result<i32, String> {
    let found = EDITIONS.iter().find(|(known, _)| *known == name);
    found
        .map(|(_, number)| *number)
        .ok_or_else(|| format!("edition \"{name}\" {USE_ANOTHER}"))
}

pub(super) fn check_known(file: &File) -> Result<(), Error> {
    let cause = match (file.proto.syntax(), file.edition) {
        ("" | "proto2" | "proto3", _) => return Ok(()),
        ("editions", Some(number)) if EDITIONS.iter().any(|known| known.1 == number) => {
            return Ok(());
        }
        ("editions", Some(number)) => format!("the edition with the number {number} {USE_ANOTHER}"),
        ("editions", None) => {
            "`prost_types` has dropped this file's edition and features; use `compile_fds_file`"
                .into()
        }
        (syntax, _) => format!("unknown syntax '{syntax}'"),
    };
    Err(Error(format!("{}: {cause}", place(&file.proto, &[14]))))
}

/// Whether this import holds only the features of another language's generator.
pub(super) fn is_of_a_language(import: &str) -> bool {
    import.starts_with("google/protobuf/") && import.ends_with("_features.proto")
}

/// False for an option that concerns only another language, or only protoc's own checks.
pub(super) fn is_kept(option: &UninterpretedOption) -> bool {
    match &option.name[..] {
        [first, second, ..] if first.name_part == "features" && !first.is_extension => {
            let checks = ["enforce_naming_style", "default_symbol_visibility"];
            !second.is_extension && !checks.contains(&&*second.name_part)
        }
        [first, ..] => first.is_extension || first.name_part != "feature_support",
        [] => true,
    }
}

/// prost-reflect's descriptor.proto is older than editions, and has a value that then changed.
pub(super) fn update_features(file: &mut FileDescriptorProto) {
    let features = file
        .message_type
        .iter_mut()
        .filter(|m| m.name() == "FeatureSet");
    let values = features
        .flat_map(|m| &mut m.enum_type)
        .flat_map(|e| &mut e.value);
    values
        .filter(|value| value.name() == "NONE")
        .for_each(|value| value.number = Some(3));
}

/// Whether the field can be unset, as apart from having its default.
pub(in crate::proto) fn has_presence(field: &FieldDescriptor) -> bool {
    field.supports_presence() && field.field_descriptor_proto().proto3_optional != Some(false)
}

/// The file's descriptor with its syntax, and with no edition. `file` was linked as proto2.
pub(super) fn lower(file: &FileDescriptor, header: &Header) -> Result<FileDescriptorProto, Error> {
    let mut proto = file.file_descriptor_proto().clone();
    proto.syntax = header.syntax.clone().filter(|syntax| !syntax.is_empty());
    let from = match proto.syntax() {
        "editions" => Origin::Edition,
        "proto3" if has_like_names(&proto.message_type) => Origin::Proto3,
        _ => Origin::Understood,
    };
    let lowering = Lowering { file, from };
    lowering.features(&file.options(), &[8])?;
    for (message, proto) in file.messages().zip(&mut proto.message_type) {
        lowering.message(&message, proto)?;
    }
    if from != Origin::Understood {
        proto.syntax = None;
    }
    Ok(proto)
}

/// prost-reflect refuses `username` beside `user_name` in proto3, where protoc allows it.
fn has_like_names(messages: &[DescriptorProto]) -> bool {
    messages.iter().any(|message| {
        let names = message
            .field
            .iter()
            .map(|field| field.name().replace('_', "").to_lowercase());
        names.collect::<HashSet<_>>().len() < message.field.len()
            || has_like_names(&message.nested_type)
    })
}

/// What a file is lowered from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Edition,
    Proto3,
    /// It stays as it is.
    Understood,
}

struct Lowering<'a> {
    file: &'a FileDescriptor,
    from: Origin,
}

/// The features that are set among these options.
fn written(options: &DynamicMessage) -> Option<Features> {
    let features = options.get_field_by_name("features");
    let features = features.filter(|_| options.has_field_by_name("features"))?;
    features.as_message()?.transcode_to().ok()
}

/// An item's features, or else its file's. Nothing between the two can set these.
fn inherited(
    own: Option<Features>,
    file: &FileDescriptor,
) -> impl Fn(fn(Features) -> Option<i32>) -> i32 {
    let outer = written(&file.options());
    move |feature| {
        own.and_then(feature)
            .or(outer.and_then(feature))
            .unwrap_or(DEFAULT)
    }
}

impl Lowering<'_> {
    fn error(&self, path: &[i32], cause: &str) -> Error {
        Error(format!(
            "{}: {cause}",
            place(self.file.file_descriptor_proto(), path)
        ))
    }

    /// The features of the item at `path`, if all of them can be honoured.
    fn features(&self, options: &DynamicMessage, path: &[i32]) -> Result<Option<Features>, Error> {
        let Some(features) = written(options) else {
            return Ok(None);
        };
        let highest = [
            ("field_presence", features.field_presence, LEGACY_REQUIRED),
            ("enum_type", features.enum_type, CLOSED),
            (
                "repeated_field_encoding",
                features.repeated_field_encoding,
                EXPANDED,
            ),
            ("message_encoding", features.message_encoding, DELIMITED),
        ];
        let unknown = (highest.iter())
            .find(|(_, value, most)| !(1..=*most).contains(&value.unwrap_or(DEFAULT)));
        match unknown {
            _ if self.from != Origin::Edition => Err(self.error(
                path,
                "features need `edition = \"2023\";` in place of `syntax`",
            )),
            Some((name, ..)) => Err(self.error(
                path,
                &format!("this value of `features.{name}` is not supported"),
            )),
            None => Ok(Some(features)),
        }
    }

    fn message(
        &self,
        message: &MessageDescriptor,
        proto: &mut DescriptorProto,
    ) -> Result<(), Error> {
        if message.is_map_entry() {
            return Ok(());
        }
        let holders = message
            .oneofs()
            .map(|oneof| (oneof.options(), oneof.path().to_vec()));
        for (options, path) in holders.chain([(message.options(), message.path().to_vec())]) {
            if self
                .features(&options, &path)?
                .is_some_and(|features| features.encoded_len() > 0)
            {
                return Err(self.error(&path, "set this feature on a field, an enum or the file"));
            }
        }
        for proto in &mut proto.field {
            if let Some(field) = message.get_field(proto.number() as u32) {
                self.field(&field, proto)?;
            }
        }
        let mut children = message.child_messages().zip(&mut proto.nested_type);
        children.try_for_each(|(child, proto)| self.message(&child, proto))
    }

    fn field(
        &self,
        field: &FieldDescriptor,
        proto: &mut FieldDescriptorProto,
    ) -> Result<(), Error> {
        let own = self.features(&field.options(), field.path())?;
        proto.proto3_optional.take_if(|optional| !*optional);
        if self.from == Origin::Understood || field.is_map() {
            return Ok(());
        }
        let feature = inherited(own, self.file);
        let is_message = field.kind().as_message().is_some();
        if is_message && feature(|f| f.message_encoding) == DELIMITED {
            proto.set_type(Type::Group);
        }
        if field.is_list() {
            let packed = &mut proto.options.get_or_insert_default().packed;
            if packed.is_some() && self.from == Origin::Edition {
                let cause = "an edition has no `packed`; use `features.repeated_field_encoding`";
                return Err(self.error(field.path(), cause));
            }
            packed.get_or_insert(feature(|f| f.repeated_field_encoding) != EXPANDED);
            return Ok(());
        } else if field.containing_oneof().is_some() {
            return Ok(());
        }
        let presence = match self.from {
            Origin::Proto3 => IMPLICIT,
            _ => feature(|f| f.field_presence),
        };
        if presence == LEGACY_REQUIRED {
            proto.set_label(Label::Required);
        } else if presence == IMPLICIT && !is_message {
            if proto.default_value.is_some() || defaults_to_nonzero(&field.kind()) {
                let cause = "a field with implicit presence must default to zero; set `features.field_presence = EXPLICIT` on it";
                return Err(self.error(field.path(), cause));
            }
            proto.proto3_optional = Some(false);
        }
        Ok(())
    }
}

fn defaults_to_nonzero(kind: &Kind) -> bool {
    kind.as_enum()
        .is_some_and(|values| values.default_value().number() != 0)
}
