//! Checks frames from the peer, and joins them into items.

use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;

use super::call::{Received, State};
use super::frame::{self, Frame, Header, Kind, LAST, Loan, OPEN, SPLIT, violation};
use super::{
    Key, OVERHEAD, Protocol, Side, StreamItem, Ticket, WINDOW, batch, call_over, fields, register,
    wake,
};
use crate::memory::{self, Payload};
use crate::types::{MetadataMap, Status};

/// Nothing smaller is lent, which bounds the parts of a message by its size.
pub(super) const MIN_LOAN: usize = 1024;

/// More control frames than this pile up only for a peer that sends and never reads.
const MAX_CONTROL: usize = 1 << 18;

/// What a decoded entry of metadata takes beyond its bytes on the wire.
const ENTRY_OVERHEAD: usize = 128;

/// A split item on its way in.
pub(super) struct Assembly {
    serial: u64,
    kind: Kind,
    /// A part that is being fetched is empty.
    parts: Vec<Bytes>,
    max_parts: usize,
    /// Bytes that no run or loan has covered.
    uncovered: usize,
    run: Vec<u8>,
    /// Bytes that the current run still lacks.
    lacking: usize,
    fetching: usize,
}

impl Assembly {
    /// Accounts for the next run or loan.
    fn cover(&mut self, len: usize) -> Result<(), Status> {
        let fits = (1..=self.uncovered).contains(&len) && self.parts.len() < self.max_parts;
        if !fits || self.lacking > 0 {
            return Err(violation("a part that does not fit its message"));
        }
        self.uncovered -= len;
        Ok(())
    }

    fn take_payload(&mut self) -> Payload {
        Payload::join(self.parts.drain(..))
    }
}

/// Where a buffer that the link is fetching belongs. It holds the buffer's charge on the budget,
/// because the link keeps the memory even if the call ends first.
pub(super) struct Fetch {
    key: Key,
    serial: u64,
    part: usize,
    pub(super) len: usize,
}

