//! The stream that a hello runs on: a socket, inside TLS where that is configured.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::message::{self, Answer};
use crate::sys::timer::Clock;
use crate::transport::{Options, failed};
use crate::types::{Peer, Place, Status, Transport};

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// A stream of bytes in both directions.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A socket whose next byte can be looked at without taking it.
pub(in crate::transport) trait Peek: Duplex {
    /// What a connection over it keeps time by.
    const CLOCK: Clock = Clock::System;

    /// Waits for the next byte. There is none if the peer has closed.
    fn next_byte(&mut self) -> impl Future<Output = io::Result<Option<u8>>> + Send;

    /// Writes to a new socket that is about to close, without waiting for anything. If this fails,
    /// the client sees the socket close.
    fn write_last(&mut self, bytes: &[u8]);
}

macro_rules! impl_peek {
    ($($socket:ty),*) => {$(
        impl Peek for $socket {
            async fn next_byte(&mut self) -> io::Result<Option<u8>> {
                let mut byte = [0];
                let peek = || Ok(rustix::net::recv(&*self, &mut byte, RecvFlags::PEEK)?.0);
                let count = self.async_io(Interest::READABLE, peek).await?;
                Ok((count > 0).then_some(byte[0]))
            }

            fn write_last(&mut self, bytes: &[u8]) {
                let _ = rustix::net::send(self, bytes, SendFlags::NOSIGNAL);
            }
        }
    )*};
}

impl_peek!(TcpStream, UnixStream);

pub(in crate::transport) enum Stream<S = TcpStream> {
    Plain(S),
    #[cfg(feature = "tls")]
    Tls(Box<tokio_rustls::TlsStream<S>>),
}

impl<S: Peek> Stream<S> {
    /// A server's end, after any handshake. Not a byte of what the client sends in the stream has
    /// been taken, so the stream can still go to another protocol.
    pub(super) async fn accept(mut socket: S, options: &Options) -> Result<Self, Status> {
        let first = socket.next_byte().await;
        let first = first.map_err(failed("read the hello"))?;
        let refusal = match (first, options.has_tls()) {
            (Some(TLS_HANDSHAKE), false) => {
                "the client uses TLS and the server does not; give the server a tls_config"
            }
            (Some(first), true) if first != TLS_HANDSHAKE => {
                "the server requires TLS and the client sent plain text; give the client a tls_config"
            }
            _ => {
                #[cfg(feature = "tls")]
                if let Some(tls) = &options.tls {
                    return Ok(Self::Tls(tls.accept(socket, options).await?.into()));
                }
                return Ok(Self::Plain(socket));
            }
        };
        let answer = Answer {
            refusal: Some(refusal.into()),
            mismatch: true,
            ..Answer::default()
        };
        socket.write_last(&message::encode(&answer));
        Err(Status::unavailable(refusal))
    }

    /// A client's end, after any handshake.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(super) async fn connect(socket: S, to: &Place, options: &Options) -> Result<Self, Status> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &options.tls {
            let mut handshake = tls.greet(socket, to, options.http2).await?;
            if let Some(socket) = handshake.socket()
                && socket.next_byte().await.ok() == Some(Some(message::MAGIC[0]))
            {
                // Anyone could have sent this, so all it decides is the wording of the error.
                message::read::<Answer>(socket).await?.check()?;
                return Err(Status::unavailable("the server answered TLS in plain text"));
            }
            return Ok(Self::Tls(handshake.finish().await?.into()));
        }
        Ok(Self::Plain(socket))
    }

    pub(super) fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Plain(socket) => socket,
            #[cfg(feature = "tls")]
            Self::Tls(stream) => stream,
        }
    }

    /// Fails if the stream is not fit for a hello.
    pub(super) fn check_for_hello(&self) -> Result<(), Status> {
        match self {
            Self::Plain(_) => Ok(()),
            #[cfg(feature = "tls")]
            Self::Tls(stream) => crate::transport::tls::check_version(stream),
        }
    }

    /// The error of a client's hello, marked if TLS has shown that the server may speak gRPC.
    pub(super) fn explain(&self, error: Status) -> Status {
        match self {
            #[cfg(feature = "tls")]
            Self::Tls(stream) if stream.get_ref().1.alpn_protocol().is_none() => {
                crate::transport::maybe_grpc(error)
            }
            _ => error,
        }
    }

    pub(super) fn into_duplex(self) -> Box<dyn Duplex>
    where
        S: 'static,
    {
        match self {
            Self::Plain(socket) => Box::new(socket),
            #[cfg(feature = "tls")]
            Self::Tls(stream) => stream,
        }
    }

    /// What the stream knows of the other end.
    pub(super) fn peer(&self, transport: Transport) -> Peer {
        Peer {
            #[cfg(feature = "tls")]
            certificates: match self {
                Self::Plain(_) => None,
                Self::Tls(stream) => crate::transport::tls::peer_chain(stream),
            },
            clock: S::CLOCK,
            ..Peer::new(transport)
        }
    }

    pub(super) fn socket(&self) -> &S {
        match self {
            Self::Plain(socket) => socket,
            #[cfg(feature = "tls")]
            Self::Tls(stream) => stream.get_ref().0,
        }
    }

    /// The bare socket. Whatever TLS has read ahead is lost.
    pub(super) fn into_socket(self) -> S {
        match self {
            Self::Plain(socket) => socket,
            #[cfg(feature = "tls")]
            Self::Tls(stream) => crate::transport::tls::split(*stream).0,
        }
    }
}

/// The hello's stream, kept open beside a link that cannot tell by itself that its peer has died.
pub(crate) struct ControlSocket(pub(in crate::transport) Stream);

impl ControlSocket {
    /// Ready once the peer has gone.
    pub(crate) fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // No data follows the hello, so whatever a read yields is the end. TLS keeps its own
        // records, such as session tickets, to itself.
        let read = Pin::new(self.0.io()).poll_read(cx, &mut ReadBuf::new(&mut [0]));
        read.map(drop)
    }
}
