//! Counts the bytes that a server holds for its peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::types::Status;

/// A connection draws on its server's allowance in steps of this size, and its first step is
/// free, so that small calls touch no counter that other cores share.
const STEP: usize = 64 << 10;

/// One connection's count, within its own limit and the server's.
pub(crate) struct Budget {
    used: usize,
    drawn: usize,
    limit: usize,
    /// What the server's connections may still draw.
    allowance: Arc<AtomicUsize>,
}

impl Budget {
    pub(crate) fn new(limit: usize, allowance: Arc<AtomicUsize>) -> Self {
        Self {
            used: 0,
            drawn: 0,
            limit,
            allowance,
        }
    }

    /// A client's budget: it holds only what its own program asked for.
    pub(crate) fn unlimited() -> Self {
        Self::new(usize::MAX, Arc::new(AtomicUsize::new(usize::MAX)))
    }

    #[inline]
    pub(crate) fn charge(&mut self, bytes: usize) -> Result<(), Status> {
        let used = self.used.saturating_add(bytes);
        if used > self.drawn + STEP {
            self.draw(used)?;
        }
        self.used = used;
        Ok(())
    }

    fn draw(&mut self, used: usize) -> Result<(), Status> {
        let more = used - self.drawn;
        let take = |left: usize| left.checked_sub(more);
        let relaxed = Ordering::Relaxed;
        let setting = if used > self.limit {
            "max_buffered_bytes_per_connection"
        } else if self.allowance.fetch_update(relaxed, relaxed, take).is_err() {
            "max_buffered_bytes"
        } else {
            self.drawn = used;
            return Ok(());
        };
        Err(Status::resource_exhausted(format!(
            "the server cannot buffer {} more bytes; try later, or raise its {setting}",
            used - self.used
        )))
    }

    #[inline]
    pub(crate) fn release(&mut self, bytes: usize) {
        self.used -= bytes;
        if self.drawn > self.used + STEP || (self.used == 0 && self.drawn > 0) {
            let spare = self.drawn - self.used;
            self.allowance.fetch_add(spare, Ordering::Relaxed);
            self.drawn = self.used;
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.allowance.fetch_add(self.drawn, Ordering::Relaxed);
    }
}
