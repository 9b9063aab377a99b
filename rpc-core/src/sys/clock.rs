//! Readings of the monotonic clock.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// A reading of the monotonic clock in nanoseconds, whose sums cost far less than `Instant`'s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

static START: LazyLock<(Instant, Moment)> = LazyLock::new(|| (Instant::now(), Moment::now()));

impl Moment {
    #[inline]
    pub(crate) fn now() -> Self {
        let time = clock_gettime(ClockId::Monotonic);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The moment whose [`instant`](Self::instant) is `time`.
    pub(crate) fn of(time: Instant) -> Self {
        let (instant, Self(nanos)) = *START;
        let [ahead, behind] = [time - instant, instant - time].map(|gap| gap.as_nanos() as u64);
        Self((nanos + ahead).saturating_sub(behind))
    }

    /// This moment, or one just before it.
    pub(crate) fn instant(self) -> Instant {
        let (instant, moment) = *START;
        match self >= moment {
            true => instant + self.since(moment),
            false => instant - moment.since(self),
        }
    }
}

impl std::ops::Add<u64> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, nanos: u64) -> Self {
        Self(self.0 + nanos)
    }
}

/// `now + duration`, with anything past a century counted as a century.
pub(crate) fn after(now: Instant, duration: Duration) -> Instant {
    now + duration.min(Duration::from_secs(100 * 365 * 24 * 3600))
}
