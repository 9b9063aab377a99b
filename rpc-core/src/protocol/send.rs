//! Sends items: at once if the link has room, and otherwise in turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::call::{Call, Queues, State};
use super::frame::{self, Header, Kind};
use super::item::{Item, Step, Whole, append};
use super::waiting::SMALL_REPLY;
use super::{Key, OVERHEAD, Protocol, Side, StreamItem, Wire, call_over, fields, register, wake};
use crate::memory::Payload;
use crate::memory::budget::Purpose;
use crate::types::{MetadataMap, Status};

/// The bytes that one [`Protocol::transmit`] copies before it lets the caller receive.
const BURST: usize = 256 << 10;

/// A stream pauses while this many of its messages wait for the link, or a small item does. Once
/// they have gone, the next can be written straight into it.
const MAX_QUEUED: usize = 32;

/// An item of up to this cost is covered by its call's weight.
const UNCHARGED: usize = SMALL_REPLY + OVERHEAD;

/// What an item of this `cost` takes of its call's window. A server's only reply is not limited,
/// since the client has asked for it.
#[inline]
pub(super) fn window_for(sender: Side, is_stream: bool, kind: Kind, cost: usize) -> usize {
    let counts = match sender {
        Side::Client => kind != Kind::Trailers || cost > OVERHEAD,
        Side::Server => is_stream && matches!(kind, Kind::Message | Kind::Batch),
    };
    if counts { cost } else { 0 }
}

impl Protocol {
    #[inline]
    pub(super) fn check_message(&self, size: usize) -> Result<(), Status> {
        if size > self.limits.message {
            return Err(too_large("message", size, self.limits.message));
        }
        Ok(())
    }

    pub(super) fn headers(&self, metadata: &MetadataMap) -> Result<Payload, Status> {
        let payload = fields::encode_metadata(metadata);
        if payload.len() > self.limits.metadata {
            return Err(too_large("metadata", payload.len(), self.limits.metadata));
        }
        Ok(payload)
    }

    fn trailers(&self, status: Option<&Status>) -> Payload {
        let payload = status.map(|status| fields::encode_status(status, self.limits.metadata));
        payload.unwrap_or_default()
    }

    /// Says why a call is over, or else has `waker` woken when it is.
    pub(crate) fn watch(&mut self, key: Key, waker: &Waker) -> Result<(), Status> {
        let call = self.calls.get(key).ok_or_else(call_over)?;
        can_send(call, self.side)?;
        register(&mut call.sender, waker, &mut self.woken);
        Ok(())
    }

    /// Whether a stream may make its next message: there is window for it, and on a server memory
    /// is set aside. Whoever watches the call is woken when that changes.
    pub(crate) fn takes_more(&mut self, key: Key) -> bool {
        let Some(call) = self.calls.get(key) else {
            return false;
        };
        let expected = (self.server).expected(call.state.method, self.limits.message);
        let (id, queues) = (call.state.id, call.queues());
        let has_window = queues.send_window >= queues.queued + expected + OVERHEAD;
        if let Some(id) = id.filter(|_| !has_window && queues.outbox.is_empty())
            && !std::mem::replace(&mut queues.is_asking, true)
        {
            let wanted = frame::length(expected + OVERHEAD);
            (self.control).push_back(Header::new(Kind::Ask, 0, id).to_payload(&wanted));
        }
        let is_small = |item: &Item| item.kind == Kind::Batch || item.cost <= UNCHARGED;
        let small_waits = queues.outbox.back().is_some_and(is_small);
        queues.is_paused = !has_window || queues.outbox.len() >= MAX_QUEUED || small_waits;
        !queues.is_paused && self.reserve_reply(key, expected)
    }

    /// Frees the memory of a stream that had no message after all.
    #[inline]
    pub(crate) fn rest(&mut self, key: Key) {
        if (self.calls.get(key)).is_some_and(|call| call.state.has_reserved) {
            self.unreserve(key);
        }
    }

    /// Sends one item of a stream.
    #[inline]
    pub(crate) fn send(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        item: StreamItem,
    ) -> Result<(), Status> {
        self.check_message(item.len())?;
        let (kind, payload) = match item {
            StreamItem::Message(message) => (Kind::Message, message),
            StreamItem::Batch(batch) => (Kind::Batch, batch),
        };
        self.push(wire, key, (kind, false), &MetadataMap::new(), payload)?;
        self.rest(key);
        Ok(())
    }

