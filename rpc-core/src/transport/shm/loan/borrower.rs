//! The side that borrows: checks tickets, and hands over the bytes or a copy of them.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::control_block::{ControlBlock, SLABS, SLOTS};
use super::detach;
use super::view::{self, Borrowed, View, Views};
use super::{COPY, LoanDescriptor, RETURNED, STAGED};
use crate::memory::{self, budget::Account};
use crate::protocol::violation;
use crate::transport::LinkEvent;
use crate::types::Status;

/// A loan that is wanted under `token`.
struct Wanted {
    token: u64,
    loan: Borrowed,
    /// Room for a copy, if it is not to be used in place.
    copy: Option<Vec<u8>>,
}

enum Source {
    Peer(Borrowed),
    /// This side's own bytes, which the peer sent back.
    Own(Bytes),
}

pub(super) struct Borrower {
    control_block: ControlBlock,
    trusted: bool,
    /// It is made from the pipe that comes with the first slab.
    mapped: Option<Views>,
    /// The peer's slabs, by number.
    views: Vec<Option<Arc<View>>>,
    /// By slot, the addresses of the loans that were handed over in place.
    in_place: Vec<(Range<usize>, Weak<Borrowed>)>,
    /// Loans that the lender is still filling, each with the count at which it is done.
    filling: VecDeque<(u64, Wanted)>,
    /// The control block's count of filled bytes, as last seen.
    filled: u64,
    copying: VecDeque<(u64, Source, Vec<u8>)>,
    ready: VecDeque<(u64, Bytes)>,
    /// A piece has been copied since the link last received.
    moved: bool,
    pub(super) bytes_copied: u64,
}

impl Borrower {
    pub(super) fn new(control_block: ControlBlock, trusted: bool) -> Self {
        Self {
            control_block,
            trusted,
            mapped: None,
            views: Vec::new(),
            in_place: Vec::new(),
            filling: VecDeque::new(),
            filled: 0,
            copying: VecDeque::new(),
            ready: VecDeque::new(),
            moved: false,
            bytes_copied: 0,
        }
    }

    /// Maps the slab in `fds` under `number`, and says whether this process had the means.
    pub(super) fn map(
        &mut self,
        number: usize,
        fds: Vec<OwnedFd>,
        account: Option<Account>,
    ) -> Result<bool, Status> {
        if number >= SLABS {
            return Err(violation("a slab's number that is out of range"));
        }
        self.forget_dead_slabs();
        let mut fds = fds.into_iter();
        let (slab, pipe) = (fds.next(), fds.next());
        let views = pipe.map(|pipe| Views::new(self.control_block.clone(), pipe));
        self.mapped = self.mapped.take().or(views);
        let (Some(slab), Some(mapped)) = (slab, &self.mapped) else {
            return Ok(false);
        };
        self.views.resize(self.views.len().max(number + 1), None);
        self.views[number] = mapped.open(slab, account)?;
        Ok(self.views[number].is_some())
    }

    pub(super) fn fetch(
        &mut self,
        descriptor: LoanDescriptor,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        let slab = usize::from(descriptor.slab);
        if slab >= SLABS || usize::from(descriptor.slot) >= SLOTS {
            return Err(violation("a ticket that is out of range"));
        }
        if self.filling.len() >= SLOTS {
            return Err(violation("more loans than there are slots"));
        }
        let view = self.views.get(slab).and_then(Option::as_ref);
        let loan = view.and_then(|view| Borrowed::new(view, descriptor, len));
        let loan = loan.ok_or_else(|| violation("a ticket that lies outside the peer's pool"))?;
        if descriptor.flags & STAGED != 0 {
            self.control_block.add_seen(len as u64);
        }
        let Some(token) = token else { return Ok(()) };
        let copied = !self.trusted || descriptor.flags & COPY != 0 || view::are_many_detached();
        let copy = copied.then(|| memory::reserve(len)).transpose()?;
        let wanted = Wanted { token, loan, copy };
        match descriptor.filled {
            0 => self.accept(wanted),
            done => self.filling.push_back((done, wanted)),
        }
        Ok(())
    }

