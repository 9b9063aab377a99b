//! The peer's slabs as this process maps them, and the loans that lie in them.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rustix::fs::SealFlags;

use super::control_block::{ControlBlock, MAX_RETURNS, SLABS};
use super::{DETACHABLE, LoanDescriptor, is_other_end_closed};
use crate::memory::budget::{Account, Charge};
use crate::memory::{Pages, Remnant};
use crate::protocol::violation;
use crate::sys::fork::LeakInChild;
use crate::sys::lock;
use crate::transport::shm::segment::sealed_size;
use crate::types::Status;

/// The most address space that one peer can take.
const MAX_MAPPED: u64 = 1 << 40;

/// The slabs that all peers together can have mapped. Past the kernel's usual limit of 65,530
/// mappings, the allocator would abort the process.
const MAX_VIEWS: usize = 24 << 10;
static VIEWS: AtomicUsize = AtomicUsize::new(0);

/// The slabs that one peer may have while all have `total`. It is a share of what is left, so the
/// greedy are refused first, and no more than a full table with as many about to replace them.
pub(super) fn allowance(total: usize) -> usize {
    (MAX_VIEWS.saturating_sub(total) / 16).min(2 * SLABS)
}

/// Those of them that outlive their link.
static DETACHED: AtomicUsize = AtomicUsize::new(0);

/// Whether further loans should be copied, so that they leave no more mappings behind.
pub(super) fn are_many_detached() -> bool {
    DETACHED.load(Relaxed) >= MAX_VIEWS / 2
}

/// All that is mapped of one peer.
pub(super) struct Views(Arc<Peer>);

struct Peer {
    control_block: ControlBlock,
    /// Its closing tells the lender that every loan is over, even if this process is killed.
    pipe: OwnedFd,
    mapped: AtomicUsize,
}

impl Views {
    pub(super) fn new(control_block: ControlBlock, pipe: OwnedFd) -> Self {
        Self(Arc::new(Peer {
            control_block,
            pipe,
            mapped: AtomicUsize::new(0),
        }))
    }

    /// Maps a slab, unless this peer or this process has too much mapped.
    pub(super) fn open(
        &self,
        fd: OwnedFd,
        account: Option<Account>,
    ) -> Result<Option<Arc<View>>, Status> {
        // This seal also keeps the owner from punching holes.
        let len = sealed_size(&fd, SealFlags::FUTURE_WRITE);
        let len = len.ok_or_else(|| violation("a slab that is not sealed and allocated"))?;
        if Arc::strong_count(&self.0) > allowance(VIEWS.load(Relaxed))
            || self.0.mapped.load(Relaxed) as u64 + len as u64 > MAX_MAPPED
        {
            return Ok(None);
        }
        let Ok(pages) = Pages::open(fd, len, false) else {
            return Ok(None);
        };
        self.0.mapped.fetch_add(len, Relaxed);
        VIEWS.fetch_add(1, Relaxed);
        let residence = account.map_or(Residence::Free, |account| {
            let charge = account.try_charge_spare(len);
            charge.map_or(Residence::WhileLent, |_charge| Residence::Charged {
                _charge,
            })
        });
        Ok(Some(Arc::new(View {
            pages,
            backing: LeakInChild::new(Mutex::new(Backing::Lent(self.0.clone(), residence))),
        })))
    }
}

/// One slab, which is only read.
pub(super) struct View {
    pages: Pages,
    /// A forked child leaves it alone, since the parent may still be reading its loans.
    backing: LeakInChild<Mutex<Backing>>,
}

enum Backing {
    /// The peer's file.
    Lent(Arc<Peer>, Residence),
    /// This process's copy of the loans that it still held after the link had gone.
    Detached(Remnant),
}

/// How long the pages that have been read stay in this process's resident set.
enum Residence {
    Free,
    Charged {
        _charge: Charge,
    },
    /// The server has no memory to spare, so each loan pays for its page faults.
    WhileLent,
}

