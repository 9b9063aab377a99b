//! Pollers: the tasks that serve a runtime's connections.
//!
//! A connection's waker posts it to its poller, which then looks at it in every sweep until it has
//! been quiet for a while. Any poller may take any step on a connection under that connection's
//! lock, so handing one over is only waking it, and it does no harm if two have it for a moment.

mod load;
mod mailbox;
mod member;
mod sockets;
mod task;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use mailbox::{Mailbox, STALL, Then, Verdict};
use tokio::runtime::{self, Handle, RuntimeFlavor};

use super::{Connection, Locked};
use crate::protocol::register;
use crate::sys::clock::Moment;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::lock;
use crate::sys::timer::Alarm;
use crate::transport::Companion;
use crate::types::Status;

/// The nanoseconds of work that are handed to tasks at a time, for each worker.
pub(crate) const WORK_PER_WORKER: u64 = 250_000;

/// Starts the handlers of a server's calls. A client has none.
pub(crate) trait Dispatch: Send {
    /// Another for the same connection. Each poller uses its own.
    fn copy(&self) -> Box<dyn Dispatch>;

    /// Starts one batch of accepted calls, and appends the replies of those that finish at once.
    fn dispatch(&mut self, _: &mut Locked<'_>, _: &mut Batch, _: &mut Context<'_>) -> Dispatched {
        Dispatched::InPlace
    }

    /// Reports how long the batch took, give or take some microseconds of the poller's own work.
    fn took(&mut self, _elapsed: Duration) {}
}

impl Dispatch for () {
    fn copy(&self) -> Box<dyn Dispatch> {
        Box::new(())
    }
}

/// The circumstances of one batch of calls.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) now: Moment,
    /// The poller has had nothing else to do.
    pub(crate) is_quiet: bool,
    /// The runtime has other workers.
    pub(crate) has_workers: bool,
    /// Handlers that have been quick, by real time, need no task.
    pub(crate) may_run_in_place: bool,
    /// The nanoseconds of work that the poller may still hand to tasks before it lets them run. A
    /// runtime serves its tasks in order, so calls are to wait here, where they can be passed.
    pub(crate) room: u64,
}

