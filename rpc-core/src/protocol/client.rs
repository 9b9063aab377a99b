//! The client's half: opening calls, giving them ids, and taking their results.

use prost::Message;

use super::call::{Ask, Call, Queue, State};
use super::frame::{Header, Kind, MAX_PREFIX};
use super::item::{Item, Whole};
use super::order::Lane;
use super::waiting::too_deep;
use super::window::first_window;
use super::{
    Binding, CallId, ENTRY_OVERHEAD, Key, MAX_METHODS, MIN_FRAME, OVERHEAD, Protocol, Side, Wire,
    shutting_down, wake,
};
use crate::memory::Payload;
use crate::memory::budget::{Class, MAX_DEPTH, Place, Quota};
use crate::types::deadline::TimeLeft;
use crate::types::{Code, MetadataMap, Method, Status};

/// The only reply to a call.
pub(crate) type Reply = (MetadataMap, Payload);

pub(super) struct Client {
    /// Each method's number on this connection, by [`Method::index`].
    methods: Vec<Option<u16>>,
    bound: usize,
    free_ids: Vec<u32>,
    ids: Quota,
    /// Calls that wait for an id, or to be able to ask, with their weights. None of it is empty.
    waiting: Vec<(Class, Queue)>,
}

impl Client {
    pub(super) fn new(calls: usize) -> Self {
        Self {
            methods: Vec::new(),
            bound: 0,
            free_ids: Vec::new(),
            ids: Quota::new(calls),
            waiting: Vec::new(),
        }
    }

    /// Where there is an id for a call. Only nested calls may pass the limit.
    #[inline]
    fn place_for(&self, depth: u8) -> Option<Place> {
        let nested = || (depth > 0).then(|| self.ids.in_reserve(Class::new(depth, 0), 1))?;
        self.ids.in_common(1).or_else(nested)
    }
}

/// What a call holds for as long as it has its id.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    credit: usize,
    place: Place,
    ask: Ask,
    is_one_way: bool,
    lane: Option<Lane>,
}

impl CallId {
    pub(super) fn is_one_way(&self) -> bool {
        self.lease.is_some_and(|lease| lease.is_one_way)
    }
}

/// When a call must end, and how many handlers wait for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Urgency {
    pub(crate) time_left: Option<TimeLeft>,
    pub(crate) depth: u8,
}

impl Protocol {
    /// Begins a call, with its only message or else as a stream. The caller must take its only
    /// reply, or [`Protocol::release`] the key.
    #[inline]
    pub(crate) fn open(
        &mut self,
        wire: &mut dyn Wire,
        method: &Method,
        metadata: &MetadataMap,
        message: Option<&Payload>,
        Urgency { time_left, depth }: Urgency,
    ) -> Result<Key, Status> {
        self.check_message(message.map_or(0, Payload::len))?;
        let mut state = State {
            method: match self.client.methods.get(method.index()) {
                Some(&Some(number)) => number,
                _ => self.bind(method)?,
            },
            deadline: time_left.map(|time| time.deadline),
            depth: depth.min(MAX_DEPTH),
            sends_stream: method.shape().streams_requests(),
            receives_stream: method.shape().streams_replies(),
            is_one_way: method.one_way,
            ..State::default()
        };
        let lane = method.ordered.then(|| self.lanes.of(method.service()));
        // The frame goes first, so that the rest is done while it is on its way.
        if let Some(payload) = message.filter(|_| !state.sends_stream && !self.has_backlog())
            && lane.is_none_or(|lane| self.is_clear(lane))
            && let weight = payload.len() + OVERHEAD + cost_of(metadata)
            && self.credit.covers(weight)
            && let Some(place) = self.client.place_for(state.depth)
        {
            let whole = Whole {
                kind: Kind::Message,
                last: true,
                metadata,
                payload,
                timeout: time_left.map(|time| time.left),
                alone: self.calls.len() == 0,
            };
            state.id = Some(self.next_id());
            let encoder = &mut self.sent_metadata;
            if whole.write(wire, &mut state, encoder, self.limits.metadata) {
                state.note_written(true);
                let key = self.insert(state);
                let lease = Lease {
                    credit: weight,
                    place,
                    ask: Ask::None,
                    is_one_way: method.one_way,
                    lane,
                };
                self.take_id(key, lease);
                if method.one_way {
                    self.one_way.note_written(key);
                }
                return Ok(key);
            }
            state.id = None;
        }
        self.enqueue_request(state, lane, metadata, message)
    }

