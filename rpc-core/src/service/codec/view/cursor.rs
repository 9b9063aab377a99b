//! A position in a payload, which may be in several parts.
//!
//! The position is one pointer, so that it stays in a register. All that changes seldom is behind
//! one reference. Reading a value cannot fail: a bad one leaves the position past the end of its
//! message, as does one that is too long, and the message's loop finds that out.

use std::cell::Cell;
use std::ptr::NonNull;

use bumpalo::Bump;
use bytes::Bytes;

use crate::memory::Payload;

/// The bytes are not such a message. It says no more, so that results stay in registers.
#[derive(Debug)]
pub struct Malformed;

/// The outcome of reading a field.
pub type Merged = Result<(), Malformed>;

#[inline(always)]
pub(super) fn require(condition: bool) -> Merged {
    condition.then_some(()).ok_or(Malformed)
}

pub(super) struct Context<'a> {
    pub(super) arena: &'a Bump,
    /// How many more levels may nest.
    pub(super) depth: Cell<u32>,
    /// The end of the current part.
    end: Cell<NonNull<u8>>,
    /// The address at which the current message would end, if the part were long enough.
    limit: Cell<i64>,
    later_parts: Cell<&'a [Bytes]>,
}

/// The only position in use in its context. It lies in the current part, or at the end of that.
pub(super) struct Cursor<'c, 'a> {
    at: NonNull<u8>,
    pub(super) context: &'c Context<'a>,
}

/// The start and the end of a part.
#[inline(always)]
fn bounds(part: &[u8]) -> [NonNull<u8>; 2] {
    [part, &part[part.len()..]].map(|bytes| NonNull::from(bytes).cast())
}

#[inline(always)]
fn address(at: NonNull<u8>) -> i64 {
    at.addr().get() as i64
}

/// Runs `read` at the start of the payload.
#[inline(always)]
pub(super) fn over<'a>(
    payload: &'a Payload,
    arena: &'a Bump,
    depth: u32,
    read: impl FnOnce(Cursor<'_, 'a>) -> Merged,
) -> Merged {
    let (first, parts) = payload.pieces();
    let [at, end] = bounds(first);
    let context = &Context {
        arena,
        depth: Cell::new(depth),
        end: Cell::new(end),
        limit: Cell::new(address(at).wrapping_add(payload.len() as i64)),
        later_parts: Cell::new(parts.get(1..).unwrap_or_default()),
    };
    read(Cursor { at, context })
}

