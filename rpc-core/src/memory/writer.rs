//! The writer that codecs encode into.

use std::mem;

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes};

use super::small_buf::{LARGEST, SMALLEST, SmallBuf};
use super::{Payload, copy_bytes};
use crate::sys::deferred_drop;

/// `Bytes` of this size or more are kept by reference. Below it a copy is cheaper than a part.
const BY_REFERENCE: usize = 8 << 10;

/// Whether `bytes` are kept. Pooled ones are from half that size, since a NIC sends them in place.
#[inline]
pub(crate) fn is_kept(bytes: &[u8]) -> bool {
    let len = bytes.len();
    len >= BY_REFERENCE / 2 && (len >= BY_REFERENCE || super::Slab::of(bytes).is_some())
}

/// Builds a [`Payload`]. Large `Bytes` given to `BufMut::put` are kept by reference.
pub struct PayloadWriter {
    /// The bytes after the last part. They are taken out of `storage` so that their length, which
    /// the compiler then knows that no write changes, can stay in a register.
    data: Vec<u8>,
    /// It is `None` only after `take`.
    storage: Option<SmallBuf>,
}

impl PayloadWriter {
    /// An empty writer.
    #[inline]
    pub fn new() -> Self {
        Self::over(SmallBuf::new())
    }

    #[inline(always)]
    fn over(mut storage: SmallBuf) -> Self {
        Self {
            data: mem::take(&mut storage.data),
            storage: Some(storage),
        }
    }

    /// `mem::take`, at no cost if what it leaves is not written to.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        Self {
            data: mem::take(&mut self.data),
            storage: self.storage.take(),
        }
    }

    /// The most bytes that it can take without allocating.
    pub(crate) const REUSED: usize = LARGEST;

    /// An empty writer with room for `len` bytes.
    #[inline]
    pub(crate) fn with_capacity(len: usize) -> Self {
        SmallBuf::copy(&[], len).map_or_else(Self::new, Self::over)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.data.is_empty() && !self.has_parts()
    }

    #[inline]
    fn has_parts(&self) -> bool {
        (self.storage.as_ref()).is_some_and(|storage| !storage.parts.is_empty())
    }

    /// Appends `bytes`, by reference if they are large.
    #[inline]
    pub fn put_shared(&mut self, bytes: &Bytes) {
        if !is_kept(bytes) {
            return self.put_slice(bytes);
        }
        self.put_reference(bytes.clone());
    }

    /// Appends `first` and then `bytes`, with one check for room.
    #[inline(always)]
    pub(crate) fn put_after(&mut self, first: u8, bytes: &[u8]) {
        let len = 1 + bytes.len();
        let data = self.room(len);
        let (filled, free) = (
            data.len(),
            data.spare_capacity_mut().as_mut_ptr().cast::<u8>(),
        );
        // SAFETY: there is room for `len` more bytes, and all of them are written.
        unsafe {
            free.write(first);
            free.add(1)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            data.set_len(filled + len);
        }
    }

    /// Appends a payload, with its large parts by reference.
    #[inline]
    pub(crate) fn put_payload(&mut self, payload: &Payload) {
        match payload.pieces() {
            (small, []) => self.put_slice(small),
            (_, parts) => parts.iter().for_each(|part| self.put_shared(part)),
        }
    }

    /// The finished payload.
    #[inline(always)]
    pub fn finish(self) -> Payload {
        // Taken apart, it stays in registers. A copy of the whole would stall on the fresh length.
        let Self { data, storage } = self;
        let mut storage = storage.unwrap_or_else(SmallBuf::hollow);
        // Forgetting the empty `Vec` that `over` left spares the code that would drop another.
        mem::forget(mem::replace(&mut storage.data, data));
        if !storage.parts.is_empty() || storage.data.capacity() > LARGEST {
            let last = cut(&mut storage.data);
            storage.append(last);
        }
        Payload(storage)
    }

    #[inline(never)]
    fn put_reference(&mut self, bytes: Bytes) {
        let storage = self.storage.get_or_insert_with(SmallBuf::hollow);
        storage.append(cut(&mut self.data));
        storage.append(deferred_drop::guard(bytes));
    }

    /// The buffer, with room for `extra` more bytes.
    #[inline(always)]
    fn room(&mut self, extra: usize) -> &mut Vec<u8> {
        if self.data.capacity() - self.data.len() < extra {
            self.grow(extra);
        }
        let data = &mut self.data;
        // SAFETY: there was that much room, or `grow` has made it.
        unsafe { std::hint::assert_unchecked(data.capacity() - data.len() >= extra) };
        data
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, extra: usize) {
        match SmallBuf::copy(&self.data, extra) {
            Some(mut larger) => mem::swap(&mut self.data, &mut larger.data),
            // With room for a few more fields, which would otherwise double a large buffer.
            None => self.data.reserve(extra.saturating_add(SMALLEST)),
        }
    }

    #[inline(never)]
    fn put_chunks(&mut self, mut source: impl Buf) {
        while source.has_remaining() {
            let len = source.chunk().len();
            if is_kept(source.chunk()) {
                self.put_reference(source.copy_to_bytes(len));
            } else {
                self.put_slice(source.chunk());
                source.advance(len);
            }
        }
    }
}

