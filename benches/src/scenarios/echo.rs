//! The closed loop: a fixed number of callers, each of which waits for its reply.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, TryStreamExt};
use tokio::task::JoinSet;

use super::caller::Caller;
use super::clients::{Client, PollingClient};
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::{CallerKind, Load, Scenario};
use crate::process::server::{Server, Usage};

async fn echo(mut client: impl Client, mut caller: Caller) -> Result<Caller> {
    while let Some(request) = caller.begin() {
        let reply = client.echo(request.clone()).await?;
        caller.end(&reply)?;
    }
    Ok(caller)
}

/// Echoes from one caller for each call in flight, for `length`.
pub(super) async fn closed_loop<C: Client>(
    clients: &[C],
    load: Load,
    length: Duration,
) -> Result<Vec<Caller>> {
    let callers = clients.iter().cycle().zip(Caller::all(load, length));
    let mut loops = callers.map(|(client, caller)| echo(client.clone(), caller));
    match load.caller {
        CallerKind::Spawned => JoinSet::from_iter(loops)
            .join_all()
            .await
            .into_iter()
            .collect(),
        CallerKind::Main if load.in_flight == 1 => Ok(vec![loops.next().expect("a caller").await?]),
        CallerKind::Main | CallerKind::Unordered => {
            FuturesUnordered::from_iter(loops).try_collect().await
        }
    }
}

/// Runs the echo and no other scenario, which is quicker to compile than `scenarios::run`.
#[cfg(feature = "peers")]
pub(crate) fn only_echo<C: Client>(job: &Job) -> Result<Round> {
    job.block_on(async {
        let server = &mut Server::start(job)?;
        let clients = &mut [C::connect(job, &server.address).await?];
        closed_loop(clients, job.load, job.warm_up()).await?;
        busy(job, server, clients).await
    })
}

pub(super) async fn busy(
    job: &Job,
    server: &mut Server,
    clients: &mut [impl Client],
) -> Result<Round> {
    let before = clients[0].counters().await?;
    let (callers, usage) = server
        .watch(closed_loop(clients, job.load, job.length))
        .await?;
    let first_connection = callers.iter().step_by(clients.len());
    let calls = first_connection.map(|caller| caller.calls).sum::<u64>() as f64;
    let mut round = summarise(&callers, &usage);
    for (name, after) in clients[0].counters().await? {
        // Bytes held and handlers at once are levels. The others are running totals.
        round = if name.ends_with("_bytes") || name.ends_with("_at_once") {
            round.with(name, after)
        } else {
            round.with(format!("{name}_per_call"), (after - before[&name]) / calls)
        };
    }
    Ok(round)
}

/// Makes exactly this many calls and ends the server. The figures are callgrind's to give.
pub(super) async fn counted(
    job: &Job,
    server: &mut Server,
    mut client: impl Client,
    calls: u32,
) -> Result<Round> {
    let request = message(job.load.size);
    let echoes = async move {
        for _ in 0..calls {
            check(&request, &client.echo(request.clone()).await?)?;
        }
        anyhow::Ok(())
    };
    match job.load.caller {
        CallerKind::Spawned => tokio::spawn(echoes).await??,
        CallerKind::Main | CallerKind::Unordered => echoes.await?,
    }
    server.terminate()?;
    Ok(Round::default())
}

/// Begins right after the warm-up, so any spinning that follows a call is counted.
pub(super) async fn idle(job: &Job, server: &mut Server) -> Result<Round> {
    let ((), usage) = server.watch(tokio::time::sleep(job.length).map(Ok)).await?;
    Ok(Round::default().with("cpu_of_both_percent", 100.0 * (usage.client + usage.server)))
}

/// Runs the echo on a client that polls for its replies.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn polled<C: PollingClient>(job: &Job) -> Result<Round> {
    ensure!(
        job.load.scenario == Scenario::Echo,
        "this contender can only echo"
    );
    let mut server = Server::start(job)?;
    let mut client = C::connect(job, &server.address)?;
    pipeline(&mut client, job.load, job.warm_up())?;
    let (callers, usage) = server
        .watch(async { pipeline(&mut client, job.load, job.length) })
        .await?;
    Ok(summarise(&callers, &usage))
}

/// Keeps every caller's call in flight, for `length`.
fn pipeline(client: &mut impl PollingClient, load: Load, length: Duration) -> Result<Vec<Caller>> {
    let mut callers = Caller::all(load, length);
    let mut waiting = VecDeque::new();
    for next in 0.. {
        let index = if next < callers.len() {
            next
        } else if let Some(oldest) = waiting.pop_front() {
            let caller: &mut Caller = &mut callers[oldest];
            client.receive(|reply| caller.end(reply))?;
            oldest
        } else {
            break;
        };
        if let Some(request) = callers[index].begin() {
            client.send(request)?;
            waiting.push_back(index);
        }
    }
    Ok(callers)
}

pub(super) fn summarise(callers: &[Caller], usage: &Usage) -> Round {
    let rate = callers.iter().map(|caller| caller.calls).sum::<u64>() as f64 / usage.seconds;
    Round::timed(callers.iter().flat_map(|caller| &caller.latencies))
        .with("calls_per_s", rate)
        .with("server_cpu_per_call_ns", 1e9 * usage.server / rate)
        .with(
            "cpu_per_call_ns",
            1e9 * (usage.client + usage.server) / rate,
        )
}
