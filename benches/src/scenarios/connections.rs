//! Connections: how long one takes to open, how much memory many need, and calls on each in turn.

use std::time::Instant;

use anyhow::Result;

use super::caller::Caller;
use super::clients::Client;
use super::payload::{check, message};
use crate::figures::{Figures, Round};
use crate::job::Job;
use crate::job::handler::compute;
use crate::job::load::GAP;
use crate::process::server::Server;

/// A connection that has carried one call, so that nothing is left to be set up later.
async fn used<C: Client>(job: &Job, server: &Server) -> Result<C> {
    let request = message(job.load.size);
    let mut client = C::connect(job, &server.address).await?;
    check(&request, &client.echo(request.clone()).await?)?;
    Ok(client)
}

/// Opens the job's connections. If there are several, also gives the resident memory that each
/// after the first adds to a process, for the process in which that is more. Shared pages count in
/// both, and the kernel's socket buffers in neither.
pub(super) async fn open<C: Client>(job: &Job, server: &Server) -> Result<(Vec<C>, Figures)> {
    let mut clients = vec![used(job, server).await?];
    let (more, mut figures) = (job.load.connections - 1, Figures::new());
    if more > 0 {
        let before = server.resident()?;
        for _ in 0..more {
            clients.push(used(job, server).await?);
        }
        let after = server.resident()?;
        let added = f64::max(after[0] - before[0], after[1] - before[1]);
        figures.insert("resident_per_connection_bytes".into(), added / more as f64);
    }
    Ok((clients, figures))
}

/// Calls on one connection after another, so that each is quiet though the server is busy.
pub(super) async fn in_turn(job: Job, mut clients: Vec<impl Client>) -> Result<Round> {
    let (mut turns, mut round) = ((0..clients.len()).cycle(), Round::default());
    for length in [job.warm_up(), job.length] {
        let mut caller = Caller::all(job.load, length).remove(0);
        while let (Some(turn), Some(request)) = (turns.next(), caller.begin()) {
            let reply = clients[turn].echo(request.clone()).await?;
            caller.end(&reply)?;
            compute(GAP);
        }
        round = Round::timed(&caller.latencies);
    }
    Ok(round)
}

/// Opens, uses and closes one connection after another.
pub(super) async fn time<C: Client>(job: &Job, server: &Server) -> Result<Round> {
    used::<C>(job, server).await?;
    let (start, mut latencies) = (Instant::now(), Vec::new());
    while latencies.is_empty() || start.elapsed() < job.length {
        // Both ends finish closing the last connection meanwhile.
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        let began = Instant::now();
        let _client = used::<C>(job, server).await?;
        latencies.push(began.elapsed());
    }
    Ok(Round::timed(&latencies))
}
