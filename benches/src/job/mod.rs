//! One round of one row, as it is handed to the client and server processes.

pub(crate) mod handler;
pub(crate) mod load;
mod transport;

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

use self::load::{Load, Placement};
pub(crate) use self::transport::Transport;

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

impl Side {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) contender: String,
    pub(crate) transport: Transport,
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

    /// Runs `main` on the runtime that suits the placement. A process that is pinned to one core
    /// is fastest on the current-thread runtime, so every contender gets that.
    pub(crate) fn block_on<T>(&self, main: impl Future<Output = Result<T>>) -> Result<T> {
        let runtime = match self.load.placement {
            Placement::Unpinned | Placement::OneCoreMain => Runtime::new()?,
            Placement::Workers(workers) => Builder::new_multi_thread()
                .worker_threads(workers)
                .enable_all()
                .build()?,
            _ => Builder::new_current_thread().enable_all().build()?,
        };
        runtime.block_on(main)
    }
}

impl FromStr for Job {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}
