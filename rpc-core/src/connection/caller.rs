//! Sending a call and waiting for it, where a lone caller drives the link itself.

use std::pin::pin;
use std::task::{Context, Poll, ready};

use rustix::time::{ClockId, clock_gettime};

use super::waiter::{Pause, Spin, next_epoch, offer_core};
use super::{LinkOwner, Locked, State};
use crate::protocol::{Key, Protocol, Reply, register};
use crate::sys::clock::Moment;
use crate::types::Status;

/// Empty polls of a link between two readings of the clock.
pub(super) const POLLS_PER_CLOCK: u32 = 8;

/// One-way calls between two looks for the ids that the server gives back.
const CALLS_PER_LOOK: u64 = 32;

/// How a spin ended.
enum Spun<T> {
    Found(T),
    Paused(Pause),
    GaveUp,
}

/// A wait passes on only the news, since a reply would be copied at each of its steps.
#[inline]
fn is_answered(protocol: &mut Protocol, key: Key) -> Option<()> {
    protocol.is_answered(key).then_some(())
}

impl State {
    /// Whether a call can be opened. Nobody may have looked at the link since the last call, so
    /// after a pause this looks first: a call must not be lost to a server that left long ago.
    #[inline]
    pub(crate) fn takes_calls(&mut self) -> bool {
        if self.protocol.calls() == 0 {
            let now = clock_gettime(ClockId::MonotonicCoarse);
            if std::mem::replace(&mut self.last_call, now) != now {
                self.look_afresh();
            }
        }
        !self.protocol.is_draining()
    }

    #[cold]
    fn look_afresh(&mut self) {
        // Its task has looked at all that has come, and real time must make no difference to it.
        if self.timers.is_in_task {
            return;
        }
        self.link.refresh();
        self.receive();
        self.flush_now();
    }

    /// Takes in what has arrived, for a reader that would otherwise wait for a poller's next turn.
    #[inline(never)]
    fn help_poller(&mut self) -> bool {
        let received = matches!(self.owner, LinkOwner::Woken | LinkOwner::Poller) && self.receive();
        if received {
            self.active = true;
            self.flush_now();
        }
        received
    }

    /// Whether the last call's task yields by the clock, and so need not spend its budget.
    #[inline]
    pub(crate) fn yields_by_clock(&self) -> bool {
        self.is_dense
    }

    /// Forgets a call, and cancels it if it is still running.
    pub(crate) fn release(&mut self, key: Key) {
        self.protocol.release(key);
        self.after_call();
    }

    #[inline(always)]
    fn take_reply(&mut self, key: Key) -> Poll<Result<Reply, Status>> {
        let answer = self.protocol.take_reply(key);
        self.after_call();
        answer.map_or(Poll::Pending, Poll::Ready)
    }

    /// Sends what the end of a call has left to send, or closes after the last call.
    #[inline(always)]
    pub(crate) fn after_call(&mut self) {
        if self.protocol.has_backlog() || self.protocol.is_draining() {
            self.commit();
        }
    }
}

