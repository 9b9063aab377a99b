//! A reliably connected queue pair on a real device.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::{io, mem};

use super::barrier::Barrier;
use super::cm::{Id, Reads};
use super::completion_queue::CompletionQueue;
use super::device::Device;
use super::memory::{Region, Registered, cannot_pin};
use super::pool::{self, DevicePool};
use super::poster::Chain;
use super::sys::{self, Handle, ibv_qp_init_attr_mask as mask};
use super::{
    Backing, Limits, MemoryWindow, Nic, RdmaOptions, Receive, Registration, Sge, WorkCompletion,
    WorkRequest, cannot, path,
};
use crate::memory::{Pool, Slab};
use crate::transport::rdma::options::DEPTHS;
use crate::types::Status;

/// No attribute tells how much a device can send inline, so these are tried in turn, and then none.
const INLINE_SIZES: [u32; 3] = [220, 96, 48];

/// The memory windows and the queue pair are destroyed first, and then the fields in their order.
pub(crate) struct QueuePair {
    limits: Limits,
    sends: Chain<sys::ibv_send_wr>,
    barrier: Option<Barrier>,
    receives: Chain<sys::ibv_recv_wr>,
    completions: CompletionQueue,
    memory: Region,
    memory_windows: Vec<Handle<sys::ibv_mw>>,
    pool: Arc<DevicePool>,
    device: Arc<Device>,
    id: Id,
}

/// The registered memory of a queue pair that is yet to be made.
pub(crate) struct Reservation {
    limits: Limits,
    memory: Region,
    device: Arc<Device>,
}

impl Reservation {
    /// The id is bound to an address, or has a route.
    pub(crate) fn new(id: &Id, options: &RdmaOptions) -> Result<Self, Status> {
        let device = Device::of(id)?;
        if device.features.max_depth < 2 * DEPTHS.start() {
            let name = &device.features.name;
            return Err(Status::unavailable(format!(
                "the queues of {name} are too short"
            )));
        }
        let limits = Limits {
            max_write: device.features.max_write,
            ..options.limits(device.features.max_depth)
        };
        let memory = Region::new(&device, limits.memory())?;
        Ok(Self {
            limits,
            memory,
            device,
        })
    }
}

impl QueuePair {
    /// Makes a queue pair for an id that has a route, or that came with a connection request.
    pub(crate) fn new(
        id: Id,
        reserved: Reservation,
        options: &RdmaOptions,
    ) -> Result<Self, Status> {
        let Reservation {
            mut limits,
            memory,
            device,
        } = match reserved.device.carries(&id) {
            true => reserved,
            false => Reservation::new(&id, options)?,
        };
        let needs_barrier = device.features.needs_barrier;
        let mut sizes = match needs_barrier {
            true => Barrier::widen(limits),
            false => limits,
        };
        let completions = CompletionQueue::new(&device, sizes.places())?;
        let granted = with_most_inline(|size| {
            sizes.max_inline = size;
            let mut wanted = initial_attributes(device.domain(), completions.raw(), sizes, None);
            // SAFETY: both are the device's, and it is the one that the id is on.
            unsafe { id.create_queue_pair(&mut wanted) }.map(|()| wanted.cap.max_inline_data)
        });
        let what = format!("create a queue pair on {}", device.features.name);
        limits.max_inline = granted.map_err(|error| cannot_pin(&what, error))?;
        let mut queue_pair = Self {
            limits,
            barrier: None,
            sends: Chain::new(),
            receives: Chain::new(),
            completions,
            memory,
            memory_windows: Vec::new(),
            pool: device.pool(),
            device,
            id,
        };
        if needs_barrier {
            let window = queue_pair.create_memory_window();
            let window = window.ok_or_else(|| cannot(&what)(io::Error::last_os_error()))?;
            let memory = &queue_pair.memory;
            queue_pair.barrier = Some(Barrier::new(window, memory.registration(), memory.sge()));
        }
        Ok(queue_pair)
    }

    pub(crate) fn id(&self) -> &Id {
        &self.id
    }

    /// The most that the device allows.
    pub(crate) fn reads(&self) -> Reads {
        self.device.features.reads
    }

    pub(crate) fn has_memory_windows(&self) -> bool {
        self.device.features.memory_windows
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.device.features.atomics
    }

    fn raw(&self) -> *mut sys::ibv_qp {
        // SAFETY: the id is live.
        unsafe { (*self.id.raw()).qp }
    }

    /// What the driver says of the connection.
    #[cfg(test)]
    pub(crate) fn attributes(&self) -> sys::ibv_qp_attr {
        use sys::ibv_qp_attr_mask as mask;
        let wanted = mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY
            | mask::IBV_QP_MAX_QP_RD_ATOMIC
            | mask::IBV_QP_AV;
        // SAFETY: the queue pair is live, and both structures are integers and pointers.
        unsafe {
            let (mut attributes, mut initial) = (mem::zeroed(), mem::zeroed());
            let code = sys::ibv_query_qp(self.raw(), &mut attributes, wanted.0 as _, &mut initial);
            sys::returned(code).unwrap();
            attributes
        }
    }
}

