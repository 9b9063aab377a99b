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
