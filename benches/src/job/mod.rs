//! One round of one row, as it is handed to the client and server processes.

pub(crate) mod load;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Signal, getrlimit, set_parent_process_death_signal, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use self::load::{Load, Placement};
use crate::process::network::{self, Over};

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

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cores {
    pub(crate) client: usize,
    pub(crate) server: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Client,
    Server,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) contender: String,
    pub(crate) over: Over,
    pub(crate) load: Load,
    /// How long to measure for.
    pub(crate) length: Duration,
    pub(crate) cores: Cores,
    /// Which of several server processes this is, from 0.
    pub(crate) replica: u64,
    /// The address of the RDMA device, for the RDMA rows.
    pub(crate) rdma: Option<IpAddr>,
    /// A folder in `/dev/shm`. It is removed after the round, and so is everything beside it whose
    /// name begins with the folder's.
    pub(crate) scratch: PathBuf,
}

impl Job {
    /// How long to make calls for before measuring.
    pub(crate) fn warm_up(&self) -> Duration {
        self.length / 4
    }

    /// What a server binds.
    pub(crate) fn any_port(&self) -> Result<SocketAddr> {
        Ok((network::server_address(self)?, 0).into())
    }

    /// The command that plays one side of this job.
    pub(crate) fn command(&self, side: Side) -> Result<Command> {
        let mut command = network::command(self, side)?;
        command.arg(match side {
            Side::Client => "client",
            Side::Server => "server",
        });
        command.arg(serde_json::to_string(self)?);
        command.env(TUNABLES, tunables());
        Ok(command)
    }

    /// Gives this process its place, lets it open many connections, and ties its life to its
    /// parent's.
    pub(crate) fn enter(&self, side: Side) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files)?;
        match (self.load.placement, side) {
            (Placement::Unpinned | Placement::Floating, _) => Ok(()),
            (Placement::Pinned, Side::Server) => pin(self.cores.server),
            _ => pin(self.cores.client),
        }
    }

    /// Runs `main` on the runtime that suits the placement. A process that is pinned to one core
    /// is fastest on the current-thread runtime, so every contender gets that.
    pub(crate) fn block_on<T>(&self, main: impl Future<Output = Result<T>>) -> Result<T> {
        let runtime = match self.load.placement {
            Placement::Unpinned => Runtime::new()?,
            _ => Builder::new_current_thread().enable_all().build()?,
        };
        runtime.block_on(main)
    }
}

/// Pins this thread, and those that it starts.
pub(crate) fn pin(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core);
    Ok(sched_setaffinity(None, &cores)?)
}

impl FromStr for Job {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}
