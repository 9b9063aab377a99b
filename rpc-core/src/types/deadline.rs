//! Waits for a deadline, and passes a handler's on to the calls that it makes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Status;
use crate::sys::timer;

thread_local! {
    static CURRENT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The deadline of the handler that this thread is polling.
#[inline]
pub(crate) fn inherited() -> Option<Instant> {
    CURRENT.get()
}

/// Runs one poll of a handler. Tasks that it spawns are polled outside, and inherit nothing.
#[inline]
pub(crate) fn scope<T>(deadline: Option<Instant>, poll: impl FnOnce() -> T) -> T {
    let _restore = deadline.map(|deadline| Restore(CURRENT.replace(Some(deadline))));
    poll()
}

/// Runs one poll of a handler whose calls inherit nothing.
pub(crate) fn without<T>(poll: impl FnOnce() -> T) -> T {
    let _restore = Restore(CURRENT.take());
    poll()
}

struct Restore(Option<Instant>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// The result of `work`, unless the deadline passes first.
pub(crate) async fn before<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let Some(deadline) = deadline else {
        return work.await;
    };
    let left = deadline - Instant::now();
    if left == Duration::ZERO {
        return Err(deadline_passed());
    }
    let result = timer::timeout(left, work).await;
    result.unwrap_or_else(|| Err(deadline_passed()))
}

pub(crate) fn deadline_passed() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