impl Locked<'_> {
    /// Sends the call that was just opened, and gives the time if it has read that. Pending means
    /// that its task is yielding once.
    #[inline]
    pub(crate) fn launch(&mut self, key: Key, cx: &mut Context<'_>) -> Poll<Option<Moment>> {
        let state: &mut State = self;
        state.commit();
        next_epoch();
        state.is_dense = false;
        state.waiter.abandon();
        let spins = state.spin != Spin::Never && state.waiter.is_willing();
        if !state.protocol.is_alone(key) || !spins || state.closed.is_some() {
            return Poll::Ready(None);
        }
        // The call is on its way, which leaves time to read the clock.
        let now = Moment::now();
        state.is_dense = state.waiter.arrive(now);
        match state.waiter.pause(now) {
            None => Poll::Ready(Some(now)),
            Some(pause) => self.pause(key, pause, cx),
        }
    }

    /// Sends a call with one reply, and begins to wait for that. If it comes, the call is over.
    #[inline]
    pub(crate) fn exchange(
        &mut self,
        key: Key,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reply, Status>> {
        let now = ready!(self.launch(key, cx));
        ready!(self.wait(key, now, cx, is_answered));
        self.take_reply(key)
    }

    /// The same for a one-way call, which a flush ends.
    #[inline(never)]
    pub(crate) fn hand_over(
        &mut self,
        key: Key,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reply, Status>> {
        if self.protocol.calls_begun.is_multiple_of(CALLS_PER_LOOK) {
            // A poller may get no turn among such calls, and waking it would cost the server.
            if self.spin != Spin::Never && self.protocol.is_alone(key) {
                self.give_link_to_caller();
            }
            self.receive();
        }
        if self.link.flushes_cheaply() {
            self.is_dense = false;
            self.flush_now();
        } else {
            ready!(self.launch(key, cx));
        }
        self.poll_reply(key, cx)
    }

    /// Goes on waiting for a reply.
    #[inline]
    pub(super) fn poll_reply(
        &mut self,
        key: Key,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reply, Status>> {
        ready!(self.poll_call(key, cx, is_answered));
        self.take_reply(key)
    }

    /// Yields with the call outstanding, and keeps the link for when it is polled again.
    #[inline(never)]
    fn pause<T>(&mut self, key: Key, pause: Pause, cx: &mut Context<'_>) -> Poll<T> {
        if self.protocol.has_backlog() || self.link.is_behind() {
            self.wake_driver();
        } else {
            self.give_link_to_caller();
        }
        self.watch_deadline(key);
        self.yielded = Some(next_epoch());
        match pause {
            Pause::Probe => self.protocol.woken.push(cx.waker().clone()),
            Pause::SliceEnd => {
                let state: &mut State = self;
                register(&mut state.paused, cx.waker(), &mut state.protocol.woken);
                // Its first poll hands the waker to the runtime, for after the next look at events.
                _ = self.unlocked(|| pin!(tokio::task::yield_now()).poll(cx));
            }
        }
        Poll::Pending
    }

    /// Waits until `take` finds what it is looking for in the call `key`.
    #[inline]
    pub(crate) fn poll_call<T>(
        &mut self,
        key: Key,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Protocol, Key) -> Option<T>,
    ) -> Poll<T> {
        let now = self.resume();
        match self.look(key, &take) {
            Some(found) => Poll::Ready(found),
            None => self.wait(key, now, cx, take),
        }
    }

    /// The same for the reader of a stream, which looks at the link before it waits.
    #[inline]
    pub(super) fn poll_stream<T>(
        &mut self,
        key: Key,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Protocol, Key) -> Option<T>,
    ) -> Poll<T> {
        self.resume();
        if let Some(found) = self.look(key, &take) {
            return Poll::Ready(found);
        }
        if self.help_poller() {
            // No other thread can steal a task that this one wakes, so that task goes first.
            if !self.protocol.woken.is_empty() {
                self.protocol.woken.push(cx.waker().clone());
                return Poll::Pending;
            }
            if let Some(found) = self.look(key, &take) {
                return Poll::Ready(found);
            }
        }
        self.wait(key, None, cx, take)
    }

    /// Begins each later poll of a call, and gives the time if it has read that.
    #[inline]
    fn resume(&mut self) -> Option<Moment> {
        let (epoch, now) = (self.yielded.take()?, Moment::now());
        self.waiter.resume(now, !next_epoch().follows(epoch));
        Some(now)
    }

    /// Ends the call's wait if `take` finds something.
    #[inline]
    fn look<T>(&mut self, key: Key, take: impl Fn(&mut Protocol, Key) -> Option<T>) -> Option<T> {
        let found = take(&mut self.protocol, key)?;
        self.waiter.found(Moment::now);
        Some(found)
    }

    /// Waits for a call that has nothing to take yet. `now` spares a second reading of the clock.
    #[inline]
    fn wait<T>(
        &mut self,
        key: Key,
        now: Option<Moment>,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Protocol, Key) -> Option<T>,
    ) -> Poll<T> {
        if self.protocol.is_alone(key) {
            match self.spin(key, now, take) {
                Spun::Found(found) => return Poll::Ready(found),
                Spun::Paused(pause) => return self.pause(key, pause, cx),
                Spun::GaveUp => {}
            }
        }
        let state: &mut State = self;
        state.waiter.sleep();
        state.protocol.wait(key, cx.waker());
        state.watch_deadline(key);
        if state.owner == LinkOwner::Caller {
            state.wake_driver();
        }
        Poll::Pending
    }

    /// Drives the link until `take` finds something, for as long as spinning is worth it.
    #[inline]
    fn spin<T>(
        &mut self,
        key: Key,
        now: Option<Moment>,
        take: impl Fn(&mut Protocol, Key) -> Option<T>,
    ) -> Spun<T> {
        // A poller need not spin for a wait that this has decided on.
        self.active = false;
        if self.spin == Spin::Never {
            return Spun::GaveUp;
        }
        let now = now.unwrap_or_else(Moment::now);
        self.waiter.arrive(now);
        let goes_on = self.spin == Spin::Always;
        if !(goes_on && self.waiter.runs_out(now) || self.waiter.spins(now)) {
            return Spun::GaveUp;
        }
        self.give_link_to_caller();
        let (contended, mut moving) = (self.waiter.is_contended(), false);
        loop {
            let state: &mut State = self;
            for _ in 0..if contended { 1 } else { POLLS_PER_CLOCK } {
                if !contended {
                    state.link.linger();
                }
                let received = state.receive();
                if received && let Some(found) = take(&mut state.protocol, key) {
                    state.waiter.found(Moment::now);
                    // After the last reply, the link's credit can wait for the next call or tick.
                    if !state.protocol.has_ended(key) {
                        state.flush_now();
                    }
                    return Spun::Found(found);
                }
                if received || state.protocol.has_backlog() || state.link.is_behind() {
                    moving |= state.flush() | received;
                }
            }
            self.let_others_in();
            if let Some(found) = self.look(key, &take) {
                return Spun::Found(found);
            }
            if self.owner != LinkOwner::Caller {
                return Spun::GaveUp;
            }
            let now = Moment::now();
            let goes_on = moving || self.spin == Spin::Always;
            if goes_on && self.waiter.runs_out(now) {
                // A large message that is still moving goes on in a poller, as does an endless spin.
                self.waiter.found(|| now);
                self.active = true;
                return Spun::GaveUp;
            }
            if !self.waiter.spins(now) {
                return Spun::GaveUp;
            }
            if self.waiter.offers(now) && self.spin == Spin::Adaptive {
                let is_taken = self.unlocked(|| offer_core(now));
                self.waiter.offered(is_taken, Moment::now());
            } else if let Some(pause) = self.waiter.pause(now) {
                return Spun::Paused(pause);
            }
        }
    }
}
