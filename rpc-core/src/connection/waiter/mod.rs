//! Decides whether a poller or a lone caller spins, yields or parks.
//!
//! [`Waiter`] does no I/O, and is told the time. All lengths of time are in nanoseconds.

mod epoch;
mod offer;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub(super) use epoch::Epoch;
pub(crate) use epoch::next_epoch;
pub(super) use offer::offer_core;

use crate::sys::clock::Moment;

/// How a connection waits for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spin {
    /// Spin for 100 µs after each packet, or longer where waking is slow, and then sleep. Spin less
    /// often while that does not pay. Under a CPU quota of less than two cores, never spin, unless
    /// the process is pinned to one core.
    #[default]
    Adaptive,
    /// Never sleep while a packet may come: the lowest latency after a pause, for a whole core.
    Always,
    /// Sleep on the transport's descriptor at once.
    Never,
}

impl Spin {
    /// Spinning would use up a tight quota, and the whole process would then be stopped for the
    /// rest of the period.
    pub(super) fn within_quota(self) -> Self {
        static TIGHT: LazyLock<bool> = LazyLock::new(|| {
            // `available_parallelism` is the lesser of the quota and the affinity mask. A mask of
            // one core is no reason not to spin: the peer may be pinned to another.
            let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
            cores > 1 && std::thread::available_parallelism().is_ok_and(|share| share.get() < 2)
        });
        match self {
            Self::Adaptive if *TIGHT => Self::Never,
            spin => spin,
        }
    }
}

/// The bounds of one spin.
const MIN_SPIN: u64 = 100_000;
const MAX_SPIN: u64 = 800_000;

/// What it costs to arm one more link and ring its doorbell, and the longest spin that saves that.
const DOORBELL: u64 = 2_000;
const MAX_SHARED_SPIN: u64 = 4_000_000;

/// The most waits in a row that sleep without trying to spin.
const MAX_SKIP: u32 = 255;

/// The longest that spinning keeps a thread from timers, sockets and other tasks.
const SLICE: u64 = 80_000;

/// The longest that a yield takes when no other task runs.
const YIELD: u64 = 5_000;

/// What a yield among other tasks costs, and the shortest time between two that are not forced.
const TURN: u64 = 1_000;

/// A longer gap between two readings of the clock was not spent on calls.
const GAP: u64 = SLICE / 2;

/// A spin that has lasted this long may be keeping its peer from the core.
const SUSPECT: u64 = 20_000;

/// The offers of the core that must go untaken before it counts as this thread's alone.
const UNTAKEN: u8 = 8;

/// Why to yield.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// For the tasks that are ready.
    Probe,
    /// For the runtime's timers and sockets too, which takes a system call.
    SliceEnd,
}

#[derive(Clone, Copy, Default)]
enum Wait {
    #[default]
    None,
    Spinning {
        began: Moment,
        end: Moment,
    },
    Asleep {
        began: Moment,
    },
}

/// One party's way of waiting.
///
/// **Spin or park.** A spin lasts twice as long as a wake-up takes, within bounds, and spins that
/// run out make the next waits sleep. Two sides that sleep are slow for each other, so the spin
/// that follows is a trial, as long as those waits were. What it saves is the cost of a wake-up.
///
/// **Yield.** One that spins keeps every other task on its thread from sending, so 64 tasks would
/// each seem alone and take turns. Each yield therefore notes whether others used the thread. While
/// they do it yields at every look, and then ever less often, down to once in a slice.
///
/// **Share the core.** A long spin offers its core to other threads once after each yield. While
/// they take it, every look that finds nothing is followed by an offer, unless a yield is due.
#[derive(Default)]
pub(super) struct Waiter {
    wait: Wait,
    /// Rises steeply with each spin that ran out, and falls slowly with each that did not.
    penalty: u32,
    /// The waits that are to sleep before the next spin.
    skip: u32,
    is_trial: bool,
    /// How long the shorter of the waits that slept have taken.
    slept: u64,
    wake_up: u64,

    /// The time between two yields.
    patience: u64,
    next_probe: Moment,
    /// Empty from the end of a slice until the next begins.
    slice_end: Option<Moment>,
    /// The last reading of the clock.
    seen: Moment,

    /// The runtime's other tasks have had their turn since the last work or offer.
    has_yielded: bool,
    /// Above zero while other threads want the core.
    crowd: u8,
}

impl Waiter {
    /// Whether the next wait would spin.
    #[inline]
    pub(super) fn is_willing(&self) -> bool {
        self.skip == 0
    }

    #[inline]
    pub(super) fn is_spinning(&self) -> bool {
        matches!(self.wait, Wait::Spinning { .. })
    }

