//! The Rust source of each package.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use proc_macro2::{Literal, TokenStream};
use prost_build::{Config, Module, Service};
use prost_reflect::{DescriptorPool, Kind};
use quote::quote;

use super::builder::Options;
use super::schema::Schema;
use super::{ALLOW, docs, names, repair, selects, service, views};
use crate::{Error, runtime};

/// Where the source is going.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target {
    /// To a file for each package, which the user arranges.
    Files,
    /// To those files, and one that nests them.
    NestedFiles,
    /// Straight to the compiler, nested.
    Macro,
}

pub(super) fn generate(
    schema: &Schema,
    mut config: Config,
    options: &Options,
    target: Target,
) -> Result<BTreeMap<Module, String>, Error> {
    let pool = &schema.pool;
    repair::check(pool, options)?;
    names::check(pool, options, target != Target::Files)?;
    check_flags(pool, options)?;
    let services = Rc::default();
    config.service_generator(Box::new(Collector(Rc::clone(&services))));
    config
        .prost_path("::ringcall::stub::prost")
        .prost_types_path("::ringcall::prost_types");
    config.bytes(shared_bytes(pool, options));
    for path in repair::boxed(pool, options)? {
        config.boxed(path);
    }
    let files = pool.files().map(|file| {
        let module = Module::from_protobuf_package_name(file.package_name());
        (module, repair::descriptor(&file))
    });
    let messages = config
        .generate(files.collect())
        .map_err(|error| Error(error.to_string()))?;

    let mut packages: BTreeMap<_, _> = messages
        .into_iter()
        .map(|(m, text)| (m, finish(&text)))
        .collect();
    for file in pool
        .files()
        .filter(|file| !options.is_extern(file.package_name()))
    {
        packages
            .entry(Module::from_protobuf_package_name(file.package_name()))
            .or_default();
    }
    // The services of a package share one copy of the descriptors.
    let mut holders = BTreeMap::new();
    for source in services.take() {
        let descriptors = match holders.get(&source.package) {
            Some(holder) => quote!(super::#holder::FILE_DESCRIPTOR_SET),
            None => {
                holders.insert(source.package.clone(), service::module(&source, "server"));
                let bytes = Literal::byte_string(&descriptor_set(schema, &source.package)?);
                quote!(#bytes)
            }
        };
        let text =
            service::modules(&source, &descriptors, options).and_then(|code| print(code, target));
        let text = text.map_err(|error| {
            Error(format!(
                "cannot generate the service `{}`: {error}",
                source.proto_name
            ))
        })?;
        *packages
            .entry(Module::from_protobuf_package_name(&source.package))
            .or_default() += &text;
    }
    for (module, code) in views::generate(pool, options)? {
        let text = print(code, target);
        let text = text.map_err(|error| Error(format!("cannot generate views: {error}")))?;
        *packages.entry(module).or_default() += &text;
    }
    if let Some(name) = runtime::other_name() {
        for text in packages.values_mut() {
            let renamed = (text.parse().map_err(syn::Error::from))
                .and_then(|code| print(runtime::rename(code, &name), target));
            *text = renamed.map_err(|error| Error(error.to_string()))?;
        }
    }
    Ok(packages)
}

/// A misspelt path would quietly leave a handler open to cancellation.
fn check_flags(pool: &DescriptorPool, options: &Options) -> Result<(), Error> {
    for (path, flag) in &options.flags {
        if !pool.services().any(|service| {
            service
                .methods()
                .any(|method| selects(path, method.full_name()))
        }) {
            return Err(Error(format!(
                "`{flag}` was given `{path}`, which selects no method; write `Service.Method` or `.package.Service`"
            )));
        }
    }
    let is_stray = |path: &&String| !pool.services().any(|it| selects(path, it.full_name()));
    options.local.iter().find(is_stray).map_or(Ok(()), |path| {
        Err(Error(format!(
            "`local` was given `{path}`, which selects no service; write `Service` or `.package.Service`"
        )))
    })
}

/// Takes the services from prost-build, which has worked out the Rust paths of their messages.
struct Collector(Rc<RefCell<Vec<Service>>>);

impl prost_build::ServiceGenerator for Collector {
    fn generate(&mut self, service: Service, _: &mut String) {
        self.0.borrow_mut().push(service);
    }
}

/// Finishes prost-build's text, whose top-level items are the ones that are not indented.
fn finish(messages: &str) -> String {
    let mut text = String::with_capacity(messages.len());
    let mut is_enum_map = false;
    for line in docs::reveal(messages)
        .lines()
        .filter(|line| !line.starts_with("// "))
    {
        if line.starts_with("pub ") || line.starts_with("impl ") {
            text.extend([ALLOW, "\n"]);
        }
        text += &repair::line(line, &mut is_enum_map);
        text.push('\n');
    }
    text
}

fn print(code: TokenStream, target: Target) -> syn::Result<String> {
    Ok(match target {
        Target::Macro => code.to_string(),
        Target::Files | Target::NestedFiles => prettyplease::unparse(&syn::parse2(code)?),
    })
}

/// The paths of the `bytes` fields that are to be `Bytes`.
fn shared_bytes(pool: &DescriptorPool, options: &Options) -> Vec<String> {
    if options.bytes.iter().all(|(_, shared)| *shared) {
        return vec![".".to_owned()];
    }
    let mut paths = Vec::new();
    for message in pool
        .all_messages()
        .filter(|message| !message.is_map_entry())
    {
        for field in message.fields() {
            let last = options
                .bytes
                .iter()
                .rfind(|(path, _)| selects(path, field.full_name()));
            let name = match field.kind() {
                _ if last.is_some_and(|(_, shared)| !shared) => continue,
                Kind::Bytes => field.name(),
                // prost-build looks up the values of a map under this name.
                Kind::Message(entry)
                    if entry.is_map_entry()
                        && entry.map_entry_value_field().kind() == Kind::Bytes =>
                {
                    "value"
                }
                _ => continue,
            };
            paths.push(format!(".{}.{name}", message.full_name()));
        }
    }
    paths
}

/// A `FileDescriptorSet` of the files that define a package's services, and their imports.
fn descriptor_set(schema: &Schema, package: &str) -> Result<Vec<u8>, Error> {
    let files = schema.pool.files();
    schema.encode_only(
        files
            .filter(|f| f.package_name() == package && f.services().len() > 0)
            .collect(),
    )
}
