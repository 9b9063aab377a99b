//! Calls that get no answer.
//!
//! For its caller, such a call ends at the flush that follows its request. Its id and its credit
//! stay in use until its handler has ended, which holds a quick sender back. The server gives many
//! ids back in one frame.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::call::Ask;
use super::credit::SHARE;
use super::frame::{Frame, Header, Kind, violation};
use super::{CallId, Key, Protocol, wake};
use crate::memory::Payload;
use crate::types::Status;

/// Ids are given back once they hold this much credit.
const WORTH_A_FRAME: usize = SHARE / 4;

#[derive(Default)]
pub(super) struct OneWay {
    /// On a client, the calls that have been written since the last flush.
    written: Vec<Key>,
    /// On a server, as are the next two: the ids to give back, and their credit.
    ended: Vec<U32>,
    weight: usize,
    /// The calls that wait until the server is below its `max_calls`.
    deferred: Vec<Key>,
    /// The client has said that it closes once it has its ids back.
    pub(super) is_leaving: bool,
    is_closed: bool,
}

impl OneWay {
    #[inline]
    pub(super) fn note_written(&mut self, key: Key) {
        self.written.push(key);
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn defer(&mut self, key: Key) {
        self.deferred.push(key);
    }
}

/// The client's half.
impl Protocol {
    /// Whether [`Protocol::flushed`] has work.
    #[inline]
    pub(crate) fn awaits_flush(&self) -> bool {
        !self.one_way.written.is_empty()
    }

    /// Ends the calls whose requests the link has taken. A loan's ticket may still wait for room.
    pub(crate) fn flushed(&mut self) {
        if self.has_control() {
            return;
        }
        for key in self.one_way.written.drain(..) {
            if let Some(call) = self.calls.get(key).filter(|call| !call.state.ended) {
                if let Some(id) = call.state.id.take() {
                    self.call_ids[id as usize].call = None;
                }
                (call.state.ended, call.message) = (true, Some(Payload::default()));
                wake(&mut call.receiver, &mut self.woken);
            }
        }
    }

    pub(super) fn on_release(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let ids = <[U32]>::ref_from_bytes(frame.body);
        for id in ids.map_err(|_| violation("a frame of the wrong size"))? {
            let known = self.call_ids.get(id.get() as usize);
            let known = known.filter(|known| known.is_one_way());
            let is_sent = |key| self.calls.get(key).is_none_or(|call| call.state.launched);
            if !known.is_some_and(|known| known.call.is_none_or(is_sent)) {
                return Err(violation("the end of a one-way call that was not made"));
            }
            self.free_id(id.get());
        }
        Ok(())
    }

    /// Whether the server is known to have every request. If not it is asked, since some of them
    /// could be lost with the link.
    pub(super) fn has_delivered_all(&mut self) -> bool {
        let has_all = !self.call_ids.iter().any(CallId::is_one_way);
        if !has_all && !std::mem::replace(&mut self.one_way.is_leaving, true) {
            (self.control).push_back(Header::new(Kind::GoAway, 0, 0).to_payload(&[]));
        }
        has_all
    }
}

/// The server's half.
impl Protocol {
    /// Ends a call whose handler has, with no answer.
    #[inline(never)]
    pub(super) fn end_unanswered(&mut self, key: Key) {
        self.release_id(key);
        self.remove(key);
        self.send_releases(false);
        if self.one_way.is_closed {
            self.woken.push(self.waiting.waker.clone());
            self.shrink_credit();
        }
    }

    fn release_id(&mut self, key: Key) {
        let Some(state) = self.calls.get(key).map(|call| &mut call.state) else {
            return;
        };
        if let Some(id) = state.id.take() {
            self.call_ids[id as usize].call = None;
            self.one_way.ended.push(id.into());
            self.one_way.weight += match state.ask {
                Ask::None => state.charged,
                _ => WORTH_A_FRAME,
            };
        }
    }

    /// Gives ids back if the client may soon lack them or their credit, or `in_any_case`.
    pub(super) fn send_releases(&mut self, in_any_case: bool) {
        let OneWay { ended, weight, .. } = &mut self.one_way;
        let is_short = 2 * (self.calls.len() + ended.len()) >= self.limits.calls;
        if !ended.is_empty() && (in_any_case || is_short || *weight >= WORTH_A_FRAME) {
            let frame = Header::new(Kind::Release, 0, 0).to_payload(ended.as_bytes());
            self.control.push_back(frame);
            ended.clear();
            *weight = 0;
        }
    }

    /// The client opens no more calls, so it need not be held back.
    #[cold]
    pub(super) fn on_leaving(&mut self) {
        if !std::mem::replace(&mut self.one_way.is_leaving, true) {
            let keys = Vec::from_iter(self.calls.iter().map(|(key, _)| key));
            keys.into_iter().for_each(|key| self.release_early(key));
            self.send_releases(true);
        }
    }

    /// Gives back the id of a call whose request is here, before its handler has ended.
    #[cold]
    pub(super) fn release_early(&mut self, key: Key) {
        if (self.calls.get(key))
            .is_some_and(|call| call.state.is_unanswered() && !call.state.failed)
        {
            self.release_id(key);
            self.send_releases(true);
        }
    }

    /// Whether calls wait for [`Protocol::retry_deferred`].
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.one_way.deferred.is_empty()
    }

    /// Queues the calls again for which the server had no room.
    pub(crate) fn retry_deferred(&mut self) {
        for key in self.one_way.deferred.drain(..).rev() {
            self.server.accepted.push_front((key, ()));
        }
        self.woken.push(self.waiting.waker.clone());
    }

    /// Removes a server's calls when its link has gone. One-way calls that have arrived stay, since
    /// their callers count them as made. So does a running call whose end one of those may await.
    pub(super) fn close_calls(&mut self, keys: Vec<Key>, status: &Status) {
        self.one_way.is_closed = true;
        let is_kept = |state: &super::call::State| state.is_unanswered() && !state.failed;
        let keeps_any = self.calls.iter().any(|(_, call)| is_kept(&call.state));
        for key in keys {
            let Some(state) = self.calls.get(key).map(|call| &mut call.state) else {
                continue;
            };
            let is_awaited = keeps_any && state.lane.is_some() && state.launched && !state.finished;
            if !is_kept(state) && !is_awaited {
                self.remove(key);
                continue;
            }
            (state.id, state.charged) = (None, 0);
            if !std::mem::replace(&mut state.is_one_way, true) {
                self.stop(key, status.clone());
            }
        }
        self.shrink_credit();
    }
}
