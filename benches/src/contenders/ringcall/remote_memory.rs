//! Blocks out of a server's pool, and reads of a region. Over RDMA they stand beside perftest's READs.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use ringcall::{Access, Channel, Context, Pool, Region, RegionHandle, Status};
use tokio::task::JoinSet;

use crate::contenders::contender::Contender;
use crate::figures::Round;
use crate::job::{Job, Transport};
use crate::process::network;
use crate::process::server::{self, Server};
use crate::scenarios::payload::{check, message};

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("ringcall-rdma-blocks", Transport::Rdma, serve, blocks),
        Contender::new("ringcall-rdma-region", Transport::Rdma, serve, |job| region_reads(job, false)),
        Contender::new("ringcall-shm-region", Transport::Shm, serve, |job| region_reads(job, false)),
        Contender::new("ringcall-shm-region-into", Transport::Shm, serve, |job| region_reads(job, true)),
        Contender::new("ringcall-tcp-region", Transport::Tcp, serve, |job| region_reads(job, false)),
    ]
}

/// The server has this many blocks, which differ, so that a stale buffer is noticed.
const BLOCKS: usize = 2;

/// Of a block that is timed, this much of each end is checked. perftest reads none of it.
const CHECKED: usize = 64;

#[ringcall::service]
trait Cache {
    async fn get(&self, block: usize) -> Result<Bytes, Status>;
    /// Exposes a copy of all the blocks.
    async fn expose(&self, cx: &Context) -> Result<RegionHandle, Status>;
}

struct Blocks {
    all: Bytes,
    region: Mutex<Option<Region>>,
}

fn block(all: &Bytes, number: usize) -> Bytes {
    let size = all.len() / BLOCKS;
    all.slice(number % BLOCKS * size..).slice(..size)
}

impl Cache for Blocks {
    async fn get(&self, number: usize) -> Result<Bytes, Status> {
        Ok(block(&self.all, number))
    }

    async fn expose(&self, cx: &Context) -> Result<RegionHandle, Status> {
        let mut buffer = cx.alloc(self.all.len())?;
        buffer.copy_from_slice(&self.all);
        let region = cx.expose(buffer, Access::READ)?;
        let mut kept = self.region.lock().expect("no handler panics");
        Ok(kept.insert(region).handle())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(job: &Job) -> Result<()> {
    let contents = message(BLOCKS * job.load.size);
    let mut all = Pool::new(1 << 30).alloc(contents.len())?;
    all.copy_from_slice(&contents);
    let blocks = Blocks {
        all: all.freeze(),
        region: Mutex::default(),
    };
    let builder = ringcall::Server::builder().add_service(CacheServer::new(blocks));
    let server = builder.bind(network::address(job)?).await?;
    server::announce(server.local_addr());
    Ok(server.serve().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn blocks(job: &Job) -> Result<Round> {
    let server = Server::start(job)?;
    let cache = CacheClient::connect(&server.address).await?;
    get_blocks(&cache, job, job.warm_up(), job.load.size).await?;
    let rate = get_blocks(&cache, job, job.length, CHECKED.min(job.load.size)).await?;
    Ok(Round::default().with("calls_per_s", rate))
}

/// Gets blocks from one task for each call in flight, checks `checked` bytes at both ends of each,
/// and returns how many came in a second.
async fn get_blocks(
    cache: &CacheClient,
    job: &Job,
    length: Duration,
    checked: usize,
) -> Result<f64> {
    let all = message(BLOCKS * job.load.size);
    let (mut tasks, began) = (JoinSet::new(), Instant::now());
    for first in 0..job.load.in_flight {
        let (cache, all) = (cache.clone(), all.clone());
        tasks.spawn(async move {
            let mut calls = 0;
            while calls == 0 || began.elapsed() < length {
                let (got, expected) = (cache.get(first + calls).await?, block(&all, first + calls));
                ensure!(got.len() == expected.len(), "a block has the wrong size");
                check(&expected[..checked], &got[..checked])?;
                check(
                    &expected[got.len() - checked..],
                    &got[got.len() - checked..],
                )?;
                calls += 1;
            }
            Ok(calls)
        });
    }
    let calls: Result<usize> = tasks.join_all().await.into_iter().sum();
    Ok(calls? as f64 / began.elapsed().as_secs_f64())
}

/// A mapped region is read in less time than the clock is, so there a sample is the mean of a batch.
#[tokio::main(flavor = "current_thread")]
async fn region_reads(job: &Job, into_own_buffer: bool) -> Result<Round> {
    let server = Server::start(job)?;
    let channel = Channel::connect(&server.address).await?;
    let region = channel.remote_region(CacheClient::from(channel.clone()).expose().await?)?;
    let (size, all) = (job.load.size, message(region.size()));
    let start = Instant::now() + job.warm_up();
    let stop = start + job.length;
    let batch = if job.transport == Transport::Shm {
        64
    } else {
        1
    };
    let reader = tokio::spawn(async move {
        let (mut latencies, mut own) = (Vec::new(), vec![0; size]);
        for first in 0.. {
            let began = Instant::now();
            for offset in (first..first + batch).map(|number| number % BLOCKS * size) {
                let expected = &all[offset..][..size];
                match into_own_buffer {
                    true => check(expected, region.read_into(offset, &mut own).await?)?,
                    false => check(expected, &region.read(offset, size).await?)?,
                }
            }
            let now = Instant::now();
            latencies.extend((now >= start).then(|| (now - began) / batch as u32));
            if now >= stop {
                break;
            }
        }
        Ok(Round::timed(&latencies))
    });
    reader.await?
}
