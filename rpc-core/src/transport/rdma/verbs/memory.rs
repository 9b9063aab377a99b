//! Memory that is registered with a device.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::device::Device;
use super::sys::{self, Handle, created, ibv_access_flags as access};
use super::{Registration, Sge, cannot};
use crate::memory::Pages;
use crate::sys::fork::PerProcess;
use crate::types::Status;

/// The bytes that the process has registered for single connections, and for pools.
static REGIONS: PerProcess<AtomicUsize> = PerProcess::new(AtomicUsize::default);
static SLABS: PerProcess<AtomicUsize> = PerProcess::new(AtomicUsize::default);

/// The most that this process may pin, if it has a limit that applies to it.
pub(super) fn memlock_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// The most that pools may register. They can do without, and new connections cannot, so half of
/// the memlock limit is left to those.
pub(super) fn slab_allowance() -> usize {
    let half = memlock_limit().and_then(|limit| (limit / 2).try_into().ok());
    half.unwrap_or(usize::MAX)
}

/// Bytes that count toward a total until this is dropped.
struct Share(&'static AtomicUsize, usize);

impl Share {
    fn take(total: &'static AtomicUsize, len: usize, most: usize) -> io::Result<Self> {
        let add = |sum: usize| sum.checked_add(len).filter(|sum| *sum <= most);
        match total.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(total, len)),
            Err(_) => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// A memory region, closed to remote access but through a memory window.
pub(super) struct Registered {
    raw: Handle<sys::ibv_mr>,
    _share: Share,
    _device: Arc<Device>,
}

impl Registered {
    /// Registers the pages of a pool.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until the result is dropped.
    pub(super) unsafe fn slab(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
    ) -> Result<Self, Status> {
        let share = Share::take(&SLABS, len, slab_allowance());
        // SAFETY: the caller's promise.
        let made = share.and_then(|share| unsafe { Self::new(device, start, share) });
        made.map_err(|error| {
            let (size, name) = (len / 1024, &device.features.name);
            let what = format!("register {size} KiB of a pool with {name}, as pools get half of the lockable memory");
            cannot_pin(&what, error)
        })
    }

    /// Registers bytes for one connection.
    ///
    /// # Safety
    ///
    /// They stay mapped until the result is dropped.
    pub(super) unsafe fn bytes(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(device, start, Share::take(&REGIONS, len, usize::MAX)?) }
    }

    /// # Safety
    ///
    /// The bytes of `share`, from `start`, stay mapped until the result is dropped.
    unsafe fn new(device: &Arc<Device>, start: *mut u8, share: Share) -> io::Result<Self> {
        let rights = match device.features.memory_windows {
            true => access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_MW_BIND,
            false => access::IBV_ACCESS_LOCAL_WRITE,
        };
        // SAFETY: the caller's promise, and the region will hold the domain.
        let raw = unsafe { sys::ibv_reg_mr(device.domain(), start.cast(), share.1, rights.0 as _) };
        Ok(Self {
            raw: created(raw)?,
            _share: share,
            _device: device.clone(),
        })
    }

    pub(super) fn registration(&self) -> Registration {
        Registration {
            handle: self.raw.get().expose_provenance(),
            // SAFETY: the region is live.
            key: unsafe { (*self.raw.get()).lkey },
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the region is live. A link holds the memory that its work and memory windows
        // name, and with it the region, so none of them is left.
        unsafe { sys::ibv_dereg_mr(raw) };
    }
}

/// One connection's own zeroed pages. Nothing else shares them, since a child may be denied them.
pub(super) struct Region {
    registered: Registered,
    pages: Pages,
}

impl Region {
    /// Registers at least `len` bytes, which must be under 4 GiB.
    pub(super) fn new(device: &Arc<Device>, len: usize) -> Result<Self, Status> {
        let len = len.next_multiple_of(rustix::param::page_size());
        let pages = Pages::private(len, None).map_err(io::Error::from);
        let pages = pages.map_err(cannot("map memory for RDMA"))?;
        // SAFETY: the order of the fields drops the pages last.
        let registered = unsafe { Registered::bytes(device, pages.as_ptr(), len) };
        let what = format!("register {} KiB with {}", len / 1024, device.features.name);
        let registered = registered.map_err(|error| cannot_pin(&what, error))?;
        Ok(Self { registered, pages })
    }

    pub(super) fn registration(&self) -> Registration {
        self.registered.registration()
    }

    pub(super) fn sge(&self) -> Sge {
        let start = self.registration().at(self.pages.as_ptr());
        start.part(0, self.pages.len())
    }
}

/// Explains the failure of a call that pins memory. On hardware, making a queue does so too.
pub(super) fn cannot_pin(what: &str, error: io::Error) -> Status {
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Status::resource_exhausted(format!(
            "cannot {what}: the memlock limit is {} KiB, and ringcall has registered {} KiB; \
             raise it with `ulimit -l`, systemd's `LimitMEMLOCK=` or Docker's `--ulimit memlock=-1`",
            limit / 1024,
            (REGIONS.load(Relaxed) + SLABS.load(Relaxed)) / 1024,
        )),
        _ => cannot(what)(error),
    }
}
