//! Finds the peer on this host, and passes the segment to it.

use std::io;
use std::os::fd::AsFd;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::credentials::{SocketKind, Verifier};
use super::doorbell;
use super::link::{SEGMENT_SIZE, ShmLink};
use super::segment::Segment;
use crate::protocol::{Side, violation};
use crate::transport::{Dial, Link, Offer, Options, failed};
use crate::types::Status;

/// The server's offer begins with three random values of this size: its socket's name, the token
/// that the client shows there, and the one that the server shows in return. Anyone on the host can
/// list the name, and can bind it once the server has given up, so it proves nothing.
const SECRET: usize = 16;

/// Callers at one offer's socket that may be silent at once.
const MAX_STRANGERS: usize = 16;

/// The abstract socket with this name. It leaves no file behind, and it can be reached only from
/// the same network namespace, which is what shows that the peer is on this host.
fn socket_path(name: &[u8; SECRET]) -> String {
    format!("\0ringcall-{:032x}", u128::from_le_bytes(*name))
}

pub(in crate::transport) fn offer(options: Options, request: &[u8]) -> Result<Offer, Status> {
    let (verifier, claim) = (Verifier::new(&options)?, request.to_vec());
    let mut secrets = [[0; SECRET]; 3];
    getrandom::fill(secrets.as_flattened_mut()).map_err(failed("make a token"))?;
    let [name, client_token, server_token] = secrets;
    let listener = UnixListener::bind(socket_path(&name)).map_err(failed("open a Unix socket"))?;
    Ok(Offer {
        reply: [secrets.concat(), verifier.claim()].concat(),
        join: Box::pin(async move {
            let socket = admit(listener, client_token).await;
            let mut socket = socket.map_err(failed("accept on a Unix socket"))?;
            verifier.verify(&claim, &socket, SocketKind::Abstract)?;
            let shown = socket.write_all(&server_token).await;
            shown.map_err(failed("show the token"))?;
            share(socket, options).await
        }),
    })
}

/// Waits for the caller that shows `token`. One that is silent or wrong holds nobody up.
async fn admit(listener: UnixListener, token: [u8; SECRET]) -> io::Result<UnixStream> {
    let mut callers = FuturesUnordered::new();
    loop {
        tokio::select! {
            caller = listener.accept(), if callers.len() < MAX_STRANGERS => {
                let (mut socket, _) = caller?;
                callers.push(async move {
                    let shown = socket.read_u128_le().await.ok()?;
                    (shown == u128::from_le_bytes(token)).then_some(socket)
                });
            }
            Some(caller) = callers.next() => {
                if let Some(socket) = caller {
                    return Ok(socket);
                }
            }
        }
    }
}

pub(in crate::transport) fn dial(options: Options) -> Result<Dial, Status> {
    let verifier = Verifier::new(&options)?;
    let request = verifier.claim();
    let join = move |reply: Vec<u8>| async move {
        let (secrets, claim) = reply.split_at(reply.len().min(3 * SECRET));
        let ([name, client_token, server_token], []) = secrets.as_chunks::<SECRET>() else {
            return Err(violation("a malformed offer of shared memory"));
        };
        let mut socket =
            UnixStream::connect(socket_path(name))
                .await
                .map_err(|error| match error.kind() {
                    io::ErrorKind::ConnectionRefused => Status::unavailable(
                        "the server is on another host, or in another network namespace",
                    ),
                    _ => failed("reach the server's Unix socket")(error),
                })?;
        verifier.verify(claim, &socket, SocketKind::Abstract)?;
        let shown = socket.write_all(client_token).await;
        shown.map_err(failed("show the token"))?;
        let seen = socket.read_u128_le().await;
        if seen.map_err(failed("read the server's token"))? != u128::from_le_bytes(*server_token) {
            return Err(Status::unavailable(
                "another process has the name of the server's Unix socket",
            ));
        }
        attach(socket, options).await
    };
    Ok(Dial {
        request,
        join: Box::new(move |reply| Box::pin(join(reply))),
    })
}

/// Makes a connection's segment, and passes it to the client at the other end of `socket`.
pub(in crate::transport) async fn share(
    socket: UnixStream,
    options: Options,
) -> Result<Box<dyn Link>, Status> {
    let (segment, fd) = Segment::create(SEGMENT_SIZE)?;
    let send = || doorbell::send_fd(&socket, fd.as_fd());
    let sent = socket.async_io(Interest::WRITABLE, send).await;
    sent.map_err(failed("pass the shared-memory segment"))?;
    Ok(Box::new(ShmLink::new(
        segment,
        socket,
        Side::Server,
        options,
    )))
}

/// Maps the segment that the server at the other end of `socket` passes.
pub(in crate::transport) async fn attach(
    socket: UnixStream,
    options: Options,
) -> Result<Box<dyn Link>, Status> {
    let receive = || doorbell::receive(&socket, &mut [0]);
    let fd = socket.async_io(Interest::READABLE, receive).await;
    let fd = fd
        .map_err(failed("receive the shared-memory segment"))?
        .fd
        .ok_or_else(|| {
            Status::unavailable("no segment came: one side is out of memory or of descriptors")
        })?;
    let segment = Segment::open(fd, SEGMENT_SIZE)?;
    Ok(Box::new(ShmLink::new(
        segment,
        socket,
        Side::Client,
        options,
    )))
}