/// Calls `create` with smaller and smaller inline sizes, until it succeeds.
pub(super) fn with_most_inline<T>(mut create: impl FnMut(u32) -> io::Result<T>) -> io::Result<T> {
    let created = INLINE_SIZES.into_iter().find_map(|size| create(size).ok());
    created.map_or_else(|| create(0), Ok)
}

/// What to ask of a new queue pair. The survey names `operations`, to see if `ibv_wr_*` has them.
pub(super) fn initial_attributes(
    domain: *mut sys::ibv_pd,
    completions: *mut sys::ibv_cq,
    limits: Limits,
    operations: Option<u64>,
) -> sys::ibv_qp_init_attr_ex {
    let extended = operations.map_or(0, |_| mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0);
    sys::ibv_qp_init_attr_ex {
        send_cq: completions,
        recv_cq: completions,
        cap: sys::ibv_qp_cap {
            max_send_wr: limits.send_depth + limits.rma_depth,
            max_recv_wr: limits.receive_depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: limits.max_inline,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_RC,
        comp_mask: mask::IBV_QP_INIT_ATTR_PD.0 | extended,
        pd: domain,
        send_ops_flags: operations.unwrap_or(0),
        // SAFETY: the other fields are integers and pointers.
        ..unsafe { mem::zeroed() }
    }
}

// SAFETY: the region is zeroed, of the size that the limits ask for, and outlives the queue pair.
unsafe impl Nic for QueuePair {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let mut rows = vec![("device", self.device.features.name.clone())];
        rows.extend(path::describe(&self.device, &self.id));
        rows
    }

    fn memory(&self) -> Sge {
        self.memory.sge()
    }

    fn pool(&self) -> &Pool {
        &self.pool.pool
    }

    fn pool_capacity(&self) -> usize {
        self.pool.capacity
    }

    fn register(&self, slab: &Slab) -> Result<Registration, Status> {
        pool::register(&self.device, slab)
    }

    unsafe fn back(&self, bytes: *const [u8], slab: Registration) -> Option<Backing> {
        if !self.device.features.loose_memory_windows {
            return Some(slab.into());
        }
        let start = bytes.cast::<u8>().cast_mut();
        // SAFETY: the caller's promise.
        let own = unsafe { Registered::bytes(&self.device, start, bytes.len()) }.ok()?;
        Some(Backing {
            registration: own.registration(),
            _held: Some(Box::new(own)),
        })
    }

    fn create_memory_window(&mut self) -> Option<MemoryWindow> {
        // SAFETY: the device is live, and outlives the memory window.
        let raw = unsafe { sys::alloc_memory_window(self.device.domain()) }.ok()?;
        let window = MemoryWindow {
            handle: raw.get().expose_provenance(),
            // SAFETY: the memory window is live.
            key: unsafe { (*raw.get()).rkey },
        };
        self.memory_windows.push(raw);
        Some(window)
    }

    unsafe fn post(&mut self, work: &[WorkRequest]) -> Result<(), Status> {
        let raw = self.raw();
        let work = self.barrier.as_mut().map_or(work, |b| b.guard(work));
        // SAFETY: the caller's promise. A barrier names only the queue pair's own memory window and
        // memory.
        unsafe { self.sends.post(raw, work) }.map_err(cannot("post an RDMA send"))
    }

    unsafe fn post_receives(
        &mut self,
        receives: impl Iterator<Item = Receive>,
    ) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { self.receives.post(self.raw(), receives) }.map_err(cannot("post an RDMA receive"))
    }

    #[inline]
    fn poll(&mut self, each: impl FnMut(Result<WorkCompletion, Status>)) -> bool {
        self.completions.poll(each)
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.completions.arm()
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        // A peer's death flushes nothing from the queues. Only rdma_cm tells of it.
        while let Poll::Ready(event) = self.id.poll_event(cx) {
            event?;
        }
        self.completions.poll_wake(cx)
    }

    fn refresh(&mut self) -> Result<(), Status> {
        while let Ok(event) = self.id.read_event() {
            event?;
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let Some(id) = self.id.own() else { return };
        // SAFETY: the id is live and has a queue pair. Disconnecting puts that in the error state
        // and tells the peer; once it is destroyed, the device touches none of its memory. The
        // memory windows are live, and go first because Soft-RoCE has a bound one hold its queue
        // pair.
        unsafe {
            sys::rdma_disconnect(id);
            for window in &self.memory_windows {
                sys::ibv_dealloc_mw(window.get());
            }
            sys::rdma_destroy_qp(id);
        }
    }
}
