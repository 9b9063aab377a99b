//! A poller's visit to one connection.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use socket2::Socket;

use super::{Batch, Dispatch, Dispatched, Poller};
use crate::connection::waiter::{Spin, Waiter};
use crate::connection::{Connection, LinkOwner, Locked, State};
use crate::protocol::Side;
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::transport::Sign;
use crate::types::Transport;

/// The nanoseconds after its last work for which a connection stays in its poller's sweeps.
const LATELY: u64 = 50_000_000;

/// After so many nanoseconds without work, more may have come than one look takes in.
const A_WHILE: u64 = 50_000;

/// Batches of calls that a server answers before it flushes, if its input has not drained.
const BATCHES_PER_FLUSH: u32 = 8;

/// What the visits of one sweep share, and what came of them.
pub(super) struct Sweep {
    pub(super) batch: Batch,
    /// How often to poll a link that has no cheaper sign.
    pub(super) polls: u32,
    /// The watchdog runs, or is of no use.
    pub(super) is_guarded: bool,
    pub(super) worked: bool,
    /// Tasks were woken.
    pub(super) woke: bool,
    pub(super) dispatched: Dispatched,
}

/// A connection that a poller looks at.
pub(super) struct Member {
    pub(super) sign: Sign,
    /// It gets a visit whatever its sign shows.
    pub(super) is_due: bool,
    /// Its descriptor may have fired.
    pub(super) is_woken: bool,
    /// Its socket, while that is in the poller's `epoll`.
    pub(super) in_epoll: Option<Weak<Socket>>,
    pub(super) connection: Arc<Connection>,
    pub(super) last_work: Moment,
    /// Its link will wake it, so the poller may sleep. It is looked at only while that spins.
    pub(super) is_parked: bool,
    /// It is never to be parked.
    pub(super) is_endless: bool,
    may_be_armed: bool,
    is_socket: bool,
    dispatch: Box<dyn Dispatch>,
}

impl Member {
    /// Fails if the connection is no longer `poller`'s.
    pub(super) fn admit(connection: Arc<Connection>, poller: &Arc<Poller>) -> Option<Self> {
        let mut guard = lock(&connection.seat);
        let seat = guard.as_mut()?;
        let is_ours = Arc::ptr_eq(&seat.poller, poller);
        let dispatch = is_ours.then(|| seat.spare.take().unwrap_or_else(|| seat.original.copy()));
        drop(guard);
        let Some(dispatch) = dispatch else {
            connection.wake();
            return None;
        };
        Some(Self {
            is_socket: connection.peer.transport() == Transport::Tcp,
            sign: Sign::None,
            is_due: true,
            is_woken: true,
            in_epoll: None,
            connection,
            last_work: Moment::default(),
            is_parked: false,
            is_endless: false,
            may_be_armed: true,
            dispatch,
        })
    }

    /// Keeps the dispatcher for the next poller.
    pub(super) fn leave(self) -> Arc<Connection> {
        let mut spare = Some(self.dispatch);
        if let Some(seat) = &mut *lock(&self.connection.seat) {
            std::mem::swap(&mut seat.spare, &mut spare);
        }
        self.connection
    }

    pub(super) fn token(&self) -> usize {
        Arc::as_ptr(&self.connection).addr()
    }

    #[inline(always)]
    pub(super) fn wants_visit(&self, spins: bool) -> bool {
        let shows = || match &self.sign {
            Sign::Word(word) => word.is_set(),
            Sign::Socket(_) => self.in_epoll.is_none(),
            Sign::Shared(watch) => watch.is_set(),
            Sign::None => true,
        };
        self.is_due || ((spins || !self.is_parked) && shows())
    }

