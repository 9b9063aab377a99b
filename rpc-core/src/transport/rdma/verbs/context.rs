//! An open device, its asynchronous events, and its domains and memory regions.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::{io, mem};

use libc::c_int;

use super::channel::{Attachment, Channel};
use super::descriptor::Descriptor;
use super::sys::{self, Handle, created, ibv_access_flags as rights, ibv_event_type as kind};
use super::{Keys, Rights};
use crate::memory::Access;
use crate::types::Status;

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
pub(super) struct DeviceContext {
    raw: Handle<sys::ibv_context>,
    pub(super) name: String,
    /// It has failed or been removed, and must be opened anew.
    pub(super) is_lost: AtomicBool,
    vector: AtomicU32,
}

/// `ibv_async_event`, whose type may be one that the bindings' enum lacks.
#[repr(C)]
struct AsyncEvent {
    element: Element,
    kind: u32,
}

#[repr(C)]
union Element {
    address: usize,
    port: c_int,
}

const _: () = assert!(size_of::<AsyncEvent>() == size_of::<sys::ibv_async_event>());

impl DeviceContext {
    /// # Safety
    ///
    /// The device is live.
    pub(super) unsafe fn open(device: *mut sys::ibv_device) -> io::Result<Self> {
        // SAFETY: the caller's promise, and from here on the context keeps the device.
        unsafe {
            Ok(Self {
                raw: created(sys::ibv_open_device(device))?,
                name: sys::text(sys::ibv_get_device_name(device)),
                is_lost: false.into(),
                // Processes would otherwise all begin with the same one.
                vector: fastrand::u32(..).into(),
            })
        }
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.raw.get()
    }

    pub(super) fn device(&self) -> *mut sys::ibv_device {
        // SAFETY: the context is open.
        unsafe { (*self.raw()).device }
    }

    /// Completion queues take the device's interrupts in turn.
    pub(super) fn next_vector(&self) -> c_int {
        // SAFETY: the context is open.
        let count = unsafe { (*self.raw()).num_comp_vectors }.max(1) as u32;
        (self.vector.fetch_add(1, Relaxed) % count) as c_int
    }

    /// Logs the device's events, and ends the connections that they are fatal to. Some drivers
    /// flush a failed queue pair only when its event is read.
    pub(super) async fn read_events(self: Arc<Self>, channel: Arc<Channel>) {
        // SAFETY: the context is open, and outlives the descriptor.
        let descriptor = unsafe { Descriptor::watch((*self.raw()).async_fd) };
        let Ok(descriptor) = descriptor else {
            return tracing::warn!(device = self.name, "cannot watch the RDMA device's events");
        };
        // SAFETY: the context is open, and both structures have one layout. The event is not used
        // for anything but numbers once it is acknowledged.
        let read = || unsafe {
            let mut event: AsyncEvent = mem::zeroed();
            sys::returned(sys::ibv_get_async_event(
                self.raw(),
                (&raw mut event).cast(),
            ))?;
            sys::ibv_ack_async_event((&raw mut event).cast());
            Ok(event)
        };
        while !self.is_lost.load(Relaxed) {
            let lost = AsyncEvent {
                element: Element { address: 0 },
                kind: kind::IBV_EVENT_DEVICE_FATAL as u32,
            };
            let event = poll_fn(|cx| descriptor.poll_read(cx, read)).await;
            self.act_on(event.unwrap_or(lost), &channel);
        }
    }

