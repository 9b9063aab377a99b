//! Asks any server whether it is there, and what it serves.
//!
//! Every server has the service `ringcall.Inspect`. Its calls pass through interceptors and layers
//! like any other, and [`ServerBuilder::listing`](crate::ServerBuilder::listing) turns `list` off.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Call, Channel};
use crate::service::codec::MessagePack;
use crate::service::inspect::{LIST, PING};
pub use crate::service::inspect::{Listed, Listing};
use crate::service::stub;
use crate::types::{Method, Response};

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
