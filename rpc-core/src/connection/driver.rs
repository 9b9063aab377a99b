//! The connection's task: it serves, spins briefly, and then parks on the link's descriptor.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};

use super::spin::{Epoch, POLLS_PER_CLOCK, SPIN_BUDGET, next_epoch};
use super::{Connection, LinkOwner, Locked, State};
use crate::protocol::{Side, register};
use crate::sys::clock::Moment;
use crate::transport::ControlSocket;
use crate::types::Status;

/// The nanoseconds that the task spins at a time while handlers are pending, which probably wait
/// for its thread, or for the runtime's timers and sockets.
const SHORT_SLICE: u64 = 4_000;

/// The turns that a sign of other tasks holds for. Tasks that yield come back in reverse order, so
/// one of several often runs twice in a row.
const CONTENDED: u8 = 4;

/// Batches of calls that a server answers before it flushes, if its input has not drained.
const BATCHES_PER_FLUSH: u32 = 8;

/// Starts the handlers of a server's calls.
pub(crate) trait Dispatch: Send {
    /// Starts one batch of accepted calls, and appends the replies of those that finish at once.
    fn dispatch(&mut self, state: &mut Locked<'_>, now: Moment, cx: &mut Context<'_>)
    -> Dispatched;

    /// Reports how long the batch took, give or take some microseconds of the task's own work.
    fn took(&mut self, elapsed: Duration);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dispatched {
    InPlace,
    /// A task was spawned, which must get this thread or another.
    Spawned,
}

/// A client accepts no calls.
impl Dispatch for () {
    fn dispatch(&mut self, _: &mut Locked<'_>, _: Moment, _: &mut Context<'_>) -> Dispatched {
        Dispatched::InPlace
    }

    fn took(&mut self, _: Duration) {}
}

/// Carries the connection until it closes, and returns why it did. Dropping the future closes it.
///
/// `control_socket` is the hello's socket, for a link that cannot tell by itself that its peer has died.
pub(crate) fn drive(
    connection: Arc<Connection>,
    control_socket: Option<ControlSocket>,
    dispatch: impl Dispatch,
) -> impl Future<Output = Status> + Send {
    // Made outside the future, so that it closes the connection even if that is never polled.
    let closing = CloseOnDrop(connection);
    async move {
        let mut driver = Driver {
            dispatch,
            control_socket,
            shares_work: Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread,
            epoch: Epoch::default(),
            yielded: None,
            contended: 0,
            next_look: Moment::default(),
            spin_end: None,
        };
        loop {
            match poll_fn(|cx| driver.turn(&mut closing.0.lock(), cx)).await {
                Turn::Yield => tokio::task::yield_now().await,
                Turn::Closed(reason) => return reason,
            }
        }
    }
}

struct CloseOnDrop(Arc<Connection>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let reason = Status::unavailable("the connection's runtime or server has stopped");
        let mut state = self.0.lock();
        state.close(reason);
        // The waker holds the task, which holds the connection.
        let waker = state.driver.take();
        state.protocol.woken.extend(waker);
    }
}

enum Turn {
    /// Come back after the runtime has run its other tasks and polled its sockets and timers.
    Yield,
    Closed(Status),
}

struct Driver<D> {
    dispatch: D,
    control_socket: Option<ControlSocket>,
    /// The runtime has other threads.
    shares_work: bool,
    epoch: Epoch,
    /// When the last turn ended, if it was by yielding.
    yielded: Option<Moment>,
    /// The turns for which the thread still counts as shared with other tasks.
    contended: u8,
    /// A task that spins looks at its descriptors once in each slice.
    next_look: Moment,
    /// When the current spin runs out.
    spin_end: Option<Moment>,
}

impl<D: Dispatch> Driver<D> {
    /// Begins a turn, and says whether the task owns the link.
    #[inline]
    fn resume(&mut self, state: &mut Locked<'_>, now: Moment, cx: &mut Context<'_>) -> bool {
        let State {
            driver, protocol, ..
        } = &mut **state;
        register(driver, cx.waker(), &mut protocol.woken);
        let yielded = self.yielded.take();
        if yielded.is_none() || state.owner == LinkOwner::Caller || now >= self.next_look {
            self.next_look = now.slice_end();
            let fired = self.poll_descriptors(state, cx);
            if state.owner == LinkOwner::Caller && !fired && !state.protocol.is_draining() {
                self.spin_end = None;
                return false;
            }
        }
        state.owner = LinkOwner::Awake;
        let absence = yielded.map_or(0, |then| now.absence_since(then));
        self.spin_end = self.spin_end.map(|end| end + absence);
        let epoch = next_epoch();
        // Where there are other threads, a yield is slow in any case: it wakes one of them.
        let quick = absence == 0 || self.shares_work;
        let alone = epoch.follows(std::mem::replace(&mut self.epoch, epoch)) && quick;
        self.contended = if alone {
            self.contended.saturating_sub(1)
        } else {
            CONTENDED
        };
        true
    }

