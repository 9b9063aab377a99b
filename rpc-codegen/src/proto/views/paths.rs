//! Where views are, and how they name each other and prost's types.

use heck::{ToSnakeCase, ToUpperCamelCase};
use proc_macro2::{Ident, TokenStream};
use prost_build::Module;
use prost_reflect::{DescriptorPool, FileDescriptor, MessageDescriptor};
use quote::{format_ident, quote};

use crate::proto::builder::Options;
use crate::proto::selects;

/// The files whose messages have generated views in the runtime.
pub(super) const WELL_KNOWN_FILES: [&str; 8] = [
    "google/protobuf/any.proto",
    "google/protobuf/api.proto",
    "google/protobuf/duration.proto",
    "google/protobuf/field_mask.proto",
    "google/protobuf/source_context.proto",
    "google/protobuf/struct.proto",
    "google/protobuf/timestamp.proto",
    "google/protobuf/type.proto",
];

/// The files whose messages prost takes plain Rust values for.
const WRAPPER_FILES: [&str; 2] = [
    "google/protobuf/empty.proto",
    "google/protobuf/wrappers.proto",
];

/// Where a message's view comes from.
#[derive(PartialEq)]
pub(super) enum Origin {
    /// It is generated in the message's package.
    Generated,
    /// That package is not generated here, so each package that contains the message gets a view.
    Extern,
    /// It is in the runtime.
    WellKnown,
    /// It is the value that the message wraps.
    Wrapper,
}

/// A module within the views of a package.
#[derive(Clone)]
pub(super) struct Scope<'a> {
    pool: &'a DescriptorPool,
    options: &'a Options,
    in_runtime: bool,
    package: &'a str,
    /// From the root of all packages.
    modules: Vec<String>,
}

/// The name as prost-build escapes it.
fn escape(name: String) -> String {
    match name.as_str() {
        "_" | "super" | "self" | "Self" | "extern" | "crate" => name + "_",
        _ if name.starts_with(char::is_numeric) => format!("_{name}"),
        _ if name == "gen" || syn::parse_str::<syn::Ident>(&name).is_err() => format!("r#{name}"),
        _ => name,
    }
}

fn snake(name: &str) -> String {
    escape(name.to_snake_case())
}

pub(super) fn method_name(name: &str) -> Ident {
    format_ident!("{}", snake(name))
}

pub(super) fn type_name(name: &str) -> Ident {
    format_ident!("{}", escape(name.to_upper_camel_case()))
}

/// The modules that a dotted name goes through, and its last part.
fn split(name: &str) -> (Vec<String>, &str) {
    let (outer, last) = name.rsplit_once('.').unwrap_or(("", name));
    (modules_of(outer), last)
}

fn modules_of(package: &str) -> Vec<String> {
    let parts = package.split('.').filter(|part| !part.is_empty());
    parts.map(snake).collect()
}

fn path(start: TokenStream, modules: &[String], name: &str) -> TokenStream {
    let modules = modules.iter().map(|module| format_ident!("{module}"));
    let name = type_name(name);
    quote!(#start #(#modules::)* #name)
}

impl<'a> Scope<'a> {
    /// The module that holds the view of `message`.
    pub(super) fn new(
        pool: &'a DescriptorPool,
        options: &'a Options,
        in_runtime: bool,
        package: &'a str,
        message: &MessageDescriptor,
    ) -> Self {
        let mut scope = Self {
            pool,
            options,
            in_runtime,
            package,
            modules: Vec::new(),
        };
        scope.modules = scope.modules_of_view(message);
        scope
    }

    /// The module that holds what is nested in `message`.
    pub(super) fn inside(&self, message: &MessageDescriptor) -> Self {
        let mut inner = self.clone();
        inner.modules.push(snake(message.name()));
        inner
    }

    pub(super) fn within_package(&self) -> Module {
        Module::from_parts(&self.modules[modules_of(self.package).len()..])
    }

    pub(super) fn origin(&self, message: &MessageDescriptor) -> Origin {
        let is_in = |files: &[&str]| {
            !self.options.compile_well_known_types && files.contains(&message.parent_file().name())
        };
        if is_in(&WRAPPER_FILES) {
            Origin::Wrapper
        } else if self.in_runtime || !self.options.is_extern(message.full_name()) {
            Origin::Generated
        } else if is_in(&WELL_KNOWN_FILES) {
            Origin::WellKnown
        } else {
            Origin::Extern
        }
    }

    /// Whether prost's types for this file may have other fields and enums than it has.
    pub(super) fn differs_in_prost(&self, file: &FileDescriptor) -> bool {
        !self.options.compile_well_known_types && file.name() == "google/protobuf/descriptor.proto"
    }

    /// The path of a message's view.
    pub(super) fn view(&self, message: &MessageDescriptor) -> TokenStream {
        match self.origin(message) {
            Origin::WellKnown => {
                let start = quote!(::ringcall::view::well_known::);
                path(start, &[], message.name())
            }
            _ => self.relative(&self.modules_of_view(message), message.name()),
        }
    }

    /// The path of a type that is nested in the view of `message`, which is in this module.
    pub(super) fn nested(&self, message: &MessageDescriptor, name: &str) -> TokenStream {
        self.relative(&self.inside(message).modules, name)
    }

    /// The path of prost's type for a message or an enum.
    pub(super) fn prost_type(&self, full_name: &str) -> TokenStream {
        let externs = self.options.externs();
        let matching = externs.filter(|(proto, _)| selects(proto, full_name));
        let Some((proto, rust)) = matching.max_by_key(|(proto, _)| proto.len()) else {
            let (modules, name) = split(full_name);
            return self.relative(&modules, name);
        };
        let rust: TokenStream = rust.parse().expect("the builder has checked it");
        match full_name.get(proto.len()..) {
            Some(rest) => {
                let (modules, name) = split(rest);
                path(quote!(#rust::), &modules, name)
            }
            None => rust,
        }
    }

    fn relative(&self, modules: &[String], name: &str) -> TokenStream {
        let pairs = self.modules.iter().zip(modules);
        let shared = pairs.take_while(|(here, there)| here == there).count();
        let up = self.modules[shared..].iter().map(|_| quote!(super::));
        path(quote!(self::#(#up)*), &modules[shared..], name)
    }

    fn modules_of_view(&self, message: &MessageDescriptor) -> Vec<String> {
        let (mut modules, _) = split(message.full_name());
        let mut package = message.package_name();
        if self.origin(message) == Origin::Extern {
            package = self.package;
            // No protobuf name becomes a Rust name that ends so, but for keywords.
            let imported = [modules_of(package), vec!["imported_".into()]];
            modules.splice(..0, imported.concat());
        }
        modules.insert(modules_of(package).len(), self.root_name(package).into());
        modules
    }

    /// `views`, unless a package or a message in this package may need that name for its module.
    fn root_name(&self, package: &str) -> &'static str {
        let mut wanted = modules_of(package);
        wanted.push("views".into());
        let takes_it = |name: &str| {
            name.to_ascii_lowercase().contains("views") && modules_of(name).starts_with(&wanted)
        };
        let taken = self.pool.files().any(|file| {
            takes_it(file.package_name())
                || (file.package_name() == package
                    && file.messages().any(|message| takes_it(message.full_name())))
        });
        if taken { "views_" } else { "views" }
    }
}
