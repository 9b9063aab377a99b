//! What a server that has listing off gives away.

use ringcall::{Body, Code, Method, Payload, Request, ServerBuilder, Shape, Status};
use tower::layer::util::Identity;

use crate::harness::{Client, Route};

on_any_transport!(errors_confirm_no_name_when_listing_is_off);

static REAL: Method = Method::new("mirror.Mirror", "Echo", Shape::Unary, "proto");
static GUESSES: [Method; 4] = [
    Method::new("mirror.Mirror", "Crack", Shape::Unary, "proto"),
    Method::new("pane.Pane", "Echo", Shape::Unary, "proto"),
    Method::new("mirror.Mirror", "Echo", Shape::Unary, "semaphore"),
    Method::new("mirror.Mirror", "Echo", Shape::ServerStreaming, "proto"),
];

async fn error_of(client: &Client, method: &'static Method) -> (Code, String, bool) {
    let request = Ok(Request::new(Body::One(Payload::default())));
    let status = client.channel.call(method, request, |reply| reply).await;
    let status = status.unwrap_err();
    (
        status.code(),
        status.message().into(),
        status.may_have_run(),
    )
}

async fn errors_confirm_no_name_when_listing_is_off(route: Route) {
    let server = route.local(|server| server.listing(false)).await;
    let client = Client::connect(&server.address).await;
    let bare = error_of(&client, &GUESSES[0]).await;
    assert_eq!(bare.0, Code::Unimplemented);
    for guess in &GUESSES {
        assert_eq!(error_of(&client, guess).await, bare);
    }

    let ahead: [fn(ServerBuilder) -> ServerBuilder; 2] =
        [|server| server, |server| server.layer(Identity::new())];
    for ahead in ahead {
        let refuse = |_| Err(Status::unauthenticated("no token"));
        let server = route.local(|server| ahead(server.listing(false)).interceptor(refuse));
        let server = server.await;
        let client = Client::connect(&server.address).await;
        let refused = error_of(&client, &REAL).await;
        for guess in &GUESSES {
            assert_eq!(error_of(&client, guess).await, refused);
        }
    }
}
