//! The order in which waiting calls are served.

use std::collections::VecDeque;

use super::call::{Key, Table};

/// The turns that go to the newest call, for each call that is given up while it waits.
const TURNS_PER_LOSS: u32 = 64;
const MAX_TURNS: u32 = 128 * TURNS_PER_LOSS;

/// One of so many of those turns may go to a patient call instead.
const PATIENT_TURN: u32 = 8;

/// Calls that wait, oldest first, each with an amount. Some may have ended since.
pub(super) type Queue = VecDeque<(Key, usize)>;

/// Serves the oldest call, unless callers are giving up. The oldest is then about to be given up
/// too, so its work would be wasted, and the newest goes first.
#[derive(Default)]
pub(super) struct Triage {
    turns: u32,
    /// The newest call that was given up. With no deadlines to go by, one that is older and still
    /// waits is patient.
    newest_lost: u64,
}

impl Triage {
    /// Notes that a call was cancelled, or ran out of time, before it was served.
    pub(super) fn lost(&mut self, key: Key) {
        self.turns = (self.turns + TURNS_PER_LOSS).min(MAX_TURNS);
        self.newest_lost = self.newest_lost.max(key.serial());
    }

    pub(super) fn is_newest_first(&self) -> bool {
        self.turns > 0
    }

    /// The place in `queue` of the call whose turn it is.
    #[inline]
    pub(super) fn peek(&self, queue: &mut Queue, calls: &Table) -> Option<usize> {
        while !calls.is_live(queue.front()?.0) {
            queue.pop_front();
        }
        match self.turns {
            0 => Some(0),
            _ => self.peek_in_overload(queue, calls),
        }
    }

    #[inline(never)]
    fn peek_in_overload(&self, queue: &mut Queue, calls: &Table) -> Option<usize> {
        while !calls.is_live(queue.back()?.0) {
            queue.pop_back();
        }
        let (oldest, newest) = (queue.front()?.0, queue.back()?.0);
        let is_patient = match (calls.deadline(oldest), calls.deadline(newest)) {
            (Some(its), Some(others)) => its > others,
            _ => oldest.serial() < self.newest_lost,
        };
        match is_patient && self.turns.is_multiple_of(PATIENT_TURN) {
            true => Some(0),
            false => Some(queue.len() - 1),
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, queue: &mut Queue, calls: &Table) -> Option<(Key, usize)> {
        let place = self.peek(queue, calls)?;
        self.turns = self.turns.saturating_sub(1);
        match place {
            0 => queue.pop_front(),
            _ => queue.pop_back(),
        }
    }
}

/// Adds a call, and forgets those that have ended once they are the most of the queue.
#[inline]
pub(super) fn push(queue: &mut Queue, calls: &Table, key: Key, amount: usize) {
    if queue.len() > 2 * calls.len() {
        queue.retain(|(key, _)| calls.is_live(*key));
    }
    queue.push_back((key, amount));
}
