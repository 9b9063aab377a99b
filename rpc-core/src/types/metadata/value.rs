//! Values.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::str::FromStr;

use bytes::Bytes;

use super::{Ascii, Binary, InvalidMetadata};

/// A checked value.
#[derive(Clone)]
pub struct MetadataValue<E> {
    pub(super) bytes: Bytes,
    is_sensitive: bool,
    encoding: PhantomData<E>,
}

/// Printable ASCII.
pub type AsciiMetadataValue = MetadataValue<Ascii>;
/// Any bytes.
pub type BinaryMetadataValue = MetadataValue<Binary>;

impl<E> MetadataValue<E> {
    pub(super) fn new(bytes: Bytes) -> Self {
        Self {
            bytes,
            is_sensitive: false,
            encoding: PhantomData,
        }
    }

    /// Whether the value has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Keeps the value out of `Debug` output and out of HTTP/2's table of headers. The mark does
    /// not reach the peer's map.
    pub fn set_sensitive(&mut self, sensitive: bool) {
        self.is_sensitive = sensitive;
    }

    /// Whether it has that mark.
    pub fn is_sensitive(&self) -> bool {
        self.is_sensitive
    }

    /// The value's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The value's bytes. It never fails, and returns a `Result` as tonic's does.
    pub fn to_bytes(&self) -> Result<Bytes, InvalidMetadata> {
        Ok(self.bytes.clone())
    }
}

impl MetadataValue<Ascii> {
    /// The value with this text.
    ///
    /// # Panics
    /// If the text is not printable ASCII. Use `parse` for text from outside the program.
    pub fn from_static(text: &'static str) -> Self {
        Self::checked(Bytes::from_static(text.as_bytes())).unwrap_or_else(|error| panic!("{error}"))
    }

    /// The text. It never fails, and returns a `Result` as tonic's does.
    pub fn to_str(&self) -> Result<&str, InvalidMetadata> {
        std::str::from_utf8(&self.bytes).map_err(|error| InvalidMetadata(error.to_string()))
    }

    pub(super) fn checked(text: Bytes) -> Result<Self, InvalidMetadata> {
        if text.iter().all(|b| (b' '..=b'~').contains(b)) {
            return Ok(Self::new(text));
        }
        Err(InvalidMetadata(
            "a metadata value must be printable ASCII; put other bytes under a key that ends in `-bin`"
                .into(),
        ))
    }
}

impl MetadataValue<Binary> {
    /// The value with a copy of these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::new(Bytes::copy_from_slice(bytes))
    }
}

impl FromStr for MetadataValue<Ascii> {
    type Err = InvalidMetadata;

    fn from_str(text: &str) -> Result<Self, InvalidMetadata> {
        Self::checked(Bytes::copy_from_slice(text.as_bytes()))
    }
}

impl TryFrom<&str> for MetadataValue<Ascii> {
    type Error = InvalidMetadata;

    fn try_from(text: &str) -> Result<Self, InvalidMetadata> {
        text.parse()
    }
}

impl TryFrom<String> for MetadataValue<Ascii> {
    type Error = InvalidMetadata;

    fn try_from(text: String) -> Result<Self, InvalidMetadata> {
        Self::checked(text.into())
    }
}

impl TryFrom<&String> for MetadataValue<Ascii> {
    type Error = InvalidMetadata;

    fn try_from(text: &String) -> Result<Self, InvalidMetadata> {
        text.parse()
    }
}

macro_rules! from_integers {
    ($($integer:ty)*) => {$(
        impl From<$integer> for MetadataValue<Ascii> {
            fn from(number: $integer) -> Self {
                Self::new(number.to_string().into())
            }
        }
    )*};
}

from_integers!(u16 i16 u32 i32 u64 i64 usize isize);

impl<E> PartialEq for MetadataValue<E> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl<E> Eq for MetadataValue<E> {}

impl<E> Hash for MetadataValue<E> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}

impl<E> PartialEq<&Self> for MetadataValue<E> {
    fn eq(&self, other: &&Self) -> bool {
        self == *other
    }
}

impl<E> PartialEq<MetadataValue<E>> for &MetadataValue<E> {
    fn eq(&self, other: &MetadataValue<E>) -> bool {
        *self == other
    }
}

impl<E> PartialEq<String> for MetadataValue<E> {
    fn eq(&self, text: &String) -> bool {
        self.bytes == text
    }
}

impl<E> PartialEq<str> for MetadataValue<E> {
    fn eq(&self, text: &str) -> bool {
        self.bytes == text
    }
}

impl<E> PartialEq<&str> for MetadataValue<E> {
    fn eq(&self, text: &&str) -> bool {
        self.bytes == text
    }
}

impl<E> fmt::Debug for MetadataValue<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_sensitive {
            true => f.write_str("Sensitive"),
            false => write!(f, "\"{}\"", self.bytes.escape_ascii()),
        }
    }
}
