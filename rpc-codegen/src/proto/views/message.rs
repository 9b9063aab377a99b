//! The view of one message: its struct, its getters, and an enum for each oneof.

use std::collections::HashSet;

use heck::{ToSnakeCase, ToUpperCamelCase};
use proc_macro2::{Ident, Literal, TokenStream};
use prost_reflect::{FieldDescriptor, MessageDescriptor, OneofDescriptor};
use quote::{format_ident, quote};

use super::contained;
use super::field::{Element, Getter, Member};
use super::paths::{Origin, Scope, method_name, type_name};

/// The pieces of a view, to which each field and oneof adds.
#[derive(Default)]
struct Parts {
    declarations: TokenStream,
    empty: TokenStream,
    arms: TokenStream,
    debug: TokenStream,
    /// Each with the protobuf name of its field, and whether that is deprecated.
    getters: Vec<(String, bool, Getter)>,
    /// Items beside the struct, and items in the module named after it.
    beside: TokenStream,
    inside: TokenStream,
}

/// The items of the view of `message`, with the module that each belongs in.
pub(super) fn items<'a>(
    scope: &Scope<'a>,
    message: &MessageDescriptor,
) -> Vec<(Scope<'a>, TokenStream)> {
    let mut parts = Parts::default();
    for field in message.fields() {
        if field.containing_oneof().is_none_or(|it| it.is_synthetic()) {
            parts.add_field(scope, &field);
        }
    }
    for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
        parts.add_oneof(scope, &oneof);
    }
    let getters = parts.getters();
    let Parts {
        declarations,
        empty,
        arms,
        debug,
        beside,
        inside,
        ..
    } = parts;
    let (name, label) = (type_name(message.name()), message.name());
    let summary = format!(" The fields of `{}`.", message.full_name());
    let viewable = (scope.origin(message) == Origin::Generated).then(|| {
        let owned = scope.prost_type(message.full_name());
        let differs = differs_in_prost(scope, message).then(|| {
            quote!(
                const DIFFERS_IN_PROST: bool = true;
            )
        });
        quote! {
            impl ::ringcall::view::Viewable for #owned {
                #differs
                type Ref<'a> = &'a #name<'a>;
                type Fields<'a> = #name<'a>;
                #[inline]
                fn lend<'a, 'bytes: 'a>(fields: &'a Self::Fields<'bytes>) -> Self::Ref<'a> {
                    fields
                }
            }
        }
    });
    let view = quote! {
        #[doc = #summary]
        pub struct #name<'a> {
            #declarations
            __bytes: ::core::marker::PhantomData<&'a ()>,
        }
        impl<'a> #name<'a> {
            #getters
        }
        impl<'a> ::ringcall::stub::view::Fields<'a> for #name<'a> {
            const EMPTY: Self = Self { #empty __bytes: ::core::marker::PhantomData };
            #[inline(always)]
            fn merge_field(
                &mut self,
                key: u32,
                reader: &mut ::ringcall::stub::view::Reader<'_, 'a>,
            ) -> ::ringcall::stub::view::Merged {
                match key >> 3 {
                    #arms
                    _ => reader.skip(key),
                }
            }
        }
        impl ::core::fmt::Debug for #name<'_> {
            #[inline]
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.debug_struct(#label) #debug .finish()
            }
        }
        #viewable
        #beside
    };
    let inside = (!inside.is_empty()).then(|| (scope.inside(message), inside));
    [(scope.clone(), view)].into_iter().chain(inside).collect()
}

/// Whether prost may have other fields for the message, or for any that it contains.
fn differs_in_prost(scope: &Scope<'_>, message: &MessageDescriptor) -> bool {
    let (mut pending, mut seen) = (vec![message.clone()], HashSet::new());
    while let Some(message) = pending.pop() {
        if scope.differs_in_prost(&message.parent_file()) {
            return true;
        }
        pending.extend(contained(&message).filter(|it| seen.insert(it.full_name().to_owned())));
    }
    false
}

fn number(field: &FieldDescriptor) -> Literal {
    Literal::u32_unsuffixed(field.number())
}