impl Batch {
    /// One in which every handler gets a task, whatever the time.
    pub(super) fn of_tasks(now: Instant) -> Self {
        Self {
            now: Moment::of(now),
            is_quiet: false,
            has_workers: false,
            may_run_in_place: false,
            room: u64::MAX,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dispatched {
    InPlace,
    /// A task was spawned, which must get this thread or another.
    Spawned,
    /// A handler waits. The poller is to yield, and then to dispatch again before anything else.
    Holding,
}

/// Has the current runtime's pollers serve the connection until it closes, and returns why it did.
/// Dropping the future closes it.
/// One that has a pump is served by the future itself.
pub(crate) fn drive(
    connection: Arc<Connection>,
    companion: Option<Companion>,
    dispatch: impl Dispatch + 'static,
) -> impl Future<Output = Status> + Send {
    // Made outside the future, so that it closes the connection even if that is never polled.
    let closing = CloseOnDrop(connection);
    async move {
        let connection = &closing.0;
        let mut control_socket = match companion {
            Some(Companion::Pump(pump)) => {
                return Box::pin(super::pumped::drive(connection, pump, dispatch)).await;
            }
            Some(Companion::ControlSocket(socket)) => Some(socket),
            None => None,
        };
        let pollers = Pollers::current();
        let seat = Seat {
            poller: pollers.first(),
            pollers,
            original: Box::new(dispatch),
            spare: None,
        };
        *lock(&connection.seat) = Some(seat);
        {
            let (state, waker) = (&mut *connection.lock(), Waker::from(connection.clone()));
            state.protocol.replace_waker(waker.clone());
            state.waker = Some(waker);
        }
        connection.wake_by_ref();
        poll_fn(|cx| {
            let gone = control_socket.take_if(|socket| socket.poll_end(cx).is_ready());
            let state = &mut *connection.lock();
            if gone.is_some() {
                state.drain_and_close(Status::unavailable("the peer closed the connection"));
            }
            register(&mut state.driver, cx.waker(), &mut state.protocol.woken);
            state.closed.clone().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

struct CloseOnDrop(Arc<Connection>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let reason = Status::unavailable("the connection's runtime or server has stopped");
        let mut state = self.0.lock();
        state.close(reason);
        // They all hold the connection.
        let for_memory = state.protocol.replace_waker(Waker::noop().clone());
        let wakers = (state.waker.take(), state.driver.take(), for_memory);
        drop(state);
        drop(wakers);
        // It holds the user's services, which are dropped here and nowhere else but in a poller.
        let _seat = lock(&self.0.seat).take();
    }
}

/// A connection's place among the pollers, for as long as it is driven.
pub(super) struct Seat {
    pollers: Arc<Pollers>,
    poller: Arc<Poller>,
    original: Box<dyn Dispatch>,
    /// The copy that was last used.
    spare: Option<Box<dyn Dispatch>>,
}

impl Wake for Connection {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut guard = lock(&self.seat);
        let Some(seat) = guard.as_mut().filter(|seat| seat.pollers.is_ours()) else {
            return;
        };
        let then = loop {
            match seat.poller.post(self.clone()) {
                Some(then) => break then,
                None => seat.poller = seat.pollers.first(),
            }
        };
        match then {
            Then::StartWatchdog if seat.pollers.is_threaded => seat.poller.start_watchdog(),
            Then::StartWatchdog | Then::Nothing => {}
            Then::Wake(waker) => {
                drop(guard);
                waker.wake();
            }
        }
    }
}

/// The pollers of one runtime. They end with its last connection.
struct Pollers {
    runtime: Handle,
    /// Whether another thread can take over from one that blocks.
    is_threaded: bool,
    workers: usize,
    /// It takes every connection that has no other.
    first: Mutex<Option<Arc<Poller>>>,
    /// They last while they are busy.
    rest: Mutex<Vec<Weak<Poller>>>,
    generation: Generation,
}

impl Pollers {
    fn current() -> Arc<Self> {
        static BY_RUNTIME: PerProcess<Mutex<HashMap<runtime::Id, Weak<Pollers>>>> =
            PerProcess::new(Mutex::default);
        let runtime = Handle::current();
        let mut by_runtime = lock(&BY_RUNTIME);
        if let Some(pollers) = by_runtime.get(&runtime.id()).and_then(Weak::upgrade) {
            return pollers;
        }
        let pollers = Arc::new(Self {
            is_threaded: runtime.runtime_flavor() != RuntimeFlavor::CurrentThread,
            workers: runtime.metrics().num_workers(),
            runtime,
            first: Mutex::default(),
            rest: Mutex::default(),
            generation: Generation::current(),
        });
        by_runtime.retain(|_, pollers| pollers.strong_count() > 0);
        by_runtime.insert(pollers.runtime.id(), Arc::downgrade(&pollers));
        pollers
    }

    /// A forked child leaves its parent's pollers alone.
    fn is_ours(&self) -> bool {
        !self.generation.is_inherited()
    }

    fn first(self: &Arc<Self>) -> Arc<Poller> {
        let mut first = lock(&self.first);
        first.take_if(|first| first.is_retired());
        first.get_or_insert_with(|| task::spawn(self, true)).clone()
    }

    /// A new poller, if there is a worker for it.
    fn another(self: &Arc<Self>) -> Option<Arc<Poller>> {
        let mut rest = lock(&self.rest);
        rest.retain(|poller| poller.upgrade().is_some_and(|it| !it.is_retired()));
        let poller = (1 + rest.len() < self.workers).then(|| task::spawn(self, false))?;
        rest.push(Arc::downgrade(&poller));
        Some(poller)
    }
}

impl Drop for Pollers {
    fn drop(&mut self) {
        if self.is_ours() {
            let first = lock(&self.first).take();
            first.inspect(|first| first.retire());
        }
    }
}

/// What other threads see of a poller. Waking it has the watchdog check on it.
struct Poller {
    mailbox: Mutex<Mailbox<Arc<Connection>>>,
    /// Spares a poller that spins the lock.
    has_mail: AtomicBool,
    /// The poller's last reading of the clock.
    progress: AtomicU64,
    watchdog: Mutex<Alarm>,
}

impl Poller {
    fn is_retired(&self) -> bool {
        lock(&self.mailbox).is_retired()
    }

    /// Fails if the poller has retired.
    fn post(&self, connection: Arc<Connection>) -> Option<Then> {
        let mut mailbox = lock(&self.mailbox);
        self.has_mail.store(true, Ordering::Relaxed);
        mailbox.post(connection, Moment::now).ok()
    }

    /// Has the poller end, and the runtime's first take its connections over.
    fn retire(&self) {
        let (waker, orphans) = lock(&self.mailbox).retire();
        self.has_mail.store(true, Ordering::Relaxed);
        orphans.into_iter().for_each(Wake::wake);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Has the watchdog run until the poller has been parked for a while.
    #[inline(never)]
    fn guard(self: &Arc<Self>) {
        if lock(&self.mailbox).guard() {
            self.start_watchdog();
        }
    }

    fn start_watchdog(self: &Arc<Self>) {
        self.check_at(Moment::now() + STALL);
    }

    fn check_at(self: &Arc<Self>, time: Moment) {
        lock(&self.watchdog).set(time.instant(), self.clone().into());
    }
}

impl Wake for Poller {
    fn wake(self: Arc<Self>) {
        let mut mailbox = lock(&self.mailbox);
        let progress = Moment(self.progress.load(Ordering::Relaxed));
        let verdict = mailbox.check(Moment::now(), progress);
        drop(mailbox);
        match verdict {
            Verdict::Stop => {}
            Verdict::Retire => self.retire(),
            Verdict::CheckAt(time, waker) => {
                self.check_at(time);
                waker.into_iter().for_each(Waker::wake);
            }
        }
    }
}