    #[inline(never)]
    fn enqueue_request(
        &mut self,
        state: State,
        lane: Option<Lane>,
        metadata: &MetadataMap,
        message: Option<&Payload>,
    ) -> Result<Key, Status> {
        if message.is_none() && !state.sends_stream {
            return Err(Status::internal("expected one message, found a stream"));
        }
        let has_headers = state.sends_stream || !metadata.is_empty();
        let headers = has_headers.then(|| self.headers(metadata)).transpose()?;
        let headers = headers.map(|it| Item::new(Kind::Headers, it, false, metadata.len()));
        let message = message.map(|it| Item::new(Kind::Message, it.clone(), true, 0));
        let rest = match state.sends_stream {
            true => first_window(Side::Server),
            false => message.as_ref().map_or(0, Item::cost),
        };
        let weight = headers.as_ref().map_or(0, Item::cost) + rest;
        let key = self.insert(state);
        (headers.into_iter().chain(message)).for_each(|item| self.enqueue(key, item));
        lane.inspect(|lane| self.join_lane(key, *lane, weight));
        if lane.is_none_or(|lane| self.take_turn(key, lane)) {
            self.wait_for_id(key, weight);
        }
        if let Some(call) = self.calls.get(key) {
            call.state.has_waited = call.state.id.is_none();
        }
        Ok(key)
    }

