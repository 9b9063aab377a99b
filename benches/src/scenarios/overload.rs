//! The rate and memory of a server that is offered ten times what it can handle.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::task::JoinSet;

use super::clients::Client;
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;
use crate::process::server::Server;

/// What the server computes for each call: long enough that one client core can offer ten times
/// what one server core can do.
pub(crate) const WORK: Duration = Duration::from_micros(200);

pub(super) async fn run(job: &Job, server: &Server, client: &impl Client) -> Result<Round> {
    let request = message(job.load.size);
    let closed = |_, ended| ended + job.load.in_flight;
    let peak = offer(client, &request, job.length, closed).await?;
    ensure!(peak.answered > 0.0, "the round was too short for any reply");
    let memory_at_peak = server.peak_memory()?;

    let open = |seconds: f64, _| 1 + (10.0 * peak.answered * seconds) as usize;
    let overloaded = offer(client, &request, job.length, open).await?;
    Ok(Round::default()
        .with("peak_per_s", peak.answered)
        .with("offered_per_s", overloaded.offered)
        .with("answered_per_s", overloaded.answered)
        .with("refused_per_s", overloaded.refused)
        .with(
            "rate_kept_percent",
            100.0 * overloaded.answered / peak.answered,
        )
        .with("max_memory_before_bytes", memory_at_peak as f64)
        .with("max_memory_bytes", server.peak_memory()? as f64))
}

/// Calls a second.
struct Rates {
    offered: f64,
    answered: f64,
    refused: f64,
}

/// Makes calls for `length`, and drops those that are then pending. `due` says how many should have
/// begun, given the seconds that have passed and the calls that have ended.
async fn offer(
    client: &impl Client,
    request: &Bytes,
    length: Duration,
    due: impl Fn(f64, usize) -> usize,
) -> Result<Rates> {
    let mut calls = JoinSet::new();
    let mut tick = tokio::time::interval(Duration::from_millis(1));
    let (mut offered, mut answered, mut refused) = (0, 0, 0);
    let start = Instant::now();
    while start.elapsed() < length {
        let due = due(start.elapsed().as_secs_f64(), answered + refused);
        while offered < due {
            let (mut client, request) = (client.clone(), request.clone());
            calls.spawn(async move { client.work(request).await });
            offered += 1;
        }
        tokio::select! {
            _ = tick.tick() => {}
            Some(call) = calls.join_next() => match call?? {
                Some(reply) => {
                    check(request, &reply)?;
                    answered += 1;
                }
                None => refused += 1,
            },
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    let rate = |calls| calls as f64 / seconds;
    Ok(Rates {
        offered: rate(offered),
        answered: rate(answered),
        refused: rate(refused),
    })
}
