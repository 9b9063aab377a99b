//! Ringcall's timer, as hyper takes one.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sync_wrapper::SyncWrapper;

use crate::sys::timer::Clock;

/// hyper adds a timeout to an `Instant` unchecked.
pub(super) const LONGEST: Duration = Duration::from_secs(1 << 31);

pub(super) struct Timer(pub(super) Clock);

impl hyper::rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(Sleep(SyncWrapper::new(Box::pin(self.0.sleep(duration)))))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep(deadline - self.now())
    }

    fn now(&self) -> Instant {
        self.0.now()
    }
}

struct Sleep(SyncWrapper<BoxFuture<'static, ()>>);

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.get_mut().as_mut().poll(cx)
    }
}

impl hyper::rt::Sleep for Sleep {}
