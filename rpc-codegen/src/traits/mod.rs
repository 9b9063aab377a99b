//! The front end for traits: `#[ringcall::service]` and `#[ringcall::message]`.

mod conditions;
pub(crate) mod fingerprint;
pub(crate) mod message;
mod method;
mod serde;
mod types;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{
    Attribute, ItemTrait, LitStr, Path, ReturnType, Token, TraitItem, TypeParamBound,
    WherePredicate, parse_quote,
};

use crate::generate;
use crate::model::{Input, Method, Passing, Service};
use crate::runtime::adapt;

/// Expands `#[ringcall::service]`.
pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut definition: ItemTrait = match syn::parse2(item.clone()) {
        Ok(definition) => definition,
        Err(error) => {
            let message = format!("`#[ringcall::service]` goes on a trait of `async fn`s: {error}");
            let error = syn::Error::new(error.span(), message).into_compile_error();
            return quote!(#error #item);
        }
    };
    if let Some(forms) = conditions::split(&options, &definition) {
        return adapt(forms);
    }
    let mut mistakes = Mistakes::default();
    let service = parse(options, &definition, &mut mistakes);
    rewrite(&mut definition, &service);
    let rest = match mistakes.0 {
        Some(errors) => errors.into_compile_error(),
        None => [
            width_checks(&service),
            generate::client(&service),
            generate::server(&service),
        ]
        .into_iter()
        .collect(),
    };
    let rest = adapt(rest);
    quote!(#definition #rest)
}

/// Refuses messages that rkyv would cut short.
fn width_checks(service: &Service) -> TokenStream {
    let mut checks = TokenStream::new();
    if CodecKind::of(&service.codec) != CodecKind::Rkyv {
        return checks;
    }
    for method in &service.methods {
        let mut messages = vec![&method.reply.ty];
        messages.extend(&method.error);
        if let Input::Arguments(arguments) = &method.input {
            messages.extend(arguments.list.iter().map(|argument| &argument.ty));
        }
        let conditions = method
            .attributes
            .iter()
            .filter(|a| a.path().is_ident("cfg"));
        let conditions = quote!(#(#conditions)*);
        for check in messages.into_iter().flat_map(types::rkyv_width_checks) {
            checks.extend(quote!(#conditions #check));
        }
    }
    checks
}

/// Everything that is wrong with a trait, to be reported at once.
#[derive(Default)]
struct Mistakes(Option<syn::Error>);

impl Mistakes {
    fn add(&mut self, place: impl ToTokens, message: impl std::fmt::Display) {
        self.check(Err(syn::Error::new_spanned(place, message)));
    }

    fn check(&mut self, result: syn::Result<()>) {
        match (&mut self.0, result) {
            (_, Ok(())) => {}
            (Some(errors), Err(error)) => errors.combine(error),
            (None, Err(error)) => self.0 = Some(error),
        }
    }
}

/// The codecs whose rules the macros know. They see only names, so they go by the name.
#[derive(Clone, Copy, PartialEq)]
enum CodecKind {
    MessagePack,
    Prost,
    Rkyv,
    Other,
}

impl CodecKind {
    fn of(path: &Path) -> Self {
        match path
            .segments
            .last()
            .map(|last| last.ident.to_string())
            .as_deref()
        {
            Some("MessagePack") => Self::MessagePack,
            Some("Prost") => Self::Prost,
            Some("Rkyv") => Self::Rkyv,
            _ => Self::Other,
        }
    }
}

/// Parses the value of `codec = …`. The name of a built-in codec needs no import.
fn parse_codec(meta: &syn::meta::ParseNestedMeta<'_>) -> syn::Result<Path> {
    let path: Path = meta.value()?.parse().map_err(|error| {
        syn::Error::new(error.span(), "expected a type, such as `codec = Prost`")
    })?;
    Ok(match path.get_ident() {
        Some(name) if CodecKind::of(&path) != CodecKind::Other => {
            parse_quote!(::ringcall::codec::#name)
        }
        _ => path,
    })
}

/// Parses the value of `name = "…"`.
fn parse_name(meta: &syn::meta::ParseNestedMeta<'_>) -> syn::Result<String> {
    let literal: LitStr = meta.value()?.parse()?;
    let name = literal.value();
    if name.is_empty()
        || !name
            .chars()
            .all(|c| c.is_alphanumeric() || "_.-".contains(c))
    {
        let message = "a name is made of letters, digits, `_`, `.` and `-`";
        return Err(syn::Error::new_spanned(literal, message));
    }
    Ok(name)
}

fn parse(options: TokenStream, definition: &ItemTrait, mistakes: &mut Mistakes) -> Service {
    let mut wire_name = definition.ident.unraw().to_string();
    let mut codec = parse_quote!(::ringcall::codec::MessagePack);
    let mut is_local = false;
    let parser = syn::meta::parser(|meta| {
        if meta.path.is_ident("local") {
            is_local = true;
        } else if meta.path.is_ident("name") {
            wire_name = parse_name(&meta)?;
        } else if meta.path.is_ident("codec") {
            codec = parse_codec(&meta)?;
        } else {
            return Err(meta.error("expected `name = \"…\"`, `codec = …` or `local`"));
        }
        Ok(())
    });
    mistakes.check(parser.parse2(options));
    for lifetime in definition.generics.lifetimes() {
        mistakes.add(
            lifetime,
            "a service outlives every borrow: remove this lifetime",
        );
    }

    let mut methods: Vec<Method> = Vec::new();
    for item in &definition.items {
        let TraitItem::Fn(function) = item else {
            let message = "a service holds only `async fn`s: move this out, or make it a type parameter of the trait";
            mistakes.add(item, message);
            continue;
        };
        let method = method::parse(function, CodecKind::of(&codec), mistakes);
        // Methods under `cfg` may be alternatives of one another.
        let conditional = |m: &Method| m.attributes.iter().any(|a| a.path().is_ident("cfg"));
        let clashes = |m: &&Method| {
            m.wire_name == method.wire_name && !(conditional(m) && conditional(&method))
        };
        if let Some(other) = methods.iter().find(clashes) {
            let message = format!(
                "`{}` and `{}` are both called \"{}\" on the wire: give one another `#[rpc(name = \"…\")]`",
                other.ident, method.ident, method.wire_name,
            );
            mistakes.add(&method.ident, message);
        }
        methods.push(method);
    }
    Service {
        ident: definition.ident.clone(),
        wire_name,
        visibility: definition.vis.clone(),
        attributes: carried(&definition.attrs),
        generics: definition.generics.clone(),
        bounds: bounds(&definition.generics, &codec, &methods),
        codec,
        names_its_channel: false,
        has_descriptors: false,
        is_local,
        methods,
    }
}

/// The attributes that also belong on what is generated from an item.
fn carried(attributes: &[Attribute]) -> Vec<Attribute> {
    let names = ["doc", "cfg", "cfg_attr", "deprecated", "allow"];
    let wanted = |a: &&Attribute| names.iter().any(|name| a.path().is_ident(name));
    attributes.iter().filter(wanted).cloned().collect()
}

/// Bounds each message type that depends on a type parameter, so that the trait need not.
fn bounds(generics: &syn::Generics, codec: &Path, methods: &[Method]) -> Vec<WherePredicate> {
    let mut messages = Vec::new();
    for method in methods {
        messages.push(&method.reply.ty);
        messages.extend(&method.error);
        if let Input::Arguments(arguments) = &method.input {
            let owned = arguments.list.iter().filter(|argument| !argument.borrows);
            messages.extend(owned.map(|argument| match &argument.passing {
                Passing::Stream(item) => item,
                _ => types::referent(&argument.ty),
            }));
        }
    }
    let parameters: Vec<_> = generics.type_params().map(|p| &p.ident).collect();
    let mut bounds: Vec<_> = parameters
        .iter()
        .map(|p| parse_quote!(#p: 'static))
        .collect();
    messages.retain(|ty| parameters.iter().any(|p| types::mentions(ty, p)));
    for ty in messages {
        bounds.push(parse_quote!(#ty: ::core::marker::Send + ::core::marker::Sync));
        bounds.push(match CodecKind::of(codec) {
            CodecKind::MessagePack => {
                parse_quote!(#ty: ::ringcall::serde::Serialize + ::ringcall::serde::de::DeserializeOwned)
            }
            _ => parse_quote!(#codec: ::ringcall::codec::Encode<#ty> + ::ringcall::codec::DecodeOwned<#ty>),
        });
    }
    bounds
}

/// Gives the trait its bounds for threads, and removes the attributes read here.
fn rewrite(definition: &mut ItemTrait, service: &Service) {
    let (state, future) = service.thread_bounds();
    let supertraits: Punctuated<TypeParamBound, Token![+]> = parse_quote!(#state);
    definition.supertraits.extend(supertraits);
    // A method takes `&self` whatever it is called.
    definition
        .attrs
        .push(parse_quote!(#[allow(clippy::wrong_self_convention)]));
    for item in &mut definition.items {
        let TraitItem::Fn(function) = item else {
            continue;
        };
        function.attrs.retain(|a| !a.path().is_ident("rpc"));
        for input in &mut function.sig.inputs {
            if let syn::FnArg::Typed(argument) = input {
                (argument.attrs)
                    .retain(|a| !a.path().is_ident("serde") && !a.path().is_ident("rpc"));
            }
        }
        if function.sig.asyncness.take().is_none() {
            continue;
        }
        let output = match &function.sig.output {
            ReturnType::Default => quote!(()),
            ReturnType::Type(_, ty) => quote!(#ty),
        };
        function.sig.output =
            parse_quote!(-> impl ::core::future::Future<Output = #output> #future);
        if let Some(body) = &mut function.default {
            *body = parse_quote!({ async move #body });
            function
                .attrs
                .push(parse_quote!(#[allow(clippy::manual_async_fn)]));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn width_checks_in(code: TokenStream) -> usize {
        code.to_string().matches("rkyv drops the high bits").count()
    }

    #[test]
    fn pointer_sized_fields_are_checked_at_any_depth() {
        for (item, checks) in [
            (
                quote!(
                    struct A(usize, u64);
                ),
                1,
            ),
            (
                quote!(
                    struct A {
                        a: Vec<(u8, [Option<isize>; 2])>,
                    }
                ),
                1,
            ),
            (
                quote!(
                    enum A {
                        B(NonZeroUsize),
                        C { d: NonZero<core::primitive::isize> },
                    }
                ),
                2,
            ),
            (
                quote!(
                    struct A(#[rkyv(with = Skip)] usize);
                ),
                0,
            ),
            (
                quote!(
                    struct A<const N: usize>([u8; size_of::<usize>()], PhantomData<usize>);
                ),
                0,
            ),
        ] {
            assert_eq!(
                width_checks_in(fingerprint::expand(item.clone())),
                checks,
                "{item}"
            );
        }
    }

    #[test]
    fn pointer_sized_arguments_replies_and_errors_are_checked_under_rkyv_alone() {
        let service = quote! {
            trait A {
                async fn a(&self, at: &Archived<Vec<usize>>) -> Result<Streaming<usize>, isize>;
                async fn b(&self, all: Streaming<usize>) -> Result<u64, Status>;
            }
        };
        assert_eq!(
            width_checks_in(expand(quote!(codec = Rkyv), service.clone())),
            4
        );
        assert_eq!(width_checks_in(expand(quote!(), service)), 0);
    }
}
