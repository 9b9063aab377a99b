//! The connections that carry HTTP, and so have no hello.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::stream::Peek;
use super::{Accepted, Duplex, Parameters, Stream, message, open};
use crate::transport::{Ends, Options, failed};
use crate::types::{Address, Grpc, Peer, Place, Process, Status, Transport, unavailable};

/// What an HTTP/2 client starts with. A frame with its settings follows.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER: usize = 9;
const MAX_FRAME: usize = 16 << 10;
const SETTINGS_MAX_HEADER_LIST_SIZE: [u8; 2] = [0, 6];

/// A stream on which HTTP is about to begin.
pub(crate) struct Http {
    pub(crate) stream: Box<dyn Duplex>,
    pub(crate) peer: Peer,
    /// The limit on headers that an HTTP/2 client has announced, which h2 does not tell.
    pub(crate) header_limit: Option<u32>,
}

impl Http {
    pub(super) fn new(stream: Stream<impl Peek + 'static>) -> Self {
        let peer = Peer {
            grpc: true,
            ..stream.peer(Transport::Tcp)
        };
        Self {
            stream: stream.into_duplex(),
            peer,
            header_limit: None,
        }
    }

    pub(super) fn over_network(
        stream: Stream,
        ends: Ends,
        parameters: &Parameters,
    ) -> Result<Self, Status> {
        let keepalive = Duration::from_millis(parameters.keepalive_ms);
        keep_alive(stream.socket(), keepalive)?;
        let mut http = Self::new(stream);
        (http.peer.local_addr, http.peer.remote_addr) = (Some(ends.local), Some(ends.remote));
        Ok(http)
    }

    pub(super) fn over_file(stream: Stream<UnixStream>) -> Self {
        let credentials = stream.socket().peer_cred().ok();
        let mut http = Self::new(stream);
        http.peer.process = credentials.map(|credentials| Process {
            uid: credentials.uid(),
            gid: credentials.gid(),
            pid: credentials.pid().filter(|pid| *pid != 0),
        });
        http
    }

    /// Connects to a gRPC server.
    pub(crate) async fn connect(
        address: &Address,
        parameters: &Parameters,
        options: &Options,
    ) -> Result<Self, Status> {
        let problem = match (address.grpc, options.has_tls()) {
            (Some(Grpc::Https), false) => Some("https:// needs a tls_config, of the feature `tls`"),
            (Some(Grpc::Http), true) => {
                Some("http:// is not encrypted; with a tls_config, write https://")
            }
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(Status::invalid_argument(problem));
        }
        let options = &Options {
            http2: true,
            ..options.clone()
        };
        let mut http = match (&options.connector, &address.place) {
            (Some(connector), _) => Self::new(connector.open(address, options).await?),
            (None, Place::File(path)) => {
                let socket = UnixStream::connect(path).await.map_err(unavailable)?;
                Self::over_file(Stream::connect(socket, &address.place, options).await?)
            }
            (None, Place::Network(_)) => {
                let (socket, ends) = open(address).await?;
                let stream = Stream::connect(socket, &address.place, options).await?;
                Self::over_network(stream, ends, parameters)?
            }
        };
        http.peer.dialled = Some(address.clone().into());
        Ok(http)
    }

    /// Reads what shows the version of a new client, and puts it back.
    pub(super) async fn accept(mut self, options: &Options) -> Result<Accepted, Status> {
        let mut start = Vec::new();
        let is_http2 = loop {
            let compared = start.len().min(PREFACE.len());
            if start[..compared] != PREFACE[..compared] {
                break false;
            }
            if let Some(settings) = first_frame(&start[compared..]) {
                let (settings, _) = settings.as_chunks::<6>();
                let limit = (settings.iter()).rfind(|it| it[..2] == SETTINGS_MAX_HEADER_LIST_SIZE);
                self.header_limit = limit.map(|&[_, _, value @ ..]| u32::from_be_bytes(value));
                break true;
            }
            start.reserve(256);
            let read = self.stream.read_buf(&mut start).await;
            if read.map_err(failed("read the start of HTTP"))? == 0 {
                return Err(Status::unavailable("the client hung up before HTTP began"));
            }
        };
        self.stream = Box::new(Replay {
            start: start.into(),
            socket: self.stream,
        });
        match (is_http2, options.http1) {
            (true, _) => Ok(Accepted::Http2(self)),
            #[cfg(feature = "http")]
            (false, true) => Ok(Accepted::Http1(self)),
            _ => Err(Status::unavailable(
                "the client does not speak HTTP/2; for HTTP/1, give the server an http_service",
            )),
        }
    }
}

/// The payload of the frame that `bytes` start with, once it has come. One that is too long is
/// left for h2 to refuse.
fn first_frame(bytes: &[u8]) -> Option<&[u8]> {
    let (&[high, middle, low, ..], rest) = bytes.split_first_chunk::<FRAME_HEADER>()?;
    match u32::from_be_bytes([0, high, middle, low]) as usize {
        len @ ..=MAX_FRAME => rest.get(..len),
        _ => Some(&[]),
    }
}

impl<S: Peek> Stream<S> {
    /// Whether a new client is about to speak HTTP, to a server that takes it.
    pub(super) async fn is_http(&mut self, options: &Options) -> bool {
        let starts_http = |byte: u8| match options.http1 {
            true => byte.is_ascii_uppercase() && byte != message::MAGIC[0],
            false => byte == PREFACE[0],
        };
        options.http2
            && match self {
                Self::Plain(socket) => socket
                    .next_byte()
                    .await
                    .is_ok_and(|first| first.is_some_and(starts_http)),
                #[cfg(feature = "tls")]
                Self::Tls(stream) => match stream.get_ref().1.alpn_protocol() {
                    Some(protocol) => protocol != crate::transport::tls::RINGCALL,
                    // Many HTTP/1 clients name no protocol.
                    None => options.http1,
                },
            }
    }
}

/// A socket that first gives again what has been read from it.
struct Replay {
    start: Bytes,
    socket: Box<dyn Duplex>,
}

impl AsyncRead for Replay {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.start.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, buffer);
        }
        let count = self.start.len().min(buffer.remaining());
        buffer.put_slice(&self.start[..count]);
        self.start.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl tokio::io::AsyncWrite for Replay {
    write_to_socket!();
}

/// Defines the methods of `AsyncWrite` for a wrapper that has a `socket` field.
macro_rules! write_to_socket {
    () => {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.socket).poll_write(cx, bytes)
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            slices: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
        }

        fn is_write_vectored(&self) -> bool {
            self.socket.is_write_vectored()
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.socket).poll_flush(cx)
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.socket).poll_shutdown(cx)
        }
    };
}

pub(crate) use write_to_socket;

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
