//! The generator: from a service to its client and its server.
//!
//! Generated code names everything by its full path and starts its own names with `__`, so that
//! it neither needs nor hides anything of the user's.

mod client;
mod server;
mod signature;

pub(crate) use client::client;
pub(crate) use server::server;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::Generics;

use crate::model::{Argument, Arguments, Method, Service};

/// The `static` that identifies a method. `setters` are further calls on it.
fn method_static(service: &Service, method: &Method, setters: Option<TokenStream>) -> TokenStream {
    let (service_name, codec) = (&service.wire_name, &service.codec);
    let (name, flags) = (&method.wire_name, &method.flags);
    let (requests, replies) = (method.input.streamed(), method.reply.streamed);
    quote! {
        static __METHOD: ::ringcall::Method =
            ::ringcall::stub::method::<#codec>(#service_name, #name, #requests, #replies)
                #(.#flags())* #setters;
    }
}

/// The codec's path, placed at `span`. The compiler blames the codec for a type that it cannot
/// carry, and this puts that error at the user's type or method.
fn codec_at(service: &Service, span: Span) -> TokenStream {
    let tokens = service.codec.to_token_stream().into_iter();
    let placed = tokens.map(|mut token| {
        token.set_span(token.span().located_at(span));
        token
    });
    placed.collect()
}

/// A struct with a field for each argument, which derives one of serde's traits. Each field's type
/// is a parameter, so the struct need not repeat the lifetimes and generics of the real types.
/// `before` gives any field that is to precede an argument's own.
fn arguments_struct(
    arguments: &Arguments,
    derive: TokenStream,
    before: impl Fn(&Argument) -> Option<TokenStream>,
) -> TokenStream {
    let types = field_types(arguments);
    let fields = arguments.values().zip(&types).map(|(argument, ty)| {
        let (before, options, ident) = (before(argument), &argument.field.options, &argument.ident);
        quote!(#before #(#[serde(#options)])* #ident: #ty)
    });
    quote! {
        #[derive(::ringcall::serde::#derive)]
        #[serde(crate = "::ringcall::serde", rename = "arguments", expecting = "named arguments")]
        struct __Arguments<#(#types),*> { #(#fields),* }
    }
}

/// The type parameters of [`arguments_struct`].
fn field_types(arguments: &Arguments) -> Vec<syn::Ident> {
    let count = arguments.values().count();
    (0..count).map(|i| format_ident!("__T{i}")).collect()
}

/// The service's generics, with the bounds that let its messages travel.
fn bounded_generics(service: &Service) -> Generics {
    let mut generics = service.generics.clone();
    let predicates = &mut generics.make_where_clause().predicates;
    predicates.extend(service.bounds.iter().cloned());
    generics
}

/// A type that uses each of the service's type parameters and holds nothing.
fn phantom(service: &Service) -> TokenStream {
    let types = service.generics.type_params().map(|param| &param.ident);
    quote!(::core::marker::PhantomData<fn(#(&#types),*)>)
}

/// `Clone` and `Debug` for a client or a server, whatever its type parameters implement.
fn clone_and_debug(ident: &syn::Ident, generics: &Generics, ty: &TokenStream) -> TokenStream {
    let (parameters, _, bounds) = generics.split_for_impl();
    let name = ident.to_string();
    quote! {
        #[allow(deprecated)]
        impl #parameters ::core::clone::Clone for #ty #bounds {
            fn clone(&self) -> Self {
                Self(::core::clone::Clone::clone(&self.0), ::core::marker::PhantomData)
            }
        }

        #[allow(deprecated)]
        impl #parameters ::core::fmt::Debug for #ty #bounds {
            fn fmt(&self, __f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                __f.debug_struct(#name).finish_non_exhaustive()
            }
        }
    }
}
