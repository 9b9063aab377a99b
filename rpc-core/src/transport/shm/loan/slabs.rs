//! The lender's slabs that the peer has mapped.
//!
//! A slab is lent from only once the peer has said so, because mapping takes a descriptor and
//! address space, which the peer may lack for a while. One offer is open at a time.

use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use super::control_block::{ControlBlock, Offer, SLABS};
use crate::memory::Slab;
use crate::protocol::Lend;
use crate::transport::shm::doorbell::Doorbell;

/// The chances that are passed up after an offer has been declined.
pub(super) const PAUSE: u8 = 16;

pub(super) struct Slabs {
    control_block: ControlBlock,
    /// By number. The slab of the open offer is among them.
    known: Vec<Weak<Slab>>,
    /// The end of the ledger's pipe that the peer is to hold. It goes with each offer until then.
    pipe: Option<PipeWriter>,
    latest: Offer,
    state: State,
    /// An offer has been made that the peer may sleep through.
    pub(super) news: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// With `exclusive`, no other peer will need the slab's descriptor.
    Open {
        exclusive: bool,
    },
    /// The peer could not map the last slab, so this many chances to offer one are passed up.
    Declined(u8),
}

impl Slabs {
    pub(super) fn new(control_block: ControlBlock, pipe: PipeWriter) -> Self {
        Self {
            control_block,
            known: Vec::new(),
            pipe: Some(pipe),
            latest: Offer::default(),
            state: State::Free,
            news: false,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    /// Takes in the answer to the open offer, if it has come.
    pub(super) fn settle(&mut self) {
        let State::Open { exclusive } = self.state else {
            return;
        };
        let number = self.latest.slab();
        match self.control_block.answer(self.latest) {
            None => {}
            Some(true) => {
                (self.state, self.pipe) = (State::Free, None);
                if let Some(slab) = self.known[number].upgrade().filter(|_| exclusive) {
                    slab.stop_sharing();
                }
            }
            Some(false) => (self.state, self.known[number]) = (State::Declined(PAUSE), Weak::new()),
        }
    }

    /// The slab's number if the peer has mapped it. Otherwise it is offered, if it can be.
    pub(super) fn number(
        &mut self,
        slab: &Arc<Slab>,
        exclusive: bool,
        doorbell: &Doorbell,
    ) -> Result<u16, Lend> {
        let is_slab = |known: &Weak<Slab>| known.as_ptr() == Arc::as_ptr(slab);
        let number = self.known.iter().position(is_slab);
        match (number, self.state) {
            (Some(number), _) if !(self.is_waiting() && number == self.latest.slab()) => {
                Ok(number as u16)
            }
            (_, State::Open { .. }) => Err(Lend::Later),
            (_, State::Free) if self.offer(slab, doorbell).is_some() => {
                self.state = State::Open { exclusive };
                Err(Lend::Later)
            }
            (_, State::Free) => Err(Lend::Refused),
            (_, State::Declined(left)) => {
                self.state = left.checked_sub(1).map_or(State::Free, State::Declined);
                Err(Lend::Refused)
            }
        }
    }

    #[cold]
    fn offer(&mut self, slab: &Arc<Slab>, doorbell: &Doorbell) -> Option<()> {
        self.report_dead();
        let dead = self.known.iter().position(|old| old.strong_count() == 0);
        let number = dead.or(Some(self.known.len()).filter(|next| *next < SLABS))?;
        let pipe = self.pipe.as_ref().map(AsFd::as_fd);
        let passed = slab.share(|file| match pipe {
            Some(pipe) => doorbell.pass(&[file, pipe]),
            None => doorbell.pass(&[file]),
        });
        passed?.ok()?;
        let len = self.known.len().max(number + 1);
        self.known.resize(len, Weak::new());
        self.known[number] = Arc::downgrade(slab);
        self.control_block.set_live(number, true);
        self.latest = self.latest.next(number as u16);
        self.control_block.set_offer(self.latest);
        self.news = true;
        Some(())
    }

    /// Lets the peer unmap the slabs that are gone or retired.
    pub(super) fn report_dead(&mut self) {
        for (number, slab) in self.known.iter_mut().enumerate() {
            if slab.upgrade().is_none_or(|slab| slab.is_retired()) {
                *slab = Weak::new();
                self.control_block.set_live(number, false);
            }
        }
    }
}
