//! Quick calls while another call's handler keeps its thread, and the server has idle workers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;

use super::clients::Client;
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;

/// The pause before each quick call, which tokio rounds up to its next millisecond.
const PAUSE: Duration = Duration::from_micros(1);

/// The slow method is usually quick, as one with a cache is: before each call that blocks, it has
/// this many empty requests, which return at once.
const USUAL_CALLS: usize = 200;

/// Of the quick calls beside each slow one, only the slowest counts: a stall holds up just one, and
/// those before and after it would hide it.
pub(super) async fn run(job: Job, mut clients: Vec<impl Client>) -> Result<Round> {
    let (slow, request) = (clients[0].clone(), message(job.load.size));
    let mut quick = clients.pop().context("no connection")?;
    let (start, mut latencies) = (Instant::now(), Vec::new());
    while latencies.is_empty() || start.elapsed() < job.length {
        let (mut slow, data) = (slow.clone(), request.clone());
        for _ in 0..USUAL_CALLS {
            slow.work(Bytes::new(), None).await?;
        }
        let blocked = tokio::spawn(async move { slow.work(data, None).await });
        let mut slowest = None;
        while slowest.is_none() || !blocked.is_finished() {
            tokio::time::sleep(PAUSE).await;
            let began = Instant::now();
            let reply = quick.echo(request.clone()).await?;
            slowest = slowest.max(Some(began.elapsed()));
            check(&request, &reply)?;
        }
        check(
            &request,
            &blocked.await??.context("the slow call was refused")?,
        )?;
        latencies.extend(slowest);
    }
    Ok(Round::timed(&latencies))
}
