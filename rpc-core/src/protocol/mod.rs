//! Frames, the call table and windows. Nothing here does I/O or reads a clock.
//!
//! Each side of a call sends items in order: optional headers, messages, optional trailers. The
//! client picks the call's id, and reuses it only after the server's last frame, so a frame
//! never reaches a call that it was not meant for.

mod assembly;
mod batch;
mod call;
mod client;
mod credit;
mod fields;
mod frame;
mod item;
mod metadata_table;
mod one_way;
mod order;
mod progress;
mod receive;
mod region;
mod send;
mod server;
#[cfg(test)]
mod tests;
mod triage;
mod waiting;
mod window;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::Instant;

pub(crate) use batch::{Packer, StreamItem, Unpacker};
pub(crate) use call::Key;
use call::{Ask, Received, Table};
pub(crate) use client::{Reply, Urgency};
pub(crate) use fields::Binding;
pub(crate) use frame::{HEADER, violation};
pub(crate) use progress::TURNOVER;
pub use region::one_sided::Completion;
pub(crate) use region::one_sided::{Action, OneSided, Reach, RemoteKey, Work};
pub(crate) use region::{Command, Mapping};
#[cfg(feature = "grpc")]
pub(crate) use send::too_large;
pub(crate) use server::{Accepted, Arrived, Served};
#[cfg(feature = "grpc")]
pub(crate) use triage::{Queued, Triage};
pub(crate) use waiting::ReplySize;
pub(crate) use wire::{Lend, MIN_FRAME, Ticket, Wire};

use crate::memory::Payload;
use crate::memory::budget::Account;
use crate::types::{Status, deadline_passed};

/// What an item costs in windows and credit beyond its bytes.
const OVERHEAD: usize = 320;

/// What an entry of metadata costs beyond its bytes on the wire.
const ENTRY_OVERHEAD: usize = 128;

/// The methods that one connection can name.
const MAX_METHODS: usize = 16384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

impl Side {
    fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

/// The limits that both sides agreed on in the hello.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) message: usize,
    pub(crate) metadata: usize,
    pub(crate) calls: usize,
    /// What the server buffers for this connection.
    pub(crate) buffered: usize,
}

/// A call's id on the wire, and what it stands for.
#[derive(Clone, Copy, Default)]
struct CallId {
    call: Option<Key>,
    /// A client's id stays in use, with no call, from its cancel until the server's answer.
    lease: Option<client::Lease>,
}

/// One side of one connection.
pub(crate) struct Protocol {
    side: Side,
    limits: Limits,
    account: Account,
    credit: credit::Credit,
    waiting: waiting::Waiting,
    triage: triage::Triage,
    lanes: order::Lanes,
    one_way: one_way::OneWay,
    calls: Table,
    call_ids: Vec<CallId>,
    /// The server has said that it takes no new calls, or the connection is closed.
    draining: bool,

    /// Frames that go before anything in an outbox.
    control: VecDeque<Payload>,
    /// Calls with something in their outbox, which take turns.
    sending: VecDeque<Key>,
    sent_metadata: metadata_table::Encoder,
    received_metadata: metadata_table::Decoder,

    /// Loans that the link has not been told of: the ticket, the length and the token.
    loans: VecDeque<(Ticket, usize, Option<u64>)>,
    fetches: HashMap<u64, assembly::Fetch>,
    serial: u64,
    progress: progress::Progress,

    client: client::Client,
    server: server::Server,
    regions: region::Regions,
    /// A region's frame goes before the next call's.
    regions_turn: bool,

    /// To wake once the connection's lock is released.
    pub(crate) woken: Vec<Waker>,
    pub(crate) calls_begun: u64,
    pub(crate) bytes_copied: u64,
}

impl Protocol {
    pub(crate) fn new(side: Side, limits: Limits, account: Account) -> Self {
        Self {
            side,
            limits,
            account,
            credit: Default::default(),
            waiting: Default::default(),
            triage: Default::default(),
            lanes: Default::default(),
            one_way: Default::default(),
            calls: Table::default(),
            call_ids: Vec::new(),
            draining: false,
            control: VecDeque::new(),
            sending: VecDeque::new(),
            sent_metadata: Default::default(),
            received_metadata: Default::default(),
            loans: VecDeque::new(),
            fetches: HashMap::new(),
            serial: 0,
            progress: Default::default(),
            client: client::Client::new(limits.calls),
            server: server::Server::default(),
            regions: region::Regions::default(),
            regions_turn: false,
            woken: Vec::new(),
            calls_begun: 0,
            bytes_copied: 0,
        }
    }

    #[inline]
    pub(crate) fn side(&self) -> Side {
        self.side
    }

