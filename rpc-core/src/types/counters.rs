//! What a connection has done.

/// One side's running totals for one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls begun.
    pub calls: u64,
    /// Packets sent. A packet holds one frame or several.
    pub packets: u64,
    /// Times that the transport was told of new work: a post to the NIC, a `write` on TCP, or a
    /// wake-up sent to a parked peer on shared memory.
    pub doorbells: u64,
    /// RDMA sends whose data was inside the work request.
    pub inline_sends: u64,
    /// RDMA sends that asked for a completion.
    pub signalled_sends: u64,
    /// Times that the connection was left to be woken by the transport's descriptor.
    pub parks: u64,
    /// Bytes of messages that the CPU copied into or out of the transport's memory.
    pub bytes_copied: u64,
    /// Bytes of memory that are now registered with the NIC for this connection alone.
    pub pinned_bytes: u64,
}

impl Counters {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            calls: self.calls + other.calls,
            packets: self.packets + other.packets,
            doorbells: self.doorbells + other.doorbells,
            inline_sends: self.inline_sends + other.inline_sends,
            signalled_sends: self.signalled_sends + other.signalled_sends,
            parks: self.parks + other.parks,
            bytes_copied: self.bytes_copied + other.bytes_copied,
            pinned_bytes: self.pinned_bytes + other.pinned_bytes,
        }
    }
}
