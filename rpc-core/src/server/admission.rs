//! Shares a server's `max_calls` among its connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::completion::Counts;
use super::in_flight::Permit;
use crate::protocol::Protocol;
use crate::types::Status;

/// One connection's part in the count of calls that wait for their handlers to start.
pub(super) struct Admission {
    counts: Arc<Counts>,
    max_calls: usize,
    /// What it has added to that count. It changes under the connection's lock.
    counted: AtomicUsize,
    _connection: Permit,
}

impl Admission {
    pub(super) fn new(counts: &Arc<Counts>, max_calls: usize) -> Self {
        Self {
            counts: counts.clone(),
            max_calls,
            counted: AtomicUsize::new(0),
            _connection: counts.connections.enter(),
        }
    }

    /// Refuses the connection's oldest waiting calls if the server has too many.
    #[inline]
    pub(super) fn shed(&self, protocol: &mut Protocol) {
        let waiting = self.counts.waiting.load(Ordering::Relaxed);
        let others = waiting.saturating_sub(self.counted.load(Ordering::Relaxed));
        let total = self.counts.running.count() + others + protocol.accepted();
        if total > self.max_calls - self.max_calls / 8 {
            self.shed_excess(protocol, total);
        }
    }

    /// An eighth of the limit is shared out evenly, and no connection can take another's part.
    #[cold]
    fn shed_excess(&self, protocol: &mut Protocol, total: usize) {
        let connections = self.counts.connections.count();
        let share = self.max_calls / 8 / connections;
        let over = total.saturating_sub(self.max_calls - share * (connections - 1));
        let excess = over.min(protocol.calls().saturating_sub(share.max(1)));
        if excess > 0 {
            protocol.shed(excess, &busy(self.max_calls));
        }
    }

    /// Has the server count the calls that are left waiting.
    #[inline]
    pub(super) fn count(&self, waiting: usize) {
        let counted = self.counted.load(Ordering::Relaxed);
        if waiting != counted {
            self.counted.store(waiting, Ordering::Relaxed);
            (self.counts.waiting).fetch_add(waiting.wrapping_sub(counted), Ordering::Relaxed);
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.count(0);
    }
}

pub(super) fn busy(max_calls: usize) -> Status {
    let problem = format!("the server is busy with its max_calls of {max_calls}; try later");
    Status::resource_exhausted(problem)
}
