//! Regions: memory that one side opens to the other's reads, writes and atomics.
//!
//! The owner announces each region, so the other side checks every action before it leaves: on
//! RDMA a bad one would kill the connection. For the same reason a region is closed only after
//! the other side has agreed. An action that the link cannot carry out by itself travels in frames.

mod framer;
mod mapping;
pub(super) mod one_sided;
mod owner;
mod user;

use std::collections::VecDeque;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use self::one_sided::{RemoteKey, Work};
use super::frame::{Frame, Header, Kind};
use super::{MIN_FRAME, Protocol, Wire};
use crate::memory::Access;
use crate::types::Status;
pub(crate) use mapping::Mapping;
pub(super) use user::RegionBatch;

/// The regions that each side of a connection may expose.
const MAX_REGIONS: usize = 4096;

/// The bytes that one frame reads or writes: whole words, in a frame that fits every link.
const PIECE: usize = MIN_FRAME - 64;

/// The frames of actions that may be unanswered, which bounds what the owner buffers.
const MAX_PIECES: usize = 512;

/// The notifications that may be sent to a region and not be reported as taken.
const MAX_NOTICES: usize = 1 << 16;

/// How many of them one [`Kind::Taken`] reports.
const TAKEN: usize = 1 << 10;

/// The body of [`Kind::Expose`].
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Announcement {
    handle: U64,
    len: U64,
    key: [U64; 2],
    /// The rights that the key has, which are none if there is no key.
    key_access: u8,
    access: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
enum Opcode {
    Read = 1,
    Write = 2,
    WriteAndNotify = 3,
    CompareSwap = 4,
    FetchAdd = 5,
}

/// The start of the body of [`Kind::Action`]. The bytes of a write follow.
#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Piece {
    opcode: Opcode,
    notice: U16,
    offset: U64,
    /// The length of a read, the amount to add, or the expected and the new word.
    operands: [U64; 2],
}

/// What the link's one-sided interface is to do.
pub(crate) enum Command {
    /// Say how the peer's region with this handle is reached, through [`Protocol::reached`].
    Reach {
        handle: u64,
        key: RemoteKey,
        len: usize,
        writable: bool,
    },
    Submit(Work),
    Unexpose(RemoteKey),
}

#[derive(Default)]
pub(super) struct Regions {
    owner: owner::Owner,
    user: user::User,
    commands: VecDeque<Command>,
    /// The last frame of this module was an answer, so an action goes next.
    answered: bool,
}

impl Regions {
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.owner.answers.is_empty() || self.user.framer.has_backlog()
    }

    #[inline]
    pub(super) fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Writes one frame, and says whether the link had room.
    pub(super) fn transmit(&mut self, wire: &mut dyn Wire) -> bool {
        let answer = self.owner.answers.front();
        let answer = answer.filter(|_| !self.answered || !self.user.framer.has_backlog());
        let answering = answer.is_some();
        let written = match answer {
            Some(frame) => {
                wire.append(frame.pieces().0, &[]) && self.owner.answers.pop_front().is_some()
            }
            None => self.user.framer.transmit(wire),
        };
        if written {
            self.answered = answering;
        }
        written
    }
}

impl Protocol {
    pub(super) fn on_region_frame(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        match frame.header.kind {
            Kind::Expose => self.on_expose(frame),
            Kind::Revoke => self.on_revoke(frame),
            Kind::Revoked => self.on_revoked(frame),
            Kind::Action => self.on_action(frame),
            _ => self.on_completion(frame),
        }
    }

    #[inline]
    pub(crate) fn next_command(&mut self) -> Option<Command> {
        self.regions.commands.pop_front()
    }

    pub(super) fn close_regions(&mut self) {
        let regions = std::mem::take(&mut self.regions);
        self.regions.owner = regions.owner.into_closed(&mut self.woken);
    }

    fn tell(&mut self, kind: Kind, number: u16, body: &[u8]) {
        let frame = Header::new(kind, 0, number.into()).to_payload(body);
        self.control.push_back(frame);
    }
}

/// Checks that `len` bytes at `offset` lie in a region of `size` bytes that allows `needed`.
#[inline]
fn check(
    size: usize,
    access: Access,
    needed: Access,
    offset: usize,
    len: usize,
) -> Result<(), Status> {
    if !access.contains(needed) {
        let problem = format!("the region was exposed with {access:?}, and this needs {needed:?}");
        return Err(Status::permission_denied(problem));
    }
    match needed {
        Access::ATOMIC => crate::memory::check_word(size, offset),
        _ => crate::memory::check_range(size, offset, len),
    }
}
