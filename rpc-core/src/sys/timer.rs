//! Real-time alarms, served by one thread for the whole process.
//!
//! Keepalives must go out while a handler blocks its runtime, and must not fire when a test pauses
//! tokio's clock, so only connections over a user's stream use tokio's timer.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::clock::after;
use super::fork::PerProcess;
use super::lock;

#[derive(Default)]
struct Queue {
    alarms: BTreeMap<(Instant, u64), Waker>,
    started: bool,
    /// When the thread will look at the queue by itself.
    sleeps_until: Option<Instant>,
}

static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new(Mutex::default);
static EARLIER: PerProcess<Condvar> = PerProcess::new(Condvar::new);

/// Starts the thread if it is not running. Clients and servers do so before they set an alarm.
pub(crate) fn start() -> std::io::Result<()> {
    let mut queue = lock(&QUEUE);
    if !queue.started {
        let thread = std::thread::Builder::new().name("ringcall-timer".into());
        thread.spawn(run)?;
        queue.started = true;
    }
    Ok(())
}

fn run() {
    crate::sys::deferred_drop::forbid_user_code();
    let mut queue = lock(&QUEUE);
    loop {
        let now = Instant::now();
        if let Some(due) = queue.alarms.first_entry().filter(|due| due.key().0 <= now) {
            let waker = due.remove();
            drop(queue);
            // One waker that panics must not stop the keepalives of every other connection.
            let _ = std::panic::catch_unwind(|| waker.wake());
            queue = lock(&QUEUE);
            continue;
        }
        let next = queue.alarms.keys().next().map(|key| key.0);
        queue.sleeps_until = next;
        let wait = EARLIER.wait_timeout(queue, next.map_or(Duration::MAX, |next| next - now));
        queue = wait.unwrap_or_else(PoisonError::into_inner).0;
    }
}

/// A place in the timer's queue, given up on drop.
#[derive(Default)]
pub(crate) struct Alarm(Option<(Instant, u64)>);

impl Alarm {
    /// Has the timer's thread wake `waker` at `time`, in place of the earlier setting.
    pub(crate) fn set(&mut self, time: Instant, waker: Waker) {
        self.clear();
        // A failure was reported when the client or server began; here it is only retried.
        let _ = start();
        let mut queue = lock(&QUEUE);
        // It goes on counting in a forked child, so an inherited alarm clears no other.
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let key = (time, SERIAL.fetch_add(1, Ordering::Relaxed));
        queue.alarms.insert(key, waker);
        self.0 = Some(key);
        if queue.sleeps_until.is_none_or(|until| time < until) {
            EARLIER.notify_one();
        }
    }

    pub(crate) fn clear(&mut self) {
        if let Some(key) = self.0.take() {
            // Dropping a waker can run other code, so it outlives the guard.
            let _waker = lock(&QUEUE).alarms.remove(&key);
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Waits for `duration`, counted from the first poll.
pub(crate) async fn sleep(duration: Duration) {
    let end = after(Instant::now(), duration);
    let mut alarm = Alarm::default();
    poll_fn(|cx| {
        if Instant::now() >= end {
            return Poll::Ready(());
        }
        alarm.set(end, cx.waker().clone());
        Poll::Pending
    })
    .await;
}

/// [`Clock::timeout`] in real time.
pub(crate) async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Option<T> {
    Clock::System.timeout(duration, future).await
}

/// What a connection, a channel or a server keeps time by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Clock {
    /// Real time, and the timer's thread.
    #[default]
    System,
    /// The runtime's, which a test or a simulator may control.
    Tokio,
}

impl Clock {
    #[inline]
    pub(crate) fn now(self) -> Instant {
        match self {
            Self::System => Instant::now(),
            Self::Tokio => tokio::time::Instant::now().into_std(),
        }
    }

    /// Waits for `duration`, counted from the first poll.
    pub(crate) async fn sleep(self, duration: Duration) {
        match self {
            Self::System => sleep(duration).await,
            Self::Tokio if duration.is_zero() => {}
            // Boxed, so that other futures have no room for it.
            Self::Tokio => Box::pin(tokio::time::sleep(duration)).await,
        }
    }

    /// The output of `future`, or `None` if `duration` passes first.
    pub(crate) async fn timeout<T>(
        self,
        duration: Duration,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            output = future => Some(output),
            () = self.sleep(duration) => None,
        }
    }
}
