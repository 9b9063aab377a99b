//! The open loop: calls are due at even intervals, and each is timed from when it was due.
//!
//! The generator never spins, which would hide the framework's use of the core. It sleeps on a
//! `timerfd` in the client's runtime, and on waking spawns a task for each call that is due. The
//! client's CPU includes that, and nothing is taken off. The contender `floor-pacer` is the
//! generator with calls that do nothing, and so shows its share of the CPU and of the latency.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use super::clients::Client;
use super::payload::{check, message};
use crate::figures::Round;
use crate::job::Job;
use crate::process::server::Server;

/// With this many calls in flight, those that are due wait in the generator. That wait is timed.
const MOST_IN_FLIGHT: usize = 1024;

/// The generator wakes no more often than this. In a virtual machine each wake-up takes some 10 µs,
/// so one for each of 100 k calls would fill the core and hide what the calls themselves use.
const TICK: Duration = Duration::from_micros(100);

/// Requests are sent in turn, so that a stale or misdelivered reply is noticed.
const REQUESTS: usize = 61;

#[derive(Default)]
struct Offered {
    latencies: Vec<Duration>,
    /// How long after it was due each call began.
    delays: Vec<Duration>,
}

pub(super) async fn run(job: &Job, server: &mut Server, client: impl Client) -> Result<Round> {
    let spawned = async |length| tokio::spawn(offer(client.clone(), job.clone(), length)).await?;
    spawned(job.warm_up()).await?;
    let (offered, usage) = server.watch(spawned(job.length)).await?;
    let delay = Round::timed(&offered.delays).figures["p50_ns"];
    Ok(Round::timed(&offered.latencies)
        .with("p50_until_begun_ns", delay)
        .with("calls_per_s", offered.delays.len() as f64 / usage.seconds)
        .with("cpu_of_client_percent", 100.0 * usage.client)
        .with("cpu_of_server_percent", 100.0 * usage.server))
}

/// A contender that falls behind gets twice the `length`. The calls that it has not begun by then
/// count with the time that they have waited.
async fn offer(client: impl Client, job: Job, length: Duration) -> Result<Offered> {
    let (size, period) = (job.load.size, Duration::from_secs(1) / job.load.rate);
    let bytes = message(size + REQUESTS);
    let total = length.div_duration_f64(period).ceil() as u32;
    let (mut calls, mut offered) = (JoinSet::new(), Offered::default());
    let mut note = |(delay, latency)| {
        offered.delays.push(delay);
        offered.latencies.push(latency);
    };

    let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
    let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open until the `AsyncFd` drops it.
    let timer = unsafe { AsyncFd::register(timer) }?;
    let (start, it_interval) = (Instant::now() + period, period.max(TICK).try_into()?);
    let ticks = Itimerspec {
        it_value: clock_gettime(ClockId::Monotonic) + Timespec::try_from(period)?,
        it_interval,
    };
    timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &ticks)?;

    let mut begun = 0;
    while begun < total && start.elapsed() < 2 * length {
        let mut ready = timer.readable().await?;
        // The kernel sets the timer again only once it has been read.
        let _ticks = rustix::io::read(&timer, &mut [0; 8]);
        ready.clear_ready();
        while let Some(call) = calls.try_join_next() {
            note(call??);
        }
        let now = Instant::now();
        while begun < total && start + begun * period <= now {
            if calls.len() == MOST_IN_FLIGHT {
                if start.elapsed() >= 2 * length {
                    break;
                }
                note(calls.join_next().await.expect("calls are in flight")??);
            }
            let (mut client, due) = (client.clone(), start + begun * period);
            let request = bytes.slice(begun as usize % REQUESTS..).slice(..size);
            calls.spawn(async move {
                let delay = due.elapsed();
                let reply = client.echo(request.clone()).await?;
                let latency = due.elapsed();
                check(&request, &reply).map(|()| (delay, latency))
            });
            begun += 1;
        }
    }
    drop(timer);
    for call in calls.join_all().await {
        note(call?);
    }
    let now = Instant::now();
    let waited = (begun..total).map(|call| now - (start + call * period));
    offered.latencies.extend(waited);
    Ok(offered)
}