/// Makes a part of the bytes that were copied since the last one.
#[inline(never)]
fn cut(data: &mut Vec<u8>) -> Bytes {
    let part = match data.capacity() {
        ..=LARGEST => copy_bytes(data),
        _ => mem::replace(data, Vec::with_capacity(SMALLEST)).into(),
    };
    data.clear();
    part
}

impl Default for PayloadWriter {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for PayloadWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PayloadWriter").finish_non_exhaustive()
    }
}

// SAFETY: `chunk_mut` is the spare capacity of the `Vec`, and `advance_mut` is the `Vec`'s own.
unsafe impl BufMut for PayloadWriter {
    #[inline]
    fn remaining_mut(&self) -> usize {
        usize::MAX
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has initialised `count` bytes of `chunk_mut`, which is the `Vec`'s.
        unsafe { self.data.advance_mut(count) }
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.room(1).spare_capacity_mut().into()
    }

    #[inline]
    fn put_slice(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).extend_from_slice(bytes);
    }

    #[inline]
    fn put_u8(&mut self, byte: u8) {
        self.put_slice(&[byte]);
    }

    #[inline]
    fn put<B: Buf>(&mut self, source: B) {
        match source.chunk() {
            all if all.len() == source.remaining() && !is_kept(all) => {
                self.put_slice(all);
            }
            _ => self.put_chunks(source),
        }
    }
}

impl std::io::Write for PayloadWriter {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.put_slice(bytes);
        Ok(bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.put_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bytes_pass_through_writer_and_reader_by_reference() {
        let block = Bytes::from(vec![7; BY_REFERENCE]);
        let mut writer = PayloadWriter::new();
        writer.put_slice(b"head");
        writer.put(block.clone());
        writer.put_slice(b"tail");
        let mut reader = writer.finish().into_reader();
        assert_eq!(reader.copy_to_bytes(4), "head");
        assert_eq!(reader.copy_to_bytes(block.len()).as_ptr(), block.as_ptr());
        assert_eq!(reader.copy_to_bytes(reader.remaining()), "tail");
    }

    #[test]
    fn bytes_keep_their_order_as_the_buffer_grows() {
        for len in [
            0,
            SMALLEST,
            SMALLEST + 1,
            LARGEST,
            LARGEST + 1,
            3 * BY_REFERENCE,
        ] {
            let bytes: Vec<u8> = (0..len).map(|i| i as u8).collect();
            let mut writer = PayloadWriter::new();
            bytes.chunks(7).for_each(|chunk| writer.put_slice(chunk));
            assert_eq!(writer.finish().into_bytes(), bytes);
        }
    }
}
