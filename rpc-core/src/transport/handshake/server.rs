//! The server's side of the hello.

use std::pin::pin;

use tokio::net::{TcpStream, UnixStream};

use super::message::{self, Addresses, Answer, Parameters, Proposal};
use super::stream::Peek;
use super::{Agreed, Duplex, Established, Stream, custom, prepare};
use crate::transport::shm::{self, SocketKind, Verifier};
use crate::transport::{Ends, Joining, Link, Offer, Options, Socket, rdma, ucx};
use crate::types::{Code, Status, Transport};

/// More proposals than any client has transports.
const MAX_PROPOSALS: usize = 16;

/// What a new client turned out to be.
pub(crate) enum Accepted {
    /// With the service whose health the client follows.
    Ringcall(Established, Option<String>),
    #[cfg(feature = "grpc")]
    Http2(super::Http),
    #[cfg(feature = "http")]
    Http1(super::Http),
}

/// Whether a service is fit for calls.
pub(crate) type Serves<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Runs the hello with a new client. With `only`, that transport is offered, and without it
/// those that a bare address may lead to.
pub(crate) async fn accept(
    socket: Socket,
    only: Option<Transport>,
    parameters: &Parameters,
    options: &Options,
    serves: Serves<'_>,
) -> Result<Accepted, Status> {
    match socket {
        Socket::Network(socket) => over_network(socket, only, parameters, options, serves).await,
        Socket::Custom(stream) => custom::accept(stream, parameters, options, serves).await,
        Socket::File(socket) => over_file(socket, parameters, options, serves).await,
    }
}

async fn over_file(
    socket: UnixStream,
    parameters: &Parameters,
    options: &Options,
    serves: Serves<'_>,
) -> Result<Accepted, Status> {
    let mut stream = Stream::accept(socket, options).await?;
    #[cfg(feature = "grpc")]
    if stream.is_http(options).await {
        return super::Http::over_file(stream).accept(options).await;
    }
    stream.check_for_hello()?;
    let proposal = first_proposal(&mut stream.io(), serves).await?;
    if proposal.transport() == Transport::Tcp.scheme() {
        // The client has a connector, whose stream is to carry the calls.
        answer(&mut stream.io(), parameters, Ok(&[])).await?;
        let established = Established::over_stream(stream, [parameters, &proposal.parameters]);
        return Ok(Accepted::Ringcall(established, proposal.health_service));
    }
    let claim = choose(&proposal, Some(Transport::SharedMemory)).and_then(|_| {
        let verifier = Verifier::new(options)?;
        verifier.verify(&proposal.request, stream.socket(), SocketKind::File)?;
        Ok(verifier.claim())
    });
    answer(&mut stream.io(), parameters, claim.as_deref()).await?;
    claim?;
    if options.has_tls() {
        // The client's word that its TLS has finished reading from the socket.
        message::read::<Proposal>(&mut stream.io()).await?;
    }
    let peer = stream.peer(Transport::SharedMemory);
    let link = shm::share(stream.into_socket(), options.clone()).await?;
    let established = Established::new(link, peer, [parameters, &proposal.parameters]);
    Ok(Accepted::Ringcall(established, proposal.health_service))
}

/// Tells a new client that the server has no room for it, without waiting for anything.
pub(crate) fn refuse(socket: Socket, reason: String) {
    let answer = message::encode(&Answer {
        refusal: Some(reason),
        full: true,
        ..Answer::default()
    });
    match socket {
        Socket::Network(mut socket) => socket.write_last(&answer),
        Socket::Custom(stream) => custom::peekable(stream).write_last(&answer),
        Socket::File(mut socket) => socket.write_last(&answer),
    }
}

async fn over_network(
    socket: TcpStream,
    only: Option<Transport>,
    parameters: &Parameters,
    options: &Options,
    serves: Serves<'_>,
) -> Result<Accepted, Status> {
    let ends = prepare(&socket)?;
    let mut stream = Stream::accept(socket, options).await?;
    #[cfg(feature = "grpc")]
    if stream.is_http(options).await {
        let http = super::Http::over_network(stream, ends, parameters)?;
        return http.accept(options).await;
    }
    stream.check_for_hello()?;
    let offer = |transport, request: &[u8]| match options.permit(transport).map(|()| transport)? {
        Transport::SharedMemory => shm::offer(options.clone(), request).map(Some),
        Transport::Rdma => rdma::offer(&options.rdma, ends, request).map(Some),
        Transport::Tcp => Ok(None),
        Transport::Ucx => ucx::offer(ends, request).map(Some),
    };
    let mut agreed = negotiate(stream.io(), Some(ends), only, parameters, serves, offer).await?;
    let health_service = agreed.health_service.take();
    let established = Established::over_network(stream, ends, agreed, parameters)?;
    Ok(Accepted::Ringcall(established, health_service))
}

