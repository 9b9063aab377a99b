//! Packet buffers, and the layout of a packet.
//!
//! A packet is a [`Header`], any number of frames, and then the numbers of the peer's memory
//! windows that it releases. Packet memory is two rings of buffers: first one for each place in the
//! receive queue, then one for each packet that the send queue can hold. Both queues complete in
//! order, so each ring is used in order too.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::nic::{PACKET, Sge};
use crate::protocol::MIN_FRAME;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) credits: U16,
    pub(super) releases: U16,
}

pub(super) const HEADER: usize = size_of::<Header>();

/// Frames leave room for a few releases, so that a busy sender cannot hold those back.
pub(super) const MAX_FRAME: usize = PACKET - HEADER - 8 * size_of::<U16>();
const _: () = assert!(MAX_FRAME >= MIN_FRAME);

/// Splits a packet into its grant of credits, its frames and its releases.
#[inline]
pub(super) fn parse(packet: &[u8]) -> Option<(u32, &[u8], &[U16])> {
    let (header, rest) = Header::read_from_prefix(packet).ok()?;
    let count = header.releases.into();
    let (frames, releases) = <[U16]>::ref_from_suffix_with_elems(rest, count).ok()?;
    Some((header.credits.into(), frames, releases))
}

/// A place in a ring of packet buffers.
#[derive(Debug)]
pub(super) struct Cursor {
    memory: Sge,
    first: u32,
    end: u32,
    at: u32,
}

impl Cursor {
    pub(super) fn new(memory: Sge, first: u32, buffers: u32) -> Self {
        Self {
            memory,
            first,
            end: first + buffers,
            at: first,
        }
    }

    #[inline]
    pub(super) fn buffer(&self) -> Sge {
        self.memory.part(self.at as usize * PACKET, PACKET)
    }

    /// Returns the buffer that it leaves.
    #[inline]
    pub(super) fn advance(&mut self) -> Sge {
        let buffer = self.buffer();
        self.at += 1;
        if self.at == self.end {
            self.at = self.first;
        }
        buffer
    }
}
