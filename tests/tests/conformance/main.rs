//! The conformance suite: what every transport must do, through the public API alone.
//!
//! A test's path says what it needs. `::shm::`, `::socket_file::`, `::tcp::` and `::tls::` need
//! nothing.
//! `::ucx::` runs on the lanes that the `UCX_*` variables choose, which `RINGCALL_TEST_UCX_LANES`
//! must name: `shm` (the default), `tcp`, or `verbs`, which needs what `::rdma::` does.
//! `::rdma::` needs a device's address in `RINGCALL_TEST_RDMA_ADDR`. `::root::` makes namespaces
//! or changes user, and `::veth::` needs the two devices of `scripts/rdma-vm -2`.
//!
//! It also says when it runs: `scripts/test` leaves `::full::` to `scripts/test full`.

#[macro_use]
mod harness;

mod bad_hello;
mod bad_peer;
mod balancing;
mod buffers;
mod calls;
mod cancellation;
mod choice;
mod completion;
mod connections;
mod counters;
mod deadlines;
mod footprint;
mod fork;
mod hosts;
mod in_place;
mod interop;
mod keepalive;
#[cfg(feature = "ucx")]
mod lanes;
mod last_replies;
mod limits;
mod listing;
mod metadata;
mod mismatch;
mod mock;
mod ordered;
mod outside;
mod overload;
mod owners;
mod panics;
mod parts;
mod pollers;
mod producers;
mod proxies;
mod reconnection;
mod regions;
mod resources;
mod rlimits;
mod runtimes;
mod settings;
mod shared;
#[cfg(feature = "ucx")]
mod sharing;
mod shutdown;
mod simulation;
mod sizes;
mod sources;
#[cfg(feature = "tls")]
mod tls;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod verbs;
mod views;
mod windows;
