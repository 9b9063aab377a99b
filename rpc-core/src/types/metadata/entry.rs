//! Views of a map's keys, and of one key's values.

use super::{
    AsciiMetadataKey, BinaryMetadataKey, KeyAndValueRef, List, MetadataKey, MetadataMap,
    MetadataValue, is_named,
};

/// One key of a [`MetadataMap`].
#[derive(Clone, Copy, Debug)]
pub enum KeyRef<'a> {
    /// A key for text.
    Ascii(&'a AsciiMetadataKey),
    /// A key for bytes.
    Binary(&'a BinaryMetadataKey),
}

impl MetadataMap {
    /// Every key, once.
    pub fn keys(&self) -> impl Iterator<Item = KeyRef<'_>> {
        let mut seen = std::collections::HashSet::new();
        self.iter().filter_map(move |entry| match entry {
            KeyAndValueRef::Ascii(key, _) => {
                seen.insert(key.as_str()).then_some(KeyRef::Ascii(key))
            }
            KeyAndValueRef::Binary(key, _) => {
                seen.insert(key.as_str()).then_some(KeyRef::Binary(key))
            }
        })
    }
}

/// The values of one key.
#[derive(Debug)]
pub struct GetAll<'a, E, K> {
    rest: std::slice::Iter<'a, (MetadataKey<E>, MetadataValue<E>)>,
    key: K,
}

impl<'a, E, K: AsRef<str>> GetAll<'a, E, K> {
    #[inline]
    pub(super) fn new(list: &'a List<E>, key: K) -> Self {
        let rest = list.0.iter();
        Self { rest, key }
    }

    /// The same values. This is an iterator already, where tonic's is not.
    pub fn iter(&self) -> GetAll<'a, E, &str> {
        let (rest, key) = (self.rest.clone(), self.key.as_ref());
        GetAll { rest, key }
    }
}

impl<'a, E, K: AsRef<str>> Iterator for GetAll<'a, E, K> {
    type Item = &'a MetadataValue<E>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let found = self.rest.find(|(key, _)| is_named(key, self.key.as_ref()));
        found.map(|(_, value)| value)
    }
}

/// The place of one key, which may have no value yet.
///
/// ```
/// let mut metadata = ringcall::MetadataMap::new();
/// metadata.entry("attempt")?.or_insert(1_u32.into());
/// assert_eq!(metadata.entry("attempt")?.or_insert(2_u32.into()), "1");
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Debug)]
pub struct Slot<'a, E> {
    key: MetadataKey<E>,
    list: &'a mut List<E>,
}

impl<'a, E> Slot<'a, E> {
    pub(super) fn new(key: MetadataKey<E>, list: &'a mut List<E>) -> Self {
        Self { key, list }
    }

    /// The key's first value, which is `default` if it had none.
    pub fn or_insert(self, default: MetadataValue<E>) -> &'a mut MetadataValue<E> {
        self.or_insert_with(|| default)
    }

    /// The same, with a value that is made only if it is needed.
    pub fn or_insert_with(
        self,
        default: impl FnOnce() -> MetadataValue<E>,
    ) -> &'a mut MetadataValue<E> {
        let entries = &mut self.list.0;
        let found = entries.iter().position(|(key, _)| key.0 == self.key.0);
        let index = found.unwrap_or_else(|| {
            entries.push((self.key, default()));
            entries.len() - 1
        });
        &mut entries[index].1
    }
}
