//! One step of a pool's growth: a mapping that is cut into blocks of one size.
//!
//! A slab that a few buffers keep alive is *retired*: it leaves its pool, frees every page that they
//! do not lie on, and is ordinary memory to the transports from then on.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use rustix::param::page_size;

use super::Remnant;
use super::budget::Charge;
use super::pages::{self, Pages};
use crate::sys::fork::{Generation, LeakInChild, PerProcess};
use crate::sys::lock;
use crate::types::Status;

/// Every slab that this process made and has not retired, by its first address, with its length.
static SLABS: PerProcess<RwLock<Slabs>> = PerProcess::new(RwLock::default);

type Registration = (usize, Arc<dyn Any + Send + Sync>);
type Slabs = BTreeMap<usize, (usize, Weak<Slab>)>;

/// It lives until its pool has let go of it and its last buffer is dropped.
pub(crate) struct Slab {
    /// These come first, so that they are dropped while the pages are still mapped.
    registrations: LeakInChild<Mutex<Vec<Registration>>>,
    pages: Pages,
    block: usize,
    generation: Generation,
    state: Mutex<State>,
    /// For each block, whether a buffer holds it that has not been frozen.
    writable: Box<[AtomicBool]>,
    /// It has given a block, or been sent from, since it was last asked.
    is_active: AtomicBool,
    is_retired: AtomicBool,
    /// Its address tells the pool from others.
    pub(super) usage: Arc<Usage>,
}

/// A pool's counts of bytes, which its slabs keep.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) in_use: AtomicUsize,
    /// The blocks that shared-memory peers hold, once for each loan.
    pub(super) lent: AtomicUsize,
    /// The memory of the slabs that live on outside the pool's lists.
    pub(super) unlisted: AtomicUsize,
}

struct State {
    /// The offsets of blocks that have come back. The last is likeliest to be in a cache.
    returned: Vec<usize>,
    /// No block from this offset on has been used.
    fresh: usize,
    backing: Backing,
    fd: Option<OwnedFd>,
    charge: Option<Charge>,
    loans: usize,
    /// Its part of [`Usage::unlisted`].
    unlisted: usize,
}

enum Backing {
    Private,
    /// A file that no peer has seen.
    File,
    /// A file that peers may have mapped, of which no page can be freed.
    Sealed,
    Retired(Remnant),
}

