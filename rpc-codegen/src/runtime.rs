//! Makes generated code, which says `::ringcall`, use the name that the user's crate has for it.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Group, Ident, Literal, TokenStream, TokenTree};

const USUAL: &str = "ringcall";

/// The name of the dependency in the `Cargo.toml` that is being built, if it is renamed there.
pub(crate) fn other_name() -> Option<String> {
    match crate_name(USUAL) {
        Ok(FoundCrate::Name(name)) if name != USUAL => Some(name),
        _ => None,
    }
}

/// The code, for the crate that is being built.
pub(crate) fn adapt(code: TokenStream) -> TokenStream {
    match other_name() {
        Some(name) => rename(code, &name),
        None => code,
    }
}

/// Renames the start of each path, also in the strings that serde's and prost's derives take.
pub(crate) fn rename(code: TokenStream, name: &str) -> TokenStream {
    let mut tokens: Vec<_> = code.into_iter().collect();
    for index in 0..tokens.len() {
        let mut renamed: TokenTree = match &tokens[index] {
            TokenTree::Group(group) => {
                Group::new(group.delimiter(), rename(group.stream(), name)).into()
            }
            TokenTree::Ident(ident) if ident == USUAL && ends_at_root(&tokens[..index]) => {
                Ident::new(name, ident.span()).into()
            }
            TokenTree::Literal(literal) => match literal.to_string().strip_prefix("\"::ringcall::")
            {
                Some(rest) => {
                    Literal::string(&format!("::{name}::{}", rest.trim_end_matches('"'))).into()
                }
                None => continue,
            },
            _ => continue,
        };
        renamed.set_span(tokens[index].span());
        tokens[index] = renamed;
    }
    tokens.into_iter().collect()
}

/// Whether the tokens end in a `::` that starts a path, as after `impl` and not after `super`.
fn ends_at_root(tokens: &[TokenTree]) -> bool {
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(p) if p.as_char() == ':');
    match tokens {
        [.., a, b] if !is_colon(a) || !is_colon(b) => false,
        [.., TokenTree::Ident(word), _, _] => {
            let is_keyword = syn::parse2::<Ident>(TokenTree::from(word.clone()).into()).is_err();
            is_keyword
                && !["crate", "self", "Self", "super"]
                    .iter()
                    .any(|path| word == path)
        }
        _ => tokens.len() >= 2,
    }
}
