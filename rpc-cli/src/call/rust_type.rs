//! What a Rust type, as it is written, says about the MessagePack that it reads.

use syn::{GenericArgument, PathArguments, Type};

/// The parser recurses, and the text is a server's.
const LONGEST: usize = 256;

/// The distinctions that MessagePack makes and JSON does not.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum RustType {
    /// A `bool` or an integer.
    Scalar,
    Float,
    Bytes,
    Option(Box<Self>),
    Sequence(Box<Self>),
    Tuple(Vec<Self>),
    Map(Box<Self>, Box<Self>),
    Stream(Box<Self>),
    /// Text, or a type of the user's.
    Other,
}

impl RustType {
    pub(super) fn parse(text: &str) -> Self {
        let parsed = (text.len() <= LONGEST).then(|| syn::parse_str(text).ok());
        parsed.flatten().map_or(Self::Other, |ty| Self::of(&ty))
    }

    /// Whether JSON may write it as an array, if that is known.
    pub(super) fn is_array(&self) -> Option<bool> {
        match self {
            Self::Bytes | Self::Sequence(_) | Self::Tuple(_) => Some(true),
            Self::Scalar | Self::Float | Self::Map(..) => Some(false),
            Self::Option(inner) => inner.is_array(),
            Self::Stream(_) | Self::Other => None,
        }
    }

    fn of(ty: &Type) -> Self {
        match ty {
            Type::Reference(reference) => Self::of(&reference.elem),
            Type::Slice(slice) => Self::sequence(&slice.elem),
            Type::Array(array) => Self::sequence(&array.elem),
            Type::Tuple(tuple) => Self::Tuple(tuple.elems.iter().map(Self::of).collect()),
            _ => Self::named(ty),
        }
    }

    fn named(ty: &Type) -> Self {
        let Some((name, arguments)) = name_and_arguments(ty) else {
            return Self::Other;
        };
        let boxed = |ty| Box::new(Self::of(ty));
        match (&*name, &*arguments) {
            ("bool" | "u8" | "u16" | "u32" | "u64" | "usize", []) => Self::Scalar,
            ("i8" | "i16" | "i32" | "i64" | "isize", []) => Self::Scalar,
            ("u128" | "i128", []) => Self::Scalar,
            ("f32" | "f64", []) => Self::Float,
            ("Bytes" | "BytesMut" | "ByteBuf", []) => Self::Bytes,
            ("Box" | "Arc" | "Rc" | "Cow", [inner]) => Self::of(inner),
            ("Option", [inner]) => Self::Option(boxed(inner)),
            ("Vec" | "VecDeque" | "HashSet" | "BTreeSet", [item, ..]) => Self::sequence(item),
            ("HashMap" | "BTreeMap" | "IndexMap", [key, value, ..]) => {
                Self::Map(boxed(key), boxed(value))
            }
            ("Streaming", [item]) => Self::Stream(boxed(item)),
            _ => Self::Other,
        }
    }

    fn sequence(item: &Type) -> Self {
        match name_and_arguments(item) {
            Some((name, _)) if name == "u8" => Self::Bytes,
            _ => Self::Sequence(Box::new(Self::of(item))),
        }
    }
}

/// The last name in the type's path, and the types in its brackets.
fn name_and_arguments(ty: &Type) -> Option<(String, Vec<&Type>)> {
    let Type::Path(path) = ty else { return None };
    let last = path.path.segments.last()?;
    let mut types = Vec::new();
    if let PathArguments::AngleBracketed(brackets) = &last.arguments {
        types.extend(brackets.args.iter().filter_map(|argument| match argument {
            GenericArgument::Type(ty) => Some(ty),
            _ => None,
        }));
    }
    Some((last.ident.to_string(), types))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_that_is_malformed_or_nests_without_end_says_nothing() {
        for text in ["Vec<".into(), "&".repeat(100_000) + "f32"] {
            assert_eq!(RustType::parse(&text), RustType::Other);
        }
    }
}
