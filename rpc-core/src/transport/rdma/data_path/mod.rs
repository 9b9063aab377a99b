//! Moves packets and large buffers over connected queue pairs. Nothing here calls libibverbs.
//!
//! A [`Device`] has groups, each of which shares a completion queue, a receive queue and packet
//! buffers between links. A link has one lane, or queue pair, for packets, and opens others when
//! it first lends a buffer or has a region.

mod buffers;
mod device;
mod exposed;
mod fetches;
mod group;
mod lane;
mod link;
mod loans;
mod memory;
mod nic;
mod outbox;
mod packet;
mod packets;
mod receives;
mod remote;
mod rma_queue;
mod seat;
mod send_queue;
mod shared_receives;
mod trial;

#[cfg(all(test, any(feature = "rdma", feature = "rdma-dlopen")))]
#[path = "../../../../testing/rdma/model/mod.rs"]
mod model;
#[cfg(all(test, any(feature = "rdma", feature = "rdma-dlopen")))]
#[path = "../../../../testing/rdma/model_tests/mod.rs"]
mod tests;

pub(super) use device::Device;
pub(super) use link::RdmaLink;
pub(super) use memory::Memlock;
pub(super) use nic::{
    Agreement, Attributes, Granted, Job, Keys, Nic, Opcode, Reads, Receive, Rights, Sge, Shape,
    WorkCompletion, WorkRequest,
};
pub(super) use trial::Capabilities;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub(super) use {
    device::Queues,
    lane::{LaneKind, LinkHandle},
    nic::RemoteAddr,
    remote::Path,
    trial::Trial,
};
