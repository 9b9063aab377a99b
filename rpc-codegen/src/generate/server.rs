//! The server: a wrapper that routes each method to its handler.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, parse_quote};

use super::{
    argument_field, arguments_generics, arguments_struct, bounded_generics, clone_and_debug,
    codec_at, method_static, phantom, signature, with_lifetime,
};
use crate::model::{Argument, Arguments, Input, Method, Packing, Passing, Service};

pub(crate) fn server(service: &Service) -> TokenStream {
    let (visibility, attributes) = (&service.visibility, &service.attributes);
    let ident = service.ident_with("Server");
    let handlers = handlers_trait(service);

    let mut generics = service.generics.clone();
    generics.params.insert(0, parse_quote!(__Impl));
    let (parameters, arguments, own_bounds) = generics.split_for_impl();
    let ty = quote!(#ident #arguments);
    let mut bounded = bounded_generics(service);
    let bounds = bounded.make_where_clause();
    bounds.predicates.push(parse_quote!(__Impl: #handlers));

    let phantom = phantom(service);
    let summary = format!(
        " Serves an implementation of `{}`. Pass it to `add_service`.",
        service.ident
    );
    let routes = service.methods.iter().map(|method| route(service, method));
    let describe = (service.has_descriptors)
        .then(|| quote!(__routes.describe(SERVICE_NAME, FILE_DESCRIPTOR_SET);));
    let setters = super::setters(
        service,
        |_| false,
        |change| quote!(let mut __server = self; let (__options, _) = &mut __server.1; #change; __server),
    );
    let name = &service.wire_name;
    let (pointer, from_pointer) = match service.is_local {
        true => (quote!(::std::rc::Rc), quote!(from_rc)),
        false => (quote!(::std::sync::Arc), quote!(from_arc)),
    };
    let clone_and_debug = clone_and_debug(&ident, &generics, &ty);
    quote! {
        #[doc = #summary]
        #[doc = ""]
        #(#attributes)*
        #[allow(dead_code)]
        #visibility struct #ident #generics (#pointer<__Impl>, (::ringcall::middleware::Options, #phantom)) #own_bounds;

        #[allow(dead_code, deprecated, clippy::all, clippy::pedantic)]
        impl #parameters #ty #bounds {
            /// Serves these handlers.
            #visibility fn new(handlers: __Impl) -> Self {
                Self::#from_pointer(#pointer::new(handlers))
            }

            /// Serves handlers that other code shares.
            #visibility fn #from_pointer(handlers: #pointer<__Impl>) -> Self {
                Self(handlers, ::core::default::Default::default())
            }

            /// Serves these handlers behind `interceptor`, which other services do not meet.
            #visibility fn with_interceptor(
                handlers: __Impl,
                __interceptor: impl ::ringcall::middleware::Interceptor
                    + ::core::clone::Clone + ::core::marker::Send + ::core::marker::Sync + 'static,
            ) -> Self {
                let mut __server = Self::new(handlers);
                __server.1.0.intercept_server(__interceptor);
                __server
            }

            #setters
        }

        #[allow(deprecated, non_snake_case, clippy::all, clippy::pedantic)]
        impl #parameters ::ringcall::Service for #ty #bounds {
            fn register(self, __routes: &mut ::ringcall::Routes) {
                #describe
                #(#routes)*
                __routes.configure(#name, self.1.0);
            }
        }

        #clone_and_debug
    }
}

