//! The messages of the hello, which rpc-core/WIRE.md describes.

use std::net::SocketAddr;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::transport::{failed, maybe_grpc};
use crate::types::{Status, Transport};

pub(super) const MAGIC: [u8; 8] = *b"RINGCALL";
const VERSION: u32 = 2;
const MAX_MESSAGE: usize = 16 << 10;

/// One side's limits. The lower of the two sides' holds, except for the keepalive time.
#[derive(Clone, Copy, Message)]
pub(crate) struct Parameters {
    #[prost(uint64, tag = "1")]
    pub(crate) message: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) metadata: u64,
    #[prost(uint64, tag = "3")]
    pub(crate) calls: u64,
    #[prost(uint64, tag = "4")]
    pub(crate) buffered: u64,
    #[prost(uint64, tag = "5")]
    pub(crate) keepalive_ms: u64,
}

/// From the client: a transport to try or, with none, the word that it took the last offer.
#[derive(Message)]
pub(super) struct Proposal {
    #[prost(message, required, tag = "1")]
    pub(super) parameters: Parameters,
    #[prost(string, optional, tag = "2")]
    pub(super) transport: Option<String>,
    #[prost(bytes = "vec", tag = "3")]
    pub(super) request: Vec<u8>,
    /// From a client whose address names no transport. If the server sees other addresses, calls
    /// must stay on the socket, or they would bypass whatever stands in between.
    #[prost(message, optional, tag = "4")]
    pub(super) addresses: Option<Addresses>,
    /// From a client that has other replicas: it wants the connection only while the server's
    /// health says that this service is serving.
    #[prost(string, optional, tag = "5")]
    pub(super) health_service: Option<String>,
}

impl Proposal {
    pub(super) fn new(transport: Transport, request: Vec<u8>, parameters: &Parameters) -> Self {
        Self {
            parameters: *parameters,
            transport: Some(transport.scheme().into()),
            request,
            ..Self::default()
        }
    }
}

/// The two ends of the hello's TCP socket, as one side sees them.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Addresses {
    #[prost(string, tag = "1")]
    client: String,
    #[prost(string, tag = "2")]
    server: String,
}

impl Addresses {
    pub(super) fn new(client: SocketAddr, server: SocketAddr) -> Self {
        // An IPv6 scope means something only on its own host.
        let text = |end: SocketAddr| SocketAddr::new(end.ip(), end.port()).to_string();
        Self {
            client: text(client),
            server: text(server),
        }
    }
}

/// From the server: an offer, or the reason for none.
#[derive(Message)]
pub(super) struct Answer {
    #[prost(message, required, tag = "1")]
    pub(super) parameters: Parameters,
    #[prost(string, optional, tag = "2")]
    pub(super) refusal: Option<String>,
    #[prost(bytes = "vec", tag = "3")]
    pub(super) reply: Vec<u8>,
    /// The server has no room for the connection on any transport.
    #[prost(bool, tag = "4")]
    pub(super) full: bool,
    /// One side has TLS and the other has not.
    #[prost(bool, tag = "5")]
    pub(super) mismatch: bool,
    /// The client's `health_service` is not serving.
    #[prost(bool, tag = "6")]
    pub(super) not_serving: bool,
}

impl Answer {
    /// Fails if the server refuses the whole connection, and not just one transport.
    pub(super) fn check(self) -> Result<Self, Status> {
        let reason = || printable(self.refusal());
        match (self.full, self.mismatch || self.not_serving) {
            (true, _) => Err(Status::resource_exhausted(reason())),
            (_, true) => Err(Status::unavailable(reason())),
            _ => Ok(self),
        }
    }
}

/// A peer's words, fit for a log or a terminal.
pub(super) fn printable(text: &str) -> String {
    text.escape_debug().to_string().replace("\\'", "'")
}

pub(super) fn encode(message: &impl Message) -> Vec<u8> {
    let body = message.encode_to_vec();
    let len = body.len() as u32;
    [
        &MAGIC[..],
        &VERSION.to_le_bytes(),
        &len.to_le_bytes(),
        &body,
    ]
    .concat()
}

pub(super) async fn write(
    socket: &mut (impl AsyncWrite + Unpin),
    message: &impl Message,
) -> Result<(), Status> {
    let sent = socket.write_all(&encode(message)).await;
    sent.and(socket.flush().await)
        .map_err(failed("send the hello"))
}

/// Reads one message and not a byte more. A peer of another version gives `FailedPrecondition`.
pub(super) async fn read<M: Message + Default>(
    socket: &mut (impl AsyncRead + Unpin),
) -> Result<M, Status> {
    let mut magic = [0; MAGIC.len()];
    let mut got = 0;
    // A stranger is turned away at its first wrong byte, however few it sends.
    while got < magic.len() {
        got += match socket.read(&mut magic[got..]).await.map_err(broken)? {
            0 => return Err(broken(std::io::ErrorKind::UnexpectedEof.into())),
            count => count,
        };
        if magic[..got] != MAGIC[..got] {
            let status = Status::unavailable(format!(
                "the peer does not speak ringcall: it sent \"{}\"",
                magic[..got].escape_ascii()
            ));
            // These start HTTP/2's first frame, and HTTP/1's refusal from a port that has both.
            let is_http = matches!(magic[0], 0 | b'H');
            return Err(if is_http { maybe_grpc(status) } else { status });
        }
    }
    let version = socket.read_u32_le().await.map_err(broken)?;
    if version != VERSION {
        return Err(Status::failed_precondition(format!(
            "the peer speaks ringcall's wire version {version}, and this side version {VERSION}; upgrade the older one"
        )));
    }
    let len = socket.read_u32_le().await.map_err(broken)? as usize;
    if len > MAX_MESSAGE {
        let problem = format!("the peer's hello is {len} bytes, and the limit is {MAX_MESSAGE}");
        return Err(Status::unavailable(problem));
    }
    let mut body = vec![0; len];
    socket.read_exact(&mut body).await.map_err(broken)?;
    M::decode(&*body).map_err(failed("decode the peer's hello"))
}

fn broken(error: std::io::Error) -> Status {
    // A client hears only here that the server has rejected its certificate.
    #[cfg(feature = "tls")]
    if let Some(status) = crate::transport::tls::explain(&error) {
        return status;
    }
    match error.kind() {
        std::io::ErrorKind::UnexpectedEof => {
            Status::unavailable("the peer closed the connection during the hello")
        }
        _ => failed("read the hello")(error),
    }
}