    /// Ends this side of a call: well, or with a status that is an error or carries trailers.
    pub(crate) fn end(&mut self, wire: &mut dyn Wire, key: Key, status: Option<&Status>) {
        let (trailers, last) = (self.trailers(status), (Kind::Trailers, true));
        let entries = status.map_or(0, |status| status.metadata().len());
        let Some(call) = self.calls.get(key) else {
            return;
        };
        match can_send(call, self.side) {
            _ if call.state.is_unanswered() => self.end_unanswered(key),
            // Entries take window, so these wait their turn.
            Ok(()) if entries > 0 => self.enqueue(key, Item::new(last.0, trailers, true, entries)),
            Ok(()) => _ = self.push(wire, key, last, &MetadataMap::new(), trailers),
            Err(failure) if self.side == Side::Server && !call.state.finished => {
                self.enqueue_trailers(key, &failure);
            }
            Err(_) => {}
        }
    }

    /// Sends an item of this kind, which may be the last, after any `metadata`. It is written at
    /// once if it can be, and otherwise queued.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        (kind, last): (Kind, bool),
        metadata: &MetadataMap,
        payload: Payload,
    ) -> Result<(), Status> {
        let (clear, alone) = (!self.has_backlog(), last && self.calls.len() == 1);
        let call = self.calls.get(key).ok_or_else(call_over)?;
        if last && call.state.is_unanswered() {
            self.end_unanswered(key);
            return Ok(());
        }
        can_send(call, self.side)?;
        let whole = Whole {
            kind,
            last,
            metadata,
            payload: &payload,
            timeout: None,
            alone,
        };
        if matches!(kind, Kind::Message | Kind::Batch)
            && let Some(replies) = self.server.replies(call.state.method)
        {
            replies.note(payload.len());
        }
        let window = window_for(
            self.side,
            call.state.sends_stream,
            kind,
            payload.len() + OVERHEAD,
        );
        let has_turn = |queues: &Queues| queues.outbox.is_empty() && queues.send_window >= window;
        let encoder = &mut self.sent_metadata;
        if clear
            && call.queues.as_deref().is_none_or(has_turn)
            && whole.write(wire, &mut call.state, encoder, self.limits.metadata)
        {
            if let Some(queues) = &mut call.queues {
                queues.send_window -= window;
            }
            self.on_written(key, last);
            return Ok(());
        }
        self.put_off(key, metadata, Item::new(kind, payload, last, 0))
    }

    #[inline(never)]
    fn put_off(&mut self, key: Key, metadata: &MetadataMap, item: Item) -> Result<(), Status> {
        if !metadata.is_empty() {
            let headers = self.headers(metadata)?;
            self.enqueue(key, Item::new(Kind::Headers, headers, false, 0));
        }
        self.enqueue(key, item);
        Ok(())
    }

    pub(super) fn enqueue_trailers(&mut self, key: Key, status: &Status) {
        let trailers = self.trailers(Some(status));
        self.enqueue(key, Item::new(Kind::Trailers, trailers, true, 0));
    }

    /// Queues an item. A server charges for it even if the budget is full, since the work is done.
    pub(super) fn enqueue(&mut self, key: Key, mut item: Item) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        item.window = window_for(self.side, call.state.sends_stream, item.kind, item.cost);
        call.state.finished |= item.last;
        let queues = call.queues.get_or_insert_default();
        queues.queued += item.window;
        if self.side == Side::Server && item.cost > UNCHARGED {
            let reserved = queues.reservation.take_if(|_| item.kind != Kind::Headers);
            let mut charge = reserved.unwrap_or_else(|| self.account.overdraw(Purpose::Replies, 0));
            charge.resize(item.cost);
            if queues.queued <= queues.send_window {
                charge.mark_unsent();
            }
            item.charge = Some(Arc::new(charge));
        }
        queues.outbox.push_back(item);
        if call.state.finished {
            self.rest(key);
        }
        self.schedule(key);
    }

    /// Gives the call a turn if it has an id and something to send.
    pub(super) fn schedule(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && call.state.id.is_some()
            && let Some(queues) = &mut call.queues
            && (queues.outbox.front()).is_some_and(|item| !queues.is_asking || item.window == 0)
            && !std::mem::replace(&mut queues.scheduled, true)
        {
            self.sending.push_back(key);
        }
    }

    #[inline(never)]
    pub(super) fn clear_outbox(&mut self, key: Key) {
        while self.pop_item(key).is_some() {}
    }

    /// Drops the first item of an outbox, and says whether it was the call's last.
    #[inline]
    fn pop_item(&mut self, key: Key) -> Option<bool> {
        let call = self.calls.get(key)?;
        let queues = call.queues.as_mut()?;
        let item = queues.outbox.pop_front()?;
        queues.queued -= item.window;
        if std::mem::take(&mut queues.is_paused) {
            wake(&mut call.sender, &mut self.woken);
        }
        Some(item.last)
    }

    #[inline]
    fn on_written(&mut self, key: Key, last: bool) {
        if last && self.side == Side::Server {
            self.remove(key);
        } else if let Some(call) = self.calls.get(key) {
            call.state.note_written(last);
            if last && call.state.is_one_way {
                self.one_way.note_written(key);
            }
            if last && call.state.lane.is_some() {
                self.leave_lane(key);
            }
        }
    }

    /// Whether a frame waits that belongs to no item, such as one that opens a window.
    #[inline]
    pub(crate) fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// Whether [`Protocol::transmit`] has work.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.has_control() || !self.sending.is_empty() || self.regions.has_backlog()
    }

    /// Writes what waits, a frame from each call in turn, and says whether anything went.
    pub(crate) fn transmit(&mut self, wire: &mut dyn Wire, clock: impl Fn() -> Instant) -> bool {
        let (mut written, mut put_off) = (0, 0);
        loop {
            while let Some(frame) = self.control.front() {
                if !wire.append(frame.pieces().0, &[]) {
                    return written > 0;
                }
                written += frame.len();
                self.control.pop_front();
            }
            let calls_wait = put_off < self.sending.len();
            if written < BURST && self.regions.has_backlog() && (self.regions_turn || !calls_wait) {
                if !self.regions.transmit(wire) {
                    return written > 0;
                }
                self.regions_turn = false;
                written += super::MIN_FRAME;
                continue;
            }
            if written >= BURST || !calls_wait {
                return written > 0;
            }
            let key = self.sending[0];
            let Some(call) = self.calls.get(key) else {
                self.sending.pop_front();
                continue;
            };
            let (state, queues) = (&mut call.state, call.queues.get_or_insert_default());
            let mut is_done = false;
            if let (Some(id), Some(cost)) = (state.id, queues.outbox.front().map(Item::cost)) {
                let deadline = state.deadline.filter(|_| !state.opened);
                let timeout = deadline.map(|end| end.saturating_duration_since(clock()));
                match queues.step(wire, state, id, timeout, &mut self.control) {
                    Step::Full => return written > 0,
                    Step::Later => put_off += 1,
                    Step::Blocked => written += OVERHEAD,
                    Step::Wrote(size) => {
                        (written, put_off) = (written + size + OVERHEAD, 0);
                        self.progress.sent = true;
                    }
                    Step::Done => {
                        self.progress.sent |= cost > UNCHARGED;
                        self.progress.finished += if cost > UNCHARGED { cost } else { 0 };
                        (written, put_off) = (written + cost.min(wire.max_frame()), 0);
                        is_done = true;
                    }
                }
            }
            self.sending.pop_front();
            if is_done {
                let last = self.pop_item(key) == Some(true);
                self.on_written(key, last);
            }
            self.regions_turn = true;
            if let Some(call) = self.calls.get(key) {
                call.queues().scheduled = false;
                self.schedule(key);
            }
        }
    }

    /// Shows the peer that this side is alive. A full link shows that already.
    pub(crate) fn heartbeat(&mut self, wire: &mut dyn Wire) {
        if self.control.is_empty() {
            append(wire, Header::new(Kind::Heartbeat, 0, 0), &[]);
        }
    }

    /// Tells the peer why the connection is about to close, if the link has room.
    pub(crate) fn send_close(&mut self, wire: &mut dyn Wire, reason: &Status) {
        let text: String = reason.message().chars().take(240).collect();
        append(wire, Header::new(Kind::Close, 0, 0), text.as_bytes());
    }
}

