//! The closed loop: a fixed number of callers, each of which waits for its reply.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, TryStreamExt};
use tokio::task::JoinSet;

use super::clients::{Client, Polled};
use super::lane::Lane;
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::{Caller, Load, Scenario};
use crate::process::server::{Server, Usage};

async fn caller(mut client: impl Client, mut lane: Lane) -> Result<Lane> {
    while let Some(request) = lane.begin() {
        let reply = client.echo(request.clone()).await?;
        lane.end(&reply)?;
    }
    Ok(lane)
}

/// Echoes from one caller for each call in flight, for `length`.
pub(super) async fn callers<C: Client>(
    clients: &[C],
    load: Load,
    length: Duration,
) -> Result<Vec<Lane>> {
    let lanes = clients.iter().cycle().zip(Lane::all(load, length));
    let mut callers = lanes.map(|(client, lane)| caller(client.clone(), lane));
    match load.caller {
        Caller::Spawned => JoinSet::from_iter(callers)
            .join_all()
            .await
            .into_iter()
            .collect(),
        Caller::Main if load.in_flight == 1 => Ok(vec![callers.next().expect("a lane").await?]),
        Caller::Main | Caller::Unordered => {
            FuturesUnordered::from_iter(callers).try_collect().await
        }
    }
}

/// Runs the echo and no other scenario, which is quicker to compile than `scenarios::run`.
#[cfg(feature = "peers")]
pub(crate) fn only_echo<C: Client>(job: &Job) -> Result<Round> {
    job.block_on(async {
        let server = &mut Server::start(job)?;
        let clients = &mut [C::connect(job, &server.address).await?];
        callers(clients, job.load, job.warm_up()).await?;
        busy(job, server, clients).await
    })
}

pub(super) async fn busy(
    job: &Job,
    server: &mut Server,
    clients: &mut [impl Client],
) -> Result<Round> {
    let before = clients[0].counters().await?;
    let (lanes, usage) = server.watch(callers(clients, job.load, job.length)).await?;
    let first_connection = lanes.iter().step_by(clients.len());
    let calls = first_connection.map(|lane| lane.calls).sum::<u64>() as f64;
    let mut round = summarise(&lanes, &usage);
    for (name, after) in clients[0].counters().await? {
        // A count of bytes held is a level. The others are running totals.
        round = if name.ends_with("_bytes") {
            round.with(name, after)
        } else {
            round.with(format!("{name}_per_call"), (after - before[&name]) / calls)
        };
    }
    Ok(round)
}

/// Begins right after the warm-up, so any spinning that follows a call is counted.
pub(super) async fn idle(job: &Job, server: &mut Server) -> Result<Round> {
    let ((), usage) = server.watch(tokio::time::sleep(job.length).map(Ok)).await?;
    Ok(Round::default().with("cpu_of_both_percent", 100.0 * (usage.client + usage.server)))
}

/// Runs the echo on a client that polls for its replies.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn polled<C: Polled>(job: &Job) -> Result<Round> {
    ensure!(
        job.load.scenario == Scenario::Echo,
        "this contender can only echo"
    );
    let mut server = Server::start(job)?;
    let mut client = C::connect(job, &server.address)?;
    pipeline(&mut client, job.load, job.warm_up())?;
    let (lanes, usage) = server
        .watch(async { pipeline(&mut client, job.load, job.length) })
        .await?;
    Ok(summarise(&lanes, &usage))
}

/// Keeps every lane's call in flight, for `length`.
fn pipeline(client: &mut impl Polled, load: Load, length: Duration) -> Result<Vec<Lane>> {
    let mut lanes = Lane::all(load, length);
    let mut waiting = VecDeque::new();
    for next in 0.. {
        let index = if next < lanes.len() {
            next
        } else if let Some(oldest) = waiting.pop_front() {
            let lane: &mut Lane = &mut lanes[oldest];
            client.receive(|reply| lane.end(reply))?;
            oldest
        } else {
            break;
        };
        if let Some(request) = lanes[index].begin() {
            client.send(request)?;
            waiting.push_back(index);
        }
    }
    Ok(lanes)
}

pub(super) fn summarise(lanes: &[Lane], usage: &Usage) -> Round {
    let rate = lanes.iter().map(|lane| lane.calls).sum::<u64>() as f64 / usage.seconds;
    Round::timed(lanes.iter().flat_map(|lane| &lane.latencies))
        .with("calls_per_s", rate)
        .with(
            "cpu_per_call_ns",
            1e9 * (usage.client + usage.server) / rate,
        )
}
