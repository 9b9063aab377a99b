//! Settles `#[cfg_attr]` around the attributes that the macro reads.
//!
//! A macro cannot tell whether a condition holds. So it gives back the trait twice, for when it
//! does and for when it does not, and the compiler expands the one that applies.

use proc_macro2::{TokenStream, TokenTree};
use quote::quote;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Attribute, FnArg, ItemTrait, Meta, Token, TraitItem, parse_quote};

/// Both forms of the trait, if it has such a condition. `options` are the macro's.
pub(super) fn split(options: &TokenStream, definition: &ItemTrait) -> Option<TokenStream> {
    let mut forms = [definition.clone(), definition.clone()];
    let mut conditions = lists(&mut forms[0])
        .into_iter()
        .flatten()
        .filter_map(|a| parts(a));
    let (condition, _) = conditions.find(|(_, inner)| inner.iter().any(is_read))?;
    for (form, holds) in forms.iter_mut().zip([true, false]) {
        for list in lists(form) {
            let settled = list
                .drain(..)
                .flat_map(|attribute| match parts(&attribute) {
                    Some((own, inner)) if own.to_string() == condition.to_string() => {
                        let inner = inner.into_iter().filter(|_| holds);
                        inner.map(|meta| parse_quote!(#[#meta])).collect()
                    }
                    _ => vec![attribute],
                });
            *list = settled.collect();
        }
    }
    let [with, without] = forms;
    Some(quote! {
        #[cfg(#condition)] #[::ringcall::service(#options)] #with
        #[cfg(not(#condition))] #[::ringcall::service(#options)] #without
    })
}

/// The attributes of each method and each argument.
fn lists(definition: &mut ItemTrait) -> Vec<&mut Vec<Attribute>> {
    let mut lists = Vec::new();
    for item in &mut definition.items {
        let TraitItem::Fn(function) = item else {
            continue;
        };
        lists.push(&mut function.attrs);
        for input in &mut function.sig.inputs {
            if let FnArg::Typed(argument) = input {
                lists.push(&mut argument.attrs);
            }
        }
    }
    lists
}

/// The condition of a `cfg_attr`, and the attributes under it. The compiler reports a malformed one.
fn parts(attribute: &Attribute) -> Option<(TokenStream, Vec<Meta>)> {
    let list = attribute
        .meta
        .require_list()
        .ok()
        .filter(|list| list.path.is_ident("cfg_attr"))?;
    let mut tokens = list.tokens.clone().into_iter();
    let is_comma = |token: &TokenTree| matches!(token, TokenTree::Punct(p) if p.as_char() == ',');
    let condition = tokens
        .by_ref()
        .take_while(|token| !is_comma(token))
        .collect();
    let inner = Punctuated::<Meta, Token![,]>::parse_terminated
        .parse2(tokens.collect())
        .ok()?;
    Some((condition, inner.into_iter().collect()))
}

fn is_read(meta: &Meta) -> bool {
    let nested = parts(&parse_quote!(#[#meta]));
    ["rpc", "serde", "cfg"]
        .iter()
        .any(|name| meta.path().is_ident(name))
        || nested.is_some_and(|(_, inner)| inner.iter().any(is_read))
}
