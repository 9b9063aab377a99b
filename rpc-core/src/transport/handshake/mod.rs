//! The hello: agrees on a version, limits and a transport, and moves the connection there.
//!
//! The client proposes transports one at a time, fastest first. The server refuses each or makes
//! an offer, and the client either confirms that it has taken the offer or proposes the next.

pub(super) mod client;
mod custom;
#[cfg(feature = "grpc")]
mod http;
mod message;
pub(super) mod server;
mod stream;

use std::time::Duration;

#[cfg(feature = "grpc")]
pub(crate) use self::http::{Http, write_to_socket};
pub(crate) use client::connect;
pub(crate) use custom::Connector;
pub(crate) use message::Parameters;
pub(crate) use server::{Accepted, accept, refuse};
#[cfg(all(test, feature = "tls"))]
pub(super) use stream::Peek;
pub(super) use stream::Stream;
pub(crate) use stream::{ControlSocket, Duplex};
use tokio::net::TcpStream;

use super::{Ends, Link, failed, tcp};
use crate::protocol::Limits;
use crate::types::{Address, Peer, Status, Transport, unavailable};

/// A connection that is ready for calls.
pub(crate) struct Established {
    pub(crate) link: Box<dyn Link>,
    pub(crate) companion: Option<Companion>,
    pub(crate) peer: Peer,
    pub(crate) limits: Limits,
    pub(crate) keepalive: Duration,
    pub(crate) peer_keepalive: Duration,
}

/// What a link needs its connection's task to look after.
pub(crate) enum Companion {
    ControlSocket(ControlSocket),
    Pump(Box<tcp::Pump>),
}

/// What the proposals and answers came to.
pub(super) struct Agreed {
    transport: Transport,
    /// The transport's link, unless the socket itself is to carry the calls.
    pub(super) link: Option<Box<dyn Link>>,
    pub(super) theirs: Parameters,
    pub(super) passed_over: Vec<(Transport, String)>,
    /// On a server, the service whose health the client follows.
    health_service: Option<String>,
}

impl Established {
    fn over_network(
        stream: Stream,
        ends: Ends,
        agreed: Agreed,
        parameters: &Parameters,
    ) -> Result<Self, Status> {
        let peer = Peer {
            passed_over: agreed.passed_over,
            local_addr: Some(ends.local),
            remote_addr: Some(ends.remote),
            ..stream.peer(agreed.transport)
        };
        let (link, companion) = match agreed.link {
            None => (tcp::link(stream)?, None),
            // Its own socket ends with the peer.
            Some(link) if peer.transport == Transport::SharedMemory => (link, None),
            Some(link) => (link, Some(Companion::ControlSocket(ControlSocket(stream)))),
        };
        Ok(Self {
            companion,
            ..Self::new(link, peer, [parameters, &agreed.theirs])
        })
    }

    pub(in crate::transport) fn new(
        link: Box<dyn Link>,
        peer: Peer,
        [own, theirs]: [&Parameters; 2],
    ) -> Self {
        let least = |limit: fn(&Parameters) -> u64| {
            usize::try_from(limit(own).min(limit(theirs))).unwrap_or(usize::MAX)
        };
        let keepalive =
            |parameters: &Parameters| Duration::from_millis(parameters.keepalive_ms.max(100));
        Self {
            peer: Peer {
                process: link.process(),
                details: link.details(),
                ..peer
            },
            link,
            companion: None,
            limits: Limits {
                message: least(|parameters| parameters.message),
                metadata: least(|parameters| parameters.metadata).max(4096),
                calls: least(|parameters| parameters.calls).clamp(1, u32::MAX as usize),
                buffered: least(|parameters| parameters.buffered),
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
    let socket = socket.map_err(unavailable)?;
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
