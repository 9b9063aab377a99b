//! The state of one call, and the table that holds them.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use super::Side;
use super::assembly::Assembly;
use super::item::Item;
use super::order::Lane;
use super::region::RegionBatch;
use super::triage::{Queued, Triage};
use super::window::{Window, first_window};
use crate::memory::Payload;
use crate::memory::budget::{Charge, Class};
use crate::types::{MetadataMap, Status};

/// The slots that an idle connection keeps.
pub(super) const KEPT: usize = 64;

/// Names a call on this side. It goes stale when the call is removed, and never names another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    index: u32,
    /// Later calls have higher ones.
    pub(super) serial: u64,
}

/// Calls that wait, oldest first, each with an amount. Some may have ended since.
pub(super) type Queue<Amount = usize> = VecDeque<(Key, Amount)>;

impl<Amount> Queued<Table> for (Key, Amount) {
    #[inline]
    fn serial(&self) -> u64 {
        self.0.serial
    }

    #[inline]
    fn is_live(&self, calls: &Table) -> bool {
        calls.is_live(self.0)
    }

    fn deadline(&self, calls: &Table) -> Option<Instant> {
        calls.calls.get(self.0.index as usize)?.state.deadline
    }
}

/// Whether a call opened by asking for memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Ask {
    #[default]
    None,
    Waiting(Class),
    Granted,
}

/// A message that has arrived on the wire.
pub(super) enum Received {
    Whole(Payload),
    /// Several messages of a stream.
    Batch(Payload),
    /// The link is still fetching some of it.
    Fetching(Box<Assembly>),
}

/// A slot of the table. A vacant one holds nothing but a stale `state`.
#[derive(Default)]
pub(super) struct Call {
    /// Zero while the slot is vacant.
    serial: u64,
    pub(super) state: State,
    pub(super) headers: Option<MetadataMap>,
    /// Where one message is expected: that message, once it is whole and until it is taken.
    pub(super) message: Option<Payload>,
    /// What the receiver gets after the messages: an error, or trailers under the code `Ok`.
    pub(super) status: Option<Status>,
    /// Woken when the window opens or the call is over.
    pub(super) sender: Option<Waker>,
    /// Woken when there is something to take.
    pub(super) receiver: Option<Waker>,
    pub(super) queues: Option<Box<Queues>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct State {
    /// Its id on the wire, while it has one.
    pub(super) id: Option<u32>,
    pub(super) method: u16,
    pub(super) deadline: Option<Instant>,
    /// The handlers that wait for it.
    pub(super) depth: u8,
    pub(super) sends_stream: bool,
    pub(super) receives_stream: bool,
    pub(super) is_one_way: bool,
    /// Set while an ordered call has its turn, or waits for it.
    pub(super) lane: Option<Lane>,
    pub(super) awaits_turn: bool,

    /// The peer knows of the call.
    pub(super) opened: bool,
    /// The handler may have started.
    pub(super) launched: bool,
    /// Its last item is in the outbox, or has gone.
    pub(super) finished: bool,

    /// An item has begun to arrive.
    pub(super) heard: bool,
    pub(super) heard_message: bool,
    /// The server has queued the call for its handler.
    pub(super) accepted: bool,
    /// Nothing more will arrive.
    pub(super) ended: bool,
    /// This side gave the call up; `status` says why.
    pub(super) failed: bool,
    /// Its stream's reader has asked for a message.
    pub(super) is_being_read: bool,
    /// On a client, it had to wait for an id or for credit.
    pub(super) has_waited: bool,

    /// On a server, as are the rest: the credit that it has used.
    pub(super) charged: usize,
    pub(super) ask: Ask,
    /// The client has been given memory that it has yet to fill.
    pub(super) is_promised: bool,
    /// It waits for memory for a reply, or has it, and had it at the last look.
    pub(super) is_reserving: bool,
    pub(super) has_reserved: bool,
    pub(super) is_overdue: bool,
    /// That memory, if it is part of the connection's share.
    pub(super) reserved: u32,
}

impl State {
    /// On a server, whether its caller has stopped waiting because the whole request is here.
    #[inline]
    pub(super) fn is_unanswered(&self) -> bool {
        self.is_one_way && self.accepted
    }
}

/// What a call needs only for a stream, a large message, or a link that is full.
#[derive(Default)]
pub(super) struct Queues {
    pub(super) outbox: VecDeque<Item>,
    /// It is in the queue of calls with something to transmit.
    pub(super) scheduled: bool,
    pub(super) send_window: usize,
    /// What the outbox will take of that.
    pub(super) queued: usize,
    /// It has asked for window, and had no answer.
    pub(super) is_asking: bool,
    /// Its stream was told to stop.
    pub(super) is_paused: bool,

