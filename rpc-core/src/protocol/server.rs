//! The server's half: accepting calls, and ending them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use prost::Message;

use super::call::{KEPT, Queue, State};
use super::frame::{Frame, Header, Kind, LAST, violation};
use super::item::Item;
use super::order::Lane;
use super::{
    Binding, CallId, Key, MAX_METHODS, MIN_FRAME, Protocol, ReplySize, Wire, shutting_down,
};
use crate::memory::Payload;
use crate::memory::budget::MAX_DEPTH;
use crate::types::{MetadataMap, Shape, Status};

/// The methods that a client may name beyond as many as the server has.
const UNKNOWN_METHODS: usize = 256;

/// A method that the client has numbered.
struct Named {
    shape: Shape,
    is_one_way: bool,
    /// Set if either side has it as ordered. Only a client that does sends its calls in turn.
    lane: Option<Lane>,
    is_sent_in_turn: bool,
    replies: Option<Arc<ReplySize>>,
}

/// What the server knows of a method that it has.
pub(crate) struct Served {
    pub(crate) replies: Arc<ReplySize>,
    pub(crate) is_ordered: bool,
}

#[derive(Default)]
pub(super) struct Server {
    methods: Vec<Named>,
    /// Those of them that [`Protocol::resolve`] has not seen.
    bindings: Vec<Binding>,
    pub(super) known_methods: usize,
    /// Calls whose requests are here.
    pub(super) accepted: Queue<()>,
    /// Those that have waited for memory for their replies, and have it now.
    pub(super) reserved: VecDeque<Key>,
}

impl Server {
    /// The size of the replies of the method with this number.
    #[inline]
    pub(super) fn replies(&self, method: u16) -> Option<&ReplySize> {
        self.methods.get(usize::from(method))?.replies.as_deref()
    }

    /// What to set aside for one of them. Other connections may allow more than this one's `limit`.
    #[inline]
    pub(super) fn expected(&self, method: u16, limit: usize) -> usize {
        self.replies(method)
            .map_or(0, |it| it.expected().min(limit))
    }

    #[inline]
    pub(super) fn has_reserved(&self) -> bool {
        !self.reserved.is_empty()
    }

    pub(super) fn shrink(&mut self) {
        self.accepted.clear();
        self.accepted.shrink_to(KEPT);
    }
}

/// A call whose handler is to start now. It must be answered.
#[derive(Clone, Copy)]
pub(crate) struct Accepted {
    pub(crate) key: Key,
    pub(crate) method: usize,
    pub(crate) deadline: Option<Instant>,
    /// That has passed, so the answer is to be an error.
    pub(crate) is_late: bool,
    /// Nobody hears how it ends.
    pub(crate) is_one_way: bool,
    /// The handlers that wait for it.
    pub(crate) depth: u8,
}

/// A request's metadata, and its message unless it is a stream.
pub(crate) type Arrived = (MetadataMap, Option<Payload>);

impl Protocol {
    /// Says how many methods the server has, which bounds those that the client may name.
    pub(crate) fn set_known_methods(&mut self, count: usize) {
        self.server.known_methods = count;
    }

    pub(super) fn on_bind(&mut self, body: &[u8]) -> Result<(), Status> {
        let most = MAX_METHODS.min(self.server.known_methods + UNKNOWN_METHODS);
        if self.server.methods.len() >= most || body.len() > MIN_FRAME {
            return Err(violation(format_args!(
                "more than {most} method names, or one that is too long"
            )));
        }
        let binding = Binding::decode(body).map_err(|_| violation("a malformed method name"))?;
        self.server.methods.push(Named {
            shape: binding.shape(),
            is_one_way: binding.one_way && binding.shape() == Shape::Unary,
            lane: binding.ordered.then(|| self.lanes.of(&binding.service)),
            is_sent_in_turn: binding.ordered,
            replies: None,
        });
        self.server.bindings.push(binding);
        Ok(())
    }

