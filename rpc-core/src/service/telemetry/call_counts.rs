//! Counts calls in memory that one thread writes, so that a call takes no lock and shares nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use quanta::Clock;

use super::CODES;
use crate::protocol::Side;
use crate::sys::lock;
use crate::types::{Code, Method};

/// The upper bounds of the buckets of durations, in nanoseconds: 1, 2 and 5 µs, and so on to 50 s.
/// One more bucket has no bound.
pub(super) const BOUNDS: [u64; 24] = {
    let (mut bounds, mut index) = ([0; 24], 0);
    while index < bounds.len() {
        bounds[index] = [1000, 2000, 5000][index % 3] * 10_u64.pow(index as u32 / 3);
        index += 1;
    }
    bounds
};

/// Set once metrics are on.
static CLOCK: OnceLock<Clock> = OnceLock::new();

/// Every thread's counts.
static SHARES: Mutex<Vec<Share>> = Mutex::new(Vec::new());

thread_local! {
    /// This thread's counts, by [`slot`].
    static OWN: RefCell<Vec<Option<Arc<Counts<AtomicU64>>>>> = const { RefCell::new(Vec::new()) };
}

/// The calls of one method on one side.
#[derive(Default)]
pub(super) struct Counts<T> {
    pub(super) nanoseconds: T,
    pub(super) codes: [T; CODES.len()],
    pub(super) buckets: [T; BOUNDS.len() + 1],
}

impl<T> Counts<T> {
    fn cells(&self) -> impl Iterator<Item = &T> {
        let rest = self.codes.iter().chain(&self.buckets);
        rest.chain([&self.nanoseconds])
    }

    fn cells_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let rest = self.codes.iter_mut().chain(&mut self.buckets);
        rest.chain([&mut self.nanoseconds])
    }
}

struct Share {
    side: Side,
    method: &'static Method,
    counts: Arc<Counts<AtomicU64>>,
    collected: Counts<u64>,
}

#[inline]
fn slot(side: Side, method: &Method) -> usize {
    2 * method.index() + side as usize
}

#[inline]
pub(super) fn is_on() -> bool {
    CLOCK.get().is_some()
}

pub(super) fn switch_on() {
    CLOCK.get_or_init(Clock::new);
}

/// A call that is being timed.
pub(super) struct Timing {
    side: Side,
    method: &'static Method,
    began: u64,
}

impl Timing {
    #[inline]
    pub(super) fn begin(side: Side, method: &'static Method) -> Option<Self> {
        CLOCK.get().map(|clock| Self {
            side,
            method,
            began: clock.raw(),
        })
    }

    #[inline(never)]
    pub(super) fn end(self, code: Code) {
        let Some(clock) = CLOCK.get() else { return };
        let nanoseconds = clock.delta_as_nanos(self.began, clock.raw());
        // Searched from the front, since the quickest calls have the least time to spare.
        let bucket = BOUNDS.iter().take_while(|end| nanoseconds > **end).count();
        let count = |counts: &Counts<AtomicU64>| {
            add(&counts.nanoseconds, nanoseconds);
            add(&counts.codes[code as usize], 1);
            add(&counts.buckets[bucket], 1);
        };
        let slot = slot(self.side, self.method);
        let counted = OWN.try_with(|own| {
            let mut own = own.borrow_mut();
            if own.len() <= slot {
                own.resize(slot + 1, None);
            }
            count(own[slot].get_or_insert_with(|| self.new_share()));
        });
        if counted.is_err() {
            // The thread is exiting.
            count(&self.new_share());
        }
    }

    #[cold]
    fn new_share(&self) -> Arc<Counts<AtomicU64>> {
        let counts = Arc::<Counts<_>>::default();
        lock(&SHARES).push(Share {
            side: self.side,
            method: self.method,
            counts: counts.clone(),
            collected: Counts::default(),
        });
        counts
    }
}

/// Adds to a cell that no other thread writes.
#[inline]
fn add(cell: &AtomicU64, amount: u64) {
    let sum = cell.load(Ordering::Relaxed).wrapping_add(amount);
    cell.store(sum, Ordering::Relaxed);
}

/// What all threads have counted since the last time.
pub(super) fn collect() -> impl Iterator<Item = (Side, &'static Method, Counts<u64>)> {
    let mut sums = HashMap::new();
    lock(&SHARES).retain_mut(|share| {
        // Asked first, so that what a thread counted just before it ended is still read.
        let in_use = Arc::get_mut(&mut share.counts).is_none();
        let (_, _, sum) = (sums.entry(slot(share.side, share.method)))
            .or_insert_with(|| (share.side, share.method, Counts::<u64>::default()));
        let cells = share.counts.cells().zip(share.collected.cells_mut());
        for ((cell, collected), sum) in cells.zip(sum.cells_mut()) {
            let now = cell.load(Ordering::Relaxed);
            *sum = sum.wrapping_add(now.wrapping_sub(std::mem::replace(collected, now)));
        }
        in_use
    });
    let sums = sums.into_values();
    sums.filter(|(_, _, sum)| sum.cells().any(|count| *count > 0))
}
