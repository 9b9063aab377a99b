//! A `Box` and a `Vec` in the arena of a view.
//!
//! Unlike bumpalo's own, they hold no reference to the arena, so that an empty one is a constant,
//! and a finished one can be shared between threads. They never drop their contents.

use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bumpalo::Bump;

use super::cursor::{Malformed, Merged};

/// One value, which it alone points to.
pub struct Boxed<'a, T>(NonNull<T>, PhantomData<&'a T>);

/// Values in a row, which it alone points to.
pub struct List<'a, T> {
    start: NonNull<T>,
    len: u32,
    capacity: u32,
    arena: PhantomData<&'a T>,
}

// SAFETY: a shared one gives only `&T`.
unsafe impl<T: Sync> Sync for Boxed<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Sync> Sync for List<'_, T> {}

impl<'a, T> Boxed<'a, T> {
    #[inline(always)]
    pub(super) fn new(arena: &'a Bump, value: impl FnOnce() -> T) -> Self {
        Self(arena.alloc_with(value).into(), PhantomData)
    }
}

impl<T> Deref for Boxed<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the arena keeps the value for as long as it is borrowed.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Boxed<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: likewise, and nothing else points to it.
        unsafe { self.0.as_mut() }
    }
}

impl<'a, T> List<'a, T> {
    /// A list of nothing.
    pub const EMPTY: Self = Self {
        start: NonNull::dangling(),
        len: 0,
        capacity: 0,
        arena: PhantomData,
    };

    /// Adds a value, and gives it back to be filled in.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        arena: &'a Bump,
        value: impl FnOnce() -> T,
    ) -> Result<&mut T, Malformed> {
        if self.len == self.capacity {
            self.grow(arena, 1)?;
        }
        // SAFETY: the place after the last value is within the capacity, and is written first.
        unsafe {
            let mut place = self.start.add(self.len as usize);
            place.write(value());
            self.len += 1;
            Ok(place.as_mut())
        }
    }

    #[inline]
    pub(super) fn extend(
        &mut self,
        arena: &'a Bump,
        values: impl ExactSizeIterator<Item = T>,
    ) -> Merged {
        if values.len() > (self.capacity - self.len) as usize {
            self.grow(arena, values.len())?;
        }
        let mut len = self.len as usize;
        for (value, index) in values.zip(len..self.capacity as usize) {
            // SAFETY: the index is within the capacity.
            unsafe { self.start.add(index).write(value) };
            len = index + 1;
        }
        self.len = len as u32;
        Ok(())
    }

    #[inline(never)]
    fn grow(&mut self, arena: &'a Bump, extra: usize) -> Merged {
        let len = self.len as usize;
        let least = const { if size_of::<T>() <= 64 { 4 } else { 1 } };
        let capacity = len.saturating_add(extra.max(len).max(least));
        let layout = Layout::array::<T>(capacity).map_err(|_| Malformed)?;
        let capacity = capacity.try_into().map_err(|_| Malformed)?;
        let start = arena.alloc_layout(layout).cast();
        if len > 0 {
            // SAFETY: the new memory has room for the values, and the old is not used again.
            unsafe { self.start.copy_to_nonoverlapping(start, len) };
        }
        (self.start, self.capacity) = (start, capacity);
        Ok(())
    }
}

impl<T> Deref for List<'_, T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` values were written, and the arena keeps them while it is borrowed.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len as usize).as_ref() }
    }
}

impl<T> DerefMut for List<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: likewise, and nothing else points to them.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len as usize).as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for Boxed<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
