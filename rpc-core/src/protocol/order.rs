//! Ordered calls, which take their turns in a lane for each service.
//!
//! On a client a turn lasts until the request is written. So requests arrive one after another,
//! and none holds memory that an earlier one waits for. On a server it lasts until the call ends.
//! A lane gets half of a connection's ids at most, so that one which is stuck holds up no other call.

use super::call::Queue;
use super::{Key, Protocol, Side};

/// The place of a lane among those of its connection.
pub(super) type Lane = u16;

#[derive(Default)]
pub(super) struct Lanes(Vec<Service>);

struct Service {
    name: Box<str>,
    /// Its calls with their weights. The first of them has the turn.
    calls: Queue,
    /// On a client, the ids that its calls hold.
    ids: usize,
}

impl Lanes {
    pub(super) fn of(&mut self, service: &str) -> Lane {
        let known = self.0.iter().position(|it| *it.name == *service);
        known.unwrap_or_else(|| {
            self.0.push(Service {
                name: service.into(),
                calls: Queue::new(),
                ids: 0,
            });
            self.0.len() - 1
        }) as Lane
    }

    pub(super) fn take_id(&mut self, lane: Lane) {
        self.0[usize::from(lane)].ids += 1;
    }
}

impl Protocol {
    fn has_id_for(&self, lane: Lane) -> bool {
        2 * self.lanes.0[usize::from(lane)].ids < self.limits.calls
    }

    /// Whether a client's new call would have the turn at once.
    #[inline]
    pub(super) fn is_clear(&self, lane: Lane) -> bool {
        self.lanes.0[usize::from(lane)].calls.is_empty() && self.has_id_for(lane)
    }

    #[inline(never)]
    pub(super) fn free_id_of(&mut self, lane: Lane) {
        self.lanes.0[usize::from(lane)].ids -= 1;
        self.pass_turn(lane);
    }

    /// Puts a call at the end of `lane`, unless it is there already.
    pub(super) fn join_lane(&mut self, key: Key, lane: Lane, weight: usize) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        if call.state.lane.replace(lane).is_none() {
            let queue = &mut self.lanes.0[usize::from(lane)].calls;
            if queue.len() > 2 * self.calls.len() {
                queue.retain(|(key, _)| self.calls.get(*key).is_some_and(is_in_lane));
            }
            queue.push_back((key, weight));
        }
    }

    /// Whether a call of `lane` has the turn. If not, it goes on when it gets that.
    pub(super) fn take_turn(&mut self, key: Key, lane: Lane) -> bool {
        let first = self.lanes.0[usize::from(lane)].calls.front();
        let has_turn = first.is_some_and(|(first, _)| *first == key) && self.has_id_for(lane);
        if let Some(call) = self.calls.get(key) {
            call.state.awaits_turn = !has_turn;
        }
        has_turn
    }

    /// Ends a call's turn, or its wait for one.
    #[inline(never)]
    pub(super) fn leave_lane(&mut self, key: Key) {
        if let Some(lane) = self.calls.get(key).and_then(|call| call.state.lane.take()) {
            self.pass_turn(lane);
        }
    }

    /// Lets the first call of `lane` go on, if it waits and may.
    fn pass_turn(&mut self, lane: Lane) {
        let has_id = self.has_id_for(lane);
        let queue = &mut self.lanes.0[usize::from(lane)].calls;
        while let Some(&(next, weight)) = queue.front() {
            let Some(call) = self
                .calls
                .get(next)
                .filter(|call| call.state.lane.is_some())
            else {
                queue.pop_front();
                continue;
            };
            if has_id && std::mem::take(&mut call.state.awaits_turn) {
                match self.side {
                    Side::Client => self.wait_for_id(next, weight),
                    Side::Server => self.calls.enqueue(&mut self.server.accepted, next, ()),
                }
            }
            return;
        }
    }
}

fn is_in_lane(call: &mut super::call::Call) -> bool {
    call.state.lane.is_some()
}
