//! What the ends of its calls show about a connection's server.
//!
//! A server that fails calls at once, or whose callers all give up, has no load to show for its
//! calls, and would win every choice. Of two threads' notes here, one may be lost.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::types::Code;

/// The most times that a connection's load is doubled.
const MAX_PENALTY: u8 = 10;

/// The count of calls given up from which a server is taken to be hung.
const HUNG: u8 = 3;

/// The longest interval between probes is two to this power, in calls.
const MAX_PROBE_INTERVAL: u8 = 5;

pub(super) struct Health {
    /// Rises with each failed call, and is halved by each success.
    failures: AtomicU8,
    /// Calls given up since the server last answered one.
    given_up: AtomicU8,
    progress: Progress,
}

/// Whether any of a channel's servers has answered since a call was last given up.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<AtomicBool>);

impl Health {
    pub(super) fn new(progress: Progress) -> Self {
        Self {
            failures: AtomicU8::new(0),
            given_up: AtomicU8::new(0),
            progress,
        }
    }

    /// Notes how a call ended.
    #[inline]
    pub(super) fn ended(&self, code: Code) {
        // These three can come about with no word from the server.
        if !matches!(
            code,
            Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable
        ) {
            self.answered();
        }
        let failures = match (code, self.failures.load(Relaxed)) {
            (Code::Ok, 0) | (Code::Cancelled, _) => return,
            (Code::Ok, failures) => failures / 2,
            (_, failures) => MAX_PENALTY.min(failures + 1),
        };
        self.failures.store(failures, Relaxed);
    }

    /// Notes a reply. While all is well this writes nothing, so threads do not contend.
    #[inline]
    pub(super) fn answered(&self) {
        if self.given_up.load(Relaxed) != 0 {
            self.given_up.store(0, Relaxed);
        }
        if !self.progress.0.load(Relaxed) {
            self.progress.0.store(true, Relaxed);
        }
    }

    /// Notes a call that was dropped while its caller waited. That says something about this
    /// server only if others answer, so a run of cancellations with no answer between counts once.
    pub(super) fn given_up(&self) {
        if self.progress.0.swap(false, Relaxed) {
            let count = self.given_up.load(Relaxed).saturating_add(1);
            self.given_up.store(count, Relaxed);
        }
    }

    /// How many times the connection's load is doubled.
    #[inline]
    pub(super) fn penalty(&self) -> u8 {
        match self.given_up.load(Relaxed) {
            HUNG.. => MAX_PENALTY,
            _ => self.failures.load(Relaxed),
        }
    }

    /// A connection that loses a choice and has the higher penalty gets one in this many calls all
    /// the same, which is how it is found to have recovered. A fresh suspicion is checked sooner.
    pub(super) fn probe_interval(&self) -> u64 {
        1 << match self.given_up.load(Relaxed) {
            count @ HUNG.. if self.failures.load(Relaxed) == 0 => MAX_PROBE_INTERVAL.min(count - 1),
            _ => MAX_PROBE_INTERVAL,
        }
    }
}
