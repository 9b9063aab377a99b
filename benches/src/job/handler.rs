//! What the echo does before it replies, in every contender's server.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::figures::Figures;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Handler {
    Returns,
    /// Yields to the runtime once.
    Awaits,
    /// Sends a question to another task, and awaits the answer.
    AsksActor,
    /// Keeps its core for 1 ms.
    Computes,
    /// Keeps its core for 10 us, and counts the others that do so meanwhile.
    Overlaps,
}

static RUNNING: AtomicU64 = AtomicU64::new(0);
static MOST_RUNNING: AtomicU64 = AtomicU64::new(0);
/// How many handlers began while another was running.
static OVERLAPS: AtomicU64 = AtomicU64::new(0);

/// The first handler to ask starts it, on the server's runtime.
static ACTOR: LazyLock<mpsc::Sender<oneshot::Sender<()>>> = LazyLock::new(|| {
    let (actor, mut questions) = mpsc::channel::<oneshot::Sender<()>>(1024);
    tokio::spawn(async move {
        while let Some(answer) = questions.recv().await {
            // This fails only if the call was cancelled.
            let _ = answer.send(());
        }
    });
    actor
});

impl Handler {
    /// Does the part of the handler's work that needs no runtime.
    #[inline]
    pub(crate) fn compute(self) {
        match self {
            Self::Computes => compute(Duration::from_millis(1)),
            Self::Overlaps => overlap(),
            _ => {}
        }
    }

    #[inline]
    pub(crate) async fn work(self) {
        match self {
            Self::Awaits => tokio::task::yield_now().await,
            Self::AsksActor => {
                let (question, answer) = oneshot::channel();
                ACTOR.send(question).await.expect("the actor never ends");
                answer.await.expect("the actor answers every question");
            }
            _ => self.compute(),
        }
    }

    /// What this process's handlers have counted so far.
    pub(crate) fn counters(self) -> Figures {
        let named = [("handlers_at_once", &MOST_RUNNING), ("overlaps", &OVERLAPS)];
        let figures = named.map(|(name, count)| (name.to_owned(), count.load(Relaxed) as f64));
        match self {
            Self::Overlaps => figures.into(),
            _ => Figures::new(),
        }
    }
}

fn overlap() {
    let others = RUNNING.fetch_add(1, Relaxed);
    MOST_RUNNING.fetch_max(others + 1, Relaxed);
    OVERLAPS.fetch_add(others.min(1), Relaxed);
    compute(Duration::from_micros(10));
    RUNNING.fetch_sub(1, Relaxed);
}

pub(crate) fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}
