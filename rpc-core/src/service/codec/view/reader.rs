//! The one pass over a message, which accepts exactly what prost accepts.

use std::hash::Hash;

use bumpalo::Bump;

use super::arena::{Boxed, List};
use super::cursor::{self, Cursor, Malformed, Merged, Position, require};
use super::kinds::Kind;
use super::map::Map;
use crate::memory::Payload;
use crate::sys::stack;

/// The most memory that the index of a peer's message takes before a field that is a message.
const MAX_INDEX: usize = 1 << 30;

// The wire types, which are the low three bits of a field's key.
pub(super) const VARINT: u32 = 0;
pub(super) const EIGHT_BYTES: u32 = 1;
pub(super) const DELIMITED: u32 = 2;
pub(super) const START_GROUP: u32 = 3;
const END_GROUP: u32 = 4;
pub(super) const FOUR_BYTES: u32 = 5;

/// The fields of a message, which borrow from its bytes.
pub trait Fields<'a>: Sized + Sync + 'a {
    /// A message with no fields on the wire.
    const EMPTY: Self;

    /// Reads the field whose key has just been read.
    fn merge_field(&mut self, key: u32, reader: &mut Reader<'_, 'a>) -> Merged;
}

/// Reads the fields of a payload, at every level.
pub struct Reader<'c, 'a>(pub(super) Cursor<'c, 'a>);

#[inline(always)]
pub(super) fn read<'a, M: Fields<'a>>(
    payload: &'a Payload,
    arena: &'a Bump,
    depth: u32,
) -> Result<&'a mut M, Malformed> {
    let fields = arena.alloc_with(|| M::EMPTY);
    cursor::over(payload, arena, depth, |cursor| {
        let mut reader = Reader(cursor);
        reader.fields(fields)?;
        reader.0.expect_end()
    })?;
    Ok(fields)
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
        let value = match value {
            Some(value) => value,
            None => {
                // The arena frees nothing, and a oneof can change its mind every two bytes. Only a
                // message that was built here is allowed more depth than prost's 100.
                let is_own = self.0.context.depth.get() > 100;
                require(is_own || self.arena().allocated_bytes() < MAX_INDEX)?;
                value.insert(Boxed::new(self.arena(), || K::EMPTY))
            }
        };
        self.plain::<K>(key, value)
    }

    /// Reads some values of a repeated field, packed or not.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn repeated<K: Kind<'a>>(&mut self, key: u32, values: &mut List<'a, K::Value>) -> Merged {
        if key & 7 != K::WIRE_TYPE {
            require(key & 7 == DELIMITED && K::WIRE_TYPE != START_GROUP)?;
            return K::merge_packed(values, self);
        }
        loop {
            K::merge(values.push(self.arena(), || K::EMPTY)?, key, self)?;
            let repeats = |next| next < 0x80 && u32::from(next) == key;
            if !self.0.has_more() || self.0.take_byte_if(repeats).is_none() {
                return Ok(());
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
        // Only here is a message held on the stack, where a wide one takes much at each level.
        require(key & 7 == DELIMITED && !stack::is_low())?;
        let entry = |reader: &mut Self| reader.merge_entry::<K, V>(map, value);
        self.deeper(|reader| reader.apart(|reader| reader.within(entry)))
    }

    /// Passes over an unknown field.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn skip(&mut self, key: u32) -> Merged {
        self.apart(|reader| reader.pass_over(key))
    }
}

