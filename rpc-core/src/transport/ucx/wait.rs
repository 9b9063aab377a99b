//! The task that waits on a worker's descriptor while any of its links is parked.
//!
//! Whoever makes progress wakes the links that it was for, so this task only has to see that
//! somebody does.

use std::future::poll_fn;
use std::os::fd::RawFd;
use std::sync::Weak;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::host;
use super::shared::{Shared, SharedWorker};
use super::worker::Worker;
use crate::sys::stealing;
use crate::sys::timer::Alarm;
use crate::transport::failed;
use crate::types::Status;

/// UCX refuses to be armed once for each stale event that it finds.
const ATTEMPTS: usize = 4;

/// The rounds of progress after which the task gives others their turn.
const TURN: usize = 32;

/// The task naps when it cannot or should not arm the worker, for twice as long each time.
const FIRST_NAP: Duration = Duration::from_micros(50);

/// UCX also refuses for as long as the peer's shared-memory queue is full or half written, and no
/// event tells when that ends.
const LONGEST_WHEN_REFUSED: Duration = Duration::from_millis(10);

/// Beside a link that spins, an armed worker would cost each packet a wake-up. That link may stop
/// with no notice, and the parked ones then wait for the nap to end.
const LONGEST_BESIDE_SPINNING: Duration = Duration::from_micros(500);

/// It must be dropped before its worker.
pub(super) struct Wait {
    descriptor: RawFd,
    /// Only while the task sleeps. Otherwise every packet would wake an idle thread of the runtime.
    watched: Option<AsyncFd<RawFd>>,
    /// Has the task arm the worker anew. It is missing only if the task is about to run.
    pub(super) watcher: Option<Waker>,
    /// A spinning link has made progress since the task last ran, or a link was armed.
    pub(super) has_spun: bool,
    nap: Duration,
    alarm: Alarm,
}

impl Wait {
    pub(super) fn new(worker: &Worker) -> Result<Self, Status> {
        Ok(Self {
            descriptor: worker.descriptor()?,
            watched: None,
            watcher: None,
            has_spun: false,
            nap: FIRST_NAP,
            alarm: Alarm::default(),
        })
    }

    pub(super) fn unwatch(&mut self) {
        self.watched = None;
    }

    /// Forgets past events, and has the next one wake the task.
    fn watch(&mut self, cx: &mut Context<'_>) -> Result<(), Status> {
        let watched = match &mut self.watched {
            Some(watched) => watched,
            none => {
                // SAFETY: the descriptor is open until the worker is dropped.
                let new =
                    unsafe { AsyncFd::register_with_interest(self.descriptor, Interest::READABLE) };
                none.insert(new.map_err(failed("watch UCX's descriptor"))?)
            }
        };
        while let Poll::Ready(event) = watched.poll_read_ready(cx) {
            event
                .map_err(failed("watch UCX's descriptor"))?
                .clear_ready();
        }
        Ok(())
    }

    fn nap(&mut self, longest: Duration, cx: &Context<'_>) {
        let nap = self.nap.min(longest);
        self.alarm.set(Instant::now() + nap, cx.waker().clone());
        self.nap = 2 * nap;
    }
}

pub(super) fn spawn_watcher(worker: Weak<SharedWorker>) {
    let watcher = Watcher(worker);
    tokio::spawn(poll_fn(move |cx| watcher.poll(cx)));
}

struct Watcher(Weak<SharedWorker>);

impl Watcher {
    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(worker) = self.0.upgrade().filter(|_| !host::is_inherited()) else {
            return Poll::Ready(());
        };
        let state = &mut *worker.lock();
        // A poller that arms one link may go on to a handler that blocks.
        (state.wait.watcher).get_or_insert_with(|| stealing::shared(cx.waker()));
        if let Err(status) = watch(state, cx) {
            state.worker.inboxes().fail(status);
        }
        Poll::Pending
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(worker) = self.0.upgrade().filter(|_| !host::is_inherited()) {
            let reason = Status::unavailable("the connection's runtime has stopped");
            worker.lock().worker.inboxes().fail(reason);
        }
    }
}

/// Makes progress until no link is parked, or something is sure to wake the task.
fn watch(state: &mut Shared, cx: &mut Context<'_>) -> Result<(), Status> {
    if !state.worker.inboxes().any_is_parked() {
        return Ok(());
    }
    if std::mem::take(&mut state.wait.has_spun) {
        state.progress();
        state.wait.unwatch();
        state.wait.nap(LONGEST_BESIDE_SPINNING, cx);
        return Ok(());
    }
    state.wait.watch(cx)?;
    let (mut refusals, mut is_armed) = (0, false);
    for _ in 0..TURN {
        if state.progress() {
            (refusals, is_armed, state.wait.nap) = (0, false, FIRST_NAP);
        } else if is_armed {
            state.wait.nap = FIRST_NAP;
            state.wait.alarm.clear();
            return Ok(());
        } else if state.worker.arm()? {
            // Verbs give no event for a completion that came between the last look and the arming.
            is_armed = true;
        } else if refusals + 1 == ATTEMPTS {
            state.wait.nap(LONGEST_WHEN_REFUSED, cx);
            return Ok(());
        } else {
            refusals += 1;
        }
        if !state.worker.inboxes().any_is_parked() {
            return Ok(());
        }
    }
    cx.waker().wake_by_ref();
    Ok(())
}