impl Parts {
    fn declare(&mut self, ident: &Ident, ty: TokenStream, empty: TokenStream) {
        self.declarations.extend(quote!(#ident: #ty,));
        self.empty.extend(quote!(#ident: #empty,));
    }

    fn add_field(&mut self, scope: &Scope<'_>, field: &FieldDescriptor) {
        let (name, number) = (field.name(), number(field));
        let ident = method_name(name);
        let member = Member::of(scope, field, &quote!(self.#ident));
        self.declare(&ident, member.ty, member.empty);
        let merge = member.merge;
        self.arms.extend(quote!(#number => #merge,));
        self.debug.extend(quote!(.field(#name, &self.#ident)));
        let options = &field.field_descriptor_proto().options;
        let deprecated = options.as_ref().is_some_and(|it| it.deprecated());
        let getters = member.getters.into_iter();
        (self.getters).extend(getters.map(|getter| (name.to_owned(), deprecated, getter)));
    }

    /// A private enum holds the oneof, and a public one, which is `Copy`, gives it out.
    fn add_oneof(&mut self, scope: &Scope<'_>, oneof: &OneofDescriptor) {
        let (message, name) = (oneof.parent_message(), oneof.name());
        let (ident, public_name) = (method_name(name), enum_name(oneof));
        let private = format_ident!("{}_{}", type_name(message.name()), ident);
        let public = scope.nested(message, &public_name);
        let [mut held, mut given, mut conversions] = std::array::from_fn(|_| TokenStream::new());
        let mut borrows = false;
        for field in oneof.fields() {
            let (variant, number) = (type_name(field.name()), number(&field));
            let Element { kind, ty, .. } = Element::of(scope, &field);
            let element = Element::of(&scope.inside(message), &field);
            let (inner, summary) = (element.ty, format!(" The field `{}`.", field.name()));
            borrows |= element.borrows;
            let (stored, lent, lend, read) = match element.is_struct {
                true => (
                    quote!(::ringcall::stub::view::Boxed<'a, #ty>),
                    quote!(&'a #inner),
                    quote!(&**value),
                    quote!(boxed),
                ),
                false => (ty, inner, quote!(*value), quote!(optional)),
            };
            held.extend(quote!(#variant(#stored),));
            given.extend(quote!(#[doc = #summary] #variant(#lent),));
            conversions.extend(quote!(#private::#variant(value) => #public::#variant(#lend),));
            self.arms.extend(quote! {
                #number => {
                    let mut value = match self.#ident.take() {
                        ::core::option::Option::Some(#private::#variant(old)) => ::core::option::Option::Some(old),
                        _ => ::core::option::Option::None,
                    };
                    let merged = reader.#read::<#kind>(key, &mut value);
                    self.#ident = value.map(#private::#variant);
                    merged
                }
            });
        }
        let (lifetime, elided) = match borrows {
            true => (quote!(<'a>), quote!(<'_>)),
            false => Default::default(),
        };
        let public_name = type_name(&public_name);
        let summary = format!(" The oneof `{}`.", oneof.full_name());
        self.beside
            .extend(quote!(enum #private #lifetime { #held }));
        self.inside.extend(quote! {
            #[doc = #summary]
            #[derive(Clone, Copy, Debug)]
            pub enum #public_name #lifetime { #given }
        });
        let ty = quote!(::core::option::Option<#private #lifetime>);
        self.declare(&ident, ty, quote!(::core::option::Option::None));
        self.debug
            .extend(quote!(.field(#name, &Self::#ident(self))));
        let getter = Getter::new(
            quote!(::core::option::Option<#public #elided>),
            quote!(self.#ident.as_ref().map(|held| match held { #conversions })),
        );
        self.getters.push((name.to_owned(), false, getter));
    }

    /// A getter with a suffix yields to any field of that name, and takes underscores after it.
    fn getters(&self) -> TokenStream {
        let names = self.getters.iter().map(|(name, ..)| name.to_snake_case());
        let mut taken: HashSet<_> = names.collect();
        let methods = self.getters.iter().map(|(name, deprecated, getter)| {
            let Getter { ty, body, .. } = getter;
            let mut ident = method_name(name);
            if !getter.suffix.is_empty() {
                let mut name = method_name(&format!("{name}{}", getter.suffix)).to_string();
                while !taken.insert(name.clone()) {
                    name.push('_');
                }
                ident = format_ident!("{name}");
            }
            let summary = format!(" The field `{name}`{}.", getter.remark);
            let deprecated = deprecated.then(|| quote!(#[deprecated]));
            quote! {
                #[doc = #summary]
                #deprecated
                #[inline]
                pub fn #ident(&self) -> #ty { #body }
            }
        });
        methods.collect()
    }
}

/// The name of a oneof's enum, as prost-build chooses it.
fn enum_name(oneof: &OneofDescriptor) -> String {
    let (message, name) = (oneof.parent_message(), oneof.name().to_upper_camel_case());
    let is_it = |other: &str| other.to_upper_camel_case() == name;
    let taken = message.child_messages().any(|it| is_it(it.name()))
        || message.child_enums().any(|it| is_it(it.name()));
    if taken { name + "OneOf" } else { name }
}
