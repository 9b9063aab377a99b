//! The order in which waiting calls are served.

use std::collections::VecDeque;
use std::time::Instant;

/// The turns that go to the newest call, for each call that is given up while it waits.
const TURNS_PER_LOSS: u32 = 64;
const MAX_TURNS: u32 = 128 * TURNS_PER_LOSS;

/// One of so many of those turns may go to a patient call instead.
const PATIENT_TURN: u32 = 8;

/// A call in a queue, whose state is in `Calls`.
pub(crate) trait Queued<Calls> {
    /// Later calls have higher ones.
    fn serial(&self) -> u64;

    /// Whether it still waits.
    fn is_live(&self, calls: &Calls) -> bool;

    fn deadline(&self, calls: &Calls) -> Option<Instant>;
}

/// Serves the oldest call, unless callers are giving up. The oldest is then about to be given up
/// too, so its work would be wasted, and the newest goes first.
#[derive(Default)]
pub(crate) struct Triage {
    turns: u32,
    /// The newest call that was given up. With no deadlines to go by, one that is older and still
    /// waits is patient.
    newest_lost: u64,
}

impl Triage {
    /// Adds a call. At most `live` others wait, and the rest are forgotten once they are the most.
    #[inline(always)]
    pub(crate) fn push<C, Q: Queued<C>>(queue: &mut VecDeque<Q>, calls: &C, live: usize, call: Q) {
        if queue.len() > 2 * live {
            Self::prune(queue, calls);
        }
        queue.push_back(call);
    }

    #[cold]
    fn prune<C>(queue: &mut VecDeque<impl Queued<C>>, calls: &C) {
        queue.retain(|call| call.is_live(calls));
    }

    /// Notes that a call was cancelled, or ran out of time, before it was served.
    pub(crate) fn lost(&mut self, serial: u64) {
        self.turns = (self.turns + TURNS_PER_LOSS).min(MAX_TURNS);
        self.newest_lost = self.newest_lost.max(serial);
    }

    pub(super) fn is_newest_first(&self) -> bool {
        self.turns > 0
    }

    /// The place in `queue` of the call whose turn it is.
    #[inline]
    pub(super) fn peek<C>(&self, queue: &mut VecDeque<impl Queued<C>>, calls: &C) -> Option<usize> {
        while !queue.front()?.is_live(calls) {
            queue.pop_front();
        }
        match self.turns {
            0 => Some(0),
            _ => self.peek_in_overload(queue, calls),
        }
    }

    #[inline(never)]
    fn peek_in_overload<C>(
        &self,
        queue: &mut VecDeque<impl Queued<C>>,
        calls: &C,
    ) -> Option<usize> {
        while !queue.back()?.is_live(calls) {
            queue.pop_back();
        }
        let (oldest, newest) = (queue.front()?, queue.back()?);
        let is_patient = match (oldest.deadline(calls), newest.deadline(calls)) {
            (Some(its), Some(others)) => its > others,
            _ => oldest.serial() < self.newest_lost,
        };
        match is_patient && self.turns.is_multiple_of(PATIENT_TURN) {
            true => Some(0),
            false => Some(queue.len() - 1),
        }
    }

    #[inline]
    pub(crate) fn pop<C, Q: Queued<C>>(&mut self, queue: &mut VecDeque<Q>, calls: &C) -> Option<Q> {
        let place = self.peek(queue, calls)?;
        self.turns = self.turns.saturating_sub(1);
        match place {
            0 => queue.pop_front(),
            _ => queue.pop_back(),
        }
    }
}
