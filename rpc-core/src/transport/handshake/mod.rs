//! The hello: agrees on a version, limits and a transport, and moves the connection there.
//!
//! The client proposes transports one at a time, fastest first. The server refuses each or makes
//! an offer, and the client either confirms that it has taken the offer or proposes the next.

pub(super) mod client;
#[cfg(feature = "grpc")]
mod http2;
mod message;
pub(super) mod server;
mod stream;

use std::time::Duration;

pub(crate) use client::connect;
#[cfg(feature = "grpc")]
pub(crate) use http2::Http2;
pub(crate) use message::Terms;
pub(crate) use server::{Accepted, accept, refuse};
pub(crate) use stream::Lifeline;
#[cfg(all(test, feature = "tls"))]
pub(super) use stream::Peek;
pub(super) use stream::{Duplex, Stream};
use tokio::net::TcpStream;

use super::{Ends, Link, failed, tcp};
use crate::protocol::Limits;
use crate::types::{Address, Peer, Status, Transport};

/// A connection that is ready for calls.
pub(crate) struct Established {
    pub(crate) link: Box<dyn Link>,
    pub(crate) lifeline: Option<Lifeline>,
    pub(crate) peer: Peer,
    pub(crate) limits: Limits,
    pub(crate) keepalive: Duration,
    pub(crate) peer_keepalive: Duration,
}

/// What the proposals and answers came to.
pub(super) struct Agreed {
    transport: Transport,
    /// The transport's link, unless the socket itself is to carry the calls.
    pub(super) link: Option<Box<dyn Link>>,
    pub(super) theirs: Terms,
    pub(super) passed_over: Vec<(Transport, String)>,
}

impl Established {
    fn over_network(
        stream: Stream,
        ends: Ends,
        agreed: Agreed,
        terms: &Terms,
    ) -> Result<Self, Status> {
        let peer = Peer {
            passed_over: agreed.passed_over,
            local_addr: Some(ends.local),
            remote_addr: Some(ends.remote),
            ..stream.peer(agreed.transport)
        };
        let (link, lifeline) = match agreed.link {
            None => (tcp::link(stream)?, None),
            // Its own socket ends with the peer.
            Some(link) if peer.transport == Transport::SharedMemory => (link, None),
            Some(link) => (link, Some(Lifeline(stream))),
        };
        Ok(Self {
            lifeline,
            ..Self::new(link, peer, [terms, &agreed.theirs])
        })
    }

    pub(super) fn new(link: Box<dyn Link>, peer: Peer, [own, theirs]: [&Terms; 2]) -> Self {
        let least = |limit: fn(&Terms) -> u64| {
            usize::try_from(limit(own).min(limit(theirs))).unwrap_or(usize::MAX)
        };
        let keepalive = |terms: &Terms| Duration::from_millis(terms.keepalive_ms.max(100));
        Self {
            peer: Peer {
                process: link.process(),
                details: link.details(),
                ..peer
            },
            link,
            lifeline: None,
            limits: Limits {
                message: least(|terms| terms.message),
                metadata: least(|terms| terms.metadata).max(4096),
                calls: least(|terms| terms.calls).clamp(1, u32::MAX as usize),
                buffered: least(|terms| terms.buffered),
            },
            keepalive: keepalive(own),
            peer_keepalive: keepalive(theirs),
        }
    }
}

/// Connects to the IP address that `address` has been resolved to.
async fn open(address: &Address) -> Result<(TcpStream, Ends), Status> {
    let ip = address.socket_addr().expect("a channel resolves names");
    let socket = TcpStream::connect(ip).await;
    let socket = socket.map_err(|error| Status::unavailable(error.to_string()))?;
    let ends = prepare(&socket)?;
    Ok((socket, ends))
}

fn prepare(socket: &TcpStream) -> Result<Ends, Status> {
    let ends = || {
        socket.set_nodelay(true)?;
        // A dual-stack listener reports IPv4 peers as mapped addresses, which RDMA cannot route.
        let plain = |end: std::net::SocketAddr| match end.ip().to_canonical() {
            ip if ip.is_ipv4() => (ip, end.port()).into(),
            _ => end,
        };
        std::io::Result::Ok(Ends {
            local: plain(socket.local_addr()?),
            remote: plain(socket.peer_addr()?),
        })
    };
    ends().map_err(failed("set up the socket"))
}
