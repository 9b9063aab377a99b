//! Room for one message, which each thread reuses so that small calls allocate nothing.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

/// The bytes that a room holds by itself.
pub(super) const CAPACITY: usize = 240;

/// The rooms that a thread keeps. Any more go back to the allocator.
const KEPT: u32 = 256;

/// A message: the first `len` bytes of `data`, unless it has parts.
#[repr(C, align(16))]
pub(super) struct Room {
    pub(super) data: [u8; CAPACITY],
    pub(super) len: usize,
    /// None of them is empty.
    pub(super) parts: Vec<Bytes>,
    /// While it is spare: how many lie below it, and the next of them.
    depth: u32,
    below: Option<Box<Room>>,
}

thread_local! {
    static SPARE: Cell<Option<Box<Room>>> = const { Cell::new(None) };
}

/// An empty [`Room`] at first. It is one pointer, because a message is moved many times on its way.
pub(super) struct Scrap(ManuallyDrop<Box<Room>>);

impl Scrap {
    #[inline]
    pub(super) fn new() -> Self {
        let spare = SPARE.try_with(|spare| {
            let mut top = spare.take()?;
            // Forgetting the `None` spares the code that would drop something else.
            std::mem::forget(spare.replace(top.below.take()));
            Some(top)
        });
        let mut room = spare.ok().flatten().unwrap_or_else(allocate);
        room.len = 0;
        Self(ManuallyDrop::new(room))
    }
}

impl Room {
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
fn allocate() -> Box<Room> {
    Box::new(Room {
        data: [0; CAPACITY],
        len: 0,
        parts: Vec::new(),
        depth: 0,
        below: None,
    })
}

fn recycle(mut room: Box<Room>) {
    if room.parts.capacity() > 0 {
        return recycle_large(room);
    }
    // This fails only on a thread that is exiting.
    let _ = SPARE.try_with(|spare| {
        let below = spare.take();
        room.depth = below.as_ref().map_or(0, |below| below.depth + 1);
        if room.depth == KEPT {
            return spare.set(below);
        }
        std::mem::forget(std::mem::replace(&mut room.below, below));
        std::mem::forget(spare.replace(Some(room)));
    });
}

#[inline(never)]
fn recycle_large(mut room: Box<Room>) {
    room.parts = Vec::new();
    recycle(room);
}

impl Drop for Scrap {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the box is taken only here, and not used again.
        recycle(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Deref for Scrap {
    type Target = Room;

    #[inline]
    fn deref(&self) -> &Room {
        &self.0
    }
}

impl DerefMut for Scrap {
    #[inline]
    fn deref_mut(&mut self) -> &mut Room {
        &mut self.0
    }
}
