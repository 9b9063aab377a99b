//! Moves packets and large buffers over a connected queue pair. Nothing here calls libibverbs.

mod lane;
mod link;
mod nic;
mod pooled;
mod remote;
mod ring;
mod send_queue;
mod windows;

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

pub(super) use link::RdmaLink;
pub(super) use nic::{
    Agreement, Completion, Limits, Nic, Operation, Receive, Registration, Span, Window, Work,
};
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub(super) use nic::{Backing, Binding, Remote};
