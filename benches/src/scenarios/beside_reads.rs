//! Small calls on a connection that has many large reads pending.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tokio::task::JoinSet;

use super::clients::Client;
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;

/// What the server answers to each read.
pub(crate) static BLOCK: LazyLock<Bytes> = LazyLock::new(|| message(4 << 20));

pub(super) async fn run(job: Job, mut client: impl Client) -> Result<Round> {
    let (done, mut reads) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    let (len, start) = (BLOCK.len(), Instant::now());
    for _ in 0..job.load.in_flight {
        let (mut client, done) = (client.clone(), done.clone());
        reads.spawn(async move {
            let block = client.work(Bytes::new(), None).await?;
            let block = block.context("a read was refused")?;
            ensure!(block.len() == len, "a block has the wrong size");
            done.fetch_add(1, Relaxed);
            check(&BLOCK[len - 64..], &block[len - 64..])
        });
    }
    let (request, mut latencies, mut most) = (message(job.load.size), Vec::new(), 0);
    while !reads.is_empty() {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let (before, began) = (done.load(Relaxed), Instant::now());
        check(&request, &client.echo(request.clone()).await?)?;
        latencies.push(began.elapsed());
        most = most.max(done.load(Relaxed) - before);
        while let Some(read) = reads.try_join_next() {
            read??;
        }
    }
    let rate = (job.load.in_flight * len) as f64 / start.elapsed().as_secs_f64();
    Ok(Round::timed(&latencies)
        .with("max_reads_waited_for", most as f64)
        .with("read_per_s_bytes", rate))
}
