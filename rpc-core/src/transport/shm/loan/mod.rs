//! Large buffers, which the peer reads where they lie.
//!
//! The lender offers each slab once, and when the borrower has mapped it, sends a
//! [`LoanDescriptor`] for each loan. A slab that the borrower cannot map is copied from instead.
//! The borrower releases a loan with a store to the [`ControlBlock`], which takes no lock, wakes
//! nobody, and works after the connection has ended. The lender looks there when it flushes, and a
//! pool does before it grows. After the link has gone, the borrower moves what it still holds to
//! memory of its own, if it can.

mod borrower;
mod control_block;
mod detach;
mod ledger;
mod lender;
mod slabs;
#[cfg(test)]
mod tests;
mod view;

use std::os::fd::AsFd;

use borrower::Borrower;
use bytes::Bytes;
pub(super) use control_block::ControlBlock;
use control_block::Offer;
use lender::Lender;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use super::doorbell::Doorbell;
use crate::memory::Pool;
use crate::memory::budget::Account;
use crate::protocol::{Lend, Ticket, violation};
use crate::transport::LinkEvent;
use crate::types::Status;

/// Below this, copying a buffer through the ring costs no more than a loan.
pub(super) const THRESHOLD: usize = 8 << 10;

/// The most that one flush copies in each direction, and so the most that a packet waits behind.
const PIECE: usize = 128 << 10;

/// What a ticket says.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
struct LoanDescriptor {
    flags: u32,
    /// The loan's place on the control block.
    slot: u16,
    /// The lender's number for the slab.
    slab: u16,
    /// Where the bytes start in the slab.
    offset: u64,
    /// They are there once [`ControlBlock::filled`] has reached this.
    filled: u64,
}

impl LoanDescriptor {
    fn lent(self) -> Lend {
        Lend::Lent(zerocopy::transmute!(self))
    }
}

/// The borrower holds so much that it is to copy the bytes, and release them at once.
const COPY: u32 = 1;
/// Not a loan: the bytes are the receiver's own, at `offset` in what it lent under `slot`.
const RETURNED: u32 = 2;
/// The lender made a copy for this loan, which counts toward [`ControlBlock::seen`].
const STAGED: u32 = 4;
/// Unless the loan is released, the lender never writes these bytes again, even if the borrower
/// hangs up.
const DETACHABLE: u32 = 8;

/// Lender and borrower each keep an end of a pipe for as long as there may be loans between them.
fn is_other_end_closed(pipe: &impl AsFd) -> bool {
    let mut pipe = [PollFd::new(pipe, PollFlags::empty())];
    poll(&mut pipe, Some(&Timespec::default())).is_ok()
        && (pipe[0].revents()).intersects(PollFlags::HUP | PollFlags::ERR)
}

/// Both directions of a link's loans. Each half is made when it is first needed.
pub(super) struct Loans {
    lender: Option<Box<Lender>>,
    borrower: Option<Box<Borrower>>,
    own_control_block: ControlBlock,
    peer_control_block: ControlBlock,
    shared_pools: Vec<Pool>,
    trusted: bool,
    /// On a server, what slabs and loans count in. It is set before either half is made.
    pub(super) account: Option<Account>,
    /// The last of the peer's offers to be answered.
    answered: Offer,
}

impl Loans {
    /// What the peer lends is used in place only if it is `trusted`.
    pub(super) fn new(
        own: ControlBlock,
        peer: ControlBlock,
        shared_pools: Vec<Pool>,
        trusted: bool,
    ) -> Self {
        Self {
            lender: None,
            borrower: None,
            own_control_block: own,
            peer_control_block: peer,
            shared_pools,
            trusted,
            account: None,
            answered: Offer::default(),
        }
    }

    fn lender(&mut self) -> &mut Lender {
        self.lender.get_or_insert_with(|| {
            let shared = std::mem::take(&mut self.shared_pools);
            let control_block = self.own_control_block.clone();
            Box::new(Lender::new(control_block, shared, self.account.clone()))
        })
    }

