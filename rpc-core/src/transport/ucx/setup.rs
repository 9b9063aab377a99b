//! Joins two workers.
//!
//! Each side's hello holds a [`Greeting`] and its worker's address. The client connects and shows
//! the server's token. Only then does the server hand the client's address to UCX, and show the
//! client's token in turn, which proves the path both ways.

use std::future::poll_fn;

use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::context::Context;
use super::devices;
use super::host::{self, NewDescriptors};
use super::link::UcxLink;
use super::worker::Worker;
use crate::transport::{Dial, Ends, Link, Offer, failed};
use crate::types::Status;

/// Changes with the layout or the size of an active message, or of anything in this file.
const VERSION: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Greeting {
    version: u8,
    /// What the other side is to show.
    token: U128,
    /// The length of the address that follows.
    len: U32,
}

pub(in crate::transport) fn dial(ends: Ends) -> Result<Dial, Status> {
    let (mut end, request) = End::new(ends)?;
    let join = |reply: Vec<u8>| async move {
        end.connect(&Invitation::parse(&reply)?)?;
        end.finish().await
    };
    Ok(Dial {
        request,
        join: Box::new(|reply| Box::pin(join(reply))),
    })
}

pub(in crate::transport) fn offer(ends: Ends, request: &[u8]) -> Result<Offer, Status> {
    let client = Invitation::parse(request)?;
    let (mut end, reply) = End::new(ends)?;
    let join = Box::pin(async move {
        poll_fn(|cx| end.link.poll_admitted(cx)).await?;
        end.connect(&client)?;
        end.finish().await
    });
    Ok(Offer { reply, join })
}

/// What the other side's hello said.
struct Invitation {
    token: u128,
    address: Vec<u8>,
}

impl Invitation {
    fn parse(hello: &[u8]) -> Result<Self, Status> {
        match Greeting::ref_from_prefix(hello) {
            Ok((greeting, address @ [_, ..]))
                if greeting.version == VERSION && greeting.len.get() as usize == address.len() =>
            {
                Ok(Self {
                    token: greeting.token.get(),
                    address: address.into(),
                })
            }
            _ => Err(Status::unimplemented(format!(
                "the peer does not speak version {VERSION} of the UCX transport; build both ends \
                 with the same release of ringcall"
            ))),
        }
    }
}

/// One side, while it is set up.
struct End {
    link: Box<UcxLink>,
    descriptors: NewDescriptors,
}

impl End {
    /// Also returns this side's part of the hello.
    fn new(ends: Ends) -> Result<(Self, Vec<u8>), Status> {
        host::claim()?;
        let mut token = U128::ZERO;
        getrandom::fill(token.as_mut_bytes()).map_err(failed("make a token"))?;
        let descriptors = NewDescriptors::watch();
        let context = Context::get(&devices::for_hello(ends))?;
        let worker = Worker::new(context, token.get())?;
        descriptors.close_on_exec();
        let address = worker.address()?;
        let greeting = Greeting {
            version: VERSION,
            token,
            len: (address.len() as u32).into(),
        };
        let link = Box::new(UcxLink::new(worker)?);
        let hello = [greeting.as_bytes(), &address].concat();
        Ok((Self { link, descriptors }, hello))
    }

    fn connect(&mut self, peer: &Invitation) -> Result<(), Status> {
        // SAFETY: nothing can check an address. It comes from the server that the user named with
        // `ucx://`, or from a client that has reached this worker through UCX, and UCX lets either
        // write to this process's memory anyway. docs/security.md says so.
        unsafe { self.link.connect(&peer.address, peer.token) }
    }

    async fn finish(mut self) -> Result<Box<dyn Link>, Status> {
        poll_fn(|cx| self.link.poll_admitted(cx)).await?;
        self.link.fit_to_lanes();
        drop(self.descriptors);
        Ok(self.link)
    }
}
