//! An index of a descriptor set, for reflection. It keeps each file as it came, where prost-reflect
//! would refuse one that has an edition.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use prost::{DecodeError, Message};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
};

/// Its maps give the position of a file.
#[derive(Default)]
pub(super) struct Descriptors {
    /// Each file, encoded, with the names of its imports.
    files: Vec<(Bytes, Vec<String>)>,
    pub(super) names: HashMap<String, usize>,
    pub(super) symbols: HashMap<String, usize>,
    /// For every message, its extensions by number.
    pub(super) extensions: HashMap<String, BTreeMap<i32, usize>>,
}

impl Descriptors {
    pub(super) fn decode(set: &'static [u8]) -> Result<Self, DecodeError> {
        #[derive(Message)]
        struct Set {
            #[prost(bytes = "bytes", repeated, tag = 1)]
            files: Vec<Bytes>,
        }

        let mut index = Self::default();
        for encoded in Set::decode(Bytes::from_static(set))?.files {
            let file = FileDescriptorProto::decode(encoded.clone())?;
            index.names.insert(file.name().into(), index.files.len());
            index.scope(
                file.package(),
                &file.message_type,
                &file.enum_type,
                &file.extension,
            );
            for service in &file.service {
                let methods = service.method.iter().map(|method| method.name());
                index.define(file.package(), service.name(), methods);
            }
            index.files.push((encoded, file.dependency));
        }
        Ok(index)
    }

    /// The file, and then all that it imports, encoded.
    pub(super) fn with_imports(&self, file: usize) -> Vec<Vec<u8>> {
        let (mut all, mut seen, mut waiting) = (Vec::new(), HashSet::new(), vec![file]);
        while let Some(file) = waiting.pop() {
            if seen.insert(file) {
                let (encoded, imports) = &self.files[file];
                all.push(encoded.to_vec());
                waiting.extend(imports.iter().filter_map(|name| self.names.get(name)));
            }
        }
        all
    }

    /// Notes an item of the next file with its members, and gives its full name.
    fn define<'a>(
        &mut self,
        scope: &str,
        name: &str,
        members: impl IntoIterator<Item = &'a str>,
    ) -> String {
        let full = format!("{scope}.{name}").trim_start_matches('.').to_owned();
        let members = members.into_iter().map(|member| format!("{full}.{member}"));
        let file = self.files.len();
        (self.symbols).extend(members.chain([full.clone()]).map(|symbol| (symbol, file)));
        full
    }

    fn scope(
        &mut self,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
        extensions: &[FieldDescriptorProto],
    ) {
        for message in messages {
            let name = self.define(
                scope,
                message.name(),
                message.field.iter().map(|f| f.name()),
            );
            self.scope(
                &name,
                &message.nested_type,
                &message.enum_type,
                &message.extension,
            );
            self.extensions.entry(name).or_default();
        }
        for values in enums {
            self.define(scope, values.name(), values.value.iter().map(|v| v.name()));
        }
        for field in extensions {
            self.define(scope, field.name(), []);
            let extended = self
                .extensions
                .entry(field.extendee().trim_start_matches('.').into());
            extended
                .or_default()
                .insert(field.number(), self.files.len());
        }
    }
}
