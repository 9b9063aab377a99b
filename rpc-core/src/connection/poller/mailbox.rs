//! The hand-overs to and from a poller, as a state machine that is kept under a lock.

use std::task::Waker;

use crate::sys::clock::Moment;

/// The nanoseconds after which a poller that makes no progress is stalled.
pub(super) const STALL: u64 = 1_000_000;

/// The checks that find a poller parked before the watchdog stops. To start it costs a system call.
const LINGER: u8 = 16;

#[derive(Default)]
enum Phase {
    /// In a queue from which any worker may take it.
    #[default]
    Queued,
    /// Woken, perhaps into the slot that only one worker takes from.
    Woken,
    Running,
    /// Its worker will run it after the other tasks.
    Yielded(Waker),
    /// All its connections will wake it.
    Parked(Waker),
    /// Its connections go to another poller.
    Retired,
    /// Its runtime has stopped.
    Stopped,
}

/// What the holder of the lock is to do once it has let go.
#[must_use]
pub(super) enum Then {
    Nothing,
    Wake(Waker),
    StartWatchdog,
}

/// What the watchdog is to do.
pub(super) enum Verdict {
    Stop,
    CheckAt(Moment, Option<Waker>),
    Retire,
}

pub(super) struct Mailbox<T> {
    phase: Phase,
    /// Connections that want a visit.
    mail: Vec<T>,
    /// Those that the poller looks at by itself, in its own order.
    pub(super) roster: Vec<T>,
    /// When the poller was last woken.
    woken: Moment,
    /// The checks left for a parked poller, while the watchdog runs.
    watchdog: Option<u8>,
}

impl<T: Clone> Mailbox<T> {
    pub(super) fn new() -> Self {
        Self {
            phase: Phase::default(),
            mail: Vec::new(),
            roster: Vec::new(),
            woken: Moment::default(),
            watchdog: None,
        }
    }

    pub(super) fn is_retired(&self) -> bool {
        matches!(self.phase, Phase::Retired)
    }

    /// Asks for a visit to `connection`, and gives it back if the poller has retired.
    pub(super) fn post(
        &mut self,
        connection: T,
        clock: impl FnOnce() -> Moment,
    ) -> Result<Then, T> {
        match self.phase {
            Phase::Retired => return Err(connection),
            Phase::Stopped => return Ok(Then::Nothing),
            _ => self.mail.push(connection),
        }
        Ok(match self.phase {
            Phase::Woken if self.watchdog.is_none() => {
                self.watchdog = Some(0);
                Then::StartWatchdog
            }
            _ => self.rouse(clock).map_or(Then::Nothing, Then::Wake),
        })
    }

    fn rouse(&mut self, clock: impl FnOnce() -> Moment) -> Option<Waker> {
        match std::mem::replace(&mut self.phase, Phase::Woken) {
            Phase::Yielded(waker) | Phase::Parked(waker) => {
                self.woken = clock();
                Some(waker)
            }
            other => {
                self.phase = other;
                None
            }
        }
    }

    /// Swaps the mail into the empty `mail`, and says whether the poller is to go on.
    pub(super) fn collect(&mut self, mail: &mut Vec<T>) -> bool {
        let goes_on = !self.is_retired();
        if goes_on {
            self.phase = Phase::Running;
            std::mem::swap(&mut self.mail, mail);
        }
        goes_on
    }

    /// Ends a turn, to be woken through `waker` by the next mail. False means that the poller is
    /// to queue itself, because there is mail already or it gave no waker.
    pub(super) fn suspend(&mut self, waker: Option<&Waker>, parks: bool) -> bool {
        if self.is_retired() {
            return false;
        }
        self.phase = match waker.filter(|_| self.mail.is_empty()) {
            None => Phase::Queued,
            Some(waker) if parks => Phase::Parked(waker.clone()),
            Some(waker) => Phase::Yielded(waker.clone()),
        };
        !matches!(self.phase, Phase::Queued)
    }

    /// Has the poller end. Returns its waker, and the connections that need another.
    pub(super) fn retire(&mut self) -> (Option<Waker>, Vec<T>) {
        let waker = self.rouse(Moment::default);
        if !matches!(self.phase, Phase::Stopped) {
            self.phase = Phase::Retired;
        }
        let mut orphans = std::mem::take(&mut self.mail);
        orphans.extend_from_slice(&self.roster);
        (waker, orphans)
    }

    /// The poller's task has gone. Returns the connections that it leaves.
    pub(super) fn stop(&mut self) -> [Vec<T>; 2] {
        if !self.is_retired() {
            self.phase = Phase::Stopped;
        }
        [&mut self.mail, &mut self.roster].map(std::mem::take)
    }

    /// Keeps the watchdog running, and says whether it must first be started.
    pub(super) fn guard(&mut self) -> bool {
        self.watchdog.replace(LINGER).is_none()
    }

    /// The watchdog's look at a poller that last made `progress` at that time.
    pub(super) fn check(&mut self, now: Moment, progress: Moment) -> Verdict {
        let due = progress.max(self.woken) + STALL;
        match (&self.phase, &mut self.watchdog) {
            (Phase::Parked(_), Some(left @ 1..)) => *left -= 1,
            (Phase::Parked(_) | Phase::Retired | Phase::Stopped, watchdog) => {
                *watchdog = None;
                return Verdict::Stop;
            }
            _ if now < due => return Verdict::CheckAt(due, None),
            (Phase::Running | Phase::Woken, _) => return Verdict::Retire,
            (Phase::Yielded(_) | Phase::Queued, _) => {
                return Verdict::CheckAt(now + STALL, self.rouse(|| now));
            }
        }
        Verdict::CheckAt(now + STALL, None)
    }
}
