//! Keys and values that travel beside a call's messages, under gRPC's rules.
//!
//! A key is made of digits, letters, `_`, `-` and `.`, and is not case-sensitive. A key that ends
//! in `-bin` holds any bytes; every other key holds printable ASCII.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;

use crate::types::Status;

/// Marks a key or value as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ascii {}

/// Marks a key or value as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {}

/// [`Ascii`] or [`Binary`].
pub trait ValueEncoding: sealed::Sealed {
    #[doc(hidden)]
    const BINARY: bool;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::Ascii {}
    impl Sealed for super::Binary {}
}

impl ValueEncoding for Ascii {
    const BINARY: bool = false;
}

impl ValueEncoding for Binary {
    const BINARY: bool = true;
}

/// A key or value that breaks the rules of this module.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidMetadata(String);

impl From<InvalidMetadata> for Status {
    fn from(error: InvalidMetadata) -> Self {
        Self::invalid_argument(error.0)
    }
}

/// A checked, lower-case key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MetadataKey<E>(Name, PhantomData<E>);

/// Text that is cloned with no allocation.
#[derive(Clone, Eq)]
enum Name {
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

/// A checked value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MetadataValue<E>(Bytes, PhantomData<E>);

/// Printable ASCII.
pub type AsciiMetadataValue = MetadataValue<Ascii>;
/// Any bytes.
pub type BinaryMetadataValue = MetadataValue<Binary>;

impl<E> MetadataValue<E> {
    /// The value's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The value's bytes. It never fails, and returns a `Result` as tonic's does.
    pub fn to_bytes(&self) -> Result<Bytes, InvalidMetadata> {
        Ok(self.0.clone())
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
        std::str::from_utf8(&self.0).map_err(|error| InvalidMetadata(error.to_string()))
    }

    fn checked(text: Bytes) -> Result<Self, InvalidMetadata> {
        if text.iter().all(|b| (b' '..=b'~').contains(b)) {
            return Ok(Self(text, PhantomData));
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
        Self(Bytes::copy_from_slice(bytes), PhantomData)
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

impl<E> PartialEq<str> for MetadataValue<E> {
    fn eq(&self, text: &str) -> bool {
        self.0 == text
    }
}

impl<E> PartialEq<&str> for MetadataValue<E> {
    fn eq(&self, text: &&str) -> bool {
        self.0 == text
    }
}

impl<E> fmt::Debug for MetadataValue<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// One entry of a [`MetadataMap`].
#[derive(Clone, Copy, Debug)]
pub enum KeyAndValueRef<'a> {
    /// Text.
    Ascii(&'a AsciiMetadataKey, &'a AsciiMetadataValue),
    /// Bytes.
    Binary(&'a BinaryMetadataKey, &'a BinaryMetadataValue),
}

#[derive(Clone, Debug)]
struct List<E>(Vec<(MetadataKey<E>, MetadataValue<E>)>);

impl<E> Default for List<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E> List<E> {
    fn all(&self, key: impl AsRef<str>) -> impl Iterator<Item = &MetadataValue<E>> {
        let entries = self.0.iter();
        entries.filter_map(move |(k, v)| is_named(k, key.as_ref()).then_some(v))
    }

    #[cfg(feature = "grpc")]
    fn take(&mut self, keys: &[String]) -> Self {
        Self(
            self.0
                .extract_if(.., |(k, _)| keys.iter().any(|key| **key == *k.0))
                .collect(),
        )
    }

    fn remove(&mut self, key: &str) -> Option<MetadataValue<E>> {
        let removed = self.0.extract_if(.., |(k, _)| is_named(k, key));
        removed.map(|(_, value)| value).reduce(|first, _| first)
    }
}

/// Names are nearly always written in lower case, which compares many bytes at a time.
#[inline]
fn is_named<E>(key: &MetadataKey<E>, name: &str) -> bool {
    key.0.len() == name.len() && (*key.0 == *name || key.0.eq_ignore_ascii_case(name))
}

#[derive(Clone, Debug, Default)]
struct Entries {
    ascii: List<Ascii>,
    binary: List<Binary>,
    /// The keys that gRPC is to send as trailers.
    trailing: Vec<String>,
}

/// The metadata of a request, response or status. A key may have several values, which keep their
/// order. An empty map allocates nothing.
///
/// ```
/// use ringcall::metadata::{MetadataMap, MetadataValue};
///
/// let mut metadata = MetadataMap::new();
/// metadata.insert("user", "ada".parse()?);
/// metadata.insert_bin("token-bin", MetadataValue::from_bytes(&[0, 255]));
/// assert_eq!(metadata.get("user").unwrap(), "ada");
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone, Default)]
pub struct MetadataMap(Option<Box<Entries>>);

/// The emptied maps that a thread keeps for reuse, and the most entries that one has room for.
const SPARE_MAPS: usize = 256;
const SPARE_ENTRIES: usize = 8;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    static SPARE: RefCell<Vec<Box<Entries>>> = const { RefCell::new(Vec::new()) };
}

