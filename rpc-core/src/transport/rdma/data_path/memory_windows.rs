//! The memory that is open to the peer: lent buffers and exposed regions, each behind a memory
//! window.
//!
//! A memory window is bound, and later invalidated, through the send queue. Its memory is held
//! until the invalidation has completed, so nothing depends on the peer having really stopped.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use bytes::Bytes;

use super::nic::{Backing, BindInfo, MemoryWindow, Nic, Opcode, Registration, RemoteAddr};
use super::send_queue::{Rma, SendQueue};
use crate::memory::{Access, Exposed};
use crate::types::Status;

/// The most buffers that one side has lent and not had back. More is a breach of the protocol.
pub(super) const MAX_LOANS: usize = 64;

/// No more is lent while the peer has this much to fetch, which bounds what it makes this side
/// hold.
const MAX_LENT_BYTES: usize = 8 << 20;

/// The most that mlx5 binds.
pub(super) const MAX_BIND: usize = 1 << 31;

/// What a memory window shows.
pub(super) enum Content {
    Loan(Bytes),
    Region(Arc<Exposed>, Access),
}

struct Slot {
    window: MemoryWindow,
    /// It is dropped before the content.
    backing: Option<Backing>,
    content: Option<Content>,
    /// The peer may use it, and it has not been asked to close.
    open: bool,
}

/// How the peer finds a memory window, and names it in its release.
#[derive(Clone, Copy, Debug)]
pub(super) struct BoundAddr {
    pub(super) remote: RemoteAddr,
    pub(super) number: u16,
}

impl BoundAddr {
    pub(super) fn to_words(self) -> [u64; 2] {
        let name = u64::from(self.number) << 32 | u64::from(self.remote.key);
        [self.remote.address, name]
    }

    pub(super) fn from_words([address, name]: [u64; 2]) -> Self {
        let (key, number) = (name as u32, (name >> 32) as u16);
        let remote = RemoteAddr { address, key };
        Self { remote, number }
    }
}

#[derive(Default)]
pub(super) struct MemoryWindows {
    slots: Vec<Slot>,
    /// Oldest first, so that a key, which has only 256 values, comes round as late as it can.
    free: VecDeque<u16>,
    /// Binds and invalidations that wait for a place in the send queue.
    unbound: VecDeque<BindInfo>,
    closing: VecDeque<u16>,
    /// Loans that have not been invalidated, and their bytes.
    loans: usize,
    lent_bytes: usize,
}

impl MemoryWindows {
    /// If not, releases are sure to come, since the peer's link fetches by itself.
    pub(super) fn takes_loans(&self) -> bool {
        self.loans < MAX_LOANS && self.lent_bytes < MAX_LENT_BYTES
    }

    /// Makes sure that a memory window is free, unless the device has no more.
    pub(super) fn reserve(&mut self, nic: &mut impl Nic) -> Option<()> {
        if self.free.is_empty() {
            let number = self.slots.len().try_into().ok()?;
            self.slots.push(Slot {
                window: nic.create_memory_window()?,
                backing: None,
                content: None,
                open: false,
            });
            self.free.push_back(number);
        }
        Some(())
    }

    /// Opens the reserved memory window onto `content`, which is not empty and lies in
    /// `registration`. It fails only if the device needs a memory region for the memory window, and
    /// cannot have one.
    pub(super) fn open(
        &mut self,
        nic: &impl Nic,
        content: Content,
        registration: Registration,
    ) -> Option<BoundAddr> {
        let (start, len, access) = match &content {
            Content::Loan(bytes) => (bytes.as_ptr(), bytes.len(), Access::READ),
            Content::Region(memory, access) => {
                (memory.as_ptr().cast_const(), memory.len(), *access)
            }
        };
        // SAFETY: the slot holds the content for longer than the backing.
        let backing = unsafe { nic.back(ptr::slice_from_raw_parts(start, len), registration) }?;
        if let Content::Loan(_) = content {
            self.loans += 1;
            self.lent_bytes += len;
        }
        let number = self.free.pop_front().expect("a window was reserved");
        let slot = &mut self.slots[usize::from(number)];
        let remote = RemoteAddr {
            address: start as u64,
            key: slot.window.next_key(),
        };
        self.unbound.push_back(BindInfo {
            window: slot.window,
            key: remote.key,
            registration: backing.registration,
            address: remote.address,
            len: len as u32,
            access,
        });
        slot.window.key = remote.key;
        (slot.backing, slot.content, slot.open) = (Some(backing), Some(content), true);
        Some(BoundAddr { remote, number })
    }

    /// Takes the peer's word that it is done with a loan.
    #[inline(never)]
    pub(super) fn release(&mut self, number: u16) -> Result<(), Status> {
        match self.close(number, |content| matches!(content, Content::Loan(_))) {
            true => Ok(()),
            false => Err(Status::internal(
                "the RDMA peer released a buffer that was not lent to it",
            )),
        }
    }

    pub(super) fn unexpose(&mut self, number: u16) {
        self.close(number, |content| matches!(content, Content::Region(..)));
    }

    fn close(&mut self, number: u16, expected: impl Fn(&Content) -> bool) -> bool {
        let Some(slot) = self.slots.get_mut(usize::from(number)) else {
            return false;
        };
        let closes = slot.open && slot.content.as_ref().is_some_and(expected);
        if closes {
            slot.open = false;
            self.closing.push_back(number);
        }
        closes
    }

    /// Lets go of the memory behind a memory window whose invalidation has completed.
    pub(super) fn on_invalidated(&mut self, number: u16) {
        let slot = &mut self.slots[usize::from(number)];
        slot.backing = None;
        if let Some(Content::Loan(bytes)) = slot.content.take() {
            self.loans -= 1;
            self.lent_bytes -= bytes.len();
        }
        self.free.push_back(number);
    }

    /// Whether a packet that was sent now could name a memory window before its bind.
    #[inline]
    pub(super) fn has_unbound(&self) -> bool {
        !self.unbound.is_empty()
    }

    #[inline]
    pub(super) fn has_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    #[inline(never)]
    pub(super) fn push_binds(&mut self, queue: &mut SendQueue) {
        while queue.has_room_for_rma()
            && let Some(binding) = self.unbound.pop_front()
        {
            queue.push_rma(Opcode::Bind(binding), Rma::Bind);
        }
    }

    pub(super) fn push_invalidations(&mut self, queue: &mut SendQueue) {
        // A memory window may be closed before its bind has found a place.
        self.push_binds(queue);
        while queue.has_room_for_rma()
            && let Some(number) = self.closing.pop_front()
        {
            let key = self.slots[usize::from(number)].window.key;
            queue.push_rma(Opcode::Invalidate { key }, Rma::Invalidate(number));
            queue.signal_last();
        }
    }
}
