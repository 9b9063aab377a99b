//! The client's side of the hello.

use tokio::net::UnixStream;

use super::message::{self, Addresses, Answer, Parameters, Proposal};
use super::{Agreed, Duplex, Established, Stream, open};
use crate::transport::shm::{self, SocketKind, Verifier};
use crate::transport::{Dial, Ends, Joining, Link, Options, rdma, ucx};
use crate::types::{Address, Place, Status, Transport, unavailable};

/// Connects to `address` on the fastest transport that it allows and both ends have.
pub(crate) async fn connect(
    address: &Address,
    parameters: &Parameters,
    options: &Options,
) -> Result<Established, Status> {
    let mut established = match (&options.connector, &address.place) {
        (Some(connector), _) => connector.connect(address, parameters, options).await?,
        (None, Place::Network(_)) => over_network(address, parameters, options).await?,
        (None, Place::File(_)) if address.transport != Some(Transport::SharedMemory) => {
            return Err(Status::unavailable(
                "a socket file leads to shared memory alone",
            ));
        }
        (None, Place::File(path)) => {
            let socket = UnixStream::connect(path).await;
            let socket = socket.map_err(unavailable)?;
            let mut stream = Stream::connect(socket, &address.place, options).await?;
            let transport = Transport::SharedMemory;
            let verifier = Verifier::new(options)?;
            let proposal = Proposal {
                health_service: options.health_service.clone(),
                ..Proposal::new(transport, verifier.claim(), parameters)
            };
            let answer = propose(&mut stream.io(), &proposal).await?;
            if let Some(refusal) = answer.refusal {
                return Err(Status::unavailable(message::printable(&refusal)));
            }
            verifier.verify(&answer.reply, stream.socket(), SocketKind::File)?;
            if options.has_tls() {
                // The segment follows outside TLS, which must have finished reading by then.
                message::write(&mut stream.io(), &Proposal::default()).await?;
            }
            let peer = stream.peer(transport);
            let link = shm::attach(stream.into_socket(), options.clone()).await?;
            Established::new(link, peer, [parameters, &answer.parameters])
        }
    };
    established.peer.dialled = Some(address.clone().into());
    Ok(established)
}

async fn over_network(
    address: &Address,
    parameters: &Parameters,
    options: &Options,
) -> Result<Established, Status> {
    let (socket, ends) = open(address).await?;
    let mut stream = Stream::connect(socket, &address.place, options).await?;
    let on_this_host = ends.remote.ip().is_loopback() || ends.remote.ip() == ends.local.ip();
    let dial = |transport| match options.permit(transport).map(|()| transport)? {
        // Clones of one virtual machine have the same boot id, so credentials do not show this.
        Transport::SharedMemory if options.has_tls() && !on_this_host => Err(Status::unavailable(
            "the server's address is not this host's own, which TLS requires for it",
        )),
        Transport::SharedMemory => shm::dial(options.clone()).map(Some),
        Transport::Rdma => rdma::dial(&options.rdma, ends, address.transport.is_some()).map(Some),
        Transport::Tcp => Ok(None),
        Transport::Ucx => ucx::dial(ends).map(Some),
    };
    let (only, health) = (address.transport, options.health_service.as_deref());
    let agreed = negotiate(stream.io(), Some(ends), only, parameters, health, dial).await;
    let agreed = agreed.map_err(|error| stream.explain(error))?;
    Established::over_network(stream, ends, agreed, parameters)
}

/// Proposes transports until one works. `dial` gives nothing for the one that needs no move.
pub(in crate::transport) async fn negotiate(
    mut socket: impl Duplex,
    ends: Option<Ends>,
    only: Option<Transport>,
    parameters: &Parameters,
    health_service: Option<&str>,
    dial: impl Fn(Transport) -> Result<Option<Dial>, Status>,
) -> Result<Agreed, Status> {
    let mut passed_over = Vec::new();
    let mut last = None;
    let candidates = match only {
        Some(_) => only.as_slice(),
        None => &Transport::AUTOMATIC,
    };
    let addresses =
        (ends.filter(|_| only.is_none())).map(|ends| Addresses::new(ends.local, ends.remote));
    for &transport in candidates {
        let outcome = match dial(transport) {
            Ok(dial) => {
                let (request, join) = dial.map(|dial| (dial.request, dial.join)).unzip();
                let proposal = Proposal {
                    addresses: addresses.clone(),
                    health_service: health_service.map(Into::into),
                    ..Proposal::new(transport, request.unwrap_or_default(), parameters)
                };
                attempt(&mut socket, &proposal, join).await?
            }
            Err(reason) => Err(reason),
        };
        match outcome {
            Ok((link, theirs)) => {
                return Ok(Agreed {
                    transport,
                    link,
                    theirs,
                    passed_over,
                    health_service: None,
                });
            }
            Err(reason) => {
                passed_over.push((transport, reason.message().to_owned()));
                last = Some(reason);
            }
        }
    }
    let reasons = passed_over
        .iter()
        .map(|(t, reason)| format!("no {t}: {reason}"));
    Err(Status::unavailable(reasons.collect::<Vec<_>>().join("; ")).with_source_of(&last))
}

/// Tries one transport. The outer error ends the hello, and the inner one only this attempt.
async fn attempt(
    socket: &mut impl Duplex,
    proposal: &Proposal,
    join: Option<impl FnOnce(Vec<u8>) -> Joining>,
) -> Result<Result<(Option<Box<dyn Link>>, Parameters), Status>, Status> {
    let answer = propose(socket, proposal).await?;
    if let Some(refusal) = answer.refusal {
        let reason = format!("the server refused it: {}", message::printable(&refusal));
        return Ok(Err(Status::unavailable(reason)));
    }
    let Some(join) = join else {
        return Ok(Ok((None, answer.parameters)));
    };
    let link = tokio::select! {
        biased;
        link = join(answer.reply) => link,
        // The server is silent until the client speaks again, so this ends only with the socket.
        early = message::read::<Answer>(socket) => {
            return early.and(Err(Status::unavailable("the server answered twice")));
        }
    };
    if link.is_ok() {
        message::write(socket, &Proposal::default()).await?;
    }
    Ok(link.map(|link| (Some(link), answer.parameters)))
}

async fn propose(socket: &mut impl Duplex, proposal: &Proposal) -> Result<Answer, Status> {
    // A server that is full answers and closes without reading, so its answer counts for more
    // than a failure to write.
    let sent = message::write(socket, proposal).await;
    let answer = message::read::<Answer>(socket).await?.check()?;
    sent.map(|()| answer)
}
