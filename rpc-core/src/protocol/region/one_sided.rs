//! Remote memory access that involves no CPU on the owner's side.

use std::sync::Arc;

use bytes::Bytes;

use crate::memory::{Access, Exposed, Pages};

/// What the peer's link needs in order to reach a region. Its meaning is the transport's own.
pub(crate) type RemoteKey = [u64; 2];

#[derive(Debug)]
pub(crate) enum Action {
    Read { len: usize },
    Write { data: Bytes, immediate: Option<u32> },
    CompareSwap { expected: u64, new: u64 },
    FetchAdd { amount: u64 },
}

impl Action {
    #[inline]
    pub(super) fn needs(&self) -> Access {
        match self {
            Self::Read { .. } => Access::READ,
            Self::Write { .. } => Access::WRITE,
            Self::CompareSwap { .. } | Self::FetchAdd { .. } => Access::ATOMIC,
        }
    }

    pub(crate) fn notifies(&self) -> bool {
        matches!(self, Self::Write { immediate, .. } if immediate.is_some())
    }

    /// The bytes that it touches.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Read { len } => *len,
            Self::Write { data, .. } => data.len(),
            Self::CompareSwap { .. } | Self::FetchAdd { .. } => 8,
        }
    }

    /// The length of the piece that follows `covered` bytes and starts at `position`: up to `most`,
    /// which is a word or more. Cuts fall between words, so that none is read or written in halves.
    pub(crate) fn piece_len(&self, covered: usize, position: usize, most: usize) -> usize {
        (self.len() - covered).min(most - position.wrapping_add(most) % 8)
    }
}

/// The result of one operation on a region.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Completion {
    /// The bytes that a read found.
    Read(Bytes),
    /// A write has taken place.
    Written,
    /// The word as it was before an atomic operation.
    Word(u64),
}

/// One action, whose range, alignment and rights have been checked against the owner's word.
#[derive(Debug)]
#[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
pub(crate) struct Work {
    pub(crate) token: u64,
    pub(crate) key: RemoteKey,
    pub(crate) offset: usize,
    pub(crate) action: Action,
}

/// What a link makes of the key to a peer's region.
pub(crate) enum Reach {
    /// It takes [`Work`] for it.
    ByKey,
    Mapped(Pages),
    InFrames,
}

/// Like a wire's, these methods keep an error of the link for its next flush or receive.
pub(crate) trait OneSided {
    /// Whether the peer's atomics through a key are atomic against this side's CPU. If not, no key
    /// is asked for that right, and they travel in frames.
    fn has_atomics(&self) -> bool {
        true
    }

    /// Whether [`OneSided::expose`] needs memory that is [in a file](Exposed::in_file).
    fn needs_file(&self) -> bool {
        false
    }

    /// It is asked once for each key, before any other use of that.
    fn reach(&mut self, _key: RemoteKey, _len: usize, _writable: bool) -> Reach {
        Reach::ByKey
    }

    /// Opens `memory` to this link's peer alone, in time for any frame appended afterwards. With
    /// `None` it is served in frames instead.
    fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey>;

    /// Closes a region whose peer has agreed to stop. The link drops its `Arc` as soon as the
    /// memory cannot be touched, which is also so when the link itself is dropped.
    fn unexpose(&mut self, key: RemoteKey);

    /// Queues work for the next flush, which posts all that fits under one doorbell. It takes
    /// effect in the order submitted, and each action ends in one `LinkEvent::Completed`.
    fn submit(&mut self, work: Work);
}
