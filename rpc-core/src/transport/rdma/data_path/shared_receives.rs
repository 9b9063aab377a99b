//! Keeps a group's shared receive queue filled.
//!
//! Its links promise their peers more receives than it holds. Whoever polls the group replaces
//! those that were taken, so a link that is not read holds up no other, and a sender that finds
//! the queue empty is told by the NIC to try again.
//!
//! A queue pair takes a receive when a packet begins to arrive. If its peer dies before the end,
//! that receive may never complete. So receives are numbered: a completion shows that all before it
//! are taken, and that its own queue pair holds none of those. One that no live queue pair can hold
//! is taken back.

use std::collections::VecDeque;

use super::buffers::Buffers;
use super::nic::{Nic, RECEIVE, Receive};

/// The depth for many links, until they have emptied it.
const USUAL_DEPTH: u32 = 64;
const MAX_DEPTH: u32 = 512;

/// Receives are posted this many at a time, so the queue is this much deeper.
const BATCH: u32 = 8;

#[derive(Default)]
pub(super) struct SharedReceives {
    /// The credits that its links may grant, all told.
    promised: u32,
    /// The depth that the group keeps buffers for, and what it has on top while they are spare.
    pub(super) depth: u32,
    pub(super) extra: u32,
    /// The receives that are known to be taken, and the buffers of those after them.
    pub(super) taken: u64,
    posted: VecDeque<u32>,
    /// The numbers and buffers of those that are taken and have not completed.
    skipped: Vec<(u64, u32)>,
    /// A queue pair has gone, and may have taken one of those that count as posted.
    pub(super) is_in_doubt: bool,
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

    /// Notes the end of a receive, and returns the index of its buffer, unless that was taken back.
    #[inline]
    pub(super) fn complete(&mut self, number: u64) -> Option<u32> {
        while self.taken <= number {
            let buffer = self.posted.pop_front()?;
            self.taken += 1;
            if self.taken > number {
                return Some(buffer);
            }
            self.skipped.push((self.taken - 1, buffer));
        }
        let place = self.skipped.iter().position(|(it, _)| *it == number)?;
        Some(self.skipped.swap_remove(place).1)
    }

    pub(super) fn has_skipped(&self) -> bool {
        !self.skipped.is_empty()
    }

    /// Takes back those before `oldest`, the first that a live queue pair may hold.
    pub(super) fn reclaim<N: Nic>(&mut self, oldest: u64, buffers: &mut Buffers<N>) {
        let lost = self.skipped.extract_if(.., |(number, _)| *number < oldest);
        lost.for_each(|(_, buffer)| buffers.put_back(buffer));
    }

    /// Posts one more, in case all the others are lost. Its completion would then show that.
    pub(super) fn settle_doubt<N: Nic>(
        &mut self,
        queue: &N::SharedQueue,
        buffers: &mut Buffers<N>,
    ) {
        self.is_in_doubt = self.is_in_doubt && self.post(queue, buffers, 1) == 0;
    }

    #[inline]
    pub(super) fn is_low(&self) -> bool {
        self.posted.len() as u32 + BATCH <= self.depth + self.extra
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
        let (now, posted) = (self.depth + self.extra, self.posted.len() as u32);
        if self.taken > 0 && posted < now / 4 {
            let wanted = (2 * now).min(self.promised).min(MAX_DEPTH);
            let wanted = wanted.saturating_sub(self.depth).max(self.extra);
            is_short = wanted > spare;
            self.extra = wanted;
        }
        self.extra = self.extra.min(spare);
        let missing = (self.depth + self.extra).saturating_sub(posted);
        // More buffers would not help if the NIC refused those that it was offered.
        self.post(queue, buffers, missing);
        self.batch.len() < missing as usize || is_short
    }

    /// Posts up to `count`, and says how many.
    fn post<N: Nic>(
        &mut self,
        queue: &N::SharedQueue,
        buffers: &mut Buffers<N>,
        count: u32,
    ) -> u32 {
        let (before, next) = (self.posted.len(), self.taken + self.posted.len() as u64);
        self.batch.clear();
        self.batch
            .extend((next..next + u64::from(count)).map_while(|number| {
                let slot = buffers.take()?;
                self.posted.push_back(slot.index);
                let (id, buffer) = (RECEIVE + number, slot.sge);
                Some(Receive { id, buffer })
            }));
        // SAFETY: the buffers were free, and are used again only on their completion, or once the
        // queue pair that took them is gone. The group drops its queue before its buffers.
        let accepted = unsafe { N::post_shared(queue, &self.batch) };
        (self.posted.drain(before + accepted..)).for_each(|refused| buffers.put_back(refused));
        accepted as u32
    }
}
