//! Judges whether a poller has too much work, or too little to be worth a thread.

use crate::sys::clock::Moment;

/// The nanoseconds over which the load is judged.
pub(super) const WINDOW: u64 = 4_000_000;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Load {
    Light,
    Fair,
    /// It has been so since this moment.
    Heavy(Moment),
}

pub(super) struct LoadMeter {
    began: Moment,
    /// The nanoseconds of work since then. Spinning is none.
    pub(super) busy: u64,
}

impl LoadMeter {
    pub(super) fn new(now: Moment) -> Self {
        Self {
            began: now,
            busy: 0,
        }
    }

    /// Half of a heavy load is not light, so a poller that has just been added stays.
    pub(super) fn judge(&mut self, now: Moment) -> Load {
        if now < self.began + WINDOW {
            return Load::Fair;
        }
        let Self { began, busy } = std::mem::replace(self, Self::new(now));
        match 4 * busy / (now.0 - began.0) {
            0 => Load::Light,
            1 | 2 => Load::Fair,
            _ => Load::Heavy(began),
        }
    }
}
