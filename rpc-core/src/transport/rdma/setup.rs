//! Connects two queue pairs through rdma_cm.
//!
//! The client's hello names its version of this transport. The server listens on a new port, and
//! answers with an [`Invitation`]. The client connects there, showing the token; each side states
//! how many receives it has posted and what its device can do; and one packet from the client
//! proves the path.

use std::future::poll_fn;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use zerocopy::little_endian::{U16, U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::RdmaOptions;
use super::data_path::{Agreement, Nic, RdmaLink};
use super::options::DEPTHS;
pub(super) use super::verbs::survey;
use super::verbs::{ConnParam, Event, Id, QueuePair, Reservation};
use crate::transport::{Dial, Ends, Joining, Link, Offer};
use crate::types::Status;

/// Changes with the layout or the size of a packet, or of anything in this file.
const VERSION: u8 = 1;

/// Where the server waits for this one client.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Invitation {
    /// An IPv4 address is mapped into IPv6.
    pub(super) address: [u8; 16],
    pub(super) port: U16,
    pub(super) token: U128,
}

/// The private data of both the connection request and its acceptance.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Greeting {
    token: U128,
    receive_depth: U32,
    /// 1 if the device has atomics that are atomic against its host's CPU.
    atomics: u8,
}

pub(crate) fn dial(options: &RdmaOptions, ends: Ends) -> Result<Dial, Status> {
    let client = Client::new(options, ends)?;
    Ok(Dial {
        request: vec![VERSION],
        join: Box::new(move |reply| {
            joining(async move {
                let invitation = Invitation::read_from_bytes(&reply)
                    .map_err(|_| Status::internal("the server's RDMA offer is malformed"))?;
                client.join(invitation).await
            })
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
    let listener = Listener::new(options, ends)?;
    Ok(Offer {
        reply: listener.invitation.as_bytes().to_vec(),
        join: joining(listener.join()),
    })
}

fn joining(
    join: impl Future<Output = Result<RdmaLink<QueuePair>, Status>> + Send + 'static,
) -> Joining {
    Box::pin(async { Ok(Box::new(join.await?) as Box<dyn Link>) })
}

pub(super) struct Client {
    id: Id,
    options: RdmaOptions,
    ends: Ends,
}

impl Client {
    /// Fails at once on a host with no device, before the server is troubled.
    pub(super) fn new(options: &RdmaOptions, ends: Ends) -> Result<Self, Status> {
        let id = Id::new()?;
        if let Some(address) = options.local_address {
            id.bind(scoped(address, 0, ends))?;
        }
        id.configure(options)?;
        let options = options.clone();
        Ok(Self { id, options, ends })
    }

    pub(super) async fn join(self, invitation: Invitation) -> Result<RdmaLink<QueuePair>, Status> {
        let Self { id, options, ends } = self;
        let address = Ipv6Addr::from(invitation.address).into();
        let server = scoped(address, invitation.port.get(), ends);
        within(options.connect_timeout, server.ip(), async {
            id.resolve(server).await?;
            let reserved = Reservation::new(&id, &options)?;
            let mut link = RdmaLink::new(QueuePair::new(id, reserved, &options)?)?;
            let asked = param(link.nic(), invitation.token);
            let accepted = link.nic().id().connect(&asked).await?;
            let greeting = greeting(&accepted, invitation.token).ok_or_else(|| {
                Status::internal("the server accepted the RDMA connection on malformed terms")
            })?;
            link.start(agree(link.nic(), &greeting, &accepted));
            link.probe();
            poll_fn(|cx| link.poll_proven(cx)).await?;
            Ok(link)
        })
        .await
    }
}

pub(super) struct Listener {
    pub(super) invitation: Invitation,
    id: Id,
    /// It is made before the offer, so that the hello can tell the client of a low memlock limit.
    reserved: Reservation,
    options: RdmaOptions,
    client: IpAddr,
}

impl Listener {
    pub(super) fn new(options: &RdmaOptions, ends: Ends) -> Result<Self, Status> {
        let address = options.local_address.unwrap_or(ends.local.ip());
        let id = Id::new()?;
        let port = id.bind(scoped(address, 0, ends))?;
        id.configure(options)?;
        id.listen()?;
        let mut token = U128::ZERO;
        getrandom::fill(token.as_mut_bytes())
            .map_err(|error| Status::internal(format!("cannot draw a token: {error}")))?;
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Ok(Self {
            invitation: Invitation {
                address: address.octets(),
                port: port.into(),
                token,
            },
            reserved: Reservation::new(&id, options)?,
            id,
            options: options.clone(),
            client: ends.remote.ip(),
        })
    }

    pub(super) async fn join(self) -> Result<RdmaLink<QueuePair>, Status> {
        let (listener, options, token) = (self.id, self.options, self.invitation.token);
        within(options.connect_timeout, self.client, async {
            let (id, asked, greeting) = loop {
                if let Event::Request(id, asked) = listener.event().await? {
                    match greeting(&asked, token) {
                        Some(greeting) => break (id, asked, greeting),
                        None => id.reject(),
                    }
                }
            };
            // The token is spent, and from here on the event channel is the connection's alone.
            drop(listener);
            id.configure(&options)?;
            let mut link = RdmaLink::new(QueuePair::new(id, self.reserved, &options)?)?;
            link.start(agree(link.nic(), &greeting, &asked));
            let mut accepted = param(link.nic(), token);
            accepted.reads = accepted.reads.min(asked.reads);
            link.nic().id().accept(&accepted)?;
            poll_fn(|cx| link.poll_proven(cx)).await?;
            Ok(link)
        })
        .await
    }
}

fn param(queue_pair: &QueuePair, token: U128) -> ConnParam {
    let greeting = Greeting {
        token,
        receive_depth: queue_pair.limits().receive_depth.into(),
        atomics: queue_pair.has_atomics().into(),
    };
    ConnParam {
        private_data: greeting.as_bytes().to_vec(),
        reads: queue_pair.reads(),
    }
}

/// The peer's greeting, if it has the token and makes sense.
fn greeting(param: &ConnParam, token: U128) -> Option<Greeting> {
    let (greeting, _padding) = Greeting::read_from_prefix(&param.private_data).ok()?;
    let depth = greeting.receive_depth.get();
    (greeting.token.get() == token.get() && DEPTHS.contains(&depth)).then_some(greeting)
}

fn agree(queue_pair: &QueuePair, peer: &Greeting, param: &ConnParam) -> Agreement {
    let reads = queue_pair.reads().min(param.reads);
    Agreement {
        peer_depth: peer.receive_depth.get(),
        reads: reads.outgoing,
        memory_windows: queue_pair.has_memory_windows() && reads.incoming > 0,
        atomics: queue_pair.has_atomics() && peer.atomics == 1,
    }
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

async fn within<T>(
    limit: Duration,
    peer: IpAddr,
    set_up: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    crate::sys::timer::timeout(limit, set_up)
        .await
        .ok_or_else(|| {
            Status::unavailable(format!(
                "no RDMA connection with {peer} within {limit:?}; check the path with `rping`, or \
             raise `RdmaOptions::connect_timeout`"
            ))
        })?
}
