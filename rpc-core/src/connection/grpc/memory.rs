//! Counts what a server holds for gRPC clients, and makes them wait while its budget is full.
//!
//! A stream's window opens only for a message that has its memory. Until then the client can send
//! one window, which HTTP/2 gives to every stream unasked.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{STREAM_WINDOW, narrow};
use crate::connection::Settings;
use crate::memory::budget::{Account, Charge, Class, Purpose};
use crate::protocol::TURNOVER;
use crate::sys::timer::Clock;
use crate::types::Status;

/// So few bytes are not counted, since the limits on calls bound them.
const FREE: usize = 1024;

/// HTTP/2's window before any setting. h2 can stall a stream whose window is lowered.
const MIN_WINDOW: u32 = 65_535;

/// What a frame that waits for its reader costs beyond its bytes.
const FRAME_OVERHEAD: usize = 64;

/// The windows that a server's streams get unasked.
#[derive(Clone)]
pub(crate) struct Windows {
    pub(super) stream: u32,
    /// A permit for each byte that may wait in them.
    unread: Arc<Semaphore>,
}

impl Windows {
    /// Makes them so narrow that all of a connection's are within its limit and the `budget`.
    pub(crate) fn new(settings: &Settings, budget: usize) -> Self {
        let calls = settings.parameters.calls.max(1);
        let limit = settings.parameters.buffered.min(budget as u64);
        let stream = narrow(limit / calls).clamp(MIN_WINDOW, STREAM_WINDOW);
        let of_one_connection = (2 * u64::from(stream)).saturating_mul(calls);
        let bytes = budget.max(narrow(of_one_connection) as usize);
        let unread = Semaphore::new(bytes.min(Semaphore::MAX_PERMITS)).into();
        Self { stream, unread }
    }
}

/// One connection's share of its server's memory.
pub(super) struct Memory {
    account: Account,
    windows: Windows,
    /// How long a message that has its memory may make no progress.
    patience: Duration,
}

/// Bytes that have come and have no claim yet.
pub(super) struct Unclaimed {
    _charge: Charge,
    _permit: OwnedSemaphorePermit,
}

impl Memory {
    pub(super) fn new(account: Account, windows: Windows, settings: &Settings) -> Self {
        let keepalive = Duration::from_millis(settings.parameters.keepalive_ms);
        Self {
            account,
            windows,
            patience: keepalive.max(Duration::from_secs(10)),
        }
    }

    /// Takes memory, and calls `waiting` first if that is not there at once.
    pub(super) async fn claim(
        &self,
        purpose: Purpose,
        bytes: usize,
        waiting: impl FnOnce(),
    ) -> Option<Charge> {
        if bytes <= FREE {
            return None;
        }
        // The future may move to another task while it waits.
        let granted = Arc::new(Granted(Notify::new()));
        let waker = Waker::from(granted.clone());
        let claim = match self
            .account
            .claim(purpose, Class::new(0, bytes), bytes, &waker)
        {
            Ok(charge) => return Some(charge),
            Err(claim) => claim,
        };
        waiting();
        granted.0.notified().await;
        claim.take()
    }

    /// Counts a request's headers.
    pub(super) fn overdraw(&self, bytes: usize) -> Option<Charge> {
        (bytes > FREE).then(|| self.account.overdraw(Purpose::Requests, bytes))
    }

    /// Counts a reply, in the place of what was `reserved` for it.
    pub(super) fn charge_unsent(&self, bytes: usize, reserved: Option<Charge>) -> Option<Charge> {
        let fresh = || (bytes > FREE).then(|| self.account.overdraw(Purpose::Replies, bytes));
        let mut charge = reserved.or_else(fresh)?;
        charge.resize(bytes);
        charge.mark_unsent();
        Some(charge)
    }

    /// Counts bytes that wait for their reader. It fails if the windows of many connections
    /// together hold a whole budget.
    pub(super) fn keep(&self, bytes: usize) -> Result<Unclaimed, Status> {
        let bytes = bytes + FRAME_OVERHEAD;
        let permit = (self.windows.unread.clone()).try_acquire_many_owned(narrow(bytes as u64));
        let full = "the server holds too many unread requests; try later, or raise its \
                    max_buffered_bytes";
        Ok(Unclaimed {
            _permit: permit.map_err(|_| Status::resource_exhausted(full))?,
            _charge: self.account.overdraw(Purpose::Requests, bytes),
        })
    }

    /// Completes when a message that has its memory has kept others from it for too long.
    pub(super) async fn stalled(&self, clock: Clock) -> Status {
        for _ in 0..4 {
            clock.sleep(self.patience / 4).await;
            if self.account.others_wait() {
                break;
            }
        }
        Status::deadline_exceeded("the client stopped sending in the middle of a message")
    }

    /// The same for a message that does make progress.
    pub(super) async fn trickled(&self, clock: Clock) -> Status {
        clock.sleep(TURNOVER).await;
        while !self.account.others_wait() {
            clock.sleep(self.patience / 4).await;
        }
        Status::resource_exhausted(format!(
            "other clients wait for max_buffered_bytes, and this one has taken more than \
             {TURNOVER:?} to send a message"
        ))
    }
}

struct Granted(Notify);

impl Wake for Granted {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
