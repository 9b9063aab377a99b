//! The connection's one alarm: heartbeats, dead peers, deadlines, and callers that went away.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::{Connection, LinkOwner, State};
use crate::protocol::{Key, TURNOVER};
use crate::sys::timer::{Alarm, Clock};
use crate::sys::{clock, deferred_drop};
use crate::types::Status;

/// Heartbeats in one keepalive time.
const BEATS: u32 = 8;

/// The least time for which a server's memory may wait for a client that neither sends nor reads.
/// It is a quarter of this while other connections wait for memory.
const STALL: Duration = Duration::from_secs(10);

/// Memory is set aside for a handler's reply for one to two times this.
const RESERVATION: Duration = Duration::from_secs(1);

/// How long a link stays unarmed after a lone caller's last call.
const LEASE: Duration = Duration::from_millis(20);

struct Ticker(Weak<Connection>);

impl Wake for Ticker {
    fn wake(self: Arc<Self>) {
        if let Some(connection) = self.0.upgrade() {
            connection.lock().tick();
        }
    }
}

pub(super) struct Timers {
    ticker: Option<Waker>,
    pub(super) clock: Clock,
    /// The connection's own task sleeps until `due`, in place of the alarm.
    pub(super) is_in_task: bool,
    alarm: Alarm,
    due: Option<Instant>,
    keepalive: Duration,
    beat: Duration,
    next_beat: Instant,
    /// A packet has arrived since the last beat.
    pub(super) heard: bool,
    /// Counted in beats, so that a pause of this process is not held against the peer.
    silence: Duration,
    next_deadline: Option<Instant>,
    /// Deadlines are not looked at again before this, which bounds the time spent on scans.
    next_scan: Instant,
    next_lapse: Option<Instant>,
    /// When to see whether the lone caller is still calling.
    lease_end: Option<Instant>,
    /// A caller has driven the link since `lease_end` was set.
    lease_used: bool,
}

impl Timers {
    /// `own` and `peer` are how long each side bears the other's silence. With no `connection` for the
    /// timer's thread to tick, a task does it.
    pub(super) fn new(
        connection: Option<Weak<Connection>>,
        clock: Clock,
        [own, peer]: [Duration; 2],
    ) -> Self {
        let now = clock.now();
        let beat = own.min(peer) / BEATS;
        Self {
            is_in_task: connection.is_none(),
            ticker: connection.map(|connection| Arc::new(Ticker(connection)).into()),
            clock,
            due: None,
            alarm: Alarm::default(),
            keepalive: own,
            beat,
            next_beat: clock::after(now, beat),
            heard: true,
            silence: Duration::ZERO,
            next_deadline: None,
            next_scan: now,
            next_lapse: None,
            lease_end: None,
            lease_used: false,
        }
    }

    /// Sets the alarm for the earliest thing that is due.
    pub(super) fn start(&mut self) {
        let scan = self.next_deadline.map(|time| time.max(self.next_scan));
        let times = [scan, self.lease_end, self.next_lapse]
            .into_iter()
            .flatten();
        let time = times.fold(self.next_beat, Instant::min);
        if let Some(ticker) = &self.ticker
            && self.due.is_none_or(|set| time < set)
        {
            self.due = Some(time);
            match self.is_in_task {
                true => deferred_drop::wake(ticker.clone()),
                false => self.alarm.set(time, ticker.clone()),
            }
        }
    }

    /// Has `task` woken whenever [`due`](Self::due) changes.
    pub(super) fn ring_in_task(&mut self, task: Waker) {
        self.ticker = Some(task);
        self.start();
    }

    /// When the next tick is.
    pub(super) fn due(&self) -> Instant {
        self.due.unwrap_or(self.next_beat)
    }

    pub(super) fn watch_reservations(&mut self) {
        if self.next_lapse.is_none() {
            self.next_lapse = Some(self.clock.now() + RESERVATION);
            self.start();
        }
    }

    pub(super) fn stop(&mut self) {
        self.ticker = None;
        self.alarm.clear();
    }
}

impl State {
    /// Has the alarm ring no later than the deadline of `key`, for a call that outlasts a poll.
    #[inline]
    pub(crate) fn watch_deadline(&mut self, key: Key) {
        if let Some(deadline) = self.protocol.deadline(key)
            && self.timers.next_deadline.is_none_or(|next| deadline < next)
        {
            self.timers.next_deadline = Some(deadline);
            self.timers.start();
        }
    }

    /// Lets the calling task drive the link.
    #[inline]
    pub(super) fn give_link_to_caller(&mut self) {
        self.timers.lease_used = true;
        if self.owner != LinkOwner::Caller && self.closed.is_none() {
            self.begin_lease();
        }
    }

    #[inline(never)]
    fn begin_lease(&mut self) {
        self.owner = LinkOwner::Caller;
        self.link.disarm();
        if self.timers.lease_end.is_none() {
            self.timers.lease_end = Some(self.timers.clock.now() + LEASE);
            self.timers.start();
        }
    }

    pub(super) fn tick(&mut self) {
        let now = self.timers.clock.now();
        self.timers.due = None;
        self.timers.alarm.clear();
        self.protocol.woken.extend(self.paused.take());
        self.link.refresh();
        if self.receive() {
            self.wake_driver();
        }
        if self.timers.lease_end.take_if(|end| *end <= now).is_some()
            && self.owner == LinkOwner::Caller
        {
            if std::mem::take(&mut self.timers.lease_used) {
                self.timers.lease_end = Some(now + LEASE);
            } else {
                self.wake_driver();
            }
        }
        if self.timers.next_deadline.is_some_and(|next| next <= now) {
            self.timers.next_deadline = self.protocol.expire(now);
            self.timers.next_scan = now + (16 * (self.timers.clock.now() - now)).min(LEASE);
        }
        if self
            .timers
            .next_lapse
            .take_if(|time| *time <= now)
            .is_some()
            && self.protocol.lapse_reservations()
        {
            self.timers.watch_reservations();
        }
        if self.timers.next_beat <= now {
            self.beat(now);
        }
        self.flush_now();
        self.timers.start();
    }

    fn beat(&mut self, now: Instant) {
        let timers = &mut self.timers;
        timers.next_beat = clock::after(now, timers.beat);
        timers.silence = match std::mem::take(&mut timers.heard) {
            true => Duration::ZERO,
            false => timers.silence + timers.beat,
        };
        // The last packet came up to one beat before the count began, and one more is to spare.
        if timers.silence >= timers.keepalive - 2 * timers.beat {
            let keepalive = timers.keepalive;
            return self.close(Status::unavailable(format!(
                "the peer is stopped or cut off: nothing came within the keepalive time of {keepalive:?}"
            )));
        }
        let (stall, limit) = (
            timers.beat * self.protocol.tidy(),
            timers.keepalive.max(STALL),
        );
        // rdma_cm repeats a lost message only after four seconds, which is not the client's doing.
        let is_urgent = self.protocol.others_wait() && !self.link.is_connecting();
        if stall > limit || (stall > limit / 4 && is_urgent) {
            return self.close(Status::resource_exhausted(format!(
                "the client has held part of max_buffered_bytes for {stall:?}, and has neither sent \
                 the message that it began nor read its replies"
            )));
        }
        if self.protocol.trickles(self.timers.beat) {
            return self.close(Status::resource_exhausted(format!(
                "other clients wait for max_buffered_bytes, and this one has taken more than \
                 {TURNOVER:?} to send or read what it holds of that"
            )));
        }
        self.protocol.heartbeat(&mut *self.link);
    }
}
