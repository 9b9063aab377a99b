//! A method that has earned polling in place behaves as it did while it was spawned.

use std::sync::Arc;

use ringcall::{
    Body, Bytes, Channel, Code, Method, Request, Response, Routes, Service, Shape, Status,
};

use crate::harness::{Client, HOUR, Route, failure};

on!([shm: Shm, tcp: Tcp] [
    an_extension_that_panics_when_dropped_fails_only_its_call,
    an_interceptors_timeout_passes_to_calls_made_after_an_await,
]);

static ACT: Method = Method::new("InPlace", "act", Shape::Unary, "raw");

/// More quick calls than a method needs to be polled in place.
const WARM_UP: usize = 300;

#[derive(Clone)]
struct Faulty;

impl Drop for Faulty {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new("the extension is faulty"));
    }
}

/// Does what its request says. It may have a channel to another server.
struct Actor(Option<Channel>);

impl Service for Actor {
    fn register(self, routes: &mut Routes) {
        routes.add(&ACT, &Arc::new(self), |actor, request| async move {
            let has_deadline = request.context().deadline().is_some();
            let mut response = Response::new(body(&has_deadline.to_string()));
            match &request.into_inner().into_one()?.into_bytes()[..] {
                b"extend" => _ = response.extensions_mut().insert(Faulty),
                b"relay" => {
                    tokio::task::yield_now().await;
                    *response.get_mut() = body(&act(actor.0.as_ref().unwrap(), "").await?);
                }
                _ => {}
            }
            Ok(response)
        });
    }
}

fn body(text: &str) -> Body {
    Body::One(Bytes::copy_from_slice(text.as_bytes()).into())
}

/// The reply says whether the last handler on the way had a deadline.
async fn act(channel: &Channel, order: &str) -> Result<String, Status> {
    let reply = channel.call(&ACT, Ok(Request::new(body(order))), |reply| reply);
    let reply = reply.await?.into_inner().into_one()?.into_bytes();
    Ok(String::from_utf8(reply.into()).unwrap())
}

async fn an_extension_that_panics_when_dropped_fails_only_its_call(route: Route) {
    let server = route.local(|server| server.add_service(Actor(None))).await;
    let client = Client::connect(&server.address).await;
    let held = client.start_hold("bystander").await;
    for quick_calls in [0, WARM_UP] {
        for _ in 0..quick_calls {
            act(&client.channel, "").await.unwrap();
        }
        failure(act(&client.channel, "extend").await, Code::Internal);
    }
    client.finish_hold("bystander", held).await;
}

async fn an_interceptors_timeout_passes_to_calls_made_after_an_await(route: Route) {
    let last = route.local(|server| server.add_service(Actor(None))).await;
    let onward = Client::connect(&last.address).await.channel;
    assert_eq!(act(&onward, "").await.unwrap(), "false");
    let limit = |mut request: Request<()>| {
        request.set_timeout(HOUR);
        Ok(request)
    };
    let relay = Actor(Some(onward));
    let first = route
        .local(|server| server.interceptor(limit).add_service(relay))
        .await;
    let channel = Client::connect(&first.address).await.channel;
    for quick_calls in [0, WARM_UP] {
        for _ in 0..quick_calls {
            act(&channel, "").await.unwrap();
        }
        assert_eq!(act(&channel, "relay").await.unwrap(), "true");
    }
}
