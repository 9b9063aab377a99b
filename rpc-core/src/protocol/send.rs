//! Turns items into frames: at once if the link has room, and otherwise in turns.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use zerocopy::IntoBytes;

use super::call::{Call, Queues, State};
use super::frame::{self, Header, Kind, LAST, Loan, MAX_PREFIX, OPEN, SPLIT};
use super::metadata_table::Encoder;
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

    /// Whether a stream's window lets it send, or why its call is over. Either way `waker` is
    /// woken when that changes.
    pub(crate) fn watch(&mut self, key: Key, waker: &Waker) -> Result<bool, Status> {
        let call = self.calls.get(key).ok_or_else(call_over)?;
        can_send(call, self.side)?;
        register(&mut call.sender, waker, &mut self.woken);
        Ok(call.queues.as_deref().is_none_or(Queues::take_more))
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
        let (kind, payload) = match item {
            StreamItem::Message(message) => (Kind::Message, message),
            StreamItem::Batch(batch) => (Kind::Batch, batch),
        };
        let call = self.calls.get(key).ok_or_else(call_over)?;
        call.queues().send_window -= (payload.len() + OVERHEAD) as isize;
        self.push(wire, key, (kind, false), &MetadataMap::new(), payload)?;
        Ok((self.calls.get(key)).is_some_and(|call| call.queues().take_more()))
    }

    /// Ends this side of a call: well, or with a status that is an error or carries trailers.
    pub(crate) fn end(&mut self, wire: &mut dyn Wire, key: Key, status: Option<&Status>) {
        let trailers = self.trailers(status);
        if let Err(failure) = self.push(
            wire,
            key,
            (Kind::Trailers, true),
            &MetadataMap::new(),
            trailers,
        ) && self.side == Side::Server
            && self.calls.get(key).is_some_and(|call| !call.state.finished)
        {
            self.enqueue_trailers(key, &failure);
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
        can_send(call, self.side)?;
        let whole = Whole {
            kind,
            last,
            metadata,
            payload: &payload,
            timeout: None,
            alone,
        };
        let encoder = &mut self.sent_metadata;
        if clear && whole.write(wire, &mut call.state, encoder, self.limits.metadata) {
            self.on_written(key, last);
            return Ok(());
        }
        self.put_off(key, metadata, Item::new(kind, payload, last))
    }

    #[inline(never)]
    fn put_off(&mut self, key: Key, metadata: &MetadataMap, item: Item) -> Result<(), Status> {
        let headers = (!metadata.is_empty()).then(|| self.headers(metadata));
        let headers = headers
            .transpose()?
            .map(|it| Item::new(Kind::Headers, it, false));
        (headers.into_iter().chain([item])).try_for_each(|item| self.enqueue(key, item))
    }

    pub(super) fn enqueue_trailers(&mut self, key: Key, status: &Status) {
        let trailers = Item::new(Kind::Trailers, self.trailers(Some(status)), true);
        self.enqueue(key, trailers).expect("trailers are free");
    }

    /// Charges for an item, unless it is trailers, and queues it.
    pub(super) fn enqueue(&mut self, key: Key, item: Item) -> Result<(), Status> {
        if let Some(call) = self.calls.get(key) {
            if item.kind != Kind::Trailers {
                self.budget.charge(item.cost)?;
            }
            self.unsent += item.cost;
            call.state.finished |= item.last;
            call.queues().outbox.push_back(item);
            self.schedule(key);
        }
        Ok(())
    }

    /// Gives the call a turn if it has an id and something to send.
    pub(super) fn schedule(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && call.state.id.is_some()
            && let Some(queues) = &mut call.queues
            && !queues.outbox.is_empty()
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
        let outbox = &mut call.queues.as_mut()?.outbox;
        let item = outbox.pop_front()?;
        if outbox.len() == MAX_QUEUED - 1 || item.kind == Kind::Batch {
            wake(&mut call.sender, &mut self.woken);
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
            call.state.note_written(last);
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
            let (state, queues) = (&mut call.state, call.queues.get_or_insert_default());
            if let (Some(id), Some(item)) = (state.id, queues.outbox.front_mut()) {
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
    #[inline]
    fn take_more(&self) -> bool {
        let batch_waits = (self.outbox.back()).is_some_and(|item| item.kind == Kind::Batch);
        self.send_window > 0 && self.outbox.len() < MAX_QUEUED && !batch_waits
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

#[inline]
fn append(wire: &mut dyn Wire, header: Header, body: &[u8]) -> bool {
    header.prefix(body.len(), |prefix| wire.append(prefix, body))
}

/// The payload's bytes, if they go as one frame.
#[inline]
fn as_frame<'a>(payload: &'a Payload, wire: &dyn Wire) -> Option<&'a [u8]> {
    let fits = |len: usize| {
        len <= super::MIN_FRAME - MAX_PREFIX
            || (len <= wire.max_frame() - MAX_PREFIX && len < wire.lend_threshold())
    };
    payload.as_slice().filter(|bytes| fits(bytes.len()))
}

/// An item that may go as one frame, with its metadata named in that frame.
pub(super) struct Whole<'a> {
    pub(super) kind: Kind,
    pub(super) last: bool,
    pub(super) metadata: &'a MetadataMap,
    pub(super) payload: &'a Payload,
    pub(super) timeout: Option<Duration>,
    /// No other call is there to share the packet.
    pub(super) alone: bool,
}

impl Whole<'_> {
    /// Says whether it fitted, and the link had room. Nothing may be waiting ahead of it.
    #[inline(always)]
    pub(super) fn write(
        &self,
        wire: &mut dyn Wire,
        state: &mut State,
        encoder: &mut Encoder,
        max_metadata: usize,
    ) -> bool {
        let (Some(id), Some(body)) = (state.id, as_frame(self.payload, wire)) else {
            return false;
        };
        let named =
            (!self.metadata.is_empty()).then(|| encoder.encode(wire, self.metadata, max_metadata));
        let indexes = match &named {
            None => &[],
            Some(Some(indexes)) => indexes.as_slice(),
            Some(None) => return false,
        };
        let header = Header::new(self.kind, if self.last { LAST } else { 0 }, id);
        append_first(
            state,
            header,
            self.timeout,
            indexes,
            body,
            |prefix| match self.alone {
                true => wire.append_alone(prefix, body),
                false => wire.append(prefix, body),
            },
        )
    }
}

/// Has `append` write the first frame of an item, which also opens the call if it is not open.
#[inline(always)]
fn append_first(
    state: &mut State,
    mut header: Header,
    timeout: Option<Duration>,
    indexes: &[u8],
    body: &[u8],
    append: impl FnOnce(&[u8]) -> bool,
) -> bool {
    if !state.opened {
        header.flags |= OPEN;
        header.method.set(state.method);
    }
    let written = header.prefix_with(timeout, indexes, body.len(), append);
    state.opened |= written;
    written
}

impl Item {
    /// Writes the item's next frame.
    fn step(
        &mut self,
        wire: &mut dyn Wire,
        state: &mut State,
        id: u32,
        timeout: Option<Duration>,
        control: &mut VecDeque<Vec<u8>>,
    ) -> Step {
        let (parts, run) = match &mut self.content {
            Content::Split { parts, run } => (parts, run),
            Content::Unsent(payload) => {
                let (whole, length) = (as_frame(payload, wire), frame::length(payload.len()));
                let (flags, body) = match whole {
                    Some(bytes) => (if self.last { LAST } else { 0 }, bytes),
                    None => (SPLIT, &length[..]),
                };
                let header = Header::new(self.kind, flags, id);
                let append = |prefix: &[u8]| wire.append(prefix, body);
                if !append_first(state, header, timeout, &[], body, append) {
                    return Step::Full;
                } else if whole.is_some() {
                    return Step::Done;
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
