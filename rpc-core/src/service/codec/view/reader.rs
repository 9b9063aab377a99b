//! The one pass over a message, which accepts exactly what prost accepts.

use std::cell::Cell;
use std::hash::Hash;

use bumpalo::Bump;
use bytes::Bytes;

use super::arena::{Boxed, List};
use super::kinds::Kind;
use super::map::Map;
use crate::memory::Payload;

// The wire types, which are the low three bits of a field's key.
pub(super) const VARINT: u32 = 0;
pub(super) const EIGHT_BYTES: u32 = 1;
pub(super) const DELIMITED: u32 = 2;
pub(super) const START_GROUP: u32 = 3;
const END_GROUP: u32 = 4;
pub(super) const FOUR_BYTES: u32 = 5;

/// The bytes are not such a message. It says no more, so that results stay in registers.
#[derive(Debug)]
pub struct Malformed;

/// The outcome of reading a field.
pub type Merged = Result<(), Malformed>;

/// The fields of a message, which borrow from its bytes.
pub trait Fields<'a>: Sized + Sync + 'a {
    /// A message with no fields on the wire.
    const EMPTY: Self;

    /// Reads the field whose key has just been read.
    fn merge_field(&mut self, key: u32, reader: &mut Reader<'_, 'a>) -> Merged;
}

/// What the readers of all the messages in a payload share.
struct Source<'a> {
    arena: &'a Bump,
    /// The bytes of the current part that no reader has yet.
    unread: Cell<&'a [u8]>,
    later_parts: Cell<&'a [Bytes]>,
}

/// Reads one message, or the contents of one field.
///
/// Whatever is not inlined takes it by value, so that it can live in registers.
#[derive(Clone, Copy)]
pub struct Reader<'s, 'a> {
    /// Its next bytes, as far as they are in one piece.
    rest: &'a [u8],
    /// How many more it has, which are still with the source.
    beyond: usize,
    /// How many more levels may nest.
    depth: u32,
    source: &'s Source<'a>,
}

#[inline(always)]
pub(super) fn read<'a, M: Fields<'a>>(
    payload: &'a Payload,
    arena: &'a Bump,
    depth: u32,
) -> Result<&'a mut M, Malformed> {
    let (rest, parts) = payload.pieces();
    let source = Source {
        arena,
        unread: Cell::new(&[]),
        later_parts: Cell::new(parts.get(1..).unwrap_or_default()),
    };
    let reader = Reader {
        rest,
        beyond: payload.len() - rest.len(),
        depth,
        source: &source,
    };
    let fields = arena.alloc_with(|| M::EMPTY);
    reader.merge_all(fields)?;
    Ok(fields)
}

#[inline(always)]
fn require(condition: bool) -> Merged {
    condition.then_some(()).ok_or(Malformed)
}

/// What generated code calls, for each way in which a message can hold a field.
///
/// Inlined in a debug build, each would keep stack of its own, and a deep message would overflow it.
impl<'a> Reader<'_, 'a> {
    /// Reads a field that has no presence.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn plain<K: Kind<'a>>(&mut self, key: u32, value: &mut K::Value) -> Merged {
        require(key & 7 == K::WIRE_TYPE)?;
        K::merge(value, key, self)
    }

    /// Reads a field that has presence.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn optional<K: Kind<'a>>(&mut self, key: u32, value: &mut Option<K::Value>) -> Merged {
        self.plain::<K>(key, value.get_or_insert_with(|| K::EMPTY))
    }

    /// Reads a field that is a message or a group.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn boxed<K: Kind<'a>>(
        &mut self,
        key: u32,
        value: &mut Option<Boxed<'a, K::Value>>,
    ) -> Merged {
        let value = value.get_or_insert_with(|| Boxed::new(self.arena(), || K::EMPTY));
        self.plain::<K>(key, value)
    }

    /// Reads some values of a repeated field, packed or not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn repeated<K: Kind<'a>>(&mut self, key: u32, values: &mut List<'a, K::Value>) -> Merged {
        if key & 7 != K::WIRE_TYPE {
            require(key & 7 == DELIMITED && K::WIRE_TYPE != START_GROUP)?;
            return K::merge_packed(values, self.delimited()?);
        }
        loop {
            K::merge(values.push(self.arena(), || K::EMPTY)?, key, self)?;
            match self.rest {
                [next @ ..0x80, rest @ ..] if u32::from(*next) == key => self.rest = rest,
                _ => return Ok(()),
            }
        }
    }

    /// Reads an entry of a map. One that has no value gets `value`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn entry<K: Kind<'a, Value: Hash + Eq>, V: Kind<'a>>(
        &mut self,
        key: u32,
        map: &mut Map<'a, K::Value, V::Value>,
        value: V::Value,
    ) -> Merged {
        require(key & 7 == DELIMITED)?;
        self.delimited()?.deeper()?.merge_entry::<K, V>(map, value)
    }

    /// Passes over an unknown field.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn skip(&mut self, key: u32) -> Merged {
        *self = self.after(key)?;
        Ok(())
    }
}

