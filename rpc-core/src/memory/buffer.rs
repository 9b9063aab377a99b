//! A block of a pool, while it is written.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use super::Pool;
use super::slab::Slab;

/// Writable pooled memory. Fill it, [`freeze`](Self::freeze) it, and put it in any message.
///
/// One from [`Pool::alloc`] is a slice of zeros. One from [`Pool::alloc_empty`] grows as it is
/// written through [`BufMut`].
///
/// It is aligned to 64 bytes, and from 4 KiB up to 4 KiB, as `O_DIRECT` needs. It stays valid after
/// its pool or connection is gone.
///
/// ```
/// use ringcall::bytes::BufMut;
///
/// let mut buffer = ringcall::Pool::new(1 << 20).alloc_empty(4096)?;
/// buffer.put_slice(b"hello");
/// assert_eq!(buffer.freeze(), "hello");
/// # Ok::<(), ringcall::Status>(())
/// ```
pub struct Buffer {
    slab: Arc<Slab>,
    offset: usize,
    len: usize,
    /// The bytes past `len` can be written, and never read.
    capacity: usize,
    /// It may hold an earlier buffer's bytes.
    reused: bool,
}

impl Buffer {
    /// The first `len` bytes of a free block of `slab`.
    pub(super) fn take(slab: &Arc<Slab>, len: usize) -> Option<Self> {
        assert!(len <= slab.block());
        let (offset, reused) = slab.take()?;
        Some(Self {
            slab: slab.clone(),
            offset,
            len,
            capacity: len,
            reused,
        })
    }

    /// Zeroes it up to the end of its last 8-byte word.
    pub(super) fn clear(&mut self) {
        if self.reused {
            // SAFETY: the block is this buffer's alone, and its size is a multiple of 8.
            unsafe { self.start().write_bytes(0, self.len.next_multiple_of(8)) }
        }
    }

    /// The first byte. The buffer owns its capacity rounded up to 8 from there.
    pub(crate) fn start(&self) -> *mut u8 {
        self.slab.as_ptr().wrapping_add(self.offset)
    }

    /// The same, for writing.
    #[inline]
    fn start_mut(&mut self) -> *mut u8 {
        if self.slab.is_inherited() {
            self.copy_on_write();
        }
        self.start()
    }

    /// Leaves pages that a forked child may share with its parent.
    #[cold]
    fn copy_on_write(&mut self) {
        let own = Pool::private(usize::MAX, None, |_| Ok(())).alloc_empty(self.capacity);
        let mut own = own.expect("no memory for a child's copy of its parent's buffer");
        own.put_slice(self);
        *self = own;
    }

    /// Its slab, and its offset there.
    pub(crate) fn place(&self) -> (&Arc<Slab>, usize) {
        (&self.slab, self.offset)
    }

    /// Shortens it to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Makes it immutable, with no copy. The memory goes back to its pool once every clone and
    /// slice is dropped, and no peer holds it.
    pub fn freeze(self) -> Bytes {
        self.slab.freeze(self.offset);
        Bytes::from_owner(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is mapped, initialized, and this buffer's alone. Peers only read it.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start_mut(), self.len) }
    }
}

// SAFETY: `chunk_mut` is the rest of the capacity, which `advance_mut` adds to the length.
unsafe impl BufMut for Buffer {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.capacity - self.len
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(
            count <= self.remaining_mut(),
            "advanced past a buffer's end"
        );
        self.len += count;
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        let rest = self.start_mut().wrapping_add(self.len);
        // SAFETY: the block is mapped and this buffer's alone, up to its capacity.
        unsafe { UninitSlice::from_raw_parts_mut(rest, self.remaining_mut()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.slab.put_back(self.offset);
    }
}
