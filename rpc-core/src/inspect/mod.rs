//! Asks any server whether it is there, and what it serves.
//!
//! Every server has the service `ringcall.Inspect`. Its calls pass through interceptors and layers
//! like any other, and [`ServerBuilder::listing`](crate::ServerBuilder::listing) turns `list` off.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::client::{Call, Channel};
use crate::codec::MessagePack;
use crate::envelope::Response;
use crate::method::{Method, Shape};
use crate::server::Routes;
use crate::status::Status;
use crate::stub;

static PING: Method = method("ping").written(&[], "Result<(), Status>");
static LIST: Method = method("list").written(&[], "Result<Listing, Status>");

const fn method(name: &'static str) -> Method {
    stub::method::<MessagePack>("ringcall.Inspect", name, false, false)
}

/// Makes a call that does nothing.
pub fn ping(channel: &Channel) -> Call<'_, ()> {
    call(channel, &PING)
}

/// Asks what the server serves.
pub fn list(channel: &Channel) -> Call<'_, Listing> {
    call(channel, &LIST)
}

fn call<'a, T: DeserializeOwned>(channel: &'a Channel, method: &'static Method) -> Call<'a, T> {
    #[derive(Serialize)]
    struct NoArguments {}

    let request = stub::send_arguments::<MessagePack, _>(&NoArguments {});
    channel.call(method, request, |reply| {
        stub::reply::<MessagePack, T>(reply).map(Response::into_inner)
    })
}

/// What a server serves. Its text is the server's, and may hold any character.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listing {
    /// Every method, in the order of their services' names and then their own.
    pub methods: Vec<Listed>,
    /// Encoded `FileDescriptorSet`s that describe the `.proto` services. Sets that were compiled
    /// apart may disagree about a name.
    pub descriptors: Vec<Bytes>,
}

/// One method of a [`Listing`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Listed {
    /// The service's name, with its package if it has one.
    pub service: String,
    /// The method's name within its service.
    pub name: String,
    /// Which sides are streams.
    pub shape: Shape,
    /// The name of the codec of its messages.
    pub codec: String,
    /// For a trait's method, each argument's name on the wire and its Rust type as written. A
    /// flattened argument is named `..`.
    pub arguments: Option<Vec<(String, String)>>,
    /// For a trait's method, the `Result` that it returns.
    pub returns: Option<String>,
}

impl Listed {
    fn of(method: &Method) -> Self {
        let (arguments, returns) = method.written.unzip();
        let owned = |&(name, ty): &(&str, &str)| (name.into(), ty.into());
        Self {
            service: method.service().into(),
            name: method.name().into(),
            shape: method.shape(),
            codec: method.codec().into(),
            arguments: arguments.map(|list| list.iter().map(owned).collect()),
            returns: returns.map(Into::into),
        }
    }
}

/// Lists `methods` and this service's own. `described` has each service's descriptors.
pub(crate) fn listing(
    methods: impl Iterator<Item = &'static Method>,
    described: &[(&'static str, &'static [u8])],
) -> Listing {
    let mut methods: Vec<_> = methods.chain([&PING, &LIST]).collect();
    methods.sort_by_key(|method| (method.service(), method.name()));
    let sets: BTreeSet<_> = described.iter().map(|(_, set)| *set).collect();
    Listing {
        methods: methods.into_iter().map(Listed::of).collect(),
        descriptors: sets.into_iter().map(Bytes::from_static).collect(),
    }
}

/// Adds the service. With no `listing`, it refuses to list.
pub(crate) fn register(routes: &mut Routes, listing: Option<Listing>) {
    routes.add(&PING, &Arc::new(()), |_, _| {
        ready(stub::respond::<MessagePack, _>(Ok(Response::new(()))))
    });
    match listing {
        Some(listing) => routes.add(&LIST, &Arc::new(listing), |listing, _| {
            ready(stub::respond::<MessagePack, _>(Ok(Response::new(
                &*listing,
            ))))
        }),
        None => refuse(routes, &LIST),
    }
}

/// Has `method` answer that listing is off.
pub(crate) fn refuse(routes: &mut Routes, method: &'static Method) {
    routes.add(method, &Arc::new(()), |_, _| {
        ready(Err(Status::unimplemented(
            "the server has listing turned off",
        )))
    });
}
