//! What the data path needs from a NIC.

use std::any::Any;
use std::task::{Context, Poll};

use crate::memory::{Access, Pool, Slab};
use crate::transport::rdma::RdmaOptions;
use crate::types::Status;

/// The size of a packet buffer. The odd cache line leaves room for headers beside 8 KiB of data,
/// and spreads the buffers' first lines over the sets of the CPU's cache.
pub(crate) const PACKET: usize = 8192 + 64;

/// The registered memory that each of a link's two RMA queues has to itself.
pub(crate) const SCRATCH: usize = 32 << 10;

/// The places in the send queue for work other than packets.
const RMA_DEPTH: u32 = 96;

/// What a queue pair can hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The places in the send queue for packets.
    pub(crate) send_depth: u32,
    /// Its further places, for all other work.
    pub(crate) rma_depth: u32,
    pub(crate) receive_depth: u32,
    /// The most bytes that fit inside a work request.
    pub(crate) max_inline: u32,
    /// The most bytes that one WRITE may carry.
    pub(crate) max_write: u32,
}

impl RdmaOptions {
    /// The depths that these ask for, cut to what a device allows.
    pub(crate) fn limits(&self, max_depth: u32) -> Limits {
        let rma_depth = RMA_DEPTH.min(max_depth / 2);
        Limits {
            send_depth: self.send_depth.min(max_depth - rma_depth),
            rma_depth,
            receive_depth: self.receive_depth.min(max_depth),
            max_inline: 0,
            max_write: u32::MAX,
        }
    }
}

impl Limits {
    /// The places in both queues. When a queue pair fails, each yields a completion.
    pub(crate) fn places(&self) -> u32 {
        self.send_depth + self.rma_depth + self.receive_depth
    }

    /// Every place for a packet, in either queue, has a buffer.
    pub(crate) fn packet_memory(&self) -> usize {
        (self.send_depth + self.receive_depth) as usize * PACKET
    }

    /// The packet buffers, and then the scratch memory.
    pub(crate) fn memory(&self) -> usize {
        self.packet_memory() + 2 * SCRATCH
    }
}

/// What the two ends settled when they connected.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Agreement {
    /// The receives that the peer has posted.
    pub(crate) peer_depth: u32,
    /// How many READs and atomics this side may have in flight.
    pub(crate) reads: u8,
    /// This side has memory windows, and the peer can read through them.
    pub(crate) memory_windows: bool,
    /// Both devices have atomics, which are atomic against their hosts' CPUs too.
    pub(crate) atomics: bool,
}

/// A scatter/gather element (SGE): a range of registered memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sge {
    pub(crate) start: *mut u8,
    pub(crate) len: u32,
    /// The local key of its region.
    pub(crate) key: u32,
}

// SAFETY: an SGE only names memory, which belongs to no thread. Every access to it is unsafe.
unsafe impl Send for Sge {}

impl Sge {
    /// The start of memory that will go inline, and so needs no key.
    pub(crate) fn unregistered(start: *mut u8) -> Self {
        Self {
            start,
            len: 0,
            key: 0,
        }
    }

    /// The `len` bytes of the same region that are `offset` from its start.
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self {
            start: self.start.wrapping_add(offset),
            len: len as u32,
            key: self.key,
        }
    }
}

/// The memory region of a slab, which lives as long as the slab does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    /// The NIC's own name for it.
    pub(crate) handle: usize,
    pub(crate) key: u32,
}

impl Registration {
    /// An empty SGE, to take [parts](Sge::part) from.
    pub(crate) fn at(self, start: *mut u8) -> Sge {
        Sge {
            key: self.key,
            ..Sge::unregistered(start)
        }
    }
}

/// The memory region that a memory window is bound to.
pub(crate) struct Backing {
    pub(crate) registration: Registration,
    /// What keeps it, if it was made for this memory window alone.
    pub(crate) _held: Option<Box<dyn Any + Send>>,
}

impl From<Registration> for Backing {
    fn from(registration: Registration) -> Self {
        Self {
            registration,
            _held: None,
        }
    }
}

/// A type 2 memory window, which opens memory to the peer of one queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryWindow {
    /// The NIC's own name for it.
    pub(crate) handle: usize,
    pub(crate) key: u32,
}

impl MemoryWindow {
    /// The key that it has after its next bind. Only the low byte is the user's to choose.
    pub(crate) fn next_key(self) -> u32 {
        self.key & !0xff | self.key.wrapping_add(1) & 0xff
    }
}

