//! The future of an operation on a region.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::sys::timer::Clock;
use crate::types::Status;

pin_project_lite::pin_project! {
    /// An operation of a [`RemoteRegion`](crate::RemoteRegion), which begins when it is first polled.
    #[must_use = "an operation does nothing until it is awaited"]
    pub struct PendingOperation<F> {
        #[pin]
        operation: F,
        clock: Clock,
    }
}

impl<T, F: Future<Output = Result<T, Status>>> PendingOperation<F> {
    #[inline]
    pub(super) fn new(clock: Clock, operation: F) -> Self {
        Self { operation, clock }
    }

    /// Fails with `DeadlineExceeded` if the operation has not ended this long after it began. It
    /// may still take place.
    pub async fn timeout(self, timeout: Duration) -> Result<T, Status> {
        let late = || Status::deadline_exceeded("the operation on the region did not end in time");
        (self.clock.timeout(timeout, self.operation).await).unwrap_or_else(|| Err(late()))
    }
}

impl<F: Future> Future for PendingOperation<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().operation.poll(cx)
    }
}

impl<F> std::fmt::Debug for PendingOperation<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PendingOperation")
    }
}