impl<'c, 'a> Cursor<'c, 'a> {
    /// What is left of the current part.
    #[inline(always)]
    fn rest(&self) -> &'a [u8] {
        // SAFETY: both point into one part, in this order, and the payload is borrowed for `'a`.
        unsafe {
            let len = self.context.end.get().offset_from_unsigned(self.at);
            NonNull::slice_from_raw_parts(self.at, len).as_ref()
        }
    }

    /// Takes `len` bytes, if they are all in the current part.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.rest().get(..len)?;
        // SAFETY: the part has that many more.
        self.at = unsafe { self.at.add(len) };
        Some(taken)
    }

    /// Takes the next byte, if it is in the current part and passes the test.
    #[inline(always)]
    pub(super) fn take_byte_if(&mut self, test: impl FnOnce(u8) -> bool) -> Option<u8> {
        let byte = self.rest().first().copied().filter(|byte| test(*byte))?;
        self.take(1).map(|_| byte)
    }

    /// Runs `read` on a copy, and goes on from where that ends. If `read` is not inlined, this
    /// keeps the position out of memory.
    #[inline(always)]
    pub(super) fn by_value<T>(&mut self, read: impl FnOnce(Self) -> (T, Position)) -> T {
        /// After a panic the copy may be in another part, so this cursor moves to that part's end.
        struct Reset<'r, 'c, 'a>(&'r mut Cursor<'c, 'a>);
        impl Drop for Reset<'_, '_, '_> {
            fn drop(&mut self) {
                self.0.at = self.0.context.end.get();
            }
        }
        let (copy, reset) = (Self { ..*self }, Reset(self));
        let (value, Position(at)) = read(copy);
        std::mem::forget(reset);
        self.at = at;
        value
    }

    /// Ends a copy that [`by_value`](Self::by_value) made.
    #[inline(always)]
    pub(super) fn finish<T>(self, value: T) -> (T, Position) {
        (value, Position(self.at))
    }

    /// Ends a copy with nothing left to read, past the end of its message.
    #[cold]
    #[inline(never)]
    fn fail<T: Default>(mut self) -> (T, Position) {
        self.at = self.context.end.get();
        self.context.later_parts.set(&[]);
        (self.context.limit).set(address(self.at).wrapping_sub(1));
        self.finish(T::default())
    }

    /// The bytes left in the current message, which are negative if it was overrun.
    #[inline(always)]
    fn left(&self) -> i64 {
        self.context.limit.get().wrapping_sub(address(self.at))
    }

    #[inline(always)]
    pub(super) fn has_more(&self) -> bool {
        address(self.at) < self.context.limit.get()
    }

    /// Fails unless the current message was read to its end, and no further.
    #[inline(always)]
    pub(super) fn expect_end(&self) -> Merged {
        require(self.left() == 0)
    }

    /// Ends the current message where the next varint says, and gives what [`widen`](Self::widen)
    /// needs to undo that.
    #[inline(always)]
    pub(super) fn narrow(&mut self) -> Result<i64, Malformed> {
        let len = self.length() as i64;
        require(len <= self.left())?;
        let limit = address(self.at).wrapping_add(len);
        Ok(self.context.limit.replace(limit).wrapping_sub(limit))
    }

    #[inline(always)]
    pub(super) fn widen(&mut self, after: i64) {
        (self.context.limit).update(|limit| limit.wrapping_add(after));
    }

    /// A varint, or `most` if it is more. That must be at least what two bytes hold.
    #[inline(always)]
    pub(super) fn varint(&mut self, most: u64) -> u64 {
        if let Some(byte) = self.take_byte_if(|byte| byte < 0x80) {
            return byte.into();
        }
        if let [low, high @ ..0x80, ..] = *self.rest() {
            self.take(2);
            return u64::from(low & 0x7f) | u64::from(high) << 7;
        }
        self.by_value(Self::long_varint).min(most)
    }

    /// A varint that counts bytes. No payload has as many as the most that it gives.
    #[inline(always)]
    pub(super) fn length(&mut self) -> usize {
        self.varint(isize::MAX as u64) as usize
    }

    #[cold]
    #[inline(never)]
    fn long_varint(mut self) -> (u64, Position) {
        const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
        let Some(word) = self.rest().first_chunk().copied().map(u64::from_le_bytes) else {
            return self.rest_of_varint(0, 0);
        };
        // Each step drops the high bits from between pairs of groups, with no branch on the length.
        let last_bytes = !word & HIGH_BITS;
        let mut value = word & (last_bytes ^ last_bytes.wrapping_sub(1)) & !HIGH_BITS;
        value = value & 0x007f_007f_007f_007f | (value & 0x7f00_7f00_7f00_7f00) >> 1;
        value = value & 0x0000_3fff_0000_3fff | (value & 0x3fff_0000_3fff_0000) >> 2;
        value = value & 0x0000_0000_0fff_ffff | (value & 0x0fff_ffff_0000_0000) >> 4;
        if last_bytes == 0 {
            self.take(8);
            return self.rest_of_varint(value, 56);
        }
        self.take(last_bytes.trailing_zeros() as usize / 8 + 1);
        self.finish(value)
    }

    /// Goes on, a byte at a time, with a varint of which `bits` bits were read.
    #[inline(never)]
    fn rest_of_varint(mut self, mut value: u64, mut bits: u32) -> (u64, Position) {
        loop {
            match self.take_byte_if(|_| true) {
                None if self.by_value(Self::next_part) => {}
                // The tenth byte has room for one bit.
                Some(byte) if bits < 63 || byte < 2 => {
                    value |= u64::from(byte & 0x7f) << bits;
                    bits += 7;
                    if byte < 0x80 {
                        return self.finish(value);
                    }
                }
                _ => return self.fail(),
            }
        }
    }

    /// The next `len` bytes, which are copied only if they lie in several parts.
    #[inline(always)]
    pub(super) fn bytes(&mut self, len: usize) -> &'a [u8] {
        match self.take(len) {
            Some(bytes) => bytes,
            None => self.by_value(|cursor| cursor.join(len)),
        }
    }

    #[inline(always)]
    pub(super) fn array<const N: usize>(&mut self) -> [u8; N] {
        let whole = |bytes: &[u8]| bytes.try_into().unwrap_or([0; N]);
        match self.take(N) {
            Some(bytes) => whole(bytes),
            None => whole(self.by_value(|cursor| cursor.join(N))),
        }
    }

    #[cold]
    #[inline(never)]
    fn join(mut self, len: usize) -> (&'a [u8], Position) {
        if self.left() < len as i64 {
            return self.fail();
        }
        if self.rest().is_empty()
            && self.by_value(Self::next_part)
            && let Some(bytes) = self.take(len)
        {
            return self.finish(bytes);
        }
        let joined = self.context.arena.alloc_slice_fill_copy(len, 0);
        let mut done = 0;
        let ((), after) = self.pass(len, |piece| {
            joined[done..][..piece.len()].copy_from_slice(piece);
            done += piece.len();
        });
        (joined, after)
    }

    /// Ends a copy after `len` more bytes, and shows each piece of them to `see`.
    #[inline]
    pub(super) fn pass(mut self, mut len: usize, mut see: impl FnMut(&[u8])) -> ((), Position) {
        loop {
            let here = len.min(self.rest().len());
            see(self.take(here).unwrap_or_default());
            len -= here;
            if len == 0 {
                return self.finish(());
            } else if !self.by_value(Self::next_part) {
                return self.fail();
            }
        }
    }

    /// Moves from the end of one part to the start of the next, if there is one.
    #[cold]
    #[inline(never)]
    fn next_part(mut self) -> (bool, Position) {
        let (context, left) = (self.context, self.left());
        let Some((next, later)) = context.later_parts.get().split_first() else {
            return self.finish(false);
        };
        let [at, end] = bounds(next);
        context.later_parts.set(later);
        context.end.set(end);
        context.limit.set(address(at).wrapping_add(left));
        self.at = at;
        self.finish(true)
    }
}

/// Where a copy of a cursor ended.
pub(super) struct Position(NonNull<u8>);
