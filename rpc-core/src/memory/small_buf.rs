//! A buffer for one message, which each thread reuses so that small calls allocate nothing.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

/// The capacity of the first size class. Each of the others has twice that of the one before.
pub(super) const SMALLEST: usize = 256;

const CLASSES: usize = 6;

/// The most bytes that a reused buffer holds.
pub(super) const LARGEST: usize = SMALLEST << (CLASSES - 1);

/// The bytes of each class that a thread keeps. Any more go back to the allocator.
const KEPT: usize = 64 << 10;

/// A message: its parts, and then `data`.
pub(super) struct Storage {
    pub(super) data: Vec<u8>,
    /// None of them is empty.
    pub(super) parts: Vec<Bytes>,
    /// The bytes of all the parts.
    pub(super) in_parts: usize,
    /// The next spare one, while this is spare.
    below: Option<Box<Storage>>,
}

/// A stack of the spare buffers of one class.
struct Spare {
    top: Cell<Option<Box<Storage>>>,
    bytes: Cell<usize>,
}

thread_local! {
    static SPARE: [Spare; CLASSES] = const {
        [const { Spare { top: Cell::new(None), bytes: Cell::new(0) } }; CLASSES]
    };
}

/// Gives `None` on a thread that is exiting. Unlike `try_with`, it is always inlined.
#[inline(always)]
fn with_spare<T>(act: impl FnOnce(&[Spare; CLASSES]) -> T) -> Option<T> {
    let spare = SPARE.try_with(std::ptr::from_ref).ok()?;
    // SAFETY: it was alive just now, and this thread cannot destroy it before `act` returns.
    Some(act(unsafe { &*spare }))
}

/// The first class that holds `len` bytes, which is past the last if none does.
#[inline]
fn class_for(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / SMALLEST).leading_zeros()) as usize
}

/// An empty [`Storage`] at first. It is one pointer, because a message is moved many times on its
/// way.
pub(super) struct SmallBuf(ManuallyDrop<Box<Storage>>);

impl SmallBuf {
    #[inline]
    pub(super) fn new() -> Self {
        Self::of_class(0)
    }

    /// One whose `data` has no memory.
    #[cold]
    pub(super) fn hollow() -> Self {
        let mut buffer = Self::new();
        buffer.data = Vec::new();
        buffer
    }

    /// A copy of `bytes` with room for `extra` more, if some class is that large.
    #[inline]
    pub(super) fn copy(bytes: &[u8], extra: usize) -> Option<Self> {
        let mut buffer = match bytes.len().saturating_add(extra) {
            ..=SMALLEST => Self::new(),
            len @ ..=LARGEST => Self::of_class(class_for(len)),
            _ => return None,
        };
        buffer.data.extend_from_slice(bytes);
        Some(buffer)
    }

    #[inline(always)]
    fn of_class(class: usize) -> Self {
        let spare = with_spare(|spare| {
            let Spare { top, bytes } = spare.get(class)?;
            let mut storage = top.take()?;
            // Forgetting the `None` spares the code that would drop something else.
            std::mem::forget(top.replace(storage.below.take()));
            bytes.set(bytes.get() - (SMALLEST << class));
            Some(storage)
        });
        let storage = spare.flatten().unwrap_or_else(|| allocate(class));
        Self(ManuallyDrop::new(storage))
    }
}

impl Storage {
    /// Adds a part, while `data` is empty.
    pub(super) fn append(&mut self, part: Bytes) {
        if !part.is_empty() {
            self.in_parts += part.len();
            self.parts.push(part);
        }
    }
}

#[cold]
fn allocate(class: usize) -> Box<Storage> {
    Box::new(Storage {
        data: Vec::with_capacity(SMALLEST << class),
        parts: Vec::new(),
        in_parts: 0,
        below: None,
    })
}

fn recycle(storage: Box<Storage>) {
    match storage.parts.capacity() == 0 && storage.data.capacity() == SMALLEST {
        true => keep(storage, 0),
        false => recycle_large(storage),
    }
}

#[inline(never)]
fn recycle_large(mut storage: Box<Storage>) {
    storage.parts = Vec::new();
    let class = class_for(storage.data.capacity());
    if class < CLASSES && storage.data.capacity() == SMALLEST << class {
        keep(storage, class);
    }
}

#[inline(always)]
fn keep(mut storage: Box<Storage>, class: usize) {
    storage.data.clear();
    storage.in_parts = 0;
    with_spare(|spare| {
        let Spare { top, bytes } = &spare[class];
        if bytes.get() < KEPT {
            bytes.set(bytes.get() + (SMALLEST << class));
            std::mem::forget(std::mem::replace(&mut storage.below, top.take()));
            std::mem::forget(top.replace(Some(storage)));
        }
    });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_message_never_holds_the_buffer_of_a_long_one() {
        for len in (0..=LARGEST).rev() {
            let capacity = SmallBuf::copy(&vec![0; len], 0).unwrap().data.capacity();
            assert_eq!(capacity, len.next_power_of_two().max(SMALLEST));
        }
        assert!(SmallBuf::copy(&[0; LARGEST], 1).is_none());
    }
}
