//! What the data path needs from a NIC.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::memory::Memlock;
use crate::memory::Access;
use crate::types::Status;

/// What a device says of itself. What it can do is [tried](super::trial).
#[derive(Clone, Debug)]
pub(crate) struct Attributes {
    pub(crate) name: String,
    pub(crate) numa_node: Option<u32>,
    /// On iWARP a SEND that finds no receive is fatal, and a WRITE completes before it has landed.
    pub(crate) is_iwarp: bool,
    pub(crate) max_depth: u32,
    pub(crate) max_completions: u32,
    pub(crate) max_shared_receives: u32,
    pub(crate) reads: Reads,
    /// It has atomics that are atomic against the CPU, and not only against each other.
    pub(crate) has_global_atomics: bool,
}

/// How many READs and atomics may be in flight, as seen from this side.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reads {
    pub(crate) outgoing: u8,
    pub(crate) incoming: u8,
}

impl Reads {
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            outgoing: self.outgoing.min(other.outgoing),
            incoming: self.incoming.min(other.incoming),
        }
    }
}

/// What to ask of a new queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    /// The pieces of memory that one send may gather.
    pub(crate) sges: u32,
    pub(crate) inline: u32,
}

/// What a new queue pair turned out to be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Granted {
    pub(crate) number: u32,
    pub(crate) inline: u32,
}

/// What the two ends settled when they connected.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Agreement {
    /// The most credits that the peer grants, and those that this side starts with.
    pub(crate) peer_depth: u32,
    pub(crate) credits: u32,
    /// How many READs and atomics this side may have in flight.
    pub(crate) reads: u8,
    /// Both devices can read and write each other's memory.
    pub(crate) regions: bool,
    /// Both have atomics, which are atomic against their hosts' CPUs too.
    pub(crate) atomics: bool,
}

/// What may be done to a memory region, beside sending from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rights {
    /// The NIC may write to it, so its pages must be writable.
    pub(crate) local_write: bool,
    /// What the peers of its domain may do.
    pub(crate) remote: Access,
}

impl Rights {
    pub(crate) fn writable(remote: Access) -> Self {
        Self {
            local_write: true,
            remote,
        }
    }
}

/// The keys of a memory region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keys {
    pub(crate) local: u32,
    pub(crate) remote: u32,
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
// SAFETY: as above.
unsafe impl Sync for Sge {}

impl Sge {
    /// It stands for no SGE at all.
    pub(crate) const NONE: Self = Self::new(std::ptr::null_mut(), 0, 0);

    pub(crate) const fn new(start: *mut u8, len: usize, key: u32) -> Self {
        let len = len as u32;
        Self { start, len, key }
    }

    #[inline]
    pub(crate) fn is_none(&self) -> bool {
        self.start.is_null()
    }

    /// The `len` bytes of the same region that are `offset` from its start.
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self::new(self.start.wrapping_add(offset), len, self.key)
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteAddr {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// What a work request does with its local memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Opcode {
    /// Sends it, and then this.
    Send(Sge),
    Read(RemoteAddr),
    Write(RemoteAddr),
    CompareSwap {
        remote: RemoteAddr,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        remote: RemoteAddr,
        amount: u64,
    },
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkRequest {
    pub(crate) id: u64,
    /// Whether it yields a completion when it succeeds.
    pub(crate) signalled: bool,
    /// The driver may copy the data while it is posted. Some do not, so this is only a hint.
    pub(crate) inline: bool,
    /// Some devices take a length of zero for 2 GiB, so only a READ on iWARP has an empty SGE.
    pub(crate) local: Sge,
    pub(crate) operation: Opcode,
}

impl WorkRequest {
    pub(crate) fn signalled(id: u64, local: Sge, operation: Opcode) -> Self {
        Self {
            id,
            signalled: true,
            inline: false,
            local,
            operation,
        }
    }
}

/// This bit is in the id of every receive, since a failed completion does not say what it was.
pub(super) const RECEIVE: u64 = 1 << 63;

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) buffer: Sge,
}

