//! The client's half: opening calls, giving them ids, and taking their results.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use prost::Message;

use super::call::{Call, Received};
use super::frame::{Header, Kind, MAX_PREFIX};
use super::send::Item;
use super::{
    Binding, CallId, Key, Limits, MAX_METHODS, MIN_FRAME, Protocol, Wire, shutting_down, wake,
};
use crate::memory::Payload;
use crate::types::{Code, MetadataMap, Method, Status};

/// The only reply to a call.
pub(crate) type Reply = (MetadataMap, Payload);

#[derive(Default)]
pub(super) struct Client {
    /// Each method's number on this connection, by [`Method::index`].
    methods: Vec<Option<u16>>,
    bound: usize,
    free_ids: Vec<u32>,
    /// Calls that wait for the server to have room, with their weights.
    waiting: VecDeque<(Key, usize)>,
    /// The weights of all ids in use.
    weight: usize,
}

impl Client {
    /// The method's number, if it has one on this connection.
    #[inline]
    pub(super) fn number_of(&self, method: &Method) -> Option<u16> {
        *self.methods.get(method.index())?
    }

    /// Whether the server has room for a request. Requests keep to half of what it buffers, so
    /// that a busy client waits instead of being refused.
    #[inline]
    fn has_room(&self, weight: usize, limits: &Limits) -> bool {
        self.weight + weight <= limits.buffered / 2 || self.weight == 0 || weight == 0
    }

    /// The id that a new call can have at once, if one is free.
    #[inline]
    pub(super) fn next_id(&self, weight: usize, limits: &Limits) -> Option<u32> {
        let id = *self.free_ids.last()?;
        (self.waiting.is_empty() && self.has_room(weight, limits)).then_some(id)
    }

    /// Gives the last free id to `key`.
    #[inline]
    pub(super) fn take_id(&mut self, key: Key, weight: usize) -> CallId {
        self.free_ids.pop();
        self.weight += weight;
        CallId::of(key, weight)
    }
}

impl Protocol {
    /// Begins a call, with its only message or else as a stream. After one with a `timeout`
    /// comes [`Protocol::set_deadline`]. The caller must take its only reply, or
    /// [`Protocol::release`] the key.
    #[inline]
    pub(crate) fn open(
        &mut self,
        wire: &mut dyn Wire,
        method: &Method,
        metadata: &MetadataMap,
        message: Option<Payload>,
        timeout: Option<Duration>,
    ) -> Result<Key, Status> {
        if let Some(message) = &message
            && metadata.is_empty()
            && !method.shape().streams_replies()
            && let Some(key) = self.open_unary(wire, method, message, timeout)
        {
            return Ok(key);
        }
        self.open_full(wire, method, metadata, message, timeout)
    }

    #[inline(never)]
    fn open_full(
        &mut self,
        wire: &mut dyn Wire,
        method: &Method,
        metadata: &MetadataMap,
        message: Option<Payload>,
        timeout: Option<Duration>,
    ) -> Result<Key, Status> {
        let weight = message.as_ref().map_or(0, Payload::len);
        self.check_message(weight)?;
        let mut headers = None;
        if message.is_none() || !metadata.is_empty() {
            headers = Some(self.headers(metadata)?);
        }
        let number = match self.client.number_of(method) {
            Some(number) => number,
            None => self.bind(method)?,
        };
        self.calls_begun += 1;
        let (key, state) = self.calls.insert();
        state.method = number;
        state.sends_stream = message.is_none() || method.shape().streams_requests();
        state.receives_stream = method.shape().streams_replies();
        if !(self.client.waiting.is_empty() && self.assign_id(key, weight)) {
            self.client.waiting.push_back((key, weight));
        }
        if let Some(headers) = headers {
            self.push(wire, key, headers, timeout)?;
        }
        if let Some(message) = message {
            self.push(wire, key, Item::new(Kind::Message, message, true), timeout)?;
        }
        Ok(key)
    }

    /// Says when a new call runs out of time. The clock can thus be read with the request on its
    /// way.
    #[inline]
    pub(crate) fn set_deadline(&mut self, key: Key, deadline: Instant) {
        if let Some(call) = self.calls.peek(key) {
            call.state.deadline = Some(deadline);
        }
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
        let frame = Header::new(Kind::Bind, 0, 0).with_body(&binding);
        self.control.push_back(frame);
        Ok(number)
    }

    /// Gives `key` an id if the server has room for it.
    fn assign_id(&mut self, key: Key, weight: usize) -> bool {
        let client = &mut self.client;
        if client.free_ids.is_empty() && self.call_ids.len() < self.limits.calls {
            client.free_ids.push(self.call_ids.len() as u32);
            self.call_ids.push(CallId::default());
        }
        let free = client.free_ids.last().copied();
        let Some(id) = free.filter(|_| client.has_room(weight, &self.limits)) else {
            return false;
        };
        self.call_ids[id as usize] = client.take_id(key, weight);
        if let Some(call) = self.calls.get(key) {
            call.state.id = Some(id);
        }
        true
    }

