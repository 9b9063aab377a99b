//! Keeps a user's `Bytes` from being dropped under a connection's lock, or on the timer's thread.
//!
//! Their owner may be any type, and its drop may block, or use that same connection.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::task::Waker;

use bytes::Bytes;

use crate::sys::fork::PerProcess;
use crate::sys::lock;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Free,
    Locked,
    /// Locked, and something waits in `DEFERRED` or `WAKERS`.
    Owing,
}

thread_local! {
    static PHASE: Cell<Phase> = const { Cell::new(Phase::Free) };
    static USER_CODE_ALLOWED: Cell<bool> = const { Cell::new(true) };
    static DEFERRED: RefCell<Vec<Bytes>> = const { RefCell::new(Vec::new()) };
    static WAKERS: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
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
            if DEFERRED
                .try_with(|list| list.borrow_mut().push(bytes))
                .is_ok()
            {
                PHASE.set(Phase::Owing);
            }
        } else {
            drop_safely(std::mem::take(&mut self.0));
        }
    }
}

/// The same bytes, whose owner is not dropped between [`begin`] and [`end`].
pub(crate) fn guard(bytes: Bytes) -> Bytes {
    Bytes::from_owner(Guarded(bytes))
}

/// Wakes a task, but not between [`begin`] and [`end`].
pub(crate) fn wake(waker: Waker) {
    let defer = |list: &RefCell<Vec<Waker>>| list.borrow_mut().push(waker.clone());
    match PHASE.get() != Phase::Free && WAKERS.try_with(defer).is_ok() {
        true => PHASE.set(Phase::Owing),
        false => waker.wake(),
    }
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
    end_after(|| {});
}

/// The same, but `urgent` goes before the drops, which may block. It may lock connections.
#[inline]
pub(crate) fn end_after(urgent: impl FnOnce()) {
    let owes = PHASE.replace(Phase::Free) == Phase::Owing;
    urgent();
    if owes {
        settle();
    }
}

#[inline(never)]
fn settle() {
    // These fail only on a thread that is exiting.
    let wakers = WAKERS.try_with(RefCell::take).unwrap_or_default();
    wakers.into_iter().for_each(Waker::wake);
    let deferred = DEFERRED.try_with(RefCell::take).unwrap_or_default();
    deferred.into_iter().for_each(drop_safely);
}

/// From now on this thread hands what it would drop of the user's to another.
pub(crate) fn forbid_user_code() {
    USER_CODE_ALLOWED.set(false);
}

fn drop_safely(bytes: Bytes) {
    run_user_code(|| drop(bytes));
}

/// Runs `code` now if this thread may, and otherwise soon, on a thread that is kept for that.
/// A panic goes no further, since the caller may have other calls' tasks yet to wake.
pub(crate) fn run_user_code(code: impl FnOnce() + Send + 'static) {
    type Job = Box<dyn FnOnce() + Send>;
    /// Both ends of the queue, and whether its thread has started.
    type Queue = (mpsc::Sender<Job>, Mutex<mpsc::Receiver<Job>>, Mutex<bool>);
    static QUEUE: PerProcess<Queue> = PerProcess::new(|| {
        let (sender, receiver) = mpsc::channel();
        (sender, receiver.into(), false.into())
    });
    let code = || drop(catch_unwind(AssertUnwindSafe(code)));
    if USER_CODE_ALLOWED.get() {
        return code();
    }
    let (sender, receiver, started) = &*QUEUE;
    sender.send(Box::new(code)).expect("the receiver is static");
    let serve = || lock(receiver).iter().for_each(|job| job());
    // If there is no thread to be had, the job waits for the next attempt.
    let mut started = lock(started);
    let thread = std::thread::Builder::new().name("ringcall-drop".into());
    *started = *started || thread.spawn(serve).is_ok();
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Faulty(mpsc::Sender<()>);

    impl AsRef<[u8]> for Faulty {
        fn as_ref(&self) -> &[u8] {
            b"bytes"
        }
    }

    impl Drop for Faulty {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            std::panic::resume_unwind(Box::new("the owner is faulty"));
        }
    }

    #[test]
    fn an_owner_that_panics_does_not_unwind_whoever_unlocks_the_connection() {
        let (sender, dropped) = mpsc::channel();
        begin();
        drop(guard(Bytes::from_owner(Faulty(sender))));
        assert!(dropped.try_recv().is_err());
        end();
        dropped.try_recv().unwrap();
    }

    #[test]
    fn owners_are_dropped_after_what_is_urgent_even_if_that_locks_a_connection() {
        let (sender, dropped) = mpsc::channel();
        begin();
        drop(guard(Bytes::from_owner(Faulty(sender))));
        end_after(|| {
            begin();
            end();
            assert!(dropped.try_recv().is_err());
        });
        dropped.try_recv().unwrap();
    }
}