/// A request that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkCompletion {
    pub(crate) id: u64,
    pub(crate) queue_pair: u32,
    /// Zero for success.
    pub(crate) status: u32,
    /// How many bytes a receive took in, or for a failure the vendor's code.
    pub(crate) detail: u32,
}

/// Work that is too slow for a connection's lock or a poller.
pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// A device, as verbs show it. Each resource keeps those that it was made from.
///
/// Each queue completes in order. Nothing orders one against another. Queue pairs take the receives
/// of a shared queue in order, and each completes those that it took in order, unless it is dropped.
///
/// # Safety
///
/// The NIC touches only memory that posted requests name, and none after their completion or the
/// drop of their queue. It lets a peer reach only the regions of its queue pair's domain, with
/// their rights, and none that has been dropped.
pub(crate) unsafe trait Nic: Send + Sync + Sized + 'static {
    /// What connects one queue pair to its peer.
    type Endpoint;
    type Domain: Send + Sync;
    type Region: Send + Sync;
    type CompletionQueue: Send + Sync;
    type SharedQueue: Send + Sync;
    type QueuePair: Send;

    fn attributes(&self) -> &Attributes;

    fn memlock(&self) -> &Arc<Memlock>;

    /// Runs `job` on another thread, after `delay`.
    fn defer(&self, delay: Duration, job: Job);

    fn create_domain(&self) -> io::Result<Self::Domain>;

    /// # Safety
    ///
    /// It stays mapped until the region is dropped.
    unsafe fn register(
        &self,
        domain: &Self::Domain,
        bytes: *mut [u8],
        rights: Rights,
    ) -> io::Result<(Self::Region, Keys)>;

    /// Its events go to the current runtime.
    fn create_completion_queue(&self, depth: u32) -> io::Result<Self::CompletionQueue>;

    fn create_shared_queue(
        &self,
        domain: &Self::Domain,
        depth: u32,
    ) -> io::Result<Self::SharedQueue>;

    /// Makes a reliably connected queue pair.
    fn create_queue_pair(
        &self,
        endpoint: &Self::Endpoint,
        domain: &Self::Domain,
        completions: &Self::CompletionQueue,
        receives: Option<&Self::SharedQueue>,
        shape: Shape,
    ) -> io::Result<(Self::QueuePair, Granted)>;

    /// Fails the queue pair's work, and tells its peer.
    fn disconnect(queue_pair: &mut Self::QueuePair);

    /// Posts the work under one doorbell. After an error any part of it may have been accepted.
    ///
    /// # Safety
    ///
    /// The memory that a request names stays valid, until that request or a later one has
    /// completed, or the queue pair is dropped. Meanwhile what the NIC reads is not written, and
    /// what it writes is not touched.
    unsafe fn post(queue_pair: &mut Self::QueuePair, work: &[WorkRequest]) -> io::Result<()>;

    /// # Safety
    ///
    /// Each buffer stays valid and untouched until it has completed, or the queue pair is dropped.
    unsafe fn post_receives(
        queue_pair: &mut Self::QueuePair,
        receives: &[Receive],
    ) -> io::Result<()>;

    /// Returns how many, from the front, were accepted.
    ///
    /// # Safety
    ///
    /// Each of those stays valid and untouched until it has completed, or the queue is dropped, or
    /// the queue pair that took it.
    unsafe fn post_shared(queue: &Self::SharedQueue, receives: &[Receive]) -> usize;

    /// Hands over a batch of completions, and says whether that emptied the queue.
    fn poll(queue: &Self::CompletionQueue, each: impl FnMut(WorkCompletion)) -> io::Result<bool>;

    /// Asks for one event, at the next completion that joins the queue.
    fn arm(queue: &Self::CompletionQueue) -> io::Result<()>;

    /// Takes that event.
    fn poll_event(queue: &Self::CompletionQueue, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Says why a request failed.
    fn explain(failed: WorkCompletion) -> Status;
}
