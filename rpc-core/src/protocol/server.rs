//! The server's half: accepting calls, and ending them.

use std::collections::VecDeque;
use std::time::Instant;

use prost::Message;

use super::call::State;
use super::frame::{Frame, Header, Kind, violation};
use super::{Binding, CallId, Key, MAX_METHODS, MIN_FRAME, Protocol, Wire, shutting_down};
use crate::memory::Payload;
use crate::types::{MetadataMap, Shape, Status};

#[derive(Default)]
pub(super) struct Server {
    /// The shape of each method that the client has numbered.
    shapes: Vec<Shape>,
    /// Those of them that [`Protocol::take_bindings`] has not returned.
    bindings: Vec<Binding>,
    /// Calls whose handlers can start.
    pub(super) accepted: VecDeque<Key>,
}

/// A call whose handler is to start now. It must be answered.
pub(crate) struct Accepted {
    pub(crate) key: Key,
    pub(crate) method: usize,
    pub(crate) deadline: Option<Instant>,
    pub(crate) metadata: MetadataMap,
    /// The request, unless it is a stream.
    pub(crate) message: Option<Payload>,
}

impl Protocol {
    pub(super) fn on_bind(&mut self, body: &[u8]) -> Result<(), Status> {
        if self.server.shapes.len() == MAX_METHODS || body.len() > MIN_FRAME {
            return Err(violation("too many method names, or one that is too long"));
        }
        let binding = Binding::decode(body).map_err(|_| violation("a malformed method name"))?;
        self.server.shapes.push(binding.shape());
        self.server.bindings.push(binding);
        Ok(())
    }

    /// The methods that the client has numbered since the last time, in order.
    #[inline]
    pub(crate) fn take_bindings(&mut self) -> Option<Vec<Binding>> {
        let bindings = &mut self.server.bindings;
        (!bindings.is_empty()).then(|| std::mem::take(bindings))
    }

    #[inline]
    pub(super) fn on_open(
        &mut self,
        frame: &Frame<'_>,
        clock: impl Fn() -> Instant,
    ) -> Result<(), Status> {
        let (id, method) = (frame.header.call.get(), frame.header.method.get());
        let shape = self.server.shapes.get(usize::from(method));
        let shape = shape.ok_or_else(|| violation("a call to a method that it has not named"))?;
        if id as usize >= self.call_ids.len() {
            if id as usize >= self.limits.calls {
                return Err(violation("more calls at once than were agreed"));
            }
            self.call_ids.resize(id as usize + 1, CallId::default());
        }
        if self.call_ids[id as usize].in_use {
            return Err(violation("a new call under the number of a running one"));
        }
        self.calls_begun += 1;
        let (key, _) = self.calls.insert(State {
            id: Some(id),
            method,
            opened: true,
            sends_stream: shape.streams_replies(),
            receives_stream: shape.streams_requests(),
            deadline: frame.deadline(clock),
            ..State::default()
        });
        self.call_ids[id as usize] = CallId::of(key, 0);
        if self.draining {
            self.abort(key, shutting_down());
        }
        Ok(())
    }

    /// Whether a handler can start. None does while the client is far behind with reading.
    #[inline]
    pub(crate) fn has_accepted(&self) -> bool {
        !self.server.accepted.is_empty() && self.unsent <= self.limits.buffered / 4
    }

    #[inline]
    pub(crate) fn next_accepted(&mut self) -> Option<Accepted> {
        while self.has_accepted() {
            let key = self.server.accepted.pop_front()?;
            let Some(call) = self.calls.get(key).filter(|call| !call.state.failed) else {
                continue;
            };
            if call.message.is_none() && !call.state.receives_stream {
                self.abort(key, Status::internal("the client sent no request"));
                continue;
            }
            call.state.launched = true;
            return Some(Accepted {
                key,
                method: call.state.method.into(),
                deadline: call.state.deadline,
                metadata: call.headers.take().unwrap_or_default(),
                message: call.message.take(),
            });
        }
        None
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
        call.message = None;
        call.queues().inbox.clear();
        self.stop(key, status.clone());
        if !running {
            self.enqueue_trailers(key, &status);
        }
        if self.server.accepted.len() > 2 * self.limits.calls {
            let Self { calls, server, .. } = self;
            server.accepted.retain(|key| calls.get(*key).is_some());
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

    /// Refuses new calls, and asks the client to close once it has its answers.
    pub(crate) fn go_away(&mut self) {
        if !std::mem::replace(&mut self.draining, true) {
            let frame = Header::new(Kind::GoAway, 0, 0).with_body(&[]);
            self.control.push_back(frame);
        }
    }
}
