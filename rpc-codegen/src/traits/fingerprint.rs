//! `#[derive(Fingerprint)]`: describes the type that rkyv's derive makes from the same item.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Data, DeriveInput, Field, Fields, LitStr, Token, Type, WherePredicate, parse_quote,
};

use super::types;
use crate::runtime::adapt;

/// Expands `#[derive(Fingerprint)]`.
pub fn expand(item: TokenStream) -> TokenStream {
    let derived = syn::parse2(item).and_then(|input: DeriveInput| {
        let (checks, implementation) = (width_checks(&input.data), derive(&input)?);
        Ok(quote!(#checks #implementation))
    });
    derived.map_or_else(syn::Error::into_compile_error, adapt)
}

/// Refuses fields that rkyv would cut short. A `with` wrapper chooses its own form.
fn width_checks(data: &Data) -> TokenStream {
    let fields: Vec<_> = match data {
        Data::Struct(data) => data.fields.iter().collect(),
        Data::Enum(data) => data.variants.iter().flat_map(|v| &v.fields).collect(),
        Data::Union(_) => Vec::new(),
    };
    (fields.into_iter())
        .filter(|field| rkyv_option(&field.attrs, "with").is_none())
        .flat_map(|field| types::rkyv_width_checks(&field.ty))
        .collect()
}

fn derive(input: &DeriveInput) -> syn::Result<TokenStream> {
    let name = input.ident.unraw().to_string();
    let mut parts = Parts {
        input,
        is_own_archive: false,
        bounds: Vec::new(),
    };
    let mut archived = match rkyv_option(&input.attrs, "archived") {
        Some(ident) => ident,
        None => format_ident!("Archived{name}").into_token_stream(),
    };
    if let Some(other) = rkyv_option(&input.attrs, "as") {
        let other: Type = syn::parse2(other)?;
        if ["Self", &name]
            .iter()
            .all(|own| types::named(&other, own).is_none())
        {
            // It is archived as another type, which describes itself.
            return Ok(quote!());
        }
        (archived, parts.is_own_archive) = (input.ident.to_token_stream(), true);
    } else if let Some(bounds) = rkyv_option(&input.attrs, "archive_bounds") {
        let list = Punctuated::<WherePredicate, Token![,]>::parse_terminated;
        parts.bounds.extend(list.parse2(bounds)?);
    }

    let mut steps = TokenStream::new();
    match &input.data {
        Data::Struct(data) => {
            // With no names of fields, only its own tells `Metres(u32)` from `Feet(u32)`.
            if !matches!(data.fields, Fields::Named(_)) {
                steps.extend(quote!(__structure.name(#name);));
            }
            steps.extend(parts.of(&data.fields)?);
        }
        Data::Enum(data) => {
            for variant in &data.variants {
                let name = variant.ident.unraw().to_string();
                steps.extend(quote!(__structure.name("|").name(#name);));
                if let Some((_, tag)) = &variant.discriminant {
                    steps.extend(quote!(__structure.name("=").number((#tag) as usize);));
                }
                steps.extend(parts.of(&variant.fields)?);
            }
        }
        Data::Union(_) => {
            let message = "`Fingerprint` is derived for a struct or an enum";
            return Err(syn::Error::new_spanned(&input.ident, message));
        }
    }

    let mut generics = input.generics.clone();
    generics.make_where_clause().predicates.extend(parts.bounds);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(deprecated, clippy::all, clippy::pedantic)]
        impl #parameters ::ringcall::codec::Fingerprint for #archived #arguments #bounds {
            fn describe(__structure: &mut ::ringcall::codec::Structure) {
                __structure.number(::core::mem::size_of::<Self>());
                #steps
            }
        }
    })
}

/// Describes fields, and gathers the bounds that this takes.
struct Parts<'a> {
    input: &'a DeriveInput,
    /// Whether the item is `#[rkyv(as = Self)]`, so that its fields are archived types already.
    is_own_archive: bool,
    bounds: Vec<WherePredicate>,
}

impl Parts<'_> {
    fn of(&mut self, fields: &Fields) -> syn::Result<TokenStream> {
        fields.iter().map(|field| self.field(field)).collect()
    }

    fn field(&mut self, field: &Field) -> syn::Result<TokenStream> {
        let (ty, rkyv) = (&field.ty, quote!(::ringcall::rkyv));
        let fingerprint = quote!(::ringcall::codec::Fingerprint);
        let (source, archive) = match rkyv_option(&field.attrs, "with") {
            Some(with) => (with, quote!(#rkyv::with::ArchiveWith<#ty>)),
            None => (quote!(#ty), quote!(#rkyv::Archive)),
        };
        let archived = match self.is_own_archive {
            true => quote!(#ty),
            false => quote!(<#source as #archive>::Archived),
        };
        let opaque = opaque(field)?;

        if rkyv_option(&field.attrs, "omit_bounds").is_none() {
            if !self.is_own_archive {
                self.bounds.push(parse_quote!(#source: #archive));
            }
            if opaque.is_none() {
                self.bounds.push(parse_quote!(#archived: #fingerprint));
            }
        } else {
            // A bound on a recursive field would need itself, so its parameters are bounded.
            let parameters = self.input.generics.type_params().map(|p| &p.ident);
            for parameter in parameters.filter(|p| types::mentions(ty, p)) {
                self.bounds.push(parse_quote!(#parameter: #rkyv::Archive));
                (self.bounds)
                    .push(parse_quote!(<#parameter as #rkyv::Archive>::Archived: #fingerprint));
            }
        }

        let name = field.ident.as_ref().map(|ident| ident.unraw().to_string());
        let name = name.unwrap_or_default();
        Ok(match opaque {
            Some(format) => quote! {
                __structure.name(#name).name(#format).number(::core::mem::size_of::<#archived>());
            },
            None => quote!(__structure.name(#name).part::<#archived>();),
        })
    }
}

/// The name in `#[fingerprint(opaque = "…")]`.
fn opaque(field: &Field) -> syn::Result<Option<LitStr>> {
    let mut name = None;
    for attribute in (field.attrs.iter()).filter(|a| a.path().is_ident("fingerprint")) {
        attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("opaque") {
                return Err(meta.error("expected `opaque = \"…\"`"));
            }
            name = Some(meta.value()?.parse()?);
            Ok(())
        })?;
    }
    Ok(name)
}

/// What follows `key` in `#[rkyv(…)]`, without its `=` or brackets. rkyv reports malformed options.
fn rkyv_option(attributes: &[Attribute], key: &str) -> Option<TokenStream> {
    let mut found = None;
    for attribute in attributes.iter().filter(|a| a.path().is_ident("rkyv")) {
        let _ = attribute.parse_nested_meta(|meta| {
            let value = if meta.input.peek(Token![=]) {
                meta.value()?.parse::<Type>()?.into_token_stream()
            } else if meta.input.is_empty() || meta.input.peek(Token![,]) {
                TokenStream::new()
            } else {
                match meta.input.parse()? {
                    TokenTree::Group(group) => group.stream(),
                    other => other.into(),
                }
            };
            if meta.path.is_ident(key) {
                found = Some(value);
            }
            Ok(())
        });
    }
    found
}
