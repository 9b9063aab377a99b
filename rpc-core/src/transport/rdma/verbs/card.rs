//! A real device, as the data path's NIC.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tokio::runtime::Handle;

use super::cm::Id;
use super::completion_queue::{self, CompletionQueue};
use super::context::{DeviceContext, Domain, Region};
use super::queue_pair::{QueuePair, SharedQueue};
use super::{
    Attributes, Granted, Job, Keys, Memlock, Nic, Reads, Receive, Rights, Shape, WorkCompletion,
    WorkRequest, cannot, poster, service, sys, sysfs,
};
use crate::sys::fork::PerProcess;
use crate::types::Status;

/// The account of the whole process.
pub(super) fn memlock() -> &'static Arc<Memlock> {
    fn limit() -> Option<usize> {
        let is_exempt = || {
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        };
        let limit = getrlimit(Resource::Memlock).current?;
        limit.try_into().ok().filter(|_| !is_exempt())
    }
    static MEMLOCK: PerProcess<Arc<Memlock>> = PerProcess::new(|| Memlock::new(limit));
    &MEMLOCK
}

/// The vendor id of the kernel's Soft-iWARP.
const SOFT_IWARP: u32 = 0x62_6d74;

/// Its library takes one offset of a queue's mapping, 0x90000, to mean failure, and the kernel then
/// offers that offset for every new queue. A first queue of this depth covers it for good.
const COVERING_DEPTH: u32 = 32768;

pub(crate) struct Card {
    pub(super) context: Arc<DeviceContext>,
    attributes: Attributes,
    service: Handle,
    _cover: Option<CompletionQueue>,
}

impl Card {
    /// Opens the device that rdma_cm has chosen for this id. It stays open until it is lost.
    pub(crate) fn open(id: &Id) -> Result<Self, Status> {
        if id.device().is_null() {
            return Err(Status::unavailable("rdma_cm chose no RDMA device"));
        }
        // SAFETY: the id keeps its device.
        let context = unsafe { DeviceContext::open(id.device()) };
        let context = Arc::new(context.map_err(cannot("open the RDMA device"))?);
        let name = context.name.clone();
        // SAFETY: the context is open.
        let (claims, transport) = unsafe {
            (
                sys::query_device(context.raw()),
                (*context.device()).transport_type,
            )
        };
        let claims = claims
            .map_err(cannot(&format!("query the RDMA device {name}")))?
            .orig_attr;
        let count = |most: i32| most.max(0) as u32;
        // 255 would ask librdmacm to choose.
        let reads = |most: i32| most.clamp(0, 254) as u8;
        let attributes = Attributes {
            numa_node: sysfs::numa_node(&name),
            name,
            is_iwarp: transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
            max_depth: count(claims.max_qp_wr),
            max_completions: count(claims.max_cqe),
            max_shared_receives: count(claims.max_srq_wr),
            reads: Reads {
                outgoing: reads(claims.max_qp_init_rd_atom),
                incoming: reads(claims.max_qp_rd_atom),
            },
            has_global_atomics: claims.atomic_cap == sys::ibv_atomic_cap::IBV_ATOMIC_GLOB,
        };
        let service = service::runtime()?;
        let cover = (claims.vendor_id == SOFT_IWARP).then(|| {
            let _inside = service.enter();
            CompletionQueue::new(&context, COVERING_DEPTH)
        });
        let _cover = cover
            .transpose()
            .map_err(cannot("create an RDMA completion queue"))?;
        service.spawn(context.clone().read_events(id.channel().clone()));
        Ok(Self {
            context,
            attributes,
            service,
            _cover,
        })
    }

    /// Whether rdma_cm has chosen this device for the id.
    pub(crate) fn carries(&self, id: &Id) -> bool {
        id.device() == self.context.device()
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.context.is_lost.load(Relaxed)
    }
}

// SAFETY: verbs promise this of a device, and each wrapper holds what it was made from.
unsafe impl Nic for Card {
    type Endpoint = Arc<Id>;
    type Domain = Arc<Domain>;
    type Region = Region;
    type CompletionQueue = Arc<CompletionQueue>;
    type SharedQueue = Arc<SharedQueue>;
    type QueuePair = QueuePair;

    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn memlock(&self) -> &Arc<Memlock> {
        memlock()
    }

    fn defer(&self, delay: Duration, job: Job) {
        // A task, even for no delay, so that it is never the caller who starts a thread.
        self.service.spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            tokio::task::spawn_blocking(job);
        });
    }

    fn create_domain(&self) -> io::Result<Arc<Domain>> {
        Domain::new(&self.context).map(Arc::new)
    }

    unsafe fn register(
        &self,
        domain: &Arc<Domain>,
        bytes: *mut [u8],
        rights: Rights,
    ) -> io::Result<(Region, Keys)> {
        // SAFETY: the caller's promise.
        unsafe { Region::new(domain, bytes, rights) }
    }

    fn create_completion_queue(&self, depth: u32) -> io::Result<Arc<CompletionQueue>> {
        CompletionQueue::new(&self.context, depth).map(Arc::new)
    }

    fn create_shared_queue(
        &self,
        domain: &Arc<Domain>,
        depth: u32,
    ) -> io::Result<Arc<SharedQueue>> {
        SharedQueue::new(domain, depth).map(Arc::new)
    }

    fn create_queue_pair(
        &self,
        id: &Arc<Id>,
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        receives: Option<&Arc<SharedQueue>>,
        shape: Shape,
    ) -> io::Result<(QueuePair, Granted)> {
        assert!(self.carries(id), "a queue pair is made on its id's device");
        QueuePair::new(id, domain, completions, receives, shape)
    }

    fn disconnect(queue_pair: &mut QueuePair) {
        queue_pair.disconnect();
    }

    #[inline]
    unsafe fn post(queue_pair: &mut QueuePair, work: &[WorkRequest]) -> io::Result<()> {
        let raw = queue_pair.raw();
        // SAFETY: the caller's promise, and the queue pair is live.
        unsafe { queue_pair.sends.post(raw, work) }
    }

    unsafe fn post_receives(queue_pair: &mut QueuePair, receives: &[Receive]) -> io::Result<()> {
        // SAFETY: as above.
        unsafe { poster::post_receives(queue_pair.raw(), receives) }
    }

    unsafe fn post_shared(queue: &Arc<SharedQueue>, receives: &[Receive]) -> usize {
        // SAFETY: the caller's promise, and the queue is live.
        unsafe { poster::post_shared(queue.raw(), receives) }
    }

    #[inline]
    fn poll(queue: &Arc<CompletionQueue>, each: impl FnMut(WorkCompletion)) -> io::Result<bool> {
        // SAFETY: the queue is live.
        unsafe { poster::poll(queue.raw(), each) }
    }

    fn arm(queue: &Arc<CompletionQueue>) -> io::Result<()> {
        // SAFETY: the queue is live.
        sys::returned(unsafe { sys::ibv_req_notify_cq(queue.raw(), 0) })
    }

    fn poll_event(queue: &Arc<CompletionQueue>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        queue.poll_event(cx)
    }

    fn explain(failed: WorkCompletion) -> Status {
        completion_queue::explain(failed)
    }
}
