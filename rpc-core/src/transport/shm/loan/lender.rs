//! The side that lends: pooled bytes as they are, and others once they are copied into its pool.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::control_block::{ControlBlock, SLOTS};
use super::ledger::{self, Claim, Ledger, MAX_ORPHANS};
use super::slabs::Slabs;
use super::{COPY, DETACHABLE, LoanDescriptor, PIECE, STAGED};
use crate::memory::budget::Account;
use crate::memory::{Buffer, LoanHolder as _, Pool, Slab};
use crate::protocol::Lend;
use crate::transport::shm::doorbell::Doorbell;

/// The limit of a connection's pool, on each side.
pub(super) const POOL_LIMIT: usize = 256 << 20;

/// No more is copied into the pool while the peer has yet to see the tickets for this much. What
/// waits instead counts toward the connection's limits.
pub(super) const MAX_UNSEEN: u64 = 4 << 20;

/// The place of the connection's own pool in `Lender::pools`.
const OWN: usize = 0;

/// A buffer that is lent already, while bytes are still being copied into it.
struct Fill {
    claim: Claim,
    source: Bytes,
    target: Buffer,
    done: usize,
}

pub(super) struct Lender {
    control_block: ControlBlock,
    /// The pools that the peer may read.
    pools: Vec<Pool>,
    account: Option<Account>,
    /// These two are made for the first loan.
    ledger: Option<Arc<Ledger>>,
    slabs: Option<Slabs>,
    /// All the bytes of loans that needed a copy.
    staged: u64,
    fills: VecDeque<Fill>,
    /// The control block's count of filled bytes, now and once all of `fills` are done.
    filled: u64,
    promised: u64,
    /// The count of releases when the ledger was last gone through, if that still holds.
    releases: Option<u64>,
    /// A piece has been copied since the link last received.
    pub(super) moved: bool,
    pub(super) bytes_copied: u64,
}

impl Lender {
    pub(super) fn new(
        control_block: ControlBlock,
        mut shared: Vec<Pool>,
        account: Option<Account>,
    ) -> Self {
        shared.insert(OWN, Pool::for_one_peer(POOL_LIMIT, account.clone()));
        Self {
            control_block,
            pools: shared,
            account,
            ledger: None,
            slabs: None,
            staged: 0,
            fills: VecDeque::new(),
            filled: 0,
            promised: 0,
            releases: None,
            moved: false,
            bytes_copied: 0,
        }
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.pools[OWN]
    }

    pub(super) fn lend(&mut self, bytes: &Bytes, doorbell: &Doorbell) -> Lend {
        self.collect();
        self.slabs.iter_mut().for_each(Slabs::settle);
        let descriptor = match self.lend_pooled(bytes, doorbell) {
            Err(Lend::Refused) => self.lend_copy(bytes, doorbell),
            descriptor => descriptor,
        };
        descriptor.map_or_else(|unlent| unlent, LoanDescriptor::lent)
    }

    fn lend_pooled(&mut self, bytes: &Bytes, doorbell: &Doorbell) -> Result<LoanDescriptor, Lend> {
        let (slab, offset) = Slab::of(&**bytes).ok_or(Lend::Refused)?;
        let pool = self.pools.iter().position(|pool| pool.owns(&slab));
        let pool = pool.ok_or(Lend::Refused)?;
        let (mut descriptor, claim) = self.describe_loan(pool, &slab, offset, doorbell)?;
        // The owner of a buffer that is not frozen could write to it after the loan.
        if pool == OWN && slab.is_frozen(offset) {
            descriptor.flags |= DETACHABLE;
        } else if ledger::orphans() >= MAX_ORPHANS / 2 {
            descriptor.flags |= COPY;
        }
        self.enter(claim, bytes.clone());
        Ok(descriptor)
    }

    fn lend_copy(&mut self, bytes: &Bytes, doorbell: &Doorbell) -> Result<LoanDescriptor, Lend> {
        // To grow now, the pool might give up the slab that is on offer.
        let offering = self.slabs.as_ref().is_some_and(Slabs::is_waiting);
        if offering || self.staged.saturating_sub(self.control_block.seen()) >= MAX_UNSEEN {
            return Err(Lend::Later);
        }
        // The other half is kept for `alloc`, which has no frames to fall back on.
        if self.pool().is_half_held() {
            return Err(Lend::Refused);
        }
        let target = self.pool().alloc_uncleared(bytes.len());
        let target = target.map_err(|_| Lend::Refused)?;
        let (slab, offset) = target.place();
        let (mut descriptor, claim) = self.describe_loan(OWN, slab, offset, doorbell)?;
        descriptor.flags |= STAGED | DETACHABLE;
        self.staged += bytes.len() as u64;
        let mut fill = Fill {
            claim,
            source: bytes.clone(),
            target,
            done: 0,
        };
        if bytes.len() <= PIECE {
            self.bytes_copied += fill.advance();
            self.finish(fill);
        } else {
            self.promised += bytes.len() as u64;
            descriptor.filled = self.promised;
            self.fills.push_back(fill);
        }
        Ok(descriptor)
    }