impl Queues {
    /// Whether a server holds a message for which its client gives no window.
    pub(super) fn is_withheld(&self) -> bool {
        self.is_asking && (self.outbox.iter()).any(|item| item.charge.is_some() && item.window > 0)
    }

    /// Writes the next frame of the first item, or asks for the window that it lacks.
    fn step(
        &mut self,
        wire: &mut dyn Wire,
        state: &mut State,
        id: u32,
        timeout: Option<Duration>,
        control: &mut VecDeque<Payload>,
    ) -> Step {
        let item = &mut self.outbox[0];
        if item.window > self.send_window {
            let ask = Header::new(Kind::Ask, 0, id);
            if !self.is_asking && !append(wire, ask, &frame::length(item.window)) {
                return Step::Full;
            }
            self.is_asking = true;
            return Step::Blocked;
        }
        let step = item.step(wire, state, id, timeout, control);
        if !matches!(step, Step::Full) {
            let window = std::mem::take(&mut item.window);
            self.send_window -= window;
            self.queued -= window;
            self.is_asking |= item.kind == Kind::Ask;
        }
        step
    }
}

impl State {
    #[inline]
    pub(super) fn note_written(&mut self, last: bool) {
        self.finished |= last;
        self.launched |= last || self.sends_stream;
    }
}

#[inline]
fn can_send(call: &Call, side: Side) -> Result<(), Status> {
    if call.state.failed || (side == Side::Client && call.state.ended) {
        return Err(call.status.clone().unwrap_or_else(call_over));
    }
    Ok(())
}

#[cold]
pub(crate) fn too_large(what: &str, size: usize, limit: usize) -> Status {
    Status::resource_exhausted(format!(
        "the {what} is {size} bytes, and the limit is {limit}; raise max_{what}_size on both sides"
    ))
}
