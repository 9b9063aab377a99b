//! How a view holds one field, reads it from the wire, and gives it out.

use proc_macro2::{Literal, TokenStream};
use prost_reflect::{Cardinality, FieldDescriptor, Kind, Value};
use quote::{format_ident, quote};

use super::paths::{Origin, Scope};
use crate::proto::schema;

/// The field that describes the values of a map, or else the field itself.
pub(super) fn values(field: &FieldDescriptor) -> FieldDescriptor {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => entry.map_entry_value_field(),
        _ => field.clone(),
    }
}

/// The type of each of a field's values.
pub(super) struct Element {
    /// What implements `Kind` for it in the runtime.
    pub(super) kind: TokenStream,
    pub(super) ty: TokenStream,
    /// Whether it is a struct, which is given by reference.
    pub(super) is_struct: bool,
    /// Whether `ty` has the lifetime `'a`.
    pub(super) borrows: bool,
}

impl Element {
    pub(super) fn of(scope: &Scope<'_>, field: &FieldDescriptor) -> Self {
        let (kind, ty) = match field.kind() {
            Kind::Double => ("Double", "f64"),
            Kind::Float => ("Float", "f32"),
            Kind::Int32 | Kind::Enum(_) => ("Int32", "i32"),
            Kind::Int64 => ("Int64", "i64"),
            Kind::Uint32 => ("Uint32", "u32"),
            Kind::Uint64 => ("Uint64", "u64"),
            Kind::Sint32 => ("Sint32", "i32"),
            Kind::Sint64 => ("Sint64", "i64"),
            Kind::Fixed32 => ("Fixed32", "u32"),
            Kind::Fixed64 => ("Fixed64", "u64"),
            Kind::Sfixed32 => ("Sfixed32", "i32"),
            Kind::Sfixed64 => ("Sfixed64", "i64"),
            Kind::Bool => ("Bool", "bool"),
            Kind::String => ("String", "&'a str"),
            Kind::Bytes => ("Bytes", "&'a [u8]"),
            Kind::Message(message) => {
                let is_struct = scope.origin(&message) != Origin::Wrapper;
                let (ty, borrows) = if is_struct {
                    let view = scope.view(&message);
                    (quote!(#view<'a>), true)
                } else {
                    let wrapped = message.get_field(1).map(|value| Self::of(scope, &value));
                    wrapped.map_or((quote!(()), false), |it| (it.ty, it.borrows))
                };
                let kind = match field.is_group() {
                    true => quote!(::ringcall::stub::view::Group<#ty>),
                    false => quote!(::ringcall::stub::view::Message<#ty>),
                };
                return Self {
                    kind,
                    ty,
                    is_struct,
                    borrows,
                };
            }
        };
        let kind = format_ident!("{kind}");
        Self {
            kind: quote!(::ringcall::stub::view::#kind),
            ty: ty.parse().expect("it is a type"),
            is_struct: false,
            borrows: ty.starts_with('&'),
        }
    }

    /// The value of `field` when it is not on the wire.
    fn default(&self, field: &FieldDescriptor) -> TokenStream {
        let kind = &self.kind;
        let empty = quote!(<#kind as ::ringcall::stub::view::Kind<'a>>::EMPTY);
        if field.kind().as_message().is_some() {
            return empty;
        }
        match field.default_value() {
            Value::Bool(value) => quote!(#value),
            Value::I32(value) | Value::EnumNumber(value) => quote!(#value),
            Value::I64(value) => quote!(#value),
            Value::U32(value) => quote!(#value),
            Value::U64(value) => quote!(#value),
            Value::F32(value) => from_bits(quote!(f32), value.to_bits().into()),
            Value::F64(value) => from_bits(quote!(f64), value.to_bits()),
            Value::String(value) => quote!(#value),
            Value::Bytes(value) => {
                let bytes = Literal::byte_string(&value);
                quote!(#bytes)
            }
            Value::Message(_) | Value::List(_) | Value::Map(_) => empty,
        }
    }
}

/// No literal is infinite, or not a number.
fn from_bits(ty: TokenStream, bits: u64) -> TokenStream {
    let bits = Literal::u64_unsuffixed(bits);
    quote!(::core::primitive::#ty::from_bits(#bits))
}

/// A method that gives a field.
pub(super) struct Getter {
    /// What its name has after the field's.
    pub(super) suffix: &'static str,
    /// What its docs say after the field's name.
    pub(super) remark: &'static str,
    pub(super) ty: TokenStream,
    pub(super) body: TokenStream,
}

impl Getter {
    pub(super) fn new(ty: TokenStream, body: TokenStream) -> Self {
        let (suffix, remark) = ("", "");
        Self {
            suffix,
            remark,
            ty,
            body,
        }
    }

    fn named(self, suffix: &'static str, remark: &'static str) -> Self {
        Self {
            suffix,
            remark,
            ..self
        }
    }
}

/// The code for a field of a struct.
pub(super) struct Member {
    pub(super) ty: TokenStream,
    pub(super) empty: TokenStream,
    /// The call that reads it, given `key` and `reader`.
    pub(super) merge: TokenStream,
    pub(super) getters: Vec<Getter>,
}

impl Member {
    /// The code for `field`, which is held in `place`.
    pub(super) fn of(scope: &Scope<'_>, field: &FieldDescriptor, place: &TokenStream) -> Self {
        let element = Element::of(scope, &values(field));
        let mut member = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let key = Element::of(scope, &entry.map_entry_key_field());
                Self::map(&key, &element, element.default(&values(field)), place)
            }
            _ if field.is_list() => Self::list(&element, place),
            _ if element.is_struct => Self::boxed(&element, is_required(field), place),
            _ if has_presence(field) => Self::optional(&element, field, place),
            _ => Self::plain(&element, element.default(field), place),
        };
        if let Kind::Enum(enumeration) = field.kind()
            && !scope.differs_in_prost(&enumeration.parent_file())
        {
            let ty = scope.prost_type(enumeration.full_name());
            member.getters = enum_getters(&ty, field, &element, member.getters, place);
        }
        member
    }

    fn plain(Element { kind, ty, .. }: &Element, empty: TokenStream, place: &TokenStream) -> Self {
        Self {
            ty: ty.clone(),
            empty,
            merge: quote!(reader.plain::<#kind>(key, &mut #place)),
            getters: vec![Getter::new(ty.clone(), place.clone())],
        }
    }

    fn optional(element: &Element, field: &FieldDescriptor, place: &TokenStream) -> Self {
        let Element { kind, ty, .. } = element;
        let option = quote!(::core::option::Option<#ty>);
        let mut getters = vec![Getter::new(option.clone(), place.clone())];
        if field.field_descriptor_proto().default_value.is_some() {
            let default = element.default(field);
            let getter = Getter::new(ty.clone(), quote!(#place.unwrap_or(#default)));
            getters.push(getter.named("_or_default", ", or its declared default"));
        }
        Self {
            ty: option,
            empty: quote!(::core::option::Option::None),
            merge: quote!(reader.optional::<#kind>(key, &mut #place)),
            getters,
        }
    }

    fn boxed(Element { kind, ty, .. }: &Element, required: bool, place: &TokenStream) -> Self {
        let getter = if required {
            let empty = quote!(const { &<#ty as ::ringcall::stub::view::Fields<'a>>::EMPTY });
            Getter::new(quote!(&#ty), quote!(#place.as_deref().unwrap_or(#empty)))
        } else {
            let option = quote!(::core::option::Option<&#ty>);
            Getter::new(option, quote!(#place.as_deref()))
        };
        Self {
            ty: quote!(::core::option::Option<::ringcall::stub::view::Boxed<'a, #ty>>),
            empty: quote!(::core::option::Option::None),
            merge: quote!(reader.boxed::<#kind>(key, &mut #place)),
            getters: vec![getter],
        }
    }

    fn list(element: &Element, place: &TokenStream) -> Self {
        let Element { kind, ty, .. } = element;
        let iter = quote!(::core::slice::Iter<'_, #ty>);
        let getter = match element.is_struct {
            true => Getter::new(iter, quote!(#place.iter())),
            false => Getter::new(
                quote!(::core::iter::Copied<#iter>),
                quote!(#place.iter().copied()),
            ),
        };
        Self {
            ty: quote!(::ringcall::stub::view::List<'a, #ty>),
            empty: quote!(::ringcall::stub::view::List::EMPTY),
            merge: quote!(reader.repeated::<#kind>(key, &mut #place)),
            getters: vec![getter],
        }
    }

    fn map(key: &Element, value: &Element, default: TokenStream, place: &TokenStream) -> Self {
        let (types, kinds) = ([&key.ty, &value.ty], [&key.kind, &value.kind]);
        let ty = quote!(::ringcall::view::Map<'a, #(#types),*>);
        Self {
            empty: quote!(::ringcall::view::Map::EMPTY),
            merge: quote!(reader.entry::<#(#kinds),*>(key, &mut #place, #default)),
            getters: vec![Getter::new(quote!(&#ty), quote!(&#place))],
            ty,
        }
    }
}

fn is_required(field: &FieldDescriptor) -> bool {
    field.cardinality() == Cardinality::Required
}

fn has_presence(field: &FieldDescriptor) -> bool {
    schema::has_presence(field) && !is_required(field)
}

/// The getters of an enum field, given those of its number. They treat unknown values as prost's do.
fn enum_getters(
    ty: &TokenStream,
    field: &FieldDescriptor,
    element: &Element,
    numbers: Vec<Getter>,
    place: &TokenStream,
) -> Vec<Getter> {
    let default = element.default(field);
    let known = |number| quote!(::ringcall::stub::view::enumeration(#number, #default));
    let mut getters = vec![if field.is_list() {
        let convert = quote!(|n| <#ty as ::core::convert::TryFrom<i32>>::try_from(*n).ok());
        let iterator = quote!(impl ::core::iter::Iterator<Item = #ty> + ::core::clone::Clone);
        Getter::new(
            quote!(#iterator + '_),
            quote!(#place.iter().filter_map(#convert)),
        )
        .named("", ", without unknown values")
    } else {
        let getter = if has_presence(field) {
            let known = known(quote!(n));
            let option = quote!(::core::option::Option<#ty>);
            Getter::new(option, quote!(#place.map(|n| #known)))
        } else {
            Getter::new(ty.clone(), known(place.clone()))
        };
        getter.named("", ", with its default for an unknown value")
    }];
    getters.extend(numbers.into_iter().map(|getter| match getter.suffix {
        "" => getter.named("_value", ", as numbers, which may be unknown"),
        _ => Getter {
            ty: ty.clone(),
            body: known(getter.body),
            ..getter
        },
    }));
    getters
}
