//! A key-value store that openraft replicates over ringcall. `main.rs` says how to run it.
//!
//! | File | Holds |
//! |---|---|
//! | `service.rs` | The ringcall service, and the node that serves it |
//! | `network.rs` | openraft's calls to the other nodes |
//! | `client.rs` | Finding the leader, and repeating a write safely |
//! | `log.rs`, `machine.rs` | Storage |
//! | `table.rs` | The shared region that clients read |
//! | `cluster.rs` | Three processes, for the demonstration and the tests |
//!
//! **Storage is in memory**, so a node that has died may come back under its id only with its
//! [`Log`] and [`Machine`], as it does in the simulation test. A real store has the vote and the log
//! on disk before it answers, and a snapshot on disk before it purges the log.

mod client;
mod cluster;
mod log;
mod machine;
mod network;
mod service;
mod table;

use std::time::Duration;

pub use crate::client::Client;
pub use crate::cluster::Cluster;
pub use crate::log::Log;
pub use crate::machine::{Machine, Put, State};
pub use crate::network::Network;
pub use crate::service::{Node, NotLeader, Replica, ReplicaClient, ReplicaServer};

openraft::declare_raft_types!(
    /// The types that openraft works with. Nodes are numbered from 0.
    pub Types: D = Put, R = ()
);

/// The time between heartbeats that suits one host or a local network.
pub const HEARTBEAT: Duration = Duration::from_millis(200);

/// The settings for a leader that sends a heartbeat this often. A call to append must end within
/// three quarters of that time, and a dead leader is replaced after some ten heartbeats.
pub fn config(heartbeat: Duration) -> openraft::Config {
    let millis = heartbeat.as_millis() as u64;
    openraft::Config {
        heartbeat_interval: millis,
        election_timeout_min: 3 * millis,
        election_timeout_max: 6 * millis,
        install_snapshot_timeout: 100 * millis,
        ..Default::default()
    }
}
