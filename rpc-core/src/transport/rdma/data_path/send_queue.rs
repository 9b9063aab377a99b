//! The ledger of a send queue: what waits for the doorbell, and what the NIC still holds.

use std::collections::VecDeque;
use std::iter;

use super::lane::Lane;
use super::nic::{Nic, Opcode, Sge, WorkRequest};
use crate::types::{Counters, Status};

/// Work is numbered in order. A completion frees its own place and all those before it, and what
/// they held, which is of type `T`.
///
/// If there is no room, a completion is sure to come once the backlog is posted.
pub(super) struct SendQueue<T> {
    depth: u64,
    backlog: Vec<WorkRequest>,
    held: VecDeque<(u64, T)>,
    /// The number of the next request.
    pub(super) next: u64,
    /// Every request below this number has completed.
    pub(super) completed: u64,
    /// How many requests have been pushed since the last signalled one, and how many may be.
    unsignalled: u32,
    signal_interval: u32,
}

/// How a request is posted.
#[derive(Clone, Copy)]
pub(super) struct Flags {
    pub(super) inline: bool,
    /// Anything that holds memory must be signalled soon, and from a page up at once: Soft-iWARP
    /// goes on reading that much of an unsignalled request after a later one has completed.
    pub(super) signalled: bool,
}

impl<T> SendQueue<T> {
    /// One request in every `signal_interval` is signalled.
    pub(super) fn new(depth: u32, signal_interval: u32) -> Self {
        Self {
            depth: depth.into(),
            backlog: Vec::new(),
            held: VecDeque::new(),
            next: 0,
            completed: 0,
            unsignalled: 0,
            signal_interval,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.next - self.completed
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.len() < self.depth
    }

    /// Whether a completion will tell when all that has been pushed is done.
    pub(super) fn ends_signalled(&self) -> bool {
        self.unsignalled == 0
    }

    /// Adds to the backlog, and says whether the request is signalled.
    #[inline]
    pub(super) fn push(&mut self, local: Sge, operation: Opcode, flags: Flags) -> bool {
        debug_assert!(self.has_room());
        let signalled = flags.signalled || self.unsignalled + 1 >= self.signal_interval;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        let id = self.next;
        self.next += 1;
        // Unlike `push`, this builds the request in its place.
        self.backlog.extend(iter::once_with(|| WorkRequest {
            id,
            signalled,
            inline: flags.inline,
            local,
            operation,
        }));
        signalled
    }

    /// Keeps `held` until the request that was just pushed has completed.
    pub(super) fn hold(&mut self, held: T) {
        self.held.push_back((self.next - 1, held));
    }

    /// Asks for a completion of the request that was just pushed.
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
    pub(super) unsafe fn post<N: Nic>(
        &mut self,
        lane: &mut Lane<N>,
        counters: &mut Counters,
    ) -> Result<(), Status> {
        if self.backlog.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let posted = unsafe { lane.post(&self.backlog) };
        counters.doorbells += 1;
        self.backlog.clear();
        posted
    }

    /// Frees the places up to `id`. What they held is then to be [taken](Self::take_completed).
    #[inline]
    pub(super) fn complete(&mut self, id: u64) {
        self.completed = id + 1;
    }

    #[inline]
    pub(super) fn take_completed(&mut self) -> Option<T> {
        let is_done = self.held.front()?.0 < self.completed;
        is_done
            .then(|| self.held.pop_front())?
            .map(|(_, held)| held)
    }

    /// All that is held, for when the queue pair is gone.
    pub(super) fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.held.drain(..).map(|(_, held)| held)
    }
}
