//! Turns items into frames: at once if the link has room, and otherwise in turns.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use zerocopy::IntoBytes;

use super::call::{Call, State};
use super::frame::{self, Header, Kind, LAST, Loan, MAX_PREFIX, OPEN, SPLIT};
use super::{
    Key, Lend, OVERHEAD, Protocol, Side, StreamItem, Wire, call_over, fields, register, wake,
};
use crate::memory::Payload;
use crate::types::{MetadataMap, Status};

/// The bytes that one [`Protocol::transmit`] copies before it lets the caller receive.
const BURST: usize = 256 << 10;

/// A stream pauses while this many of its messages wait for the link, or a batch does. Once they
/// have gone, the next can be written straight into it.
const MAX_QUEUED: usize = 32;

pub(super) struct Item {
    kind: Kind,
    last: bool,
    /// What it counts for while it waits.
    cost: usize,
    content: Content,
}

enum Content {
    Unsent(Payload),
    /// Its first frame has gone. `run` bytes of `parts` are announced as chunks.
    Split {
        parts: VecDeque<Bytes>,
        run: usize,
    },
}

impl Item {
    #[inline]
    pub(super) fn new(kind: Kind, payload: Payload, last: bool) -> Self {
        Self {
            kind,
            last,
            cost: payload.len() + OVERHEAD,
            content: Content::Unsent(payload),
        }
    }
}

/// The outcome of trying to write an item's next frame.
enum Step {
    /// The item has gone.
    Done,
    /// A frame of this size has gone, and more follow.
    Wrote(usize),
    /// The link has no room.
    Full,
    /// The link takes no loan now, but may take other calls' frames.
    Later,
}

impl Protocol {
    #[inline]
    pub(super) fn check_message(&self, size: usize) -> Result<(), Status> {
        if size > self.limits.message {
            return Err(too_large("message", size, self.limits.message));
        }
        Ok(())
    }

    pub(super) fn headers(&self, metadata: &MetadataMap) -> Result<Item, Status> {
        let payload = fields::encode_metadata(metadata);
        if payload.len() > self.limits.metadata {
            return Err(too_large("metadata", payload.len(), self.limits.metadata));
        }
        Ok(Item::new(Kind::Headers, payload, false))
    }

    pub(super) fn trailers_item(&self, status: Option<&Status>) -> Item {
        let payload = status.map(|status| fields::encode_status(status, self.limits.metadata));
        Item::new(Kind::Trailers, payload.unwrap_or_default(), true)
    }

    /// Whether a stream's window lets it send, or why its call is over. Either way `waker` is
    /// woken when that changes.
    pub(crate) fn watch(&mut self, key: Key, waker: &Waker) -> Result<bool, Status> {
        let call = self.calls.peek(key).ok_or_else(call_over)?;
        can_send(&call.state, self.side)?;
        register(&mut call.state.sender, waker, &mut self.woken);
        Ok(takes_more(call))
    }

    /// Sends one item of a stream, and says whether the window has room for another.
    #[inline]
    pub(crate) fn send(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        item: StreamItem,
    ) -> Result<bool, Status> {
        self.check_message(item.len())?;
        let item = match item {
            StreamItem::Message(message) => Item::new(Kind::Message, message, false),
            StreamItem::Batch(batch) => Item::new(Kind::Batch, Payload::join([batch]), false),
        };
        let call = self.calls.get(key).ok_or_else(call_over)?;
        call.state.send_window -= item.cost as isize;
        self.push(wire, key, item, None)?;
        Ok(self.calls.peek(key).is_some_and(|call| takes_more(call)))
    }

    /// Ends this side of a call: well, or with a status that is an error or carries trailers.
    pub(crate) fn end(&mut self, wire: &mut dyn Wire, key: Key, status: Option<&Status>) {
        let item = self.trailers_item(status);
        if let Err(failure) = self.push(wire, key, item, None)
            && self.side == Side::Server
            && self.calls.get(key).is_some_and(|call| !call.state.finished)
        {
            let item = self.trailers_item(Some(&failure));
            self.enqueue(key, item);
        }
    }

