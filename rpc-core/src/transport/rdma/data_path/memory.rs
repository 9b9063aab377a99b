//! Registered memory, and its account against the memlock limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use super::nic::{Keys, Nic, Rights, Sge};
use crate::memory::{Access, Pages};
use crate::types::Status;

/// What memory is pinned for.
#[derive(Clone, Copy)]
pub(super) enum Use {
    /// What a connection cannot do without.
    Needed,
    /// More packet buffers than that, while all of them stay within a quarter of the limit.
    Spare,
    /// Pools and regions, which get half of it.
    Data,
}

/// How much a process may pin, and has.
pub(crate) struct Memlock {
    limit: Box<dyn Fn() -> Option<usize> + Send + Sync>,
    packets: AtomicUsize,
    data: AtomicUsize,
}

/// Bytes that count toward the limit until this is dropped.
pub(super) struct Share(Arc<Memlock>, Use, usize);

impl Memlock {
    pub(crate) fn new(limit: impl Fn() -> Option<usize> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            limit: Box::new(limit),
            packets: 0.into(),
            data: 0.into(),
        })
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        (self.limit)()
    }

    pub(super) fn allowance(&self, purpose: Use) -> usize {
        match (purpose, self.limit()) {
            (Use::Spare, Some(limit)) => limit / 4,
            (Use::Data, Some(limit)) => limit / 2,
            _ => usize::MAX,
        }
    }

    pub(super) fn pinned(&self) -> usize {
        self.packets.load(Relaxed) + self.data.load(Relaxed)
    }

    fn total(&self, purpose: Use) -> &AtomicUsize {
        match purpose {
            Use::Needed | Use::Spare => &self.packets,
            Use::Data => &self.data,
        }
    }

    pub(super) fn take(self: &Arc<Self>, purpose: Use, len: usize) -> io::Result<Share> {
        let (len, most) = (whole_pages(len), self.allowance(purpose));
        let add = |sum: usize| sum.checked_add(len).filter(|sum| *sum <= most);
        match self.total(purpose).fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Share(self.clone(), purpose, len)),
            Err(_) => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        }
    }

    /// Explains the failure of a call that pins memory. On hardware, making a queue does so too.
    pub(crate) fn explain(&self, what: &str, error: io::Error) -> Status {
        match (error.raw_os_error(), self.limit()) {
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Status::resource_exhausted(format!(
                "cannot {what}: the memlock limit is {} KiB, and ringcall has registered {} KiB; \
                 raise it with `ulimit -l`, systemd's `LimitMEMLOCK=` or Docker's `--ulimit memlock=-1`",
                limit / 1024,
                self.pinned() / 1024,
            )),
            _ => Status::unavailable(format!("cannot {what}: {error}")).with_source(error),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.total(self.1).fetch_sub(self.2, Relaxed);
    }
}

fn whole_pages(len: usize) -> usize {
    len.next_multiple_of(rustix::param::page_size())
}

/// Zeroed pages that serve nothing else, since a forked child may be denied them.
pub(super) struct Pinned<N: Nic> {
    _region: N::Region,
    pub(super) keys: Keys,
    pages: Pages,
    _share: Share,
}

impl<N: Nic> Pinned<N> {
    /// Registers at least `len` bytes, which must be under 4 GiB.
    pub(super) fn new(
        nic: &N,
        domain: &N::Domain,
        len: usize,
        purpose: Use,
        remote: Access,
    ) -> Result<Self, Status> {
        let len = whole_pages(len);
        let pin = || {
            let share = nic.memlock().take(purpose, len)?;
            let pages = Pages::private(len, nic.attributes().numa_node)?;
            let bytes = ptr::slice_from_raw_parts_mut(pages.as_ptr(), len);
            // SAFETY: the order of the fields drops the region before the pages.
            let (region, keys) = unsafe { nic.register(domain, bytes, Rights::writable(remote)) }?;
            Ok(Self {
                _region: region,
                keys,
                pages,
                _share: share,
            })
        };
        pin().map_err(|error| {
            let what = format!("register {} KiB with {}", len / 1024, nic.attributes().name);
            nic.memlock().explain(&what, error)
        })
    }

    pub(super) fn sge(&self) -> Sge {
        Sge::new(self.pages.as_ptr(), self.pages.len(), self.keys.local)
    }
}
