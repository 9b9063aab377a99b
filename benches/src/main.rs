//! Runs ringcall beside other RPC frameworks and the bare floors. Start it with `scripts/bench`.
//!
//! The modules are layers, and each imports only from those below it:
//!
//! - [`command`]: the command line.
//! - [`reports`]: a run as JSON, tables and plots.
//! - [`targets`]: what ringcall aims for, and the verdicts.
//! - [`rounds`]: the rows of a cell take turns.
//! - [`cells`]: what is measured. A cell is a load, with a row for each of its contenders.
//! - [`contenders`]: ringcall, its peers and the floors, each as a server and a client.
//! - [`scenarios`]: what a client does in a round, written once for all contenders.
//! - [`process`]: a round's own processes, so that only the contender being measured is running.
//! - [`job`]: one round of one row, with its load and transport.
//! - [`figures`] and [`pb`]: what a round yields, and the messages that are sent.

mod cells;
mod command;
mod contenders;
mod figures;
mod job;
mod pb;
mod process;
mod reports;
mod rounds;
mod scenarios;
mod targets;

use std::process::ExitCode;

fn main() -> ExitCode {
    let Err(error) = command::run() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