impl<'a> Reader<'_, 'a> {
    #[inline(always)]
    pub(super) fn arena(&self) -> &'a Bump {
        self.0.context.arena
    }

    /// Runs `read` in a function of its own.
    #[inline(always)]
    fn apart(&mut self, read: impl FnOnce(&mut Self) -> Merged) -> Merged {
        #[inline(never)]
        fn run<'c, 'a>(
            cursor: Cursor<'c, 'a>,
            read: impl FnOnce(&mut Reader<'c, 'a>) -> Merged,
        ) -> (Merged, Position) {
            let mut reader = Reader(cursor);
            let merged = read(&mut reader);
            reader.0.finish(merged)
        }

        self.0.by_value(|cursor| run(cursor, read))
    }

    /// Runs `read` one level further in.
    #[inline(always)]
    fn deeper(&mut self, read: impl FnOnce(&mut Self) -> Merged) -> Merged {
        let depth = &self.0.context.depth;
        depth.set(depth.get().checked_sub(1).ok_or(Malformed)?);
        read(self)?;
        depth.update(|depth| depth + 1);
        Ok(())
    }

    /// Runs `read` on as many bytes as the next varint says, all of which it must read.
    #[inline(always)]
    fn within(&mut self, read: impl FnOnce(&mut Self) -> Merged) -> Merged {
        let after = self.0.narrow()?;
        read(self)?;
        self.0.expect_end()?;
        self.0.widen(after);
        Ok(())
    }

    /// As many bytes as the next varint says.
    #[inline(always)]
    pub(super) fn delimited(&mut self) -> &'a [u8] {
        let len = self.0.length();
        self.0.bytes(len)
    }

    /// A key that is too large gets a wire type that does not exist.
    #[inline(always)]
    fn key(&mut self) -> u32 {
        self.0.varint(u32::MAX.into()) as u32
    }

    /// Reads a length, and a message of that length.
    #[inline(always)]
    pub(super) fn message(&mut self, fields: &mut impl Fields<'a>) -> Merged {
        self.deeper(|reader| reader.within(|reader| reader.fields(fields)))
    }

    /// Reads all that is left as fields of one message.
    #[inline(always)]
    fn fields(&mut self, fields: &mut impl Fields<'a>) -> Merged {
        /// The compiler decides whether to inline this, since a message may contain itself.
        #[inline]
        fn run<'a>(cursor: Cursor<'_, 'a>, fields: &mut impl Fields<'a>) -> (Merged, Position) {
            let mut reader = Reader(cursor);
            while reader.0.has_more() {
                if fields.merge_field(reader.key(), &mut reader).is_err() {
                    return reader.0.finish(Err(Malformed));
                }
            }
            reader.0.finish(Ok(()))
        }

        self.0.by_value(|cursor| run(cursor, fields))
    }

    /// Reads fields up to the end of the group that `start` began.
    #[inline(always)]
    pub(super) fn group(&mut self, start: u32, fields: &mut impl Fields<'a>) -> Merged {
        let until_end = |reader: &mut Self| {
            loop {
                match reader.key() {
                    key if key & 7 == END_GROUP => return require(key >> 3 == start >> 3),
                    key => fields.merge_field(key, reader)?,
                }
            }
        };
        self.deeper(|reader| reader.apart(until_end))
    }

    #[inline(always)]
    fn merge_entry<K: Kind<'a, Value: Hash + Eq>, V: Kind<'a>>(
        &mut self,
        map: &mut Map<'a, K::Value, V::Value>,
        mut value: V::Value,
    ) -> Merged {
        let mut name = K::EMPTY;
        while self.0.has_more() {
            match self.key() {
                key if key >> 3 == 1 => self.plain::<K>(key, &mut name)?,
                key if key >> 3 == 2 => self.plain::<V>(key, &mut value)?,
                key => self.skip(key)?,
            }
        }
        map.insert(self.arena(), name, value)
    }

    /// Reads a length, and that many bytes of packed values, one by one.
    #[inline(always)]
    pub(super) fn packed<K: Kind<'a>>(&mut self, values: &mut List<'a, K::Value>) -> Merged {
        let each = |reader: &mut Self| {
            while reader.0.has_more() {
                K::merge(values.push(reader.arena(), || K::EMPTY)?, 0, reader)?;
            }
            Ok(())
        };
        self.apart(|reader| reader.within(each))
    }

    #[inline]
    fn pass_over(&mut self, key: u32) -> Merged {
        require(self.0.context.depth.get() > 0 && key >> 3 != 0)?;
        let len = match key & 7 {
            VARINT => {
                self.0.varint(u64::MAX);
                0
            }
            START_GROUP => return self.group(key, &mut ()),
            EIGHT_BYTES => 8,
            FOUR_BYTES => 4,
            DELIMITED => self.0.length(),
            _ => return Err(Malformed),
        };
        self.0.by_value(|cursor| cursor.pass(len, |_| {}));
        Ok(())
    }
}
