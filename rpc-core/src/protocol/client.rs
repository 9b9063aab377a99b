//! The client's half: opening calls, giving them ids, and taking their results.

use std::collections::VecDeque;

use prost::Message;

use super::call::{Call, State};
use super::frame::{Header, Kind, MAX_PREFIX};
use super::send::{Item, Whole};
use super::{Binding, CallId, Key, MAX_METHODS, MIN_FRAME, Protocol, Wire, shutting_down, wake};
use crate::memory::Payload;
use crate::types::deadline::TimeLeft;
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
        time_left: Option<TimeLeft>,
    ) -> Result<Key, Status> {
        let weight = message.map_or(0, Payload::len);
        self.check_message(weight)?;
        let mut state = State {
            method: match self.client.methods.get(method.index()) {
                Some(&Some(number)) => number,
                _ => self.bind(method)?,
            },
            id: (self.client.waiting.is_empty())
                .then(|| self.free_id_for(weight))
                .flatten(),
            deadline: time_left.map(|time| time.deadline),
            sends_stream: message.is_none() || method.shape().streams_requests(),
            receives_stream: method.shape().streams_replies(),
            ..State::default()
        };
        // The frame goes first, so that the rest is done while it is on its way.
        let written = message
            .filter(|_| !self.has_backlog())
            .is_some_and(|payload| {
                let whole = Whole {
                    kind: Kind::Message,
                    last: true,
                    metadata,
                    payload,
                    timeout: time_left.map(|time| time.left),
                    alone: self.calls.len() == 0,
                };
                whole.write(
                    wire,
                    &mut state,
                    &mut self.sent_metadata,
                    self.limits.metadata,
                )
            });
        let mut headers = None;
        if written {
            state.note_written(true);
        } else if message.is_none() || !metadata.is_empty() {
            headers = Some(self.headers(metadata)?);
        }
        self.calls_begun += 1;
        let (key, _) = self.calls.insert(state);
        match state.id {
            Some(id) => self.take_id(id, key, weight),
            None => self.client.waiting.push_back((key, weight)),
        }
        if !written {
            self.enqueue_request(key, headers, message)?;
        }
        Ok(key)
    }

    #[inline(never)]
    fn enqueue_request(
        &mut self,
        key: Key,
        headers: Option<Payload>,
        message: Option<&Payload>,
    ) -> Result<(), Status> {
        let headers = headers.map(|headers| Item::new(Kind::Headers, headers, false));
        let message = message.map(|message| Item::new(Kind::Message, message.clone(), true));
        (headers.into_iter().chain(message)).try_for_each(|item| self.enqueue(key, item))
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

    /// The id that a request of this weight can have, if the server has room for it. Requests keep
    /// to half of what it buffers, so that a busy client waits instead of being refused.
    #[inline]
    fn free_id_for(&mut self, weight: usize) -> Option<u32> {
        let client = &mut self.client;
        if client.free_ids.is_empty() && self.call_ids.len() < self.limits.calls {
            client.free_ids.push(self.call_ids.len() as u32);
            self.call_ids.push(CallId::default());
        }
        let fits = client.weight + weight <= self.limits.buffered / 2;
        (client.free_ids.last().copied()).filter(|_| fits || client.weight == 0 || weight == 0)
    }

    /// Gives `key` the id that [`Protocol::free_id_for`] has just found.
    #[inline]
    fn take_id(&mut self, id: u32, key: Key, weight: usize) {
        self.client.free_ids.pop();
        self.client.weight += weight;
        self.call_ids[id as usize] = CallId::of(key, weight);
    }

    /// Frees an id that the server is done with, or never saw, and offers it to the next call.
    #[inline(always)]
    pub(super) fn free_id(&mut self, id: u32) {
        let freed = std::mem::take(&mut self.call_ids[id as usize]);
        if let Some(key) = freed.call
            && let Some(call) = self.calls.get(key)
        {
            call.state.id = None;
            wake(&mut call.sender, &mut self.woken);
            if call.queues.is_some() {
                self.clear_outbox(key);
            }
        }
        self.client.weight -= freed.weight;
        self.client.free_ids.push(id);
        if !self.client.waiting.is_empty() {
            self.admit();
        }
    }

    /// Gives ids to the calls that have waited longest, and forgets those that gave up.
    #[inline(never)]
    fn admit(&mut self) {
        while let Some(&(key, weight)) = self.client.waiting.front() {
            if self.calls.get(key).is_some_and(|call| !call.state.failed) {
                let Some(id) = self.free_id_for(weight).filter(|_| !self.draining) else {
                    return;
                };
                self.take_id(id, key, weight);
                self.calls
                    .get(key)
                    .into_iter()
                    .for_each(|call| call.state.id = Some(id));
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
                (self.client.waiting).retain(|(key, _)| self.calls.get(*key).is_some());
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
    fn has_all_answers(&self) -> bool {
        self.calls.iter().all(|(_, call)| call.is_complete())
    }

    /// Whether the caller of `key` could drive the link by itself: it has the only call, has
    /// nothing more to send, and is not asleep already.
    #[inline]
    pub(crate) fn is_alone(&mut self, key: Key) -> bool {
        let is_idle = |call: &mut Call| call.state.finished && call.receiver.is_none();
        self.calls.len() == 1 && !self.is_listening() && self.calls.get(key).is_some_and(is_idle)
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
        let metadata = call.headers.take().unwrap_or_default();
        let reply = match (call.status.take(), call.message.take()) {
            (None, Some(message)) => Ok((metadata, message)),
            (status, message) => conclude(metadata, message, status),
        };
        self.remove(key);
        Some(reply)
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

/// The result of a call that has ended with a status, or with no reply.
#[inline(never)]
fn conclude(
    mut metadata: MetadataMap,
    message: Option<Payload>,
    status: Option<Status>,
) -> Result<Reply, Status> {
    if let Some(mut status) = status {
        if status.code() != Code::Ok {
            return Err(status);
        }
        metadata.merge(std::mem::take(status.metadata_mut()));
    }
    let missing = || Status::internal("the server ended the call with no reply");
    Ok((metadata, message.ok_or_else(missing)?))
}
