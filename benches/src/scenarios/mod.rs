//! What a client does in a round. Each scenario is written once, for every contender.

mod beside_blocked;
mod beside_reads;
mod beside_stream;
mod caller;
pub(crate) mod clients;
mod connections;
mod dead_server;
pub(crate) mod documents;
mod echo;
mod neighbours;
mod open_loop;
mod overload;
pub(crate) mod payload;
mod pooled;
#[cfg(feature = "peers")]
pub(crate) mod store;
mod streams;

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;

use self::clients::Client;
use self::documents::Documents;
#[cfg(feature = "peers")]
pub(crate) use self::echo::only_echo;
pub(crate) use self::echo::polled;
pub(crate) use self::neighbours::lateness;
pub(crate) use self::pooled::{pooled, sum};
pub(crate) use self::streams::total;
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::Scenario;
use crate::process::network;
use crate::process::server::Server;

/// Runs the job's scenario on an asynchronous client.
pub(crate) fn run<C: Client>(job: &Job) -> Result<Round> {
    job.block_on(async {
        let server = &mut Server::start(job)?;
        network::join(job).await?;
        if job.load.scenario == Scenario::Connect {
            return connections::time::<C>(job, server).await;
        }
        let (mut clients, memory) = connections::open::<C>(job, server).await?;
        if let Scenario::Counted(calls) = job.load.scenario {
            return echo::counted(job, server, clients[0].clone(), calls).await;
        }
        echo::closed_loop(&clients, job.load, job.warm_up()).await?;
        let client = clients[0].clone();
        let mut round = match job.load.scenario {
            Scenario::Echo => echo::busy(job, server, &mut clients).await,
            Scenario::InTurn => tokio::spawn(connections::in_turn(job.clone(), clients)).await?,
            Scenario::BesideBlocked(_) => {
                tokio::spawn(beside_blocked::run(job.clone(), clients)).await?
            }
            Scenario::Idle => echo::idle(job, server).await,
            Scenario::OpenLoop => open_loop::run(job, server, client).await,
            Scenario::Nested | Scenario::Repeated => {
                tokio::spawn(mirror(job.clone(), client)).await?
            }
            Scenario::Download | Scenario::Upload => streams::one_way(job, server, client).await,
            Scenario::Chat => streams::chat(job, server, client).await,
            Scenario::Neighbours => neighbours::run(job, client).await,
            Scenario::BesideStream => beside_stream::run(job, &client).await,
            Scenario::Kill | Scenario::Stop | Scenario::Cut => {
                dead_server::run(job, server, client).await
            }
            Scenario::Overload { times, .. } => overload::run(job, server, &clients, times).await,
            Scenario::BesideReads => tokio::spawn(beside_reads::run(job.clone(), client)).await?,
            _ => bail!("this scenario needs a contender of its own"),
        }?;
        round.figures.extend(memory);
        Ok(round)
    })
}

/// What every contender's server answers to `Work`.
pub(crate) fn work(scenario: Scenario, request: Bytes) -> Bytes {
    match scenario {
        Scenario::Overload { micros, .. } => {
            overload::work(Duration::from_micros(micros), &request)
        }
        Scenario::BesideReads => beside_reads::BLOCK.clone(),
        _ => request,
    }
}

async fn mirror(job: Job, mut client: impl Client) -> Result<Round> {
    let mut documents = Documents::new(job.load.scenario, job.warm_up(), job.length);
    while let Some(request) = documents.begin() {
        documents.end(client.mirror(request).await?)?;
    }
    Ok(Round::timed(&documents.latencies))
}