    /// Lets a call whose request is queued go, now or when there is room.
    pub(super) fn wait_for_id(&mut self, key: Key, weight: usize) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let (class, waiting) = (
            Class::new(call.state.depth, weight),
            &mut self.client.waiting,
        );
        let queue = waiting.iter().position(|(other, _)| *other == class);
        let queue = queue.unwrap_or_else(|| {
            waiting.push((class, Queue::new()));
            waiting.len() - 1
        });
        self.calls.enqueue(&mut waiting[queue].1, key, weight);
        self.admit();
    }

    #[cold]
    fn bind(&mut self, method: &Method) -> Result<u16, Status> {
        let binding = Binding::of(method).encode_to_vec();
        if binding.len() > MIN_FRAME - MAX_PREFIX {
            let problem = format!("the name of {method} is too long; shorten it to 900 bytes");
            return Err(Status::invalid_argument(problem));
        }
        let client = &mut self.client;
        if client.bound == MAX_METHODS {
            let problem = format!("one channel cannot call more than {MAX_METHODS} methods");
            return Err(Status::resource_exhausted(problem));
        }
        let number = client.bound as u16;
        client.bound += 1;
        let known = client.methods.len().max(method.index() + 1);
        client.methods.resize(known, None);
        client.methods[method.index()] = Some(number);
        let frame = Header::new(Kind::Bind, 0, 0).to_payload(&binding);
        self.control.push_back(frame);
        Ok(number)
    }

    /// The id that [`Protocol::take_id`] gives next.
    #[inline]
    fn next_id(&mut self) -> u32 {
        if self.client.free_ids.is_empty() {
            self.client.free_ids.push(self.call_ids.len() as u32);
            self.call_ids.push(CallId::default());
        }
        self.client.free_ids[self.client.free_ids.len() - 1]
    }

    #[inline]
    fn take_id(&mut self, key: Key, lease: Lease) {
        let id = self.client.free_ids.pop().expect("`next_id` has made one");
        self.client.ids.add(lease.place, 1);
        self.credit.spend(lease.credit);
        lease.lane.inspect(|lane| self.lanes.take_id(*lane));
        let (call, lease) = (Some(key), Some(lease));
        self.call_ids[id as usize] = CallId { call, lease };
    }

    /// Frees an id that the server is done with, or never saw, and offers it to the next call.
    #[inline(always)]
    pub(super) fn free_id(&mut self, id: u32) {
        let CallId { call, lease } = &mut self.call_ids[id as usize];
        let (key, freed) = (call.take(), lease.take().expect("the id is in use"));
        if let Some(key) = key
            && let Some(call) = self.calls.get(key)
        {
            call.state.id = None;
            wake(&mut call.sender, &mut self.woken);
            if call.queues.is_some() {
                self.clear_outbox(key);
            }
        }
        if let Ask::Waiting(class) = freed.ask {
            self.credit.end_ask(class);
        }
        self.credit.refund(freed.credit);
        self.client.ids.remove(freed.place, 1);
        self.client.free_ids.push(id);
        if let Some(lane) = freed.lane {
            // The server may have refused the call before all of it was written.
            key.inspect(|key| self.leave_lane(*key));
            self.free_id_of(lane);
        }
        self.admit();
    }

    /// Lets waiting calls go while there is room: the deepest first, since others wait for them.
    #[inline]
    pub(super) fn admit(&mut self) {
        while !self.client.waiting.is_empty() && self.admit_one() {}
    }

    #[inline(never)]
    fn admit_one(&mut self) -> bool {
        let (calls, triage) = (&self.calls, &self.triage);
        (self.client.waiting).retain_mut(|(_, queue)| triage.peek(queue, calls).is_some());
        let mut best = None;
        for at in 0..self.client.waiting.len() {
            let (class, queue) = &mut self.client.waiting[at];
            let Some((key, weight)) = triage.peek(queue, calls).map(|place| queue[place]) else {
                continue;
            };
            let (depth, fits) = (class.depth(), self.credit.covers(weight));
            if (fits || self.credit.may_ask(*class))
                && (depth == MAX_DEPTH || self.client.place_for(depth).is_some())
            {
                best = best.max(Some((depth, std::cmp::Reverse(key.serial), at)));
            }
        }
        let Some((depth, _, at)) = best else {
            return false;
        };
        let (class, queue) = &mut self.client.waiting[at];
        let (class, Some((key, weight))) = (*class, self.triage.pop(queue, calls)) else {
            return false;
        };
        match self.client.place_for(depth) {
            Some(place) => self.let_go(key, place, class, weight),
            None => {
                self.stop(key, too_deep("max_calls_per_connection"));
                self.leave_lane(key);
            }
        }
        true
    }

    /// Gives a queued call an id, and credit or else the right to ask.
    fn let_go(&mut self, key: Key, place: Place, class: Class, weight: usize) {
        let (id, is_covered) = (self.next_id(), self.credit.covers(weight));
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let (is_one_way, lane) = (call.state.is_one_way, call.state.lane);
        call.state.id = Some(id);
        let (credit, ask) = if is_covered {
            call.queues().send_window = weight;
            (weight, Ask::None)
        } else {
            call.queues().outbox.push_front(Item::ask(weight));
            self.credit.begin_ask(class);
            (0, Ask::Waiting(class))
        };
        self.take_id(
            key,
            Lease {
                credit,
                place,
                ask,
                is_one_way,
                lane,
            },
        );
        self.schedule(key);
        // They are to arrive in the order in which they were made, or the server would take the
        // oldest of them for the newest.
        if self.triage.is_newest_first()
            && self.calls.get(key).is_some_and(|it| it.state.has_waited)
        {
            self.sending.rotate_right(1);
        }
    }

    /// The server has answered the `Ask` that opened a call, if there was one.
    pub(super) fn on_grant(&mut self, id: usize) {
        if let Some(lease) = self.call_ids.get_mut(id).and_then(|id| id.lease.as_mut())
            && let Ask::Waiting(class) = lease.ask
        {
            lease.ask = Ask::Granted;
            self.credit.end_ask(class);
            self.admit();
        }
    }

    /// Fails a call on this side, and tells the server if it knows of the call.
    pub(super) fn cancel(&mut self, key: Key, status: Status) {
        let Some(call) = self.calls.get(key).filter(|call| !call.is_complete()) else {
            return;
        };
        let (id, opened) = (call.state.id.take(), call.state.opened);
        if call.state.has_waited && !call.state.heard {
            self.triage.lost(key.serial);
        }
        self.stop(key, status);
        if let Some(id) = id {
            self.call_ids[id as usize].call = None;
            match opened {
                true => (self.control).push_back(Header::new(Kind::Cancel, 0, id).to_payload(&[])),
                false => self.free_id(id),
            }
        }
        self.leave_lane(key);
        self.admit();
    }

    /// Cancels a call whose requests cannot be sent, unless the server has answered already.
    pub(crate) fn fail_sending(&mut self, key: Key, status: Status) {
        if self.calls.get(key).is_some_and(|call| !call.state.ended) {
            self.cancel(key, status);
        }
    }

    /// Forgets a call, which cancels it if it is still running.
    pub(crate) fn release(&mut self, key: Key) {
        if self.calls.get(key).is_some_and(|call| !call.state.ended) {
            self.cancel(key, super::call_over());
        }
        self.remove(key);
    }

    /// Opens no more calls, because the channel has gone.
    pub(crate) fn retire(&mut self) {
        self.draining = true;
    }

    /// If this is the `last` word, the server would refuse the calls that have not gone yet.
    pub(super) fn on_go_away(&mut self, last: bool) {
        self.draining = true;
        let unsent = (self.calls.iter()).filter(|(_, call)| last && !call.state.opened);
        for key in unsent.map(|(key, _)| key).collect::<Vec<_>>() {
            self.cancel(key, shutting_down());
        }
    }

    /// Whether a client has nothing left to do on a connection that takes no new calls. If not, it
    /// may leave a frame to send.
    #[inline]
    pub(crate) fn is_spent(&mut self) -> bool {
        self.draining && self.side == Side::Client && self.has_all_answers()
    }

    #[cold]
    fn has_all_answers(&mut self) -> bool {
        self.calls.iter().all(|(_, call)| call.is_complete()) && self.has_delivered_all()
    }

    /// Whether the caller of `key` could drive the link by itself: it has the only call, has
    /// nothing more to send, and is not asleep already.
    #[inline]
    pub(crate) fn is_alone(&mut self, key: Key) -> bool {
        let is_idle = |call: &mut Call| call.state.finished && call.receiver.is_none();
        self.calls.len() == 1 && !self.is_listening() && self.calls.get(key).is_some_and(is_idle)
    }

    /// Whether [`Protocol::take_reply`] has something.
    #[inline]
    pub(crate) fn is_answered(&mut self, key: Key) -> bool {
        self.calls.get(key).is_none_or(|call| call.is_complete())
    }

    /// The result of a call with one reply, once it has ended. The call is then released.
    /// Trailers join the metadata.
    #[inline(always)]
    pub(crate) fn take_reply(&mut self, key: Key) -> Option<Result<Reply, Status>> {
        let Some(call) = self.calls.get(key) else {
            return Some(Err(super::call_over()));
        };
        if !call.is_complete() {
            return None;
        }
        let error = call.status.take().and_then(|status| conclude(call, status));
        let (metadata, message) = (call.headers.take(), call.message.take());
        self.remove(key);
        Some(match (error, message) {
            (None, Some(message)) => Ok((metadata.unwrap_or_default(), message)),
            (error, _) => Err(error.unwrap_or_else(no_reply)),
        })
    }

    /// The metadata that begins a stream of replies, or the error that came instead.
    pub(crate) fn take_headers(&mut self, key: Key) -> Option<Result<MetadataMap, Status>> {
        let Some(call) = self.calls.get(key) else {
            return Some(Err(super::call_over()));
        };
        if call.headers.is_some() || call.state.heard_message {
            return Some(Ok(call.headers.take().unwrap_or_default()));
        }
        let error = call.status.take_if(|status| status.code() != Code::Ok);
        (call.state.ended).then(|| error.map_or(Ok(MetadataMap::new()), Err))
    }
}

/// What `metadata` costs when a frame names it.
#[inline]
fn cost_of(metadata: &MetadataMap) -> usize {
    let cost = |(key, value): (&str, &bytes::Bytes)| key.len() + value.len() + 1 + ENTRY_OVERHEAD;
    match metadata.is_empty() {
        true => 0,
        false => metadata.pairs().map(cost).sum(),
    }
}

/// Gives back the `status` that a call ended with if that is an error, and else keeps its trailers.
#[inline(never)]
fn conclude(call: &mut Call, mut status: Status) -> Option<Status> {
    if status.code() != Code::Ok {
        return Some(status);
    }
    let trailers = std::mem::take(status.metadata_mut());
    call.headers.get_or_insert_default().merge(trailers);
    None
}

#[cold]
fn no_reply() -> Status {
    Status::internal("the server ended the call with no reply")
}
