//! One step of a pool's growth: a mapping that is cut into blocks of one size.

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak};

use super::pages::Pages;
use crate::sys::fork::{Generation, LeakInChild, PerProcess};
use crate::sys::lock;
use crate::types::Status;

/// Every slab that this process made, by its first address, with its length.
static SLABS: PerProcess<RwLock<Slabs>> = PerProcess::new(RwLock::default);

type Registration = (usize, Arc<dyn Any + Send + Sync>);
type Slabs = BTreeMap<usize, (usize, Weak<Slab>)>;

/// It lives until its pool has let go of it and its last buffer is dropped.
pub(crate) struct Slab {
    /// These come first, so that they are dropped while the pages are still mapped.
    registrations: LeakInChild<Mutex<Vec<Registration>>>,
    pages: Pages,
    fd: Mutex<Option<OwnedFd>>,
    block: usize,
    generation: Generation,
    free: Mutex<Free>,
    /// Its address tells the pool from others.
    pub(super) usage: Arc<Usage>,
    /// It stands in for a slab that peers could map, and ends with its one buffer.
    pub(super) is_stand_in: bool,
}

/// A pool's counts of bytes, which its slabs keep.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) in_use: AtomicUsize,
    pub(super) stand_ins: AtomicUsize,
}

struct Free {
    /// The offsets of blocks that have come back. The last is likeliest to be in a cache.
    returned: Vec<usize>,
    /// No block from this offset on has been used.
    fresh: usize,
}

impl Slab {
    pub(super) fn new(
        pages: Pages,
        fd: Option<OwnedFd>,
        block: usize,
        usage: Arc<Usage>,
        is_stand_in: bool,
    ) -> Arc<Self> {
        if is_stand_in {
            usage.stand_ins.fetch_add(pages.len(), Relaxed);
        }
        let slab = Arc::new(Self {
            registrations: LeakInChild::new(Mutex::default()),
            pages,
            fd: Mutex::new(fd),
            block,
            generation: Generation::current(),
            free: Mutex::new(Free {
                returned: Vec::new(),
                fresh: 0,
            }),
            usage,
            is_stand_in,
        });
        let mut slabs = SLABS.write().unwrap_or_else(PoisonError::into_inner);
        slabs.insert(slab.as_ptr().addr(), (slab.len(), Arc::downgrade(&slab)));
        slab
    }

    /// The slab of any pool that `bytes` lie in, and their offset there.
    pub(crate) fn of(bytes: *const [u8]) -> Option<(Arc<Self>, usize)> {
        let slabs = SLABS.read().unwrap_or_else(PoisonError::into_inner);
        let (start, (len, slab)) = slabs.range(..=bytes.addr()).next_back()?;
        let offset = bytes.addr() - start;
        if offset >= *len || bytes.len() > len - offset {
            return None;
        }
        Some((slab.upgrade()?, offset))
    }

    /// The first byte, which starts a page.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.pages.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }

    /// The size of its blocks: what any slice of a buffer keeps from being reused.
    pub(crate) fn block(&self) -> usize {
        self.block
    }

    /// The descriptor through which another process can read it, unless its pool is private. It
    /// may be closed once every reader has it.
    pub(crate) fn fd(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        lock(&self.fd)
    }

    /// What is kept with the slab under `key`, such as its memory region on one device. It is made
    /// on first use, and the slab drops its `Arc` just before the pages are unmapped.
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    pub(crate) fn registration<T: Any + Send + Sync>(
        &self,
        key: usize,
        make: impl FnOnce() -> Result<T, Status>,
    ) -> Result<Arc<T>, Status> {
        let mut all = lock(&self.registrations);
        let mut matching = all.iter().filter(|(known, _)| *known == key);
        if let Some(found) = matching.find_map(|(_, any)| any.clone().downcast().ok()) {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        all.push((key, made.clone()));
        Ok(made)
    }

    /// Whether it is the parent's in a forked child, which may not write to it.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// The offset of a block that is now the caller's alone, and whether it was used before.
    pub(super) fn take(&self) -> Option<(usize, bool)> {
        if self.is_inherited() {
            return None;
        }
        let mut free = lock(&self.free);
        let taken = match free.returned.pop() {
            Some(offset) => (offset, true),
            None if self.block <= self.len() - free.fresh => {
                free.fresh += self.block;
                (free.fresh - self.block, false)
            }
            None => return None,
        };
        self.usage.in_use.fetch_add(self.block, Relaxed);
        Some(taken)
    }

    pub(super) fn put_back(&self, offset: usize) {
        if !self.is_inherited() {
            lock(&self.free).returned.push(offset);
        }
        self.usage.in_use.fetch_sub(self.block, Relaxed);
    }

    /// Whether its pool loses nothing by giving it up.
    pub(super) fn is_unused(&self) -> bool {
        if self.is_inherited() {
            return true;
        }
        let free = lock(&self.free);
        free.returned.len() * self.block == free.fresh
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if self.is_stand_in {
            self.usage.stand_ins.fetch_sub(self.len(), Relaxed);
        }
        let mut slabs = SLABS.write().unwrap_or_else(PoisonError::into_inner);
        slabs.remove(&self.as_ptr().addr());
    }
}
