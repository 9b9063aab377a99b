//! Reads the `#[serde]` attributes of an argument.

use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::{Attribute, Expr, ExprLit, Ident, Lit, LitStr, Meta, Token};

use super::Mistakes;
use crate::model::Field;

pub(super) fn field(ident: &Ident, attributes: &[Attribute], mistakes: &mut Mistakes) -> Field {
    let name = ident.unraw().to_string();
    let mut field = Field {
        options: Vec::new(),
        sent_as: name.clone(),
        read_as: name,
        aliases: Vec::new(),
        flattened: false,
        has_reader: false,
        has_default: false,
        default_function: None,
    };
    for attribute in attributes.iter().filter(|a| a.path().is_ident("serde")) {
        mistakes.check(nested(&attribute.meta).and_then(|options| {
            (options.into_iter()).try_for_each(|option| read(option, &mut field))
        }));
    }
    field
}

/// serde reports an option that is unknown or has the wrong form.
fn read(option: Meta, field: &mut Field) -> syn::Result<()> {
    let key = option.path().get_ident().map(Ident::to_string);
    match (key.as_deref().unwrap_or_default(), string(&option)) {
        ("flatten", _) => field.flattened = true,
        ("alias", Some(name)) => field.aliases.push(name.value()),
        ("rename", Some(name)) => (field.sent_as, field.read_as) = (name.value(), name.value()),
        ("rename", None) => {
            for side in nested(&option)? {
                match string(&side) {
                    Some(name) if side.path().is_ident("serialize") => field.sent_as = name.value(),
                    Some(name) => field.read_as = name.value(),
                    None => {}
                }
            }
        }
        ("default", function) => {
            field.has_default = true;
            field.default_function = function.map(|path| path.parse()).transpose()?;
        }
        ("with" | "deserialize_with", _) => field.has_reader = true,
        _ => {}
    }
    field.options.push(option);
    Ok(())
}

/// The items in the brackets of `meta`.
fn nested(meta: &Meta) -> syn::Result<Punctuated<Meta, Token![,]>> {
    (meta.require_list()?).parse_args_with(Punctuated::parse_terminated)
}

/// The string of `key = "…"`.
fn string(meta: &Meta) -> Option<LitStr> {
    let mut value = &meta.require_name_value().ok()?.value;
    while let Expr::Group(group) = value {
        value = &group.expr;
    }
    match value {
        Expr::Lit(ExprLit {
            lit: Lit::Str(text),
            ..
        }) => Some(text.clone()),
        _ => None,
    }
}
