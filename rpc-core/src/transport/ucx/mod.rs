//! The UCX transport.
//!
//! The links between two processes share a worker at each end (`shared`), which `setup` takes from
//! the `registry`. A `link` sends packets as active messages (`sender`, `inbox`), `loans` sends large
//! buffers by rendezvous, and `regions` reaches the peer's memory. `inboxes` and `wait` wake the links.
//! `context` and `worker` wrap the library, `devices` bounds where it listens, and `host` and `log`
//! keep it from disturbing the program.

mod context;
mod devices;
mod host;
mod inbox;
mod inboxes;
mod link;
mod loans;
mod log;
mod regions;
mod registry;
mod sender;
mod setup;
mod shared;
mod sys;
mod wait;
mod worker;

pub(super) use setup::{dial, offer};
