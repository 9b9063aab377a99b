//! A mutex whose release is a plain store.
//!
//! A call takes its connection's lock up to four times, and `std`'s release is an atomic exchange,
//! which costs as much as a hundred other instructions.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Condvar, PoisonError};
use std::time::Duration;

use ::spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::sys::lock;

/// How often a blocked thread looks before it sleeps, or a holder before it gives up its core.
const LOOKS: u32 = 64;

/// A release does not wait for its store, so it can miss a thread that has only just blocked. That
/// thread sees the store as it spins; if not, it looks again after this long.
const NAP: Duration = Duration::from_millis(1);

pub(crate) type Guard<'a, T> = SpinMutexGuard<'a, T>;

pub(crate) struct Mutex<T> {
    value: SpinMutex<T>,
    /// Threads that wait for the lock, and those of them that have stopped spinning.
    blocked: AtomicU32,
    asleep: AtomicU32,
    bed: std::sync::Mutex<()>,
    released: Condvar,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: SpinMutex::new(value),
            blocked: AtomicU32::new(0),
            asleep: AtomicU32::new(0),
            bed: std::sync::Mutex::new(()),
            released: Condvar::new(),
        }
    }

    /// The guard is to be given to [`Mutex::unlock`].
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.value.try_lock().unwrap_or_else(|| self.block())
    }

    #[inline(always)]
    pub(crate) fn unlock(&self, guard: Guard<'_, T>) {
        drop(guard);
        if self.is_wanted() {
            self.wake();
        }
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.blocked.load(Ordering::Relaxed) > 0
    }

    /// Waits a moment for blocked threads to take their turn. A mutex that is taken again at once
    /// would starve them.
    #[cold]
    pub(crate) fn stand_back(&self) {
        if !spin_until(|| !self.is_wanted()) {
            // The blocked thread may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    #[cold]
    fn block(&self) -> Guard<'_, T> {
        self.blocked.fetch_add(1, Ordering::SeqCst);
        loop {
            if !spin_until(|| !self.value.is_locked()) {
                self.sleep();
            }
            if let Some(guard) = self.value.try_lock() {
                self.blocked.fetch_sub(1, Ordering::Relaxed);
                return guard;
            }
        }
    }

    fn sleep(&self) {
        let mut bed = lock(&self.bed);
        self.asleep.fetch_add(1, Ordering::Relaxed);
        // With the fence in `wake`, either this sees the release or that sees the sleeper.
        fence(Ordering::SeqCst);
        if self.value.is_locked() {
            let woken = self.released.wait_timeout(bed, NAP);
            bed = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        self.asleep.fetch_sub(1, Ordering::Relaxed);
        drop(bed);
    }

    #[cold]
    fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) > 0 {
            drop(lock(&self.bed));
            self.released.notify_one();
        }
    }
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..LOOKS).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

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
