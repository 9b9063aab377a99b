//! A link's queue pairs, and how other threads hand it new ones.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock};

use super::device::Depths;
use super::exposed::Opened;
use super::memory::{Pinned, Use};
use super::nic::{Nic, Opcode, RECEIVE, Receive, Sge, Shape, WorkRequest};
use super::seat::Seat;
use super::trial::Capabilities;
use crate::memory::Access;
use crate::sys::lock;
use crate::transport::failed;
use crate::types::Status;

/// The pieces of loans, and of work on regions, that may be on their way.
pub(super) const BULK_DEPTH: u32 = 8;
pub(super) const REGION_DEPTH: u32 = 64;

/// The deepest queue that no option sets.
pub(super) const MIN_DEPTH: u32 = REGION_DEPTH + 1;

/// The id of every receive on a lane's own queue, and that of a probe.
pub(super) const OWN_RECEIVE: u64 = u64::MAX;
pub(super) const PROBE: u64 = RECEIVE - 1;

/// Soft-iWARP takes no receive without memory, so a probe is not empty.
const PROBE_LEN: usize = 8;

/// The memory through which small work on regions passes, and that for a lane on which all does.
const SCRATCH: usize = 32 << 10;
const LARGE_SCRATCH: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LaneKind {
    Packets,
    /// Carries lent buffers both ways, into receives that are posted for them.
    Bulk,
    /// Carries this side's work on the peer's regions.
    Initiator,
    /// Lets the peer reach this side's regions. It is in a domain that holds nothing else.
    Target,
}

impl LaneKind {
    /// What the peer calls the same lane.
    pub(crate) fn mirrored(self) -> Self {
        match self {
            Self::Initiator => Self::Target,
            Self::Target => Self::Initiator,
            same => same,
        }
    }

    pub(crate) fn from_number(number: u32) -> Option<Self> {
        let all = [Self::Packets, Self::Bulk, Self::Initiator, Self::Target];
        all.into_iter().find(|kind| *kind as u32 == number)
    }

    /// Every lane but the first has a place for its probe in both queues.
    fn shape(self, depths: Depths, shares_receives: bool) -> Shape {
        let (sends, receives, sges, inline) = match self {
            Self::Packets if shares_receives => (depths.send, 0, 2, u32::MAX),
            Self::Packets => (depths.send, depths.receive, 2, u32::MAX),
            Self::Bulk => (BULK_DEPTH + 1, BULK_DEPTH + 1, 1, 0),
            Self::Initiator => (REGION_DEPTH + 1, 1, 1, 64),
            Self::Target => (1, 1, 1, 0),
        };
        Shape {
            sends,
            receives,
            sges,
            inline,
        }
    }
}

/// The completions that one link can cause at once. When a lane fails, all its work yields one.
pub(super) fn completions(depths: Depths, shares_receives: bool) -> u32 {
    let kinds = (0..).map_while(LaneKind::from_number);
    let shapes = kinds.map(|kind| kind.shape(depths, shares_receives));
    shapes.map(|shape| shape.sends + shape.receives).sum()
}

/// A queue pair whose completions go to a link's seat. Dropping it is slow.
pub(crate) struct Lane<N: Nic> {
    queue_pair: ManuallyDrop<N::QueuePair>,
    number: u32,
    /// The most bytes that fit inside a work request.
    pub(super) inline: u32,
    /// Scratch memory, and then a word for the probe. The lane for packets has none.
    memory: Option<Pinned<N>>,
    /// It is in the device's domain, and so can use pools.
    pub(super) reaches_pools: bool,
    seat: Arc<Seat<N>>,
}

impl<N: Nic> Lane<N> {
    #[cfg(test)]
    pub(crate) fn queue_pair(&self) -> &N::QueuePair {
        &self.queue_pair
    }

    pub(super) fn memory(&self) -> Sge {
        self.memory.as_ref().map_or(Sge::NONE, Pinned::sge)
    }

    pub(super) fn scratch(&self) -> Sge {
        (self.memory()).part(0, self.memory().len as usize - PROBE_LEN)
    }

    fn probe_word(&self) -> Sge {
        self.memory().part(self.scratch().len as usize, PROBE_LEN)
    }

    /// # Safety
    ///
    /// That of [`Nic::post`].
    #[inline]
    pub(super) unsafe fn post(&mut self, work: &[WorkRequest]) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { N::post(&mut self.queue_pair, work) }.map_err(failed("post an RDMA send"))
    }

    /// # Safety
    ///
    /// That of [`Nic::post_receives`].
    pub(super) unsafe fn post_receives(&mut self, receives: &[Receive]) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        let posted = unsafe { N::post_receives(&mut self.queue_pair, receives) };
        posted.map_err(failed("post an RDMA receive"))
    }

    /// Sends the message after which the server uses a new lane. On iWARP it may not before.
    pub(crate) fn probe(&mut self) -> Result<(), Status> {
        let probe = WorkRequest::signalled(PROBE, self.probe_word(), Opcode::Send(Sge::NONE));
        // SAFETY: the word serves nothing else, and outlives the queue pair.
        unsafe { self.post(&[probe]) }
    }

    /// Posts the receive for that, before the lane is connected.
    pub(crate) fn expect_probe(&mut self) -> Result<(), Status> {
        let (id, buffer) = (OWN_RECEIVE, self.probe_word());
        // SAFETY: the word serves nothing else, and outlives the queue pair.
        unsafe { self.post_receives(&[Receive { id, buffer }]) }
    }
}

