//! The client: a `Channel` with a stub for each method.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use super::{
    argument_field, arguments_struct, bounded_generics, clone_and_debug, codec_at, method_static,
    phantom,
};
use crate::model::{
    Argument, Arguments, Ignorable, Input, Messages, Method, Packing, Passing, Service,
};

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

/// The constructors and the setters, unless the service needs those names.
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
    let configure = |change| quote!(Self(self.0.configure(move |__options| #change), ::core::marker::PhantomData));
    let with_interceptor = (!service.has_method("with_interceptor")).then(|| {
        quote! {
            /// A client whose calls pass `interceptor`, and then the channel's own middleware.
            #visibility fn with_interceptor(
                __channel: ::ringcall::Channel,
                __interceptor: impl ::ringcall::middleware::Interceptor + ::core::marker::Send + 'static,
            ) -> Self {
                let __channel = __channel.configure(|__options| __options.intercept_client(__interceptor));
                Self(__channel, ::core::marker::PhantomData)
            }
        }
    });
    let setters = super::setters(service, |name| service.has_method(name), configure);
    quote!(#new #connect #with_interceptor #setters)
}

fn stub(service: &Service, method: &Method) -> TokenStream {
    let visibility = &service.visibility;
    let (attributes, ident) = (&method.attributes, &method.ident);
    let method_static = method_static(service, method, None);

    let reply = &method.reply.ty;
    let codec = codec_at(service, reply.span());
    let (mut output, mut finish) = if method.has_flag("one_way") {
        (quote!(()), quote!(::ringcall::stub::sent))
    } else if method.reply.streamed {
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
            if let (Packing::Bare | Packing::Announced, Some(argument)) =
                (arguments.packing, arguments.values().next())
            {
                let name = argument.ident.unraw().to_string();
                finish.extend(quote! {
                    .map_err(|__status| ::ringcall::stub::name_argument(__status, &__METHOD, #name))
                });
            }
            from_arguments(service, codec_at(service, ident.span()), arguments)
        }
    };
    if let Some(error) = &method.error {
        let codec = codec_at(service, error.span());
        output.extend(quote!(, ::ringcall::CallError<#error>));
        finish.extend(quote!(.map_err(::ringcall::stub::decode_error::<#codec, #error>)));
    }
    // Inlined, it builds the call in the caller's future, which spares two copies of that.
    quote! {
        #(#attributes)*
        #[inline(always)]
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
fn from_arguments(
    service: &Service,
    codec: TokenStream,
    arguments: &Arguments,
) -> (TokenStream, TokenStream) {
    let (mut definition, mut message, mut ty) = (quote!(), quote!(&()), quote!(()));
    if arguments.packing == Packing::Named {
        let (fields, values) = named_fields(arguments);
        (definition, ty) = arguments_struct(service, "Serialize", fields);
        message = quote!(&#ty { #values __uses: ::core::marker::PhantomData });
    } else if let Some(argument) = arguments.values().next() {
        let (ident, declared) = (&argument.ident, &argument.ty);
        (message, ty) = match declared {
            syn::Type::Reference(to) => (quote!(#ident), to.elem.to_token_stream()),
            _ => (quote!(&#ident), quote!(#declared)),
        };
        if let Some(ignorable) = is_ignorable(argument) {
            message = quote!(&::ringcall::stub::Marked(#message, #ignorable));
            ty = quote!(::ringcall::stub::Marked<'_, #ty>);
        }
    }
    let request = match arguments.stream() {
        None => quote!(::ringcall::stub::send_arguments::<#codec, #ty>(#message)),
        Some((argument, item)) => {
            let ident = &argument.ident;
            let (leads, announced) = (
                arguments.values().next().is_some(),
                arguments.packing == Packing::Announced,
            );
            let request = if announced && !leads {
                quote!(::ringcall::stub::send_stream::<#codec, #item>(::ringcall::Request::new(#ident)))
            } else {
                quote!(::ringcall::stub::send_arguments_and_stream::<#codec, #ty, #item>(#message, #ident))
            };
            match announced {
                true => quote!(::ringcall::stub::announce(#request, #leads)),
                false => request,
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

/// The fields of the struct of arguments, each after any mark of its own, and their values.
fn named_fields(arguments: &Arguments) -> (TokenStream, TokenStream) {
    let (mut fields, mut values) = (TokenStream::new(), TokenStream::new());
    if arguments.flattens() {
        fields = quote!(#[serde(rename = "\0")] __flattens: (),);
        values = quote!(__flattens: (),);
    }
    for argument in arguments.values() {
        let ident = &argument.ident;
        if let Some(ignorable) = is_ignorable(argument) {
            let (mark, key) = (
                format_ident!("__mark_{}", ident),
                format!("\0{}", argument.field.sent_as),
            );
            let ty = match argument.ignorable {
                Ignorable::IfNil => quote!(()),
                _ => quote!(::core::primitive::bool),
            };
            fields.extend(quote!(#[serde(rename = #key)] #mark: #ty,));
            values = quote!(#mark: #ignorable, #values);
        }
        fields.extend(argument_field(argument, &argument.ty));
        values.extend(quote!(#ident,));
    }
    (fields, values)
}

/// The expression for whether a server may drop the argument, if the client is to say.
fn is_ignorable(argument: &Argument) -> Option<TokenStream> {
    let (ident, owner) = (&argument.ident, argument.owner());
    match argument.ignorable {
        Ignorable::Unmarked => None,
        Ignorable::IfNil => Some(quote!(())),
        Ignorable::Always => Some(quote!(true)),
        Ignorable::IfNone => Some(quote!(#ident.is_none())),
        Ignorable::IfDefault => {
            let default = match &argument.field.default_function {
                Some(function) => quote!(#function),
                None => quote!(::core::default::Default::default),
            };
            let (ty, value) = match (&argument.passing, &argument.ty) {
                (Passing::Lent(_), syn::Type::Reference(to)) => (&*to.elem, quote!(#ident)),
                (_, ty) => (ty, quote!(&#ident)),
            };
            Some(quote!({
                #[allow(unused_imports)]
                use ::ringcall::stub::Incomparable as _;
                let __default: #owner = #default();
                ::ringcall::stub::Pair::<#ty>(#value, &__default).equal()
            }))
        }
    }
}
