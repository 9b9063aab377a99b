//! Size-classed memory that transports can lend.

mod foreign;
mod shrink;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;

use super::budget::Account;
use super::pages::{HUGE_PAGE, Pages};
use super::slab::Usage;
use super::{Buffer, Slab};
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::lock;
use crate::types::Status;

/// The smallest block, so that no two buffers share a cache line.
const LINE: usize = 64;
const PAGE: usize = 4 << 10;

/// A size class doubles its memory as it grows, from this much.
const FIRST_STEP: usize = 64 << 10;

/// The limit of the pool behind connections that have none of their own.
const PROCESS_LIMIT: usize = 1 << 30;

/// Memory for large messages, which shared memory and RDMA send with no copy.
///
/// Clones are the same pool. It maps nothing until it is used, and then grows in steps, on
/// transparent huge pages where the host offers them. It gives back what has not been used for a
/// few seconds. Shared-memory peers read it in place once it has been given to a builder's
/// `share_pool`.
///
/// ```
/// let pool = ringcall::Pool::new(64 << 20);
/// let mut buffer = pool.alloc(4096)?;
/// buffer[..5].copy_from_slice(b"hello");
/// let block: ringcall::Bytes = buffer.freeze();
/// assert_eq!(pool.in_use(), 4096);
/// drop(block);
/// assert_eq!(pool.in_use(), 0);
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    kind: Kind,
    limit: usize,
    usage: Arc<Usage>,
    /// The slabs of each block size, oldest first.
    classes: Mutex<BTreeMap<usize, Vec<Arc<Slab>>>>,
    /// Held while the pool grows, which is slow and must not hold up those who find a free block.
    growing: Mutex<()>,
    holders: Mutex<Vec<Arc<dyn LoanHolder>>>,
    /// The process in which a sweep is due.
    sweeper: Mutex<Option<Generation>>,
}

type Register = Box<dyn Fn(&Slab) -> Result<(), Status> + Send + Sync>;

enum Kind {
    /// The user's own.
    Shareable { reserved_pages: bool },
    /// A shared-memory connection's. On a server its slabs count in the connection's account.
    OnePeer(Option<Account>),
    /// It has one slab of the application's memory, for good.
    Foreign,
    Private {
        node: Option<u32>,
        generation: Generation,
        register: Register,
    },
}

/// What a buffer is wanted for.
#[derive(Clone, Copy)]
struct Need {
    len: usize,
    /// The caller cannot wait for the page faults of a large slab.
    hurried: bool,
}

/// Holds a pool's buffers for a peer that releases them without waking this process.
pub(crate) trait LoanHolder: Send + Sync {
    /// Drops the buffers that have been released.
    fn collect(&self);

    /// Whether it holds nothing, and never will again.
    fn is_finished(&self) -> bool;
}

