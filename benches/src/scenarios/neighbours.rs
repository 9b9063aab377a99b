//! How much later a timer and an ordinary socket are served, on the runtime of a busy connection
//! than on the same runtime with no calls. Each figure is that of the worse side.

use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clients::Client;
use super::payload::{check, message};
use crate::figures::{Figures, Round};
use crate::job::Job;
use crate::process::launch::pin;

/// Every deadline is a whole number of periods after this, so tokio rounds them all up alike.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

const TIMER_PERIOD: Duration = Duration::from_millis(1);

/// Out of step with the timer, which would otherwise wake the runtime on the socket's behalf.
const SOCKET_PAUSE: Duration = Duration::from_micros(370);

pub(super) async fn run(job: &Job, mut client: impl Client) -> Result<Round> {
    let (length, cores, mut busy_client) = (job.length, job.cores, client.clone());
    let mut both_sides = async || {
        let ours = tokio::spawn(lateness(length, cores.server)).await??;
        anyhow::Ok([ours, client.lateness(length, cores.client).await?])
    };
    let quiet = both_sides().await?;

    let request = message(job.load.size);
    let calls = tokio::spawn(async move {
        loop {
            check(&request, &busy_client.echo(request.clone()).await?)?;
        }
    });
    let busy = tokio::select! {
        failed = calls => return failed?,
        busy = both_sides() => busy?,
    };
    let mut round = Round::default();
    for name in busy[0].keys() {
        let later = |side: usize| busy[side][name] - quiet[side][name];
        round = round.with(name, later(0).max(later(1)));
    }
    Ok(round)
}

/// How late this runtime serves a timer and a socket. The socket is written from `other_core`.
pub(crate) async fn lateness(length: Duration, other_core: usize) -> Result<Figures> {
    let (timer, socket) = tokio::join!(timer(length), socket(length, other_core));
    let mut figures = Figures::new();
    for (what, times) in [("timer", timer), ("socket", socket?)] {
        let all = Round::timed(&times).figures;
        figures.extend(["p50_ns", "p99_ns"].map(|name| (format!("{what}_{name}"), all[name])));
    }
    Ok(figures)
}

async fn timer(length: Duration) -> Vec<Duration> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < length {
        let periods = ORIGIN.elapsed().div_duration_f64(TIMER_PERIOD) as u32;
        let due = *ORIGIN + (periods + 1) * TIMER_PERIOD;
        tokio::time::sleep_until(due.into()).await;
        times.push(due.elapsed());
    }
    times
}

async fn socket(length: Duration, other_core: usize) -> Result<Vec<Duration>> {
    let (writer, reader) = UnixDatagram::pair()?;
    reader.set_nonblocking(true)?;
    let reader = tokio::net::UnixDatagram::from_std(reader)?;
    let start = Instant::now();
    // It ends when the reader is dropped.
    std::thread::spawn(move || -> Result<()> {
        pin(other_core)?;
        loop {
            std::thread::sleep(SOCKET_PAUSE);
            writer.send(&(start.elapsed().as_nanos() as u64).to_ne_bytes())?;
        }
    });
    let (mut sent, mut times) = ([0; 8], Vec::new());
    while start.elapsed() < length {
        reader.recv(&mut sent).await?;
        times.push(start.elapsed() - Duration::from_nanos(u64::from_ne_bytes(sent)));
    }
    Ok(times)
}
