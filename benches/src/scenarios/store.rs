//! One committed write after another, to a store of three server processes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use crate::figures::Round;
use crate::job::Job;
use crate::job::load::Load;
use crate::process::server::Server;

/// How many keys the writers have between them.
const KEYS: usize = 1024;

/// A client of the store.
pub(crate) trait StoreClient: Sized + Send + 'static {
    /// Forms a cluster of these nodes, and gives clients that share their connections.
    async fn form(addresses: Vec<String>, clients: usize) -> Result<Vec<Self>>;

    fn put(&mut self, key: &str, value: &str) -> impl Future<Output = Result<()>> + Send;

    async fn get(&mut self, key: &str) -> Result<Option<String>>;
}

/// One writer, which waits for each write to be committed.
struct Writer<C> {
    client: C,
    keys: Vec<String>,
    size: usize,
    writes: usize,
    latencies: Vec<Duration>,
}

impl<C: StoreClient> Writer<C> {
    /// The key and the value of the latest write.
    fn latest(&self) -> (String, String) {
        let key = self.keys[self.writes % self.keys.len()].clone();
        (key, format!("{:01$}", self.writes, self.size))
    }

    async fn write_until(mut self, end: Instant) -> Result<Self> {
        self.latencies.clear();
        loop {
            self.writes += 1;
            let (key, value) = self.latest();
            let began = Instant::now();
            self.client.put(&key, &value).await?;
            let now = Instant::now();
            self.latencies.push(now - began);
            if now >= end {
                return Ok(self);
            }
        }
    }
}

async fn write<C: StoreClient>(
    writers: Vec<Writer<C>>,
    length: Duration,
) -> Result<Vec<Writer<C>>> {
    let end = Instant::now() + length;
    let tasks = JoinSet::from_iter(writers.into_iter().map(|writer| writer.write_until(end)));
    tasks.join_all().await.into_iter().collect()
}

pub(crate) fn run<C: StoreClient>(job: &Job) -> Result<Round> {
    job.block_on(async {
        let start = |replica| {
            Server::start(&Job {
                replica,
                ..job.clone()
            })
        };
        let [mut a, mut b, mut c] = [start(0)?, start(1)?, start(2)?];
        let addresses = Vec::from([&a, &b, &c].map(|node| node.address.clone()));
        let Load {
            in_flight, size, ..
        } = job.load;
        let clients = C::form(addresses, in_flight).await?;
        let writer = |(index, client)| Writer {
            client,
            keys: Vec::from_iter(
                (index..KEYS)
                    .step_by(in_flight)
                    .map(|key| format!("key {key}")),
            ),
            size,
            writes: 0,
            latencies: Vec::new(),
        };
        let writers = Vec::from_iter(clients.into_iter().enumerate().map(writer));
        let writers = write(writers, job.warm_up()).await?;

        let watched = a.watch(b.watch(c.watch(write(writers, job.length))));
        let (((mut writers, c), b), a) = watched.await?;
        for writer in &mut writers {
            let (key, value) = writer.latest();
            let found = writer.client.get(&key).await?;
            ensure!(found == Some(value), "a write to {key} was lost");
        }
        let latencies = writers.iter().flat_map(|writer| &writer.latencies);
        let rate = latencies.clone().count() as f64 / c.seconds;
        let cores = c.client + a.server + b.server + c.server;
        let round = Round::timed(latencies).with("calls_per_s", rate);
        Ok(round.with("cpu_per_call_ns", 1e9 * cores / rate))
    })
}
