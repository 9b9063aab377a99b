//! A mutex whose release is a plain store, and which a holder that spins can hand over.
//!
//! `std` and `parking_lot` release with an atomic exchange, which adds about 9 ns to a call. Their
//! holders also learn of a waiter only once it sleeps, so a thread would wait 9 µs for a connection
//! on which another spins, instead of 0.5.

mod lock;
#[cfg(test)]
mod model;

use std::hint::spin_loop;
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Condvar, Mutex as Bed};

use ::spin::mutex::{SpinMutex, SpinMutexGuard};
pub(crate) use lock::{Guard, Mutex};

/// How often a blocked thread looks before it sleeps, or a holder before it gives up its core.
const LOOKS: u32 = 64;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_spin_or_sleep_all_get_their_turns_alone() {
        let mutex = Mutex::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for turn in 0..2000 {
                        let mut guard = mutex.lock();
                        let before = *guard;
                        if turn % 100 == 0 {
                            std::thread::yield_now();
                        }
                        *guard = before + 1;
                        mutex.unlock(guard);
                    }
                });
            }
        });
        assert_eq!(*mutex.lock(), 16_000);
        assert!(!mutex.is_wanted());
    }
}
