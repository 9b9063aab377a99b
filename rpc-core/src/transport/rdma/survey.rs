//! What this host's RDMA devices can do, as plain data.

use std::net::Ipv6Addr;

use serde::Serialize;

use crate::types::Status;

/// This host's RDMA devices, as `ringcall doctor` shows them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RdmaSurvey {
    /// Why no connection can be set up on any device, and what to do about it.
    pub problem: Option<String>,
    /// Every device that the kernel has, by name, whether or not it opens.
    pub devices: Vec<RdmaDevice>,
    /// What one more quiet connection registers, on the device where that is most. A driver may pin
    /// its queues too.
    pub connection_pinned_bytes: u64,
    /// How much this process may pin, if there is a limit. Pools may take half of it.
    pub memlock_limit: Option<u64>,
}

impl RdmaSurvey {
    /// Opens each device, makes queue pairs on it to see what it accepts, and connects it to itself
    /// to see what works. This blocks, sends nothing to another host, and needs no runtime.
    ///
    /// It fails only if ringcall was built without RDMA, or cannot load the libraries.
    pub fn take() -> Result<Self, Status> {
        super::setup::survey()
    }
}

/// One device of an [`RdmaSurvey`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RdmaDevice {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// The NUMA node that it is attached to, if it has one.
    pub numa_node: Option<u32>,
    /// Why it cannot be used, and what to do about it. The fields below may then be empty.
    pub problem: Option<String>,
    /// Its limits and features.
    pub attributes: Option<RdmaAttributes>,
    /// Its ports, in order.
    pub ports: Vec<RdmaPort>,
    /// The operations that a reliable queue pair accepts through `ibv_wr_*`. ringcall needs none
    /// of them, as it posts with `ibv_post_send`.
    pub send_operations: Vec<&'static str>,
    /// The inline size that a connection's queue pair is granted.
    pub max_inline: Option<u32>,
    /// Whether its connections share a receive queue.
    pub shared_receive_queue: Option<bool>,
    /// The operations that regions need, and whether each worked. It is `None`, like the two fields
    /// above, if the device has no IP address to be connected by.
    pub tried: Option<String>,
}

/// What `ibv_query_device_ex` says of an [`RdmaDevice`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RdmaAttributes {
    /// The version of its firmware.
    pub firmware: String,
    /// Its maker's IEEE number.
    pub vendor_id: u32,
    /// Its maker's number for the model.
    pub part_id: u32,
    /// How many queue pairs it can have. A connection takes one, and up to three more for large
    /// messages and regions.
    pub max_queue_pairs: u32,
    /// How many requests a send or receive queue can hold.
    pub max_queue_depth: u32,
    /// How many entries a completion queue can hold.
    pub max_completions: u32,
    /// The most memory that can be registered in one piece.
    pub max_region_bytes: u64,
    /// How many memory windows it can have.
    pub max_windows: u32,
    /// How many READs and atomics a queue pair can have in flight.
    pub max_reads_outgoing: u32,
    /// How many of its peer's it can serve at once.
    pub max_reads_incoming: u32,
    /// Whether it has compare-and-swap and fetch-and-add. Regions use them only if they are atomic
    /// against the CPU too.
    pub atomics: bool,
    /// Whether it claims type 2B memory windows. ringcall needs none.
    pub windows: bool,
    /// The operations of a reliable queue pair that work on memory that is not pinned.
    pub on_demand_paging: Vec<&'static str>,
    /// Whether it can put the time in a completion.
    pub completion_timestamps: bool,
    /// How much memory of its own it offers.
    pub device_memory_bytes: u64,
}

/// One port of an [`RdmaDevice`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RdmaPort {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// Its state, such as `active` or `down`.
    pub state: String,
    /// `Ethernet` or `InfiniBand`.
    pub link_layer: &'static str,
    /// The MTU in use, in bytes.
    pub active_mtu: u32,
    /// The largest MTU that it supports.
    pub max_mtu: u32,
    /// Its speed in the kernel's words, such as `100 Gb/sec (4X EDR)`.
    pub speed: Option<String>,
    /// Its address on an InfiniBand subnet, or 0.
    pub lid: u16,
    /// The network interfaces that run on it, whose IP addresses lead to it.
    pub netdevs: Vec<String>,
    /// The entries of its GID table that are in use.
    pub gids: Vec<RdmaGid>,
}

/// One address of an [`RdmaPort`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RdmaGid {
    /// Its place in the port's table.
    pub index: u32,
    /// The GID. On RoCE it is an IP address, and an IPv4 one is mapped.
    pub address: Ipv6Addr,
    /// Its type in the kernel's words, such as `RoCE v2`.
    pub kind: Option<String>,
    /// The network interface that it belongs to.
    pub netdev: Option<String>,
}
