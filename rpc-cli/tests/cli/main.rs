//! Runs the program against servers on loopback.
//!
//! Tests under `rdma` need a device, and those under `root` run only in `scripts/rdma-vm`.

mod bad_input;
mod bench;
mod doctor;
mod inspect;
mod nesting;
mod program;
mod protos;
mod services;
mod terminal;
#[cfg(feature = "tls")]
mod tls;
mod traits;
mod values;