    /// Takes a slot, if the peer has the slab.
    fn describe_loan(
        &mut self,
        pool: usize,
        slab: &Arc<Slab>,
        offset: usize,
        doorbell: &Doorbell,
    ) -> Result<(LoanDescriptor, Claim), Lend> {
        if self.ledger.is_none() && ledger::orphans() < MAX_ORPHANS {
            self.open_ledger();
        }
        let (Some(ledger), Some(slabs)) = (&self.ledger, &mut self.slabs) else {
            return Err(Lend::Refused);
        };
        let (slots, bytes) = ledger.held(pool);
        if slots == SLOTS {
            return Err(Lend::Refused);
        }
        let (limit, lent) = (self.pools[pool].limit(), self.pools[pool].lent());
        let scarce = slots >= SLOTS / 2 || bytes >= limit / 2 || lent >= limit / 4 * 3;
        let block = slab.lend().ok_or(Lend::Refused)?;
        let account = self.account.as_ref().filter(|_| pool != OWN);
        let charge = account.map(|account| account.try_charge_spare(block.weight()));
        let _charge = charge
            .map(|charge| charge.ok_or(Lend::Refused))
            .transpose()?;
        let slab = slabs.number(slab, pool == OWN, doorbell)?;
        let slot = ledger.take_slot();
        self.control_block.hold(slot);
        let descriptor = LoanDescriptor {
            flags: if scarce { COPY } else { 0 },
            slot,
            slab,
            offset: offset as u64,
            filled: 0,
        };
        Ok((
            descriptor,
            Claim {
                slot,
                pool,
                block,
                _charge,
            },
        ))
    }

    /// Does nothing while the process has no descriptors to spare.
    #[cold]
    fn open_ledger(&mut self) {
        let Ok((ours, theirs)) = std::io::pipe() else {
            return;
        };
        let ledger = Arc::new(Ledger::new(self.control_block.clone(), ours));
        for pool in &self.pools {
            pool.add_holder(ledger.clone());
        }
        self.ledger = Some(ledger);
        self.slabs = Some(Slabs::new(self.control_block.clone(), theirs));
    }

    fn enter(&self, claim: Claim, bytes: Bytes) {
        let ledger = self.ledger.as_ref().expect("the slot is the ledger's");
        ledger.enter(claim, bytes);
    }

    fn finish(&mut self, fill: Fill) {
        self.enter(fill.claim, fill.target.freeze());
    }

    /// The bytes that the peer sent back, and whether the application should get only a copy.
    pub(super) fn take_back(
        &mut self,
        descriptor: LoanDescriptor,
        len: usize,
    ) -> Option<(Bytes, bool)> {
        let offset = usize::try_from(descriptor.offset).ok()?;
        let (bytes, pool) = self
            .ledger
            .as_ref()?
            .take_back(descriptor.slot, offset, len)?;
        self.releases = None;
        Some((bytes, pool == OWN && self.pool().is_half_held()))
    }

    #[inline]
    fn collect(&mut self) {
        let releases = Some(self.control_block.releases());
        if std::mem::replace(&mut self.releases, releases) != releases
            && let Some(ledger) = &self.ledger
        {
            ledger.collect();
        }
    }

    /// Takes in releases and copies one piece. Says whether the peer has something new to look at.
    #[inline]
    pub(super) fn work(&mut self) -> bool {
        self.collect();
        let offered = (self.slabs.as_mut()).is_some_and(|slabs| std::mem::take(&mut slabs.news));
        offered | (!self.fills.is_empty() && self.fill())
    }

    fn fill(&mut self) -> bool {
        let copied = self.fills[0].advance();
        self.bytes_copied += copied;
        self.filled += copied;
        self.moved = true;
        let complete = self.fills[0].done == self.fills[0].source.len();
        if complete && let Some(fill) = self.fills.pop_front() {
            self.finish(fill);
            // A peer that did not want it has released it already.
            self.releases = None;
        }
        self.control_block.set_filled(self.filled);
        complete
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        !self.fills.is_empty()
    }

    pub(super) fn tidy(&mut self) {
        if let Some(slabs) = &mut self.slabs {
            slabs.settle();
            slabs.report_dead();
        }
    }
}

impl Fill {
    /// Copies the next piece, and returns its length.
    fn advance(&mut self) -> u64 {
        let piece = self.done..self.source.len().min(self.done + PIECE);
        self.done = piece.end;
        self.target[piece.clone()].copy_from_slice(&self.source[piece.clone()]);
        piece.len() as u64
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        // This keeps the promise of `DETACHABLE`, so it comes before the peer's hang-up counts.
        self.pool().abandon();
        if let Some(ledger) = &self.ledger {
            ledger.close();
        }
    }
}