/// What a memory window is to show.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BindInfo {
    pub(crate) window: MemoryWindow,
    /// The key that it then has.
    pub(crate) key: u32,
    pub(crate) registration: Registration,
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) access: Access,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteAddr {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl RemoteAddr {
    /// The address is the peer's word, so it may wrap. The peer's NIC then refuses it.
    pub(crate) fn offset(self, offset: usize) -> Self {
        let address = self.address.wrapping_add(offset as u64);
        Self { address, ..self }
    }
}

/// What a work request does. Inline data is copied while it is posted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Opcode {
    /// Sends a packet.
    Send {
        data: Sge,
        inline: bool,
    },
    Read {
        into: Sge,
        remote: RemoteAddr,
    },
    /// With an immediate value it takes one of the peer's receives.
    Write {
        data: Sge,
        inline: bool,
        remote: RemoteAddr,
        immediate: Option<u32>,
    },
    CompareSwap {
        into: Sge,
        remote: RemoteAddr,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        into: Sge,
        remote: RemoteAddr,
        amount: u64,
    },
    Bind(BindInfo),
    /// Closes the memory window that has this key.
    Invalidate {
        key: u32,
    },
}

impl Opcode {
    /// The local memory that it reads or writes, unless that is none. Some devices take a length
    /// of zero for 2 GiB, so an empty SGE must not be posted.
    #[inline]
    pub(crate) fn local(&self) -> Option<Sge> {
        match *self {
            Self::Send { data, .. } | Self::Write { data, .. } => Some(data),
            Self::Read { into, .. }
            | Self::CompareSwap { into, .. }
            | Self::FetchAdd { into, .. } => Some(into),
            Self::Bind(_) | Self::Invalidate { .. } => None,
        }
        .filter(|sge| sge.len > 0)
    }

    #[inline]
    pub(crate) fn is_inline(&self) -> bool {
        matches!(
            self,
            Self::Send { inline: true, .. } | Self::Write { inline: true, .. }
        )
    }
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkRequest {
    pub(crate) id: u64,
    /// Whether it yields a completion when it succeeds.
    pub(crate) signalled: bool,
    pub(crate) operation: Opcode,
}

/// A request for the receive queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) buffer: Sge,
}

/// A request that has succeeded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkCompletion {
    pub(crate) id: u64,
    /// For a receive, how many bytes came.
    pub(crate) len: u32,
    /// The value of the peer's write, if that took the receive instead of a packet.
    pub(crate) immediate: Option<u32>,
}

/// A reliably connected queue pair, its one completion queue and its packet memory.
///
/// Each of the two queues completes in order. Nothing orders one against the other.
///
/// # Safety
///
/// [`Nic::memory`] is initialised, at least [`Limits::memory`] long, aligned to 8, and valid until
/// the NIC is dropped. The NIC touches only memory that posted requests name, and none after their
/// completion or its own drop. A bind counts as such a request until its memory window is
/// invalidated.
pub(crate) unsafe trait Nic: Send {
    fn limits(&self) -> Limits;

    /// The device and the path, for people to read.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// All that is registered for this queue pair alone.
    fn memory(&self) -> Sge;

    /// The device's pool, whose slabs are all registered.
    fn pool(&self) -> &Pool;

    /// The most that the pool can hope to hold.
    fn pool_capacity(&self) -> usize;

    /// Registers a slab of any pool, closed to remote access, unless that has been done.
    fn register(&self, slab: &Slab) -> Result<Registration, Status>;

    /// What to bind a memory window onto `bytes` to, so that it shows no others. They lie in
    /// `slab`.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped until the result is dropped.
    unsafe fn back(&self, _bytes: *const [u8], slab: Registration) -> Option<Backing> {
        Some(slab.into())
    }

    /// An unbound memory window that lives as long as the NIC, if the device has another.
    fn create_memory_window(&mut self) -> Option<MemoryWindow>;

    /// Posts the work under one doorbell. After an error any part of it may have been accepted.
    ///
    /// # Safety
    ///
    /// The memory that a request names stays valid, until that request or a later one has
    /// completed, or the NIC is dropped; for a bind, until its invalidation has. Meanwhile what the
    /// NIC reads is not written, and what it writes is not touched, except as atomic words.
    unsafe fn post(&mut self, work: &[WorkRequest]) -> Result<(), Status>;

    /// Posts buffers for the peer's packets.
    ///
    /// # Safety
    ///
    /// Each buffer stays valid and untouched until it has completed, or the NIC is dropped.
    unsafe fn post_receives(
        &mut self,
        receives: impl Iterator<Item = Receive>,
    ) -> Result<(), Status>;

    /// Hands over a batch of completions, or of the errors that took their place, and says whether
    /// that emptied the queue.
    fn poll(&mut self, each: impl FnMut(Result<WorkCompletion, Status>)) -> bool;

    /// Asks for one wake-up, at the next completion that joins the queue.
    fn arm(&mut self) -> Result<(), Status>;

    /// Ready with that wake-up, or with the reason why the connection has ended.
    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>>;

    /// Looks for the connection's end now, without waiting for the runtime to notice it.
    fn refresh(&mut self) -> Result<(), Status> {
        Ok(())
    }
}
