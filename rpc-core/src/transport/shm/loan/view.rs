//! The peer's slabs as this process maps them, and the loans that lie in them.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use rustix::fs::SealFlags;

use super::control_block::{ControlBlock, MAX_RETURNS, SLABS};
use crate::memory::Pages;
use crate::protocol::violation;
use crate::sys::fork::Generation;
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

/// All that is mapped of one peer.
pub(super) struct Views(Arc<Account>);

struct Account {
    /// Its closing tells the lender that every loan is over, even if this process is killed.
    _pipe: OwnedFd,
    mapped: AtomicUsize,
    generation: Generation,
}

impl Views {
    pub(super) fn new(pipe: OwnedFd) -> Self {
        Self(Arc::new(Account {
            _pipe: pipe,
            mapped: AtomicUsize::new(0),
            generation: Generation::current(),
        }))
    }

    /// Maps a slab, unless this peer or this process has too much mapped.
    pub(super) fn open(&self, fd: OwnedFd) -> Result<Option<Arc<View>>, Status> {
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
        let account = self.0.clone();
        Ok(Some(Arc::new(View { pages, account })))
    }
}

/// One slab, read-only.
pub(super) struct View {
    pages: Pages,
    account: Arc<Account>,
}

impl Drop for View {
    fn drop(&mut self) {
        self.account.mapped.fetch_sub(self.pages.len(), Relaxed);
        VIEWS.fetch_sub(1, Relaxed);
    }
}

/// A loan from the peer. Dropping it releases it.
pub(super) struct Borrowed {
    view: Arc<View>,
    range: Range<usize>,
    control_block: ControlBlock,
    slot: u16,
    returns: AtomicU8,
}

impl Borrowed {
    /// `None` if the bytes are not inside the view. `slot` must be on the control block.
    pub(super) fn new(
        view: &Arc<View>,
        offset: u64,
        len: usize,
        control_block: &ControlBlock,
        slot: u16,
    ) -> Option<Self> {
        let start = usize::try_from(offset).ok()?;
        let end = start
            .checked_add(len)
            .filter(|end| *end <= view.pages.len())?;
        Some(Self {
            view: view.clone(),
            range: start..end,
            control_block: control_block.clone(),
            slot,
            returns: AtomicU8::new(0),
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
        // The parent of a forked child may still be reading it.
        if !self.view.account.generation.is_inherited() {
            self.control_block
                .release(self.slot, *self.returns.get_mut());
        }
    }
}

struct InPlace(Arc<Borrowed>);

impl AsRef<[u8]> for InPlace {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the view, which this keeps mapped. A trusted lender leaves
        // it alone until the release, even if the connection ends first.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}
