//! Starting one side of a job, and giving its process its place.

use std::process::Command;

use anyhow::Result;
use rustix::process::{Resource, Signal, getrlimit, set_parent_process_death_signal, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{callgrind, network};
use crate::job::load::Placement;
use crate::job::{Job, Side};

const TUNABLES: &str = "GLIBC_TUNABLES";

/// The allocator's settings, which are the same for every contender.
///
/// Left alone, glibc hands large buffers back to the kernel between calls, and the page faults make
/// tonic's 1 MiB echo several times slower. An empty `GLIBC_TUNABLES` brings that behaviour back.
pub(crate) fn tunables() -> String {
    let keep_memory =
        "glibc.malloc.trim_threshold=0x40000000:glibc.malloc.mmap_threshold=0x2000000";
    std::env::var(TUNABLES).unwrap_or_else(|_| keep_memory.to_owned())
}

/// The command that plays one side of `job`.
pub(crate) fn command(job: &Job, side: Side) -> Result<Command> {
    let mut command = network::command(job, side, &callgrind::program(job, side)?)?;
    command.arg(side.name());
    command.arg(serde_json::to_string(job)?);
    command.env(TUNABLES, tunables());
    Ok(command)
}

/// Gives this process its place, lets it open many connections, and ties its life to its
/// parent's.
pub(crate) fn enter(job: &Job, side: Side) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files)?;
    match (job.load.placement, side) {
        (Placement::Unpinned | Placement::Floating | Placement::Workers(_), _) => Ok(()),
        (Placement::Pinned, Side::Server) => pin(job.cores.server),
        _ => pin(job.cores.client),
    }
}

/// Pins this thread, and those that it starts.
pub(crate) fn pin(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}
