//! The mutex under loom, where a sleep has no time limit.

#[path = "lock.rs"]
#[expect(clippy::duplicate_mod, dead_code)]
mod lock;

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::cell::Cell;
use loom::hint::spin_loop;
use loom::sync::atomic::{AtomicBool, AtomicU32, fence};
use loom::sync::{Arc, Condvar, Mutex as Bed};

const LOOKS: u32 = 0;

/// `spin`'s lock, with the same orderings.
pub(crate) struct SpinMutex<T>(AtomicBool, PhantomData<T>);

pub(crate) struct SpinMutexGuard<'a, T>(&'a SpinMutex<T>);

impl<T> SpinMutex<T> {
    fn new(_: T) -> Self {
        Self(AtomicBool::new(false), PhantomData)
    }

    fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        let taken = self.0.compare_exchange(false, true, Acquire, Relaxed);
        taken.ok().map(|_| SpinMutexGuard(self))
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl<T> Drop for SpinMutexGuard<'_, T> {
    fn drop(&mut self) {
        self.0.0.store(false, Release);
    }
}

#[test]
fn a_thread_that_the_holder_knows_of_is_woken_and_has_the_lock_alone() {
    loom::model(|| {
        let shared = Arc::new((lock::Mutex::new(()), Cell::new(0)));
        let (other, (mutex, count)) = (shared.clone(), &*shared);
        let guard = mutex.lock();
        let blocked = loom::thread::spawn(move || {
            let guard = other.0.lock();
            other.1.set(other.1.get() + 1);
            other.0.unlock(guard);
        });
        while !mutex.is_wanted() {
            spin_loop();
        }
        count.set(1);
        mutex.unlock(guard);
        blocked.join().unwrap();
        assert!(count.get() == 2 && !mutex.is_wanted());
    });
}
