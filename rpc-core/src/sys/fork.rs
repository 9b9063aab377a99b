//! Tells what this process made from what it inherited through `fork`.
//!
//! A child has none of its parent's threads, and still shares its mappings, sockets and devices.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Shut during a fork, and during work that a fork must not cut in two.
static GATE: AtomicBool = AtomicBool::new(false);

extern "C" fn shut() {
    while GATE.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn open() {
    GATE.store(false, Ordering::Release);
}

/// Holds forks off, for a thread of ringcall's own that takes a lock which a child may need. No
/// code of the user's may run meanwhile.
pub(crate) struct NoFork(());

impl NoFork {
    pub(crate) fn begin() -> Self {
        shut();
        Self(())
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        open();
    }
}

/// The process that made something. Comparing it takes no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            open();
        }
        static COUNTING: Once = Once::new();
        COUNTING.call_once(|| {
            // SAFETY: the handlers use only atomics, which is allowed around any fork.
            let error = unsafe { libc::pthread_atfork(Some(shut), Some(open), Some(in_child)) };
            assert_eq!(error, 0, "no memory for a fork handler");
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a child of that process, which must leave the thing alone.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A value that a forked child leaks, because dropping it would act on what the parent still uses.
pub(crate) struct LeakInChild<T>(Option<T>, Generation);

impl<T> LeakInChild<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value), Generation::current())
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.1.is_inherited()
    }
}

impl<T> Deref for LeakInChild<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl<T> Drop for LeakInChild<T> {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|_| self.1.is_inherited()));
    }
}

/// A lazy static that a forked child makes anew. The parent's value is never dropped or touched
/// there, so its locks may have been held at the fork.
pub(crate) struct PerProcess<T: 'static> {
    latest: AtomicPtr<(Generation, T)>,
    make: fn() -> T,
    shared: PhantomData<&'static T>,
}

impl<T> PerProcess<T> {
    /// Threads that race may each call `make`, and all but one result is dropped.
    pub(crate) const fn new(make: fn() -> T) -> Self {
        Self {
            latest: AtomicPtr::new(std::ptr::null_mut()),
            make,
            shared: PhantomData,
        }
    }
}

impl<T> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: a pointer that has been stored is from a box that is never freed.
            if let Some((made, value)) = unsafe { latest.as_ref() }
                && !made.is_inherited()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Generation::current(), (self.make)())));
            let (success, failure) = (Ordering::Release, Ordering::Relaxed);
            if (self.latest.compare_exchange(latest, new, success, failure)).is_err() {
                // SAFETY: the box was not stored, so nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
