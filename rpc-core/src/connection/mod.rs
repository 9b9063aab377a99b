//! Joins one protocol state to one link.
//!
//! A [poller](poller) is responsible for progress. A lone caller may take the link over, and the
//! timer's thread steps in for heartbeats and deadlines. All three work under one lock, and
//! [`LinkOwner`] records who is to look at the link next.

mod caller;
mod drain;
#[cfg(feature = "grpc")]
pub(crate) mod grpc;
mod poller;
mod pumped;
pub(crate) mod region;
mod settings;
mod state;
mod stream;
mod tick;
mod waiter;

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

pub(crate) use drain::drain;
#[cfg(feature = "grpc")]
pub(crate) use poller::WORK_PER_WORKER;
pub(crate) use poller::{Batch, Dispatch, Dispatched, drive};
pub(crate) use settings::{Settings, shared_setters};
use state::LinkOwner;
pub(crate) use state::State;
pub(crate) use stream::{Incoming, send_requests, send_stream};
pub use waiter::Spin;
pub(crate) use waiter::next_epoch;

use crate::memory::budget::Account;
use crate::protocol::{Protocol, Side};
use crate::sys::deferred_drop;
use crate::sys::fork::LeakInChild;
use crate::sys::mutex::{Guard, Mutex};
use crate::transport::{Companion, Established};
use crate::types::{Counters, Origin, Peer};

pub(crate) struct Connection {
    /// Even dropping it in a forked child would act on the parent's rings, queues and `epoll`.
    state: LeakInChild<Mutex<State>>,
    /// What such a child locks instead, since one of the parent's threads may have held the lock.
    stand_in: OnceLock<Box<Mutex<State>>>,
    seat: std::sync::Mutex<Option<poller::Seat>>,
    peer: Peer,
}

impl Connection {
    /// A connection that moves nothing until [`drive`] runs, and what to pass to that.
    pub(crate) fn new(
        mut hello: Established,
        side: Side,
        account: Account,
        spin: Spin,
    ) -> (Arc<Self>, Option<Companion>) {
        if side == Side::Server {
            hello.link.set_account(account.clone());
        }
        let protocol = Protocol::new(side, hello.limits, account);
        let connection = Arc::new_cyclic(|connection| {
            let keepalives = [hello.keepalive, hello.peer_keepalive];
            // A pumped connection's own task is its alarm, and nobody else can move its bytes.
            let (ticking, spin) = match hello.companion {
                Some(Companion::Pump(_)) => (None, Spin::Never),
                _ => (Some(connection.clone()), spin),
            };
            let timers = tick::Timers::new(ticking, hello.peer.clock, keepalives);
            let mut state = State::new(hello.link, protocol, spin, timers);
            state.peer = Some(hello.peer.clone().into());
            Self {
                state: LeakInChild::new(Mutex::new(state)),
                stand_in: OnceLock::new(),
                seat: None.into(),
                peer: hello.peer,
            }
        });
        connection.lock().timers.start();
        (connection, hello.companion)
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        let mutex = match self.state.is_inherited() {
            true => self.stand_in(),
            false => &self.state,
        };
        Locked {
            mutex,
            guard: Some(acquire(mutex)),
        }
    }

    #[cold]
    fn stand_in(&self) -> &Mutex<State> {
        (self.stand_in).get_or_init(|| Box::new(Mutex::new(State::inherited())))
    }
}

#[inline(always)]
fn acquire(mutex: &Mutex<State>) -> Guard<'_, State> {
    let guard = mutex.lock();
    deferred_drop::begin();
    guard
}

#[inline(never)]
fn unlock_and_wake(mutex: &Mutex<State>, mut guard: Guard<'_, State>) {
    thread_local! {
        /// Swapped with the connection's list, so that waking allocates nothing.
        static SPARE: Cell<Vec<Waker>> = const { Cell::new(Vec::new()) };
    }
    let spare = SPARE.try_with(Cell::take).unwrap_or_default();
    let mut woken = std::mem::replace(&mut guard.protocol.woken, spare);
    mutex.unlock(guard);
    deferred_drop::end_after(|| woken.drain(..).for_each(Waker::wake));
    // This fails only on a thread that is exiting.
    let _ = SPARE.try_with(|spare| spare.set(woken));
}

impl Origin for Connection {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn counters(&self) -> Counters {
        self.lock().counters()
    }
}

/// The connection's state, locked. Tasks are woken when the lock is released, never under it.
pub(crate) struct Locked<'a> {
    mutex: &'a Mutex<State>,
    /// Empty only inside [`Locked::unlocked`].
    guard: Option<Guard<'a, State>>,
}

impl Locked<'_> {
    /// Runs `f` without the lock.
    #[inline]
    pub(crate) fn unlocked<T>(&mut self, f: impl FnOnce() -> T) -> T {
        self.unlock();
        let output = f();
        // Forgetting the `None` spares the code that would drop something else.
        std::mem::forget(self.guard.replace(acquire(self.mutex)));
        output
    }

    /// Gives blocked threads their turn.
    #[inline]
    fn let_others_in(&mut self) {
        let mutex = self.mutex;
        if mutex.is_wanted() {
            self.unlocked(|| mutex.stand_back());
        }
    }

    #[inline(always)]
    fn unlock(&mut self) {
        match self.guard.take() {
            None => {}
            Some(guard) if guard.protocol.woken.is_empty() => {
                self.mutex.unlock(guard);
                deferred_drop::end();
            }
            Some(guard) => unlock_and_wake(self.mutex, guard),
        }
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.unlock();
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("the lock is held")
    }
}
