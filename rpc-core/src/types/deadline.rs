//! Waits for a deadline, and passes a handler's on to the calls that it makes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{Expiry, Status};
use crate::sys::clock;
use crate::sys::timer::Clock;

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

/// A deadline, and how far off it was at the last look at the clock.
#[derive(Clone, Copy)]
pub(crate) struct TimeLeft {
    pub(crate) deadline: Instant,
    pub(crate) left: Duration,
}

impl Expiry {
    /// Pins down when a call ends, which is no later than `limit`. Fails if that has passed.
    #[inline]
    pub(crate) fn fix(
        &mut self,
        clock: Clock,
        limit: Option<Instant>,
    ) -> Result<Option<TimeLeft>, Status> {
        match (*self, limit) {
            (Self::Never, None) => Ok(None),
            _ => self.fix_at(clock.now(), limit).map(Some),
        }
    }

    #[inline(never)]
    fn fix_at(&mut self, now: Instant, limit: Option<Instant>) -> Result<TimeLeft, Status> {
        let own = match *self {
            Self::Never => None,
            Self::After(nanos) => Some(clock::after(now, Duration::from_nanos(nanos))),
            Self::At(deadline) => Some(deadline),
        };
        let deadline = own.into_iter().chain(limit).min().unwrap_or(now);
        let left = deadline - now;
        *self = Self::At(deadline);
        if left.is_zero() {
            return Err(deadline_passed().never_ran());
        }
        Ok(TimeLeft { deadline, left })
    }
}

/// The result of `work`, unless the deadline passes first.
pub(crate) async fn before<T>(
    clock: Clock,
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let Some(deadline) = deadline else {
        return work.await;
    };
    let left = deadline - clock.now();
    if left == Duration::ZERO {
        return Err(deadline_passed());
    }
    let result = clock.timeout(left, work).await;
    result.unwrap_or_else(|| Err(deadline_passed()))
}

pub(crate) fn deadline_passed() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