// Most maps are empty, and this lets dropping one be a single inlined test.
impl Drop for MetadataMap {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn recycle(mut entries: Box<Entries>) {
            entries.ascii.0.clear();
            entries.binary.0.clear();
            entries.trailing.clear();
            if entries.ascii.0.capacity().max(entries.binary.0.capacity()) <= SPARE_ENTRIES {
                // This fails only on a thread that is exiting.
                let _ = SPARE.try_with(|spare| {
                    let mut spare = spare.borrow_mut();
                    (spare.len() < SPARE_MAPS).then(|| spare.push(entries))
                });
            }
        }
        if let Some(entries) = self.0.take() {
            recycle(entries);
        }
    }
}

/// A checked key and its value.
#[derive(Clone)]
pub(crate) enum Entry {
    Ascii(AsciiMetadataKey, AsciiMetadataValue),
    Binary(BinaryMetadataKey, BinaryMetadataValue),
}

impl Entry {
    /// It is text or binary as its key says.
    pub(crate) fn new(key: &str, value: Bytes) -> Result<Self, InvalidMetadata> {
        Ok(match is_binary(key) {
            true => Self::Binary(key.parse()?, MetadataValue(value, PhantomData)),
            false => Self::Ascii(key.parse()?, MetadataValue::checked(value)?),
        })
    }
}

macro_rules! accessors {
    ($list:ident $encoding:ident: $get:ident $get_all:ident $insert:ident $append:ident $remove:ident) => {
        /// The first value of `key`.
        pub fn $get(&self, key: impl AsRef<str>) -> Option<&MetadataValue<$encoding>> {
            self.$get_all(key).next()
        }

        /// Every value of `key`.
        pub fn $get_all(
            &self,
            key: impl AsRef<str>,
        ) -> impl Iterator<Item = &MetadataValue<$encoding>> {
            self.entries().$list.all(key)
        }

        /// Replaces the values of `key`, and returns the first old one.
        ///
        /// # Panics
        /// If `key` is a string that is not a valid key.
        pub fn $insert(
            &mut self,
            key: impl Into<MetadataKey<$encoding>>,
            value: MetadataValue<$encoding>,
        ) -> Option<MetadataValue<$encoding>> {
            let key = key.into();
            let old = (!self.is_empty()).then(|| self.$remove(&key)).flatten();
            self.$append(key, value);
            old
        }

        /// Adds a value after those that `key` has.
        ///
        /// # Panics
        /// If `key` is a string that is not a valid key.
        pub fn $append(
            &mut self,
            key: impl Into<MetadataKey<$encoding>>,
            value: MetadataValue<$encoding>,
        ) {
            let entries = self.entries_mut();
            entries.$list.0.push((key.into(), value));
        }

        /// Removes every value of `key`, and returns the first.
        pub fn $remove(&mut self, key: impl AsRef<str>) -> Option<MetadataValue<$encoding>> {
            self.0.as_mut()?.$list.remove(key.as_ref())
        }
    };
}

impl MetadataMap {
    /// An empty map.
    pub const fn new() -> Self {
        Self(None)
    }

    accessors!(ascii Ascii: get get_all insert append remove);
    accessors!(binary Binary: get_bin get_all_bin insert_bin append_bin remove_bin);

