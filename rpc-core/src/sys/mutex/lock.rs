//! The mutex itself. Its parent supplies the primitives, so that loom can stand in for them.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{AtomicU32, Bed, Condvar, LOOKS, SpinMutex, SpinMutexGuard, fence, spin_loop};

/// A release does not wait for its store, so it can miss a thread that has only just blocked. That
/// thread sees the store as it spins; if not, it looks again after this long.
const NAP: Duration = Duration::from_millis(1);

pub(crate) type Guard<'a, T> = SpinMutexGuard<'a, T>;

pub(crate) struct Mutex<T> {
    value: SpinMutex<T>,
    /// Threads that wait for the lock, and those of them that have stopped spinning.
    blocked: AtomicU32,
    asleep: AtomicU32,
    bed: Bed<()>,
    released: Condvar,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: SpinMutex::new(value),
            blocked: AtomicU32::new(0),
            asleep: AtomicU32::new(0),
            bed: Bed::new(()),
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
        let mut bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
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
            drop(self.bed.lock());
            self.released.notify_one();
        }
    }
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..LOOKS).any(|_| {
        spin_loop();
        done()
    })
}