    pub(super) inbox: VecDeque<Received>,
    pub(super) assembly: Option<Box<Assembly>>,
    /// The messages in the inbox that are still being fetched.
    pub(super) fetching: u32,
    pub(super) window: Window,

    /// On a server, the memory of a call that asked, what has not arrived of what it was
    /// promised, and the memory for its next reply.
    pub(super) weight: Option<Charge>,
    pub(super) promised: usize,
    pub(super) reservation: Option<Charge>,

    /// Set if this is no call, but actions on a region.
    pub(super) batch: Option<RegionBatch>,
}

impl Call {
    /// Its queues, which are made when they are first needed.
    pub(super) fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
    }

    /// A client's window for sending is part of its weight, which it gets later.
    #[inline(never)]
    pub(super) fn open_windows(&mut self, side: Side) {
        let (state, queues) = (self.state, self.queues());
        if state.receives_stream {
            queues.window.size = first_window(side);
        }
        match side {
            Side::Client => queues.window.left = queues.window.size,
            Side::Server => queues.send_window = first_window(Side::Client),
        }
    }

    /// Whether everything that will arrive is here.
    #[inline]
    pub(super) fn is_complete(&self) -> bool {
        self.state.ended && (self.queues.as_ref()).is_none_or(|queues| queues.fetching == 0)
    }

    /// Keeps a message that has arrived.
    #[inline(always)]
    pub(super) fn keep(&mut self, message: Received) {
        match message {
            Received::Whole(only) if !self.state.receives_stream => self.message = Some(only),
            message => self.queue(message),
        }
    }

    fn queue(&mut self, message: Received) {
        self.queues().inbox.push_back(message);
    }
}

#[derive(Default)]
pub(super) struct Table {
    calls: Vec<Call>,
    vacant: Vec<u32>,
    serial: u64,
}

impl Table {
    #[inline]
    pub(super) fn insert(&mut self, state: State) -> (Key, &mut Call) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let call = &mut self.calls[index as usize];
        self.serial += 1;
        let serial = self.serial;
        (call.serial, call.state) = (serial, state);
        (Key { index, serial }, call)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.calls.push(Call::default());
        self.calls.len() as u32 - 1
    }

    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let call = self.calls.get_mut(key.index as usize)?;
        (call.serial == key.serial).then_some(call)
    }

    /// Whether the call is in the table, and has not been given up.
    #[inline]
    pub(super) fn is_live(&self, key: Key) -> bool {
        let call = self.calls.get(key.index as usize);
        call.is_some_and(|call| call.serial == key.serial && !call.state.failed)
    }

    #[inline]
    pub(super) fn enqueue<Amount>(&self, queue: &mut Queue<Amount>, key: Key, amount: Amount) {
        Triage::push(queue, self, self.len(), (key, amount));
    }

    /// Frees the slots at the end that a burst of calls has left vacant.
    pub(super) fn shrink(&mut self) {
        let last = self.calls.iter().rposition(|call| call.serial != 0);
        let len = last.map_or(0, |last| last + 1).max(KEPT);
        if 2 * len < self.calls.len() {
            self.calls.truncate(len);
            self.calls.shrink_to_fit();
            self.vacant.retain(|index| (*index as usize) < len);
            self.vacant.shrink_to_fit();
        }
    }

    /// Vacates the slot of a call that is in the table. The caller has taken its wakers.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        #[inline(never)]
        fn empty(call: &mut Call) {
            (call.headers, call.message, call.status, call.queues) = (None, None, None, None);
        }
        let call = &mut self.calls[key.index as usize];
        call.serial = 0;
        let holds = call.headers.is_some() | call.message.is_some();
        if holds | call.status.is_some() | call.queues.is_some() {
            empty(call);
        }
        self.vacant.push(key.index);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.calls.len() - self.vacant.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Key, &Call)> {
        let in_use = (0..).zip(&self.calls);
        let in_use = in_use.filter(|(_, call)| call.serial != 0);
        in_use.map(|(index, call)| {
            let serial = call.serial;
            (Key { index, serial }, call)
        })
    }
}
