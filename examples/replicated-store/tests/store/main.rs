//! The replicated store, as three processes and within one.

mod failover;
mod program;
mod replicas;
mod simulation;

const PROGRAM: &str = env!("CARGO_BIN_EXE_replicated-store");
