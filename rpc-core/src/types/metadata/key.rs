//! Keys.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::Arc;

use super::{Ascii, Binary, InvalidMetadata, ValueEncoding};

/// A checked, lower-case key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MetadataKey<E>(pub(super) Name, PhantomData<E>);

/// Text that is cloned with no allocation.
#[derive(Clone, Eq)]
pub(super) enum Name {
    Static(&'static str),
    Shared(Arc<str>),
}

impl std::ops::Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        match self {
            Self::Static(name) => name,
            Self::Shared(name) => name,
        }
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl std::hash::Hash for Name {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

/// A key for text.
pub type AsciiMetadataKey = MetadataKey<Ascii>;
/// A key for bytes.
pub type BinaryMetadataKey = MetadataKey<Binary>;

impl<E: ValueEncoding> MetadataKey<E> {
    /// The key with this name.
    ///
    /// # Panics
    /// If the name is not valid. Use `parse` for names that come from outside the program.
    #[inline]
    pub fn from_static(name: &'static str) -> Self {
        let plain = |b: u8| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.');
        if !name.is_empty() && name.bytes().all(plain) && is_binary(name) == E::BINARY {
            return Self(Name::Static(name), PhantomData);
        }
        name.parse().unwrap_or_else(|error| panic!("{error}"))
    }

    /// The key with this name, if that is valid.
    pub fn from_bytes(name: &[u8]) -> Result<Self, InvalidMetadata> {
        String::from_utf8_lossy(name).parse()
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl<E: ValueEncoding> FromStr for MetadataKey<E> {
    type Err = InvalidMetadata;

    fn from_str(name: &str) -> Result<Self, InvalidMetadata> {
        Self::checked(name)
    }
}

impl<E: ValueEncoding> MetadataKey<E> {
    fn checked(name: &str) -> Result<Self, InvalidMetadata> {
        let allowed = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'-' | b'.');
        let problem = if name.is_empty() || !name.bytes().all(allowed) {
            "must be made of letters, digits, `_`, `-` and `.`"
        } else if is_binary(name) != E::BINARY {
            "must end in `-bin` if, and only if, its value is binary"
        } else {
            let mut name = Arc::<str>::from(name);
            Arc::get_mut(&mut name).map(str::make_ascii_lowercase);
            return Ok(Self(Name::Shared(name), PhantomData));
        };
        Err(InvalidMetadata(format!("metadata key {name:?} {problem}")))
    }
}

impl<E: ValueEncoding> From<&'static str> for MetadataKey<E> {
    #[inline]
    fn from(name: &'static str) -> Self {
        Self::from_static(name)
    }
}

impl<E> AsRef<str> for MetadataKey<E> {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl<E> fmt::Debug for MetadataKey<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&*self.0, f)
    }
}

impl<E> fmt::Display for MetadataKey<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[inline]
pub(crate) fn is_binary(name: &str) -> bool {
    let suffix = name.as_bytes().last_chunk::<4>();
    suffix.is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"-bin"))
}
