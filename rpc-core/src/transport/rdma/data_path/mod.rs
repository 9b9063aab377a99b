//! Moves packets and large buffers over a connected queue pair. Nothing here calls libibverbs.

mod link;
mod memory_windows;
mod nic;
mod pooled;
mod remote;
mod ring;
mod rma_queue;
mod send_queue;

#[cfg(test)]
#[path = "../../../../testing/rdma/model/mod.rs"]
mod model;
#[cfg(test)]
#[path = "../../../../testing/rdma/model_tests/mod.rs"]
mod tests;

pub(super) use link::RdmaLink;
pub(super) use nic::{
    Agreement, Limits, MemoryWindow, Nic, Opcode, Receive, Registration, Sge, WorkCompletion,
    WorkRequest,
};
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub(super) use nic::{Backing, BindInfo, RemoteAddr};