impl Pool {
    /// A pool that maps at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let reserved_pages = false;
        Self::of_kind(Kind::Shareable { reserved_pages }, limit)
    }

    /// The same, whose large slabs take the 2 MiB pages that the host has reserved
    /// (`vm.nr_hugepages`) while any are free.
    pub fn with_huge_pages(limit: usize) -> Self {
        let reserved_pages = true;
        Self::of_kind(Kind::Shareable { reserved_pages }, limit)
    }

    /// The pool of one shared-memory connection.
    pub(crate) fn for_one_peer(limit: usize, account: Option<Account>) -> Self {
        Self::of_kind(Kind::OnePeer(account), limit)
    }

    /// A pool that no other process can map, on NUMA node `node`. A new slab is used only if
    /// `register` accepts it.
    pub(crate) fn private(
        limit: usize,
        node: Option<u32>,
        register: impl Fn(&Slab) -> Result<(), Status> + Send + Sync + 'static,
    ) -> Self {
        let kind = Kind::Private {
            node,
            generation: Generation::current(),
            register: Box::new(register),
        };
        Self::of_kind(kind, limit)
    }

    /// The pool for links that have none.
    pub(crate) fn of_process() -> &'static Self {
        static POOL: PerProcess<Pool> =
            PerProcess::new(|| Pool::private(PROCESS_LIMIT, None, |_| Ok(())));
        &POOL
    }

    fn of_kind(kind: Kind, limit: usize) -> Self {
        Self(Arc::new(Inner {
            kind,
            limit,
            usage: Arc::default(),
            classes: Mutex::default(),
            growing: Mutex::default(),
            holders: Mutex::default(),
            sweeper: Mutex::default(),
        }))
    }

    /// A buffer of `len` zeros.
    ///
    /// # Errors
    ///
    /// `ResourceExhausted`, at once, if the pool or the host has no room. It never waits.
    pub fn alloc(&self, len: usize) -> Result<Buffer, Status> {
        let hurried = false;
        let mut buffer = self.find(Need { len, hurried })?;
        buffer.clear();
        Ok(buffer)
    }

    /// An empty buffer with room for `capacity` bytes, to be filled through
    /// [`BufMut`](bytes::BufMut). Nothing is zeroed, so a large one costs no more than a small one.
    /// It fails as [`alloc`](Self::alloc) does.
    ///
    /// ```
    /// use ringcall::bytes::BufMut;
    ///
    /// let mut buffer = ringcall::Pool::new(64 << 20).alloc_empty(1 << 20)?;
    /// buffer.put_slice(b"hello");
    /// assert_eq!(buffer.freeze(), "hello");
    /// # Ok::<(), ringcall::Status>(())
    /// ```
    pub fn alloc_empty(&self, capacity: usize) -> Result<Buffer, Status> {
        let (len, hurried) = (capacity, false);
        let mut buffer = self.find(Need { len, hurried })?;
        buffer.truncate(0);
        Ok(buffer)
    }

    /// The most that it maps, in bytes.
    pub fn limit(&self) -> usize {
        self.0.limit
    }

    /// The bytes of the buffers that this process or a peer holds, each rounded up to its size
    /// class.
    pub fn in_use(&self) -> usize {
        self.collect();
        self.0.usage.in_use.load(Relaxed)
    }

    /// A buffer with old contents, for a caller that overwrites all of it before anyone sees it.
    /// It is quick enough to call under a connection's lock.
    pub(crate) fn alloc_uncleared(&self, len: usize) -> Result<Buffer, Status> {
        self.find(Need { len, hurried: true })
    }

    fn find(&self, need: Need) -> Result<Buffer, Status> {
        let len = need.len;
        if let Kind::Foreign = self.0.kind {
            return self.take_foreign(len);
        }
        let block = size_class(len).filter(|block| *block <= self.0.limit);
        let block = block.ok_or_else(|| self.exhausted(len))?;
        if let Some(buffer) = self.take(block..=block, len) {
            return Ok(buffer);
        }
        self.collect();
        if let Some(buffer) = self.take(block..=block, len) {
            return Ok(buffer);
        }
        self.grow(block, need).or_else(|error| {
            let retiring = || (!need.hurried).then(|| self.grow_by_retiring(block, need))?;
            let larger = self.take(block..=usize::MAX, len);
            larger.or_else(retiring).ok_or(error)
        })
    }

    /// A buffer that holds a copy of `bytes`.
    #[cfg(test)]
    pub(crate) fn copy(&self, bytes: &[u8]) -> Result<Buffer, Status> {
        let mut buffer = self.alloc_uncleared(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    pub(crate) fn is_half_held(&self) -> bool {
        self.0.usage.in_use.load(Relaxed) >= self.0.limit / 2
    }

    /// The bytes that shared-memory peers hold. A block counts once for each loan.
    pub(crate) fn lent(&self) -> usize {
        self.0.usage.lent.load(Relaxed)
    }

    pub(crate) fn owns(&self, slab: &Slab) -> bool {
        Arc::ptr_eq(&self.0.usage, &slab.usage)
    }

    /// Keeps `holder` until it is finished, and asks it for buffers before growing.
    pub(crate) fn add_holder(&self, holder: Arc<dyn LoanHolder>) {
        self.collect();
        lock(&self.0.holders).push(holder);
    }

    fn collect(&self) {
        // A buffer may be wrapped in a user's type, whose drop must not run under the lock.
        let holders = lock(&self.0.holders).clone();
        holders.iter().for_each(|holder| holder.collect());
        if holders.iter().any(|holder| holder.is_finished()) {
            lock(&self.0.holders).retain(|holder| !holder.is_finished());
        }
    }

    fn take(&self, blocks: std::ops::RangeInclusive<usize>, len: usize) -> Option<Buffer> {
        let classes = lock(&self.0.classes);
        let mut slabs = classes.range(blocks).flat_map(|(_, slabs)| slabs);
        slabs.find_map(|slab| Buffer::take(slab, len))
    }

    #[cold]
    fn grow(&self, block: usize, need: Need) -> Result<Buffer, Status> {
        let _growing = lock(&self.0.growing);
        if let Some(buffer) = self.take(block..=block, need.len) {
            return Ok(buffer);
        }
        let step = self.mapped(|size| size == block).max(FIRST_STEP);
        // Large steps stall their caller, and strand memory that other sizes may need.
        let largest = HUGE_PAGE.clamp(self.0.limit / 64, self.0.limit / 16);
        let (slab, is_stand_in) = self.map(block, step.min(largest), need).or_else(|_| {
            self.unmap_unused();
            self.map(block, block, need)
        })?;
        let buffer = Buffer::take(&slab, need.len).expect("a new slab has a free block");
        // A stand-in is not kept, so that the next buffer is a new attempt.
        if is_stand_in {
            slab.unlist();
        } else {
            lock(&self.0.classes).entry(block).or_default().push(slab);
            self.keep_sweeping();
        }
        Ok(buffer)
    }

    /// The bytes in the slabs of the chosen block sizes.
    fn mapped(&self, chosen: impl Fn(usize) -> bool) -> usize {
        let classes = lock(&self.0.classes);
        let slabs = classes.values().flatten();
        let slabs = slabs.filter(|slab| chosen(slab.block()));
        slabs.map(|slab| slab.len()).sum()
    }

    /// Makes a slab of about `step` bytes, and says whether it only stands in for one that peers
    /// could map.
    fn map(&self, block: usize, step: usize, need: Need) -> Result<(Arc<Slab>, bool), Status> {
        let mapped = self.mapped(|_| true) + self.0.usage.unlisted.load(Relaxed);
        // A forked child may hold buffers in slabs that it has given up.
        let taken = mapped.max(self.0.usage.in_use.load(Relaxed));
        let room = self.0.limit.saturating_sub(taken);
        let size = (step.min(room) / block).max(1) * block;
        let size = match size.checked_next_multiple_of(HUGE_PAGE) {
            Some(whole) if whole <= room && whole - size <= size / 8 => whole,
            _ => size.max(PAGE.min(room)),
        };
        if size > room {
            return Err(self.exhausted(need.len));
        }
        let populated = !need.hurried || size <= 2 * HUGE_PAGE;
        let private = |size, node| Pages::private(size, node).map(|pages| (pages, None));
        let stand_in = || private(block.max(PAGE).min(size), None);
        let lendable = |reserved| match Pages::lendable(size, populated, reserved) {
            Ok((pages, fd)) => Ok((pages, Some(fd))),
            // The host has memory and no file for it. Such a buffer is sent by copy.
            Err(error) if !need.hurried && !matches!(error, Errno::NOMEM | Errno::NOSPC) => {
                stand_in()
            }
            Err(error) => Err(error),
        };
        let mut charge = None;
        let mapped = match self.0.kind {
            Kind::Foreign => unreachable!("such a pool does not grow"),
            Kind::Private { node, .. } => private(size, node),
            Kind::Shareable { reserved_pages } => lendable(reserved_pages),
            Kind::OnePeer(None) => lendable(false),
            Kind::OnePeer(Some(ref account)) => {
                charge = account.try_charge_spare(size);
                match charge {
                    Some(_) => lendable(false),
                    None if need.hurried || step > block => Err(Errno::NOMEM),
                    None => stand_in(),
                }
            }
        };
        let (pages, fd) = mapped.map_err(|error| {
            Status::resource_exhausted(format!(
                "cannot map {size} bytes for a pool: {error}; check the process's limits on memory"
            ))
            .with_source(error)
        })?;
        let is_stand_in = fd.is_none() && !matches!(self.0.kind, Kind::Private { .. });
        let slab = Slab::new(pages, fd, charge, block, self.0.usage.clone());
        if let Kind::Shareable {
            reserved_pages: true,
        } = self.0.kind
        {
            // No part of a reserved page can be freed, just as none of a sealed file can.
            slab.share(|_| ());
        }
        if let Kind::Private {
            generation,
            register,
            ..
        } = &self.0.kind
            && !generation.is_inherited()
        {
            register(&slab)?;
        }
        Ok((slab, is_stand_in))
    }

    fn exhausted(&self, len: usize) -> Status {
        let fix = match self.0.kind {
            Kind::Shareable { .. } => "give `Pool::new` a higher limit",
            Kind::Foreign => "give `Pool::from_memory` more memory",
            _ => "allocate from a larger pool of your own, made by `Pool::new`",
        };
        Status::resource_exhausted(format!(
            "cannot allocate {len} bytes: the pool's limit is {} bytes, and {} are in use; \
             drop buffers sooner, or {fix}",
            self.0.limit,
            self.0.usage.in_use.load(Relaxed),
        ))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("limit", &self.0.limit)
            .field("in_use", &self.0.usage.in_use)
            .finish()
    }
}

/// The block that holds `len` bytes: a power of two up to a page, and from there whole pages, in
/// four sizes for each doubling.
fn size_class(len: usize) -> Option<usize> {
    let power = len.max(LINE).checked_next_power_of_two()?;
    len.max(1)
        .checked_next_multiple_of((power / 8).max(PAGE).min(power))
}
