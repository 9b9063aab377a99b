//! The map fields of a view.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use bumpalo::Bump;

use super::arena::List;
use super::cursor::Merged;

/// Up to this many entries are searched one by one.
const FEW: usize = 16;

/// Its key is random, so a peer cannot choose entries that collide.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A map field of a view. A key that came twice has its last value.
///
/// ```
/// use ringcall::View;
/// use ringcall::prost_types::{Struct, Value};
/// use ringcall::view::well_known::value::Kind;
///
/// let view = View::new(&Struct { fields: [("city".into(), Value::from("Oslo"))].into() });
/// let city = view.get().fields().get("city").unwrap();
/// assert!(matches!(city.kind(), Some(Kind::StringValue("Oslo"))));
/// ```
pub struct Map<'a, K, V> {
    entries: List<'a, (K, V)>,
    /// A hash table with linear probing, at most half full. Each slot is zero, or one more than
    /// the position of an entry. It is empty while there are few.
    slots: List<'a, u32>,
}

impl<'a, K, V> Map<'a, K, V> {
    #[doc(hidden)]
    pub const EMPTY: Self = Self {
        entries: List::EMPTY,
        slots: List::EMPTY,
    };

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The keys and values, in the order in which the keys first came.
    pub fn iter(&self) -> std::slice::Iter<'_, (K, V)> {
        self.entries.iter()
    }

    /// The value of a key.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.find(key).ok().map(|at| &self.entries[at].1)
    }

    /// The position of the key's entry, or else the slot that it would get.
    #[inline]
    fn find<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Result<usize, usize>
    where
        K: Borrow<Q>,
    {
        let is_it = |entry: &(K, V)| entry.0.borrow() == key;
        let Some(mask) = self.slots.len().checked_sub(1) else {
            return self.entries.iter().position(is_it).ok_or(0);
        };
        let mut slot = HASHER.hash_one(key) as usize & mask;
        loop {
            match (self.slots[slot] as usize).checked_sub(1) {
                None => return Err(slot),
                Some(at) if is_it(&self.entries[at]) => return Ok(at),
                Some(_) => slot = (slot + 1) & mask,
            }
        }
    }
}

impl<'a, K: Hash + Eq, V> Map<'a, K, V> {
    #[inline]
    pub(super) fn insert(&mut self, arena: &'a Bump, key: K, value: V) -> Merged {
        if self.len() >= FEW.max(self.slots.len() / 2) {
            self.rehash(arena)?;
        }
        match self.find(&key) {
            Ok(at) => self.entries[at].1 = value,
            Err(slot) => {
                self.entries.push(arena, || (key, value))?;
                if let Some(slot) = self.slots.get_mut(slot) {
                    *slot = self.entries.len() as u32;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn rehash(&mut self, arena: &'a Bump) -> Merged {
        let slots = (8 * self.len()).next_power_of_two();
        self.slots = List::EMPTY;
        self.slots.extend(arena, std::iter::repeat_n(0, slots))?;
        for at in 0..self.len() {
            if let Err(slot) = self.find(&self.entries[at].0) {
                self.slots[slot] = at as u32 + 1;
            }
        }
        Ok(())
    }
}

impl<'m, K, V> IntoIterator for &'m Map<'_, K, V> {
    type Item = &'m (K, V);
    type IntoIter = std::slice::Iter<'m, (K, V)>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Map<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.iter().map(|(key, value)| (key, value));
        f.debug_map().entries(entries).finish()
    }
}