    /// Does the connection's work, and says whether it stays. `holding` is for after
    /// [`Dispatched::Holding`].
    #[inline]
    pub(super) fn visit(
        &mut self,
        holding: bool,
        sweep: &mut Sweep,
        poller: &Arc<Poller>,
        waiter: &mut Waiter,
        cx: &mut Context<'_>,
    ) -> bool {
        let mut locked = self.connection.lock();
        // Nothing watches a retired poller, so it must take in no calls that could wait behind one
        // that blocks. One that retires after this look is followed by the next poller's visit.
        if poller.has_mail.load(Ordering::Relaxed) && !holding && poller.is_retired() {
            return true;
        }
        let state: &mut State = &mut locked;
        let mut worked = false;
        if self.is_woken || state.owner == LinkOwner::Caller {
            self.is_woken = poll_descriptor(state, &self.connection);
            if state.owner == LinkOwner::Caller && !self.is_woken && !state.protocol.is_draining() {
                return false;
            }
            worked |= state.flush();
        }
        state.owner = LinkOwner::Poller;
        let lingers = !self.is_due && !matches!(self.sign, Sign::Word(_));
        let polls = if lingers { sweep.polls } else { 1 };
        let has_backlog = state.protocol.has_accepted();
        let is_behind = has_backlog || sweep.batch.now >= self.last_work + A_WHILE;
        worked |= match is_behind {
            _ if holding => true,
            // A socket skips no look unless it is empty.
            true => state.catch_up(!self.is_socket) | has_backlog,
            false => poll_link(state, polls),
        };
        sweep.woke |= !state.protocol.woken.is_empty();
        // New calls are answered first, so that credit can ride on their replies.
        if holding || (state.protocol.has_accepted() && sweep.batch.room > 0) {
            if !std::mem::replace(&mut sweep.is_guarded, true) {
                poller.guard();
            }
            serve(&mut *self.dispatch, &mut locked, sweep, waiter, cx);
        } else {
            worked |= state.flush();
        }

        let state: &mut State = &mut locked;
        worked |= std::mem::take(&mut state.active);
        if worked {
            sweep.worked = true;
            self.last_work = sweep.batch.now;
        }
        // A client with no call expects nothing.
        let expects = state.protocol.is_listening() || state.protocol.calls() > 0;
        self.is_endless = expects && state.spin == Spin::Always;
        let is_recent = !self.is_stale(sweep.batch.now);
        // A lone caller that has chosen to sleep has done so for the poller too.
        let is_lone = !state.protocol.is_listening() && state.protocol.calls() == 1;
        let adapts = state.spin == Spin::Adaptive && (!is_lone || state.waiter.is_willing());
        let stays = state.closed.is_none() && (self.is_endless || (expects && is_recent && adapts));
        let spins = waiter.is_spinning() || (worked && waiter.is_willing());
        let spins = stays && (spins || self.is_endless);
        if !spins && sweep.dispatched != Dispatched::Holding {
            self.may_be_armed = true;
            self.is_parked = park(state, &self.connection);
            (self.is_due, self.is_woken) = (!self.is_parked, !self.is_parked);
            state.link.sign(&mut self.sign);
            sweep.woke |= !state.protocol.woken.is_empty();
            return !self.is_parked || (stays && state.closed.is_none());
        }
        self.is_parked = false;
        if spins && std::mem::take(&mut self.may_be_armed) {
            state.link.disarm();
        }
        if state.protocol.side() == Side::Server && state.protocol.calls() > 0 {
            // Its handlers probably wait for this thread, or for the runtime's timers and sockets.
            waiter.hurry();
        }
        self.is_woken |= state.link.is_behind();
        self.is_due =
            self.is_woken || state.protocol.has_backlog() || state.protocol.has_accepted();
        state.link.sign(&mut self.sign);
        sweep.woke |= !state.protocol.woken.is_empty();
        locked.let_others_in();
        true
    }

    /// Whether it has been quiet for too long to stay.
    pub(super) fn is_stale(&self, now: Moment) -> bool {
        now >= self.last_work + LATELY
    }

    pub(super) fn can_sleep(&self) -> bool {
        self.is_parked && !self.is_due
    }

    /// Asks for the visit that parks it.
    pub(super) fn expire(&mut self) {
        self.is_due |= !self.is_endless && !self.is_parked;
    }
}

/// Polls the link up to `polls` times, and says whether anything came.
#[inline]
fn poll_link(state: &mut State, polls: u32) -> bool {
    state.receive()
        || (1..polls).any(|_| {
            state.link.linger();
            state.receive()
        })
}

/// Starts handlers until none is left or it is time to stop, and sends their replies.
#[inline]
fn serve(
    dispatch: &mut dyn Dispatch,
    state: &mut Locked<'_>,
    sweep: &mut Sweep,
    waiter: &mut Waiter,
    cx: &mut Context<'_>,
) {
    let slice_end = waiter.slice_end(sweep.batch.now);
    for batches in 1.. {
        let dispatched = dispatch.dispatch(state, &mut sweep.batch, cx);
        let is_last = dispatched != Dispatched::InPlace
            || !state.protocol.has_accepted()
            || batches == BATCHES_PER_FLUSH
            || sweep.woke;
        if is_last {
            state.flush();
        }
        let before = std::mem::replace(&mut sweep.batch.now, Moment::now());
        dispatch.took(sweep.batch.now.since(before));
        sweep.batch.is_quiet = false;
        if dispatched != Dispatched::InPlace {
            sweep.dispatched = dispatched;
        }
        if is_last {
            return;
        }
        if sweep.batch.now >= slice_end {
            state.flush();
            return;
        }
    }
}

/// Arms the link, looks at it once more, and says whether it can be left.
#[inline(never)]
fn park(state: &mut State, connection: &Arc<Connection>) -> bool {
    if let Err(status) = state.link.arm() {
        state.close(status);
    }
    // This catches what came between the last poll and the arming.
    state.active = state.receive() | state.flush() | state.protocol.has_accepted();
    if state.closed.is_some() {
        return true;
    }
    if state.active || poll_descriptor(state, connection) {
        return false;
    }
    state.owner = LinkOwner::Parked;
    state.parks += 1;
    true
}

/// Has the link wake the connection, and says whether it has fired already.
#[inline(never)]
fn poll_descriptor(state: &mut State, connection: &Arc<Connection>) -> bool {
    let waker = Waker::from(connection.clone());
    let mut cx = Context::from_waker(&waker);
    state.link.poll_wake(&mut cx).is_ready()
}