    fn accept(&mut self, Wanted { token, loan, copy }: Wanted) {
        if let Some(copy) = copy {
            return self.copying.push_back((token, Source::Peer(loan), copy));
        }
        let loan = Arc::new(loan);
        let (slot, start) = (usize::from(loan.slot()), loan.as_ptr().addr());
        if slot >= self.in_place.len() {
            self.in_place.resize(slot + 1, Default::default());
        }
        self.in_place[slot] = (start..start + loan.len(), Arc::downgrade(&loan));
        self.ready.push_back((token, loan.in_place()));
    }

    /// Hands over bytes that the peer sent back, or a `copy` of them.
    pub(super) fn accept_own(
        &mut self,
        token: u64,
        bytes: Bytes,
        copy: bool,
    ) -> Result<(), Status> {
        if copy {
            let copy = memory::reserve(bytes.len())?;
            self.copying.push_back((token, Source::Own(bytes), copy));
        } else {
            self.ready.push_back((token, bytes));
        }
        Ok(())
    }

    /// If `bytes` lie in a loan from the peer, the descriptor that points it at its own memory.
    pub(super) fn send_back(&self, bytes: &[u8]) -> Option<LoanDescriptor> {
        let start = bytes.as_ptr().addr();
        let holds = |range: &Range<usize>| range.start <= start && start + bytes.len() <= range.end;
        let mut loans = self.in_place.iter().filter(|(range, _)| holds(range));
        let loan = loans.find_map(|(_, loan)| loan.upgrade().filter(|loan| loan.count_return()))?;
        Some(LoanDescriptor {
            flags: RETURNED,
            slot: loan.slot(),
            offset: (start - loan.as_ptr().addr()) as u64,
            ..LoanDescriptor::default()
        })
    }

    /// Copies up to `most` bytes of the buffers that wait for it, and says whether any did.
    #[inline]
    pub(super) fn copy(&mut self, mut most: usize) -> bool {
        let waiting = !self.copying.is_empty();
        while most > 0
            && let Some((token, source, copy)) = self.copying.front_mut()
        {
            let (count, len) = match source {
                Source::Peer(loan) => (loan.copy_more(copy, most), loan.len()),
                Source::Own(bytes) => {
                    let count = most.min(bytes.len() - copy.len());
                    copy.extend_from_slice(&bytes[copy.len()..][..count]);
                    (count, bytes.len())
                }
            };
            most -= count;
            self.bytes_copied += count as u64;
            self.moved = true;
            if copy.len() == len {
                self.ready.push_back((*token, std::mem::take(copy).into()));
                self.copying.pop_front();
            }
        }
        waiting
    }

    #[inline]
    pub(super) fn receive(&mut self) -> Option<LinkEvent<'static>> {
        if let Some((done, _)) = self.filling.front() {
            let filled = self.control_block.filled();
            if filled >= *done
                && let Some((_, wanted)) = self.filling.pop_front()
            {
                self.accept(wanted);
                self.moved = true;
            }
            // The lender's headway counts as work, so that the connection goes on spinning.
            self.moved |= std::mem::replace(&mut self.filled, filled) != filled;
        }
        match self.ready.pop_front() {
            Some((token, bytes)) => Some(LinkEvent::Fetched(token, bytes)),
            None => std::mem::take(&mut self.moved).then_some(LinkEvent::Busy),
        }
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        !self.copying.is_empty() || !self.ready.is_empty()
    }

    /// No ticket can be on its way for such a slab, since every loan keeps its slab alive.
    pub(super) fn forget_dead_slabs(&mut self) {
        for (number, view) in self.views.iter_mut().enumerate() {
            view.take_if(|_| !self.control_block.is_live(number));
        }
    }
}

impl Drop for Borrower {
    fn drop(&mut self) {
        detach::schedule(self.in_place.drain(..).map(|(_, loan)| loan).collect());
    }
}
