//! What can be told about a type from how it is written.

use proc_macro2::TokenStream;
use quote::quote_spanned;
use syn::visit::{self, Visit};
use syn::{GenericArgument, Ident, Lifetime, PathArguments, Type};

use super::Mistakes;

/// The type without parentheses, or the invisible ones that `macro_rules!` adds.
pub(super) fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        _ => ty,
    }
}

/// The type arguments of `ty`, if its path ends in `name`.
pub(super) fn named<'a>(ty: &'a Type, name: &str) -> Option<Vec<&'a Type>> {
    let Type::Path(path) = bare(ty) else {
        return None;
    };
    let last = path
        .path
        .segments
        .last()
        .filter(|last| last.ident == name)?;
    let PathArguments::AngleBracketed(brackets) = &last.arguments else {
        return Some(Vec::new());
    };
    let types = brackets.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    });
    Some(types.collect())
}

/// The `T` of `Streaming<T>`.
pub(super) fn stream_item(ty: &Type) -> Option<&Type> {
    named(ty, "Streaming")?.pop()
}

pub(super) fn is_context(ty: &Type) -> bool {
    matches!(bare(ty), Type::Reference(to) if to.mutability.is_none() && named(&to.elem, "Context").is_some())
}

/// The `T` of `&T` or `&[T]`.
pub(super) fn referent(ty: &Type) -> &Type {
    match bare(ty) {
        Type::Reference(reference) => referent(&reference.elem),
        Type::Slice(slice) => &slice.elem,
        other => other,
    }
}

/// Every type, name and lifetime within a type, itself included.
#[derive(Default)]
struct Contents<'a> {
    types: Vec<&'a Type>,
    idents: Vec<&'a Ident>,
    lifetimes: Vec<&'a Lifetime>,
}

impl<'a> Contents<'a> {
    fn of(ty: &'a Type) -> Self {
        let mut contents = Self::default();
        contents.visit_type(ty);
        contents
    }
}

impl<'a> Visit<'a> for Contents<'a> {
    fn visit_type(&mut self, ty: &'a Type) {
        self.types.push(bare(ty));
        visit::visit_type(self, bare(ty));
    }

    fn visit_ident(&mut self, ident: &'a Ident) {
        self.idents.push(ident);
    }

    fn visit_lifetime(&mut self, lifetime: &'a Lifetime) {
        self.lifetimes.push(lifetime);
    }
}

pub(super) fn mentions(ty: &Type, ident: &Ident) -> bool {
    Contents::of(ty).idents.contains(&ident)
}

pub(super) fn borrows(ty: &Type) -> bool {
    let contents = Contents::of(ty);
    contents
        .types
        .iter()
        .any(|ty| matches!(ty, Type::Reference(_)))
        || contents
            .lifetimes
            .iter()
            .any(|lifetime| lifetime.ident != "static")
}

/// For each pointer-sized integer that `ty` holds, an item that compiles only if rkyv keeps all of
/// its bits. That depends on rkyv's features, which a macro cannot see.
pub(super) fn rkyv_width_checks(ty: &Type) -> Vec<TokenStream> {
    struct Checks(Vec<TokenStream>);

    impl Visit<'_> for Checks {
        fn visit_path_segment(&mut self, segment: &syn::PathSegment) {
            let name = segment.ident.to_string();
            let wide = match name.as_str() {
                "usize" => "u64",
                "isize" => "i64",
                "NonZeroUsize" => "NonZeroU64",
                "NonZeroIsize" => "NonZeroI64",
                "PhantomData" => return,
                _ => return visit::visit_path_segment(self, segment),
            };
            let message = format!("rkyv drops the high bits of `{name}`: use `{wide}`");
            self.0.push(quote_spanned! {segment.ident.span()=>
                const _: () = ::core::assert!(::ringcall::stub::RKYV_KEEPS_64_BITS, #message);
            });
        }

        /// The length of an array is not in the archive.
        fn visit_expr(&mut self, _: &syn::Expr) {}
    }

    let mut checks = Checks(Vec::new());
    checks.visit_type(ty);
    checks.0
}

/// Reports whatever in `ty` cannot be part of a message.
pub(super) fn check(ty: &Type, mistakes: &mut Mistakes) {
    let contents = Contents::of(ty);
    for ident in contents.idents.into_iter().filter(|ident| *ident == "Self") {
        mistakes.add(
            ident,
            "the client has no `Self`: name the type, or make it a type parameter of the trait",
        );
    }
    for ty in contents.types {
        let message = match ty {
            Type::ImplTrait(_) | Type::TraitObject(_) => {
                "the other side must know what to decode: name the type, or use `Streaming<T>` for a stream"
            }
            Type::Reference(to) if to.mutability.is_some() => {
                "changes do not reach the caller: take the value, and return the new one"
            }
            Type::Reference(to) if to.lifetime.as_ref().is_some_and(|l| l.ident == "static") => {
                "a message does not live for `'static`: use an owned type such as `String`"
            }
            _ if stream_item(ty).is_some() => {
                "a `Streaming` cannot be inside another type: make it a whole argument, or the whole `Ok` value"
            }
            _ => continue,
        };
        mistakes.add(ty, message);
    }
}

/// Like [`check`], for a type that outlives its message.
pub(super) fn check_owned(ty: &Type, mistakes: &mut Mistakes) {
    if borrows(ty) {
        mistakes.add(
            ty,
            "only arguments can borrow: use an owned type such as `String` or `Bytes`",
        );
    } else {
        check(ty, mistakes);
    }
}
