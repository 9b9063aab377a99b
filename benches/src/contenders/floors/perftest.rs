//! The floors of RDMA and UCX: perftest's programs for SEND and READ, connected through rdma_cm,
//! and `ucx_perftest`'s active messages.
//!
//! They run for a number of messages instead of a time. perftest's server listens on every RDMA
//! device of the host until its one client has connected.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::contenders::contender::Contender;
use crate::figures::Round;
use crate::job::load::Placement;
use crate::job::{Job, Transport};
use crate::process::network::{self, emulated};
use crate::process::server::{self, Server};

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("ib_send_lat", Transport::Rdma, serve, |job| latency(job, 2.0))
            .varied(|load| load.placement = Placement::Pinned),
        Contender::new("ib_read_lat", Transport::Rdma, serve, |job| latency(job, 1.0)),
        Contender::new("ib_send_bw", Transport::Rdma, serve, rate),
        Contender::new("ib_read_bw", Transport::Rdma, serve, rate),
        Contender::new("ucp_am_bw-shm", Transport::UcxShm, serve, ucx),
        #[cfg(feature = "ucx")]
        Contender::new("ucp_am_lat-shm", Transport::UcxShm, serve, ucx),
        #[cfg(feature = "ucx")]
        Contender::new("ucp_am_lat-tcp", Transport::UcxTcp, serve, ucx),
    ]
}

/// How long the server may take to listen. It gives no sign, so the client tries until then.
const START_UP: Duration = Duration::from_secs(10);

/// About as many as fit into the job's time.
fn messages(job: &Job) -> u64 {
    let (call_ns, byte_ns) = match job.transport {
        Transport::UcxShm if job.load.figure() == "messages_per_s" => (50.0, 0.1),
        Transport::UcxShm => (200.0, 0.1),
        Transport::UcxTcp => (8e3, 0.3),
        _ if emulated() => (20e3, 6.0),
        _ => (1e3, 0.1),
    };
    let usual_ns = call_ns + byte_ns * job.load.size as f64;
    (job.length.as_nanos() as f64 / usual_ns).max(100.0) as u64
}

fn command(job: &Job, port: &str) -> Command {
    let messages = messages(job);
    // A client that has lost its server may spin for ever, so it must not outlive its round.
    let mut command = Command::new("setpriv");
    command.arg("--pdeathsig=KILL");
    if let Some((test, _lanes)) = job.contender.split_once('-') {
        command.args(["ucx_perftest", "-f", "-t", test, "-p", port]);
        let numbers = [
            ("-s", job.load.size as u64),
            ("-n", messages),
            ("-w", messages / 4),
        ];
        command.args(numbers.map(|(option, number)| format!("{option}{number}")));
        return command;
    }
    command.arg(&job.contender);
    command.args(["--rdma_cm", "--CPU-freq", "--port", port]);
    command.arg(format!("--size={}", job.load.size));
    command.arg(format!("--iters={messages}"));
    if job.load.in_flight > 1 {
        // Finding the peak rate takes time that is quadratic in the number of messages.
        command
            .arg(format!("--tx-depth={}", job.load.in_flight))
            .arg("--noPeak");
    }
    command
}

fn serve(job: &Job) -> Result<()> {
    let port = TcpListener::bind(network::any_port(job)?)?
        .local_addr()?
        .port()
        .to_string();
    server::announce(&port);
    Err(command(job, &port).stdout(Stdio::null()).exec().into())
}

/// Runs the client, and gives the numbers on its line of results.
fn results(job: &Job) -> Result<Vec<f64>> {
    let server = Server::start(job)?;
    let mut client = command(job, &server.address);
    client.arg(network::any_port(job)?.ip().to_string());
    let start = Instant::now();
    let output = loop {
        std::thread::sleep(Duration::from_millis(if emulated() { 200 } else { 20 }));
        let output = client.output().context("run scripts/install-packages")?;
        if output.status.success() {
            break String::from_utf8(output.stdout)?;
        }
        ensure!(
            start.elapsed() < START_UP,
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    };
    let numbers = |line: &str| {
        line.trim_start_matches("Final:")
            .split_whitespace()
            .map(|word| word.parse().ok())
            .collect::<Option<Vec<_>>>()
    };
    let line = output
        .lines()
        .filter_map(numbers)
        .rfind(|numbers| !numbers.is_empty());
    line.with_context(|| format!("no results in:\n{output}"))
}

/// `parts` of the reported times make a round trip: `ib_send_lat` reports half of each.
fn latency(job: &Job, parts: f64) -> Result<Round> {
    let [
        _size,
        _messages,
        _min,
        _max,
        median,
        mean,
        _deviation,
        p99,
        p999,
    ] = results(job)?[..]
    else {
        bail!("{} printed other columns than expected", job.contender);
    };
    let round_trip = |micros: f64| 1000.0 * parts * micros;
    Ok(Round::default()
        .with("p50_ns", round_trip(median))
        .with("p99_ns", round_trip(p99))
        .with("p99.9_ns", round_trip(p999))
        .with("calls_per_s", 1e9 / round_trip(mean)))
}

/// Counts each one-way message as a call.
fn rate(job: &Job) -> Result<Round> {
    let [_size, _messages, _peak, _bandwidth, millions] = results(job)?[..] else {
        bail!("{} printed other columns than expected", job.contender);
    };
    Ok(Round::default().with("calls_per_s", 1e6 * millions))
}

/// A latency test reports half of each round trip.
fn ucx(job: &Job) -> Result<Round> {
    let [_messages, median, _, _, _, _, _, rate] = results(job)?[..] else {
        bail!("ucx_perftest printed other columns than expected");
    };
    Ok(match job.load.figure() {
        name @ "messages_per_s" => Round::default().with(name, rate),
        _ => Round::default().with("p50_ns", 2000.0 * median),
    })
}