    /// The calls that this side still has a part in.
    #[inline]
    pub(crate) fn calls(&self) -> usize {
        self.calls.len()
    }

    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.draining
    }

    /// Whether the peer may ask for something at any time, and not only answer.
    #[inline]
    pub(crate) fn is_listening(&self) -> bool {
        self.side == Side::Server || self.has_exposed()
    }

    /// Whether the peer has nothing more to send for `key`.
    #[inline]
    pub(crate) fn has_ended(&mut self, key: Key) -> bool {
        self.calls.get(key).is_none_or(|call| call.state.ended)
    }

    /// When `key` runs out of time.
    #[inline]
    pub(crate) fn deadline(&mut self, key: Key) -> Option<Instant> {
        self.calls.get(key)?.state.deadline
    }

    /// Gives a call up. Its receiver gets the messages that are here whole, then `status`.
    fn fail(&mut self, key: Key, status: Status) {
        match self.side {
            Side::Client => self.cancel(key, status),
            Side::Server => self.abort(key, status),
        }
    }

    /// Fails the calls whose time has run out, and returns the next deadline.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        let deadlines = self.calls.iter();
        let deadlines = deadlines.filter_map(|(key, call)| Some((key, call.state.deadline?)));
        let (due, later): (Vec<_>, Vec<_>) = deadlines.partition(|(_, deadline)| *deadline <= now);
        for (key, _) in due {
            if let Some(call) = self.calls.get(key) {
                call.state.deadline = None;
            }
            self.fail(key, deadline_passed());
        }
        later.into_iter().map(|(_, deadline)| deadline).min()
    }

    /// Does what is due at each heartbeat, and says for how many memory has waited for the peer.
    pub(crate) fn tidy(&mut self) -> u32 {
        self.calls.shrink();
        if self.side == Side::Client {
            self.return_credit();
            return 0;
        }
        self.send_releases(true);
        if self.calls.len() == 0 {
            self.call_ids.truncate(call::KEPT);
            self.call_ids.shrink_to(call::KEPT);
            self.server.shrink();
        }
        self.count_stalls()
    }

    /// Fails every call, because the link has gone.
    pub(crate) fn close(&mut self, status: &Status) {
        self.draining = true;
        let keys: Vec<Key> = self.calls.iter().map(|(key, _)| key).collect();
        match self.side {
            Side::Client => keys
                .into_iter()
                .for_each(|key| self.cancel(key, status.clone())),
            Side::Server => self.close_calls(keys, status),
        }
        self.fetches.clear();
        self.waiting.clear();
        self.close_regions();
        self.control.clear();
        self.sending.clear();
        self.loans.clear();
    }

    /// Stops both directions of a call, and leaves `status` for whoever waits on it.
    fn stop(&mut self, key: Key, status: Status) {
        self.clear_outbox(key);
        self.forget_promise(key);
        let Some(call) = self.calls.get(key) else {
            return;
        };
        if let Some(queues) = &mut call.queues {
            let whole = |message: &&Received| !matches!(message, Received::Fetching(_));
            let whole = queues.inbox.iter().take_while(whole).count();
            queues.inbox.truncate(whole);
            (queues.assembly, queues.fetching) = (None, 0);
        }
        (call.state.ended, call.state.failed) = (true, true);
        call.status = Some(status.with_may_have_run(call.state.launched));
        wake(&mut call.receiver, &mut self.woken);
        wake(&mut call.sender, &mut self.woken);
    }

    /// Puts a new call in the table.
    #[inline(always)]
    fn insert(&mut self, state: call::State) -> Key {
        self.calls_begun += 1;
        let (key, call) = self.calls.insert(state);
        if state.sends_stream | state.receives_stream {
            call.open_windows(self.side);
        }
        key
    }

    /// Takes a call out of the table.
    #[inline(always)]
    fn remove(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        self.credit.refund(call.state.charged);
        if let Some(id) = call.state.id {
            self.call_ids[id as usize].call = None;
        }
        wake(&mut call.receiver, &mut self.woken);
        wake(&mut call.sender, &mut self.woken);
        let is_in_lane = call.state.lane.is_some();
        if call.queues.is_some() | call.state.has_reserved | (call.state.ask != Ask::None) {
            self.release_memory(key);
        }
        if is_in_lane {
            self.leave_lane(key);
        }
        self.calls.remove(key);
    }

    #[inline(never)]
    fn release_memory(&mut self, key: Key) {
        self.forget_promise(key);
        self.unreserve(key);
        if self.side == Side::Server {
            self.orphan_fetches(key);
        }
        if let Some(Ask::Waiting(class)) = self.calls.get(key).map(|call| call.state.ask) {
            self.credit.end_ask(class);
        }
    }
}

/// Keeps `waker` in `place`. A waker that it displaces is woken rather than dropped, because
/// dropping one can run other code, and the connection is locked.
#[inline]
pub(crate) fn register(place: &mut Option<Waker>, waker: &Waker, woken: &mut Vec<Waker>) {
    if !place.as_ref().is_some_and(|old| old.will_wake(waker)) {
        wake(place, woken);
        *place = Some(waker.clone());
    }
}

#[inline]
fn wake(place: &mut Option<Waker>, woken: &mut Vec<Waker>) {
    if let Some(waker) = place.take() {
        woken.push(waker);
    }
}

fn call_over() -> Status {
    Status::cancelled("the call is over, or its connection has closed")
}

#[cold]
pub(crate) fn shutting_down() -> Status {
    Status::unavailable("the server is shutting down").never_ran()
}
