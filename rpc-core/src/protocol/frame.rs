//! The layout of frames, which rpc-core/WIRE.md describes.

use std::time::{Duration, Instant};

use bytes::BufMut;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::Ticket;
use crate::memory::{Payload, PayloadWriter};
use crate::sys::clock;
use crate::types::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub(super) enum Kind {
    /// An item: the metadata that opens one side of a call.
    Headers = 1,
    /// An item: one message.
    Message = 2,
    /// An item: the status that ends one side of a call.
    Trailers = 3,
    /// The length of the next stretch of a split item that comes in chunks.
    Run = 4,
    /// Bytes of the current run.
    Chunk = 5,
    /// The next stretch of a split message, for the link to fetch.
    Loan = 6,
    /// Bytes that the other side of a stream may send again.
    Window = 7,
    /// The client no longer wants the call.
    Cancel = 8,
    /// Gives a method its number.
    Bind = 9,
    /// Shows that the sender is alive.
    Heartbeat = 10,
    /// The server takes no new calls, or the client makes none.
    GoAway = 11,
    /// Why the sender is closing the connection.
    Close = 12,
    /// Announces a region. In this and the next four, `call` is the region's number.
    Expose = 13,
    /// The owner wants a region back.
    Revoke = 14,
    /// Nothing acts on the region any more.
    Revoked = 15,
    /// Part of an action on a region, where the link has no one-sided access.
    Action = 16,
    /// The answer to the oldest such frame.
    Completion = 17,
    /// An item: several small messages of a stream.
    Batch = 18,
    /// The owner of the region numbered `call` has taken some more of its notifications.
    Taken = 19,
    /// Puts an entry in the table of metadata, at the index in `call`.
    Define = 20,
    /// The window that the sender needs in order to go on. It may open a call.
    Ask = 21,
    /// Credit that a server gives, or a client gives back.
    Credit = 22,
    /// The ids of one-way calls, which the client may use again.
    Release = 23,
}

/// The first frame of a call. Its `method` field is set.
pub(super) const OPEN: u8 = 1;
/// The body starts with the nanoseconds that the call has left.
pub(super) const DEADLINE: u8 = 2;
/// The sender's last frame with an item of this call.
pub(super) const LAST: u8 = 4;
/// The body is only the item's length. Runs and loans follow.
pub(super) const SPLIT: u8 = 8;

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) flags: u8,
    pub(super) method: U16,
    pub(super) call: U32,
    /// The length of the body.
    len: U16,
    /// The entries of the metadata table that the body names, after any deadline.
    indexes: u8,
    /// With [`OPEN`], the handlers that wait for the call.
    pub(super) depth: u8,
}

/// What stands before the body of a frame with no deadline.
pub(crate) const HEADER: usize = size_of::<Header>();

/// The most entries of metadata that one frame names.
pub(super) const MAX_INDEXES: usize = 16;

/// The most that stands before an item's bytes in a frame.
pub(super) const MAX_PREFIX: usize = HEADER + size_of::<U64>() + MAX_INDEXES;

impl Header {
    #[inline]
    pub(super) fn new(kind: Kind, flags: u8, call: u32) -> Self {
        Self {
            kind,
            flags,
            method: U16::ZERO,
            call: call.into(),
            len: U16::ZERO,
            indexes: 0,
            depth: 0,
        }
    }

    #[inline]
    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Gives `write` the bytes that go before a body of `len` bytes.
    #[inline]
    pub(super) fn prefix<T>(mut self, len: usize, write: impl FnOnce(&[u8]) -> T) -> T {
        self.len.set(len as u16);
        // A link copies it in words, which would stall on fields that were stored one by one.
        let (first, rest) = self.as_bytes().split_at(8);
        let words = [first, rest].map(|word| {
            word.iter()
                .rfold(0, |all, byte| all << 8 | u64::from(*byte))
        });
        write(&words.map(u64::to_le).as_bytes()[..HEADER])
    }

