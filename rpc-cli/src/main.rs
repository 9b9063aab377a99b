//! The `ringcall` program: checks a host, and pings, lists, calls and measures servers.

mod bench;
mod call;
mod client;
mod doctor;
mod failure;
mod latencies;
mod list;
mod nearest;
mod output;
mod ping;
mod serve;
mod tls;
mod values;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::failure::{Failure, Result};
use crate::output::Output;

const EXIT_CODES: &str = "\
Exit codes:
  0  success
  1  a check or a local operation failed
  2  bad input
  3  the server cannot be reached
  4  the server failed the call
  5  the call timed out";

/// Checks this host, and pings, lists, calls and measures ringcall servers.
#[derive(Parser)]
#[command(name = "ringcall", version, after_help = EXIT_CODES)]
struct Arguments {
    /// Write results and errors as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say which transports work on this host, and how to fix the others
    Doctor(doctor::Options),
    /// Time calls that do nothing
    Ping(ping::Options),
    /// Show a server's services and methods
    List(list::Options),
    /// Call a method with JSON
    Call(call::Options),
    /// Run the echo server that `bench` measures
    Serve(serve::Options),
    /// Measure latency and throughput to `ringcall serve`
    Bench(bench::Options),
}

fn main() -> ExitCode {
    // Arguments that cannot be parsed are reported in the form that they ask for, too.
    let json = std::env::args_os().any(|argument| argument == "--json");
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => run(arguments),
        Err(error) => Err(misuse(&error)),
    };
    outcome.map_or_else(|failure| failure.report(json), |()| ExitCode::SUCCESS)
}

#[tokio::main(flavor = "current_thread")]
async fn run(arguments: Arguments) -> Result {
    let output = Output::new(arguments.json);
    match arguments.command {
        Command::Doctor(options) => doctor::run(options, output).await,
        Command::Ping(options) => ping::run(options, output).await,
        Command::List(options) => list::run(options, output).await,
        Command::Call(options) => call::run(options, output).await,
        Command::Serve(options) => serve::run(options, output).await,
        Command::Bench(options) => bench::run(options, output).await,
    }
}

/// Shows help if that is what was asked for. Otherwise joins clap's complaint and tips in one line.
fn misuse(error: &clap::Error) -> Failure {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let kept = paragraphs
        .take_while(|p| !p.starts_with("Usage:") && !p.starts_with("For more information"))
        .map(|p| p.lines().map(str::trim).collect::<Vec<_>>().join(" "));
    Failure::input(kept.collect::<Vec<_>>().join("; "))
}
