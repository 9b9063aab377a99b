//! The layout of a packet: a [`Header`], any number of frames, and a trailer of [`Note`]s, which
//! the two links write for each other. The bytes of a slice follow its note, and end the packet.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::buffers::PACKET;
use crate::protocol::MIN_FRAME;
use crate::types::Status;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) credits: U16,
    /// The length of the trailer.
    pub(super) trailer: U16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Kind {
    /// The next bytes of a loan follow. The value is the length of one that was not asked for.
    Slice = 1,
    /// A receive for the next `value` bytes of a loan is posted on the bulk lane.
    Pull = 2,
    /// The rest of a loan is to come in slices.
    PullSlices = 3,
    /// A loan is not wanted.
    Decline = 4,
    /// The value is a region's remote key.
    Key = 5,
    /// A region will have no key.
    NoKey = 6,
    /// A region's key is void.
    Forget = 7,
    /// A write with this immediate value has landed.
    Notify = 8,
    /// The client could not connect the lane with this number.
    NoLane = 9,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Note {
    pub(super) kind: Kind,
    /// That of the loan, region or lane.
    pub(super) number: U32,
    pub(super) value: U32,
}

impl Note {
    pub(super) fn new(kind: Kind, number: u32, value: u32) -> Self {
        let (number, value) = (number.into(), value.into());
        Self {
            kind,
            number,
            value,
        }
    }

    /// Takes one from the front of a trailer.
    pub(super) fn take(trailer: &mut &[u8]) -> Result<Self, Status> {
        let read = Self::try_read_from_prefix(trailer);
        let (note, rest) = read.map_err(|_| breach("sent a malformed note"))?;
        *trailer = rest;
        Ok(note)
    }
}

pub(super) const HEADER: usize = size_of::<Header>();
pub(super) const NOTE: usize = size_of::<Note>();

/// What frames leave of a buffer, so that a busy sender cannot hold notes back.
pub(super) const OVERHEAD: usize = HEADER + 2 * NOTE;

pub(super) const MAX_FRAME: usize = PACKET - OVERHEAD;
const _: () = assert!(MAX_FRAME >= MIN_FRAME);

/// Splits a packet into its grant of credits, its frames and its trailer.
#[inline]
pub(super) fn parse(packet: &[u8]) -> Option<(u32, &[u8], &[u8])> {
    let (header, rest) = Header::read_from_prefix(packet).ok()?;
    let (frames, trailer) = rest.split_at(rest.len().checked_sub(header.trailer.into())?);
    Some((header.credits.into(), frames, trailer))
}

#[cold]
pub(super) fn breach(what: &str) -> Status {
    Status::internal(format!("the RDMA peer {what}"))
}
