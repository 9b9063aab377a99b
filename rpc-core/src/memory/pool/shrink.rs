//! How a pool gives memory back: when it is idle, when it is short of room, and when its connection
//! has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Need, Pool};
use crate::memory::{Buffer, Slab};
use crate::sys::fork::Generation;
use crate::sys::{background, lock};

/// A slab is idle once a whole interval between two sweeps has passed it by.
const SWEEP: Duration = Duration::from_secs(3);

/// Its buffers are copied when they are sent, so an idle slab is retired only for this much.
const WORTH_RETIRING: usize = 512 << 10;

impl Pool {
    /// Sees that the pool is swept for as long as it has slabs.
    pub(super) fn keep_sweeping(&self) {
        let mut sweeper = lock(&self.0.sweeper);
        if sweeper.is_some_and(|by| !by.is_inherited()) {
            return;
        }
        *sweeper = Some(Generation::current());
        let pool = Arc::downgrade(&self.0);
        background::after(SWEEP, move || {
            if let Some(pool) = pool.upgrade().map(Self) {
                pool.sweep();
                *lock(&pool.0.sweeper) = None;
                if pool.mapped(|_| true) > 0 {
                    pool.keep_sweeping();
                }
            }
        });
    }

    /// Unmaps the idle slabs that hold no buffer, and retires those that most have left.
    pub(crate) fn sweep(&self) {
        self.collect();
        let is_deserted = |slab: &Slab| {
            let (_, returned) = slab.occupancy();
            returned >= WORTH_RETIRING.max(slab.len() / 2) && slab.is_sparse()
        };
        let _no_fork = crate::sys::fork::NoFork::begin();
        // Whoever finds the pool full waits for the room that this makes.
        let _growing = lock(&self.0.growing);
        let idle = self.unlist(|slab| slab.was_idle() && (slab.is_unused() || is_deserted(slab)));
        idle.into_iter().for_each(|slab| retire(slab, SWEEP));
    }

    /// Gives up the slabs that hold no buffer, so that another size can have their room.
    pub(crate) fn unmap_unused(&self) {
        drop(self.unlist(Slab::is_unused));
    }

    /// Retires the emptiest slabs until the pool can grow by a block.
    #[cold]
    pub(super) fn grow_by_retiring(&self, block: usize, need: Need) -> Option<Buffer> {
        if self.0.limit - block < self.0.usage.in_use.load(Relaxed) {
            return None;
        }
        let mut sparse: Vec<_> = lock(&self.0.classes).values().flatten().cloned().collect();
        sparse.retain(|slab| slab.is_sparse());
        sparse.sort_by_cached_key(|slab| slab.occupancy().0 / (slab.len() >> 8).max(1));
        sparse.into_iter().find_map(|emptiest| {
            let chosen = self.unlist(|slab| std::ptr::eq(slab, &*emptiest));
            drop(emptiest);
            chosen.into_iter().for_each(|slab| retire(slab, SWEEP));
            self.grow(block, need).ok()
        })
    }

    /// Gives up every slab. No block that is held now is ever given out again, and what outlives
    /// its loans keeps only its own pages.
    pub(crate) fn abandon(&self) {
        let mut held = self.unlist(|_| true);
        held.retain(|slab| !slab.is_unused());
        (held.iter()).for_each(|slab| retire_after(slab, background::SOON));
    }

    /// Takes the chosen slabs out of the pool. They are dropped outside its lock.
    fn unlist(&self, mut chosen: impl FnMut(&Slab) -> bool) -> Vec<Arc<Slab>> {
        let mut classes = lock(&self.0.classes);
        let mut taken = Vec::new();
        for slabs in classes.values_mut() {
            taken.extend(slabs.extract_if(.., |slab| chosen(slab)));
        }
        taken.iter().for_each(|slab| slab.unlist());
        taken
    }
}

/// Retires an unlisted slab that still holds buffers, or tries again after `wait`.
fn retire(slab: Arc<Slab>, wait: Duration) {
    if !slab.is_unused() && !slab.retire() {
        retire_after(&slab, wait);
    }
}

fn retire_after(slab: &Arc<Slab>, wait: Duration) {
    let slab = Arc::downgrade(slab);
    background::after(wait, move || {
        if let Some(slab) = slab.upgrade() {
            retire(slab, SWEEP.min(2 * wait));
        }
    });
}
