//! The state of one call, and the table that holds them.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use super::WINDOW;
use super::receive::Assembly;
use super::region::RegionBatch;
use super::send::Item;
use crate::memory::Payload;
use crate::types::{MetadataMap, Status};

/// Names a call on this side. It goes stale when the call is removed, and never names another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    index: u32,
    generation: u64,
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
    /// Odd while the slot is in use.
    generation: u64,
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
    /// Bytes charged to the connection's budget.
    pub(super) charged: usize,
    pub(super) sends_stream: bool,
    pub(super) receives_stream: bool,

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
}

/// What a call needs only for a stream, a large message, or a link that is full.
pub(super) struct Queues {
    pub(super) outbox: VecDeque<Item>,
    /// It is in the queue of calls with something to transmit.
    pub(super) scheduled: bool,
    pub(super) send_window: isize,

    pub(super) inbox: VecDeque<Received>,
    pub(super) assembly: Option<Box<Assembly>>,
    /// The messages in the inbox that are still being fetched.
    pub(super) fetching: u32,
    pub(super) receive_window: isize,
    /// Window that has been consumed and not yet returned.
    pub(super) owed: usize,

    /// Set if this is no call, but actions on a region.
    pub(super) batch: Option<RegionBatch>,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            outbox: VecDeque::new(),
            scheduled: false,
            send_window: WINDOW as isize,
            inbox: VecDeque::new(),
            assembly: None,
            fetching: 0,
            receive_window: WINDOW as isize,
            owed: 0,
            batch: None,
        }
    }
}

impl Call {
    /// Its queues, which are made when they are first needed.
    pub(super) fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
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
}

impl Table {
    #[inline]
    pub(super) fn insert(&mut self, state: State) -> (Key, &mut Call) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let call = &mut self.calls[index as usize];
        call.generation += 1;
        call.state = state;
        let generation = call.generation;
        (Key { index, generation }, call)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.calls.push(Call::default());
        self.calls.len() as u32 - 1
    }

    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let call = self.calls.get_mut(key.index as usize)?;
        (call.generation == key.generation).then_some(call)
    }

    /// Vacates the slot of a call that is in the table. The caller has taken its wakers.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        #[inline(never)]
        fn empty(call: &mut Call) {
            (call.headers, call.message, call.status, call.queues) = (None, None, None, None);
        }
        let call = &mut self.calls[key.index as usize];
        call.generation += 1;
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
        let in_use = in_use.filter(|(_, call)| call.generation % 2 == 1);
        in_use.map(|(index, call)| {
            let generation = call.generation;
            (Key { index, generation }, call)
        })
    }
}
