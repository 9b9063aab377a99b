//! The generator: from a service to its client and its server.
//!
//! Generated code names everything by its full path and starts its own names with `__`, so that
//! it neither needs nor hides anything of the user's.

mod client;
mod server;
mod signature;

pub(crate) use client::client;
pub(crate) use server::server;

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{GenericParam, Generics, Type, parse_quote};

use crate::model::{Argument, Method, Service};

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

/// Defines `__Arguments`, which derives one of serde's traits, and gives its type.
fn arguments_struct(
    service: &Service,
    derive: &str,
    fields: TokenStream,
) -> (TokenStream, TokenStream) {
    let generics = arguments_generics(service);
    let (derive, bounds, phantom) = (
        format_ident!("{derive}"),
        &generics.where_clause,
        phantom(service),
    );
    let definition = quote! {
        #[derive(::ringcall::serde::#derive)]
        #[serde(crate = "::ringcall::serde", rename = "arguments", expecting = "named arguments")]
        #[serde(bound(serialize = "", deserialize = "'de: '__message"))]
        struct __Arguments #generics #bounds {
            #fields
            #[serde(skip)]
            __uses: ::core::marker::PhantomData<(&'__message (), #phantom)>,
        }
    };
    let all = service
        .generics
        .params
        .iter()
        .filter_map(|parameter| match parameter {
            GenericParam::Type(parameter) => Some(&parameter.ident),
            GenericParam::Const(parameter) => Some(&parameter.ident),
            GenericParam::Lifetime(_) => None,
        });
    (definition, quote!(__Arguments::<'_, #(#all),*>))
}

/// An item within a method cannot use the service's generics, so the struct repeats them.
fn arguments_generics(service: &Service) -> Generics {
    let mut generics = bounded_generics(service);
    generics.params.insert(0, parse_quote!('__message));
    generics
}

/// The argument as a field of [`arguments_struct`], with this type.
fn argument_field(argument: &Argument, ty: &Type) -> TokenStream {
    let (options, ident) = (&argument.field.options, &argument.ident);
    let ty = with_lifetime(ty.to_token_stream());
    quote!(#(#[serde(#options)])* #ident: #ty,)
}

/// The type with `'__message` for each lifetime that it leaves out.
fn with_lifetime(ty: TokenStream) -> TokenStream {
    let is = |token: Option<&TokenTree>, mark| matches!(token, Some(TokenTree::Punct(p)) if p.as_char() == mark);
    let (mut named, mut tokens) = (TokenStream::new(), ty.into_iter().peekable());
    while let Some(token) = tokens.next() {
        named.extend(match &token {
            TokenTree::Group(group) if group.delimiter() != Delimiter::Brace => {
                let mut inner = Group::new(group.delimiter(), with_lifetime(group.stream()));
                inner.set_span(group.span());
                inner.into_token_stream()
            }
            _ if is(Some(&token), '&') && !is(tokens.peek(), '\'') => {
                quote_spanned!(token.span()=> &'__message)
            }
            _ if is(Some(&token), '\'')
                && tokens.next_if(|name| name.to_string() == "_").is_some() =>
            {
                quote!('__message)
            }
            _ => token.into(),
        });
    }
    named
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

/// The setters that a client and a server share, unless `is_taken` says that a method needs the
/// name. `apply` makes a setter's body of a statement that changes `__options`.
fn setters(
    service: &Service,
    is_taken: impl Fn(&str) -> bool,
    apply: impl Fn(TokenStream) -> TokenStream,
) -> TokenStream {
    let (size, encoding) = (
        quote!(::core::primitive::usize),
        quote!(::ringcall::CompressionEncoding),
    );
    let layer = quote! {
        impl ::ringcall::middleware::Layer<
            ::ringcall::middleware::Next,
            Service: ::ringcall::middleware::CallService,
        > + ::core::marker::Send + ::core::marker::Sync + 'static
    };
    #[rustfmt::skip]
    let setters = [
        ("max_decoding_message_size", &size, " Refuses larger messages. The builder's `max_message_size` holds too."),
        ("max_encoding_message_size", &size, " Sends no larger messages. The builder's `max_message_size` holds too."),
        ("send_compressed", &encoding, " Compresses the messages that go to gRPC peers."),
        ("accept_compressed", &encoding, " Does nothing, since every encoding is accepted. tonic needs it."),
        ("with_layer", &layer, " Passes this service's calls through a tower layer."),
    ];
    let setters = setters.into_iter().filter(|(name, ..)| !is_taken(name));
    let setters = setters.map(|(name, ty, doc)| {
        let (ident, visibility) = (format_ident!("{name}"), &service.visibility);
        let body = match name {
            "accept_compressed" => quote!(self),
            "with_layer" => apply(quote!(__options.layer(__value))),
            _ => apply(quote!(__options.#ident = ::core::option::Option::Some(__value))),
        };
        quote!(#[doc = #doc] #[must_use] #visibility fn #ident(self, __value: #ty) -> Self { #body })
    });
    setters.collect()
}

/// `Clone` and `Debug` for a client or a server, whatever its type parameters implement.
fn clone_and_debug(ident: &syn::Ident, generics: &Generics, ty: &TokenStream) -> TokenStream {
    let (parameters, _, bounds) = generics.split_for_impl();
    let name = ident.to_string();
    quote! {
        #[allow(deprecated)]
        impl #parameters ::core::clone::Clone for #ty #bounds {
            fn clone(&self) -> Self {
                Self(::core::clone::Clone::clone(&self.0), ::core::clone::Clone::clone(&self.1))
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
