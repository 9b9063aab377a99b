//! The ledger of the send queue: what waits for the doorbell, and what the NIC still holds.

use std::collections::VecDeque;
use std::iter;

use super::nic::{Limits, Nic, Opcode, Sge, WorkRequest};
use crate::types::{Counters, Status};

/// The purpose of a request for remote memory access (RMA), which is any but a packet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rma {
    Bind,
    /// It has the number of the memory window.
    Invalidate(u16),
    Fetch,
    Region,
}

/// Work is numbered in order. A completion frees its own place and all those before it.
///
/// Packets and RMA work have separate places, so neither can crowd the other out. If either has no
/// room, a completion is sure to come once the backlog is posted.
#[derive(Debug)]
pub(super) struct SendQueue {
    packet_depth: u64,
    rma_depth: usize,
    backlog: Vec<WorkRequest>,
    /// The RMA requests that hold a place, with their numbers.
    rmas: VecDeque<(u64, Rma)>,
    /// The number of the next request.
    next: u64,
    /// Every request below this number has completed.
    completed: u64,
    /// How many requests have been pushed since the last signalled one, and how many may be.
    unsignalled: u32,
    signal_interval: u32,
}

impl SendQueue {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            packet_depth: limits.send_depth.into(),
            rma_depth: limits.rma_depth as usize,
            backlog: Vec::with_capacity(limits.send_depth as usize),
            rmas: VecDeque::new(),
            next: 0,
            completed: 0,
            unsignalled: 0,
            signal_interval: (limits.send_depth / 4).min(limits.rma_depth),
        }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.next - self.completed < self.packet_depth + self.rmas.len() as u64
    }

    pub(super) fn has_room_for_rma(&self) -> bool {
        self.rmas.len() < self.rma_depth
    }

    pub(super) fn is_empty(&self) -> bool {
        self.next == self.completed
    }

    #[inline]
    pub(super) fn push_packet(&mut self, data: Sge, inline: bool, counters: &mut Counters) {
        debug_assert!(self.has_room());
        let signalled = self.push(Opcode::Send { data, inline });
        counters.packets += 1;
        counters.inline_sends += u64::from(inline);
        counters.signalled_sends += u64::from(signalled);
    }

    pub(super) fn push_rma(&mut self, operation: Opcode, rma: Rma) {
        debug_assert!(self.has_room_for_rma());
        self.rmas.push_back((self.next, rma));
        self.push(operation);
    }

    /// Adds to the backlog, and says whether the request is signalled, as one is in every quarter
    /// of the packets' places.
    #[inline]
    fn push(&mut self, operation: Opcode) -> bool {
        let signalled = self.unsignalled + 1 >= self.signal_interval;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        let id = self.next;
        self.next += 1;
        // Unlike `push`, this builds the request in its place.
        self.backlog.extend(iter::once_with(|| WorkRequest {
            id,
            signalled,
            operation,
        }));
        signalled
    }

    /// Asks for a completion of the request that was just pushed.
    #[inline]
    pub(super) fn signal_last(&mut self) {
        if let Some(work) = self.backlog.last_mut() {
            work.signalled = true;
            self.unsignalled = 0;
        }
    }

    /// Posts the backlog, if there is one, under one doorbell.
    ///
    /// # Safety
    ///
    /// That of [`Nic::post`], for everything that was pushed.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        nic: &mut impl Nic,
        counters: &mut Counters,
    ) -> Result<(), Status> {
        if self.backlog.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let posted = unsafe { nic.post(&self.backlog) };
        counters.doorbells += 1;
        self.backlog.clear();
        posted
    }

    /// Frees the places up to `id`, and hands over the RMA requests among them.
    #[inline]
    pub(super) fn complete(&mut self, id: u64, mut each: impl FnMut(Rma)) {
        self.completed = id + 1;
        while let Some(&(number, rma)) = self.rmas.front()
            && number <= id
        {
            self.rmas.pop_front();
            each(rma);
        }
    }
}
