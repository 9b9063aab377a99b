//! Keeps prost-build and prost's derives from the valid schemas that they get wrong.

use std::collections::HashSet;

use prost_reflect::{
    Cardinality, DescriptorPool, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor,
};
use prost_types::{DescriptorProto, FileDescriptorProto};

use super::builder::Options;
use super::schema::{has_presence, place};
use super::{docs, selects};
use crate::Error;

/// What descriptor.proto has gained since `prost_types` took its copy.
const NOT_IN_PROST_TYPES: [&str; 10] = [
    ".google.protobuf.Edition",
    ".google.protobuf.ExtensionRangeOptions.Declaration",
    ".google.protobuf.ExtensionRangeOptions.VerificationState",
    ".google.protobuf.FeatureSet",
    ".google.protobuf.FeatureSetDefaults",
    ".google.protobuf.FieldOptions.EditionDefault",
    ".google.protobuf.FieldOptions.FeatureSupport",
    ".google.protobuf.FieldOptions.OptionRetention",
    ".google.protobuf.FieldOptions.OptionTargetType",
    ".google.protobuf.GeneratedCodeInfo.Annotation.Semantic",
];

/// Refuses a message whose code would not compile, or would overflow the stack.
pub(super) fn check(pool: &DescriptorPool, options: &Options) -> Result<(), Error> {
    for message in pool
        .all_messages()
        .filter(|m| !options.is_extern(m.full_name()))
    {
        let file = message.parent_file();
        let error = |path: &[i32], cause: String| {
            Err(Error(format!(
                "{}: {cause}",
                place(file.file_descriptor_proto(), path)
            )))
        };
        let names = message
            .descriptor_proto()
            .field
            .iter()
            .map(|field| (field.name(), field.number()));
        if message.is_map_entry() && !names.eq([("key", 1), ("value", 2)]) {
            return error(
                message.path(),
                format!(
                    "`{}` is no entry of a map; write `map<K, V>`",
                    message.full_name()
                ),
            );
        }
        for field in message.fields() {
            let is_required =
                |field: &FieldDescriptor| field.cardinality() == Cardinality::Required;
            let ty = field
                .field_descriptor_proto()
                .type_name()
                .trim_start_matches('.');
            let cause = if is_recursive(&field, is_required) {
                format!(
                    "`{}` requires another of itself, so none can be made; make `{}` optional",
                    message.full_name(),
                    field.name()
                )
            } else if !options.compile_well_known_types
                && NOT_IN_PROST_TYPES.iter().any(|path| selects(path, ty))
            {
                format!(
                    "`prost_types` lacks `{ty}`; use a build script with `compile_well_known_types(true)`"
                )
            } else {
                continue;
            };
            return error(field.path(), cause);
        }
    }
    Ok(())
}

/// Whether `field` leads back to its own message, by fields that are all `followed`.
fn is_recursive(field: &FieldDescriptor, followed: fn(&FieldDescriptor) -> bool) -> bool {
    let (mut pending, mut seen) = (vec![field.clone()], HashSet::new());
    while let Some(next) = pending.pop() {
        match next.kind() {
            _ if !followed(&next) => {}
            Kind::Message(message) if message == *field.parent_message() => return true,
            Kind::Message(message) if seen.insert(message.full_name().to_owned()) => {
                pending.extend(message.fields());
            }
            _ => {}
        }
    }
    false
}