    fn borrower(&mut self) -> &mut Borrower {
        let new = || Box::new(Borrower::new(self.peer_control_block.clone(), self.trusted));
        self.borrower.get_or_insert_with(new)
    }

    pub(super) fn pool(&mut self) -> &Pool {
        self.lender().pool()
    }

    /// The same for the application, unless that would show a stranger what is not sent.
    pub(super) fn pool_for_user(&mut self) -> Option<Pool> {
        self.trusted.then(|| self.pool().clone())
    }

    #[inline]
    pub(super) fn has_offer(&self) -> bool {
        self.peer_control_block.offer() != self.answered
    }

    /// Maps the slab that the peer offers, or says that it cannot.
    pub(super) fn answer_offer(&mut self, doorbell: &mut Doorbell) -> Result<(), Status> {
        let offer = self.peer_control_block.offer();
        self.answered = offer;
        let (fds, account) = (doorbell.take_passed(), self.account.clone());
        let mapped = self.borrower().map(offer.slab(), fds, account)?;
        self.peer_control_block.set_answer(offer, mapped);
        Ok(())
    }

    /// After `Lend::Later`, room comes back when the peer fetches a ticket or answers an offer.
    pub(super) fn lend(&mut self, bytes: &Bytes, doorbell: &Doorbell) -> Lend {
        let returned = self.borrower.as_ref().and_then(|b| b.send_back(bytes));
        returned.map_or_else(|| self.lender().lend(bytes, doorbell), LoanDescriptor::lent)
    }

    pub(super) fn fetch(
        &mut self,
        ticket: Ticket,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        let descriptor: LoanDescriptor = zerocopy::transmute!(ticket);
        if descriptor.flags & RETURNED == 0 {
            return self.borrower().fetch(descriptor, len, token);
        }
        let found = self.lender().take_back(descriptor, len);
        let (bytes, scarce) = found.ok_or_else(|| violation("a return of what was not lent"))?;
        if let Some(token) = token {
            self.borrower().accept_own(token, bytes, scarce)?;
        }
        Ok(())
    }

    /// Whether either side has ever lent anything.
    #[inline]
    pub(super) fn are_used(&self) -> bool {
        self.lender.is_some() || self.borrower.is_some()
    }

    /// Takes in releases and does a bounded piece of copying. Says whether the peer has a new
    /// buffer or offer to look at.
    #[inline(never)]
    pub(super) fn work(&mut self) -> bool {
        if let Some(borrower) = &mut self.borrower {
            borrower.copy(PIECE);
        }
        self.lender.as_mut().is_some_and(|lender| lender.work())
    }

    /// For a peer that has gone: copies all that is left to copy, and says whether there was any.
    pub(super) fn finish_copy(&mut self) -> bool {
        self.borrower.as_mut().is_some_and(|b| b.copy(usize::MAX))
    }

    #[inline(never)]
    pub(super) fn receive(&mut self) -> Option<LinkEvent<'static>> {
        let event = self.borrower.as_mut().and_then(|b| b.receive());
        event
            .or_else(|| std::mem::take(&mut self.lender.as_mut()?.moved).then_some(LinkEvent::Busy))
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.lender.as_ref().is_some_and(|l| l.is_behind())
            || self.borrower.as_ref().is_some_and(|b| b.is_behind())
    }

    /// Unmaps what is no longer needed. It is called now and then, even on an idle link.
    pub(super) fn tidy(&mut self) {
        if let Some(lender) = &mut self.lender {
            lender.tidy();
        }
        if let Some(borrower) = &mut self.borrower {
            borrower.forget_dead_slabs();
        }
    }

    pub(super) fn bytes_copied(&self) -> u64 {
        self.lender.as_ref().map_or(0, |l| l.bytes_copied)
            + self.borrower.as_ref().map_or(0, |b| b.bytes_copied)
    }
}