impl Protocol {
    /// Takes in a packet, and counts its frames other than heartbeats. An error ends the connection.
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        mut packet: &[u8],
        clock: impl Fn() -> Instant,
    ) -> Result<usize, Status> {
        let mut frames = 0;
        while !packet.is_empty() {
            let frame = Frame::parse(&mut packet)?;
            frames += usize::from(frame.header.kind != Kind::Heartbeat);
            if !self.on_unary(frame, &clock) {
                self.on_frame(frame, &clock)?;
            }
        }
        Ok(frames)
    }

    #[inline(never)]
    fn on_frame(&mut self, frame: Frame<'_>, clock: impl Fn() -> Instant) -> Result<(), Status> {
        match frame.header.kind {
            Kind::Heartbeat => {}
            Kind::Headers | Kind::Message | Kind::Trailers => {
                if frame.header.has(OPEN) && self.side == Side::Server {
                    self.on_open(frame, clock)?;
                }
                self.on_call_frame(frame)?;
            }
            Kind::Batch | Kind::Run | Kind::Chunk | Kind::Loan => self.on_call_frame(frame)?,
            _ => self.on_control(&frame)?,
        }
        if self.control.len() > MAX_CONTROL.saturating_add(self.limits.calls) {
            return Err(violation("frame after frame while it read nothing"));
        }
        Ok(())
    }

    #[inline(never)]
    fn on_control(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let number = self.call_ids.get(frame.header.call.get() as usize);
        let key = number.and_then(|number| number.call);
        match (frame.header.kind, self.side) {
            (Kind::Window, _) => {
                let bytes = frame.length()?;
                if let Some(call) = key.and_then(|key| self.calls.get(key)) {
                    let state = &mut call.state;
                    let window = state.send_window.saturating_add_unsigned(bytes);
                    if window > WINDOW as isize {
                        return Err(violation("more window than it was owed"));
                    }
                    state.send_window = window;
                    self.woken.extend(state.sender.take());
                }
            }
            (Kind::Cancel, Side::Server) => {
                if let Some(key) = key {
                    self.abort(key, Status::cancelled("the caller dropped the call"));
                }
            }
            (Kind::Bind, Side::Server) => self.on_bind(frame.body)?,
            (Kind::GoAway, Side::Client) => self.on_go_away(),
            (Kind::Expose | Kind::Revoke | Kind::Revoked | Kind::Action | Kind::Completion, _) => {
                self.on_region_frame(frame)?;
            }
            (Kind::Taken, _) => self.on_taken(frame)?,
            (Kind::Close, _) => {
                let reason = String::from_utf8_lossy(frame.body);
                let reason = format!("the peer closed the connection, saying: {reason}");
                return Err(Status::unavailable(reason));
            }
            (kind, _) => return Err(violation(format_args!("an unexpected {kind:?} frame"))),
        }
        Ok(())
    }

    fn on_call_frame(&mut self, frame: Frame<'_>) -> Result<(), Status> {
        let id = frame.header.call.get();
        let number = self.call_ids.get(id as usize).copied().unwrap_or_default();
        let known = number
            .call
            .and_then(|key| Some((key, &self.calls.get(key)?.state)));
        if self.side == Side::Client && !(number.in_use && known.is_none_or(|(_, s)| s.opened)) {
            return Err(violation("an answer to a call that was not made"));
        }
        match known {
            Some((key, state)) if !state.failed => {
                if state.ended {
                    return Err(violation("a frame after the end of its call"));
                }
                match frame.header.kind {
                    Kind::Run | Kind::Chunk | Kind::Loan => self.on_part(key, frame)?,
                    _ => self.on_item(key, frame)?,
                }
            }
            // This side ended the call while the frame was on its way.
            _ if frame.header.kind == Kind::Loan => {
                let loan: Loan = frame.fixed()?;
                let len = loan.len.get() as usize;
                self.loans.push_back((loan.ticket(), len, None));
            }
            _ => {}
        }
        if frame.header.has(LAST) && self.side == Side::Client {
            self.free_id(id);
        }
        Ok(())
    }

    /// Handles the first frame of an item.
    #[inline(always)]
    fn on_item(&mut self, key: Key, frame: Frame<'_>) -> Result<(), Status> {
        let kind = frame.header.kind;
        let split = frame.header.has(SPLIT);
        let len = if split {
            frame.length()?
        } else {
            frame.body.len()
        };
        let limit = match kind {
            Kind::Message => self.limits.message,
            Kind::Batch => self.limits.message.min(batch::MAX_SIZE),
            _ => self.limits.metadata,
        };
        if len > limit {
            return Err(violation(format_args!(
                "{len} bytes where the limit is {limit}"
            )));
        }
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let state = &mut call.state;
        // Trailers may cut a split item short.
        if state.assembly.take().is_some() && kind != Kind::Trailers {
            return Err(violation("an item inside another"));
        }
        let cost = len.saturating_add(OVERHEAD);
        check_order(state, kind, cost)?;
        if let Err(status) = self.budget.charge(cost) {
            self.fail(key, status);
            return Ok(());
        }
        state.charged += cost;
        if !split {
            self.bytes_copied += len as u64;
            let payload = Received::Whole(Payload::copy_from_slice(frame.body));
            return self.deliver(key, kind, payload, frame.header.has(LAST));
        }
        if frame.header.has(LAST) {
            return Err(violation("an end in the middle of a message"));
        }
        self.serial += 1;
        state.assembly = Some(Box::new(Assembly {
            serial: self.serial,
            kind,
            parts: Vec::new(),
            max_parts: 2 * (len / MIN_LOAN) + 1,
            uncovered: len,
            run: Vec::new(),
            lacking: 0,
            fetching: 0,
        }));
        Ok(())
    }

    /// Handles a run, chunk or loan.
    fn on_part(&mut self, key: Key, frame: Frame<'_>) -> Result<(), Status> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let state = &mut call.state;
        let assembly = state.assembly.take();
        let mut item = assembly.ok_or_else(|| violation("a part of no message"))?;
        match frame.header.kind {
            Kind::Run => {
                item.lacking = frame
                    .length()
                    .and_then(|len| item.cover(len).map(|()| len))?;
                match memory::reserve(item.lacking) {
                    Ok(run) => item.run = run,
                    Err(status) => {
                        self.fail(key, status);
                        return Ok(());
                    }
                }
            }
            Kind::Chunk if (1..=item.lacking).contains(&frame.body.len()) => {
                item.run.extend_from_slice(frame.body);
                item.lacking -= frame.body.len();
                self.bytes_copied += frame.body.len() as u64;
                if item.lacking == 0 {
                    item.parts.push(std::mem::take(&mut item.run).into());
                }
            }
            Kind::Loan if item.kind == Kind::Message => {
                let loan: Loan = frame.fixed()?;
                let len = usize::try_from(loan.len.get()).unwrap_or(usize::MAX);
                if len < MIN_LOAN {
                    return Err(violation("a loan that is too small"));
                }
                item.cover(len)?;
                self.serial += 1;
                let fetch = Fetch {
                    key,
                    serial: item.serial,
                    part: item.parts.len(),
                    len,
                };
                self.fetches.insert(self.serial, fetch);
                self.loans
                    .push_back((loan.ticket(), len, Some(self.serial)));
                state.charged -= len;
                item.parts.push(Bytes::new());
                item.fetching += 1;
            }
            _ => return Err(violation("a part that does not fit its message")),
        }
        let last = frame.header.has(LAST);
        if item.uncovered > 0 || item.lacking > 0 {
            if last {
                return Err(violation("an end in the middle of a message"));
            }
            state.assembly = Some(item);
            return Ok(());
        }
        let kind = item.kind;
        let content = match item.fetching {
            0 => Received::Whole(item.take_payload()),
            _ => {
                state.fetching += 1;
                Received::Fetching(item)
            }
        };
        self.deliver(key, kind, content, last)
    }

    /// Hands over an item whose frames have all arrived.
    #[inline(always)]
    fn deliver(&mut self, key: Key, kind: Kind, item: Received, last: bool) -> Result<(), Status> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let state = &mut call.state;
        match (kind, item) {
            (Kind::Headers, Received::Whole(payload)) => {
                state.headers = Some(fields::decode_metadata(payload)?);
            }
            (Kind::Trailers, _) if !last => {
                return Err(violation("trailers that are not the last frame"));
            }
            (Kind::Trailers, Received::Whole(payload)) => {
                if !payload.is_empty() {
                    state.status = Some(fields::decode_status(payload)?);
                }
            }
            (Kind::Batch, Received::Whole(payload)) => {
                call.inbox
                    .push_back(Received::Batch(batch::check(payload)?));
            }
            (_, message) => call.inbox.push_back(message),
        }
        if matches!(kind, Kind::Headers | Kind::Trailers) {
            let metadata = match kind {
                Kind::Headers => state.headers.as_ref(),
                _ => state.status.as_ref().map(Status::metadata),
            };
            let cost = ENTRY_OVERHEAD * metadata.map_or(0, MetadataMap::len);
            if let Err(status) = self.budget.charge(cost) {
                state.headers = None;
                self.fail(key, status);
                return Ok(());
            }
            state.charged += cost;
        }
        state.ended = last;
        self.notify(key);
        Ok(())
    }

    #[inline]
    fn notify(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key) {
            wake(&mut call.state.receiver, &mut self.woken);
        }
        if self.side == Side::Server {
            self.accept_if_ready(key);
        }
    }

    /// Whether [`Protocol::next_loan`] or [`Protocol::next_command`] has anything.
    #[inline]
    pub(crate) fn has_pending_operations(&self) -> bool {
        !self.loans.is_empty() || self.regions.has_commands()
    }

    /// The next loan for the link to fetch under a token, or to decline.
    #[inline]
    pub(crate) fn next_loan(&mut self) -> Option<(Ticket, usize, Option<u64>)> {
        self.loans.pop_front()
    }

    /// Takes in a buffer that the link has fetched.
    pub(crate) fn fetched(&mut self, token: u64, buffer: Bytes) {
        let Some(fetch) = self.fetches.remove(&token) else {
            return;
        };
        let Some(call) = self.calls.get(fetch.key) else {
            return self.budget.release(fetch.len);
        };
        call.state.charged += fetch.len;
        let mut buffer = Some(buffer);
        let mut place = |item: &mut Assembly| {
            let buffer = buffer.take_if(|_| item.serial == fetch.serial)?;
            item.parts[fetch.part] = buffer;
            item.fetching -= 1;
            Some(item.fetching)
        };
        call.state.assembly.as_deref_mut().and_then(&mut place);
        for message in &mut call.inbox {
            if let Received::Fetching(item) = message
                && place(item) == Some(0)
            {
                *message = Received::Whole(item.take_payload());
                call.state.fetching -= 1;
                return self.notify(fetch.key);
            }
        }
    }

    /// The next item of a stream, as `Stream::poll_next` gives it, if it is here.
    #[inline]
    pub(crate) fn take_message(&mut self, key: Key) -> Option<Option<Result<StreamItem, Status>>> {
        let Some(call) = self.calls.get(key) else {
            return Some(Some(Err(call_over())));
        };
        let state = &mut call.state;
        let item = match call.inbox.pop_front() {
            Some(Received::Whole(message)) => StreamItem::Message(message),
            Some(Received::Batch(messages)) => StreamItem::Batch(messages),
            Some(fetching) => {
                call.inbox.push_front(fetching);
                return None;
            }
            None => return state.ended.then(|| state.status.clone().map(Err)),
        };
        let cost = item.len() + OVERHEAD;
        state.charged -= cost;
        self.budget.release(cost);
        state.owed += cost;
        if let Some(id) = state
            .id
            .filter(|_| state.owed >= WINDOW / 4 && !state.ended)
        {
            let owed = std::mem::take(&mut state.owed);
            state.receive_window += owed as isize;
            let frame = Header::new(Kind::Window, 0, id).with_body(&frame::length(owed));
            self.control.push_back(frame);
        }
        Some(Some(Ok(item)))
    }

    /// Wakes `waker` when there may be something to take from `key`.
    #[inline]
    pub(crate) fn wait(&mut self, key: Key, waker: &Waker) {
        if let Some(call) = self.calls.peek(key) {
            register(&mut call.state.receiver, waker, &mut self.woken);
        }
    }
}

/// Checks that an item of this kind and cost may come now, and notes that it has.
#[inline]
fn check_order(state: &mut State, kind: Kind, cost: usize) -> Result<(), Status> {
    let first = !std::mem::replace(&mut state.heard, true);
    if kind == Kind::Headers && !first {
        return Err(violation("metadata in the middle of a call"));
    }
    if matches!(kind, Kind::Message | Kind::Batch) {
        let several = std::mem::replace(&mut state.heard_message, true) || kind == Kind::Batch;
        if several && !state.receives_stream {
            return Err(violation("a second message where one was expected"));
        }
        if state.receive_window <= 0 {
            return Err(violation("more than its stream's window allows"));
        }
        state.receive_window = state.receive_window.saturating_sub_unsigned(cost);
    }
    Ok(())
}