impl<N: Nic> Drop for Lane<N> {
    fn drop(&mut self) {
        let group = &self.seat.group;
        N::disconnect(&mut self.queue_pair);
        // mlx5 discards the completions of a destroyed queue pair, and with them shared buffers.
        group.with(|state| {
            group.sort(state);
            state.routes.remove(&self.number);
        });
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.queue_pair) };
    }
}

/// What other threads have for a link.
pub(super) enum Mail<N: Nic> {
    /// A lane that the client has connected and probed.
    Connected(LaneKind, Lane<N>),
    /// A lane that the server is about to accept.
    Accepted(LaneKind, Lane<N>),
    NoLane(LaneKind, Status),
    /// The region with this number has been registered, or cannot be.
    Opened(u32, Option<Opened<N>>),
    Fault(Status),
}

/// A link as other threads know it. They hold it weakly.
pub(crate) struct LinkHandle<N: Nic> {
    mail: Mutex<Vec<Mail<N>>>,
    /// The domain that only this link's peer reaches.
    own_domain: OnceLock<N::Domain>,
    pub(crate) capabilities: Capabilities,
    pub(super) seat: Arc<Seat<N>>,
}

impl<N: Nic> LinkHandle<N> {
    pub(super) fn new(seat: Arc<Seat<N>>, capabilities: Capabilities) -> Arc<Self> {
        Arc::new(Self {
            mail: Mutex::default(),
            own_domain: OnceLock::new(),
            capabilities,
            seat,
        })
    }

    pub(super) fn own_domain(&self) -> Result<&N::Domain, Status> {
        if let Some(domain) = self.own_domain.get() {
            return Ok(domain);
        }
        let device = &self.seat.group.device;
        let made = device.nic.create_domain();
        let made = made.map_err(|error| device.cannot("make a protection domain", error))?;
        Ok(self.own_domain.get_or_init(|| made))
    }

    /// Makes the queue pair of a lane, for the caller to connect.
    pub(crate) fn create(&self, kind: LaneKind, endpoint: &N::Endpoint) -> Result<Lane<N>, Status> {
        let (seat, group) = (&self.seat, &self.seat.group);
        let device = &group.device;
        // A device that reads only into memory that is open to writes would open pools to all.
        let is_apart = kind == LaneKind::Initiator && !self.capabilities.reads_into_closed_memory;
        let reaches_pools = kind != LaneKind::Target && !is_apart;
        let domain = match reaches_pools {
            true => &device.domain,
            false => self.own_domain()?,
        };
        let pin = |len, remote| Pinned::new(&device.nic, domain, len, Use::Needed, remote);
        let memory = match kind {
            LaneKind::Packets => None,
            _ if is_apart => Some(pin(LARGE_SCRATCH, Access::WRITE)?),
            LaneKind::Initiator => Some(pin(SCRATCH, Access::NONE)?),
            _ => Some(pin(PROBE_LEN, Access::NONE)?),
        };
        let shared = group.shared.as_ref().filter(|_| kind == LaneKind::Packets);
        let shape = kind.shape(group.depths, shared.is_some());
        let (queue_pair, granted) =
            device.create_queue_pair(endpoint, domain, &group.completions, shared, shape)?;
        group.with(|state| {
            // An earlier queue pair with this number may have left completions.
            group.sort(state);
            state.routes.insert(granted.number, (seat.index, kind));
        });
        Ok(Lane {
            queue_pair: ManuallyDrop::new(queue_pair),
            number: granted.number,
            inline: granted.inline,
            memory,
            reaches_pools,
            seat: seat.clone(),
        })
    }

    /// Gives a client's link the lane that it asked for, once that is connected.
    pub(crate) fn connected(&self, kind: LaneKind, lane: Result<Lane<N>, Status>) {
        match lane.and_then(|mut lane| lane.probe().map(|()| lane)) {
            Ok(lane) => self.send(Mail::Connected(kind, lane)),
            Err(status) => self.send(Mail::NoLane(kind, status)),
        }
    }

    /// Gives a server's link a lane, which the caller then accepts.
    pub(crate) fn accept(&self, kind: LaneKind, endpoint: &N::Endpoint) -> Result<(), Status> {
        let mut lane = self.create(kind, endpoint)?;
        lane.expect_probe()?;
        self.send(Mail::Accepted(kind, lane));
        Ok(())
    }

    /// Ends the link, once it has received what came before.
    pub(crate) fn fail(&self, status: Status) {
        self.send(Mail::Fault(status));
    }

    pub(super) fn send(&self, mail: Mail<N>) {
        lock(&self.mail).push(mail);
        self.seat.bell.ring();
    }

    pub(super) fn take_mail(&self) -> Vec<Mail<N>> {
        std::mem::take(&mut lock(&self.mail))
    }
}
