//! A device, with the protection domain that all of its connections share.

use std::sync::{Arc, Mutex, Once, Weak};

use super::cannot;
use super::cm::{Id, Reads};
use super::pool::DevicePool;
use super::sys::{self, Handle, created};
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::types::Status;

/// The vendor id of the kernel's Soft-RoCE.
const SOFT_ROCE: u32 = 0xff_ffff;

/// Only an acknowledgement gives Soft-RoCE its retries back, however far they got, and within a
/// WRITE it asks for one only every 66 packets. So a long WRITE can run out of them at 1% loss.
const SOFT_ROCE_WRITE: u32 = 16 << 10;

/// The devices that are in use.
static DEVICES: PerProcess<Mutex<Vec<Weak<Device>>>> = PerProcess::new(Mutex::default);

/// Keeps a child process from taking over registered pages, on kernels where it could.
pub(super) fn protect_from_fork() {
    static ONCE: Once = Once::new();
    // SAFETY: neither call has preconditions. The second fails if other code in the process has
    // already registered memory, and then that code has made the choice.
    ONCE.call_once(|| unsafe {
        if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
            sys::ibv_fork_init();
        }
    });
}

/// A device, opened by this process. librdmacm's own context will not do: it is opened once, so a
/// forked child gets its parent's, whose doorbells it cannot ring.
struct Context(Handle<sys::ibv_context>);

impl Drop for Context {
    fn drop(&mut self) {
        let Some(raw) = self.0.own() else { return };
        // SAFETY: whatever was made in the context held the device, so it is gone.
        unsafe { sys::ibv_close_device(raw) };
    }
}

/// What ringcall makes of a device's attributes.
pub(super) struct Features {
    pub(super) name: String,
    /// The deepest that either queue can be, when they share a completion queue.
    pub(super) max_depth: u32,
    pub(super) reads: Reads,
    /// Whether memory can be opened to the peer of one queue pair, and then closed.
    pub(super) memory_windows: bool,
    /// Whether a memory window keeps the peer inside its memory region only, and not inside itself.
    pub(super) loose_memory_windows: bool,
    /// Whether it has atomics that are atomic against the CPU, and not only against each other.
    pub(super) atomics: bool,
    /// Whether binds need a [`Barrier`](super::barrier::Barrier).
    pub(super) needs_barrier: bool,
    pub(super) max_write: u32,
}

impl Features {
    /// Also returns the attributes themselves.
    ///
    /// # Safety
    ///
    /// The context is open.
    pub(super) unsafe fn query(
        context: *mut sys::ibv_context,
    ) -> Result<(Self, sys::ibv_device_attr_ex), Status> {
        // SAFETY: the caller's promise.
        let (name, transport, extended) = unsafe {
            let device = (*context).device;
            let name = sys::text(sys::ibv_get_device_name(device));
            (name, (*device).transport_type, sys::query_device(context))
        };
        let extended = extended.map_err(cannot(&format!("query the RDMA device {name}")))?;
        let attributes = &extended.orig_attr;
        // 255 would ask librdmacm to choose.
        let reads = |most: i32| most.clamp(0, 254) as u8;
        // A bound memory window of type 2A would keep its queue pair from being destroyed.
        let type_2b = sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0;
        // iWARP wants the target of a READ to be open to the peer's writes.
        let iwarp = transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        let memory_windows = attributes.device_cap_flags & type_2b != 0 && !iwarp;
        let soft_roce = attributes.vendor_id == SOFT_ROCE;
        let features = Self {
            name,
            max_depth: attributes.max_qp_wr.min(attributes.max_cqe / 2).max(0) as u32,
            reads: Reads {
                outgoing: reads(attributes.max_qp_init_rd_atom),
                incoming: reads(attributes.max_qp_rd_atom),
            },
            memory_windows,
            loose_memory_windows: soft_roce,
            needs_barrier: memory_windows && soft_roce,
            max_write: if soft_roce { SOFT_ROCE_WRITE } else { u32::MAX },
            atomics: attributes.atomic_cap == sys::ibv_atomic_cap::IBV_ATOMIC_GLOB,
        };
        Ok((features, extended))
    }
}

pub(super) struct Device {
    pub(super) features: Features,
    pool: Mutex<Weak<DevicePool>>,
    domain: Handle<sys::ibv_pd>,
    context: Context,
}

impl Device {
    /// The device that rdma_cm has chosen for this id.
    pub(super) fn of(id: &Id) -> Result<Arc<Self>, Status> {
        if id.device().is_null() {
            return Err(Status::unavailable("rdma_cm chose no RDMA device"));
        }
        let mut devices = lock(&DEVICES);
        devices.retain(|device| device.strong_count() > 0);
        let mut live = devices.iter().filter_map(Weak::upgrade);
        if let Some(device) = live.find(|device| device.carries(id)) {
            return Ok(device);
        }
        let device = Arc::new(Self::open(id)?);
        devices.push(Arc::downgrade(&device));
        Ok(device)
    }

    fn open(id: &Id) -> Result<Self, Status> {
        // SAFETY: the id keeps its device, and from here on so does the context.
        let context = created(unsafe { sys::ibv_open_device(id.device()) });
        let context = Context(context.map_err(cannot("open the RDMA device"))?);
        // SAFETY: the context is open.
        let (features, _) = unsafe { Features::query(context.0.get()) }?;
        // SAFETY: as above.
        let domain = created(unsafe { sys::ibv_alloc_pd(context.0.get()) });
        let what = format!("make a protection domain on {}", features.name);
        let domain = domain.map_err(cannot(&what))?;
        Ok(Self {
            features,
            pool: Mutex::default(),
            domain,
            context,
        })
    }

    /// Its pool, which lasts until the last connection on the device has closed.
    pub(super) fn pool(self: &Arc<Self>) -> Arc<DevicePool> {
        let mut known = lock(&self.pool);
        known.upgrade().unwrap_or_else(|| {
            let pool = Arc::new(DevicePool::new(self));
            *known = Arc::downgrade(&pool);
            pool
        })
    }

    pub(super) fn domain(&self) -> *mut sys::ibv_pd {
        self.domain.get()
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.context.0.get()
    }

    /// Whether rdma_cm has chosen this device for the id.
    pub(super) fn carries(&self, id: &Id) -> bool {
        // SAFETY: the context is open.
        id.device() == unsafe { (*self.context()).device }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let Some(raw) = self.domain.own() else { return };
        // SAFETY: whatever was made in the domain held the device, so it is gone.
        unsafe { sys::ibv_dealloc_pd(raw) };
    }
}
