//! A stream's window, as its receiver keeps it. It starts small, and grows while its reader keeps
//! up or its sender asks, for as long as there is spare memory.

use super::frame::{self, Header, Kind};
use super::{Key, Protocol, Side, wake};
use crate::memory::budget::{Account, Charge, Purpose};

/// How far a window grows, beyond the size of one message.
pub(super) const MAX_WINDOW: usize = 2 << 20;

/// How far it grows for a reader that keeps up, with no word from the sender. It is returned less
/// often then.
const UNASKED: usize = 512 << 10;

/// The window of a stream that is not being read grows only while its connection has less spare
/// memory than this.
const UNREAD: usize = 32 << 20;

/// The first window of the streams that `receiver` gets. A server's is part of a call's weight.
pub(super) const fn first_window(receiver: Side) -> usize {
    match receiver {
        Side::Client => 32 << 10,
        Side::Server => 8 << 10,
    }
}

/// `size + debt` is the sum of `left`, `owed`, and the messages that have not been taken.
#[derive(Default)]
pub(super) struct Window {
    pub(super) size: usize,
    /// What the sender may still send.
    pub(super) left: usize,
    /// What has been taken, and not yet returned.
    owed: usize,
    /// What was granted beyond `size` for a reader that waited. It is not returned.
    debt: usize,
    /// What the sender has asked `left` to be.
    wanted: usize,
    /// It waits for the budget.
    is_claiming: bool,
    growth: Option<Charge>,
    /// On a server, the memory behind `debt`.
    grant: Option<Charge>,
}

impl Window {
    /// Says whether that has paid off a debt.
    pub(super) fn taken(&mut self, cost: usize) -> bool {
        let repaid = cost.min(self.debt);
        self.debt -= repaid;
        self.owed += cost - repaid;
        if let Some(grant) = &mut self.grant {
            grant.release(repaid);
        }
        repaid > 0 && self.debt == 0
    }

    /// Says whether `size` is larger, and there was spare memory for that. The rest is then owed.
    fn grow(&mut self, size: usize, account: &Account) -> bool {
        let growth = size.checked_sub(self.size).filter(|growth| *growth > 0);
        let Some(mut charge) = growth.and_then(|growth| account.try_charge_spare(growth)) else {
            return false;
        };
        self.owed += charge.bytes();
        if let Some(old) = self.growth.take() {
            charge.absorb(old);
        }
        (self.size, self.growth) = (size, Some(charge));
        true
    }

    /// Whether [`Protocol::open_window`] may have something to do.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.owed >= self.size / 4 || self.wanted > 0
    }

    /// Whether the sender has yet to use what it asked for.
    pub(super) fn awaits_sender(&self) -> bool {
        self.debt > 0 && self.left > 0
    }
}

impl Protocol {
    /// The sender cannot go on until it has a window of `wanted`.
    pub(super) fn on_ask_for_window(&mut self, key: Key, wanted: usize) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let queues = call.queues.get_or_insert_default();
        let (is_read, window) = (queues.inbox.is_empty(), &mut queues.window);
        if wanted <= window.left || window.is_claiming {
            return;
        }
        window.wanted = wanted;
        let size = (window.size.max(wanted).saturating_mul(4)).min(MAX_WINDOW + wanted);
        let keeps_up = call.state.is_being_read && (is_read || window.owed > 0);
        let may_grow = keeps_up || self.account.spare() + size <= UNREAD + window.size;
        if may_grow && window.grow(size, &self.account) {
            return self.lend_window(key, 0, None);
        }
        wake(&mut call.receiver, &mut self.woken);
        self.open_window(key, false);
    }

    /// Returns what is owed, once that is worth a frame. If the reader is `starved` and the next
    /// message is larger than the window, this lends the difference.
    #[inline(never)]
    pub(super) fn open_window(&mut self, key: Key, starved: bool) {
        let Some(call) = self.calls.get(key).filter(|call| !call.state.ended) else {
            return;
        };
        let window = &mut call.queues().window;
        let lack = window.wanted.saturating_sub(window.left + window.owed);
        if window.is_claiming {
            return;
        }
        // A client uses up one loan before it needs the next.
        if starved && lack > 0 && window.grant.as_ref().is_none_or(|it| it.bytes() == 0) {
            window.is_claiming = true;
            return match self.side {
                Side::Client => self.lend_window(key, lack, None),
                Side::Server => self.wait_for_memory(key, Purpose::Requests, lack),
            };
        }
        if window.owed >= window.size / 4 || (starved && window.wanted > 0 && window.owed > 0) {
            window.grow(window.size.saturating_mul(4).min(UNASKED), &self.account);
            self.lend_window(key, 0, None);
        }
    }

    /// Sends what is owed, and `debt` more.
    pub(super) fn lend_window(&mut self, key: Key, debt: usize, grant: Option<Charge>) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let (id, window) = (call.state.id, &mut call.queues().window);
        if debt > 0 {
            window.debt += debt;
            window.grant = grant;
        }
        let more = std::mem::take(&mut window.owed) + debt;
        window.left += more;
        // A sender that still lacks window asks again.
        (window.wanted, window.is_claiming) = (0, false);
        self.send_window(id, more);
    }

    pub(super) fn send_window(&mut self, id: Option<u32>, bytes: usize) {
        let frame = |id| Header::new(Kind::Window, 0, id).to_payload(&frame::length(bytes));
        self.control.extend(id.map(frame));
    }
}
