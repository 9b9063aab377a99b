//! Giving the contenders their turns.

mod measured;

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

pub(crate) use self::measured::{Measured, Row};
use crate::cells::Cell;
use crate::contenders;
use crate::figures::{Figures, Round};
use crate::job::load::Scenario;
use crate::job::{Cores, Job, Side};
use crate::process::{callgrind, launch};

const SHARED_MEMORY: &str = "/dev/shm";

/// How far a round may overrun before it is taken to hang.
const MAX_OVERRUN: Duration = Duration::from_secs(20);

/// The calls of the two runs under callgrind. Their difference leaves out starting and stopping.
const COUNTED_CALLS: [u32; 2] = [500, 2500];

/// What stands for a round's length under callgrind, in the limit on its time.
const COUNTED_LENGTH: Duration = Duration::from_secs(60);

pub(crate) async fn run(cell: Cell, cores: Cores, rdma: Option<IpAddr>) -> Result<Measured> {
    let prepare = |name: &str| {
        let (contender, scratch) = (contenders::find(name)?, Scratch::new()?);
        let job = Job {
            contender: contender.name.clone(),
            transport: contender.transport,
            load: contender.load(cell.load),
            length: Duration::from_millis(cell.millis),
            cores,
            replica: 0,
            rdma,
            scratch: scratch.0.path().to_owned(),
        };
        anyhow::Ok((job, scratch))
    };
    eprintln!("measuring {}: {}", cell.name, cell.load);
    let names = cell.contenders.iter();
    let mut rows: Vec<_> = names.map(|name| (name, Ok(Vec::new()))).collect();
    for round in 0..cell.rounds {
        // Forwards, then backwards: neighbours stay close in time, and neither is always first.
        let mut turns: Vec<_> = rows.iter_mut().collect();
        if round % 2 == 1 {
            turns.reverse();
        }
        for (name, row) in turns {
            let Ok(rounds) = row else { continue };
            let (job, _scratch) = prepare(name)?;
            match turn(&job).await {
                Ok(round) => rounds.push(round),
                Err(error) => *row = Err(error),
            }
        }
    }
    for (name, row) in &mut rows {
        if cell.instructions && contenders::find(name)?.can_be_counted(cell.load) {
            let Ok(rounds) = row else { continue };
            match instructions(|| prepare(name)).await {
                Ok(figures) => rounds[0].figures.extend(figures),
                Err(error) => *row = Err(error.context("cannot count instructions with valgrind")),
            }
        }
    }
    let rows = rows.into_iter();
    Ok(Measured {
        rows: rows.map(|(name, rounds)| Row::new(name, rounds)).collect(),
        suite: cell.suite.to_owned(),
        cell: cell.name,
        load: cell.load,
        rounds: cell.rounds,
        round_millis: cell.millis,
    })
}

/// The instructions that one more call costs each side.
async fn instructions(prepare: impl Fn() -> Result<(Job, Scratch)>) -> Result<Figures> {
    let [few, many] = COUNTED_CALLS;
    let mut figures = Figures::new();
    for (calls, sign) in [(few, -1.0), (many, 1.0)] {
        let (mut job, _scratch) = prepare()?;
        (job.load.scenario, job.length) = (Scenario::Counted(calls), COUNTED_LENGTH);
        turn(&job).await?;
        for side in [Side::Client, Side::Server] {
            let figure = figures.entry(format!("{}_instructions_per_call", side.name()));
            let total = callgrind::instructions(&job, side)?;
            *figure.or_default() += sign * total / f64::from(many - few);
        }
    }
    Ok(figures)
}

async fn turn(job: &Job) -> Result<Round> {
    let mut client = tokio::process::Command::from(launch::command(job, Side::Client)?);
    let client = client
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let limit = 3 * job.length + MAX_OVERRUN;
    let output = tokio::time::timeout(limit, client.wait_with_output())
        .await
        .with_context(|| format!("a round did not end within {limit:?}"))??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{} ({})",
        complaint.trim(),
        output.status
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The owner of [`Job::scratch`].
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Result<Self> {
        let prefix = format!("ringcall-bench-{}-", std::process::id());
        Ok(Self(TempDir::with_prefix_in(prefix, SHARED_MEMORY)?))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let bytes = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        let prefix = bytes(self.0.path());
        for entry in fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten() {
            if bytes(&entry.path()).starts_with(&prefix) {
                // This fails for the folder itself, which `TempDir` removes.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
