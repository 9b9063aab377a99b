//! Links files as protoc does, into descriptors that prost and prost-reflect understand.
//!
//! Each file is linked twice. The first pool interprets its names and options as they are written,
//! which gives the descriptor that reflection serves. The second holds it lowered, with no edition.

mod editions;
mod scopes;
mod source;
mod statements;

use std::collections::{HashMap, HashSet};

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, FileDescriptor, ReflectMessage};
use prost_types::{DescriptorProto, FileDescriptorProto};

pub(super) use self::editions::has_presence;
use self::scopes::Scopes;
use crate::Error;

/// Files with all that they import.
pub(super) struct Schema {
    pub(super) pool: DescriptorPool,
    /// Each file's descriptor, as protoc would write it.
    encoded: HashMap<String, Vec<u8>>,
}

/// A file that is not linked yet.
pub(super) struct File {
    /// It lacks what `prost_types` does not know: the edition, and options that are interpreted.
    proto: FileDescriptorProto,
    edition: Option<i32>,
    /// All of it, if it came from a descriptor set.
    encoded: Option<Vec<u8>>,
}

/// `FileDescriptorSet`, with its files left encoded.
#[derive(Message)]
struct Set {
    #[prost(bytes, repeated, tag = 1)]
    files: Vec<Vec<u8>>,
}

/// The fields of `FileDescriptorProto` that differ between the pools.
#[derive(Message)]
struct Header {
    #[prost(string, repeated, tag = 3)]
    imports: Vec<String>,
    #[prost(int32, repeated, packed = false, tag = 10)]
    public: Vec<i32>,
    #[prost(int32, repeated, packed = false, tag = 11)]
    weak: Vec<i32>,
    #[prost(string, optional, tag = 12)]
    syntax: Option<String>,
    #[prost(int32, optional, tag = 14)]
    edition: Option<i32>,
}

const HEADER: &[u32] = &[3, 10, 11, 12, 14];
const SOURCE_CODE_INFO: u32 = 9;
const DESCRIPTOR_PROTO: &str = "google/protobuf/descriptor.proto";

/// Linking recurses, and a set may be a server's.
const LONGEST_CHAIN: usize = 200;

impl File {
    pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        source::parse(name, bytes)
    }

    /// One of the files that come with protobuf.
    pub(super) fn well_known(name: &str) -> Option<Self> {
        let file = DescriptorPool::global().get_file_by_name(name);
        let file = file.filter(|_| name.starts_with("google/protobuf/"))?;
        let mut proto = file.file_descriptor_proto().clone();
        editions::update_features(&mut proto);
        Some(Self {
            proto,
            edition: None,
            encoded: None,
        })
    }

    fn decode(encoded: Vec<u8>) -> Result<Self, prost::DecodeError> {
        Ok(Self {
            proto: FileDescriptorProto::decode(&encoded[..])?,
            edition: Header::decode(&encoded[..])?.edition,
            encoded: Some(encoded),
        })
    }
}

impl Schema {
    /// Links the files with these import names. `open` gives `None` for one that does not exist.
    pub(super) fn link(
        names: &[String],
        open: impl FnMut(&str) -> Result<Option<File>, Error>,
    ) -> Result<Self, Error> {
        let mut linker = Linker::new(
            open,
            "add the folder that this path starts from to the includes",
        );
        // Options are interpreted by the first pool's copy of this file, imported or not.
        if let Some(file) = File::well_known(DESCRIPTOR_PROTO) {
            (linker.written.add_file_descriptor_proto(file.proto)).map_err(explain)?;
        }
        linker.finish(names)
    }

    /// Links an encoded `FileDescriptorSet`, whose files may be in any order.
    pub(super) fn decode(set: &[u8]) -> Result<Self, Error> {
        let files =
            Set::decode(set).and_then(|set| set.files.into_iter().map(File::decode).collect());
        let files: Vec<File> =
            files.map_err(|cause| Error(format!("it is no descriptor set: {cause}")))?;
        let names: Vec<_> = files
            .iter()
            .map(|file| file.proto.name().to_owned())
            .collect();
        let mut files: HashMap<_, _> = names.iter().cloned().zip(files).collect();
        let open = |name: &str| Ok(files.remove(name).or_else(|| File::well_known(name)));
        Linker::new(open, "write the set with `--include_imports`").finish(&names)
    }

