//! An open device, and its domains and memory regions.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::{io, mem};

use libc::c_int;

use super::async_event::AsyncEvent;
use super::channel::Channel;
use super::descriptor::Descriptor;
use super::sys::{self, Handle, created, ibv_access_flags as rights};
use super::{Keys, Rights};
use crate::memory::Access;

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
        // SAFETY: the context is open, and both structures have one layout.
        let read = || unsafe {
            let mut event: AsyncEvent = mem::zeroed();
            let code = sys::ibv_get_async_event(self.raw(), (&raw mut event).cast());
            sys::returned(code).map(|()| event)
        };
        while !self.is_lost.load(Relaxed) {
            let read = poll_fn(|cx| descriptor.poll_read(cx, read)).await.ok();
            let event = read.unwrap_or(AsyncEvent::DEVICE_FATAL);
            self.is_lost.store(event.is_fatal_to_device(), Relaxed);
            let acknowledge = || {
                if let Some(mut event) = read {
                    // SAFETY: it was read, and is acknowledged once.
                    unsafe { sys::ibv_ack_async_event((&raw mut event).cast()) };
                }
            };
            event.act(
                &self.name,
                self.device().addr(),
                &channel.watchers,
                acknowledge,
            );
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
