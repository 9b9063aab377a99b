//! Answers `ringcall.Inspect`.

use std::future::ready;
use std::sync::Arc;

use super::Routes;
use crate::service::codec::MessagePack;
pub(super) use crate::service::inspect::listing;
use crate::service::inspect::{LIST, Listing, PING};
use crate::service::stub;
use crate::types::{Method, Response, Status};

/// Adds the service. With no `listing`, it refuses to list.
pub(super) fn register(routes: &mut Routes, listing: Option<Listing>) {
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
pub(super) fn refuse(routes: &mut Routes, method: &'static Method) {
    routes.add(method, &Arc::new(()), |_, _| {
        ready(Err(Status::unimplemented(
            "the server has listing turned off",
        )))
    });
}
