//! The short way for nearly every call: one frame out, and one frame back.
//!
//! A unary call has a place in the table, but none of a full call's queues, windows and flags.
//! Each function here either does the whole of its step, or declines and changes nothing. The
//! general code then takes over, and the table makes the call a full one when that code asks for it.

use std::time::{Duration, Instant};

use super::frame::{Frame, Header, Kind, LAST, OPEN, SPLIT};
use super::send::{append_frame, as_frame};
use super::{Accepted, CallId, Key, OVERHEAD, Protocol, Side, Wire, wake};
use crate::memory::Payload;
use crate::types::{MetadataMap, Method, Shape};

impl Protocol {
    /// Like [`Protocol::open`], for a call with one message each way and no metadata.
    #[inline]
    pub(super) fn open_unary(
        &mut self,
        wire: &mut dyn Wire,
        method: &Method,
        message: &Payload,
        timeout: Option<Duration>,
    ) -> Option<Key> {
        let number = self.client.number_of(method)?;
        let id = self.client.next_id(message.len(), &self.limits)?;
        let mut header = Header::new(Kind::Message, OPEN | LAST, id);
        header.method.set(number);
        if !self.append_unary(wire, header, timeout, message, self.calls() == 0) {
            return None;
        }
        // The rest is done while the request is on its way.
        self.calls_begun += 1;
        let (key, call) = self.calls.insert_unary();
        call.state.id = Some(id);
        call.state.deadline = None;
        self.call_ids[id as usize] = self.client.take_id(key, message.len());
        Some(key)
    }

    /// Takes in a frame that is the whole of a request or of a reply, and says whether it was.
    #[inline]
    pub(super) fn on_unary(&mut self, frame: Frame<'_>, clock: impl Fn() -> Instant) -> bool {
        let flags = frame.header.flags & (OPEN | LAST | SPLIT);
        let taken = match self.side {
            _ if frame.header.kind != Kind::Message || frame.body.len() > self.limits.message => {
                None
            }
            Side::Client if flags == LAST => self.on_unary_reply(frame),
            Side::Server if flags == OPEN | LAST => self.on_unary_request(frame, clock),
            _ => None,
        };
        taken.is_some()
    }

    #[inline]
    fn on_unary_request(&mut self, frame: Frame<'_>, clock: impl Fn() -> Instant) -> Option<()> {
        let (id, method) = (frame.header.call.get(), frame.header.method.get());
        let number = self.call_ids.get_mut(id as usize)?;
        let cost = frame.body.len() + OVERHEAD;
        if number.in_use || self.draining || self.server.shape(method) != Some(Shape::Unary) {
            return None;
        }
        self.budget.charge(cost).ok()?;
        let (key, call) = self.calls.insert_unary();
        *number = CallId::of(key, 0);
        call.state.id = Some(id);
        call.state.method = method;
        call.state.deadline = frame.deadline(clock);
        call.state.charged = cost;
        call.only = Some(Payload::copy_from_slice(frame.body));
        self.server.accepted.push_back(key);
        self.calls_begun += 1;
        self.bytes_copied += frame.body.len() as u64;
        Some(())
    }

    /// Hands a unary call to its handler.
    #[inline]
    pub(super) fn accept_unary(&mut self, key: Key) -> Option<Accepted> {
        let call = self.calls.unary(key)?;
        Some(Accepted {
            key,
            method: call.state.method.into(),
            deadline: call.state.deadline,
            metadata: MetadataMap::new(),
            message: call.only.take(),
        })
    }

    /// Like [`Protocol::reply`] with no metadata, and says whether it did reply.
    #[inline]
    pub(super) fn reply_unary(&mut self, wire: &mut dyn Wire, key: Key, reply: &Payload) -> bool {
        let Some(id) = self.calls.unary(key).and_then(|call| call.state.id) else {
            return false;
        };
        let header = Header::new(Kind::Message, LAST, id);
        if !self.append_unary(wire, header, None, reply, self.calls() == 1) {
            return false;
        }
        self.call_ids[id as usize] = CallId::default();
        let state = self.calls.remove_unary(key);
        self.budget.release(std::mem::take(&mut state.charged));
        wake(&mut state.sender, &mut self.woken);
        true
    }

    #[inline]
    fn on_unary_reply(&mut self, frame: Frame<'_>) -> Option<()> {
        let id = frame.header.call.get();
        let number = self.call_ids.get_mut(id as usize)?;
        let call = self.calls.unary(number.call?)?;
        call.only = Some(Payload::copy_from_slice(frame.body));
        call.state.id = None;
        wake(&mut call.state.receiver, &mut self.woken);
        self.bytes_copied += frame.body.len() as u64;
        let number = std::mem::take(number);
        self.return_id(id, number);
        Some(())
    }

    /// The reply to a unary call, which is then forgotten. `Err` means that the call is not unary.
    #[inline]
    pub(super) fn take_unary_reply(&mut self, key: Key) -> Result<Option<Payload>, ()> {
        let reply = self.calls.unary(key).ok_or(())?.only.take();
        if reply.is_some() {
            self.calls.remove_unary(key);
        }
        Ok(reply)
    }

    #[inline]
    fn append_unary(
        &self,
        wire: &mut dyn Wire,
        header: Header,
        timeout: Option<Duration>,
        message: &Payload,
        alone: bool,
    ) -> bool {
        let body = as_frame(message, wire).filter(|body| body.len() <= self.limits.message);
        body.is_some_and(|body| {
            !self.has_backlog() && append_frame(wire, header, timeout, body, alone)
        })
    }
}
