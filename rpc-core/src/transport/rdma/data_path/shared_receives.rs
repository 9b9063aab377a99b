//! Keeps a group's shared receive queue filled.
//!
//! Its links promise their peers more receives than it holds. Whoever polls the group replaces
//! those that were taken, so a link that is not read holds up no other, and a sender that finds
//! the queue empty is told by the NIC to try again.

use super::buffers::Buffers;
use super::nic::{Nic, RECEIVE, Receive};

/// The depth for many links, until they have emptied it.
const USUAL_DEPTH: u32 = 64;
const MAX_DEPTH: u32 = 512;

/// Receives are posted this many at a time, so the queue is this much deeper.
const BATCH: u32 = 8;

/// Receives are numbered in these bits of their ids, above the index of the buffer.
const NUMBERS: u32 = u32::MAX >> 1;

#[derive(Default)]
pub(super) struct SharedReceives {
    /// The credits that its links may grant, all told.
    promised: u32,
    /// The depth that the group keeps buffers for, and what it has on top while they are spare.
    pub(super) depth: u32,
    pub(super) extra: u32,
    /// The number of the next receive, and how many are posted. The queue is used in order, so a
    /// completion shows that all before it are taken, even if their own completions were lost with
    /// a queue pair, as they can be on mlx5.
    next: u32,
    posted: u32,
    batch: Vec<Receive>,
}

impl SharedReceives {
    /// The size to make the queue for links that each grant `window` credits.
    pub(super) fn capacity(window: u32) -> u32 {
        window.max(MAX_DEPTH) + 2 * USUAL_DEPTH
    }

    pub(super) fn depth_for(links: u32, window: u32) -> u32 {
        (links * window).min(window.max(USUAL_DEPTH)) + BATCH
    }

    pub(super) fn resize(&mut self, links: u32, window: u32) {
        (self.promised, self.depth) = (links * window, Self::depth_for(links, window));
    }

    /// Notes the end of a receive, and returns the index of its buffer.
    #[inline]
    pub(super) fn complete(&mut self, id: u64) -> u32 {
        let later = self.next.wrapping_sub((id >> 32) as u32).wrapping_sub(1) & NUMBERS;
        self.posted = self.posted.min(later);
        id as u32
    }

    #[inline]
    pub(super) fn is_low(&self) -> bool {
        self.posted + BATCH <= self.depth + self.extra
    }

    /// Posts what is missing, of which `spare` buffers may go beyond the depth. Says whether it
    /// could have used more.
    #[inline(never)]
    pub(super) fn refill<N: Nic>(
        &mut self,
        queue: &N::SharedQueue,
        buffers: &mut Buffers<N>,
        spare: u32,
    ) -> bool {
        let mut is_short = false;
        let now = self.depth + self.extra;
        if self.next > 0 && self.posted < now / 4 {
            let wanted = (2 * now).min(self.promised).min(MAX_DEPTH);
            let wanted = wanted.saturating_sub(self.depth).max(self.extra);
            is_short = wanted > spare;
            self.extra = wanted;
        }
        self.extra = self.extra.min(spare);
        let missing = (self.depth + self.extra).saturating_sub(self.posted);
        self.batch.clear();
        self.batch.extend((0..missing).map_while(|place| {
            let (slot, number) = (buffers.take()?, self.next.wrapping_add(place) & NUMBERS);
            let id = RECEIVE | u64::from(number) << 32 | u64::from(slot.index);
            let buffer = slot.sge;
            Some(Receive { id, buffer })
        }));
        // SAFETY: the buffers were free, and are given to a link only on their completion. The
        // group drops its queue before its buffers.
        let accepted = unsafe { N::post_shared(queue, &self.batch) };
        (self.batch[accepted..].iter()).for_each(|refused| buffers.put_back(refused.id as u32));
        self.next = self.next.wrapping_add(accepted as u32);
        self.posted += accepted as u32;
        is_short || self.batch.len() < missing as usize
    }
}
