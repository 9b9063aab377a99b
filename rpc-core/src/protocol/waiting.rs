//! A server's calls that wait for memory: for their requests, or for their replies.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use super::call::{Ask, Queue};
use super::credit::SHARE;
use super::{Key, Protocol, wake};
use crate::memory::budget::{Charge, Claim, Class, MAX_DEPTH, Purpose};
use crate::types::Status;

/// A reply of up to this size is covered by its call's weight.
pub(super) const SMALL_REPLY: usize = 512;

/// Large messages wait while so many bytes are on their way, since more would not move sooner.
const BACKLOG: usize = 8 << 20;

/// The size of a method's replies: the largest, which wears off by half in 44 smaller ones.
#[derive(Debug, Default)]
pub(crate) struct ReplySize(AtomicUsize);

impl ReplySize {
    /// What to set aside for the next reply.
    #[inline]
    pub(crate) fn expected(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Cores share it, so it is written only when it has to change.
    #[inline]
    pub(crate) fn note(&self, len: usize) {
        let expected = self.expected();
        let worn = expected - expected / 64;
        if len.max(expected) > SMALL_REPLY && !(worn..=expected).contains(&len) {
            self.0.store(len.max(worn), Ordering::Relaxed);
        }
    }
}

/// The calls of one class. Only one of them has a claim, so connections take turns.
struct Line {
    purpose: Purpose,
    class: Class,
    calls: Queue,
    claim: Option<(Key, Claim)>,
}

pub(super) struct Waiting {
    lines: Vec<Line>,
    /// Some line is not empty.
    any: bool,
    /// Has the connection flushed.
    pub(super) waker: Waker,
    /// What clients have been allowed to send, and has not arrived.
    pub(super) promised: usize,
    /// What is set aside for replies within the connection's share.
    pub(super) reserved: usize,
}

impl Default for Waiting {
    fn default() -> Self {
        Self {
            lines: Vec::new(),
            any: false,
            waker: Waker::noop().clone(),
            promised: 0,
            reserved: 0,
        }
    }
}

impl Waiting {
    pub(super) fn clear(&mut self) {
        self.lines.clear();
    }
}

impl Protocol {
    /// Sets the waker that is woken when [`Protocol::serve_waiting`] has work, and returns the last.
    pub(crate) fn replace_waker(&mut self, waker: Waker) -> Waker {
        std::mem::replace(&mut self.waiting.waker, waker)
    }

    /// Sets memory aside for the call's next reply, and says whether it has that. If not it waits.
    #[inline]
    pub(super) fn reserve_reply(&mut self, key: Key, expected: usize) -> bool {
        expected <= SMALL_REPLY || self.reserve(key, expected)
    }

    #[inline(never)]
    fn reserve(&mut self, key: Key, expected: usize) -> bool {
        let Some(state) = self.calls.get(key).map(|call| &mut call.state) else {
            return false;
        };
        if state.has_reserved || state.is_reserving {
            return state.has_reserved;
        }
        if self.waiting.reserved + self.account.unsent() + expected <= SHARE {
            self.waiting.reserved += expected;
            (state.has_reserved, state.reserved) = (true, expected as u32);
            return true;
        }
        state.is_reserving = true;
        self.wait_for_memory(key, Purpose::Replies, expected);
        let is_started = |call: &&mut super::call::Call| call.state.launched;
        (self.calls.get(key).filter(is_started)).is_some_and(|call| call.state.has_reserved)
    }

    #[inline(never)]
    pub(super) fn unreserve(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key) {
            (call.state.has_reserved, call.state.is_overdue) = (false, false);
            self.waiting.reserved -= std::mem::take(&mut call.state.reserved) as usize;
            if let Some(queues) = &mut call.queues {
                queues.reservation = None;
            }
        }
    }

    /// Frees what has been set aside since before the last time, and says whether any is left. A
    /// handler that takes so long may be waiting for one that has not started.
    pub(crate) fn lapse_reservations(&mut self) -> bool {
        let reserving = self
            .calls
            .iter()
            .filter(|(_, call)| call.state.has_reserved);
        for key in Vec::from_iter(reserving.map(|(key, _)| key)) {
            if let Some(call) = self.calls.get(key)
                && call.state.launched
                && std::mem::replace(&mut call.state.is_overdue, true)
            {
                self.unreserve(key);
            }
        }
        self.calls.iter().any(|(_, call)| call.state.has_reserved)
    }

