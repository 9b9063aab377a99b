//! Reads one method of a trait.

use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::{
    FnArg, LitStr, Pat, PatType, ReceiverKind, ReturnType, Signature, Token, TraitItemFn, Type,
    parse_quote,
};

use super::{CodecKind, Mistakes, carried, parse_name, serde, types};
use crate::model::{
    Argument, Arguments, FLAGS, Field, Ignorable, Input, Messages, Method, Packing, Passing,
};

pub(super) fn parse(function: &TraitItemFn, codec: CodecKind, mistakes: &mut Mistakes) -> Method {
    let signature = &function.sig;
    let mut wire_name = signature.ident.unraw().to_string();
    let (mut flags, mut retired) = (Vec::new(), Vec::new());
    for attribute in function.attrs.iter().filter(|a| a.path().is_ident("rpc")) {
        mistakes.check(attribute.parse_nested_meta(|meta| {
            match meta.path.get_ident() {
                Some(key) if key == "name" => wire_name = parse_name(&meta)?,
                Some(key) if key == "retired" => retired.extend(parse_names(&meta)?),
                Some(key) if FLAGS.iter().any(|flag| key == flag) => flags.push(key.clone()),
                _ => {
                    return Err(meta
                        .error("expected `name = \"…\"`, `retired = [\"…\"]`, `run_to_completion`, `always_spawn`, `ordered` or `one_way`"));
                }
            }
            Ok(())
        }));
    }
    check_form(signature, mistakes);
    let input = Input::Arguments(arguments(signature, codec, retired, mistakes));
    let (reply, error) = outcome(signature, mistakes);
    let method = Method {
        ident: signature.ident.clone(),
        wire_name,
        attributes: carried(&function.attrs),
        flags,
        input,
        reply,
        error,
    };
    let is_unit = matches!(&method.reply.ty, Type::Tuple(tuple) if tuple.elems.is_empty());
    if let Some((flag, problem)) = method.unsuitable_flag() {
        mistakes.add(flag, problem);
    } else if method.has_flag("one_way") && (!is_unit || method.error.is_some()) {
        let problem = "a `one_way` method has no reply: return `Result<(), Status>`";
        mistakes.add(&signature.output, problem);
    }
    method
}

/// Parses the value of `retired = ["…"]`.
fn parse_names(meta: &syn::meta::ParseNestedMeta<'_>) -> syn::Result<Vec<String>> {
    let (value, list);
    value = meta.value()?;
    syn::bracketed!(list in value);
    let names = Punctuated::<LitStr, Token![,]>::parse_terminated(&list)?;
    Ok(names.iter().map(LitStr::value).collect())
}

fn check_form(signature: &Signature, mistakes: &mut Mistakes) {
    let ident = &signature.ident;
    if signature.asyncness.is_none() {
        mistakes.add(signature.fn_token, format!("write `async fn {ident}`"));
    }
    if let syn::Safety::Unsafe(token) = &signature.safety {
        mistakes.add(
            token,
            "any peer can call this method, so it cannot be `unsafe`",
        );
    }
    if !signature.generics.params.is_empty() {
        let message =
            "a method cannot be generic: put type parameters on the trait, and leave lifetimes out";
        mistakes.add(&signature.generics, message);
    }
    match signature.receiver() {
        Some(receiver) if matches!(receiver.kind, ReceiverKind::Reference(_, _, None)) => {}
        Some(receiver) => {
            let message = "write `&self`: calls run at the same time, so keep what changes in a `Mutex` or an atomic";
            mistakes.add(receiver, message);
        }
        None => mistakes.add(ident, "add `&self` as the first parameter"),
    }
}

fn arguments(
    signature: &Signature,
    codec: CodecKind,
    retired: Vec<String>,
    mistakes: &mut Mistakes,
) -> Arguments {
    let mut arguments = Arguments {
        context: false,
        packing: Packing::Named,
        list: Vec::new(),
        retired,
        result_alias: result_alias(signature),
    };
    let inputs = signature.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(input) => Some(input),
        FnArg::Receiver(_) => None,
    });
    for (position, input) in inputs.enumerate() {
        if types::is_context(&input.ty) {
            arguments.context = true;
            if position > 0 {
                mistakes.add(input, "put the `&Context` right after `&self`");
            }
        } else if let Some(argument) = argument(input, codec, mistakes) {
            if matches!(argument.passing, Passing::Stream(_)) && arguments.stream().is_some() {
                mistakes.add(
                    input,
                    "a method takes at most one `Streaming`: send an enum of both kinds of item",
                );
            }
            arguments.list.push(argument);
        }
    }

    let (count, streamed) = (arguments.values().count(), arguments.stream().is_some());
    arguments.packing = match (codec, count) {
        (CodecKind::MessagePack, _) | (CodecKind::Other, 2..) => Packing::Named,
        (CodecKind::Other, _) => Packing::Custom,
        // With no argument, this is what the same method of a `.proto` service sends.
        (CodecKind::Prost, _) if streamed => Packing::Announced,
        _ => Packing::Bare,
    };
    if arguments.flattens() && codec != CodecKind::Prost && codec != CodecKind::Rkyv {
        let named = arguments
            .list
            .iter_mut()
            .filter(|argument| !argument.field.flattened);
        for argument in named.filter(|argument| argument.ignorable == Ignorable::Unmarked) {
            argument.ignorable = Ignorable::IfNil;
        }
    }
    if arguments.packing != Packing::Named {
        if let Some(extra) = arguments.values().nth(1) {
            mistakes.add(
                &extra.ident,
                "this codec sends one message: put the arguments in a struct",
            );
        } else if count == 1 && !arguments.retired.is_empty() {
            let message = "this codec does not name its one argument, so a retired one would be read as it: rename the method";
            mistakes.add(&signature.ident, message);
        }
    }
    arguments
}