    fn turn(&mut self, state: &mut Locked<'_>, cx: &mut Context<'_>) -> Poll<Turn> {
        let began = Moment::now();
        if !self.resume(state, began, cx) {
            return Poll::Pending;
        }
        let contended = self.contended > 0;
        let mut now = began;
        let mut first = true;
        let mut worked = state.flush() | self.poll_link(state, 1);
        let mut unflushed = 0;
        loop {
            let mut spawned = false;
            let serving = state.protocol.has_accepted();
            let woke = !state.protocol.woken.is_empty();
            if serving {
                spawned = self.dispatch.dispatch(state, now, cx) == Dispatched::Spawned;
                unflushed += 1;
                if spawned
                    || woke
                    || unflushed == BATCHES_PER_FLUSH
                    || !state.protocol.has_accepted()
                {
                    unflushed = 0;
                    state.flush();
                }
            }
            if let Some(reason) = &state.closed {
                return Poll::Ready(Turn::Closed(reason.clone()));
            }
            let (before, idle) = (now, !worked && !serving);
            // One look at an idle link takes less time than one at the clock.
            if !(std::mem::take(&mut first) && idle) {
                now = Moment::now();
            }
            if serving {
                self.dispatch.took(now.since(before));
            }
            if !idle {
                state.active = true;
                if let Some(end) = self.spin_end.take() {
                    // Work that comes late means that this thread was off its core.
                    state.spinner.record(before < end + SPIN_BUDGET);
                }
            } else if !self.keeps_spinning(state, now) {
                match self.park(state, cx) {
                    true => return Poll::Pending,
                    false if now < began.slice_end() => {
                        worked = state.active;
                        continue;
                    }
                    false => return self.defer(state, now),
                }
            }
            if spawned || (woke && self.shares_work) {
                // A task that this one wakes waits in a slot that other threads cannot steal
                // from. Waking this one too puts it where they can, in case that task is slow.
                self.yielded = Some(now);
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let slice_end = match state.protocol.side() {
                _ if contended && (idle || (serving && unflushed == 0)) => began,
                Side::Server if idle && state.protocol.calls() > 0 => began + SHORT_SLICE,
                _ => began.slice_end(),
            };
            if woke || now >= slice_end {
                return self.defer(state, now);
            }
            state.let_others_in();
            if state.owner == LinkOwner::Caller {
                // The next turn leaves the descriptors watched.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Others may have appended while the lock was open, and count on this task to flush.
            let polls = if idle { POLLS_PER_CLOCK } else { 1 };
            worked =
                state.protocol.has_accepted() || (state.flush() | self.poll_link(state, polls));
        }
    }

    /// Polls the link up to `polls` times, and says whether that led to any work.
    #[inline]
    fn poll_link(&self, state: &mut Locked<'_>, polls: u32) -> bool {
        let state: &mut State = state;
        for _ in 0..polls {
            if polls > 1 {
                state.link.linger();
            }
            if state.receive() {
                // New calls are answered first, so that credit can ride on their replies.
                if !state.protocol.has_accepted() {
                    state.flush();
                }
                return true;
            }
        }
        false
    }

    /// With nothing to do, says whether to go on polling.
    fn keeps_spinning(&mut self, state: &mut Locked<'_>, now: Moment) -> bool {
        // A client with no call expects nothing.
        let expects = state.protocol.is_listening() || state.protocol.calls() > 0;
        let active = std::mem::take(&mut state.active);
        let end = match self.spin_end {
            _ if !expects => None,
            _ if state.spinner.is_endless() => Some(now + SPIN_BUDGET),
            Some(_) if active => Some(now + SPIN_BUDGET),
            Some(end) if now < end => Some(end),
            Some(_) => {
                state.spinner.record(false);
                None
            }
            None => (active && state.spinner.begin()).then(|| now + SPIN_BUDGET),
        };
        if self.spin_end.is_none() && end.is_some() {
            state.link.disarm();
        }
        self.spin_end = end;
        end.is_some()
    }

    /// Arms the link, looks at it once more, and says whether the task may sleep.
    fn park(&mut self, state: &mut Locked<'_>, cx: &mut Context<'_>) -> bool {
        if let Err(status) = state.link.arm() {
            state.close(status);
        }
        // This catches what came between the last poll and the arming.
        state.active = state.receive() | state.flush();
        if state.active || self.poll_descriptors(state, cx) || state.closed.is_some() {
            return false;
        }
        state.owner = LinkOwner::Parked;
        state.parks += 1;
        true
    }

    fn defer(&mut self, state: &mut Locked<'_>, now: Moment) -> Poll<Turn> {
        self.yielded = Some(now);
        state.flush();
        if state.owner == LinkOwner::Awake {
            state.owner = LinkOwner::Yielded;
        }
        Poll::Ready(Turn::Yield)
    }

    /// Has the task woken by the control socket and by the link, and says whether the link has
    /// fired.
    #[inline(never)]
    fn poll_descriptors(&mut self, state: &mut Locked<'_>, cx: &mut Context<'_>) -> bool {
        if let Some(control_socket) = &mut self.control_socket
            && control_socket.poll_end(cx).is_ready()
        {
            state.drain_and_close(Status::unavailable("the peer closed the connection"));
            self.control_socket = None;
        }
        state.link.poll_wake(cx).is_ready()
    }
}