impl<'a> Reader<'_, 'a> {
    #[inline(always)]
    pub(super) fn arena(&self) -> &'a Bump {
        self.source.arena
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.rest.is_empty() && self.beyond == 0
    }

    /// Itself, one level further in.
    #[inline(always)]
    pub(super) fn deeper(self) -> Result<Self, Malformed> {
        let depth = self.depth.checked_sub(1).ok_or(Malformed)?;
        Ok(Self { depth, ..self })
    }

    /// Reads all that is left as fields of one message.
    #[inline]
    pub(super) fn merge_all(self, fields: &mut impl Fields<'a>) -> Merged {
        let mut reader = Self { ..self };
        while !reader.is_empty() {
            fields.merge_field(reader.key()?, &mut reader)?;
        }
        Ok(())
    }

    /// Reads fields up to the end of the group that `start` began.
    #[inline]
    pub(super) fn merge_group(&mut self, start: u32, fields: &mut impl Fields<'a>) -> Merged {
        let mut inside = self.deeper()?;
        loop {
            let key = inside.key()?;
            if key & 7 == END_GROUP {
                (self.rest, self.beyond) = (inside.rest, inside.beyond);
                return require(key >> 3 == start >> 3);
            }
            fields.merge_field(key, &mut inside)?;
        }
    }

    #[inline(never)]
    fn merge_entry<K: Kind<'a, Value: Hash + Eq>, V: Kind<'a>>(
        mut self,
        map: &mut Map<'a, K::Value, V::Value>,
        mut value: V::Value,
    ) -> Merged {
        let mut name = K::EMPTY;
        while !self.is_empty() {
            match self.key()? {
                key if key >> 3 == 1 => self.plain::<K>(key, &mut name)?,
                key if key >> 3 == 2 => self.plain::<V>(key, &mut value)?,
                key => self.skip(key)?,
            }
        }
        map.insert(self.arena(), name, value)
    }

    /// Reads all that is left as packed values.
    #[inline(never)]
    pub(super) fn merge_each<K: Kind<'a>>(mut self, values: &mut List<'a, K::Value>) -> Merged {
        while !self.is_empty() {
            K::merge(values.push(self.arena(), || K::EMPTY)?, 0, &mut self)?;
        }
        Ok(())
    }

    /// Itself, past an unknown field.
    #[inline(never)]
    fn after(mut self, key: u32) -> Result<Self, Malformed> {
        require(self.depth > 0 && key >> 3 != 0)?;
        let mut contents = match key & 7 {
            VARINT => return self.varint().map(|_| self),
            START_GROUP => return self.merge_group(key, &mut ()).map(|()| self),
            EIGHT_BYTES => self.take(8)?,
            FOUR_BYTES => self.take(4)?,
            DELIMITED => self.delimited()?,
            _ => return Err(Malformed),
        };
        while contents.beyond > 0 {
            contents.next_piece();
        }
        Ok(self)
    }

    #[inline(always)]
    fn key(&mut self) -> Result<u32, Malformed> {
        self.varint()?.try_into().map_err(|_| Malformed)
    }

    #[inline(always)]
    pub(super) fn varint(&mut self) -> Result<u64, Malformed> {
        let value;
        (value, self.rest) = match *self.rest {
            [only @ ..0x80, ref rest @ ..] => (only.into(), rest),
            [low, high @ ..0x80, ref rest @ ..] => {
                (u64::from(low & 0x7f) | u64::from(high) << 7, rest)
            }
            _ => {
                let (value, len) = long_varint(self.rest);
                match self.rest.get(len..) {
                    Some(rest) => (value, rest),
                    None => {
                        let (value, after) = self.cut_varint()?;
                        self.beyond = after.beyond;
                        (value, after.rest)
                    }
                }
            }
        };
        Ok(value)
    }

    /// Reads a varint that may lie in several parts.
    #[cold]
    #[inline(never)]
    fn cut_varint(mut self) -> Result<(u64, Self), Malformed> {
        let mut bytes = [0; 10];
        for len in 1..=bytes.len() {
            if self.rest.is_empty() {
                self.next_piece();
            }
            bytes[len - 1] = *self.rest.split_off_first().ok_or(Malformed)?;
            if let (value, ..=10) = long_varint(&bytes[..len]) {
                return Ok((value, self));
            }
        }
        Err(Malformed)
    }

    /// A reader of the next `len` bytes, which must be read before this one goes on.
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) -> Result<Self, Malformed> {
        let (rest, beyond);
        if len <= self.rest.len() {
            ((rest, self.rest), beyond) = (self.rest.split_at(len), 0);
        } else {
            beyond = len - self.rest.len();
            self.beyond = self.beyond.checked_sub(beyond).ok_or(Malformed)?;
            rest = std::mem::take(&mut self.rest);
        }
        Ok(Self {
            rest,
            beyond,
            ..*self
        })
    }

    /// The same, for as many bytes as the next varint says.
    #[inline(always)]
    pub(super) fn delimited(&mut self) -> Result<Self, Malformed> {
        let len = self.varint()?;
        self.take(len.try_into().map_err(|_| Malformed)?)
    }

    /// All that is left, which is copied only if it lies in several parts.
    #[inline(always)]
    pub(super) fn into_slice(self) -> &'a [u8] {
        match self.beyond {
            0 => self.rest,
            beyond => self.source.join(self.rest, beyond),
        }
    }

    /// Replaces `rest` with the bytes that follow it.
    fn next_piece(&mut self) {
        self.rest = self.source.take(self.beyond);
        self.beyond -= self.rest.len();
    }
}

