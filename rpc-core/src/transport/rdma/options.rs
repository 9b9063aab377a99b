//! What a user can choose about the RDMA transport.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::types::Status;
use crate::types::setting::{refused, within};

/// The depths that a send or receive queue may have.
pub(super) const DEPTHS: RangeInclusive<u32> = 4..=4096;

/// A NIC's acknowledgement timer runs for this many nanoseconds times a power of two.
const ACK_TICK_NANOS: u128 = 4096;

/// Settings of the RDMA transport. The defaults need no changing.
///
/// A value that is out of range is [refused](crate#settings).
///
/// ```
/// # use std::time::Duration;
/// let options = ringcall::RdmaOptions::new()
///     .traffic_class(106)
///     .ack_timeout(Duration::from_millis(250))?
///     .receive_queue_depth(64)?;
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaOptions {
    pub(super) local_address: Option<IpAddr>,
    pub(super) traffic_class: Option<u8>,
    pub(super) connect_timeout: Duration,
    pub(super) ack_exponent: u8,
    pub(super) send_depth: u32,
    pub(super) receive_depth: u32,
}

impl Default for RdmaOptions {
    fn default() -> Self {
        Self {
            local_address: None,
            traffic_class: None,
            // The kernel repeats a lost rdma_cm message after a little over four seconds.
            connect_timeout: Duration::from_secs(5),
            ack_exponent: 14,
            send_depth: 32,
            receive_depth: 32,
        }
    }
}

impl RdmaOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The address of the RDMA interface to use.
    ///
    /// By default a server offers the addresses of all its devices, and a client uses the interface
    /// that has the route to the one that it picks.
    pub fn local_address(mut self, address: IpAddr) -> Result<Self, Status> {
        let address = address.to_canonical();
        if address.is_unspecified() || address.is_multicast() {
            return Err(refused("local_address", "that of one interface", address));
        }
        self.local_address = Some(address);
        Ok(self)
    }

    /// The traffic class of the packets: on RoCE the IP type of service, which is four times the
    /// DSCP. By default the system chooses. On RoCE and InfiniBand the client's choice holds for
    /// both directions.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// How long setting up a queue pair may take, from 1 ms to 10 minutes. The default is 5 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Result<Self, Status> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(600);
        self.connect_timeout = within("connect_timeout", timeout, allowed)?;
        Ok(self)
    }

    /// How long the NIC waits for an acknowledgement before it sends a packet again, from 8 µs to
    /// 1 minute. The link fails after seven tries.
    ///
    /// It is rounded up to 4.096 µs times a power of two. The default is 67 ms.
    pub fn ack_timeout(mut self, timeout: Duration) -> Result<Self, Status> {
        // An exponent of 0 would mean "wait for ever".
        let allowed = Duration::from_micros(8)..=Duration::from_secs(60);
        let nanos = within("ack_timeout", timeout, allowed)?.as_nanos();
        self.ack_exponent = nanos.div_ceil(ACK_TICK_NANOS).next_power_of_two().ilog2() as u8;
        Ok(self)
    }

    /// How many packets may be on their way out, from 4 to 4096. The default is 32.
    ///
    /// Each pins about 8 KiB while it is in use. A device that cannot hold so many gets fewer.
    pub fn send_queue_depth(mut self, packets: u32) -> Result<Self, Status> {
        self.send_depth = within("send_queue_depth", packets, DEPTHS)?;
        Ok(self)
    }

    /// How many packets the peer may send ahead, from 4 to 4096. The default is 32.
    ///
    /// Each pins about 8 KiB while it is in use. A device that cannot hold so many gets fewer.
    pub fn receive_queue_depth(mut self, packets: u32) -> Result<Self, Status> {
        self.receive_depth = within("receive_queue_depth", packets, DEPTHS)?;
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;
    use crate::types::Code;

    #[test]
    fn bad_values_are_refused_by_name() {
        let new = RdmaOptions::new;
        let any = Ipv4Addr::UNSPECIFIED;
        for (result, words) in [
            (
                new().send_queue_depth(3),
                "send_queue_depth must be from 4 to 4096, not 3",
            ),
            (new().receive_queue_depth(4097), "receive_queue_depth"),
            (new().ack_timeout(Duration::ZERO), "ack_timeout"),
            (new().ack_timeout(Duration::MAX), "ack_timeout"),
            (new().connect_timeout(Duration::ZERO), "connect_timeout"),
            (new().local_address(any.to_ipv6_mapped().into()), "0.0.0.0"),
            (
                new().local_address(Ipv6Addr::UNSPECIFIED.into()),
                "local_address",
            ),
        ] {
            let status = result.unwrap_err();
            assert_eq!(status.code(), Code::InvalidArgument);
            assert!(status.message().contains(words), "{status}");
        }
    }

    #[test]
    fn the_ack_timeout_is_rounded_up_and_is_never_endless() {
        for (micros, exponent) in [(8, 1), (9, 2), (67_108, 14), (67_109, 15), (60_000_000, 24)] {
            let options = RdmaOptions::new().ack_timeout(Duration::from_micros(micros));
            assert_eq!(options.unwrap().ack_exponent, exponent);
        }
    }
}