impl View {
    /// Moves `loans` to private memory at the same addresses and lets go of the peer, unless that
    /// might yet write to their pages: a disk or a NIC may still be reading those. Says whether it
    /// did.
    ///
    /// # Safety
    ///
    /// The link has gone, and no other loan of this view is read again.
    pub(super) unsafe fn detach(&self, loans: &[Arc<Borrowed>]) -> bool {
        let mut backing = lock(&self.backing);
        let Backing::Lent(peer, _) = &*backing else {
            return true;
        };
        if !loans.iter().all(|loan| loan.is_detachable) && !is_other_end_closed(&peer.pipe) {
            return false;
        }
        let kept: Vec<_> = loans.iter().map(|loan| loan.range.clone()).collect();
        // SAFETY: the caller's promise, and the lender has promised the rest or is dead. These
        // loans are never released, since the lender may not have seen the link's end yet.
        let Ok(remnant) = (unsafe { Remnant::copied(&self.pages, &kept) }) else {
            return false;
        };
        (loans.iter()).for_each(|loan| loan.is_detached.store(true, Relaxed));
        *backing = Backing::Detached(remnant);
        DETACHED.fetch_add(1, Relaxed);
        true
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if self.backing.is_inherited() {
            return;
        }
        match &*lock(&self.backing) {
            Backing::Lent(peer, _) => peer.mapped.fetch_sub(self.pages.len(), Relaxed),
            Backing::Detached(_) => DETACHED.fetch_sub(1, Relaxed),
        };
        VIEWS.fetch_sub(1, Relaxed);
    }
}

/// A loan from the peer. Dropping it releases it.
pub(super) struct Borrowed {
    pub(super) view: Arc<View>,
    range: Range<usize>,
    slot: u16,
    returns: AtomicU8,
    is_detachable: bool,
    /// It is one of the ranges of its view's remnant. The view's lock guards this.
    is_detached: AtomicBool,
}

impl Borrowed {
    /// `None` if the bytes are not inside the view. The slot must be on the control block.
    pub(super) fn new(view: &Arc<View>, descriptor: LoanDescriptor, len: usize) -> Option<Self> {
        let start = usize::try_from(descriptor.offset).ok()?;
        let end = start
            .checked_add(len)
            .filter(|end| *end <= view.pages.len())?;
        Some(Self {
            view: view.clone(),
            range: start..end,
            slot: descriptor.slot,
            returns: AtomicU8::new(0),
            is_detachable: descriptor.flags & DETACHABLE != 0,
            is_detached: false.into(),
        })
    }

    pub(super) fn slot(&self) -> u16 {
        self.slot
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    pub(super) fn as_ptr(&self) -> *const u8 {
        self.view.pages.as_ptr().wrapping_add(self.range.start)
    }

    /// Counts one more return, if the control block can tell of so many.
    pub(super) fn count_return(&self) -> bool {
        let returns = self.returns.load(Relaxed);
        self.returns.store(MAX_RETURNS.min(returns + 1), Relaxed);
        returns < MAX_RETURNS
    }

    /// Appends up to `most` of the bytes that follow those in `copy`, and says how many.
    pub(super) fn copy_more(&self, copy: &mut Vec<u8>, most: usize) -> usize {
        let count = self.len().saturating_sub(copy.len()).min(most);
        copy.reserve(count);
        let (from, to) = (
            self.as_ptr().wrapping_add(copy.len()),
            copy.spare_capacity_mut(),
        );
        // SAFETY: the source is inside the view and the target is reserved. A peer that writes
        // meanwhile changes only which bytes are copied.
        unsafe {
            from.copy_to_nonoverlapping(to.as_mut_ptr().cast(), count);
            copy.set_len(copy.len() + count);
        }
        count
    }

    /// The bytes where they lie, for a peer that is trusted not to change them.
    pub(super) fn in_place(self: Arc<Self>) -> Bytes {
        Bytes::from_owner(InPlace(self))
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if self.view.backing.is_inherited() {
            return;
        }
        match &mut *lock(&self.view.backing) {
            Backing::Lent(peer, residence) => {
                if let Residence::WhileLent = residence {
                    // SAFETY: the view is of the peer's file while its lock is held.
                    unsafe { self.view.pages.evict(self.range.clone()) };
                }
                (peer.control_block).release(self.slot, *self.returns.get_mut());
            }
            // SAFETY: the range was kept for this loan.
            Backing::Detached(remnant) if self.is_detached.load(Relaxed) => unsafe {
                remnant.release(&self.view.pages, self.range.clone());
            },
            Backing::Detached(_) => {}
        }
    }
}

struct InPlace(Arc<Borrowed>);

impl AsRef<[u8]> for InPlace {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the view, which this keeps mapped. A trusted lender leaves
        // it alone until the release, even if the connection ends first, and detaching keeps it.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}
