//! The UCX transport.
//!
//! `setup` joins two workers, one for each end of a connection. `link` sends packets between them
//! as active messages, `loans` sends large buffers by rendezvous, and `regions` reaches the peer's
//! memory. `context` and `worker` wrap the library, `devices` bounds where it listens, and `host`
//! and `log` keep it from disturbing the program.

mod context;
mod devices;
mod host;
mod inbox;
mod link;
mod loans;
mod log;
mod regions;
mod setup;
mod sys;
mod wait;
mod worker;

pub(super) use setup::{dial, offer};
