//! `ringcall::proto!`.

use std::path::PathBuf;

use proc_macro2::{Span, TokenStream};
use prost_build::{Config, Module};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Ident, LitStr, Token};

use super::builder::Options;
use super::packages::{self, Target};
use super::{load, tree};
use crate::Error;
use crate::model::FLAGS;

#[derive(Default)]
struct Input {
    files: Vec<LitStr>,
    includes: Vec<LitStr>,
    options: Options,
}

impl Parse for Input {
    fn parse(tokens: ParseStream<'_>) -> syn::Result<Self> {
        let mut input = Self::default();
        while !tokens.is_empty() || input.files.is_empty() {
            let usage =
                tokens.error(r#"write `proto!("a.proto", "b.proto", includes = ["folder"])`"#);
            if tokens.peek(LitStr) {
                input.files.push(tokens.parse()?);
            } else {
                let key: Ident = tokens.parse().map_err(|_| usage.clone())?;
                if key == "includes" {
                    input.includes.extend(list(tokens)?);
                } else if key == "generate_default_stubs" {
                    tokens.parse::<Token![=]>()?;
                    input.options.default_stubs = tokens.parse::<syn::LitBool>()?.value;
                } else if key == "local" {
                    (input.options.local).extend(list(tokens)?.iter().map(LitStr::value));
                } else if key == "views" {
                    (input.options.views).extend(list(tokens)?.iter().map(LitStr::value));
                } else if let Some(flag) = FLAGS.into_iter().find(|flag| key == flag) {
                    input
                        .options
                        .flags
                        .extend(list(tokens)?.iter().map(|path| (path.value(), flag)));
                } else {
                    return Err(usage);
                }
            }
            if !tokens.is_empty() {
                tokens.parse::<Token![,]>()?;
            }
        }
        Ok(input)
    }
}

/// Parses `= ["a", "b"]`.
fn list(tokens: ParseStream<'_>) -> syn::Result<Punctuated<LitStr, Token![,]>> {
    tokens.parse::<Token![=]>()?;
    let list;
    syn::bracketed!(list in tokens);
    Punctuated::parse_terminated(&list)
}

/// Expands `ringcall::proto!`.
pub fn expand(input: TokenStream) -> TokenStream {
    let expansion = syn::parse2(input).and_then(|input: Input| {
        let span = input
            .files
            .first()
            .map_or_else(Span::call_site, LitStr::span);
        Ok(source(&input)
            .map_err(|error| syn::Error::new(span, error))?
            .parse()?)
    });
    expansion.unwrap_or_else(syn::Error::into_compile_error)
}

fn source(input: &Input) -> Result<String, Error> {
    let root = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    let paths = |list: &[LitStr]| {
        list.iter()
            .map(|path| path.value().into())
            .collect::<Vec<_>>()
    };
    let loaded = load::load(&root, &paths(&input.files), &paths(&input.includes))?;
    let packages =
        packages::generate(&loaded.schema, Config::new(), &input.options, Target::Macro)?;

    let mut source = tree::nest(packages.iter().map(|(module, text)| (module, text.clone())));
    let first = Module::from_protobuf_package_name(&loaded.first_package);
    if !first.is_empty() && packages.contains_key(&first) {
        source += &format!("#[allow(unreachable_pub, unused_imports)] pub use self::{first}::*;");
    }
    // This makes Cargo rebuild the crate when one of the files changes.
    for path in loaded.paths {
        source += &format!(
            "const _: &[u8] = ::core::include_bytes!({:?});",
            path.to_string_lossy()
        );
    }
    Ok(source)
}
