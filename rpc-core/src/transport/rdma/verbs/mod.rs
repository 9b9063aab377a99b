//! Owned wrappers of libibverbs and librdmacm. Each resource holds those that it was made from, so
//! they are freed in the right order. A forked child frees none, since they are still its parent's.

mod barrier;
mod cm;
mod completion_queue;
mod descriptor;
mod device;
mod memory;
mod path;
mod pool;
mod poster;
mod queue_pair;
mod survey;
mod sys;
mod sysfs;

use std::io;

pub(super) use cm::{ConnParam, Event, Id};
pub(super) use queue_pair::{QueuePair, Reservation};
pub(super) use survey::survey;

use super::RdmaOptions;
use super::data_path::{
    Backing, BindInfo, Limits, MemoryWindow, Nic, Opcode, Receive, Registration, RemoteAddr, Sge,
    WorkCompletion, WorkRequest,
};
use crate::types::Status;

/// Says what was being done when a call to the libraries failed.
fn cannot(what: &str) -> impl Fn(io::Error) -> Status {
    move |error| Status::unavailable(format!("cannot {what}: {error}")).with_source(error)
}
