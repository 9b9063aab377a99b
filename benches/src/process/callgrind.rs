//! Counting the instructions that a process runs outside the kernel, on all its threads.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::job::load::Scenario;
use crate::job::{Job, Side};

fn profile(job: &Job, side: Side) -> PathBuf {
    job.scratch.join(side.name()).with_extension("callgrind")
}

/// The words that start this program: under callgrind, if the job is one to count.
pub(super) fn program(job: &Job, side: Side) -> Result<Vec<OsString>> {
    let mut words = Vec::new();
    if let Scenario::Counted(_) = job.load.scenario {
        words.extend(["valgrind", "--tool=callgrind", "--quiet", "--vgdb=no"].map(OsString::from));
        words.push(format!("--callgrind-out-file={}", profile(job, side).display()).into());
    }
    words.push(std::env::current_exe()?.into());
    Ok(words)
}

/// All the instructions of a side that has ended.
pub(crate) fn instructions(job: &Job, side: Side) -> Result<f64> {
    let profile =
        std::fs::read_to_string(profile(job, side)).context("callgrind left no profile")?;
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind's profile has no total")?.parse()?)
}
