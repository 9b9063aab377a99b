//! What a client may send without asking.
//!
//! A call has a weight: its request, its metadata, and the first window of a stream of requests.
//! Calls that fit in the connection's credit go at once, and their answers return it. Any other
//! call opens with an `Ask`, and goes when the server has taken its weight from the budget. The
//! server then adds to the credit from spare memory, and the client returns what it does not use.

use super::call::Ask;
use super::frame::{self, Header, Kind, violation};
use super::window::first_window;
use super::{Key, Protocol, Side};
use crate::memory::budget::{CLASSES, Charge, Class, Purpose};
use crate::types::Status;

/// The credit that every connection has, outside the budget. It has as much again for replies.
pub(super) const SHARE: usize = 64 << 10;

/// Credit grows no further than this, unless it takes more to hold two requests.
const AMPLE: usize = 32 << 20;

/// The calls of one class that may be asking at once.
const MAX_ASKS: u8 = 8;

/// Both sides keep the same count, but the server's falls sooner.
pub(super) struct Credit {
    limit: usize,
    used: usize,
    asks: [u8; CLASSES],
    /// On a client, the most that was used since the last heartbeat.
    peak: usize,
    /// On a server, the memory behind the credit beyond the share.
    charge: Option<Charge>,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            limit: SHARE,
            used: 0,
            asks: [0; CLASSES],
            peak: 0,
            charge: None,
        }
    }
}

impl Credit {
    /// Whether a client has credit for a call. Heavy calls leave some for the light ones.
    #[inline]
    pub(super) fn covers(&self, weight: usize) -> bool {
        let kept = if weight > SHARE / 16 { SHARE / 4 } else { 0 };
        self.used + weight + kept <= self.limit
    }

    #[inline]
    pub(super) fn left(&self) -> usize {
        self.limit - self.used
    }

    #[inline]
    pub(super) fn spend(&mut self, weight: usize) {
        self.used += weight;
        self.peak = self.peak.max(self.used);
    }

    #[inline]
    pub(super) fn refund(&mut self, weight: usize) {
        self.used -= weight;
    }

    pub(super) fn may_ask(&self, class: Class) -> bool {
        self.asks[class.index()] < MAX_ASKS
    }

    pub(super) fn begin_ask(&mut self, class: Class) {
        self.asks[class.index()] += 1;
    }

    pub(super) fn end_ask(&mut self, class: Class) {
        self.asks[class.index()] -= 1;
    }

    #[cfg(test)]
    pub(super) fn is_unused(&self) -> bool {
        self.used == 0 && self.asks == [0; CLASSES]
    }
}

impl Protocol {
    /// A client opens a call by asking for its weight.
    pub(super) fn on_ask_to_open(&mut self, key: Key, weight: usize) -> Result<(), Status> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let class = Class::new(call.state.depth, weight);
        if !self.credit.may_ask(class) {
            return Err(violation("more requests for memory than may wait at once"));
        }
        self.credit.begin_ask(class);
        call.state.ask = Ask::Waiting(class);
        self.wait_for_memory(key, Purpose::Requests, weight);
        Ok(())
    }

    /// Lets a call that asked send its request.
    pub(super) fn grant_weight(&mut self, key: Key, charge: Charge) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        if let Ask::Waiting(class) = std::mem::replace(&mut call.state.ask, Ask::Granted) {
            self.credit.end_ask(class);
        }
        let (id, weight, queues) = (call.state.id, charge.bytes(), call.queues());
        queues.window.left = weight;
        queues.weight = Some(charge);
        self.send_window(id, weight);
    }

    /// The request of a call that asked has come. The next ones like it need not ask, if memory is
    /// spare.
    pub(super) fn on_granted_request(&mut self, key: Key) {
        let Some(queues) = self.calls.get(key).map(|call| call.queues()) else {
            return;
        };
        let Some(charge) = &mut queues.weight else {
            return;
        };
        let unused = queues.window.left.saturating_sub(queues.window.size);
        queues.window.left -= unused;
        charge.release(unused);
        let more = 2 * charge.bytes() + first_window(Side::Server) * 2;
        if self.credit.limit < AMPLE.max(more)
            && let Some(mut charge) = self.account.try_charge_spare(more)
        {
            if let Some(old) = self.credit.charge.take() {
                charge.absorb(old);
            }
            self.credit.charge = Some(charge);
            self.credit.limit += more;
            self.send_credit(more);
        }
    }

    /// A server gives credit, or a client gives it back.
    pub(super) fn on_credit(&mut self, bytes: usize) -> Result<(), Status> {
        let credit = &mut self.credit;
        let limit = match self.side {
            Side::Client => credit.limit.checked_add(bytes),
            Side::Server => credit.limit.checked_sub(bytes),
        };
        let is_sound = |limit: &usize| (credit.used.max(SHARE)..usize::MAX / 2).contains(limit);
        credit.limit = (limit.filter(is_sound)).ok_or_else(|| violation("credit that it lacks"))?;
        match &mut credit.charge {
            Some(charge) => charge.release(bytes),
            None => self.admit(),
        }
        Ok(())
    }

    /// Gives back the credit that a client has not needed lately.
    pub(super) fn return_credit(&mut self) {
        let credit = &mut self.credit;
        let needed = SHARE + 2 * std::mem::replace(&mut credit.peak, credit.used);
        if credit.limit > 2 * needed || (needed == SHARE && credit.limit > SHARE) {
            let excess = std::mem::replace(&mut credit.limit, needed) - needed;
            self.send_credit(excess);
        }
    }

    /// On a closed connection, frees all of the credit's memory but what the requests that are left
    /// may be in.
    pub(super) fn shrink_credit(&mut self) {
        let credit = &mut self.credit;
        if self.calls.len() == 0 {
            *credit = Credit::default();
        } else if let Some(charge) = &mut credit.charge {
            let needed = credit.used.max(SHARE);
            charge.release(std::mem::replace(&mut credit.limit, needed) - needed);
        }
    }

    fn send_credit(&mut self, bytes: usize) {
        let frame = Header::new(Kind::Credit, 0, 0).to_payload(&frame::length(bytes));
        self.control.push_back(frame);
    }
}
