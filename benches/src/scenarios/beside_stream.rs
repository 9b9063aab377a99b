//! Small calls that share their connection with an endless stream of large replies.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;
use tokio::sync::Notify;

use super::caller::Caller;
use super::clients::Client;
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;

const STREAMED_SIZE: usize = 8 << 20;

/// The pause between small calls, which tokio rounds up to its next millisecond. Without one,
/// thousands of calls would fit into each gap in the stream, and the few that met a large message
/// would vanish above the 99th percentile.
const PAUSE: Duration = Duration::from_micros(1);

#[derive(Default)]
struct Progress {
    messages: AtomicU64,
    flowing: Notify,
}

pub(super) async fn run(job: &Job, client: &impl Client) -> Result<Round> {
    let progress = Arc::new(Progress::default());
    let stream = tokio::spawn(drain(client.clone(), progress.clone()));
    let calls = tokio::spawn(heartbeat(job.clone(), client.clone(), progress));
    tokio::select! {
        ended = stream => ended?,
        round = calls => round?,
    }
}

/// Reads the stream for as long as it lasts, which should be for ever.
async fn drain(mut client: impl Client, progress: Arc<Progress>) -> Result<Round> {
    let request = message(STREAMED_SIZE);
    let mut replies = pin!(client.repeat(request.clone()).await?);
    while let Some(reply) = replies.try_next().await? {
        ensure!(reply.len() == STREAMED_SIZE, "a reply has the wrong size");
        // Comparing all 8 MiB would itself hold up the small calls.
        for at in (0..STREAMED_SIZE).step_by(STREAMED_SIZE / 128) {
            check(&request[at..][..64], &reply[at..][..64])?;
        }
        progress.messages.fetch_add(1, Ordering::Relaxed);
        progress.flowing.notify_one();
    }
    bail!("the stream ended")
}

async fn heartbeat(job: Job, mut client: impl Client, progress: Arc<Progress>) -> Result<Round> {
    progress.flowing.notified().await;
    tokio::time::sleep(job.warm_up()).await;
    progress.messages.store(0, Ordering::Relaxed);
    let start = Instant::now();
    let mut caller = Caller::all(job.load, job.length).remove(0);
    while let Some(request) = caller.begin() {
        let reply = client.echo(request.clone()).await?;
        caller.end(&reply)?;
        tokio::time::sleep(PAUSE).await;
    }
    let seconds = start.elapsed().as_secs_f64();
    let streamed = progress.messages.load(Ordering::Relaxed) * STREAMED_SIZE as u64;
    Ok(Round::timed(&caller.latencies)
        .with("calls_per_s", caller.calls as f64 / seconds)
        .with("streamed_per_s_bytes", streamed as f64 / seconds))
}
