//! Runs ringcall beside other RPC frameworks and the bare floors. Start it with `scripts/bench`.
//!
//! [`cells`] lists what is measured, [`targets`] what is hoped for, and [`verdicts`] judges. Each
//! row of a cell puts one of the [`contenders`] under the cell's [`load`], in one of the
//! [`scenarios`]. A round of a row is a [`job`]: a fresh client process and a fresh [`server`]
//! process, so a contender that is not being measured does not exist. [`rounds`] has the contenders
//! take turns, and [`report`] prints.

mod cells;
mod command;
mod contenders;
mod figures;
mod job;
mod process;
mod reports;
mod rounds;
mod scenarios;
mod targets;

mod pb {
    ringcall::include_proto!("bench");
}

use std::io::{stderr, stdout};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::command::options::{Options, Role};
use crate::command::selection;
use crate::job::Side;
use crate::reports::report::Report;

fn main() -> ExitCode {
    let Err(error) = play(&Options::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn play(options: &Options) -> Result<()> {
    match &options.role {
        None if options.list => selection::list(options, &mut stdout()),
        None if options.from.is_empty() => present(&measure(options)?, options),
        None => present(&Report::read(&options.from)?, options),
        Some(Role::Client { job }) => {
            job.enter(Side::Client)?;
            let round = (contenders::find(&job.contender)?.run)(job)?;
            Ok(serde_json::to_writer(stdout().lock(), &round)?)
        }
        Some(Role::Server { job }) => {
            job.enter(Side::Server)?;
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
        report.print(&mut stderr(), options.each_round)?;
        serde_json::to_writer_pretty(stdout().lock(), report)?;
    } else {
        report.print(&mut stdout(), options.each_round)?;
    }
    #[cfg(feature = "plots")]
    if let Some(folder) = &options.plots {
        reports::plots::draw(report, folder)?;
    }
    ensure!(!report.has_failed_rows(), "some rows failed");
    Ok(())
}