    /// Whether `key` has a value, text or binary.
    #[inline]
    pub fn contains_key(&self, key: impl AsRef<str>) -> bool {
        self.0.is_some() && (self.get(&key).is_some() || self.get_bin(&key).is_some())
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        let entries = self.0.as_ref();
        entries.map_or(0, |entries| entries.ascii.0.len() + entries.binary.0.len())
    }

    /// Whether there are no values.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every entry: the text ones, then the binary ones.
    pub fn iter(&self) -> impl Iterator<Item = KeyAndValueRef<'_>> {
        let Entries { ascii, binary, .. } = self.entries();
        let ascii = ascii.0.iter().map(|(k, v)| KeyAndValueRef::Ascii(k, v));
        ascii.chain(binary.0.iter().map(|(k, v)| KeyAndValueRef::Binary(k, v)))
    }

    /// In the response to a call with one reply, has gRPC send the values of `key` as trailers and
    /// not as headers. A ringcall client, like tonic's, finds both in the response's metadata.
    pub fn mark_trailing(&mut self, key: impl AsRef<str>) {
        let entries = self.entries_mut();
        entries.trailing.push(key.as_ref().to_ascii_lowercase());
    }

    /// Takes out the entries whose keys are marked as trailing.
    #[cfg(feature = "grpc")]
    pub(crate) fn take_trailing(&mut self) -> Self {
        let marked = self.0.as_mut().filter(|e| !e.trailing.is_empty());
        Self(marked.map(|entries| {
            let keys = std::mem::take(&mut entries.trailing);
            Box::new(Entries {
                ascii: entries.ascii.take(&keys),
                binary: entries.binary.take(&keys),
                trailing: Vec::new(),
            })
        }))
    }

    /// Every entry as its name and bytes.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        self.iter().map(|entry| match entry {
            KeyAndValueRef::Ascii(key, value) => (key.as_str(), &value.0),
            KeyAndValueRef::Binary(key, value) => (key.as_str(), &value.0),
        })
    }

    /// Checks and adds an entry.
    pub(crate) fn append_pair(&mut self, key: &str, value: Bytes) -> Result<(), InvalidMetadata> {
        Entry::new(key, value).map(|entry| self.push(entry))
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: Entry) {
        match entry {
            Entry::Ascii(key, value) => self.append(key, value),
            Entry::Binary(key, value) => self.append_bin(key, value),
        }
    }

    /// Adds the entries of `other` after these.
    pub(crate) fn merge(&mut self, mut other: Self) {
        if let Some(other) = &mut other.0 {
            let entries = self.entries_mut();
            entries.ascii.0.append(&mut other.ascii.0);
            entries.binary.0.append(&mut other.binary.0);
        }
    }

    #[inline]
    fn entries_mut(&mut self) -> &mut Entries {
        self.0.get_or_insert_with(|| {
            let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
            spare.ok().flatten().unwrap_or_default()
        })
    }

    #[inline]
    fn entries(&self) -> &Entries {
        static EMPTY: Entries = Entries {
            ascii: List(Vec::new()),
            binary: List(Vec::new()),
            trailing: Vec::new(),
        };
        self.0.as_deref().unwrap_or(&EMPTY)
    }
}

impl PartialEq for MetadataMap {
    fn eq(&self, other: &Self) -> bool {
        self.pairs().eq(other.pairs())
    }
}

impl fmt::Debug for MetadataMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.pairs()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_ignore_case_and_insert_replaces_every_value() {
        let mut map = MetadataMap::new();
        map.append("Tenant", MetadataValue::from_static("a"));
        map.append("tenant", MetadataValue::from_static("b"));
        assert_eq!(map.get_all("TENANT").count(), 2);
        let old = map.insert("tenant", MetadataValue::from_static("c"));
        assert_eq!(old.unwrap(), "a");
        assert_eq!(map.get_all("tenant").collect::<Vec<_>>(), ["c"]);
    }

    #[test]
    fn only_binary_keys_take_control_bytes() {
        let mut map = MetadataMap::new();
        let value = Bytes::from_static(b"a\r\nb");
        assert!(map.append_pair("text", value.clone()).is_err());
        assert!(map.append_pair("bad key-bin", value.clone()).is_err());
        map.append_pair("raw-bin", value.clone()).unwrap();
        assert_eq!(map.get_bin("raw-bin").unwrap().as_bytes(), value);
    }
}