fn handlers_trait(service: &Service) -> TokenStream {
    let (ident, (_, arguments, _)) = (&service.ident, service.generics.split_for_impl());
    quote!(#ident #arguments)
}

fn route(service: &Service, method: &Method) -> TokenStream {
    let (ident, reply) = (&method.ident, &method.reply.ty);
    let codec = codec_at(service, reply.span());
    let cfgs = method
        .attributes
        .iter()
        .filter(|a| a.path().is_ident("cfg"));
    let method_static = method_static(service, method, signature::setter(method));
    let handlers = handlers_trait(service);

    let (decode, values) = match &method.input {
        Input::Request(messages) => {
            let ty = &messages.ty;
            let decode = if messages.streamed {
                quote!(requests)
            } else {
                quote!(request)
            };
            (
                quote!(),
                quote!(::ringcall::stub::#decode::<#codec, #ty>(__request)?),
            )
        }
        Input::Arguments(arguments) => {
            decode_arguments(service, codec_at(service, ident.span()), arguments)
        }
    };
    let mut outcome = quote!(<__Impl as #handlers>::#ident(&__handlers, #values).await);
    if let Some(error) = &method.error {
        let codec = codec_at(service, error.span());
        outcome.extend(quote!(.map_err(::ringcall::stub::encode_error::<#codec, #error>)));
    }
    if let Input::Arguments(arguments) = &method.input {
        if let Some(alias) = &arguments.result_alias {
            let place = proc_macro2::Span::call_site().located_at(alias.span());
            let checked = quote_spanned!(place=> ::ringcall::stub::Aliased::with_status(__outcome));
            outcome = quote!({ let __outcome = #outcome; #checked });
        }
        outcome.extend(quote!(.map(::ringcall::Response::new)));
    }
    let respond = if method.reply.streamed {
        quote!(respond_stream)
    } else {
        quote!(respond)
    };
    let respond = quote!(::ringcall::stub::#respond::<#codec, #reply>);
    let add = match service.is_local {
        true => quote!(add_local),
        false => quote!(add),
    };
    quote! {
        #(#cfgs)*
        {
            #method_static
            __routes.#add(&__METHOD, &self.0, |__handlers, __request| async move {
                #decode
                #respond(#outcome)
            });
        }
    }
}

/// The statements that decode `__request`, and the values to call the handler with.
fn decode_arguments(
    service: &Service,
    codec: TokenStream,
    arguments: &Arguments,
) -> (TokenStream, TokenStream) {
    let mut statements = quote!(let (__context, __body) = ::ringcall::stub::split(__request););
    let mut payload = quote!(__body.into_one()?);
    if arguments.stream().is_some() {
        statements.extend(quote!(let mut __stream = __body.into_many();));
        payload = quote!(::ringcall::stub::first(&mut __stream).await?);
    }
    if arguments.packing == Packing::Announced {
        let expected = arguments.values().next().is_some();
        statements.extend(quote! {
            let mut __context = __context;
            let __leads = ::ringcall::stub::announced(&mut __context, #expected);
        });
        payload = quote!(::ringcall::stub::first_if(__leads, &mut __stream).await?);
    }
    // A message that nothing points into is freed before the handler starts.
    if arguments.values().any(|argument| argument.borrows) {
        statements.extend(quote!(let mut __payload = #payload;));
        payload = quote!(__payload);
    }

    let decode =
        |ty| quote!(::ringcall::stub::arguments::<#codec, #ty>(&__context, &mut #payload)?);
    statements.extend(match (arguments.packing, arguments.values().next()) {
        (Packing::Named, _) => decode_named(service, arguments, decode),
        (_, Some(argument)) => {
            let (local, value) = (local(argument), decode(decoded_type(argument)));
            quote!(let #local = #value;)
        }
        _ if !arguments.retired.is_empty() => quote!(#payload;),
        (packing, None) => {
            let nothing = decode(match packing {
                Packing::Custom => quote!(()),
                _ => quote!(::ringcall::stub::NoArgument),
            });
            quote!(#nothing;)
        }
    });

    let context = arguments.context.then(|| quote!(&__context,));
    let values = arguments.list.iter().map(|argument| {
        let local = local(argument);
        match &argument.passing {
            Passing::Direct => quote!(#local),
            Passing::Lent(_) => quote!(&#local),
            Passing::Archived(_) => quote!(#local.0),
            Passing::Stream(item) => {
                quote!(::ringcall::stub::decode_stream::<#codec, #item>(__stream))
            }
        }
    });
    (statements, quote!(#context #(#values),*))
}

/// The statements that give each named argument its local. `decode` decodes the message as a type.
fn decode_named(
    service: &Service,
    arguments: &Arguments,
    decode: impl Fn(TokenStream) -> TokenStream,
) -> TokenStream {
    let fields = arguments
        .values()
        .map(|argument| argument_field(argument, argument.owner()));
    let (definition, ty) = arguments_struct(service, "Deserialize", fields.collect());
    let tests = arguments.values().map(|argument| {
        let (field, ty) = (
            &argument.field,
            with_lifetime(argument.owner().to_token_stream()),
        );
        let names = [&field.read_as].into_iter().chain(&field.aliases);
        match (field.flattened, field.has_reader) {
            (false, _) => quote!(#(__name == #names)||*),
            (true, false) => {
                quote!(::ringcall::stub::flattens::<#ty>(__name).unwrap_or(__is_entry))
            }
            (true, true) => quote!(__is_entry),
        }
    });
    let (generics, retired) = (arguments_generics(service), &arguments.retired);
    let (parameters, types, bounds) = generics.split_for_impl();
    let fields = arguments.values().map(|argument| &argument.ident);
    let locals = arguments.values().map(local);
    let value = decode(quote!(::ringcall::stub::Named<#ty>));
    quote! {
        #definition
        impl #parameters ::ringcall::stub::Names for __Arguments #types #bounds {
            const RETIRED: &'static [&'static ::core::primitive::str] = &[#(#retired),*];

            #[inline]
            fn has(__name: &::core::primitive::str, __is_entry: ::core::primitive::bool) -> ::core::primitive::bool {
                false #(|| #tests)*
            }
        }
        let __Arguments { #(#fields: #locals,)* .. } = #value.0;
    }
}

fn local(argument: &Argument) -> Ident {
    format_ident!(
        "__argument_{}",
        argument.ident,
        span = proc_macro2::Span::call_site()
    )
}

fn decoded_type(argument: &Argument) -> TokenStream {
    match &argument.passing {
        Passing::Archived(ty) => quote!(::ringcall::stub::InPlace<'_, #ty>),
        _ => argument.owner().to_token_stream(),
    }
}
