//! Appends to a log through an ordinary, an ordered and a one-way method.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use ringcall::Status;
use tokio::task::JoinSet;

use crate::contenders::contender::Contender;
use crate::figures::Round;
use crate::job::{Job, Transport};
use crate::process::network;
use crate::process::server::{self, Server};
use crate::scenarios::payload::message;

/// The calls between two readings of the clock.
const BATCH: u64 = 16;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    let on = |transport| [
        Contender::new(super::name(transport, "-append"), transport, serve, |job| run(job, |log, entry| log.append(entry))),
        Contender::new(super::name(transport, "-ordered"), transport, serve, |job| run(job, |log, entry| log.ordered(entry))),
        Contender::new(super::name(transport, "-one-way"), transport, serve, |job| run(job, |log, entry| log.one_way(entry))),
    ];
    [Transport::Shm, Transport::Tcp, Transport::Rdma].into_iter().flat_map(on).collect()
}

#[ringcall::service]
trait Log {
    async fn append(&self, entry: Bytes) -> Result<(), Status>;
    #[rpc(ordered)]
    async fn ordered(&self, entry: Bytes) -> Result<(), Status>;
    #[rpc(one_way)]
    async fn one_way(&self, entry: Bytes) -> Result<(), Status>;
    /// The bytes of all entries so far.
    async fn size(&self) -> Result<u64, Status>;
}

type Append = for<'a> fn(&'a LogClient, Bytes) -> ringcall::Call<'a, ()>;

#[derive(Default)]
struct Size(AtomicU64);

impl Log for Size {
    async fn append(&self, entry: Bytes) -> Result<(), Status> {
        self.0.fetch_add(entry.len() as u64, Relaxed);
        Ok(())
    }

    async fn ordered(&self, entry: Bytes) -> Result<(), Status> {
        self.append(entry).await
    }

    async fn one_way(&self, entry: Bytes) -> Result<(), Status> {
        self.append(entry).await
    }

    async fn size(&self) -> Result<u64, Status> {
        Ok(self.0.load(Relaxed))
    }
}

fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let builder = ringcall::Server::builder().add_service(LogServer::new(Size::default()));
        let server = builder.bind(network::address(job)?).await?;
        server::announce(server.local_addr());
        Ok(server.serve().await?)
    })
}

fn run(job: &Job, append: Append) -> Result<Round> {
    job.block_on(async {
        let server = Server::start(job)?;
        let log = LogClient::connect(&server.address).await?;
        rate(&log, job, job.warm_up(), append).await?;
        let rate = rate(&log, job, job.length, append).await?;
        Ok(Round::default().with("calls_per_s", rate))
    })
}

/// Appends from one task for each call in flight. The time ends when the server has handled them all.
async fn rate(log: &LogClient, job: &Job, length: Duration, append: Append) -> Result<f64> {
    let (before, began, mut tasks) = (log.size().await?, Instant::now(), JoinSet::new());
    for _ in 0..job.load.in_flight {
        let (log, entry) = (log.clone(), message(job.load.size));
        tasks.spawn(async move {
            let mut calls = 0;
            while calls % BATCH != 0 || began.elapsed() < length {
                append(&log, entry.clone()).await?;
                calls += 1;
            }
            anyhow::Ok(calls)
        });
    }
    let calls = tasks.join_all().await.into_iter().sum::<Result<u64>>()?;
    while log.size().await? != before + calls * job.load.size as u64 {
        let is_late = began.elapsed() > length + Duration::from_secs(10);
        ensure!(!is_late, "the server has not handled each append once");
    }
    Ok(calls as f64 / began.elapsed().as_secs_f64())
}
