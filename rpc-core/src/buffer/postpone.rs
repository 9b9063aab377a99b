//! Keeps a user's `Bytes` from being dropped under a connection's lock.
//!
//! Their owner may be any type, and its drop may use that same connection.

use std::cell::{Cell, RefCell};

use bytes::Bytes;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Free,
    Locked,
    /// Locked, and something waits in `POSTPONED`.
    Owing,
}

thread_local! {
    static PHASE: Cell<Phase> = const { Cell::new(Phase::Free) };
    static POSTPONED: RefCell<Vec<Bytes>> = const { RefCell::new(Vec::new()) };
}

struct Guarded(Bytes);

impl AsRef<[u8]> for Guarded {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if PHASE.get() != Phase::Free {
            let bytes = std::mem::take(&mut self.0);
            // This fails only on a thread that is exiting.
            if POSTPONED
                .try_with(|list| list.borrow_mut().push(bytes))
                .is_ok()
            {
                PHASE.set(Phase::Owing);
            }
        }
    }
}

/// The same bytes, whose owner is not dropped between [`begin`] and [`end`].
pub(crate) fn guard(bytes: Bytes) -> Bytes {
    Bytes::from_owner(Guarded(bytes))
}

/// This thread has locked a connection.
#[inline]
pub(crate) fn begin() {
    // Unlike `set`, this is always inlined.
    PHASE.replace(Phase::Locked);
}

/// This thread has unlocked it.
#[inline]
pub(crate) fn end() {
    if PHASE.replace(Phase::Free) == Phase::Owing {
        settle();
    }
}

#[inline(never)]
fn settle() {
    drop(POSTPONED.take());
}
