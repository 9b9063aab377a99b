//! Chooses between the pool and the heap for bytes that come from the peer.

use bytes::Bytes;

use crate::memory::{self, Buffer, Pool};
use crate::types::Status;

/// Memory that a transport fills, and then gives to the application.
pub(crate) enum Landing {
    Pooled(Buffer),
    /// It has room for this many bytes.
    Heap(Vec<u8>, usize),
}

impl Landing {
    /// The application may keep it, so it is pooled only within half of the pool's `capacity`.
    pub(crate) fn new(pool: &Pool, capacity: usize, len: usize) -> Result<Self, Status> {
        if pool.in_use().saturating_add(len) <= capacity / 2
            && let Ok(buffer) = pool.alloc_uncleared(len)
        {
            return Ok(Self::Pooled(buffer));
        }
        Self::heap(len)
    }

    pub(crate) fn heap(len: usize) -> Result<Self, Status> {
        Ok(Self::Heap(memory::reserve(len)?, len))
    }

    pub(crate) fn start(&mut self) -> *mut u8 {
        match self {
            Self::Pooled(buffer) => buffer.start(),
            Self::Heap(heap, _) => heap.as_mut_ptr(),
        }
    }

    /// # Safety
    ///
    /// All of it has been written, and nothing writes to it any more.
    pub(crate) unsafe fn finish(self) -> Bytes {
        match self {
            Self::Pooled(buffer) => buffer.freeze(),
            Self::Heap(mut heap, len) => {
                // SAFETY: the caller's promise.
                unsafe { heap.set_len(len) };
                heap.into()
            }
        }
    }
}
