//! Connects queue pairs through rdma_cm.
//!
//! The client's hello names its version of this transport. The server answers with an invitation:
//! a token, and the address of a listener on each of its devices. The client connects to one,
//! showing the token; each side states its credits and what its device can do; and one packet from
//! the client proves the path. Further lanes are connected with the same token, when first needed.

mod client;
mod devices;
mod listener;
mod messages;
mod routes;
mod server;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub(super) use client::Client;
pub(super) use devices::survey;
pub(super) use messages::Invitation;
pub(super) use server::Server;

use super::RdmaOptions;
use super::data_path::{LinkHandle, RdmaLink};
use super::verbs::{Card, Id};
use crate::transport::{Dial, Ends, Joining, Link, Offer};
use crate::types::Status;

/// Changes with the layout or the size of a packet, or of a message in this module.
const VERSION: u8 = 2;

/// Unless the transport `is_named` in the address, paths that have just timed out are not tried.
pub(crate) fn dial(options: &RdmaOptions, ends: Ends, is_named: bool) -> Result<Dial, Status> {
    let client = Client::new(options, ends, is_named)?;
    Ok(Dial {
        request: vec![VERSION],
        join: Box::new(move |reply| {
            joining(async move { client.join(&Invitation::decode(&reply)?).await })
        }),
    })
}

pub(crate) fn offer(options: &RdmaOptions, ends: Ends, request: &[u8]) -> Result<Offer, Status> {
    if request != [VERSION] {
        return Err(Status::unimplemented(format!(
            "the client does not speak version {VERSION} of the RDMA transport; build both ends \
             with the same release of ringcall"
        )));
    }
    let server = Server::new(options, ends)?;
    Ok(Offer {
        reply: server.invitation().encode(),
        join: joining(server.join()),
    })
}

fn joining(join: impl Future<Output = Result<RdmaLink<Card>, Status>> + Send + 'static) -> Joining {
    Box::pin(async { Ok(Box::new(join.await?) as Box<dyn Link>) })
}

/// Has the end of one lane's connection end the link. A peer's death flushes nothing from the
/// queues, so only rdma_cm tells of it.
fn tie(id: &Id, link: &Arc<LinkHandle<Card>>) {
    let link = Arc::downgrade(link);
    id.on_end(move |status| {
        link.upgrade()
            .into_iter()
            .for_each(|it| it.fail(status.clone()))
    });
}

/// A link-local address means nothing without an interface, so it takes that of the hello.
fn scoped(address: IpAddr, port: u16, ends: Ends) -> SocketAddr {
    let mut address = SocketAddr::new(address.to_canonical(), port);
    if let (SocketAddr::V6(address), SocketAddr::V6(hello)) = (&mut address, ends.local)
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(hello.scope_id());
    }
    address
}

fn timed_out(limit: Duration, peer: IpAddr) -> Status {
    Status::unavailable(format!(
        "no RDMA connection with {peer} within {limit:?}; check the path with `rping`, or raise \
         `RdmaOptions::connect_timeout`"
    ))
}

/// iWARP runs on TCP's ports, which rdma_cm knows nothing of when it chooses one. So set-up is
/// tried this often.
const PORT_TRIES: usize = 16;

fn is_port_taken(status: &Status) -> bool {
    use std::io::ErrorKind::{AddrInUse, AddrNotAvailable};
    let cause = std::error::Error::source(status).and_then(|it| it.downcast_ref());
    cause.is_some_and(|it: &std::io::Error| matches!(it.kind(), AddrInUse | AddrNotAvailable))
}
