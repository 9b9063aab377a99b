//! The state of one call, and the table that holds them.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;

use super::receive::Assembly;
use super::region::RegionBatch;
use super::send::Item;
use super::{Side, WINDOW};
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
    Batch(Bytes),
    /// The link is still fetching some of it.
    Fetching(Box<Assembly>),
}

/// A call's buffers, which the next call in its place reuses.
#[derive(Default)]
pub(super) struct Call {
    generation: u64,
    /// Of `state`, only the id, method, deadline, charge and wakers are kept up. See `unary`.
    is_unary: bool,
    /// The message that a unary call has received, until it is taken.
    pub(super) only: Option<Payload>,
    pub(super) outbox: VecDeque<Item>,
    pub(super) inbox: VecDeque<Received>,
    pub(super) state: State,
}

#[derive(Default)]
pub(super) struct State {
    /// Its id on the wire, while it has one.
    pub(super) id: Option<u32>,
    pub(super) method: u16,
    pub(super) deadline: Option<Instant>,
    pub(super) sends_stream: bool,
    pub(super) receives_stream: bool,
    /// Bytes charged to the connection's budget.
    pub(super) charged: usize,

    /// The peer knows of the call.
    pub(super) opened: bool,
    /// The handler may have started.
    pub(super) launched: bool,
    /// Its last item is in the outbox, or has gone.
    pub(super) finished: bool,
    /// It is in the queue of calls with something to transmit.
    pub(super) queued: bool,
    pub(super) send_window: isize,
    /// Woken when the window opens or the call is over.
    pub(super) sender: Option<Waker>,

    /// An item has begun to arrive.
    pub(super) heard: bool,
    pub(super) heard_message: bool,
    /// The server has queued the call for its handler.
    pub(super) accepted: bool,
    pub(super) headers: Option<MetadataMap>,
    pub(super) assembly: Option<Box<Assembly>>,
    /// The messages in the inbox that are still being fetched.
    pub(super) fetching: u32,
    pub(super) receive_window: isize,
    /// Window that has been consumed and not yet returned.
    pub(super) owed: usize,
    /// Nothing more will join the inbox.
    pub(super) ended: bool,
    /// What the receiver gets after the inbox: an error, or trailers under the code `Ok`.
    pub(super) status: Option<Status>,
    /// This side gave the call up; `status` says why.
    pub(super) failed: bool,
    /// Set if this is no call, but actions on a region.
    pub(super) batch: Option<Box<RegionBatch>>,
    /// Woken when there is something to take.
    pub(super) receiver: Option<Waker>,
}

impl Call {
    /// Whether everything that will arrive is here.
    #[inline]
    pub(super) fn is_complete(&self) -> bool {
        self.state.ended && self.state.fetching == 0
    }

    /// Whether this side of a client's call has nothing more to send.
    #[inline]
    pub(super) fn has_sent_all(&self) -> bool {
        self.is_unary || self.state.finished
    }

    /// Gives a unary call the state that it would have had as a full one.
    #[cold]
    fn make_full(&mut self, side: Side) {
        self.is_unary = false;
        let waiting = self.only.take().map(Received::Whole);
        let state = &mut self.state;
        state.open_windows();
        state.opened = true;
        state.finished = side == Side::Client;
        state.accepted = side == Side::Server;
        state.launched = state.finished || waiting.is_none();
        let heard = state.accepted || waiting.is_some();
        (state.heard, state.heard_message, state.ended) = (heard, heard, heard);
        self.inbox.extend(waiting);
    }
}

impl State {
    #[inline]
    fn open_windows(&mut self) {
        self.send_window = WINDOW as isize;
        self.receive_window = WINDOW as isize;
    }
}

pub(super) struct Table {
    side: Side,
    /// A place is in use while its generation is odd.
    calls: Vec<Call>,
    vacant: Vec<u32>,
}

impl Table {
    pub(super) fn new(side: Side) -> Self {
        Self {
            side,
            calls: Vec::new(),
            vacant: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn insert(&mut self) -> (Key, &mut State) {
        let (key, call) = self.insert_unary();
        call.is_unary = false;
        call.state.open_windows();
        call.state.id = None;
        call.state.deadline = None;
        (key, &mut call.state)
    }

    /// The caller sets the id and the deadline, which the last unary call here left behind.
    #[inline]
    pub(super) fn insert_unary(&mut self) -> (Key, &mut Call) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let call = &mut self.calls[index as usize];
        call.generation += 1;
        call.is_unary = true;
        let generation = call.generation;
        (Key { index, generation }, call)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.calls.push(Call::default());
        self.calls.len() as u32 - 1
    }

    /// The call, made full if it was unary.
    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let side = self.side;
        let call = self.peek(key)?;
        if call.is_unary {
            call.make_full(side);
        }
        Some(call)
    }

    /// The call as it is, for code that uses only what a unary call keeps up.
    #[inline]
    pub(super) fn peek(&mut self, key: Key) -> Option<&mut Call> {
        let call = self.calls.get_mut(key.index as usize)?;
        (call.generation == key.generation).then_some(call)
    }

    /// The call, if it is unary.
    #[inline]
    pub(super) fn unary(&mut self, key: Key) -> Option<&mut Call> {
        self.peek(key).filter(|call| call.is_unary)
    }

    /// Vacates the place of a unary call. The caller takes its charge and its wakers.
    #[inline]
    pub(super) fn remove_unary(&mut self, key: Key) -> &mut State {
        self.vacant.push(key.index);
        let call = &mut self.calls[key.index as usize];
        call.generation += 1;
        &mut call.state
    }

    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        let Some(call) = self.get(key) else { return };
        call.generation += 1;
        call.state = State::default();
        reset(&mut call.inbox);
        reset(&mut call.outbox);
        self.vacant.push(key.index);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.calls.len() - self.vacant.len()
    }

    /// Every call, made full.
    pub(super) fn iter(&mut self) -> impl Iterator<Item = (Key, &Call)> {
        let in_use = self.calls.iter_mut().filter(|c| c.generation % 2 == 1);
        (in_use.filter(|call| call.is_unary)).for_each(|call| call.make_full(self.side));
        self.peek_all()
    }

    /// Every call as it is.
    pub(super) fn peek_all(&self) -> impl Iterator<Item = (Key, &Call)> {
        let in_use = (0..)
            .zip(&self.calls)
            .filter(|(_, c)| c.generation % 2 == 1);
        in_use.map(|(index, call)| {
            let generation = call.generation;
            (Key { index, generation }, call)
        })
    }
}

/// Empties a queue, and keeps its memory unless a stream has grown it.
#[inline]
fn reset<T>(queue: &mut VecDeque<T>) {
    if !queue.is_empty() || queue.capacity() > 4 {
        *queue = VecDeque::new();
    }
}