impl<'a> Source<'a> {
    /// The next bytes, up to `most` and as far as they are in one piece.
    fn take(&self, most: usize) -> &'a [u8] {
        if let ([], [next, later @ ..]) = (self.unread.get(), self.later_parts.get()) {
            self.unread.set(next);
            self.later_parts.set(later);
        }
        let unread = self.unread.get();
        let (piece, unread) = unread.split_at(most.min(unread.len()));
        self.unread.set(unread);
        piece
    }

    /// `first` and the next `more` bytes, in one piece.
    #[cold]
    #[inline(never)]
    fn join(&self, first: &'a [u8], more: usize) -> &'a [u8] {
        let second = self.take(more);
        if first.is_empty() && second.len() == more {
            return second;
        }
        let joined = self.arena.alloc_slice_fill_copy(first.len() + more, 0);
        let (mut piece, mut done) = (second, first.len());
        joined[..done].copy_from_slice(first);
        while !piece.is_empty() {
            joined[done..][..piece.len()].copy_from_slice(piece);
            done += piece.len();
            piece = self.take(joined.len() - done);
        }
        joined
    }
}

/// The varint at the start of `bytes` and its length, which is `usize::MAX` if there is none.
#[inline(never)]
fn long_varint(bytes: &[u8]) -> (u64, usize) {
    let mut value = 0;
    for index in 0..10 {
        let Some(&byte) = bytes.get(index) else { break };
        value |= u64::from(byte & 0x7f) << (7 * index);
        // The tenth byte has room for one bit.
        if byte < if index < 9 { 0x80 } else { 2 } {
            return (value, index + 1);
        }
    }
    (0, usize::MAX)
}
