//! Random choices that a simulation repeats.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::timer::Clock;

/// Under tokio's clock its numbers follow from the time since it was started. Real time makes
/// them differ from host to host, and simulated time makes them the same from run to run.
#[derive(Debug)]
pub(crate) struct Dice {
    clock: Clock,
    started: OnceLock<Instant>,
    rolls: AtomicU64,
}

impl Dice {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            clock,
            started: OnceLock::new(),
            rolls: 0.into(),
        }
    }

    /// To be called inside the runtime, a while before the first roll.
    pub(crate) fn start(&self) -> Instant {
        *self.started.get_or_init(|| self.clock.now())
    }

    #[inline]
    pub(crate) fn roll(&self) -> u64 {
        match self.clock {
            Clock::System => fastrand::u64(..),
            Clock::Tokio => self.roll_by_time(),
        }
    }

    #[inline(never)]
    fn roll_by_time(&self) -> u64 {
        let started = self.start();
        let nanos = (self.clock.now() - started).as_nanos() as u64;
        let rolls = self.rolls.fetch_add(1, Ordering::Relaxed);
        fastrand::Rng::with_seed(nanos ^ rolls.reverse_bits()).u64(..)
    }

    /// A number from 0 to 1.
    pub(crate) fn fraction(&self) -> f64 {
        self.roll() as f64 / u64::MAX as f64
    }
}
