//! The receive queue of a link that cannot share one.
//!
//! Each credit is then backed by a buffer, so the link starts with few. It doubles them while it is
//! busy and its group has buffers to spare, and gives them back as they are used up once it is not.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::Slot;
use super::lane::{Lane, OWN_RECEIVE};
use super::nic::{Nic, Receive};
use super::seat::Seat;
use crate::transport::bulk::credits::Credits;
use crate::types::Status;

/// The fewest receives with which credits work.
pub(super) const FIRST_WINDOW: u32 = 3;

#[derive(Default)]
pub(super) struct Receives {
    posted: VecDeque<Slot>,
    /// They have been read, and wait to be posted again.
    pub(super) spent: Vec<Slot>,
    /// The receives that the peer knows of, and those that the next packet will tell it of.
    pub(super) window: u32,
    pub(super) unannounced: u32,
    /// The packets that have come since the group had this age.
    lately: u32,
    age: u32,
    is_quiet: bool,
    batch: Vec<Receive>,
}

impl Receives {
    pub(super) fn new<N: Nic>(first: Vec<Slot>, lane: &mut Lane<N>) -> (Self, Result<(), Status>) {
        let mut receives = Self {
            window: first.len() as u32,
            spent: first,
            ..Self::default()
        };
        let posted = receives.post(lane);
        (receives, posted)
    }

    /// The buffer of the receive that has completed.
    #[inline]
    pub(super) fn take(&mut self) -> Slot {
        self.posted.pop_front().expect("a receive completes once")
    }

    /// Posts the spent buffers again, more or fewer, and owes the peer their credit.
    #[inline(never)]
    pub(super) fn repost<N: Nic>(
        &mut self,
        lane: &mut Lane<N>,
        seat: &Seat<N>,
        credits: &mut Credits,
    ) -> Result<(), Status> {
        let age = seat.group.age.load(Relaxed);
        if std::mem::replace(&mut self.age, age) != age {
            self.is_quiet = std::mem::take(&mut self.lately) < self.window;
        }
        self.lately = self.lately.saturating_add(self.spent.len() as u32);
        self.is_quiet &= self.lately < self.window;
        if self.is_quiet {
            let fewer = (self.window - FIRST_WINDOW).min(self.spent.len() as u32);
            seat.exchange(&mut self.spent, fewer);
            self.window -= fewer;
            credits.resize(self.window);
        }
        credits.owe(self.spent.len() as u32);
        let more = (seat.group.depths.receive - self.window).min(self.window);
        if self.lately >= 2 * self.window && self.unannounced == 0 && more > 0 {
            let slots = seat.reserve(more);
            self.unannounced = slots.len() as u32;
            // If the group was short, it has more by the next time.
            let all = self.window + self.unannounced;
            self.lately = if self.unannounced == more {
                all
            } else {
                2 * all
            };
            self.spent.extend(slots);
        }
        self.post(lane)
    }

    /// The credits that widen the window. They call for no packet of their own.
    #[cold]
    pub(super) fn announce(&mut self, credits: &mut Credits) -> u32 {
        self.window += self.unannounced;
        credits.resize(self.window);
        std::mem::take(&mut self.unannounced)
    }

    fn post<N: Nic>(&mut self, lane: &mut Lane<N>) -> Result<(), Status> {
        if self.spent.is_empty() {
            return Ok(());
        }
        self.batch.clear();
        self.batch.extend(self.spent.iter().map(|slot| Receive {
            id: OWN_RECEIVE,
            buffer: slot.sge,
        }));
        self.posted.extend(self.spent.drain(..));
        // SAFETY: these buffers are new or have been read, and no packet is still borrowed. Each is
        // used again after its completion, or given back after the lane is gone.
        unsafe { lane.post_receives(&self.batch) }
    }

    /// Every buffer, for when the lane is gone.
    pub(super) fn abandon(&mut self) -> impl Iterator<Item = Slot> {
        self.posted.drain(..).chain(self.spent.drain(..))
    }
}
