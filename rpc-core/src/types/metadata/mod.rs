//! Keys and values that travel beside a call's messages, under gRPC's rules.
//!
//! A key is made of digits, letters, `_`, `-` and `.`, and is not case-sensitive. A key that ends
//! in `-bin` holds any bytes; every other key holds printable ASCII.

mod entry;
mod key;
mod value;

use std::cell::RefCell;
use std::fmt;

use bytes::Bytes;
pub use entry::{GetAll, KeyRef, Slot};
pub(crate) use key::is_binary;
pub use key::{AsciiMetadataKey, BinaryMetadataKey, MetadataKey};
use triomphe::Arc;
pub use value::{AsciiMetadataValue, BinaryMetadataValue, MetadataValue};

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
pub struct MetadataMap(Option<Arc<Entries>>);

/// The emptied maps that a thread keeps for reuse, and the most entries that one has room for.
const SPARE_MAPS: usize = 256;
const SPARE_ENTRIES: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<Arc<Entries>>> = const { RefCell::new(Vec::new()) };
}

// Most maps are empty, and this lets dropping one be a single inlined test.
impl Drop for MetadataMap {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn recycle(mut shared: Arc<Entries>) {
            let Some(entries) = Arc::get_mut(&mut shared) else {
                return;
            };
            entries.ascii.0.clear();
            entries.binary.0.clear();
            entries.trailing.clear();
            if entries.ascii.0.capacity().max(entries.binary.0.capacity()) <= SPARE_ENTRIES {
                // This fails only on a thread that is exiting.
                let _ = SPARE.try_with(|spare| {
                    let mut spare = spare.borrow_mut();
                    (spare.len() < SPARE_MAPS).then(|| spare.push(shared))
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
            true => Self::Binary(key.parse()?, MetadataValue::new(value)),
            false => Self::Ascii(key.parse()?, MetadataValue::checked(value)?),
        })
    }
}

macro_rules! accessors {
    ($list:ident $encoding:ident: $get:ident $get_all:ident $insert:ident $append:ident $remove:ident $entry:ident) => {
        /// The first value of `key`.
        pub fn $get(&self, key: impl AsRef<str>) -> Option<&MetadataValue<$encoding>> {
            self.$get_all(key).next()
        }

        /// Every value of `key`.
        pub fn $get_all<K: AsRef<str>>(&self, key: K) -> GetAll<'_, $encoding, K> {
            GetAll::new(&self.entries().$list, key)
        }

        /// The place of `key`, to fill if it has no value. It fails if `key` is not a valid key.
        pub fn $entry(
            &mut self,
            key: impl AsRef<str>,
        ) -> Result<Slot<'_, $encoding>, InvalidMetadata> {
            Ok(Slot::new(
                key.as_ref().parse()?,
                &mut self.entries_mut().$list,
            ))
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
            let old = self.0.is_some().then(|| self.$remove(&key)).flatten();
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
            self.$get(&key)?;
            self.entries_mut().$list.remove(key.as_ref())
        }
    };
}

impl MetadataMap {
    /// An empty map.
    pub const fn new() -> Self {
        Self(None)
    }

    /// An empty map with room for this many text values.
    pub fn with_capacity(capacity: usize) -> Self {
        let mut map = Self::new();
        map.entries_mut().ascii.0.reserve(capacity);
        map
    }

    /// Removes every entry.
    pub fn clear(&mut self) {
        *self = Self::new();
    }

    accessors!(ascii Ascii: get get_all insert append remove entry);
    accessors!(binary Binary: get_bin get_all_bin insert_bin append_bin remove_bin entry_bin);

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
        Self(marked.map(Arc::make_mut).map(|entries| {
            let keys = std::mem::take(&mut entries.trailing);
            Arc::new(Entries {
                ascii: entries.ascii.take(&keys),
                binary: entries.binary.take(&keys),
                trailing: Vec::new(),
            })
        }))
    }

    /// Whether each value is sensitive, in the order of the entries.
    #[cfg(feature = "grpc")]
    pub(crate) fn sensitivities(&self) -> impl Iterator<Item = bool> {
        self.iter().map(|entry| match entry {
            KeyAndValueRef::Ascii(_, value) => value.is_sensitive(),
            KeyAndValueRef::Binary(_, value) => value.is_sensitive(),
        })
    }

    /// Every entry as its name and bytes.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        self.iter().map(|entry| match entry {
            KeyAndValueRef::Ascii(key, value) => (key.as_str(), &value.bytes),
            KeyAndValueRef::Binary(key, value) => (key.as_str(), &value.bytes),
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
        if let Some(other) = other.0.as_mut().map(Arc::make_mut) {
            let entries = self.entries_mut();
            entries.ascii.0.append(&mut other.ascii.0);
            entries.binary.0.append(&mut other.binary.0);
        }
    }

    #[inline]
    fn entries_mut(&mut self) -> &mut Entries {
        Arc::make_mut(self.0.get_or_insert_with(|| {
            let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
            spare.ok().flatten().unwrap_or_default()
        }))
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
        let mut map = f.debug_map();
        for entry in self.iter() {
            match entry {
                KeyAndValueRef::Ascii(key, value) => map.entry(key, value),
                KeyAndValueRef::Binary(key, value) => map.entry(key, value),
            };
        }
        map.finish()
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