    fn act_on(&self, event: AsyncEvent, channel: &Channel) {
        // SAFETY: the union was zeroed, and holds only integers.
        let (address, port) = unsafe { (event.element.address, event.element.port) };
        let is = |kinds: &[kind]| {
            // SAFETY: the enum is a `u32`, and is not `Copy` in both bindings.
            let number = |kind: &kind| unsafe { *std::ptr::from_ref(kind).cast::<u32>() };
            kinds.iter().any(|kind| number(kind) == event.kind)
        };
        let (device, own) = (&self.name, self.device().addr());
        let end = |problem: String, is_hit: &dyn Fn(&Attachment) -> bool| {
            // A log may be slow, and meanwhile another queue pair could get the same address.
            let status = Status::unavailable(problem.clone());
            channel.end_where(|it| it.device == own && is_hit(it), &status);
            tracing::warn!(device, event = event.kind, "{problem}");
        };
        if is(&[kind::IBV_EVENT_PORT_ERR]) {
            let problem = format!("port {port} of the RDMA device {device} went down");
            end(problem, &|it| c_int::from(it.port) == port);
        } else if is(&[kind::IBV_EVENT_PORT_ACTIVE]) {
            tracing::info!(device, "port {port} of the RDMA device {device} is up");
        } else if is(&[kind::IBV_EVENT_DEVICE_FATAL]) {
            self.is_lost.store(true, Relaxed);
            let problem = format!("the RDMA device {device} failed or was removed");
            end(problem, &|_| true);
        } else if is(&[
            kind::IBV_EVENT_QP_FATAL,
            kind::IBV_EVENT_QP_REQ_ERR,
            kind::IBV_EVENT_QP_ACCESS_ERR,
            kind::IBV_EVENT_CQ_ERR,
            kind::IBV_EVENT_SRQ_ERR,
        ]) {
            let problem = match is(&[kind::IBV_EVENT_QP_ACCESS_ERR]) {
                true => format!("an RDMA peer of {device} named memory that was not opened to it"),
                false => format!("a queue on the RDMA device {device} failed"),
            };
            end(problem, &|it| it.queues.contains(&address));
        } else {
            tracing::debug!(device, event = event.kind, "an event of the RDMA device");
        }
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: whatever was made in the context held it, so it is gone.
        unsafe { sys::ibv_close_device(raw) };
    }
}

/// A protection domain.
pub(crate) struct Domain {
    raw: Handle<sys::ibv_pd>,
    _context: Arc<DeviceContext>,
}

impl Domain {
    pub(super) fn new(context: &Arc<DeviceContext>) -> io::Result<Self> {
        Ok(Self {
            // SAFETY: the domain will hold the context.
            raw: created(unsafe { sys::ibv_alloc_pd(context.raw()) })?,
            _context: context.clone(),
        })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.get()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: whatever was made in the domain held it, so it is gone.
        unsafe { sys::ibv_dealloc_pd(raw) };
    }
}

/// A memory region.
pub(crate) struct Region {
    raw: Handle<sys::ibv_mr>,
    _domain: Arc<Domain>,
}

impl Region {
    /// # Safety
    ///
    /// The bytes stay mapped until the region is dropped.
    pub(super) unsafe fn new(
        domain: &Arc<Domain>,
        bytes: *mut [u8],
        Rights {
            local_write,
            remote,
        }: Rights,
    ) -> io::Result<(Self, Keys)> {
        let right = |access, right: rights| u32::from(remote.contains(access)) * right.0;
        let flags = (u32::from(local_write) * rights::IBV_ACCESS_LOCAL_WRITE.0)
            | right(Access::READ, rights::IBV_ACCESS_REMOTE_READ)
            | right(Access::WRITE, rights::IBV_ACCESS_REMOTE_WRITE)
            | right(Access::ATOMIC, rights::IBV_ACCESS_REMOTE_ATOMIC);
        // SAFETY: the caller's promise, and the region will hold the domain.
        let register = |flags: u32| unsafe {
            created(sys::ibv_reg_mr(
                domain.raw(),
                bytes.cast(),
                bytes.len(),
                flags as _,
            ))
        };
        // Closed memory is read only after a completion, which no write passes. A peer's writes to
        // a region must stay in order.
        let relaxed =
            (remote == Access::NONE).then(|| register(flags | sys::ACCESS_RELAXED_ORDERING));
        let raw = relaxed
            .and_then(Result::ok)
            .map_or_else(|| register(flags), Ok)?;
        // SAFETY: the region is live.
        let (local, remote) = unsafe { ((*raw.get()).lkey, (*raw.get()).rkey) };
        let _domain = domain.clone();
        Ok((Self { raw, _domain }, Keys { local, remote }))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the region is live, and is held for as long as any posted work names it.
        unsafe { sys::ibv_dereg_mr(raw) };
    }
}
