//! What the command line asks for: a list, a run, a report on saved runs, or one side of a round.

mod options;
mod selection;

use std::io::{stderr, stdout};

use anyhow::{Result, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use self::options::{Options, Role};
use crate::job::Side;
use crate::process::launch;
use crate::reports::report::Report;
use crate::reports::tables;
use crate::{contenders, rounds};

pub(crate) fn run() -> Result<()> {
    let options = &Options::parse();
    match &options.role {
        None if options.list => selection::list(options, &mut stdout()),
        None if options.from.is_empty() => present(&measure(options)?, options),
        None => present(&Report::read(&options.from)?, options),
        Some(Role::Client { job }) => {
            launch::enter(job, Side::Client)?;
            let round = (contenders::find(&job.contender)?.run)(job)?;
            Ok(serde_json::to_writer(stdout().lock(), &round)?)
        }
        Some(Role::Server { job }) => {
            launch::enter(job, Side::Server)?;
            (contenders::find(&job.contender)?.serve)(job)
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn measure(options: &Options) -> Result<Report> {
    // Catching these lets the round in progress remove its files.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (cores, rdma) = (options.cores()?, options.rdma_address()?);
    let mut measured = Vec::new();
    for cell in selection::choose(options)? {
        tokio::select! {
            biased;
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
            rows = rounds::run(cell, cores, rdma) => measured.push(rows?),
        }
    }
    Report::new(cores, measured)
}

fn present(report: &Report, options: &Options) -> Result<()> {
    if options.json {
        tables::print(report, &mut stderr(), options.each_round)?;
        serde_json::to_writer_pretty(stdout().lock(), report)?;
    } else {
        tables::print(report, &mut stdout(), options.each_round)?;
    }
    #[cfg(feature = "plots")]
    if let Some(folder) = &options.plots {
        crate::reports::plots::draw(report, folder)?;
    }
    ensure!(!report.has_failed_rows(), "some rows failed");
    Ok(())
}
