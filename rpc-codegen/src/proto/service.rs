//! The two modules of a `.proto` service, in tonic's shape.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote};
use syn::{Attribute, Ident, Type, parse_quote};

use super::builder::Options;
use super::{ALLOW, docs, selects};
use crate::generate;
use crate::model::{Input, Messages, Method, Service};

/// What `_client` and `_server` are added to. Like tonic, it takes every capital for a new word.
pub(super) fn module_stem(rust_name: &str) -> String {
    let mut stem = String::new();
    for c in rust_name.trim_end_matches('_').chars() {
        if c.is_uppercase() && !stem.is_empty() {
            stem.push('_');
        }
        stem.push(c.to_ascii_lowercase());
    }
    stem
}

pub(super) fn module(service: &prost_build::Service, side: &str) -> Ident {
    format_ident!("{}_{side}", module_stem(&service.name))
}

/// The client's module and the server's. `descriptors` is the value of `FILE_DESCRIPTOR_SET`.
pub(super) fn modules(
    source: &prost_build::Service,
    descriptors: &TokenStream,
    options: &Options,
) -> syn::Result<TokenStream> {
    let service = describe(source, options)?;
    let name = &service.wire_name;
    let wrap = |side: &str, attributes: &[(String, String)], items: TokenStream| {
        let (ident, summary) = (module(source, side), format!(" The {side} of `{name}`."));
        let selected = attributes
            .iter()
            .filter(|(path, _)| selects(path, name) || *path == source.package);
        let attributes = selected
            .map(|(_, attribute)| attribute.as_str())
            .chain([ALLOW]);
        let attributes: TokenStream = attributes.collect::<String>().parse()?;
        syn::Result::Ok(quote!(#[doc = #summary] #attributes pub mod #ident { #items }))
    };
    let mut modules = TokenStream::new();
    if options.client {
        modules.extend(wrap(
            "client",
            &options.client_attributes,
            generate::client(&service),
        )?);
    }
    if options.server {
        let (handlers, server) = (
            handlers_trait(&service, options.default_stubs),
            generate::server(&service),
        );
        let items = quote! {
            /// The service's full name.
            pub const SERVICE_NAME: &str = #name;
            /// An encoded `FileDescriptorSet` with the service's file and all that it imports.
            pub static FILE_DESCRIPTOR_SET: &[u8] = #descriptors;
            #handlers
            #server
        };
        modules.extend(wrap("server", &options.server_attributes, items)?);
    }
    Ok(modules)
}

fn describe(source: &prost_build::Service, options: &Options) -> syn::Result<Service> {
    // prost-build gives a type's path from the package, and this code is one module further in.
    let messages = |rust: &str, proto: &str, streamed, viewed| {
        let up = if options.is_extern(proto.trim_start_matches('.')) {
            ""
        } else {
            "super::"
        };
        let ty = match viewed {
            true => format!("::ringcall::View<{up}{rust}>"),
            false => format!("{up}{rust}"),
        };
        syn::parse_str::<Type>(&ty).map(|ty| Messages { ty, streamed })
    };
    let full_name = format!("{}.{}", source.package, source.proto_name);
    let full_name = full_name.trim_start_matches('.');
    let methods = source.methods.iter().map(|method| {
        let name = format!("{full_name}.{}", method.proto_name);
        let viewed = options.views.iter().any(|path| selects(path, &name));
        let request = messages(
            &method.input_type,
            &method.input_proto_type,
            method.client_streaming,
            viewed,
        )?;
        let flags = options
            .flags
            .iter()
            .filter(|(path, _)| selects(path, &name));
        let method = Method {
            ident: syn::parse_str(&method.name)?,
            wire_name: method.proto_name.clone(),
            attributes: attributes(&method.comments, method.options.deprecated()),
            flags: flags.map(|(_, flag)| format_ident!("{flag}")).collect(),
            input: Input::Request(Box::new(request)),
            reply: messages(
                &method.output_type,
                &method.output_proto_type,
                method.server_streaming,
                viewed,
            )?,
            error: None,
        };
        match method.unsuitable_flag() {
            Some((flag, problem)) => {
                Err(syn::Error::new(flag.span(), format!("{name}: {problem}")))
            }
            None => Ok(method),
        }
    });
    Ok(Service {
        ident: syn::parse_str(&source.name)?,
        wire_name: full_name.to_owned(),
        visibility: parse_quote!(pub),
        attributes: attributes(&source.comments, false),
        generics: syn::Generics::default(),
        bounds: Vec::new(),
        codec: parse_quote!(::ringcall::codec::Prost),
        names_its_channel: true,
        has_descriptors: true,
        is_local: options.local.iter().any(|path| selects(path, full_name)),
        methods: methods.collect::<syn::Result<_>>()?,
    })
}

fn attributes(comments: &prost_build::Comments, deprecated: bool) -> Vec<Attribute> {
    let lines = comments
        .leading
        .iter()
        .map(|line| format!(" {}", docs::reveal(line)));
    let docs = lines.map(|line| parse_quote!(#[doc = #line]));
    docs.chain(deprecated.then(|| parse_quote!(#[deprecated])))
        .collect()
}

fn handlers_trait(service: &Service, default_stubs: bool) -> TokenStream {
    let (attributes, ident) = (&service.attributes, &service.ident);
    let (state, future) = service.thread_bounds();
    let methods = (service.methods.iter()).map(|method| handler(method, &future, default_stubs));
    quote! {
        /// The service's handlers. Implement each as an `async fn`.
        #[doc = ""]
        #(#attributes)*
        pub trait #ident: #state {
            #(#methods)*
        }
    }
}

fn handler(method: &Method, future: &TokenStream, has_default: bool) -> Option<TokenStream> {
    let Input::Request(requests) = &method.input else {
        return None;
    };
    let ty = &requests.ty;
    let request = if requests.streamed {
        quote!(::ringcall::Streaming<#ty>)
    } else {
        quote!(#ty)
    };
    let (attributes, ident, item) = (&method.attributes, &method.ident, &method.reply.ty);
    let (mut reply, mut stream_type) = (quote!(#item), quote!());
    if method.reply.streamed && has_default {
        reply = quote!(::ringcall::Streaming<#item>);
    } else if method.reply.streamed {
        let stream = Ident::new(&format!("{}Stream", method.wire_name), Span::call_site());
        let summary = format!(
            " The replies of `{}`. `ringcall::Streaming` will do.",
            method.wire_name
        );
        reply = quote!(Self::#stream);
        stream_type = quote! {
            #[doc = #summary]
            type #stream: ::ringcall::Stream<Item = ::core::result::Result<#item, ::ringcall::Status>>
                + ::core::marker::Send
                + 'static;
        };
    }
    let problem = format!("the server does not implement {}", method.wire_name);
    let body = match has_default {
        true => quote!({
            let _ = request;
            ::core::future::ready(::core::result::Result::Err(::ringcall::Status::unimplemented(#problem)))
        }),
        false => quote!(;),
    };
    Some(quote! {
        #stream_type
        #(#attributes)*
        fn #ident(&self, request: ::ringcall::Request<#request>) -> impl ::core::future::Future<
            Output = ::core::result::Result<::ringcall::Response<#reply>, ::ringcall::Status>,
        > #future #body
    })
}
