//! A service, as both front ends describe it to the generator.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Attribute, ExprPath, Generics, Ident, Meta, Path, Type, Visibility, WherePredicate};

/// The setters of `ringcall::Method` that users can ask for, by these names.
pub(crate) const FLAGS: [&str; 4] = ["run_to_completion", "always_spawn", "ordered", "one_way"];

pub(crate) struct Service {
    /// The trait that handlers implement. The front end defines it.
    pub(crate) ident: Ident,
    pub(crate) wire_name: String,
    pub(crate) visibility: Visibility,
    /// Docs and the like, for the client and the server.
    pub(crate) attributes: Vec<Attribute>,
    pub(crate) generics: Generics,
    /// What the type parameters must satisfy for the messages to travel.
    pub(crate) bounds: Vec<WherePredicate>,
    pub(crate) codec: Path,
    /// Whether the client can also be named `Client<Channel>`, as tonic's is.
    pub(crate) names_its_channel: bool,
    /// Whether `SERVICE_NAME` and `FILE_DESCRIPTOR_SET` stand beside the server.
    pub(crate) has_descriptors: bool,
    /// Whether its state and handlers need not be `Send`.
    pub(crate) is_local: bool,
    pub(crate) methods: Vec<Method>,
}

impl Service {
    /// The service's name with a suffix, such as `StoreClient`.
    pub(crate) fn ident_with(&self, suffix: &str) -> Ident {
        quote::format_ident!("{}{suffix}", self.ident, span = self.ident.span())
    }

    /// What its trait requires of the handlers' state, and of their futures.
    pub(crate) fn thread_bounds(&self) -> (TokenStream, TokenStream) {
        match self.is_local {
            true => (quote!('static), quote!()),
            false => (
                quote!(::core::marker::Send + ::core::marker::Sync + 'static),
                quote!(+ ::core::marker::Send),
            ),
        }
    }

    pub(crate) fn has_method(&self, name: &str) -> bool {
        self.methods.iter().any(|m| m.ident.unraw() == name)
    }
}

pub(crate) struct Method {
    pub(crate) ident: Ident,
    pub(crate) wire_name: String,
    /// Docs, `cfg` and the like, for the stub.
    pub(crate) attributes: Vec<Attribute>,
    /// Those of [`FLAGS`] that apply.
    pub(crate) flags: Vec<Ident>,
    pub(crate) input: Input,
    pub(crate) reply: Messages,
    /// The error type, unless it is `Status`.
    pub(crate) error: Option<Type>,
}

impl Method {
    pub(crate) fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag == name)
    }

    /// The flag that does not suit its streams, and what to do about that.
    pub(crate) fn unsuitable_flag(&self) -> Option<(&Ident, &'static str)> {
        self.flags.iter().find_map(|flag| match &*flag.to_string() {
            "ordered" if self.input.streamed() => Some((
                flag,
                "an `ordered` method cannot take a stream, whose messages are in order already",
            )),
            "one_way" if self.input.streamed() || self.reply.streamed => {
                Some((flag, "a `one_way` method cannot take or return a stream"))
            }
            _ => None,
        })
    }
}

/// What one side of a call sends.
pub(crate) struct Messages {
    pub(crate) ty: Type,
    pub(crate) streamed: bool,
}

pub(crate) enum Input {
    /// A `Request` goes in and a `Response` comes out, as in tonic.
    Request(Box<Messages>),
    /// Bare arguments go in and a bare value comes out.
    Arguments(Arguments),
}

impl Input {
    pub(crate) fn streamed(&self) -> bool {
        match self {
            Self::Request(messages) => messages.streamed,
            Self::Arguments(arguments) => arguments.stream().is_some(),
        }
    }
}

pub(crate) struct Arguments {
    /// Whether the handler takes a `&Context` first.
    pub(crate) context: bool,
    pub(crate) packing: Packing,
    pub(crate) list: Vec<Argument>,
    /// The names of arguments that old clients still send, and that the server drops.
    pub(crate) retired: Vec<String>,
    /// The handler's return type, if it is an alias whose error is only taken to be `Status`.
    pub(crate) result_alias: Option<Box<Type>>,
}

impl Arguments {
    /// The stream, and the type of its items.
    pub(crate) fn stream(&self) -> Option<(&Argument, &Type)> {
        self.list.iter().find_map(|a| match &a.passing {
            Passing::Stream(item) => Some((a, item)),
            _ => None,
        })
    }

    pub(crate) fn flattens(&self) -> bool {
        self.values().any(|argument| argument.field.flattened)
    }

    /// Every argument but the stream.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Argument> {
        let list = self.list.iter();
        list.filter(|a| !matches!(a.passing, Passing::Stream(_)))
    }
}

/// How the arguments other than the stream become one message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    /// As the fields of a serde struct.
    Named,
    /// The only argument is the message. With none, the message is `()`.
    Bare,
    /// As `Bare`, but with none the stream is all that is sent. Metadata says which it is.
    Announced,
    /// As `Bare`, under a codec that has no way to mark an argument.
    Custom,
}

pub(crate) struct Argument {
    pub(crate) ident: Ident,
    /// The type that the stub takes.
    pub(crate) ty: Type,
    pub(crate) field: Field,
    pub(crate) ignorable: Ignorable,
    pub(crate) passing: Passing,
    /// Whether the decoded value points into the message.
    pub(crate) borrows: bool,
}

impl Argument {
    /// The type that holds its value on the server.
    pub(crate) fn owner(&self) -> &Type {
        match &self.passing {
            Passing::Lent(owner) => owner,
            _ => &self.ty,
        }
    }
}

/// What an argument's `#[serde]` attributes say.
pub(crate) struct Field {
    /// The options to pass on to serde.
    pub(crate) options: Vec<Meta>,
    pub(crate) sent_as: String,
    pub(crate) read_as: String,
    pub(crate) aliases: Vec<String>,
    pub(crate) flattened: bool,
    /// Whether a function of the user's deserializes it.
    pub(crate) has_reader: bool,
    pub(crate) has_default: bool,
    pub(crate) default_function: Option<ExprPath>,
}

/// When the client marks an argument as one that a server which lacks it may drop.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ignorable {
    /// Never: the server can tell from the value alone whether there is anything to lose.
    Unmarked,
    /// The same, with a mark that tells the argument from the entries of a flattened one.
    IfNil,
    IfNone,
    IfDefault,
    Always,
}

/// How an argument reaches the handler.
pub(crate) enum Passing {
    /// It is decoded as the type that the handler takes.
    Direct,
    /// It is decoded as this type, and the handler gets a reference.
    Lent(Type),
    /// The handler reads the rkyv archive of this type.
    Archived(Type),
    /// It is a stream of this type.
    Stream(Type),
}
