//! Checks frames from the peer, and hands their items over.

use std::task::Waker;
use std::time::Instant;

use super::call::{Ask, Call, Received, State};
use super::credit::Credit;
use super::frame::{Frame, Kind, LAST, Loan, MAX_INDEXES, OPEN, SPLIT, violation};
use super::send::window_for;
use super::window::MAX_WINDOW;
use super::{
    ENTRY_OVERHEAD, Key, OVERHEAD, Protocol, Side, StreamItem, batch, call_over, fields, register,
    wake,
};
use crate::memory::Payload;
use crate::types::Status;

/// More control frames than this pile up only for a peer that sends and never reads.
const MAX_CONTROL: usize = 1 << 18;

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
            match frame.header.kind {
                Kind::Heartbeat => continue,
                Kind::Headers | Kind::Message | Kind::Trailers | Kind::Batch | Kind::Ask => {
                    if frame.header.has(OPEN) && self.side == Side::Server {
                        self.on_open(&frame, &clock)?;
                    }
                    match frame.header.kind {
                        Kind::Ask => self.on_call_frame(&frame, Self::on_ask)?,
                        _ => self.on_call_frame(&frame, Self::on_item)?,
                    }
                }
                Kind::Run | Kind::Chunk | Kind::Loan => {
                    self.on_call_frame(&frame, Self::on_part)?
                }
                _ => self.on_control(&frame)?,
            }
            frames += 1;
        }
        if self.control.len() > MAX_CONTROL.saturating_add(self.limits.calls) {
            return Err(violation("frame after frame while it read nothing"));
        }
        Ok(frames)
    }

    #[inline(never)]
    fn on_control(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let number = self.call_ids.get(frame.header.call.get() as usize);
        let key = number.and_then(|number| number.call);
        match (frame.header.kind, self.side) {
            (Kind::Window, _) => {
                let bytes = frame.length()?;
                if let Some(key) = key {
                    self.on_window(key, bytes)?;
                }
                self.on_grant(frame.header.call.get() as usize);
            }
            (Kind::Credit, _) => self.on_credit(frame.length()?)?,
            (Kind::Cancel, Side::Server) => key.into_iter().for_each(|key| self.on_cancel(key)),
            (Kind::Define, _) => self.received_metadata.define(frame)?,
            (Kind::Bind, Side::Server) => self.on_bind(frame.body)?,
            (Kind::GoAway, Side::Client) => self.on_go_away(frame.header.has(LAST)),
            (Kind::GoAway, Side::Server) => self.on_leaving(),
            (Kind::Release, Side::Client) => self.on_release(frame)?,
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

    fn on_window(&mut self, key: Key, bytes: usize) -> Result<(), Status> {
        if let Some(call) = self.calls.get(key) {
            let queues = call.queues();
            let window = queues.send_window.checked_add(bytes);
            let window = window.filter(|window| *window < usize::MAX / 2);
            queues.send_window =
                window.ok_or_else(|| violation("more window than there can be"))?;
            queues.is_asking = false;
            wake(&mut call.sender, &mut self.woken);
            self.schedule(key);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_ask(&mut self, key: Key, frame: &Frame<'_>) -> Result<(), Status> {
        // Metadata costs the most when its entries are as short as can be.
        let metadata = self.limits.metadata.saturating_mul(ENTRY_OVERHEAD / 4);
        let limit = self.limits.message.saturating_add(metadata);
        let (wanted, limit) = (frame.length()?, limit.min(usize::MAX / 8) + MAX_WINDOW / 64);
        let is_stream = |call: &mut Call| {
            call.state.receives_stream && !matches!(call.state.ask, Ask::Waiting(_))
        };
        if wanted > limit {
            return Err(violation(format_args!(
                "a request for {wanted} bytes where the limit is {limit}"
            )));
        } else if frame.header.has(OPEN) && self.side == Side::Server {
            return self.on_ask_to_open(key, wanted);
        } else if frame.header.has(LAST) || !self.calls.get(key).is_some_and(is_stream) {
            return Err(violation("a request for window where there is no stream"));
        }
        self.on_ask_for_window(key, wanted);
        Ok(())
    }

    /// Gives a frame to `take`, unless this side has ended its call.
    #[inline(always)]
    fn on_call_frame(
        &mut self,
        frame: &Frame<'_>,
        take: impl FnOnce(&mut Self, Key, &Frame<'_>) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let id = frame.header.call.get();
        let number = self.call_ids.get(id as usize);
        let known = (number.and_then(|it| it.call))
            .and_then(|key| Some((key, &self.calls.get(key)?.state)));
        let in_use = number.is_some_and(|it| it.lease.is_some());
        if self.side == Side::Client && !(in_use && known.is_none_or(|(_, s)| s.opened)) {
            return Err(violation("an answer to a call that was not made"));
        }
        match known {
            Some((key, state)) if !state.failed => {
                if state.ended {
                    return Err(violation("a frame after the end of its call"));
                }
                take(self, key, frame)?;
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
    fn on_item(&mut self, key: Key, frame: &Frame<'_>) -> Result<(), Status> {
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
        let mut cost = len.saturating_add(OVERHEAD);
        check_order(call, frame)?;
        if !frame.indexes.is_empty() {
            let (metadata, size) = self.received_metadata.decode(frame.indexes)?;
            if size > self.limits.metadata || frame.indexes.len() > MAX_INDEXES {
                return Err(violation("more metadata than the limit"));
            }
            cost = cost.saturating_add(size + ENTRY_OVERHEAD * frame.indexes.len());
            call.headers = Some(metadata);
        }
        pay(call, &mut self.credit, self.side, kind, cost)?;
        if split {
            return self.begin_assembly(key, frame, len);
        }
        self.bytes_copied += len as u64;
        let (payload, last) = (Payload::copy_from_slice(frame.body), frame.header.has(LAST));
        if kind != Kind::Message {
            return self.deliver(key, kind, Received::Whole(payload), last);
        }
        call.keep(Received::Whole(payload));
        call.state.ended = last;
        self.notify(key);
        Ok(())
    }

    /// Wakes a call's receiver. On a server, it queues the call for its handler once a stream's
    /// headers, or the whole of a single request, are here.
    #[inline(always)]
    pub(super) fn notify(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        wake(&mut call.receiver, &mut self.woken);
        if self.side == Side::Client {
            return;
        }
        let is_promised = call.state.is_promised;
        let is_request = (call.state.receives_stream || call.is_complete())
            && !std::mem::replace(&mut call.state.accepted, true);
        if is_request {
            self.calls.enqueue(&mut self.server.accepted, key, ());
            if self.one_way.is_leaving {
                self.release_early(key);
            }
        }
        if is_promised {
            self.on_promised_item(key, is_request);
        }
    }

    /// Hands over an item whose frames have all arrived.
    #[inline(never)]
    pub(super) fn deliver(
        &mut self,
        key: Key,
        kind: Kind,
        item: Received,
        last: bool,
    ) -> Result<(), Status> {
        match (item, self.calls.get(key)) {
            (Received::Whole(payload), _) if kind != Kind::Message => {
                self.decode_item(key, kind, payload, last)?;
            }
            (message, Some(call)) => call.keep(message),
            (_, None) => {}
        }
        if let Some(call) = self.calls.get(key).filter(|call| !call.state.failed) {
            call.state.ended = last;
            self.notify(key);
        }
        Ok(())
    }

    /// Takes in headers or trailers, or checks a batch and gives it back.
    #[inline(never)]
    fn decode_item(
        &mut self,
        key: Key,
        kind: Kind,
        payload: Payload,
        last: bool,
    ) -> Result<(), Status> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let entries = match kind {
            Kind::Batch => {
                call.keep(Received::Batch(batch::check(payload)?));
                return Ok(());
            }
            Kind::Headers => call.headers.insert(fields::decode_metadata(payload)?).len(),
            _ if !last => return Err(violation("trailers that are not the last frame")),
            _ if payload.is_empty() => 0,
            _ => (call
                .status
                .insert(fields::decode_status(payload)?)
                .metadata())
            .len(),
        };
        match entries {
            0 => Ok(()),
            _ => pay(
                call,
                &mut self.credit,
                self.side,
                Kind::Headers,
                ENTRY_OVERHEAD * entries,
            ),
        }
    }

    /// The next item of a stream, as `Stream::poll_next` gives it, if it is here.
    #[inline]
    pub(crate) fn take_message(&mut self, key: Key) -> Option<Option<Result<StreamItem, Status>>> {
        let Some(call) = self.calls.get(key) else {
            return Some(Some(Err(call_over())));
        };
        let (state, queues) = (&mut call.state, call.queues.get_or_insert_default());
        let only = call.message.take().map(Received::Whole);
        state.is_being_read = true;
        let item = match only.or_else(|| queues.inbox.pop_front()) {
            Some(Received::Whole(message)) => StreamItem::Message(message),
            Some(Received::Batch(messages)) => StreamItem::Batch(messages),
            Some(fetching) => {
                queues.inbox.push_front(fetching);
                return None;
            }
            None if state.ended => return Some(call.status.clone().map(Err)),
            None => {
                if queues.window.is_due() && queues.assembly.is_none() {
                    self.open_window(key, true);
                }
                return None;
            }
        };
        let is_repaid = queues.window.taken(item.len() + OVERHEAD);
        let is_due = queues.window.is_due();
        if is_repaid {
            self.forget_promise(key);
        }
        if is_due {
            self.open_window(key, false);
        }
        Some(Some(Ok(item)))
    }

    /// Wakes `waker` when there may be something to take from `key`.
    #[inline]
    pub(crate) fn wait(&mut self, key: Key, waker: &Waker) {
        if let Some(call) = self.calls.get(key) {
            register(&mut call.receiver, waker, &mut self.woken);
        }
    }
}

/// Takes the `cost` of an item from the window or the credit that the peer had for it.
#[inline(always)]
fn pay(
    call: &mut Call,
    credit: &mut Credit,
    side: Side,
    kind: Kind,
    cost: usize,
) -> Result<(), Status> {
    let state = &mut call.state;
    if side == Side::Server && state.ask == Ask::None && !state.receives_stream {
        return spend(state, credit, cost);
    }
    match state.receives_stream || side == Side::Server {
        true => pay_from_window(call, credit, side, kind, cost),
        false => Ok(()),
    }
}

#[inline]
fn spend(state: &mut State, credit: &mut Credit, weight: usize) -> Result<(), Status> {
    if weight > credit.left() {
        return Err(violation("more than its credit allows"));
    }
    state.charged += weight;
    credit.spend(weight);
    Ok(())
}

#[inline(never)]
fn pay_from_window(
    call: &mut Call,
    credit: &mut Credit,
    side: Side,
    kind: Kind,
    mut cost: usize,
) -> Result<(), Status> {
    let (state, window) = (
        &mut call.state,
        &mut call.queues.get_or_insert_default().window,
    );
    if side == Side::Server && state.ask == Ask::None && !state.accepted {
        // The weight of a stream is its headers and its first window.
        let first = if state.charged == 0 { window.size } else { 0 };
        let headers = if kind == Kind::Headers {
            std::mem::take(&mut cost)
        } else {
            0
        };
        window.left += first;
        spend(state, credit, headers.saturating_add(first))?;
    }
    let cost = window_for(side.other(), true, kind, cost);
    let left = window.left.checked_sub(cost);
    window.left = left.ok_or_else(|| violation("more than its window allows"))?;
    Ok(())
}

/// Checks that the item that `frame` begins may come now, and notes that it has.
#[inline(always)]
fn check_order(call: &mut Call, frame: &Frame<'_>) -> Result<(), Status> {
    let (kind, state) = (frame.header.kind, &mut call.state);
    // Trailers may cut a split item short.
    let assembly = (call.queues.as_mut()).and_then(|queues| queues.assembly.take());
    if assembly.is_some() && kind != Kind::Trailers {
        return Err(violation("an item inside another"));
    }
    let first = !std::mem::replace(&mut state.heard, true);
    if !first && (kind == Kind::Headers || !frame.indexes.is_empty()) {
        return Err(violation("metadata in the middle of a call"));
    }
    if !matches!(kind, Kind::Message | Kind::Batch) {
        return Ok(());
    }
    let several = std::mem::replace(&mut state.heard_message, true) || kind == Kind::Batch;
    if several && !state.receives_stream {
        return Err(violation("a second message where one was expected"));
    }
    Ok(())
}