    /// Shows `find` each method that the client has numbered since the last time, in order.
    #[inline]
    pub(crate) fn resolve(&mut self, mut find: impl FnMut(&Binding) -> Option<Served>) {
        if !self.server.bindings.is_empty() {
            let bindings = std::mem::take(&mut self.server.bindings);
            let first = self.server.methods.len() - bindings.len();
            for (method, binding) in self.server.methods[first..].iter_mut().zip(&bindings) {
                let Some(served) = find(binding) else {
                    continue;
                };
                method.replies = Some(served.replies);
                if served.is_ordered {
                    method.lane = Some(self.lanes.of(&binding.service));
                }
            }
        }
    }

    #[inline]
    pub(super) fn on_open(
        &mut self,
        frame: &Frame<'_>,
        clock: impl Fn() -> Instant,
    ) -> Result<(), Status> {
        let (id, method) = (frame.header.call.get(), frame.header.method.get());
        let named = self.server.methods.get(usize::from(method));
        let unnamed = || violation("a call to a method that it has not named");
        let (named, depth) = (named.ok_or_else(unnamed)?, frame.header.depth);
        let (shape, is_one_way) = (named.shape, named.is_one_way);
        let lane = named.lane.filter(|_| named.is_sent_in_turn);
        if id as usize >= self.call_ids.len() {
            // Nested calls have reserves beyond the limit.
            if id as usize >= self.limits.calls + self.limits.calls / 8 + usize::from(MAX_DEPTH) {
                return Err(violation("more calls at once than were agreed"));
            }
            self.call_ids.resize(id as usize + 1, CallId::default());
        }
        if self.call_ids[id as usize].call.is_some() {
            return Err(violation("a new call under the number of a running one"));
        }
        let key = self.insert(State {
            id: Some(id),
            method,
            depth: depth.min(MAX_DEPTH),
            opened: true,
            sends_stream: shape.streams_replies(),
            receives_stream: shape.streams_requests(),
            is_one_way,
            // Its caller's deadline is for sending alone.
            deadline: frame.deadline(clock).filter(|_| !is_one_way),
            ..State::default()
        });
        self.call_ids[id as usize].call = Some(key);
        if lane.is_some() | self.draining | self.one_way.has_ended() | self.one_way.is_leaving {
            return self.on_unusual_open(key, lane, is_one_way);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_unusual_open(
        &mut self,
        key: Key,
        lane: Option<Lane>,
        is_one_way: bool,
    ) -> Result<(), Status> {
        if self.one_way.is_leaving {
            return Err(violation("a call after it had said that it makes no more"));
        }
        lane.inspect(|lane| self.join_lane(key, *lane, 0));
        self.send_releases(false);
        // The caller of a one-way call would not hear of a refusal.
        if self.draining && !is_one_way {
            self.abort(key, shutting_down());
        }
        Ok(())
    }

    /// Whether a handler may be able to start.
    #[inline]
    pub(crate) fn has_accepted(&self) -> bool {
        !self.server.accepted.is_empty() || self.server.has_reserved()
    }

    /// Whether callers have lately given up while they waited.
    #[inline]
    pub(crate) fn is_overloaded(&self) -> bool {
        self.triage.is_newest_first()
    }

    /// About how many calls wait for their handlers to start.
    #[inline]
    pub(crate) fn accepted(&self) -> usize {
        self.server.accepted.len().min(self.calls.len())
    }

    /// The next call whose turn it is, and for whose reply there is memory. Unless the server
    /// `has_room`, one-way calls are deferred.
    #[inline]
    pub(crate) fn next_accepted(
        &mut self,
        has_room: bool,
        clock: impl Fn() -> Instant,
    ) -> Option<(Accepted, Arrived)> {
        loop {
            let key = match self.server.reserved.pop_front() {
                Some(key) => key,
                None => self.triage.pop(&mut self.server.accepted, &self.calls)?.0,
            };
            let Some(call) = self.calls.get(key).filter(|call| !call.state.failed) else {
                continue;
            };
            if call.message.is_none() && !call.state.receives_stream {
                self.abort(key, Status::internal("the client sent no request"));
                continue;
            }
            let State {
                method,
                sends_stream,
                is_one_way,
                ..
            } = call.state;
            if let Some(lane) = self.server.methods[usize::from(method)].lane {
                self.join_lane(key, lane, 0);
                if !self.take_turn(key, lane) {
                    continue;
                }
            }
            if is_one_way && !has_room {
                self.one_way.defer(key);
                continue;
            }
            let expected = (self.server).expected(method, self.limits.message);
            if sends_stream || is_one_way || self.reserve_reply(key, expected) {
                let call = self.calls.get(key)?;
                call.state.launched = true;
                let is_late = call.state.deadline.is_some_and(|end| end <= clock());
                if is_late {
                    self.triage.lost(key.serial);
                }
                let accepted = Accepted {
                    key,
                    method: call.state.method.into(),
                    deadline: call.state.deadline,
                    is_late,
                    is_one_way,
                    depth: call.state.depth,
                };
                let metadata = call.headers.take().unwrap_or_default();
                return Some((accepted, (metadata, call.message.take())));
            }
        }
    }

    /// Refuses the `count` calls that have waited longest. One-way calls are deferred instead.
    #[cold]
    pub(crate) fn shed(&mut self, mut count: usize, status: &Status) {
        while count > 0
            && let Some((key, _)) = self.server.accepted.pop_front()
        {
            count -= usize::from(self.calls.is_live(key));
            match self
                .calls
                .get(key)
                .is_some_and(|call| call.state.is_one_way)
            {
                true => self.one_way.defer(key),
                false => self.abort(key, status.clone()),
            }
        }
    }

    /// The client no longer wants a call. One that has not started needs only an empty answer.
    pub(super) fn on_cancel(&mut self, key: Key) {
        let Some(call) = self.calls.get(key).filter(|call| !call.state.failed) else {
            return;
        };
        if call.state.is_unanswered() {
            return;
        } else if call.state.launched {
            return self.abort(key, Status::cancelled("the caller dropped the call"));
        }
        (call.state.failed, call.message) = (true, None);
        self.triage.lost(key.serial);
        self.enqueue(key, Item::new(Kind::Trailers, Payload::default(), true, 0));
    }

    /// Fails a call. A running handler keeps the call's id until it answers, so that
    /// cancelling lets no client run more handlers than were agreed.
    #[cold]
    pub(super) fn abort(&mut self, key: Key, status: Status) {
        let Some(call) = self.calls.get(key).filter(|call| !call.state.failed) else {
            return;
        };
        let status = status.with_may_have_run(call.state.launched);
        let running = call.state.launched && !call.state.finished;
        let is_unanswered = call.state.is_unanswered();
        call.message = None;
        call.queues().inbox.clear();
        self.stop(key, status.clone());
        match (running, is_unanswered) {
            (true, _) => {}
            (false, true) => self.end_unanswered(key),
            (false, false) => self.enqueue_trailers(key, &status),
        }
    }

    /// Ends a call with its only reply.
    #[inline]
    pub(crate) fn reply(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        metadata: &MetadataMap,
        message: Payload,
    ) {
        let sent = (self.check_message(message.len()))
            .and_then(|()| self.push(wire, key, (Kind::Message, true), metadata, message));
        if let Err(status) = sent {
            self.end(wire, key, Some(&status));
        }
    }

    /// Sends the metadata that comes before the replies.
    pub(crate) fn send_headers(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        metadata: &MetadataMap,
    ) -> Result<(), Status> {
        let headers = self.headers(metadata)?;
        self.push(
            wire,
            key,
            (Kind::Headers, false),
            &MetadataMap::new(),
            headers,
        )
    }

    /// Asks the client to make its next calls elsewhere. Those that it has made still run.
    pub(crate) fn ask_to_leave(&mut self) {
        let frame = Header::new(Kind::GoAway, 0, 0).to_payload(&[]);
        self.control.push_back(frame);
    }

    /// Refuses new calls, and asks the client to close once it has its answers.
    pub(crate) fn go_away(&mut self) {
        if !std::mem::replace(&mut self.draining, true) {
            let frame = Header::new(Kind::GoAway, LAST, 0).to_payload(&[]);
            self.control.push_back(frame);
        }
    }
}