/// The paths of the fields to put in a `Box`. Given a wider path, prost-build would box scalars too,
/// and it does not see that a group may hold its own message.
pub(super) fn boxed(pool: &DescriptorPool, options: &Options) -> Result<Vec<String>, Error> {
    let is_singular = |field: &FieldDescriptor| field.cardinality() != Cardinality::Repeated;
    let (mut paths, mut unused) = (Vec::new(), HashSet::<&String>::from_iter(&options.boxed));
    for message in pool
        .all_messages()
        .filter(|message| !message.is_map_entry())
    {
        for field in message
            .fields()
            .filter(|field| field.kind().as_message().is_some())
        {
            let in_oneof = (field.containing_oneof())
                .map(|oneof| format!("{}.{}", oneof.full_name(), field.name()));
            let names: Vec<_> = in_oneof
                .into_iter()
                .chain([field.full_name().into()])
                .collect();
            let selected = |path: &String| names.iter().any(|name| selects(path, name));
            unused.retain(|path| !selected(path));
            if options.boxed.iter().any(selected)
                || (field.is_group() && is_recursive(&field, is_singular))
            {
                paths.extend(names.iter().map(|name| format!(".{name}")));
            }
        }
    }
    let fields = pool
        .all_messages()
        .flat_map(|message| message.fields().collect::<Vec<_>>());
    for field in fields {
        if let Some(path) = unused.iter().find(|path| {
            path.rsplit('.').next() == Some(field.name()) && selects(path, field.full_name())
        }) {
            return Err(Error(format!(
                "`boxed` was given `{path}`, but `{}` is not a message",
                field.full_name()
            )));
        }
    }
    Ok(paths)
}

/// The descriptor to hand to prost-build.
pub(super) fn descriptor(file: &FileDescriptor) -> FileDescriptorProto {
    let mut proto = file.file_descriptor_proto().clone();
    proto.source_code_info = Some(docs::source_info(file));
    // prost-build takes fields with no presence only from proto3, and all else from either syntax.
    proto.syntax = Some("proto3".into());
    proto.package.take_if(|package| package.is_empty());
    for (message, proto) in file.messages().zip(&mut proto.message_type) {
        repair(&message, proto);
    }
    proto
}

fn repair(message: &MessageDescriptor, proto: &mut DescriptorProto) {
    for proto in &mut proto.field {
        let Some(field) = message.get_field(proto.number() as u32) else {
            continue;
        };
        if field.is_list() {
            proto.options.get_or_insert_default().packed = Some(field.is_packed());
        } else if field.cardinality() == Cardinality::Optional && field.containing_oneof().is_none()
        {
            proto.proto3_optional = Some(has_presence(&field));
        }
        if let Some(default) = &mut proto.default_value {
            *default = first_name(&field).unwrap_or_else(|| default.clone());
        }
    }
    for (child, proto) in message.child_messages().zip(&mut proto.nested_type) {
        repair(&child, proto);
    }
}

/// The first name of an enum field's default, since prost has no variant for an alias.
fn first_name(field: &FieldDescriptor) -> Option<String> {
    let (kind, number) = (field.kind(), field.default_value().as_enum_number());
    let mut values = kind.as_enum()?.enum_descriptor_proto().value.iter();
    values.find(|value| value.number == number)?.name.clone()
}

/// Repairs a line of prost-build's text. `is_enum_map` is kept from one line to the next.
pub(super) fn line(line: &str, is_enum_map: &mut bool) -> String {
    let code = line.trim_start();
    if code.starts_with("#[prost(") {
        *is_enum_map = code.contains(", enumeration(");
        // The derived `Debug` has local types of these names, which would hide an enum's.
        let locals = [
            "Inner",
            "KeyWrapper",
            "MapWrapper",
            "ScalarWrapper",
            "ValueWrapper",
        ];
        let forms = [("enumeration = \"", '"'), ("enumeration(", ')')];
        let hidden = forms.iter().find_map(|(before, after)| {
            let (start, rest) = line.split_once(before)?;
            locals
                .contains(&rest.split_once(*after)?.0)
                .then(|| format!("{start}{before}self::{rest}"))
        });
        return hidden.unwrap_or_else(|| line.into());
    }
    // The derive panics at a map of enums named `r#type`, so it becomes `type_`.
    match *is_enum_map && code.starts_with("pub r#") {
        true => line.replacen("r#", "", 1).replacen(':', "_:", 1),
        false => line.into(),
    }
}
