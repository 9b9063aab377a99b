//! `#[ringcall::message]`: the derives that a codec needs, through ringcall's re-exports.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::Parser;
use syn::{Data, DeriveInput};

use super::{CodecKind, parse_codec};
use crate::runtime::adapt;

/// Expands `#[ringcall::message]`.
pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let derives = derives(options, item.clone()).map_or_else(syn::Error::into_compile_error, adapt);
    quote!(#derives #item)
}

fn derives(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    let mut codec = CodecKind::MessagePack;
    let parser = syn::meta::parser(|meta| {
        if !meta.path.is_ident("codec") {
            return Err(meta.error("expected `codec = …`"));
        }
        codec = CodecKind::of(&parse_codec(&meta)?);
        Ok(())
    });
    parser.parse2(options)?;
    let misplaced = "`#[ringcall::message]` goes on a struct or an enum";
    let input: DeriveInput = syn::parse2(item).map_err(|e| syn::Error::new(e.span(), misplaced))?;
    Ok(match (codec, &input.data) {
        (_, Data::Union(_)) => return Err(syn::Error::new_spanned(input.ident, misplaced)),
        (CodecKind::Prost, data) => {
            let derive = if let Data::Enum(_) = data {
                quote!(Oneof)
            } else {
                quote!(Message)
            };
            quote! {
                #[derive(::ringcall::prost::#derive)]
                #[prost(prost_path = "::ringcall::stub::prost")]
            }
        }
        (CodecKind::Rkyv, _) => quote! {
            #[derive(::ringcall::rkyv::Archive, ::ringcall::rkyv::Serialize, ::ringcall::rkyv::Deserialize)]
            #[derive(::ringcall::codec::Fingerprint)]
            #[rkyv(crate = ::ringcall::rkyv)]
        },
        (CodecKind::MessagePack | CodecKind::Other, _) => quote! {
            #[derive(::ringcall::serde::Serialize, ::ringcall::serde::Deserialize)]
            #[serde(crate = "::ringcall::serde")]
        },
    })
}
