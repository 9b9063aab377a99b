//! Tells a task whether others have used its thread.

use std::cell::Cell;

/// Notes that ringcall did some work on this thread, and returns the next epoch.
#[inline]
pub(crate) fn next_epoch() -> Epoch {
    thread_local! {
        static COUNT: Cell<u64> = const { Cell::new(0) };
    }
    COUNT.with(|count| Epoch {
        thread: std::ptr::from_ref(count).addr(),
        count: count.replace(count.get() + 1),
    })
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch {
    thread: usize,
    count: u64,
}

impl Epoch {
    /// A task that has moved was taken by a thread with nothing else to do, so that counts too.
    #[inline]
    pub(crate) fn follows(self, earlier: Self) -> bool {
        self.count == earlier.count + 1 || self.thread != earlier.thread
    }
}