fn argument(input: &PatType, codec: CodecKind, mistakes: &mut Mistakes) -> Option<Argument> {
    let Pat::Ident(pattern) = &*input.pat else {
        mistakes.add(
            &input.pat,
            "give this argument a plain name, which identifies it on the wire",
        );
        return None;
    };
    for attribute in input.attrs.iter().filter(|a| a.path().is_ident("cfg")) {
        mistakes.add(
            attribute,
            "put `#[cfg]` on the whole method, or make this argument an `Option`",
        );
    }
    let mut ty = types::bare(&input.ty).clone();
    let passing = if let Some(item) = types::stream_item(&ty) {
        types::check_owned(item, mistakes);
        Passing::Stream(item.clone())
    } else {
        types::check(&ty, mistakes);
        passing(&ty, codec)
    };
    if let Passing::Archived(source) = &passing {
        ty = parse_quote!(&#source);
    }
    let borrows = types::borrows(if let Passing::Lent(owner) = &passing {
        owner
    } else {
        &ty
    });
    let field = serde::field(&pattern.ident, &input.attrs, mistakes);
    Some(Argument {
        ident: pattern.ident.clone(),
        ignorable: ignorable(input, &ty, &field, codec, mistakes),
        ty,
        field,
        passing,
        borrows,
    })
}

fn ignorable(
    input: &PatType,
    ty: &Type,
    field: &Field,
    codec: CodecKind,
    mistakes: &mut Mistakes,
) -> Ignorable {
    let mut always = false;
    for attribute in input.attrs.iter().filter(|a| a.path().is_ident("rpc")) {
        mistakes.check(attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("ignorable") {
                Err(meta.error("expected `ignorable`"))
            } else if codec == CodecKind::Other {
                Err(meta.error("only the built-in codecs can mark an argument as ignorable"))
            } else if field.flattened || types::stream_item(ty).is_some() {
                Err(meta.error("a stream or a flattened argument cannot be ignorable"))
            } else {
                always = true;
                Ok(())
            }
        }));
    }
    let is_option = |ty| types::named(ty, "Option").is_some();
    let defaults_to_none = is_option(ty) && field.default_function.is_none();
    match codec {
        _ if always => Ignorable::Always,
        CodecKind::MessagePack if field.has_default && !field.flattened && !defaults_to_none => {
            Ignorable::IfDefault
        }
        CodecKind::Rkyv if is_option(types::referent(ty)) => Ignorable::IfNone,
        _ => Ignorable::Unmarked,
    }
}

fn passing(ty: &Type, codec: CodecKind) -> Passing {
    let Type::Reference(reference) = ty else {
        return Passing::Direct;
    };
    let target = types::bare(&reference.elem);
    if let (CodecKind::Rkyv, Some(&[source])) = (codec, types::named(target, "Archived").as_deref())
    {
        return Passing::Archived(source.clone());
    }
    let is = |ty, name| types::named(ty, name).is_some();
    match target {
        Type::Slice(slice) if is(&slice.elem, "u8") => Passing::Direct,
        _ if is(target, "str") => Passing::Direct,
        Type::Slice(syn::TypeSlice { elem, .. }) => {
            Passing::Lent(parse_quote!(::std::vec::Vec<#elem>))
        }
        // The standard `Path` is unsized, and a box suits a sized type of that name as well.
        _ if is(target, "Path") => Passing::Lent(parse_quote!(::std::boxed::Box<#target>)),
        _ => Passing::Lent(target.clone()),
    }
}

/// The return type, if it does not show its error type.
fn result_alias(signature: &Signature) -> Option<Box<Type>> {
    let ReturnType::Type(_, ty) = &signature.output else {
        return None;
    };
    (types::named(ty, "Result")?.len() == 1).then(|| ty.clone())
}

/// The reply, and the error type unless it is `Status`.
fn outcome(signature: &Signature, mistakes: &mut Mistakes) -> (Messages, Option<Type>) {
    let unit = parse_quote!(());
    let written = match &signature.output {
        ReturnType::Type(_, ty) => &**ty,
        ReturnType::Default => &unit,
    };
    let (value, error) = match types::named(written, "Result").as_deref() {
        // An alias such as `type Result<T> = std::result::Result<T, Status>`.
        Some(&[value]) => (value, None),
        Some(&[value, error]) if types::named(error, "Status").is_some() => (value, None),
        Some(&[value, error]) => (value, Some(error)),
        _ => {
            let message = "a call can fail: return `Result<T, Status>`, or `Result<T, E>` with an error type of your own";
            match &signature.output {
                ReturnType::Type(..) => mistakes.add(written, message),
                ReturnType::Default => mistakes.add(&signature.ident, message),
            }
            (&unit, None)
        }
    };
    let item = types::stream_item(value);
    let ty = item.unwrap_or(value);
    for ty in [ty].into_iter().chain(error) {
        types::check_owned(ty, mistakes);
    }
    (
        Messages {
            ty: ty.clone(),
            streamed: item.is_some(),
        },
        error.cloned(),
    )
}
