//! Owned wrappers of libibverbs and librdmacm. Each resource holds those that it was made from, so
//! they are freed in the right order. A forked child frees none, since they are still its parent's.

mod async_event;
mod card;
mod channel;
mod cm;
mod completion_queue;
mod context;
mod descriptor;
mod path;
pub(super) mod poster;
mod queue_pair;
pub(super) mod service;
mod survey;
pub(super) mod sys;
mod sysfs;

use std::io;

pub(super) use card::Card;
pub(super) use cm::{ConnParam, Event, Id};
pub(super) use completion_queue::is_unanswered;
pub(super) use path::describe;
pub(super) use survey::survey;

use super::RdmaOptions;
use super::data_path::{
    Attributes, Granted, Job, Keys, Memlock, Nic, Opcode, Reads, Receive, RemoteAddr, Rights, Sge,
    Shape, WorkCompletion, WorkRequest,
};
use crate::types::Status;

/// Says what was being done when a call to the libraries failed.
fn cannot(what: &str) -> impl Fn(io::Error) -> Status {
    move |error| Status::unavailable(format!("cannot {what}: {error}")).with_source(error)
}
