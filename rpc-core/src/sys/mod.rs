//! What ringcall needs of the operating system: clocks, the timer's thread, locks, stacks and forks.

pub(crate) mod background;
pub(crate) mod clock;
pub(crate) mod deferred_drop;
pub(crate) mod dice;
pub(crate) mod fork;
pub(crate) mod mutex;
pub(crate) mod stack;
pub(crate) mod stealing;
pub(crate) mod tickets;
pub(crate) mod timer;
pub(crate) mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose contents stay valid if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
