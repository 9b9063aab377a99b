//! Decides when waiting on a core is worth it.

use std::cell::Cell;
use std::sync::LazyLock;

use crate::sys::clock::Moment;

/// How a connection waits for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spin {
    /// Spin for up to 100 µs after each packet and then sleep, and spin less often while that
    /// does not pay. Under a CPU quota of less than two cores, never spin, unless the process is
    /// pinned to one core.
    #[default]
    Adaptive,
    /// Never sleep while a packet may come: the lowest latency after a pause, for a whole core.
    Always,
    /// Sleep on the transport's descriptor at once.
    Never,
}

/// The nanoseconds that one wait spins. A peer that is asleep must be able to answer within them.
pub(super) const SPIN_BUDGET: u64 = 100_000;

/// The most nanoseconds that spinning keeps a thread from timers, sockets and other tasks.
const SLICE: u64 = 80_000;

/// The most nanoseconds that a yield takes when no other task runs.
const YIELD: u64 = 5_000;

/// The nanoseconds that an idle turn among other tasks counts for.
const TURN: u64 = 1_000;

/// Empty polls between two readings of the clock.
pub(super) const POLLS_PER_CLOCK: u32 = 8;

/// The most waits in a row that sleep without trying to spin.
const MAX_SKIP: u32 = 255;

impl Moment {
    /// Slices end at the same moments all over a host, so two peers yield together, and between
    /// them delay one call instead of two.
    #[inline]
    pub(super) fn slice_end(self) -> Self {
        Self((self.0 / SLICE + 1) * SLICE)
    }

    /// The nanoseconds that other tasks took of a yield that began at `then`. They do not count
    /// toward a spin, which costs only a few looks at the link meanwhile.
    #[inline]
    pub(super) fn absence_since(self, then: Self) -> u64 {
        match self.0.saturating_sub(then.0) {
            ..=YIELD => 0,
            gap => gap - TURN,
        }
    }
}

pub(super) struct Spinner {
    mode: Spin,
    /// Rises steeply with each spin that ran out, and falls slowly with each that did not.
    penalty: u32,
    skip: u32,
}

impl Spinner {
    pub(super) fn new(mode: Spin) -> Self {
        let mode = match mode {
            Spin::Adaptive if *TIGHT_QUOTA => Spin::Never,
            mode => mode,
        };
        Self {
            mode,
            penalty: 0,
            skip: 0,
        }
    }

    #[inline]
    pub(super) fn is_endless(&self) -> bool {
        self.mode == Spin::Always
    }

    /// Whether the next wait would spin.
    #[inline]
    pub(super) fn is_willing(&self) -> bool {
        self.mode == Spin::Always || (self.mode == Spin::Adaptive && self.skip == 0)
    }

    /// Begins a wait, and says whether it spins.
    #[inline]
    pub(super) fn begin(&mut self) -> bool {
        let willing = self.is_willing();
        self.skip = self.skip.saturating_sub(1);
        willing
    }

    /// Notes whether a spin ended with something to do.
    #[inline]
    pub(super) fn record(&mut self, paid: bool) {
        if paid {
            self.penalty -= self.penalty.div_ceil(8);
        } else {
            self.skip = self.penalty;
            self.penalty = (4 * self.penalty + 1).min(MAX_SKIP);
        }
    }
}

/// Whether a cgroup allows less CPU time than two cores. Spinning would use up the quota, and the
/// whole process would then be stopped for the rest of the period.
static TIGHT_QUOTA: LazyLock<bool> = LazyLock::new(|| {
    // `available_parallelism` is the lesser of the quota and the affinity mask. A mask of one
    // core is no reason not to spin: the peer may be pinned to another.
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
    cores > 1 && std::thread::available_parallelism().is_ok_and(|share| share.get() < 2)
});

/// Notes that ringcall did some work on this thread, and returns the next epoch. If a task finds
/// that the next epoch does not follow its own, others share its thread, and it should not spin on
/// it.
#[inline]
pub(crate) fn next_epoch() -> Epoch {
    thread_local! {
        static COUNT: Cell<u64> = const { Cell::new(0) };
    }
    COUNT.with(|count| Epoch {
        thread: std::ptr::from_ref(count).addr(),
        count: count.replace(count.get() + 1),
    })
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch {
    thread: usize,
    count: u64,
}

impl Epoch {
    /// A task that has moved was taken by a thread with nothing else to do, so that counts too.
    #[inline]
    pub(super) fn follows(self, earlier: Self) -> bool {
        self.count == earlier.count + 1 || self.thread != earlier.thread
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adaptive() -> Spinner {
        Spinner {
            mode: Spin::Adaptive,
            penalty: 0,
            skip: 0,
        }
    }

    /// The spins among 10,000 waits, where `pays` says how each would end.
    fn spins(spinner: &mut Spinner, pays: impl Fn(u32) -> bool) -> usize {
        let spin = |wait: &u32| {
            let spins = spinner.begin();
            if spins {
                spinner.record(pays(*wait));
            }
            spins
        };
        (0..10_000).filter(spin).count()
    }

    #[test]
    fn spinning_all_but_stops_while_it_fails_and_comes_back_when_it_pays() {
        let mut spinner = adaptive();
        assert!(spins(&mut spinner, |_| false) < 50);
        assert!(spins(&mut spinner, |_| true) > 9_700);
    }

    #[test]
    fn a_rare_miss_costs_no_later_spin() {
        assert_eq!(spins(&mut adaptive(), |wait| wait % 100 != 0), 10_000);
    }
}