    /// The same for an item's first frame, which may carry a deadline and metadata.
    #[inline(always)]
    pub(super) fn prefix_with<T>(
        mut self,
        timeout: Option<Duration>,
        indexes: &[u8],
        len: usize,
        write: impl FnOnce(&[u8]) -> T,
    ) -> T {
        if timeout.is_none() && indexes.is_empty() {
            return self.prefix(len, write);
        }
        let (mut prefix, mut end) = ([0; MAX_PREFIX], HEADER);
        if let Some(timeout) = timeout {
            self.flags |= DEADLINE;
            let nanos = u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX);
            prefix[HEADER..][..8].copy_from_slice(&nanos.to_le_bytes());
            end += 8;
        }
        for &index in indexes {
            prefix[end] = index;
            end += 1;
        }
        self.indexes = indexes.len() as u8;
        self.len.set((end - HEADER + len) as u16);
        prefix[..HEADER].copy_from_slice(self.as_bytes());
        write(&prefix[..end])
    }

    /// The whole frame, in one piece of reused memory.
    pub(super) fn to_payload(self, body: &[u8]) -> Payload {
        let mut writer = PayloadWriter::new();
        self.prefix(body.len(), |prefix| writer.put_slice(prefix));
        writer.put_slice(body);
        writer.finish()
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Loan {
    pub(super) len: U64,
    ticket: [U64; 3],
}

impl Loan {
    pub(super) fn new(len: usize, ticket: Ticket) -> Self {
        Self {
            len: U64::new(len as u64),
            ticket: ticket.map(U64::new),
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.ticket.map(U64::get)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub(super) header: &'a Header,
    /// The nanoseconds that the call has left.
    timeout: Option<&'a U64>,
    /// Its metadata, as places in the table.
    pub(super) indexes: &'a [u8],
    pub(super) body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `packet`.
    #[inline(always)]
    pub(super) fn parse(packet: &mut &'a [u8]) -> Result<Self, Status> {
        let (header, rest) = Header::try_ref_from_prefix(packet)
            .map_err(|_| violation("a frame header that is cut short or of an unknown kind"))?;
        let (mut body, rest) = rest
            .split_at_checked(header.len.get() as usize)
            .ok_or_else(|| violation("a frame that is longer than its packet"))?;
        *packet = rest;
        let mut timeout = None;
        if header.has(DEADLINE) {
            let nanos;
            (nanos, body) = U64::ref_from_prefix(body)
                .map_err(|_| violation("a deadline that is cut short"))?;
            timeout = Some(nanos);
        }
        let (indexes, body) = body
            .split_at_checked(header.indexes.into())
            .ok_or_else(|| violation("metadata that is cut short"))?;
        Ok(Self {
            header,
            timeout,
            indexes,
            body,
        })
    }

    /// When the call that this frame opens runs out of time.
    #[inline]
    pub(super) fn deadline(&self, clock: impl Fn() -> Instant) -> Option<Instant> {
        let timeout = Duration::from_nanos(self.timeout?.get());
        Some(clock::after(clock(), timeout))
    }

    /// The body of a frame whose kind has a fixed layout.
    pub(super) fn fixed<T: FromBytes>(&self) -> Result<T, Status> {
        T::read_from_bytes(self.body).map_err(|_| violation("a frame of the wrong size"))
    }

    /// The body of a frame that holds one length.
    pub(super) fn length(&self) -> Result<usize, Status> {
        Ok(usize::try_from(self.fixed::<U64>()?.get()).unwrap_or(usize::MAX))
    }
}

/// The body of a frame that holds one length.
pub(super) fn length(len: usize) -> [u8; 8] {
    (len as u64).to_le_bytes()
}

/// The error that ends a connection whose peer sent `what`.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Status {
    Status::internal(format!("protocol error: the peer sent {what}"))
}
