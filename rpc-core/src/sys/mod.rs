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

/// Has the line at any address brought into the cache. Only x86-64 has a stable way to ask.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, which reads nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}
