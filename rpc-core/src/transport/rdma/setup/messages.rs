//! What the two ends tell each other while they connect.

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::little_endian::{U16, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::transport::rdma::data_path::{Agreement, Capabilities, LaneKind, RdmaLink, Reads};
use crate::transport::rdma::options::DEPTHS;
use crate::transport::rdma::verbs::{Card, ConnParam};
use crate::types::Status;

pub(super) const MAX_ADDRESSES: usize = 32;

/// Where the server waits for this one client.
#[derive(Clone, Debug)]
pub(crate) struct Invitation {
    pub(crate) token: u128,
    pub(crate) listeners: Vec<(IpAddr, u16)>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Entry {
    /// An IPv4 address is mapped into IPv6.
    address: [u8; 16],
    port: U16,
}

impl Invitation {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let entries = Vec::from_iter(self.listeners.iter().map(|&(address, port)| Entry {
            address: match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            },
            port: port.into(),
        }));
        [&self.token.to_le_bytes(), entries.as_bytes()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Status> {
        let read = || {
            let (token, rest) = bytes.split_first_chunk()?;
            let entries = <[Entry]>::ref_from_bytes(rest).ok()?;
            let place = |it: &Entry| (Ipv6Addr::from(it.address).to_canonical(), it.port.get());
            (1..=MAX_ADDRESSES).contains(&entries.len()).then(|| Self {
                token: u128::from_le_bytes(*token),
                listeners: entries.iter().map(place).collect(),
            })
        };
        read().ok_or_else(|| Status::internal("the server's RDMA offer is malformed"))
    }
}

/// The private data of both a connection request and its acceptance.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    pub(super) token: U128,
    /// The sender's name for the lane. The other fields count only on that for packets.
    lane: u8,
    flags: u8,
    /// The most credits that the sender grants, and those that the peer starts with.
    depth: U16,
    credits: U16,
}

const REGIONS: u8 = 1;
const ATOMICS: u8 = 2;

impl Greeting {
    pub(super) fn read(param: &ConnParam) -> Option<Self> {
        let (greeting, _padding) = Self::read_from_prefix(&param.private_data).ok()?;
        Some(greeting)
    }

    /// The receiver's name for the lane.
    pub(super) fn lane(&self) -> Option<LaneKind> {
        LaneKind::from_number(self.lane.into()).map(LaneKind::mirrored)
    }

    fn bare(token: u128, lane: LaneKind) -> Self {
        Self {
            token: token.into(),
            lane: lane as u8,
            flags: 0,
            depth: 0.into(),
            credits: 0.into(),
        }
    }
}

/// What to connect or accept a further lane with.
pub(super) fn for_lane(token: u128, lane: LaneKind, reads: Reads) -> ConnParam {
    ConnParam {
        private_data: Greeting::bare(token, lane).as_bytes().to_vec(),
        reads,
        shares_receives: false,
        is_patient: true,
    }
}

/// The same for a link's lane for packets.
pub(super) fn for_link(token: u128, link: &RdmaLink<Card>, reads: Reads) -> ConnParam {
    let ([depth, credits], able) = (link.credits(), link.handle().capabilities);
    let greeting = Greeting {
        flags: (REGIONS * u8::from(able.has_regions())) | (ATOMICS * u8::from(able.atomics)),
        depth: (depth as u16).into(),
        credits: (credits as u16).into(),
        ..Greeting::bare(token, LaneKind::Packets)
    };
    ConnParam {
        private_data: greeting.as_bytes().to_vec(),
        reads,
        shares_receives: link.shares_receives(),
        is_patient: false,
    }
}

/// What the link runs on, if the peer's greeting makes sense. `reads` are the least of both sides'.
pub(super) fn agree(own: Capabilities, peer: Greeting, reads: Reads) -> Result<Agreement, Status> {
    let (peer_depth, credits) = (peer.depth.get().into(), peer.credits.get().into());
    if !DEPTHS.contains(&peer_depth) || !(2..=peer_depth).contains(&credits) {
        return Err(Status::internal("the RDMA peer's terms are malformed"));
    }
    let can_read = reads.outgoing > 0 && reads.incoming > 0;
    Ok(Agreement {
        peer_depth,
        credits,
        reads: reads.outgoing,
        regions: can_read && own.has_regions() && peer.flags & REGIONS != 0,
        atomics: own.atomics && peer.flags & ATOMICS != 0,
    })
}