/// Answers proposals until one works. `offer` gives nothing for the transport that needs no move.
pub(in crate::transport) async fn negotiate(
    mut socket: impl Duplex,
    ends: Option<Ends>,
    only: Option<Transport>,
    parameters: &Parameters,
    serves: Serves<'_>,
    offer: impl Fn(Transport, &[u8]) -> Result<Option<Offer>, Status>,
) -> Result<Agreed, Status> {
    let mut proposal = first_proposal(&mut socket, serves).await?;
    for _ in 0..MAX_PROPOSALS {
        let offer = choose(&proposal, only).and_then(|transport| {
            ends.map_or(Ok(()), |ends| check_path(&proposal, transport, ends))?;
            Ok((transport, offer(transport, &proposal.request)?))
        });
        let reply = offer.as_ref().map(|(_, offer)| match offer {
            Some(offer) => &offer.reply[..],
            None => &[],
        });
        answer(&mut socket, parameters, reply).await?;
        let (transport, link) = match offer {
            Err(_) => {
                proposal = message::read(&mut socket).await?;
                continue;
            }
            Ok((transport, None)) => (transport, None),
            Ok((transport, Some(Offer { join, .. }))) => {
                match settle(&mut socket, transport, join).await? {
                    Settled::Taken(link) => (transport, Some(link)),
                    Settled::Next(next) => {
                        proposal = next;
                        continue;
                    }
                }
            }
        };
        return Ok(Agreed {
            transport,
            link,
            theirs: proposal.parameters,
            passed_over: Vec::new(),
            health_service: proposal.health_service,
        });
    }
    Err(Status::unavailable(
        "the client proposed transports without end",
    ))
}

enum Settled {
    Taken(Box<dyn Link>),
    Next(Proposal),
}

/// Holds an offer open until the client says whether it took it.
async fn settle(
    socket: &mut impl Duplex,
    transport: Transport,
    mut join: Joining,
) -> Result<Settled, Status> {
    let mut word = pin!(message::read::<Proposal>(socket));
    let (joined, word) = tokio::select! {
        joined = &mut join => match joined {
            // A client that had to name the transport has no next one, and may wait for this side.
            Err(status) if !Transport::AUTOMATIC.contains(&transport) => return Err(status),
            joined => (Some(joined), word.await?),
        },
        word = &mut word => (None, word?),
    };
    Ok(match joined {
        _ if word.transport.is_some() => Settled::Next(word),
        Some(joined) => Settled::Taken(joined?),
        None => Settled::Taken(join.await?),
    })
}

async fn first_proposal(socket: &mut impl Duplex, serves: Serves<'_>) -> Result<Proposal, Status> {
    let proposal = message::read::<Proposal>(socket).await;
    if proposal
        .as_ref()
        .is_err_and(|e| e.code() == Code::FailedPrecondition)
    {
        // Any message shows a client of another version which one this is.
        message::write(socket, &Answer::default()).await?;
    }
    let proposal = proposal?;
    if proposal.health_service.as_deref().is_none_or(serves) {
        return Ok(proposal);
    }
    let status = crate::transport::not_serving();
    let answer = Answer {
        refusal: Some(status.message().into()),
        not_serving: true,
        ..Answer::default()
    };
    message::write(socket, &answer).await?;
    Err(status)
}

fn choose(proposal: &Proposal, only: Option<Transport>) -> Result<Transport, Status> {
    match (Transport::from_scheme(proposal.transport()), only) {
        (None, _) => Err(Status::unavailable("it does not know this transport")),
        (Some(asked), Some(only)) if asked != only => {
            Err(Status::unavailable(format!("it is bound to {only} alone")))
        }
        // UCX trusts its peers with all memory, so no client may start it unasked.
        (Some(asked), None) if !Transport::AUTOMATIC.contains(&asked) => {
            let scheme = asked.scheme();
            let problem = format!("it offers {asked} only when it is bound to {scheme}://");
            Err(Status::unavailable(problem))
        }
        (Some(asked), _) => Ok(asked),
    }
}

/// Fails if `transport` would take a bare address's calls out of a proxy, with its TLS and limits.
fn check_path(proposal: &Proposal, transport: Transport, ends: Ends) -> Result<(), Status> {
    let differ = |theirs: &Addresses| *theirs != Addresses::new(ends.remote, ends.local);
    if transport != Transport::Tcp && proposal.addresses.as_ref().is_some_and(differ) {
        return Err(Status::unavailable(format!(
            "the two ends see different socket addresses, so a proxy or NAT is between them; \
             to bypass it, connect to {}://",
            transport.scheme()
        )));
    }
    Ok(())
}

async fn answer(
    socket: &mut impl Duplex,
    parameters: &Parameters,
    reply: Result<&[u8], &Status>,
) -> Result<(), Status> {
    let answer = Answer {
        parameters: *parameters,
        refusal: reply.err().map(|status| status.message().into()),
        reply: reply.unwrap_or_default().into(),
        ..Answer::default()
    };
    message::write(socket, &answer).await
}
