//! What a server gets done when it is offered many times what it can handle, by callers who give up.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::{Buf, BufMut, Bytes};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinSet;

use super::clients::Client;
use crate::figures::Round;
use crate::job::Job;
use crate::job::handler::compute;
use crate::job::load::PATIENCE;
use crate::process::server::Server;

/// The most tasks that wait for their first turn. A client that cannot keep up then offers less,
/// and the figures say how much.
const BURST: usize = 256;

/// The tasks that have had it.
static BEGUN: AtomicUsize = AtomicUsize::new(0);

/// The host's clock, which both processes read, in nanoseconds.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The handler. The request says when its caller gives up. The reply repeats that, and counts the
/// handlers that have started, and those that started too late.
pub(crate) fn work(time: Duration, mut request: &[u8]) -> Bytes {
    static COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let end = request.get_u64();
    let started = COUNTS[0].fetch_add(1, Relaxed);
    let late = COUNTS[1].fetch_add((now() > end).into(), Relaxed);
    compute(time);
    [end, started, late].map(u64::to_be_bytes).concat().into()
}

pub(super) async fn run(
    job: &Job,
    server: &Server,
    clients: &[impl Client],
    times: u32,
) -> Result<Round> {
    let closed = |_, ended| ended + job.load.in_flight;
    let peak = offer(job, clients, closed).await?;
    ensure!(peak.answered > 0.0, "the round was too short for any reply");
    let memory_at_peak = server.peak_memory()?;

    let open = |seconds: f64, _| 1 + (f64::from(times) * peak.answered * seconds) as usize;
    let overloaded = offer(job, clients, open).await?;
    let [started, late] = [0, 1].map(|at| overloaded.counts[at].saturating_sub(peak.counts[at]));
    let percent = |part: f64, whole: f64| 100.0 * part / whole.max(1.0);
    Ok(Round::default()
        .with("peak_per_s", peak.answered)
        .with("offered_per_s", overloaded.offered)
        .with("answered_per_s", overloaded.answered)
        .with(
            "rate_kept_percent",
            percent(overloaded.answered, peak.answered),
        )
        .with("started_late_percent", percent(late as f64, started as f64))
        .with("max_memory_before_bytes", memory_at_peak as f64)
        .with("max_memory_bytes", server.peak_memory()? as f64))
}

struct Tally {
    /// Calls a second.
    offered: f64,
    answered: f64,
    /// The handlers' last counts.
    counts: [u64; 2],
}

/// Makes calls for the job's length, and drops those that are then pending. `due` says how many
/// should have begun, given the seconds that have passed and the calls that have ended.
async fn offer(
    job: &Job,
    clients: &[impl Client],
    due: impl Fn(f64, usize) -> usize,
) -> Result<Tally> {
    let mut calls = JoinSet::new();
    let mut tick = tokio::time::interval(Duration::from_millis(1));
    let (mut offered, mut ended, mut answered, mut counts) = (0, 0, 0, [0; 2]);
    BEGUN.store(0, Relaxed);
    let start = Instant::now();
    while start.elapsed() < job.length {
        let wanted = due(start.elapsed().as_secs_f64(), ended);
        let due = wanted.min(BEGUN.load(Relaxed) + BURST);
        let is_held_back = due < wanted;
        for number in std::mem::replace(&mut offered, due)..due {
            calls.spawn(call(clients[number % clients.len()].clone(), job.load.size));
        }
        let first = tokio::select! {
            _ = tick.tick() => None,
            () = tokio::task::yield_now(), if is_held_back => None,
            Some(call) = calls.join_next() => Some(call),
        };
        for call in first
            .into_iter()
            .chain(std::iter::from_fn(|| calls.try_join_next()))
        {
            ended += 1;
            if let Some(seen) = call?? {
                answered += 1;
                counts = counts.max(seen);
            }
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    calls.shutdown().await;
    Ok(Tally {
        offered: offered as f64 / seconds,
        answered: answered as f64 / seconds,
        counts,
    })
}

/// The handlers' counts, if the call succeeds in time.
async fn call(mut client: impl Client, size: usize) -> Result<Option<[u64; 2]>> {
    BEGUN.fetch_add(1, Relaxed);
    let end = now() + PATIENCE.as_nanos() as u64;
    let mut request = Vec::with_capacity(size);
    request.put_u64(end);
    request.resize(size, 0);
    let Some(mut reply) = client.work(request.into(), Some(PATIENCE)).await? else {
        return Ok(None);
    };
    ensure!(reply.len() == 24 && reply.get_u64() == end, "a wrong reply");
    Ok((now() <= end).then(|| [reply.get_u64(), reply.get_u64()]))
}
