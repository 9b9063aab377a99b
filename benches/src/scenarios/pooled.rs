//! One caller writes into the transport's own memory, and gets a digest of what it wrote.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::LocalSet;

use super::clients::ZeroCopyClient;
use super::payload::message;
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::Scenario;
use crate::process::server::Server;

const WORD: usize = 8;

/// The sum of the words of `bytes`, which is how a server reads them all.
#[inline(never)]
pub(crate) fn sum(bytes: &[u8]) -> u64 {
    let words = bytes.as_chunks::<WORD>().0.iter();
    words.fold(0, |sum, word| sum.wrapping_add(u64::from_le_bytes(*word)))
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn pooled<C: ZeroCopyClient>(job: &Job) -> Result<Round> {
    let server = Server::start(job)?;
    let mut client = C::connect(job, &server.address).await?;
    let job = job.clone();
    let tasks = LocalSet::new();
    let latencies = tasks.spawn_local(async move {
        calls(&mut client, &job, job.warm_up()).await?;
        calls(&mut client, &job, job.length).await
    });
    Ok(Round::timed(&tasks.run_until(latencies).await??))
}

/// The time of each call, from taking the buffer to having the digest.
async fn calls(
    client: &mut impl ZeroCopyClient,
    job: &Job,
    length: Duration,
) -> Result<Vec<Duration>> {
    let size = job.load.size;
    let mut source = Vec::from(message(size));
    let (rest, stop_at) = (sum(&source[WORD..]), Instant::now() + length);
    let mut latencies = Vec::new();
    loop {
        // Each call has a first word of its own, so that a stale buffer is noticed.
        let number = latencies.len() as u64 + 1;
        source[..WORD].copy_from_slice(&number.to_le_bytes());
        let began = Instant::now();
        let (digest, expected) = match job.load.scenario {
            Scenario::HandOver => (client.hand_over(size).await?, size as u64),
            _ => (client.sum(&source).await?, rest.wrapping_add(number)),
        };
        let now = Instant::now();
        ensure!(
            digest == expected,
            "the server saw other bytes than were sent"
        );
        latencies.push(now - began);
        if now >= stop_at {
            return Ok(latencies);
        }
    }
}
