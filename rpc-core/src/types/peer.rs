//! The other end of a connection.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::{Address, Connection, Shutdown, Status};
use crate::sys::timer::Clock;

/// What carries a connection's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Rings in memory that two processes on one host share.
    SharedMemory,
    /// A reliably connected RDMA queue pair.
    Rdma,
    /// A TCP socket, or another stream of bytes: the user's own, or gRPC's socket file.
    Tcp,
    /// A UCX endpoint, on the lanes that UCX chooses. Only an address that names it leads to it.
    Ucx,
}

impl Transport {
    pub(crate) const ALL: [Self; 4] = [Self::SharedMemory, Self::Rdma, Self::Tcp, Self::Ucx];

    /// Those that an address with no scheme may lead to, fastest first.
    pub(crate) const AUTOMATIC: [Self; 3] = [Self::SharedMemory, Self::Rdma, Self::Tcp];

    /// The scheme that names this transport in an address.
    pub const fn scheme(self) -> &'static str {
        match self {
            Self::SharedMemory => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Ucx => "ucx",
        }
    }

    pub(crate) fn from_scheme(scheme: &str) -> Option<Self> {
        let mut all = Self::ALL.into_iter();
        all.find(|transport| transport.scheme().eq_ignore_ascii_case(scheme))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SharedMemory => "shared memory",
            Self::Rdma => "RDMA",
            Self::Tcp => "TCP",
            Self::Ucx => "UCX",
        })
    }
}

/// A process on this host, as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its id, unless it is outside this PID namespace.
    pub pid: Option<i32>,
}

/// Who is at the other end of a connection, and how it is reached.
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) transport: Transport,
    pub(crate) passed_over: Vec<(Transport, String)>,
    pub(crate) details: Vec<(&'static str, String)>,
    pub(crate) remote_addr: Option<SocketAddr>,
    pub(crate) local_addr: Option<SocketAddr>,
    pub(crate) process: Option<Process>,
    pub(crate) grpc: bool,
    /// What the connection keeps time by.
    pub(crate) clock: Clock,
    /// On a client, the address that led here.
    pub(crate) dialled: Option<Arc<Address>>,
    /// On a server, its signal, and the connection as handlers see it.
    pub(crate) shutdown: Option<Shutdown>,
    pub(crate) connection: Option<Connection>,
    #[cfg(feature = "tls")]
    pub(crate) certificates: Option<super::Chain>,
}

impl Peer {
    /// A peer of which nothing else is known.
    pub(crate) fn new(transport: Transport) -> Self {
        Self {
            transport,
            passed_over: Vec::new(),
            details: Vec::new(),
            remote_addr: None,
            local_addr: None,
            process: None,
            grpc: false,
            clock: Clock::System,
            dialled: None,
            shutdown: None,
            connection: None,
            #[cfg(feature = "tls")]
            certificates: None,
        }
    }

    /// `reason` for the end of the connection, with the name of this peer.
    #[cold]
    pub(crate) fn lost(&self, reason: Status) -> Status {
        let name = (self.dialled.as_ref().map(|address| address.with_ip()))
            .or_else(|| Some(self.remote_addr?.to_string()))
            .or_else(|| Some(format!("process {}", self.process?.pid?)));
        let Some(name) = name else { return reason };
        let problem = format!("lost the connection to {name}: {}", reason.message());
        let status = Status::new(reason.code(), problem).with_source_of([&reason]);
        status.with_may_have_run(reason.may_have_run())
    }

    /// The transport that was chosen.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Whether the connection speaks gRPC, whose transport is TCP.
    pub fn is_grpc(&self) -> bool {
        self.grpc
    }

    /// On a client, the faster transports that were not chosen, each with the reason.
    pub fn passed_over(&self) -> &[(Transport, String)] {
        &self.passed_over
    }

    /// What the transport chose for this connection, as names and values for people to read:
    /// RDMA's device and path record, or UCX's lanes.
    pub fn details(&self) -> &[(&'static str, String)] {
        &self.details
    }

    /// The peer's end of the TCP socket that carried the hello. A socket file has none.
    pub fn remote_addr(&self) -> Option<SocketAddr> {
        self.remote_addr
    }

    /// This end of that socket.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// The peer's user and process, known over shared memory.
    pub fn process(&self) -> Option<Process> {
        self.process
    }

    /// The certificates that the peer showed in the hello's TLS handshake, its own first, whichever
    /// transport was then chosen. Its own has been verified; the others are only what it sent to
    /// help with that. A client shows them only to a server that has a
    /// [`client_ca_root`](crate::ServerTlsConfig::client_ca_root).
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> Option<&[rustls::pki_types::CertificateDer<'static>]> {
        Some(&self.certificates.as_ref()?.0)
    }
}