    pub(super) fn wait_for_memory(&mut self, key: Key, purpose: Purpose, bytes: usize) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let class = match purpose == Purpose::Requests && call.state.accepted {
            true => Class::of_stream(call.state.depth),
            false => Class::new(call.state.depth, bytes),
        };
        let lines = &mut self.waiting.lines;
        let is_it = |line: &Line| (line.purpose, line.class) == (purpose, class);
        let line = lines.iter().position(is_it).unwrap_or_else(|| {
            lines.push(Line {
                purpose,
                class,
                calls: Queue::new(),
                claim: None,
            });
            lines.len() - 1
        });
        self.calls.enqueue(&mut lines[line].calls, key, bytes);
        self.waiting.any = true;
        self.serve_line(line);
    }

    /// Whether a call has waited for memory since the last [`Protocol::serve_waiting`].
    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        self.waiting.any
    }

    /// Goes on with the calls for which there is memory now, and says whether there were any.
    pub(crate) fn serve_waiting(&mut self) -> bool {
        let lines = 0..self.waiting.lines.len();
        let served = lines.fold(false, |served, line| self.serve_line(line) | served);
        let waits = |line: &Line| line.claim.is_some() || !line.calls.is_empty();
        self.waiting.any = self.waiting.lines.iter().any(waits);
        served
    }

    fn serve_line(&mut self, line: usize) -> bool {
        let mut served = false;
        while let Some((key, charge)) = self.next_in_line(line) {
            served = true;
            match (charge, self.waiting.lines[line].purpose) {
                (Ok(charge), Purpose::Requests) => self.grant_request(key, charge),
                (Ok(charge), Purpose::Replies) => self.grant_reply(key, charge),
                (Err(status), _) => self.abort(key, status),
            }
        }
        served
    }

    fn next_in_line(&mut self, line: usize) -> Option<(Key, Result<Charge, Status>)> {
        let line = &mut self.waiting.lines[line];
        line.claim.take_if(|(key, _)| !self.calls.is_live(*key));
        if let Some((_, claim)) = &line.claim {
            let charge = claim.take()?;
            return line.claim.take().map(|(key, _)| (key, Ok(charge)));
        }
        let is_behind = match line.purpose {
            Purpose::Requests => self.waiting.promised >= BACKLOG,
            Purpose::Replies => self.account.unsent() >= BACKLOG || self.server.has_reserved(),
        };
        if line.class.is_large() && is_behind {
            return None;
        }
        let (key, bytes) = self.triage.pop(&mut line.calls, &self.calls)?;
        let state = &self.calls.get(key)?.state;
        let waker = &self.waiting.waker;
        match self.account.claim(line.purpose, line.class, bytes, waker) {
            Ok(charge) => Some((key, Ok(charge))),
            Err(_) if state.depth == MAX_DEPTH && matches!(state.ask, Ask::Waiting(_)) => {
                Some((key, Err(too_deep("max_buffered_bytes"))))
            }
            Err(claim) => {
                line.claim = Some((key, claim));
                None
            }
        }
    }

    fn grant_request(&mut self, key: Key, charge: Charge) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        call.state.is_promised = true;
        call.queues().promised += charge.bytes();
        self.waiting.promised += charge.bytes();
        match call.state.ask {
            Ask::Waiting(_) => self.grant_weight(key, charge),
            _ => self.lend_window(key, charge.bytes(), Some(charge)),
        }
    }

    fn grant_reply(&mut self, key: Key, charge: Charge) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        (call.state.is_reserving, call.state.has_reserved) = (false, true);
        call.queues().reservation = Some(charge);
        match call.state.launched {
            true => wake(&mut call.sender, &mut self.woken),
            false => self.server.reserved.push_back(key),
        }
    }

    /// Notes that an item has come for a call that was promised memory.
    #[inline(never)]
    pub(super) fn on_promised_item(&mut self, key: Key, is_request: bool) {
        self.progress.received = true;
        if is_request {
            self.on_granted_request(key);
        }
        let Some(call) = self.calls.get(key).filter(|call| call.state.accepted) else {
            return;
        };
        let (ended, queues) = (call.state.ended, call.queues());
        if queues.fetching == 0 && (ended || !queues.window.awaits_sender()) {
            self.forget_promise(key);
        }
    }

    pub(super) fn forget_promise(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key).filter(|call| call.state.is_promised) {
            call.state.is_promised = false;
            let bytes = std::mem::take(&mut call.queues().promised);
            self.waiting.promised -= bytes;
            self.progress.finished += bytes;
        }
    }
}

/// Calls of the deepest class may wait for each other, so they are refused instead.
#[cold]
pub(super) fn too_deep(limit: &str) -> Status {
    Status::resource_exhausted(format!(
        "the server is at its {limit}, and a call nested {MAX_DEPTH} deep cannot wait for that"
    ))
    .never_ran()
}
