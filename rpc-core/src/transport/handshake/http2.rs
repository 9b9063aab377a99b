//! The connections that carry gRPC, and so have no hello.

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use super::stream::Peek;
use super::{Duplex, Parameters, Stream, open};
use crate::transport::{Ends, Options, failed};
use crate::types::{Address, Grpc, Peer, Status, Transport};

/// The first byte of an HTTP/2 client's preface.
const PREFACE: u8 = b'P';

/// HTTP/2's name in a TLS handshake (ALPN).
#[cfg(feature = "tls")]
const PROTOCOL: &[u8] = b"h2";

/// A stream on which HTTP/2 is about to begin.
pub(crate) struct Http2 {
    pub(crate) stream: Box<dyn Duplex>,
    pub(crate) peer: Peer,
}

impl Http2 {
    pub(super) fn new(stream: Stream, ends: Ends, parameters: &Parameters) -> Result<Self, Status> {
        let peer = Peer {
            local_addr: Some(ends.local),
            remote_addr: Some(ends.remote),
            grpc: true,
            ..stream.peer(Transport::Tcp)
        };
        keep_alive(
            stream.socket(),
            Duration::from_millis(parameters.keepalive_ms),
        )?;
        let stream: Box<dyn Duplex> = match stream {
            Stream::Plain(socket) => Box::new(socket),
            #[cfg(feature = "tls")]
            Stream::Tls(stream) => stream,
        };
        Ok(Self { stream, peer })
    }

    /// Connects to a gRPC server.
    pub(crate) async fn connect(
        address: &Address,
        parameters: &Parameters,
        options: &Options,
    ) -> Result<Self, Status> {
        let problem = match (address.grpc == Some(Grpc::Https), options.has_tls()) {
            (true, false) => Some("https:// needs a tls_config, of the feature `tls`"),
            (false, true) => Some("http:// is not encrypted; with a tls_config, write https://"),
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(Status::invalid_argument(problem));
        }
        let (socket, ends) = open(address).await?;
        let mut options = options.clone();
        options.use_grpc();
        let stream = Stream::connect(socket, &address.place, &options).await?;
        Self::new(stream, ends, parameters)
    }
}

impl Options {
    /// Has a server take gRPC as well, or a client speak it alone.
    pub(crate) fn use_grpc(&mut self) {
        self.grpc = true;
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            tls.offer(PROTOCOL);
        }
    }
}

impl Stream {
    /// Whether a new client is about to speak HTTP/2.
    pub(super) async fn is_http2(&self) -> bool {
        match self {
            Self::Plain(socket) => socket.next_byte().await.ok() == Some(Some(PREFACE)),
            #[cfg(feature = "tls")]
            Self::Tls(stream) => stream.get_ref().1.alpn_protocol() == Some(PROTOCOL),
        }
    }
}

/// Has the kernel find a host that is cut off. Unlike HTTP/2's pings, it offends no gRPC server.
fn keep_alive(socket: &TcpStream, limit: Duration) -> Result<(), Status> {
    // The kernel counts probes in whole seconds, up to 32,767.
    let limit = limit.clamp(Duration::from_secs(2), Duration::from_secs(32_767));
    let pause = (limit / 4).max(Duration::from_secs(1));
    let probes = TcpKeepalive::new().with_time(pause).with_interval(pause);
    let socket = SockRef::from(socket);
    (socket.set_tcp_keepalive(&probes))
        .and_then(|()| socket.set_tcp_user_timeout(Some(limit - pause)))
        .map_err(failed("set up the socket"))
}
