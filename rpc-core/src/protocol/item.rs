//! Writes one item as frames: whole if it is small, and otherwise as runs of chunks and as loans.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use zerocopy::IntoBytes;

use super::call::State;
use super::frame::{self, Header, Kind, LAST, Loan, MAX_PREFIX, OPEN, SPLIT};
use super::metadata_table::Encoder;
use super::{ENTRY_OVERHEAD, Lend, OVERHEAD, Wire};
use crate::memory::Payload;
use crate::memory::budget::Charge;
use crate::types::MetadataMap;

pub(super) struct Item {
    pub(super) kind: Kind,
    pub(super) last: bool,
    pub(super) cost: usize,
    /// What it has yet to take of its call's window.
    pub(super) window: usize,
    /// On a server, its memory, which the parts that are lent share.
    pub(super) charge: Option<Arc<Charge>>,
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
    /// `entries` counts its metadata.
    #[inline]
    pub(super) fn new(kind: Kind, payload: Payload, last: bool, entries: usize) -> Self {
        Self {
            kind,
            last,
            cost: payload.len() + OVERHEAD + ENTRY_OVERHEAD * entries,
            window: 0,
            charge: None,
            content: Content::Unsent(payload),
        }
    }

    /// Opens a call by asking for its weight.
    pub(super) fn ask(weight: usize) -> Self {
        let body = Payload::copy_from_slice(&frame::length(weight));
        Self::new(Kind::Ask, body, false, 0)
    }

    pub(super) fn cost(&self) -> usize {
        self.cost
    }
}

/// A buffer that counts as unsent for as long as a link has it.
struct Charged(Bytes, #[expect(dead_code)] Arc<Charge>);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The outcome of trying to write an item's next frame.
pub(super) enum Step {
    /// The item has gone.
    Done,
    /// A frame of this size has gone, and more follow.
    Wrote(usize),
    /// The link has no room.
    Full,
    /// The link takes no loan now, but may take other calls' frames.
    Later,
    /// The item waits for window.
    Blocked,
}

#[inline]
pub(super) fn append(wire: &mut dyn Wire, header: Header, body: &[u8]) -> bool {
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
        let named = match self.metadata.is_empty() {
            true => Some(&[][..]),
            false => encoder.encode(wire, self.metadata, max_metadata),
        };
        let Some(indexes) = named else {
            return false;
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
        header.depth = state.depth;
    }
    let written = header.prefix_with(timeout, indexes, body.len(), append);
    state.opened |= written;
    written
}

impl Item {
    /// Writes the item's next frame.
    pub(super) fn step(
        &mut self,
        wire: &mut dyn Wire,
        state: &mut State,
        id: u32,
        timeout: Option<Duration>,
        control: &mut VecDeque<Payload>,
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
                let mut parts = std::mem::take(payload).into_parts();
                if let Some(charge) = self.charge.as_ref().filter(|_| !wire.charges_for_loans()) {
                    for part in (parts.iter_mut()).filter(|it| it.len() >= wire.lend_threshold()) {
                        *part = Bytes::from_owner(Charged(std::mem::take(part), charge.clone()));
                    }
                }
                self.content = Content::Split { parts, run: 0 };
                return Step::Wrote(0);
            }
        };
        let threshold = match self.kind {
            Kind::Message => wire.lend_threshold().max(super::assembly::MIN_LOAN),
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
                    control.push_back(header(Kind::Loan, part.len()).to_payload(loan.as_bytes()));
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
