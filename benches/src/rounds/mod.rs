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
use crate::figures::Round;
use crate::job::{Cores, Job, Side};
use crate::process::launch;

const SHARED_MEMORY: &str = "/dev/shm";

/// How far a round may overrun before it is taken to hang.
const MAX_OVERRUN: Duration = Duration::from_secs(20);

pub(crate) async fn run(cell: Cell, cores: Cores, rdma: Option<IpAddr>) -> Result<Measured> {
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
            match turn(&job).await {
                Ok(round) => rounds.push(round),
                Err(error) => *row = Err(error),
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
