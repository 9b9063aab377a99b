//! Joins a link to its peer's, on workers that earlier links may have connected.
//!
//! The client's hello lists the workers that it has for this server. The server answers with one of
//! them or a new one, and a token. The client shows that token through UCX, with its own address.
//! Only then does the server hand that address to UCX, and show the token in turn, which proves the
//! path both ways.

use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::context::Context;
use super::link::UcxLink;
use super::registry::{Key, Peer};
use super::shared::SharedWorker;
use super::{devices, host};
use crate::transport::{Dial, Ends, Link, Offer, failed};
use crate::types::Status;

/// Changes with the layout or the size of an active message, or of anything in this file.
const VERSION: u8 = 2;

/// The workers that a client lists. It has several if an address leads to several processes.
const MAX_LISTED: usize = 16;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Proposal {
    version: u8,
    /// The same in every hello from one runtime to one address. The ids of workers follow.
    client: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Answer {
    version: u8,
    worker: U64,
    link: U32,
    token: U128,
    /// The length of the address that follows.
    len: U32,
}

fn context(ends: Ends) -> Result<&'static Context, Status> {
    host::claim()?;
    Context::get(&devices::for_hello(ends))
}

pub(in crate::transport) fn dial(ends: Ends) -> Result<Dial, Status> {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let context = context(ends)?;
    let key = Key::new(context, Peer::Server(ends.remote));
    let listed = key.find(MAX_LISTED, |worker| worker.lock().has_room());
    let proposal = Proposal {
        version: VERSION,
        client: SECRET.hash_one(key).into(),
    };
    let mut request = proposal.as_bytes().to_vec();
    request.extend(listed.iter().flat_map(|worker| worker.id.to_le_bytes()));
    let join = move |reply: Vec<u8>| async move {
        let parsed = Answer::ref_from_prefix(&reply).ok();
        let (answer, address) = parsed
            .filter(|(answer, _)| answer.version == VERSION && answer.len != 0)
            .filter(|(answer, address)| answer.len.get() as usize == address.len())
            .ok_or_else(other_version)?;
        let id = answer.worker.get();
        let worker = key.find_or_make(context, id, |worker| worker.id == id)?;
        drop(listed);
        let mut link = Box::new(UcxLink::new(worker, context, answer.token.get())?);
        // SAFETY: nothing can check an address. It comes from the server that the user named with
        // `ucx://`, which UCX lets write to this process's memory anyway. docs/security.md says so.
        unsafe { link.join(answer.link.get(), address) }?;
        finish(link).await
    };
    Ok(Dial {
        request,
        join: Box::new(move |reply| Box::pin(join(reply))),
    })
}

pub(in crate::transport) fn offer(ends: Ends, request: &[u8]) -> Result<Offer, Status> {
    let parsed = Proposal::ref_from_prefix(request).ok();
    let (proposal, listed) = parsed
        .filter(|(proposal, _)| proposal.version == VERSION)
        .ok_or_else(other_version)?;
    let listed = <[U64]>::ref_from_bytes(listed).map_err(|_| other_version())?;
    let context = context(ends)?;
    let mut answer = Answer::new_zeroed();
    getrandom::fill(answer.as_mut_bytes()).map_err(failed("make a token"))?;
    // A client cannot list a worker while the first hello for that is under way.
    let is_shared = |worker: &SharedWorker| {
        let mut state = worker.lock();
        state.has_room() && (listed.contains(&worker.id.into()) || !state.worker.is_connected())
    };
    let key = Key::new(context, Peer::Client(proposal.client.get()));
    let worker = key.find_or_make(context, answer.worker.get(), is_shared)?;
    let address = worker.address.clone();
    (answer.version, answer.worker) = (VERSION, worker.id.into());
    let mut link = Box::new(UcxLink::new(worker, context, answer.token.get())?);
    (answer.link, answer.len) = (link.id().into(), (address.len() as u32).into());
    let join = Box::pin(async move {
        let (peer, address) = poll_fn(|cx| link.poll_admitted(cx)).await?;
        // SAFETY: as in `dial`. This one comes from a client that has reached the worker through
        // UCX, and has the token.
        unsafe { link.join(peer, &address) }?;
        finish(link).await
    });
    let reply = [answer.as_bytes(), &address].concat();
    Ok(Offer { reply, join })
}

async fn finish(mut link: Box<UcxLink>) -> Result<Box<dyn Link>, Status> {
    poll_fn(|cx| link.poll_admitted(cx)).await?;
    link.start();
    Ok(link)
}

fn other_version() -> Status {
    Status::unimplemented(format!(
        "the peer does not speak version {VERSION} of the UCX transport; build both ends with the \
         same release of ringcall"
    ))
}