impl Slab {
    pub(super) fn new(
        pages: Pages,
        fd: Option<OwnedFd>,
        charge: Option<Charge>,
        block: usize,
        usage: Arc<Usage>,
    ) -> Arc<Self> {
        let slab = Arc::new(Self {
            registrations: LeakInChild::new(Mutex::default()),
            writable: (0..pages.len() / block).map(|_| false.into()).collect(),
            pages,
            block,
            generation: Generation::current(),
            state: Mutex::new(State {
                returned: Vec::new(),
                fresh: 0,
                backing: fd.as_ref().map_or(Backing::Private, |_| Backing::File),
                fd,
                charge,
                loans: 0,
                unlisted: 0,
            }),
            is_active: true.into(),
            is_retired: false.into(),
            usage,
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
        let slab = slab.upgrade()?;
        slab.is_active.store(true, Relaxed);
        Some((slab, offset))
    }

    fn hide(&self) {
        let mut slabs = SLABS.write().unwrap_or_else(PoisonError::into_inner);
        // The application may have given the same memory twice.
        let start = self.as_ptr().addr();
        if (slabs.get(&start)).is_some_and(|(_, known)| std::ptr::eq(known.as_ptr(), self)) {
            slabs.remove(&start);
        }
    }

    /// The first byte, which starts a page unless the memory is the application's.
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

    /// Has `pass` give another process a descriptor through which it can only read the slab, if
    /// there is one.
    pub(crate) fn share<T>(&self, pass: impl FnOnce(BorrowedFd<'_>) -> T) -> Option<T> {
        let state = &mut *lock(&self.state);
        let fd = state.fd.as_ref()?.as_fd();
        if matches!(state.backing, Backing::File) {
            pages::seal_against_writing(fd).ok()?;
            state.backing = Backing::Sealed;
        }
        Some(pass(fd))
    }

    /// Closes the descriptor, once every reader has it.
    pub(crate) fn stop_sharing(&self) {
        lock(&self.state).fd = None;
    }

    /// Notes that a peer is to read one of its blocks through the file, unless it is retired.
    pub(crate) fn lend(self: &Arc<Self>) -> Option<Lent> {
        let mut state = lock(&self.state);
        if matches!(state.backing, Backing::Retired(_)) {
            return None;
        }
        state.loans += 1;
        self.usage.lent.fetch_add(self.block, Relaxed);
        Some(Lent(self.clone()))
    }

    /// What is kept with the slab under `key`, such as its memory region on one device. It is made
    /// on first use. The slab may drop its own `Arc` at any time, so the caller keeps this one for
    /// as long as it is used, and no longer than a buffer of the slab.
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    pub(crate) fn lease<T: Any + Send + Sync>(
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
        let mut state = lock(&self.state);
        let (offset, reused) = match state.returned.pop() {
            Some(offset) => (offset, true),
            None if self.block <= self.len() - state.fresh => {
                state.fresh += self.block;
                (state.fresh - self.block, self.pages.is_foreign())
            }
            None => return None,
        };
        self.writable[offset / self.block].store(true, Relaxed);
        self.is_active.store(true, Relaxed);
        self.usage.in_use.fetch_add(self.block, Relaxed);
        Some((offset, reused))
    }

    /// Says that the block at `offset` is not written again until it has been put back.
    pub(super) fn freeze(&self, offset: usize) {
        self.writable[offset / self.block].store(false, Release);
    }

    pub(crate) fn is_frozen(&self, offset: usize) -> bool {
        !self.writable[offset / self.block].load(Acquire)
    }

    pub(super) fn put_back(&self, offset: usize) {
        if !self.is_inherited() {
            self.freeze(offset);
            let state = &mut *lock(&self.state);
            if let Backing::Retired(remnant) = &mut state.backing {
                // SAFETY: the block was held when the slab was retired, and its buffer has gone.
                unsafe { remnant.release(&self.pages, offset..offset + self.block) };
                let left = remnant.len();
                self.count_unlisted(state, left);
            } else {
                state.returned.push(offset);
            }
        }
        self.usage.in_use.fetch_sub(self.block, Relaxed);
    }

    /// Whether it has not been used since this was last called.
    pub(super) fn was_idle(&self) -> bool {
        !self.is_active.swap(false, Relaxed)
    }

    /// The bytes of the blocks that are held, and of those that have been and are free again. A
    /// forked child has neither.
    pub(super) fn occupancy(&self) -> (usize, usize) {
        if self.is_inherited() {
            return (0, 0);
        }
        let state = lock(&self.state);
        let returned = state.returned.len() * self.block;
        (state.fresh - returned, returned)
    }

    /// Whether its pool loses nothing by giving it up.
    pub(super) fn is_unused(&self) -> bool {
        self.occupancy().0 == 0
    }

    /// Whether it is worth retiring, and could be retired now.
    pub(super) fn is_sparse(&self) -> bool {
        let (held, _) = self.occupancy();
        let on_pages = held / self.block * self.block.max(page_size());
        (1..=self.len() / 4).contains(&held)
            && on_pages <= self.len() / 8 * 7
            && self.can_retire(&lock(&self.state))
    }

    fn can_retire(&self, state: &State) -> bool {
        let is_still = || state.loans == 0 && self.writable.iter().all(|one| !one.load(Acquire));
        !matches!(state.backing, Backing::Sealed) || is_still()
    }

    /// Says that it is in no list of its pool, and so gives no more blocks.
    pub(super) fn unlist(&self) {
        if !self.is_inherited() {
            self.count_unlisted(&mut lock(&self.state), self.len());
        }
    }

    fn count_unlisted(&self, state: &mut State, bytes: usize) {
        let more = bytes.wrapping_sub(std::mem::replace(&mut state.unlisted, bytes));
        self.usage.unlisted.fetch_add(more, Relaxed);
    }

    /// Retires a slab that has been unlisted, and says whether it could.
    pub(super) fn retire(&self) -> bool {
        if self.is_inherited() {
            return true;
        }
        let mut state = lock(&self.state);
        assert!(state.unlisted > 0 && !self.is_retired());
        if !self.can_retire(&state) {
            return false;
        }
        let held = self.held_blocks(&mut state);
        // SAFETY: no other block is given out again. In a sealed file these are all frozen.
        let remnant = unsafe {
            match state.backing {
                Backing::Sealed => Remnant::copied(&self.pages, &held),
                Backing::File => Ok(Remnant::in_place(&self.pages, &held, true)),
                _ => Ok(Remnant::in_place(&self.pages, &held, false)),
            }
        };
        let Ok(remnant) = remnant else { return false };
        self.count_unlisted(&mut state, remnant.len());
        (state.backing, state.fd, state.returned) = (Backing::Retired(remnant), None, Vec::new());
        self.is_retired.store(true, Relaxed);
        // What is left is the application's.
        let charge = state.charge.take();
        drop((state, charge));
        self.hide();
        lock(&self.registrations).clear();
        true
    }

    fn held_blocks(&self, state: &mut State) -> Vec<Range<usize>> {
        state.returned.sort_unstable();
        let used = (0..state.fresh).step_by(self.block);
        let held = used.filter(|offset| state.returned.binary_search(offset).is_err());
        held.map(|offset| offset..offset + self.block).collect()
    }

    /// Whether it has been retired. No loan was out then, and none is made again.
    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        self.usage.unlisted.fetch_sub(state.unlisted, Relaxed);
        std::mem::forget(state.charge.take_if(|_| self.generation.is_inherited()));
        self.hide();
    }
}

/// A block that a peer may read through its slab's file, which keeps the slab from being retired.
pub(crate) struct Lent(Arc<Slab>);

impl Lent {
    /// What it keeps of its pool.
    pub(crate) fn weight(&self) -> usize {
        self.0.block
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            lock(&self.0.state).loans -= 1;
        }
        self.0.usage.lent.fetch_sub(self.0.block, Relaxed);
    }
}
