//! Tells a client that holds a server's memory and uses it from one that has stalled or trickles.

use std::time::Duration;

use super::Protocol;
use super::call::Queues;

/// While others wait for memory, a client has this long to move as much as it holds.
pub(crate) const TURNOVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Progress {
    /// Part of a large message has moved since the last heartbeat.
    pub(super) received: bool,
    pub(super) sent: bool,
    /// The bytes of those that have ended since then.
    pub(super) finished: usize,
    /// The bytes of unsent replies at that time.
    unsent: usize,
    /// The heartbeats in a row that have found it not sending a request, and not reading replies.
    stalls: [u32; 2],
    /// How far the client has fallen behind [`TURNOVER`].
    behind: Duration,
}

impl Protocol {
    /// Notes that the link has moved part of a loan, one way or the other.
    #[inline]
    pub(crate) fn link_moved(&mut self) {
        (self.progress.received, self.progress.sent) = (true, true);
    }

    /// Whether another connection waits for the server's memory.
    pub(crate) fn others_wait(&self) -> bool {
        self.account.others_wait()
    }

    /// The heartbeats in a row at which memory has waited for the client in one direction.
    pub(super) fn count_stalls(&mut self) -> u32 {
        let (progress, unsent) = (&mut self.progress, self.account.unsent());
        let gone = std::mem::replace(&mut progress.unsent, unsent).saturating_sub(unsent);
        progress.finished += gone;
        let received = std::mem::take(&mut progress.received);
        let sent = std::mem::take(&mut progress.sent) || gone > 0;
        let any = |is: fn(&Queues) -> bool| {
            let mut calls = self.calls.iter();
            calls.any(|(_, call)| call.queues.as_deref().is_some_and(is))
        };
        let is_fetching = self.waiting.promised > 0 || !self.fetches.is_empty();
        let awaits_request = is_fetching || any(|queues| queues.assembly.is_some());
        let awaits_reader = unsent > 0 || (any(Queues::is_withheld) && self.others_wait());
        let [sending, reading] = &mut self.progress.stalls;
        *sending = if awaits_request && !received {
            *sending + 1
        } else {
            0
        };
        *reading = if awaits_reader && !sent {
            *reading + 1
        } else {
            0
        };
        (*sending).max(*reading)
    }

    /// Whether the client is too slow for those who wait, after one more `beat`.
    pub(crate) fn trickles(&mut self, beat: Duration) -> bool {
        let held = self.waiting.promised + self.account.unsent();
        let finished = std::mem::take(&mut self.progress.finished);
        self.progress.behind = match finished < held && self.others_wait() {
            true => {
                let earned = TURNOVER.mul_f64(finished as f64 / held as f64);
                // What it holds may have been granted a moment ago, so one long beat is no proof.
                (self.progress.behind + beat.min(TURNOVER / 4)).saturating_sub(earned)
            }
            false => Duration::ZERO,
        };
        self.progress.behind > TURNOVER
    }
}
