//! The client: a `Channel` with a stub for each method.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::spanned::Spanned;

use super::{
    arguments_struct, bounded_generics, clone_and_debug, codec_at, method_static, phantom,
};
use crate::model::{Arguments, Input, Messages, Method, Packing, Service};

pub(crate) fn client(service: &Service) -> TokenStream {
    let (visibility, attributes) = (&service.visibility, &service.attributes);
    let ident = service.ident_with("Client");
    let generics = &service.generics;
    let (parameters, arguments, own_bounds) = generics.split_for_impl();
    let bounds = bounded_generics(service).where_clause;
    let ty = quote!(#ident #arguments);
    let (declared, channel) = if service.names_its_channel {
        (quote!(<C = ::ringcall::Channel>), quote!(C))
    } else {
        (generics.to_token_stream(), quote!(::ringcall::Channel))
    };
    let phantom = phantom(service);
    let summary = format!(
        " Calls the service `{}`. Clones share one connection.",
        service.ident
    );
    let constructors = constructors(service);
    let stubs = service.methods.iter().map(|method| stub(service, method));
    let clone_and_debug = clone_and_debug(&ident, generics, &ty);
    quote! {
        #[doc = #summary]
        #[doc = ""]
        #(#attributes)*
        #[allow(dead_code)]
        #visibility struct #ident #declared (#channel, #phantom) #own_bounds;

        #[allow(dead_code, deprecated, missing_docs, non_snake_case, clippy::all, clippy::pedantic)]
        impl #parameters #ty #bounds {
            #constructors
            #(#stubs)*
        }

        #[allow(deprecated)]
        impl #parameters ::core::convert::From<::ringcall::Channel> for #ty #own_bounds {
            fn from(__channel: ::ringcall::Channel) -> Self {
                Self(__channel, ::core::marker::PhantomData)
            }
        }

        #[allow(deprecated)]
        impl #parameters ::core::convert::AsRef<::ringcall::Channel> for #ty #own_bounds {
            fn as_ref(&self) -> &::ringcall::Channel {
                &self.0
            }
        }

        #clone_and_debug
    }
}

/// `new` and `connect`, unless the service needs those names.
fn constructors(service: &Service) -> TokenStream {
    let visibility = &service.visibility;
    let new = (!service.has_method("new")).then(|| {
        quote! {
            /// A client that calls through this channel.
            #visibility fn new(channel: ::ringcall::Channel) -> Self {
                Self(channel, ::core::marker::PhantomData)
            }
        }
    });
    let connect = (!service.has_method("connect")).then(|| {
        quote! {
            /// Connects to the server at this address, with default settings.
            #visibility async fn connect(
                address: impl ::std::string::ToString,
            ) -> ::core::result::Result<Self, ::ringcall::Status> {
                let channel = ::ringcall::Channel::connect(address).await?;
                ::core::result::Result::Ok(Self(channel, ::core::marker::PhantomData))
            }
        }
    });
    quote!(#new #connect)
}

fn stub(service: &Service, method: &Method) -> TokenStream {
    let visibility = &service.visibility;
    let (attributes, ident) = (&method.attributes, &method.ident);
    let method_static = method_static(service, method, None);

    let reply = &method.reply.ty;
    let codec = codec_at(service, reply.span());
    let (mut output, mut finish) = if method.reply.streamed {
        let finish = quote!(::ringcall::stub::replies::<#codec, #reply>);
        (quote!(::ringcall::Streaming<#reply>), finish)
    } else {
        let finish = quote!(::ringcall::stub::reply::<#codec, #reply>);
        (quote!(#reply), finish)
    };
    let (signature, request) = match &method.input {
        Input::Request(messages) => {
            output = quote!(::ringcall::Response<#output>);
            from_request(service, messages)
        }
        Input::Arguments(arguments) => {
            finish = quote!(|__reply| #finish(__reply).map(::ringcall::Response::into_inner));
            from_arguments(codec_at(service, ident.span()), arguments)
        }
    };
    if let Some(error) = &method.error {
        let codec = codec_at(service, error.span());
        output.extend(quote!(, ::ringcall::CallError<#error>));
        finish.extend(quote!(.map_err(::ringcall::stub::decode_error::<#codec, #error>)));
    }
    quote! {
        #(#attributes)*
        #visibility fn #ident #signature -> ::ringcall::Call<'_, #output> {
            #method_static
            self.0.call(&__METHOD, #request, #finish)
        }
    }
}

/// The parameters of a stub that takes a `Request`, and the expression that encodes them.
fn from_request(service: &Service, messages: &Messages) -> (TokenStream, TokenStream) {
    let (codec, ty) = (&service.codec, &messages.ty);
    if messages.streamed {
        (
            quote!(<Kind>(&self, request: impl ::ringcall::RequestStream<#ty, Kind>)),
            quote!(::ringcall::stub::send_stream::<#codec, #ty>(
                ::ringcall::RequestStream::into_request_stream(request)
            )),
        )
    } else {
        (
            quote!((&self, request: impl ::ringcall::IntoRequest<#ty>)),
            quote!(::ringcall::stub::send_request::<#codec, #ty>(
                ::ringcall::IntoRequest::into_request(request)
            )),
        )
    }
}

/// The parameters of a stub that takes bare arguments, and the expression that encodes them.
fn from_arguments(codec: TokenStream, arguments: &Arguments) -> (TokenStream, TokenStream) {
    let (mut definition, mut message, mut ty) = (quote!(), quote!(&()), quote!(()));
    if arguments.packing == Packing::Named {
        let fields = arguments.values().map(|argument| &argument.ident);
        let types = arguments.values().map(|_| quote!(_));
        definition = arguments_struct(arguments, quote!(Serialize));
        (message, ty) = (
            quote!(&__Arguments { #(#fields),* }),
            quote!(__Arguments<#(#types),*>),
        );
    } else if let Some(argument) = arguments.values().next() {
        let (ident, declared) = (&argument.ident, &argument.ty);
        (message, ty) = match declared {
            syn::Type::Reference(to) => (quote!(#ident), to.elem.to_token_stream()),
            _ => (quote!(&#ident), quote!(#declared)),
        };
    }
    let request = match arguments.stream() {
        None => quote!(::ringcall::stub::send_arguments::<#codec, #ty>(#message)),
        Some((argument, item)) => {
            let ident = &argument.ident;
            match arguments.packing {
                Packing::Absent => quote! {
                    ::ringcall::stub::send_stream::<#codec, #item>(::ringcall::Request::new(#ident))
                },
                _ => quote! {
                    ::ringcall::stub::send_arguments_and_stream::<#codec, #ty, #item>(#message, #ident)
                },
            }
        }
    };
    let names = arguments.list.iter().map(|argument| &argument.ident);
    let types = arguments.list.iter().map(|argument| &argument.ty);
    (
        quote!((&self, #(#names: #types),*)),
        quote!({ #definition #request }),
    )
}