    /// A `FileDescriptorSet` of every file, with its comments.
    pub(super) fn encode(&self) -> Vec<u8> {
        let files = self
            .pool
            .files()
            .map(|file| self.encoded[file.name()].clone());
        Set {
            files: files.collect(),
        }
        .encode_to_vec()
    }

    /// A `FileDescriptorSet` of these files and all that they import, with no comments.
    pub(super) fn encode_only(&self, files: Vec<FileDescriptor>) -> Result<Vec<u8>, Error> {
        fn after_imports(file: FileDescriptor, order: &mut Vec<FileDescriptor>) {
            if !order.contains(&file) {
                file.dependencies()
                    .for_each(|import| after_imports(import, order));
                order.push(file);
            }
        }

        let mut order = Vec::new();
        files
            .into_iter()
            .for_each(|file| after_imports(file, &mut order));
        let files = (order.iter())
            .map(|file| replace(&self.encoded[file.name()], &[SOURCE_CODE_INFO], &()));
        let files = files.collect::<Result<_, _>>()?;
        Ok(Set { files }.encode_to_vec())
    }
}

struct Linker<F> {
    open: F,
    /// What to do about an import that is not found.
    advice: &'static str,
    written: DescriptorPool,
    schema: Schema,
    /// For each linked file, those that come with an import of it, itself first.
    exports: HashMap<String, Vec<String>>,
    scopes: Scopes,
    /// The files that wait for an import.
    chain: Vec<String>,
}

impl<F: FnMut(&str) -> Result<Option<File>, Error>> Linker<F> {
    fn new(open: F, advice: &'static str) -> Self {
        Self {
            open,
            advice,
            written: DescriptorPool::new(),
            schema: Schema {
                pool: DescriptorPool::new(),
                encoded: HashMap::new(),
            },
            exports: HashMap::new(),
            scopes: Scopes::default(),
            chain: Vec::new(),
        }
    }

    fn finish(mut self, names: &[String]) -> Result<Schema, Error> {
        for name in names {
            self.import(name, || name.clone())?;
        }
        Ok(self.schema)
    }

    /// Links a file after its imports. `from` gives the place that asks for it.
    fn import(&mut self, name: &str, from: impl Fn() -> String) -> Result<(), Error> {
        let failure = |cause: String| Error(format!("{}: {cause}", from()));
        if self.exports.contains_key(name) {
            return Ok(());
        } else if self.chain.iter().any(|waiting| waiting == name) {
            let cycle = self.chain.join(" -> ");
            return Err(failure(format!(
                "the imports form a cycle: {cycle} -> {name}"
            )));
        } else if self.chain.len() == LONGEST_CHAIN {
            return Err(failure(format!(
                "imports nest more than {LONGEST_CHAIN} deep"
            )));
        }
        let file = (self.open)(name)?;
        let file =
            file.ok_or_else(|| failure(format!("import '{name}' not found; {}", self.advice)))?;
        self.chain.push(name.to_owned());
        for (index, import) in (0..).zip(&file.proto.dependency) {
            let here: &dyn Fn() -> String = &|| place(&file.proto, &[3, index]);
            if file.proto.dependency[..index as usize].contains(import) {
                return Err(Error(format!("{}: '{import}' is imported twice", here())));
            }
            self.import(import, here)?;
        }
        self.chain.pop();
        self.add(file)
    }

