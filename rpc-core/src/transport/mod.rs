//! Moves packets. Each transport is one [`Link`], and a pair of functions that set it up.

#[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
mod bulk;
#[cfg(any(fuzzing, test))]
#[path = "../../testing/fuzz/mod.rs"]
pub mod fuzz;
mod handshake;
mod link;
mod listener;
pub(crate) mod rdma;
mod shm;
mod tcp;
#[cfg(feature = "tls")]
pub(crate) mod tls;
#[cfg_attr(not(feature = "ucx"), path = "ucx/not_built.rs")]
mod ucx;

pub(crate) use handshake::{
    Accepted, Companion, Connector, Duplex, Established, Parameters, accept, connect, refuse,
};
#[cfg(feature = "grpc")]
pub(crate) use handshake::{Http, write_to_socket};
pub(crate) use link::{Dial, Ends, Joining, Link, LinkEvent, Offer, Sign};
pub(crate) use listener::{Listener, Socket};
pub(crate) use tcp::Pump;

use crate::sys::timer::Clock;
use crate::types::{Status, Transport};

/// The settings of each transport.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) rdma: rdma::RdmaOptions,
    /// Pools that every shared-memory peer may read.
    pub(crate) shared_pools: Vec<crate::memory::Pool>,
    /// Whether to use in place what any shared-memory peer lends.
    pub(crate) trust_shared_memory: bool,
    /// Whether a server takes HTTP/2 too, or a client speaks it instead.
    #[cfg(any(feature = "grpc", feature = "tls"))]
    pub(crate) http2: bool,
    /// Whether a server takes HTTP/1 too.
    #[cfg(any(feature = "grpc", feature = "tls"))]
    pub(crate) http1: bool,
    /// A client wants a connection only while its server's health has this service serving.
    pub(crate) health_service: Option<String>,
    pub(crate) connector: Option<Connector>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<tls::Tls>,
}

impl Options {
    /// What a client keeps time by.
    pub(crate) fn clock(&self) -> Clock {
        match self.connector {
            Some(_) => Clock::Tokio,
            None => Clock::System,
        }
    }

    pub(crate) fn has_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Fails if TLS rules `transport` out.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    fn permit(&self, transport: Transport) -> Result<(), Status> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.permit(transport);
        }
        Ok(())
    }
}

/// Turns an error of the system into the status that says what it stopped.
fn failed<E: std::error::Error + Send + Sync + 'static>(
    what: &'static str,
) -> impl Fn(E) -> Status {
    move |error| Status::unavailable(format!("cannot {what}: {error}")).with_source(error)
}

fn peer_closed() -> Status {
    Status::unavailable("the peer closed the connection")
}

/// The source of an error in connecting that calls for more than another try.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the server may speak only gRPC")]
    MaybeGrpc,
    #[error("the server is not serving, by its health")]
    NotServing,
}

impl Refusal {
    pub(crate) fn caused(&self, status: &Status) -> bool {
        let source = std::error::Error::source(status);
        source.and_then(|source| source.downcast_ref()) == Some(self)
    }
}

fn maybe_grpc(status: Status) -> Status {
    status.with_source(Refusal::MaybeGrpc)
}

pub(crate) fn not_serving() -> Status {
    Status::unavailable(Refusal::NotServing.to_string()).with_source(Refusal::NotServing)
}
