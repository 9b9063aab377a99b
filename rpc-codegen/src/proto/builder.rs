//! The API for build scripts.

use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;
use prost_build::{Config, Module};
use prost_reflect::DescriptorPool;
use prost_types::FileDescriptorSet;
use syn::parse::Parser;

use super::packages::{self, Target};
use super::schema::Schema;
use super::{load, selects, tree};
use crate::Error;

/// Starts setting up the generator.
pub fn configure() -> Builder {
    Builder {
        config: Config::new(),
        options: Options::default(),
        out_dir: env::var_os("OUT_DIR").map(PathBuf::from),
        include_file: None,
        descriptor_set: None,
        rerun: env::var_os("OUT_DIR").is_some(),
        mistake: None,
    }
}

/// Compiles one file with the default settings. Its imports are looked up in its folder.
pub fn compile_protos(file: impl AsRef<Path>) -> Result<(), Error> {
    configure().compile_protos(&[file], &[] as &[&Path])
}

/// Parses `files` and what they import, as [`Builder::compile_protos`] does, and generates nothing.
pub fn load_protos(
    files: &[impl AsRef<Path>],
    includes: &[impl AsRef<Path>],
) -> Result<DescriptorPool, Error> {
    Ok(load_here(files, includes)?.schema.pool)
}

/// Reads an encoded `FileDescriptorSet`, also one with editions, which prost-reflect alone refuses.
/// Such a file becomes proto2, with the labels, types and options that its features stand for.
pub fn load_descriptor_set(set: &[u8]) -> Result<DescriptorPool, Error> {
    Ok(Schema::decode(set)?.pool)
}

fn load_here(
    files: &[impl AsRef<Path>],
    includes: &[impl AsRef<Path>],
) -> Result<load::Loaded, Error> {
    let files: Vec<_> = files.iter().map(|path| path.as_ref().into()).collect();
    let includes: Vec<_> = includes.iter().map(|path| path.as_ref().into()).collect();
    load::load(Path::new("."), &files, &includes)
}

/// The settings of the generator.
///
/// Several take a protobuf path. `.pkg.Message` selects that item and everything in it,
/// `Message.field` whatever ends so, and `.` everything.
#[derive(Debug)]
#[must_use = "nothing is generated until `compile_protos` is called"]
pub struct Builder {
    config: Config,
    options: Options,
    out_dir: Option<PathBuf>,
    include_file: Option<PathBuf>,
    descriptor_set: Option<PathBuf>,
    rerun: bool,
    /// The first setting that was not valid.
    mistake: Option<Error>,
}

/// The settings that prost-build does not hold, or does not give back.
#[derive(Debug)]
pub(super) struct Options {
    pub(super) client: bool,
    pub(super) server: bool,
    pub(super) default_stubs: bool,
    pub(super) client_attributes: Vec<(String, String)>,
    pub(super) server_attributes: Vec<(String, String)>,
    /// Paths, and whether their `bytes` fields are `Bytes`. The last match counts.
    pub(super) bytes: Vec<(String, bool)>,
    /// Paths of the message fields to put in a `Box`.
    pub(super) boxed: Vec<String>,
    /// Paths of methods, each with the setter of `ringcall::Method` to apply.
    pub(super) flags: Vec<(String, &'static str)>,
    /// Paths of the services whose handlers need not be `Send`.
    pub(super) local: Vec<String>,
    /// Paths of the methods and messages that get views.
    pub(super) views: Vec<String>,
    /// Protobuf paths, each with its Rust path.
    externs: Vec<(String, String)>,
    pub(super) compile_well_known_types: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            client: true,
            server: true,
            default_stubs: false,
            client_attributes: Vec::new(),
            server_attributes: Vec::new(),
            bytes: Vec::new(),
            boxed: Vec::new(),
            flags: Vec::new(),
            local: Vec::new(),
            views: Vec::new(),
            externs: Vec::new(),
            compile_well_known_types: false,
        }
    }
}

impl Options {
    /// Whether this package or type is defined elsewhere.
    pub(super) fn is_extern(&self, full_name: &str) -> bool {
        self.externs().any(|(path, _)| selects(path, full_name))
    }

    /// The protobuf paths of what is defined elsewhere, each with its Rust path.
    pub(super) fn externs(&self) -> impl Iterator<Item = (&str, &str)> {
        let well_known = (".google.protobuf", "::ringcall::prost_types");
        let given = self.externs.iter().map(|(proto, rust)| (&**proto, &**rust));
        given.chain((!self.compile_well_known_types).then_some(well_known))
    }
}

macro_rules! prost_attributes {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, path: impl AsRef<str>, attribute: impl AsRef<str>) -> Self {
            let attribute = self.checked_attribute(attribute.as_ref());
            self.config.$name(path, attribute);
            self
        }
    )*};
}