    /// Frees an id that the server is done with, or never saw.
    pub(super) fn free_id(&mut self, id: u32) {
        let number = std::mem::take(&mut self.call_ids[id as usize]);
        if let Some(key) = number.call
            && let Some(call) = self.calls.get(key)
        {
            call.state.id = None;
            wake(&mut call.state.sender, &mut self.woken);
            if !call.outbox.is_empty() {
                self.clear_outbox(key);
            }
        }
        self.return_id(id, number);
    }

    /// Offers `id`, which stood for `number`, to the next call.
    #[inline]
    pub(super) fn return_id(&mut self, id: u32, number: CallId) {
        self.client.weight -= number.weight;
        self.client.free_ids.push(id);
        if !self.client.waiting.is_empty() {
            self.admit();
        }
    }

    /// Gives ids to the calls that have waited longest, and forgets those that gave up.
    fn admit(&mut self) {
        while let Some(&(key, weight)) = self.client.waiting.front() {
            if self.calls.get(key).is_some_and(|call| !call.state.failed) {
                if self.draining || !self.assign_id(key, weight) {
                    return;
                }
                self.schedule(key);
            }
            self.client.waiting.pop_front();
        }
    }

    /// Fails a call on this side, and tells the server if it knows of the call.
    pub(super) fn cancel(&mut self, key: Key, status: Status) {
        let Some(call) = self.calls.get(key).filter(|call| !call.is_complete()) else {
            return;
        };
        let (id, opened) = (call.state.id.take(), call.state.opened);
        self.stop(key, status);
        let Some(id) = id else {
            if self.client.waiting.len() > 2 * self.calls.len() {
                // Those behind a call that cannot get an id are not reached by `admit`.
                (self.client.waiting).retain(|(key, _)| self.calls.peek(*key).is_some());
            }
            return self.admit();
        };
        self.call_ids[id as usize].call = None;
        if opened {
            let frame = Header::new(Kind::Cancel, 0, id).with_body(&[]);
            self.control.push_back(frame);
        } else {
            self.free_id(id);
        }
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

    pub(super) fn on_go_away(&mut self) {
        self.draining = true;
        let unsent = self.calls.iter().filter(|(_, call)| !call.state.opened);
        for key in unsent.map(|(key, _)| key).collect::<Vec<_>>() {
            self.cancel(key, shutting_down());
        }
    }

    /// Whether a client has nothing left to do on a connection that takes no new calls.
    #[inline]
    pub(crate) fn is_spent(&mut self) -> bool {
        self.draining && self.side == super::Side::Client && self.has_all_answers()
    }

    #[cold]
    fn has_all_answers(&mut self) -> bool {
        self.calls.iter().all(|(_, call)| call.is_complete())
    }

    /// Whether the caller of `key` could drive the link by itself: it has the only call, has
    /// nothing more to send, and is not asleep already.
    #[inline]
    pub(crate) fn is_alone(&mut self, key: Key) -> bool {
        let is_idle = |call: &mut Call| call.has_sent_all() && call.state.receiver.is_none();
        self.calls.len() == 1 && !self.is_listening() && self.calls.peek(key).is_some_and(is_idle)
    }

    /// The result of a call with one reply, once it has ended. The call is then released.
    #[inline]
    pub(crate) fn take_reply(&mut self, key: Key) -> Option<Result<Reply, Status>> {
        match self.take_unary_reply(key) {
            Ok(reply) => reply.map(|message| Ok((MetadataMap::new(), message))),
            Err(()) => self.take_full_reply(key),
        }
    }

    /// Trailers join the metadata.
    #[inline(never)]
    fn take_full_reply(&mut self, key: Key) -> Option<Result<Reply, Status>> {
        let call = self.calls.get(key).filter(|call| call.is_complete())?;
        let mut metadata = call.state.headers.take().unwrap_or_default();
        let (status, message) = (call.state.status.take(), call.inbox.pop_front());
        self.remove(key);
        if let Some(mut status) = status {
            if status.code() != Code::Ok {
                return Some(Err(status));
            }
            metadata.merge(std::mem::take(status.metadata_mut()));
        }
        Some(match message {
            Some(Received::Whole(message)) => Ok((metadata, message)),
            _ => Err(Status::internal("the server ended the call with no reply")),
        })
    }

    /// The metadata that begins a stream of replies, or the error that came instead.
    pub(crate) fn take_headers(&mut self, key: Key) -> Option<Result<MetadataMap, Status>> {
        let state = &mut self.calls.get(key)?.state;
        if state.headers.is_some() || state.heard_message {
            return Some(Ok(state.headers.take().unwrap_or_default()));
        }
        let error = state.status.take_if(|status| status.code() != Code::Ok);
        state
            .ended
            .then(|| error.map_or(Ok(MetadataMap::new()), Err))
    }
}
