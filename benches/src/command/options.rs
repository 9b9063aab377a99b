//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, Subcommand};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::job::{Cores, Job};
use crate::process::network::guest;

/// Runs ringcall beside other RPC frameworks and the bare floors, in interleaved rounds.
#[derive(Parser)]
#[command(
    disable_help_subcommand = true,
    after_help = "scripts/bench also takes --no-peers, which builds without iceoryx2, tarpc and tonic,\n\
                  and --ucx, which adds the UCX rows.\n\n\
                  One row for a second: scripts/bench --no-peers lone --only ringcall-shm --rounds 1 --millis 1000\n\
                  Everything, with plots: scripts/bench all --ucx --plots --json >run.json"
)]
pub(crate) struct Options {
    /// The suites or single cells to run, or `all`
    #[arg(default_value = "small", value_name = "NAME")]
    pub(crate) names: Vec<String>,
    /// List the suites and their cells, and run nothing
    #[arg(long)]
    pub(crate) list: bool,
    /// Run the RDMA rows instead: in the Soft-RoCE guest, or on this host's device with this address
    #[arg(long, value_name = "ADDRESS", require_equals = true)]
    pub(crate) rdma: Option<Option<IpAddr>>,
    /// Only these contenders; a name that none has selects all whose names contain it
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub(crate) only: Vec<String>,
    /// Only the echo cells, with messages of these sizes in place of their own
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',')]
    pub(crate) size: Vec<usize>,
    /// Only the echo cells, with these numbers of calls in flight in place of their own
    #[arg(long, value_name = "CALLS,...", value_delimiter = ',', value_parser = count())]
    pub(crate) in_flight: Vec<usize>,
    /// How many turns each contender gets [default: the cell's]
    #[arg(long, value_parser = count())]
    pub(crate) rounds: Option<usize>,
    /// How many milliseconds a turn is measured for [default: the cell's]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) millis: Option<u64>,
    /// The cores to pin to [default: the last two that this process may use]
    #[arg(long, value_name = "CLIENT,SERVER", value_delimiter = ',')]
    cores: Vec<usize>,
    /// Also count each side's instructions per call, for ringcall's rows of one echo at a time.
    /// They run under callgrind with spinning off, so the count includes sleeping and waking
    #[arg(long)]
    pub(crate) instructions: bool,
    /// Also print every round's figure
    #[arg(long)]
    pub(crate) each_round: bool,
    /// Print JSON, and send the tables to standard error
    #[arg(long)]
    pub(crate) json: bool,
    /// Measure nothing, and report on these files from --json; of a cell, the last one counts
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub(crate) from: Vec<PathBuf>,
    /// Draw the plots that the cells allow, as SVG files in this folder [default: target/plots]
    #[cfg(feature = "plots")]
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, default_missing_value = "target/plots")]
    pub(crate) plots: Option<PathBuf>,
    #[command(subcommand)]
    pub(crate) role: Option<Role>,
}

/// The parts that this program plays when it starts itself.
#[derive(Subcommand)]
pub(crate) enum Role {
    #[command(hide = true)]
    Client { job: Job },
    #[command(hide = true)]
    Server { job: Job },
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

impl Options {
    pub(crate) fn cores(&self) -> Result<Cores> {
        let allowed = sched_getaffinity(None)?;
        let allowed: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .collect();
        match (&self.cores[..], &allowed[..]) {
            ([], &[.., client, server]) | (&[client, server], _) => {
                let usable = allowed.contains(&client) && allowed.contains(&server);
                ensure!(usable, "this process may only use the cores {allowed:?}");
                Ok(Cores { client, server })
            }
            _ => bail!("two cores are needed: name two of {allowed:?} with --cores CLIENT,SERVER"),
        }
    }

    /// The address of the RDMA device, if the RDMA rows were asked for.
    pub(crate) fn rdma_address(&self) -> Result<Option<IpAddr>> {
        let Some(given) = self.rdma else {
            return Ok(None);
        };
        ensure!(
            cfg!(feature = "rdma"),
            "this build has no RDMA: use scripts/bench --rdma"
        );
        if given.is_some() {
            return Ok(given);
        }
        let address = guest("RDMA_VM_ADDR")
            .context("--rdma needs an address outside the guest: give one, or use scripts/bench")?;
        Ok(Some(address.parse()?))
    }
}
