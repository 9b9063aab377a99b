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

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub(super) use {
    link::RdmaLink,
    nic::{
        Agreement, Binding, Completion, Limits, Nic, Operation, Receive, Registration, Remote,
        Span, Window, Work,
    },
};
