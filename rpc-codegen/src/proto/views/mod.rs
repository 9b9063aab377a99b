//! The module `views` of each package: a struct for each message that is read in place.

mod field;
mod message;
mod paths;

use std::collections::{BTreeMap, HashSet};

use proc_macro2::TokenStream;
use prost_build::Module;
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};
use quote::quote;

use self::paths::{Origin, Scope, WELL_KNOWN_FILES};
use super::builder::Options;
use super::{selects, tree};
use crate::Error;

/// The code to add to each package.
pub(super) fn generate(
    pool: &DescriptorPool,
    options: &Options,
) -> Result<BTreeMap<Module, TokenStream>, Error> {
    let mut roots = Vec::new();
    for path in &options.views {
        roots.extend(selected(pool, path)?);
    }
    // The view of an extern message comes with its type, unless a message here contains it.
    roots.retain(|message| !options.is_extern(message.full_name()));
    Ok(packages(pool, options, roots, false))
}

/// The views of `google.protobuf`, which the runtime holds.
pub fn well_known() -> TokenStream {
    let pool = DescriptorPool::global();
    let files = WELL_KNOWN_FILES.map(|name| pool.get_file_by_name(name).expect("it is built in"));
    let roots = files.iter().flat_map(|file| file.messages()).collect();
    let packages = packages(&pool, &Options::default(), roots, true);
    packages.into_values().collect()
}

/// The messages of the methods that `path` selects or, if there are none, the messages that it does.
fn selected(pool: &DescriptorPool, path: &str) -> Result<Vec<MessageDescriptor>, Error> {
    let mut messages = Vec::new();
    for service in pool.services() {
        let methods = service.methods().filter(|m| selects(path, m.full_name()));
        messages.extend(methods.flat_map(|method| [method.input(), method.output()]));
    }
    if messages.is_empty() {
        let named = pool.all_messages().filter(|m| selects(path, m.full_name()));
        messages.extend(named.filter(|message| !message.is_map_entry()));
    }
    if messages.is_empty() {
        return Err(Error(format!(
            "`views` was given `{path}`, which selects no method and no message; write \
             `Service.Method`, `.package.Service` or `Message`"
        )));
    }
    Ok(messages)
}

/// The views of `roots`, and of all that they contain.
fn packages(
    pool: &DescriptorPool,
    options: &Options,
    roots: Vec<MessageDescriptor>,
    in_runtime: bool,
) -> BTreeMap<Module, TokenStream> {
    let at_home = |message: MessageDescriptor| (message.package_name().to_owned(), message);
    let mut pending = Vec::from_iter(roots.into_iter().rev().map(at_home));
    let mut done = HashSet::new();
    let mut packages = BTreeMap::<String, BTreeMap<Module, String>>::new();
    while let Some((package, message)) = pending.pop() {
        if !done.insert((package.clone(), message.full_name().to_owned())) {
            continue;
        }
        let scope = Scope::new(pool, options, in_runtime, &package, &message);
        for inner in contained(&message) {
            match scope.origin(&inner) {
                Origin::Generated => pending.push(at_home(inner)),
                Origin::Extern => pending.push((package.clone(), inner)),
                Origin::WellKnown | Origin::Wrapper => {}
            }
        }
        let modules = packages.entry(package.clone()).or_default();
        for (scope, code) in message::items(&scope, &message) {
            *modules.entry(scope.within_package()).or_default() += &code.to_string();
        }
    }
    let nest = |(package, modules): (String, BTreeMap<Module, String>)| {
        let tree = tree::nest(modules.iter().map(|(module, text)| (module, text.clone())));
        let tree: TokenStream = tree.parse().expect("it was made from tokens");
        let code = quote! {
            /// The fields of this package's messages, as `View::get` gives them.
            #tree
        };
        (Module::from_protobuf_package_name(&package), code)
    };
    packages.into_iter().map(nest).collect()
}

/// The message types of its fields, and of the values of its maps.
fn contained(message: &MessageDescriptor) -> impl Iterator<Item = MessageDescriptor> {
    let fields = message.fields();
    fields.filter_map(|field| match field::values(&field).kind() {
        Kind::Message(inner) => Some(inner),
        _ => None,
    })
}
