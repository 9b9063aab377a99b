//! A trait method's signature as text, which its server lists for tools.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::{ToTokens, quote};

use crate::model::{Argument, Input, Method, Passing};

/// The call that puts the signature in a `ringcall::Method`. A `.proto` method has descriptors.
pub(super) fn setter(method: &Method) -> Option<TokenStream> {
    let Input::Arguments(arguments) = &method.input else {
        return None;
    };
    let names = arguments.list.iter().map(wire_name);
    let types = arguments.list.iter().map(|a| match &a.passing {
        Passing::Stream(item) => format!("Streaming<{}>", text(item)),
        _ => text(&a.ty),
    });
    let mut reply = text(&method.reply.ty);
    if method.reply.streamed {
        reply = format!("Streaming<{reply}>");
    }
    let error = method.error.as_ref().map_or("Status".into(), text);
    let returns = format!("Result<{reply}, {error}>");
    Some(quote!(.written(&[#((#names, #types)),*], #returns)))
}

/// The name that the server reads the argument by, or `..` if its fields are flattened.
fn wire_name(argument: &Argument) -> &str {
    match argument.field.flattened {
        true => "..",
        false => &argument.field.read_as,
    }
}

/// A type with the spaces that rustfmt would give it.
fn text(ty: &impl ToTokens) -> String {
    let mut written = String::new();
    for token in ty.to_token_stream() {
        let piece = match &token {
            TokenTree::Group(group) => match (group.delimiter(), text(&group.stream())) {
                (Delimiter::Parenthesis, inner) => format!("({inner})"),
                (Delimiter::Bracket, inner) => format!("[{inner}]"),
                (Delimiter::Brace, inner) => format!("{{ {inner} }}"),
                (Delimiter::None, inner) => inner,
            },
            other => other.to_string(),
        };
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        if written.ends_with([',', ';'])
            || (written.ends_with(in_word) && piece.starts_with(in_word))
        {
            written.push(' ');
        }
        written += &piece;
    }
    written
}
