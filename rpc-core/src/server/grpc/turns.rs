//! Keeps gRPC's calls out of the runtime's queue until there is time for their handlers.
//!
//! A runtime serves its tasks in order, so under overload every handler would start too late. On
//! ringcall's own connections a poller does this.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::oneshot;

use crate::connection::WORK_PER_WORKER;
use crate::protocol::{Queued, Triage};
use crate::sys::lock;

/// A handler that takes fewer nanoseconds costs less than HTTP/2 does, and needs no turn.
pub(super) const COSTLY: u64 = 8_000;

#[derive(Default)]
pub(in crate::server) struct Turns(Mutex<State>);

#[derive(Default)]
struct State {
    /// The nanoseconds of work that have a turn, and how many may.
    busy: u64,
    room: u64,
    queue: VecDeque<Ticket>,
    /// Those in it that still wait.
    waiting: usize,
    serial: u64,
    triage: Triage,
}

struct Ticket {
    serial: u64,
    deadline: Option<Instant>,
    cost: u64,
    caller: oneshot::Sender<Turn>,
}

impl Queued<()> for Ticket {
    fn serial(&self) -> u64 {
        self.serial
    }

    fn is_live(&self, (): &()) -> bool {
        !self.caller.is_closed()
    }

    fn deadline(&self, (): &()) -> Option<Instant> {
        self.deadline
    }
}

/// To be dropped once the handler has been polled.
pub(super) struct Turn(Arc<Turns>, u64);

/// A call that waits. Unless it has been served, dropping it gives it up.
struct Waiting<'a> {
    turns: &'a Turns,
    unserved: Option<u64>,
}

impl Turns {
    pub(super) async fn take(self: &Arc<Self>, cost: u64, deadline: Option<Instant>) -> Turn {
        let workers = tokio::runtime::Handle::current().metrics().num_workers();
        let (caller, turn) = oneshot::channel();
        let mut waiting = Waiting {
            turns: self,
            unserved: None,
        };
        self.update(|state| {
            state.room = WORK_PER_WORKER * workers as u64;
            (state.serial, state.waiting) = (state.serial + 1, state.waiting + 1);
            waiting.unserved = Some(state.serial);
            let ticket = Ticket {
                serial: state.serial,
                deadline,
                cost,
                caller,
            };
            Triage::push(&mut state.queue, &(), state.waiting, ticket);
        });
        let turn = turn.await.expect("a ticket that is live is not dropped");
        waiting.unserved = None;
        // The runtime reads its sockets, and the calls behind this one come to wait here.
        tokio::task::yield_now().await;
        turn
    }

    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut served = Vec::new();
        let mut guard = lock(&self.0);
        let state = &mut *guard;
        change(state);
        while state.busy < state.room
            && let Some(ticket) = state.triage.pop(&mut state.queue, &())
        {
            state.busy += ticket.cost;
            served.push(ticket);
        }
        drop(guard);
        for ticket in served {
            // A turn that nobody takes is dropped, and so goes to the next.
            let _ = ticket.caller.send(Turn(self.clone(), ticket.cost));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.update(|state| state.busy -= self.1);
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.turns.0);
        state.waiting -= 1;
        if let Some(serial) = self.unserved {
            state.triage.lost(serial);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::select_all;

    use super::*;

    #[tokio::test]
    async fn turns_go_in_order_until_a_call_is_given_up_and_then_to_the_newest() {
        let turns = Arc::new(Turns::default());
        let take = |number| {
            turns
                .take(WORK_PER_WORKER, None)
                .map(move |it| (number, it))
        };
        let mut waiting = Vec::from_iter((0..6).map(|number| Box::pin(take(number))));
        let mut order = Vec::new();
        while !waiting.is_empty() {
            let ((number, _turn), place, _) = select_all(&mut waiting).await;
            drop(waiting.remove(place));
            if number == 1 {
                drop(waiting.remove(0));
            }
            order.push(number);
        }
        assert_eq!(order, [0, 1, 5, 4, 3]);
    }
}
