//! How long pending calls take to fail when their server dies, freezes or is cut off.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::task::JoinSet;

use super::clients::Client;
use super::payload::message;
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::Scenario;
use crate::process::network;
use crate::process::server::Server;

/// The time runs from the start of the last call that was answered, which is before the blow
/// however long that takes to deal.
pub(super) async fn run(job: &Job, server: &Server, mut client: impl Client) -> Result<Round> {
    let request = message(job.load.size);
    let mut pending = JoinSet::new();
    for _ in 0..job.load.in_flight {
        let (mut client, request) = (client.clone(), request.clone());
        pending.spawn(async move { (client.hang(request).await, Instant::now()) });
    }
    // Calls flow until the end, which is the worst case for a keepalive.
    let flow = tokio::spawn(async move {
        let mut answered = None;
        loop {
            let began = Instant::now();
            match client.echo(request.clone()).await {
                Ok(_) => answered = Some(began),
                Err(_) => return answered,
            }
        }
    });
    tokio::time::sleep(job.length).await;
    ensure!(
        pending.try_join_next().is_none() && !flow.is_finished(),
        "a call ended too soon"
    );

    match job.load.scenario {
        Scenario::Kill => server.signal(Signal::KILL)?,
        Scenario::Stop => server.signal(Signal::STOP)?,
        _ => network::cut(job, server.id()).await?,
    }
    let alive = flow.await?.context("no call was answered")?;
    let mut failed = alive;
    for (reply, ended) in pending.join_all().await {
        ensure!(reply.is_err(), "a dead server answered");
        failed = failed.max(ended);
    }
    let time = failed - alive;
    Ok(Round::default().with("max_time_to_fail_ns", time.as_nanos() as f64))
}
