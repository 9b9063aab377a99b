//! Ordered calls, which take their turns in a lane for each service.
//!
//! On a client a turn lasts until the request is written. So requests arrive one after another,
//! and none holds memory that an earlier one waits for. On a server it lasts until the call ends.

use super::call::Queue;
use super::{Key, Protocol, Side};

/// The place of a lane among those of its connection.
pub(super) type Lane = u16;

/// Each service's name, and its calls with their weights. The first of them has the turn.
#[derive(Default)]
pub(super) struct Lanes(Vec<(Box<str>, Queue)>);

impl Lanes {
    pub(super) fn of(&mut self, service: &str) -> Lane {
        let known = self.0.iter().position(|(name, _)| **name == *service);
        known.unwrap_or_else(|| {
            self.0.push((service.into(), Queue::new()));
            self.0.len() - 1
        }) as Lane
    }

    pub(super) fn is_empty(&self, lane: Lane) -> bool {
        self.0[usize::from(lane)].1.is_empty()
    }
}

impl Protocol {
    /// Puts a call at the end of `lane`, unless it is there already.
    pub(super) fn join_lane(&mut self, key: Key, lane: Lane, weight: usize) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        if call.state.lane.replace(lane).is_none() {
            let queue = &mut self.lanes.0[usize::from(lane)].1;
            if queue.len() > 2 * self.calls.len() {
                queue.retain(|(key, _)| self.calls.get(*key).is_some_and(is_in_lane));
            }
            queue.push_back((key, weight));
        }
    }

    /// Whether a call of `lane` has the turn. If not, it goes on when it gets that.
    pub(super) fn take_turn(&mut self, key: Key, lane: Lane) -> bool {
        let first = self.lanes.0[usize::from(lane)].1.front();
        let has_turn = first.is_some_and(|(first, _)| *first == key);
        if let Some(call) = self.calls.get(key) {
            call.state.awaits_turn = !has_turn;
        }
        has_turn
    }

    /// Ends a call's turn, or its wait for one.
    #[inline(never)]
    pub(super) fn leave_lane(&mut self, key: Key) {
        let Some(lane) = self.calls.get(key).and_then(|call| call.state.lane.take()) else {
            return;
        };
        let queue = &mut self.lanes.0[usize::from(lane)].1;
        while let Some(&(next, weight)) = queue.front() {
            let Some(call) = self
                .calls
                .get(next)
                .filter(|call| call.state.lane.is_some())
            else {
                queue.pop_front();
                continue;
            };
            if std::mem::take(&mut call.state.awaits_turn) {
                match self.side {
                    Side::Client => self.wait_for_id(next, weight),
                    Side::Server => self.calls.enqueue(&mut self.server.accepted, next, 0),
                }
            }
            return;
        }
    }
}

fn is_in_lane(call: &mut super::call::Call) -> bool {
    call.state.lane.is_some()
}