    /// Whether other tasks used the thread during the last yield, or other threads want its core.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.patience == 0 || self.crowd > 0
    }

    /// Notes the time, and says whether it follows closely on the last. If not, the task has been
    /// elsewhere, and a new slice begins.
    #[inline]
    pub(super) fn arrive(&mut self, now: Moment) -> bool {
        let is_dense = now < std::mem::replace(&mut self.seen, now) + GAP;
        if !is_dense {
            self.slice_end = None;
        }
        is_dense
    }

    /// Begins a wait or goes on with one, and says whether it spins.
    #[inline]
    pub(super) fn spins(&mut self, now: Moment) -> bool {
        self.seen = now;
        match self.wait {
            Wait::None if self.skip == 0 => {
                let trial = if self.is_trial { self.slept } else { 0 };
                let end = now + trial.max(2 * self.wake_up).clamp(MIN_SPIN, MAX_SPIN);
                self.wait = Wait::Spinning { began: now, end };
            }
            Wait::None => {
                self.skip -= 1;
                self.is_trial = true;
                self.wait = Wait::Asleep { began: now };
            }
            Wait::Spinning { end, .. } if now >= end => {
                self.skip = self.penalty;
                self.penalty = (4 * self.penalty + 1).min(MAX_SKIP);
                self.wake_up -= self.wake_up / 4;
                self.is_trial = false;
                self.sleep();
            }
            Wait::Spinning { .. } | Wait::Asleep { .. } => {}
        }
        self.is_spinning()
    }

    /// Whether [`Waiter::spins`] would find that a spin has been in vain.
    #[inline]
    pub(super) fn runs_out(&self, now: Moment) -> bool {
        matches!(self.wait, Wait::Spinning { end, .. } if now >= end)
    }

    /// Has the spin go on for as long as it would take to wake so many links again.
    pub(super) fn spare_wake_ups(&mut self, links: usize) {
        if let Wait::Spinning { began, end } = &mut self.wait {
            *end = (*end).max(*began + (links as u64 * DOORBELL).min(MAX_SHARED_SPIN));
        }
    }

    /// Stops spinning, for a reason that says nothing of whether it pays.
    #[inline]
    pub(super) fn sleep(&mut self) {
        if let Wait::Spinning { began, .. } = self.wait {
            self.wait = Wait::Asleep { began };
        }
    }

    /// Ends the wait with something to do. `clock` is read only if it slept.
    #[inline]
    pub(super) fn found(&mut self, clock: impl FnOnce() -> Moment) {
        self.has_yielded = false;
        match std::mem::take(&mut self.wait) {
            Wait::None => {}
            Wait::Spinning { began, .. } => {
                self.penalty -= self.penalty.div_ceil(8);
                let spun = self.seen.0.saturating_sub(began.0);
                if std::mem::take(&mut self.is_trial) {
                    self.wake_up = self.slept.saturating_sub(spun);
                } else if spun > MIN_SPIN {
                    // Long spins teach nothing, so they wear the estimate out, until a new trial.
                    self.wake_up -= self.wake_up / 1024;
                }
            }
            Wait::Asleep { began } => {
                // This settles near the lowest fifth, so neither lulls nor flukes move it far.
                let took = clock().0.saturating_sub(began.0).min(2 * MAX_SPIN);
                let last = self.slept.max(MIN_SPIN);
                self.slept = took.clamp(last - last / 4, last + last / 16);
            }
        }
    }

    /// Forgets a wait that nothing ended.
    #[inline]
    pub(super) fn abandon(&mut self) {
        self.wait = Wait::None;
    }

    /// Says whether it is time to yield.
    #[inline]
    pub(super) fn pause(&mut self, now: Moment) -> Option<Pause> {
        if now >= self.slice_end(now) {
            self.slice_end = None;
            return Some(Pause::SliceEnd);
        }
        self.probes(now).then_some(Pause::Probe)
    }

    #[inline]
    fn probes(&self, now: Moment) -> bool {
        self.patience < SLICE && now >= self.next_probe
    }

    /// Slices end at the same moments all over a host, so two peers yield together, and between
    /// them delay one call instead of two.
    #[inline]
    pub(super) fn slice_end(&mut self, now: Moment) -> Moment {
        let next = || Moment((now.0 / SLICE + 1) * SLICE);
        *self.slice_end.get_or_insert_with(next)
    }

    /// Whether a yield that ends now has been long enough for other tasks to have run.
    pub(super) fn was_kept_waiting(&self, now: Moment) -> bool {
        self.is_spinning() && now > self.seen + YIELD
    }

    /// Ends a yield. `shared` says that other tasks used the thread meanwhile.
    pub(super) fn resume(&mut self, now: Moment, shared: bool) {
        self.come_back(now);
        self.has_yielded = true;
        self.patience = match shared {
            true => 0,
            false => (2 * self.patience + TURN).min(SLICE),
        };
        self.next_probe = now + self.patience;
    }

    /// Says, after a look that found nothing, whether to offer the core to other threads.
    #[inline]
    pub(super) fn offers(&mut self, now: Moment) -> bool {
        let has_yielded = std::mem::take(&mut self.has_yielded);
        match self.wait {
            Wait::Spinning { began, .. } if has_yielded => self.crowd > 0 || now >= began + SUSPECT,
            Wait::Spinning { .. } if self.crowd > 0 => {
                now < self.slice_end(now) && !self.probes(now)
            }
            _ => false,
        }
    }

    /// Ends an offer.
    pub(super) fn offered(&mut self, is_taken: bool, now: Moment) {
        match is_taken {
            true => self.crowd = UNTAKEN,
            false => self.crowd = self.crowd.saturating_sub(1),
        }
        self.come_back(now);
    }

    /// The time that others had does not count toward a spin, which cost only a look meanwhile.
    fn come_back(&mut self, now: Moment) {
        if self.was_kept_waiting(now)
            && let Wait::Spinning { began, end } = &mut self.wait
        {
            let absence = now.0 - self.seen.0 - TURN;
            (*began, *end) = (*began + absence, *end + absence);
        }
        self.seen = now;
    }

    /// Brings the next yield forward, because something probably waits for the runtime.
    #[inline]
    pub(super) fn hurry(&mut self) {
        self.patience = self.patience.min(YIELD);
        self.next_probe = self.next_probe.min(self.seen + YIELD);
    }
}