macro_rules! method_flags {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, path: impl AsRef<str>) -> Self {
            self.options.flags.push((path.as_ref().into(), stringify!($name)));
            self
        }
    )*};
}

impl Builder {
    /// Whether to generate clients. The default is true.
    pub fn build_client(mut self, enable: bool) -> Self {
        self.options.client = enable;
        self
    }

    /// Whether to generate servers. The default is true.
    pub fn build_server(mut self, enable: bool) -> Self {
        self.options.server = enable;
        self
    }

    /// Whether each handler has a default that fails with `Unimplemented`, so that a new method
    /// breaks no server. A stream of replies is then a `Streaming`, and has no associated type. The
    /// default is false.
    pub fn generate_default_stubs(mut self, enable: bool) -> Self {
        self.options.default_stubs = enable;
        self
    }

    /// The folder to write to, which is created if need be. The default is Cargo's `OUT_DIR`.
    pub fn out_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.out_dir = Some(folder.as_ref().into());
        self
    }

    /// Also writes a file of this name, in the output folder, that nests every package as a module.
    pub fn include_file(mut self, name: impl AsRef<Path>) -> Self {
        self.include_file = Some(name.as_ref().into());
        self
    }

    /// Also writes the encoded `FileDescriptorSet` of the files and their imports to this path.
    pub fn file_descriptor_set_path(mut self, path: impl AsRef<Path>) -> Self {
        self.descriptor_set = Some(path.as_ref().into());
        self
    }

    /// Whether to tell Cargo to rerun the build script only when a file that was read changes.
    /// The default is true in a build script.
    pub fn emit_rerun_if_changed(mut self, enable: bool) -> Self {
        self.rerun = enable;
        self
    }

    /// Uses existing Rust types for a package or a message, as in
    /// `extern_path(".common", "::common_protos")`.
    pub fn extern_path(mut self, proto_path: impl AsRef<str>, rust_path: impl AsRef<str>) -> Self {
        let (proto_path, rust_path) = (proto_path.as_ref(), rust_path.as_ref());
        if let Err(error) = syn::parse_str::<syn::Type>(rust_path) {
            self.mistake
                .get_or_insert(Error(format!("`{rust_path}` is not a Rust path: {error}")));
        }
        (self.options.externs).push((proto_path.into(), rust_path.into()));
        self.config.extern_path(proto_path, rust_path);
        self
    }

    /// Whether `google.protobuf` is treated like any other package, and not taken from
    /// `prost_types`. Turn it on to give that package an `extern_path` of your own.
    pub fn compile_well_known_types(mut self, enable: bool) -> Self {
        self.options.compile_well_known_types = enable;
        self
    }

    prost_attributes! {
        /// Puts an attribute on the selected messages, enums and oneofs.
        type_attribute
        /// Puts an attribute on the selected messages.
        message_attribute
        /// Puts an attribute on the selected enums and oneofs.
        enum_attribute
        /// Puts an attribute on the selected fields and enum values.
        field_attribute
    }

    /// Puts an attribute on the client modules of the selected services.
    pub fn client_mod_attribute(
        mut self,
        path: impl AsRef<str>,
        attribute: impl AsRef<str>,
    ) -> Self {
        let attribute = self.checked_attribute(attribute.as_ref());
        self.options
            .client_attributes
            .push((path.as_ref().into(), attribute));
        self
    }

    /// Puts an attribute on the server modules of the selected services.
    pub fn server_mod_attribute(
        mut self,
        path: impl AsRef<str>,
        attribute: impl AsRef<str>,
    ) -> Self {
        let attribute = self.checked_attribute(attribute.as_ref());
        self.options
            .server_attributes
            .push((path.as_ref().into(), attribute));
        self
    }

    /// Makes the selected `bytes` fields `Vec<u8>`, which is copied, and not `Bytes`.
    pub fn bytes_as_vec(mut self, path: impl AsRef<str>) -> Self {
        self.options.bytes.push((path.as_ref().into(), false));
        self
    }

    /// Makes the selected `bytes` fields `Bytes`, the default, despite an earlier `bytes_as_vec`.
    pub fn bytes(mut self, path: impl AsRef<str>) -> Self {
        self.options.bytes.push((path.as_ref().into(), true));
        self
    }

    method_flags! {
        /// Lets the handlers of the selected methods finish even if their calls are dropped.
        run_to_completion
        /// Gives each call of the selected methods its own task, however quick the handler has been.
        always_spawn
        /// Runs a connection's calls of the selected methods of a service one at a time, in order.
        ordered
        /// Has calls of the selected methods end once they are sent, with `Response<()>`.
        one_way
    }

    /// Lets the state and the handlers of the selected services be other than `Send`.
    pub fn local(mut self, path: impl AsRef<str>) -> Self {
        self.options.local.push(path.as_ref().into());
        self
    }

    /// Makes the selected methods take and return `ringcall::View`s, which are read in place. A
    /// path that selects no method may select messages, whose views a trait can then use.
    pub fn views(mut self, path: impl AsRef<str>) -> Self {
        self.options.views.push(path.as_ref().into());
        self
    }

    /// Puts the selected message fields in a `Box`.
    pub fn boxed(mut self, path: impl AsRef<str>) -> Self {
        self.options.boxed.push(path.as_ref().into());
        self
    }

    /// Starts from these prost-build settings, for the options that have no method here. Call it
    /// first: it replaces earlier attributes and `extern_path`. The paths of prost's
    /// crates, the type of `bytes` fields and the output files are always set here.
    pub fn prost_config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Generates code for `files` and what they import. Each file is a path from the current
    /// folder or from one of `includes`, where imports are looked up in order. A file outside all
    /// of them adds its own folder.
    pub fn compile_protos(
        self,
        files: &[impl AsRef<Path>],
        includes: &[impl AsRef<Path>],
    ) -> Result<(), Error> {
        let loaded = load_here(files, includes)?;
        self.compile(&loaded.schema, &loaded.paths)
    }

    /// Generates code for a descriptor set, which must hold every import. This type cannot hold an
    /// edition; for that, use [`compile_fds_file`](Self::compile_fds_file).
    pub fn compile_fds(self, set: FileDescriptorSet) -> Result<(), Error> {
        self.compile(&Schema::decode(&set.encode_to_vec())?, &[])
    }

    /// Generates code for the descriptor set in a file, as `protoc --include_imports -o` or
    /// `buf build -o` writes it.
    pub fn compile_fds_file(self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
        let schema = Schema::decode(&bytes).map_err(|cause| Error::file("load", path, cause.0))?;
        self.compile(&schema, &[path.into()])
    }

    fn checked_attribute(&mut self, text: &str) -> String {
        if let Err(error) = syn::Attribute::parse_outer.parse_str(text) {
            let message =
                format!("`{text}` is not an attribute such as `#[derive(Hash)]`: {error}");
            self.mistake.get_or_insert(Error(message));
        }
        format!("{text}\n")
    }

    fn compile(mut self, schema: &Schema, sources: &[PathBuf]) -> Result<(), Error> {
        self.mistake.map_or(Ok(()), Err)?;
        let unset =
            || Error("`OUT_DIR` is not set: run this in a build script, or call `out_dir`".into());
        let folder = self.out_dir.ok_or_else(unset)?;
        for path in sources.iter().filter(|_| self.rerun) {
            println!("cargo:rerun-if-changed={}", path.display());
        }
        if self.options.compile_well_known_types {
            self.config.compile_well_known_types();
        }
        let target = self
            .include_file
            .as_ref()
            .map_or(Target::Files, |_| Target::NestedFiles);
        let packages = packages::generate(schema, self.config, &self.options, target)?;

        let file_name = |module: &Module| module.to_file_name_or("_");
        let include = |module: &Module| format!("::core::include!({:?});", file_name(module));
        let write_source = |name: &Path, text: &str| {
            write(
                &folder.join(name),
                format!("// @generated by ringcall-codegen\n{text}").as_bytes(),
            )
        };
        for (module, text) in &packages {
            write_source(file_name(module).as_ref(), text)?;
        }
        // The file of the package `a.type` is `a.r#type.rs`, as with tonic. Both names work.
        for file in schema
            .pool
            .files()
            .filter(|file| !file.package_name().is_empty())
        {
            let module = Module::from_protobuf_package_name(file.package_name());
            let name = format!("{}.rs", file.package_name());
            if packages.contains_key(&module) && name != file_name(&module) {
                write_source(name.as_ref(), &include(&module))?;
            }
        }
        if let Some(name) = &self.include_file {
            if name.file_name() != Some(name.as_os_str())
                || packages.keys().any(|m| *name == Path::new(&file_name(m)))
            {
                let cause =
                    "the include file needs a name with no folder, and not that of a package";
                return Err(Error::file("write", name, cause));
            }
            write_source(name, &tree::nest(packages.keys().map(|m| (m, include(m)))))?;
        }
        self.descriptor_set
            .map_or(Ok(()), |path| write(&path, &schema.encode()))
    }
}

/// Leaves a file that is already right untouched, so that nothing is rebuilt for it.
fn write(path: &Path, contents: &[u8]) -> Result<(), Error> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, contents));
    written.map_err(|cause| Error::file("write", path, cause))
}
