//! An `Option` that is nearly always empty when it is dropped.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// Dropping an empty one is one inlined test. A plain `Option` calls the code that would drop a `T`.
pub(crate) struct ColdOption<T>(ManuallyDrop<Option<T>>);

impl<T> ColdOption<T> {
    #[inline]
    pub(crate) fn new(value: Option<T>) -> Self {
        Self(ManuallyDrop::new(value))
    }

    #[inline]
    pub(crate) fn set(&mut self, value: Option<T>) {
        if self.is_some() {
            self.clear();
        }
        self.0 = ManuallyDrop::new(value);
    }

    #[inline(never)]
    fn clear(&mut self) {
        *self.0 = None;
    }
}

impl<T> Drop for ColdOption<T> {
    #[inline]
    fn drop(&mut self) {
        self.set(None);
    }
}

impl<T> Deref for ColdOption<T> {
    type Target = Option<T>;

    #[inline]
    fn deref(&self) -> &Option<T> {
        &self.0
    }
}

impl<T> DerefMut for ColdOption<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Option<T> {
        &mut self.0
    }
}