    fn add(&mut self, mut file: File) -> Result<(), Error> {
        let name = file.proto.name().to_owned();
        editions::check_known(&file)?;
        let header = Header {
            imports: file.proto.dependency.clone(),
            public: file.proto.public_dependency.clone(),
            weak: file.proto.weak_dependency.clone(),
            syntax: file.proto.syntax.clone(),
            edition: file.edition,
        };
        // prost-reflect loses its way in a chain of public imports, so it is told of each file.
        let visible = self.exported(header.imports.iter());
        let for_pool = |syntax| Header {
            imports: visible.clone(),
            syntax,
            ..Header::default()
        };

        self.scopes.qualify(&mut file.proto, &visible);
        let renamed = part_json_names(&mut file.proto.message_type);
        let unlinked = match &file.encoded {
            Some(encoded) if !renamed || file.edition.is_some() => encoded,
            _ => &file.proto.encode_to_vec(),
        };
        let as_proto2 = replace(unlinked, HEADER, &for_pool(None))?;
        (self.written.decode_file_descriptor_proto(&as_proto2[..])).map_err(explain)?;
        let written = self.written.get_file_by_name(&name);
        let written = written.ok_or_else(|| Error(format!("{name}: the file has no name")))?;
        let linked = written.encode_to_vec();

        let mut lowered = editions::lower(&written, &header)?;
        let syntax = std::mem::take(&mut lowered.syntax);
        // A file that needs no change keeps its custom options.
        let unchanged = lowered == *written.file_descriptor_proto();
        let lowered = if unchanged {
            &linked
        } else {
            &lowered.encode_to_vec()
        };
        let lowered = replace(lowered, HEADER, &for_pool(syntax))?;
        (self.schema.pool.decode_file_descriptor_proto(&lowered[..])).map_err(explain)?;

        let public = (header.public.iter()).filter_map(|&index| header.imports.get(index as usize));
        let exports = [vec![name.clone()], self.exported(public)].concat();
        self.exports.insert(name.clone(), exports);
        let encoded = file
            .encoded
            .map_or_else(|| replace(&linked, HEADER, &header), Ok)?;
        self.schema.encoded.insert(name, encoded);
        Ok(())
    }

    /// These files, and then those that they pass on by public imports, each once.
    fn exported<'a>(&'a self, imports: impl Iterator<Item = &'a String> + Clone) -> Vec<String> {
        let passed_on = imports.clone().flat_map(|name| &self.exports[name]);
        let mut seen = HashSet::new();
        imports
            .chain(passed_on)
            .filter(|name| seen.insert(*name))
            .cloned()
            .collect()
    }
}

/// prost-reflect puts the file, line and column in `Debug`.
fn explain(error: prost_reflect::DescriptorError) -> Error {
    Error(format!("{error:?}"))
}

/// `file:line:column` of the item at a path of the descriptor, or the file alone if it does not say.
pub(super) fn place(file: &FileDescriptorProto, path: &[i32]) -> String {
    let mut locations = file.source_code_info.iter().flat_map(|info| &info.location);
    match locations
        .find(|location| location.path == path)
        .map(|location| &location.span[..])
    {
        Some(&[line, column, ..]) => {
            format!(
                "{}:{}:{}",
                file.name(),
                i64::from(line) + 1,
                i64::from(column) + 1
            )
        }
        _ => file.name().to_owned(),
    }
}

/// An encoded message with the fields of `with` in place of those that have these numbers.
fn replace(message: &[u8], numbers: &[u32], with: &impl Message) -> Result<Vec<u8>, Error> {
    // Read as `Empty`, every field stays raw bytes, so custom options survive.
    let raw =
        |bytes| DynamicMessage::decode(().descriptor(), bytes).map_err(|e| Error(e.to_string()));
    let with = with.encode_to_vec();
    let (old, new) = (raw(message)?, raw(&with[..])?);
    let kept = old
        .unknown_fields()
        .filter(|field| !numbers.contains(&field.number()));
    let mut fields: Vec<_> = kept.chain(new.unknown_fields()).collect();
    fields.sort_by_key(|field| field.number());
    let mut bytes = Vec::new();
    fields.iter().for_each(|field| field.encode(&mut bytes));
    Ok(bytes)
}

/// prost-reflect refuses `a_1` beside `a1`, whose JSON names are one. protoc allows it in proto2.
/// The first keeps its own name in JSON. Returns whether there was such a field.
fn part_json_names(messages: &mut [DescriptorProto]) -> bool {
    let mut renamed = false;
    for message in messages {
        let names: HashSet<_> = message
            .field
            .iter()
            .map(|field| field.name().to_owned())
            .collect();
        for field in &mut message.field {
            let mut words = field.name().split('_');
            let first = words.next().unwrap_or_default().to_owned();
            let usual = words.fold(first, |name, word| {
                let (initial, rest) = word.split_at_checked(1).unwrap_or(("", word));
                name + &initial.to_ascii_uppercase() + rest
            });
            let is_usual = field.json_name.as_ref().is_none_or(|name| *name == usual);
            if is_usual && usual != field.name() && names.contains(&usual) {
                (field.json_name, renamed) = (field.name.clone(), true);
            }
        }
        renamed |= part_json_names(&mut message.nested_type);
    }
    renamed
}
