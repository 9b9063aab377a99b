//! Requests that are taken apart and put together again.

use std::sync::Arc;

use ringcall::{Body, Bytes, Method, Request, Response, Routes, Service, Shape};

use crate::harness::{Client, HOUR, Route};

on!([shm: Shm, tcp: Tcp] [a_rebuilt_request_keeps_its_timeout_method_and_peer]);

static REBUILD: Method = Method::new("Parts", "rebuild", Shape::Unary, "raw");

fn rebuilt<T>(request: Request<T>) -> Request<T> {
    let (metadata, extensions, message) = request.into_parts();
    Request::from_parts(metadata, extensions, message)
}

/// Describes its request before and after rebuilding it.
struct Parts;

impl Service for Parts {
    fn register(self, routes: &mut Routes) {
        routes.add(&REBUILD, &Arc::new(self), |_, request| async move {
            let before = format!("{:?}", request.context());
            let request = rebuilt(request);
            assert!(request.context().deadline().is_some() && request.extensions().is_empty());
            let both = format!("{before}\n{:?}", request.context());
            Ok(Response::new(Body::One(Bytes::from(both).into())))
        });
    }
}

async fn a_rebuilt_request_keeps_its_timeout_method_and_peer(route: Route) {
    let server = route.local(|server| server.add_service(Parts)).await;
    let channel = Client::connect(&server.address).await.channel;
    let mut request = Request::new(Body::One(Bytes::new().into()));
    request.set_timeout(HOUR);
    let call = channel.call(&REBUILD, Ok(rebuilt(request)), |reply| reply);
    let reply = call.await.unwrap().into_inner().into_one().unwrap();
    let reply = String::from_utf8(reply.into_bytes().into()).unwrap();
    let (before, after) = reply.split_once('\n').unwrap();
    assert_eq!(before, after);
}
