//! A buffer for one message, which each thread reuses so that small calls allocate nothing.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

/// The bytes that a storage holds by itself.
pub(super) const CAPACITY: usize = 240;

/// The buffers that a thread keeps. Any more go back to the allocator.
const KEPT: u32 = 256;

/// A message: the first `len` bytes of `data`, unless it has parts.
#[repr(C, align(16))]
pub(super) struct Storage {
    pub(super) data: [u8; CAPACITY],
    pub(super) len: usize,
    /// None of them is empty.
    pub(super) parts: Vec<Bytes>,
    /// While it is spare: how many lie below it, and the next of them.
    depth: u32,
    below: Option<Box<Storage>>,
}

thread_local! {
    static SPARE: Cell<Option<Box<Storage>>> = const { Cell::new(None) };
}

/// An empty [`Storage`] at first. It is one pointer, because a message is moved many times on its
/// way.
pub(super) struct SmallBuf(ManuallyDrop<Box<Storage>>);

impl SmallBuf {
    #[inline]
    pub(super) fn new() -> Self {
        let spare = SPARE.try_with(|spare| {
            let mut top = spare.take()?;
            // Forgetting the `None` spares the code that would drop something else.
            std::mem::forget(spare.replace(top.below.take()));
            Some(top)
        });
        let mut storage = spare.ok().flatten().unwrap_or_else(allocate);
        storage.len = 0;
        Self(ManuallyDrop::new(storage))
    }
}

impl Storage {
    /// Appends `bytes` to `data` if they fit.
    #[inline]
    pub(super) fn push(&mut self, bytes: &[u8]) -> bool {
        let end = self.len + bytes.len();
        let Some(free) = self.data.get_mut(self.len..end) else {
            return false;
        };
        self.len = end;
        free.copy_from_slice(bytes);
        true
    }
}

#[cold]
fn allocate() -> Box<Storage> {
    Box::new(Storage {
        data: [0; CAPACITY],
        len: 0,
        parts: Vec::new(),
        depth: 0,
        below: None,
    })
}

fn recycle(mut storage: Box<Storage>) {
    if storage.parts.capacity() > 0 {
        return recycle_large(storage);
    }
    // This fails only on a thread that is exiting.
    let _ = SPARE.try_with(|spare| {
        let below = spare.take();
        storage.depth = below.as_ref().map_or(0, |below| below.depth + 1);
        if storage.depth == KEPT {
            return spare.set(below);
        }
        std::mem::forget(std::mem::replace(&mut storage.below, below));
        std::mem::forget(spare.replace(Some(storage)));
    });
}

#[inline(never)]
fn recycle_large(mut storage: Box<Storage>) {
    storage.parts = Vec::new();
    recycle(storage);
}

impl Drop for SmallBuf {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the box is taken only here, and not used again.
        recycle(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Deref for SmallBuf {
    type Target = Storage;

    #[inline]
    fn deref(&self) -> &Storage {
        &self.0
    }
}

impl DerefMut for SmallBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut Storage {
        &mut self.0
    }
}
