//! Parking on a worker's descriptor.

use std::os::fd::RawFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::worker::Worker;
use crate::sys::timer::Alarm;
use crate::transport::failed;
use crate::types::Status;

/// UCX refuses to be armed once for each stale event that it finds.
const ATTEMPTS: usize = 4;

/// It also refuses for as long as the peer's shared-memory queue is full or half written, and no
/// event tells when that ends. The task then naps, for twice as long each time.
const FIRST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// It must be dropped before its worker.
pub(super) struct Wait {
    descriptor: RawFd,
    /// Only while the task sleeps. Otherwise every packet would wake an idle thread of the runtime.
    watched: Option<AsyncFd<RawFd>>,
    /// The worker has done something since it was armed, and may have more to do.
    stirred: bool,
    nap: Duration,
    nap_end: Option<Instant>,
    alarm: Alarm,
}

impl Wait {
    pub(super) fn new(worker: &Worker) -> Result<Self, Status> {
        Ok(Self {
            descriptor: worker.descriptor()?,
            watched: None,
            stirred: false,
            nap: FIRST_NAP,
            nap_end: None,
            alarm: Alarm::default(),
        })
    }

    /// Notes that the worker has made progress, or has a new request.
    #[inline]
    pub(super) fn next_epoch(&mut self) {
        self.stirred = true;
    }

    pub(super) fn arm(&mut self, worker: &mut Worker) -> Result<(), Status> {
        if self.watched.is_none() {
            // SAFETY: the descriptor is open until the worker is dropped.
            let watched =
                unsafe { AsyncFd::register_with_interest(self.descriptor, Interest::READABLE) };
            self.watched = Some(watched.map_err(failed("watch UCX's descriptor"))?);
        }
        if std::mem::take(&mut self.stirred) {
            self.nap = FIRST_NAP;
        }
        self.nap_end = None;
        for _ in 0..ATTEMPTS {
            self.stirred = worker.progress();
            if self.stirred || worker.arm()? {
                return Ok(());
            }
        }
        self.nap_end = Some(Instant::now() + self.nap);
        self.nap = LONGEST_NAP.min(2 * self.nap);
        Ok(())
    }

    pub(super) fn disarm(&mut self) {
        self.watched = None;
        self.nap_end = None;
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(watched) = &self.watched else {
            return Poll::Pending;
        };
        if let Poll::Ready(event) = watched.poll_read_ready(cx) {
            event.into_iter().for_each(|mut event| event.clear_ready());
            return Poll::Ready(());
        }
        if self.stirred || self.nap_end.take_if(|end| *end <= Instant::now()).is_some() {
            return Poll::Ready(());
        }
        if let Some(end) = self.nap_end {
            self.alarm.set(end, cx.waker().clone());
        }
        Poll::Pending
    }
}
