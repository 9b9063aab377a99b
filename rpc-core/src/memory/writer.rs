//! The writer that codecs encode into.

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes};

use super::Payload;
use super::small_buf::{self, SmallBuf};
use crate::sys::deferred_drop;

/// `Bytes` of this size or more are kept by reference. Below it a copy is cheaper than a part.
const BY_REFERENCE: usize = 8 << 10;

/// Builds a [`Payload`]. Large `Bytes` given to `BufMut::put` are kept by reference.
pub struct PayloadWriter {
    /// The latest bytes. Every small write goes here, so that it takes only a few instructions.
    tail: SmallBuf,
    /// Whatever came before them.
    heap: Option<Box<Heap>>,
}

#[derive(Default)]
struct Heap {
    /// The copied bytes, which `references` are to be set among.
    copied: Vec<u8>,
    /// Each `Bytes` kept by reference, with the length that `copied` had when it came.
    references: Vec<(usize, Bytes)>,
}

impl PayloadWriter {
    /// An empty writer.
    #[inline]
    pub fn new() -> Self {
        Self {
            tail: SmallBuf::new(),
            heap: None,
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.tail.len == 0 && self.heap.is_none()
    }

    /// Appends `bytes`, by reference if they are large.
    #[inline]
    pub fn put_shared(&mut self, bytes: &Bytes) {
        if bytes.len() < BY_REFERENCE {
            return self.put_slice(bytes);
        }
        self.put_reference(bytes.clone());
    }

    /// The finished payload.
    #[inline]
    pub fn finish(self) -> Payload {
        match self.heap {
            None => Payload(self.tail),
            Some(_) => self.finish_large(),
        }
    }

    #[inline(never)]
    fn finish_large(mut self) -> Payload {
        let Heap { copied, references } = std::mem::take(self.heap(0));
        let (mut copied, mut payload) = (Bytes::from(copied), Payload(self.tail));
        let mut done = 0;
        for (at, reference) in references {
            payload.append(copied.split_to(at - done));
            payload.append(reference);
            done = at;
        }
        payload.append(copied);
        payload
    }

    /// Moves the tail to the heap, and leaves room there for `extra` more bytes.
    fn heap(&mut self, extra: usize) -> &mut Heap {
        let heap = self.heap.get_or_insert_default();
        let len = std::mem::take(&mut self.tail.len);
        if heap.copied.capacity() - heap.copied.len() < len + extra {
            // With room for the last tail too, which would otherwise double a large buffer.
            heap.copied.reserve(len + extra + small_buf::CAPACITY);
        }
        heap.copied.extend_from_slice(&self.tail.data[..len]);
        heap
    }

    #[inline(never)]
    fn put_reference(&mut self, bytes: Bytes) {
        let heap = self.heap(0);
        let reference = (heap.copied.len(), deferred_drop::guard(bytes));
        heap.references.push(reference);
    }

    /// Kept out of line, so that the small case of `put_slice` needs no stack frame.
    #[cold]
    #[inline(never)]
    fn put_on_heap(&mut self, bytes: &[u8]) {
        self.heap(bytes.len()).copied.extend_from_slice(bytes);
    }

    #[cold]
    #[inline(never)]
    fn put_byte_on_heap(&mut self, byte: u8) {
        self.put_on_heap(&[byte]);
    }

    #[inline(never)]
    fn put_chunks(&mut self, mut source: impl Buf) {
        while source.has_remaining() {
            let len = source.chunk().len();
            if len >= BY_REFERENCE {
                self.put_reference(source.copy_to_bytes(len));
            } else {
                self.put_slice(source.chunk());
                source.advance(len);
            }
        }
    }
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

// SAFETY: `chunk_mut` and `advance_mut` both act on the heap's `Vec`, so the `Vec`'s own
// implementation upholds the contract. `chunk_mut` empties the tail, so `advance_mut` moves
// nothing.
unsafe impl BufMut for PayloadWriter {
    /// A constant, so that prost's check for room, and the length that it computes, fold away.
    #[inline]
    fn remaining_mut(&self) -> usize {
        usize::MAX
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has initialised `count` bytes of `chunk_mut`, which is the `Vec`'s.
        unsafe { self.heap(0).copied.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.heap(0).copied.chunk_mut()
    }

    #[inline]
    fn put_slice(&mut self, bytes: &[u8]) {
        if !self.tail.push(bytes) {
            self.put_on_heap(bytes);
        }
    }

    #[inline]
    fn put_u8(&mut self, byte: u8) {
        let tail = &mut *self.tail;
        let Some(free) = tail.data.get_mut(tail.len) else {
            return self.put_byte_on_heap(byte);
        };
        *free = byte;
        tail.len += 1;
    }

    #[inline]
    fn put<B: Buf>(&mut self, source: B) {
        let chunk = source.chunk();
        if chunk.len() != source.remaining() || !self.tail.push(chunk) {
            self.put_chunks(source);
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
    fn bytes_keep_their_order_across_the_move_to_the_heap() {
        for len in [
            0,
            small_buf::CAPACITY - 1,
            small_buf::CAPACITY,
            small_buf::CAPACITY + 1,
            3 * BY_REFERENCE,
        ] {
            let bytes: Vec<u8> = (0..len).map(|i| i as u8).collect();
            let mut writer = PayloadWriter::new();
            bytes.chunks(7).for_each(|chunk| writer.put_slice(chunk));
            assert_eq!(writer.finish().into_bytes(), bytes);
        }
    }
}
