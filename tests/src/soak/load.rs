//! The soak's calls, each checked against what it should return.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::try_join_all;
use ringcall::{Channel, Code, Status};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use super::PATIENCE;
use super::ledger::{Book, LedgerClient};
use crate::mirror::{Blob, MirrorClient, Order};

/// Calls in flight on each channel.
const CALLERS: usize = 32;

/// The calls that one caller makes at once, now and then.
const BURST: u64 = 500;

/// Whether a channel's server is one that gets killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outages {
    /// Every call must succeed.
    Never,
    /// A call may fail with `Unavailable`.
    Expected,
}

/// What the channels of one process share.
#[derive(Debug)]
pub struct Load {
    book: Book,
    /// Calls whose replies were checked.
    pub(super) answered: AtomicU64,
    /// Calls that were dropped, or given too little time, on purpose.
    pub(super) abandoned: AtomicU64,
    /// Calls that met an outage.
    pub(super) unavailable: AtomicU64,
    /// Whoever holds this for writing has stopped every call.
    pub(super) gate: RwLock<()>,
}

impl Load {
    /// A load that has made no call.
    pub fn new(book: Book) -> Self {
        Self {
            book,
            answered: AtomicU64::new(0),
            abandoned: AtomicU64::new(0),
            unavailable: AtomicU64::new(0),
            gate: RwLock::new(()),
        }
    }

    /// Makes calls until one goes wrong.
    pub async fn drive(&self, channel: Channel, seed: u64, outages: Outages) -> Result<(), Status> {
        let mut random = Rng::with_seed(seed);
        let stubs = (channel.clone().into(), channel.into());
        let callers = (0..CALLERS).map(|_| self.caller(&stubs, random.fork(), outages));
        try_join_all(callers).await.map(drop)
    }

    async fn caller(&self, stubs: &Stubs, mut random: Rng, outages: Outages) -> Result<(), Status> {
        loop {
            let _running = self.gate.read().await;
            let batch = async {
                for _ in 0..32 {
                    self.call_or_abandon(stubs, &mut random).await?;
                }
                Ok::<(), Status>(())
            };
            match timeout(PATIENCE, batch).await {
                Ok(Ok(())) => {}
                Ok(Err(error))
                    if error.code() == Code::Unavailable && outages == Outages::Expected =>
                {
                    self.unavailable.fetch_add(1, Relaxed);
                    sleep(Duration::from_millis(10)).await;
                }
                Ok(Err(error)) => return Err(error),
                Err(_) => return Err(Status::internal("a call was never answered")),
            }
        }
    }

    async fn call_or_abandon(&self, stubs: &Stubs, random: &mut Rng) -> Result<(), Status> {
        let mut polls_left = (random.u32(..50) == 0).then(|| random.u32(1..4));
        let mut call = std::pin::pin!(self.call(stubs, random));
        let outcome = std::future::poll_fn(|cx| {
            let poll = call.as_mut().poll(cx);
            polls_left = polls_left.map(|left| left - 1);
            match polls_left {
                Some(0) if poll.is_pending() => Poll::Ready(Ok(false)),
                _ => poll,
            }
        });
        let total = match outcome.await? {
            true => &self.answered,
            false => &self.abandoned,
        };
        total.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Makes one call. It returns false if the call was given too little time on purpose.
    async fn call(&self, (mirror, ledger): &Stubs, random: &mut Rng) -> Result<bool, Status> {
        let id = random.u64(1..1 << 62);
        let most = match random.u32(..10_000) {
            0 => 1 << 20,
            1..50 => 64 << 10,
            50..500 => 4 << 10,
            _ => 128,
        };
        let size = random.usize(..=most);
        let order = Order {
            first_id: id,
            ..Order::new(random.u64(..5), size)
        };
        match random.u32(..100) {
            0..2 => {
                let tally = mirror.absorb(order.blobs()).await?.into_inner();
                ensure(tally == order.tally(), "a stream was miscounted")?;
            }
            2..4 => {
                order
                    .check(mirror.produce(order.clone()).await?.get_mut())
                    .await?
            }
            4..6 => {
                order
                    .check(mirror.reflect(order.blobs()).await?.get_mut())
                    .await?
            }
            6 => {
                return self
                    .enter(ledger, id, Duration::from_micros(random.u64(..2000)))
                    .await;
            }
            7 if random.u32(..100) == 0 => {
                // Far more than can be served in the time that they have.
                let time = Duration::from_micros(random.u64(..5000));
                try_join_all((id..id + BURST).map(|id| self.enter(ledger, id, time))).await?;
                return Ok(false);
            }
            7 => {
                let reply = ledger.relay(id, random.u8(1..4), Blob::new(id, size).data);
                ensure(reply.await? == !id, "a reply was another call's")?;
            }
            8..16 => return self.enter(ledger, id, 2 * PATIENCE).await,
            _ => mirror
                .echo(Blob::new(id, size))
                .await?
                .get_ref()
                .check(id, size)?,
        }
        Ok(true)
    }

    async fn enter(&self, ledger: &LedgerClient, id: u64, time: Duration) -> Result<bool, Status> {
        let status = match ledger.enter(id).timeout(time).await {
            Ok(reply) => return ensure(reply == !id, "a reply was another call's").map(|()| true),
            Err(status) => status,
        };
        let honest = status.may_have_run() || !self.book.holds(id)?;
        ensure(honest, "a call ran although may_have_run denied it")?;
        match status.code() {
            Code::DeadlineExceeded if time < PATIENCE => Ok(false),
            _ => Err(status),
        }
    }
}

type Stubs = (MirrorClient, LedgerClient);

fn ensure(holds: bool, fault: &str) -> Result<(), Status> {
    holds.then_some(()).ok_or_else(|| Status::data_loss(fault))
}