    /// Writes `item` if it fits one frame and nothing waits, and otherwise queues it.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        wire: &mut dyn Wire,
        key: Key,
        item: Item,
        timeout: Option<Duration>,
    ) -> Result<(), Status> {
        let clear = !self.has_backlog();
        let alone = item.last && self.calls.len() == 1;
        let state = &mut self.calls.get(key).ok_or_else(call_over)?.state;
        can_send(state, self.side)?;
        if clear
            && (state.opened || state.deadline.is_none())
            && let Some(id) = state.id
            && let Some(bytes) = item.as_frame(wire)
            && append_first(wire, state, item.header(id), timeout, bytes, alone)
        {
            self.on_written(key, item.last);
            return Ok(());
        }
        self.put_off(key, item)
    }

    #[inline(never)]
    fn put_off(&mut self, key: Key, item: Item) -> Result<(), Status> {
        if item.kind != Kind::Trailers {
            self.budget.charge(item.cost)?;
        }
        self.enqueue(key, item);
        Ok(())
    }

    /// Queues an item that has been charged for, or trailers, which are never refused.
    pub(super) fn enqueue(&mut self, key: Key, item: Item) {
        if let Some(call) = self.calls.get(key) {
            self.unsent += item.cost;
            call.state.finished |= item.last;
            call.outbox.push_back(item);
            self.schedule(key);
        }
    }

    /// Gives the call a turn if it has an id and something to send.
    pub(super) fn schedule(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && call.state.id.is_some()
            && !call.outbox.is_empty()
            && !std::mem::replace(&mut call.state.queued, true)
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
        let item = call.outbox.pop_front()?;
        if call.outbox.len() == MAX_QUEUED - 1 || item.kind == Kind::Batch {
            wake(&mut call.state.sender, &mut self.woken);
        }
        self.unsent -= item.cost;
        if item.kind != Kind::Trailers {
            self.budget.release(item.cost);
        }
        Some(item.last)
    }

    #[inline]
    fn on_written(&mut self, key: Key, last: bool) {
        if last && self.side == Side::Server {
            self.remove(key);
        } else if let Some(call) = self.calls.get(key) {
            call.state.finished |= last;
            call.state.launched |= last || call.state.sends_stream;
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
                if !wire.append(frame, &[]) {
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
            if let (Some(id), Some(item)) = (call.state.id, call.outbox.front_mut()) {
                let state = &mut call.state;
                let deadline = state.deadline.filter(|_| !state.opened);
                let timeout = deadline.map(|end| end.saturating_duration_since(clock()));
                let cost = item.cost;
                match item.step(wire, state, id, timeout, &mut self.control) {
                    Step::Full => return written > 0,
                    Step::Later => put_off += 1,
                    Step::Wrote(size) => (written, put_off) = (written + size + OVERHEAD, 0),
                    Step::Done => {
                        (written, put_off) = (written + cost.min(wire.max_frame()), 0);
                        let last = self.pop_item(key) == Some(true);
                        self.on_written(key, last);
                    }
                }
            }
            self.sending.pop_front();
            self.regions_turn = true;
            if let Some(call) = self.calls.get(key) {
                call.state.queued = false;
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

#[inline]
fn takes_more(call: &Call) -> bool {
    let batch_waits = (call.outbox.back()).is_some_and(|item| item.kind == Kind::Batch);
    call.state.send_window > 0 && call.outbox.len() < MAX_QUEUED && !batch_waits
}

#[inline]
fn can_send(state: &State, side: Side) -> Result<(), Status> {
    if state.failed || (side == Side::Client && state.ended) {
        return Err(state.status.clone().unwrap_or_else(call_over));
    }
    Ok(())
}

#[cold]
pub(crate) fn too_large(what: &str, size: usize, limit: usize) -> Status {
    Status::resource_exhausted(format!(
        "the {what} is {size} bytes, and the limit is {limit}; raise max_{what}_size on both sides"
    ))
}

#[inline]
fn append(wire: &mut dyn Wire, header: Header, body: &[u8]) -> bool {
    append_frame(wire, header, None, body, false)
}

/// `alone` says that no other call is there to share the packet.
#[inline]
pub(super) fn append_frame(
    wire: &mut dyn Wire,
    header: Header,
    timeout: Option<Duration>,
    body: &[u8],
    alone: bool,
) -> bool {
    header.prefix(timeout, body.len(), |prefix| match alone {
        true => wire.append_alone(prefix, body),
        false => wire.append(prefix, body),
    })
}

/// The payload's bytes, if they go as one frame.
#[inline]
pub(super) fn as_frame<'a>(payload: &'a Payload, wire: &dyn Wire) -> Option<&'a [u8]> {
    let fits = |len: usize| {
        len <= super::MIN_FRAME - MAX_PREFIX
            || (len <= wire.max_frame() - MAX_PREFIX && len < wire.lend_threshold())
    };
    payload.as_slice().filter(|bytes| fits(bytes.len()))
}

/// Appends the first frame of an item, which also opens the call if it is not open.
#[inline]
fn append_first(
    wire: &mut dyn Wire,
    state: &mut State,
    mut header: Header,
    mut timeout: Option<Duration>,
    body: &[u8],
    alone: bool,
) -> bool {
    if state.opened {
        timeout = None;
    } else {
        header.flags |= OPEN;
        header.method.set(state.method);
    }
    let written = append_frame(wire, header, timeout, body, alone);
    state.opened |= written;
    written
}

impl Item {
    #[inline]
    fn header(&self, id: u32) -> Header {
        Header::new(self.kind, if self.last { LAST } else { 0 }, id)
    }

    /// The item's bytes, if they go as one frame.
    #[inline]
    fn as_frame(&self, wire: &dyn Wire) -> Option<&[u8]> {
        match &self.content {
            Content::Unsent(payload) => as_frame(payload, wire),
            Content::Split { .. } => None,
        }
    }

    /// Writes the item's next frame.
    fn step(
        &mut self,
        wire: &mut dyn Wire,
        state: &mut State,
        id: u32,
        timeout: Option<Duration>,
        control: &mut VecDeque<Vec<u8>>,
    ) -> Step {
        if let Some(bytes) = self.as_frame(wire) {
            let written = append_first(wire, state, self.header(id), timeout, bytes, false);
            return if written { Step::Done } else { Step::Full };
        }
        let (parts, run) = match &mut self.content {
            Content::Split { parts, run } => (parts, run),
            Content::Unsent(payload) => {
                let header = Header::new(self.kind, SPLIT, id);
                let length = frame::length(payload.len());
                if !append_first(wire, state, header, timeout, &length, false) {
                    return Step::Full;
                }
                let parts = std::mem::take(payload).into_parts();
                self.content = Content::Split { parts, run: 0 };
                return Step::Wrote(0);
            }
        };
        let threshold = match self.kind {
            Kind::Message => wire.lend_threshold().max(super::receive::MIN_LOAN),
            _ => usize::MAX,
        };
        let ends = |len: usize| parts.len() == 1 && len == parts[0].len();
        let header =
            |kind, len| Header::new(kind, if self.last && ends(len) { LAST } else { 0 }, id);
        let part = &parts[0];
        let len = if *run > 0 {
            let len = part.len().min(wire.max_frame() - MAX_PREFIX);
            if !append(wire, header(Kind::Chunk, len), &part[..len]) {
                return Step::Full;
            }
            *run -= len;
            len
        } else {
            let lent = (part.len() >= threshold).then(|| wire.lend(part));
            match lent {
                Some(Lend::Later) => return Step::Later,
                Some(Lend::Lent(ticket)) => {
                    // A ticket must reach the peer even if the call is cancelled first.
                    let loan = Loan::new(part.len(), ticket);
                    control.push_back(header(Kind::Loan, part.len()).with_body(loan.as_bytes()));
                    part.len()
                }
                Some(Lend::Refused) | None => {
                    let small = parts.iter().skip(1).map(Bytes::len);
                    let len = part.len() + small.take_while(|len| *len < threshold).sum::<usize>();
                    if !append(wire, Header::new(Kind::Run, 0, id), &frame::length(len)) {
                        return Step::Full;
                    }
                    *run = len;
                    return Step::Wrote(0);
                }
            }
        };
        parts[0].advance(len);
        if parts[0].is_empty() {
            parts.pop_front();
        }
        if parts.is_empty() {
            Step::Done
        } else {
            Step::Wrote(len)
        }
    }
}
