//! Peers that are bare HTTP/2, and so can break gRPC's rules.

use std::time::Duration;

use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, StatusCode};
use ringcall::{Bytes, Channel, Code};
use tokio::net::{TcpListener, TcpStream};

use crate::probe::{Event, ProbeClient, Rig, code, soon};

/// A message that holds an empty map of arguments.
pub(crate) const NO_ARGUMENTS: &[u8] = b"\0\0\0\0\x01\x80";
pub(crate) const GRPC: (&str, &str) = ("content-type", "application/grpc+msgpack");

pub(crate) type Headers<'a> = &'a [(&'static str, &'a str)];

fn header_map(pairs: Headers<'_>) -> HeaderMap {
    let pair = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    pairs.iter().map(pair).collect()
}

pub(crate) async fn connect(rig: &Rig) -> SendRequest<Bytes> {
    let socket = TcpStream::connect(&rig.place).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    client
}

pub(crate) fn open(
    client: &SendRequest<Bytes>,
    path: &str,
    headers: Headers<'_>,
) -> (ResponseFuture, SendStream<Bytes>) {
    let request = http::Request::post(format!("http://localhost{path}"));
    let mut request = request.body(()).unwrap();
    *request.headers_mut() = header_map(headers);
    client.clone().send_request(request, false).unwrap()
}

pub(crate) async fn status(response: http::Response<RecvStream>) -> Code {
    let (mut head, mut body) = response.into_parts();
    if !head.headers.contains_key("grpc-status") {
        while body.data().await.is_some() {}
        head.headers = body.trailers().await.unwrap().unwrap();
    }
    Code::from_i32(
        head.headers["grpc-status"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap(),
    )
}

#[tokio::test]
async fn a_bad_request_gets_its_error_and_the_connection_lives() {
    let rig = Rig::plain().await;
    let client = connect(&rig).await;
    let send = async |path, headers, body: &[u8]| {
        let (response, mut stream) = open(&client, path, headers);
        stream.send_data(body.to_vec().into(), true).unwrap();
        soon(response).await.unwrap()
    };
    let page = send("/Probe/tags", &[("content-type", "text/html")], b"").await;
    assert_eq!(page.status(), StatusCode::UNSUPPORTED_MEDIA_TYPE);

    let (tags, twice) = ("/Probe/tags", NO_ARGUMENTS.repeat(2));
    #[rustfmt::skip]
    let cases: [(_, Headers<'_>, &[u8], _); 15] = [
        ("/", &[GRPC], NO_ARGUMENTS, Code::Unimplemented),
        (tags, &[("content-type", "application/grpc+proto")], NO_ARGUMENTS, Code::Unimplemented),
        (tags, &[("content-type", "application/grpc")], NO_ARGUMENTS, Code::Ok),
        (tags, &[GRPC, ("grpc-encoding", "snappy")], NO_ARGUMENTS, Code::Unimplemented),
        (tags, &[GRPC, ("grpc-encoding", "gzip")], NO_ARGUMENTS, Code::Ok),
        (tags, &[GRPC, ("grpc-encoding", "gzip")], b"\x01\0\0\0\x01\x80", Code::Internal),
        (tags, &[GRPC, ("grpc-timeout", "soon")], NO_ARGUMENTS, Code::Internal),
        (tags, &[GRPC, ("grpc-timeout", "0n")], NO_ARGUMENTS, Code::DeadlineExceeded),
        ("/Probe/count", &[GRPC, ("grpc-timeout", "0n")], NO_ARGUMENTS, Code::DeadlineExceeded),
        (tags, &[GRPC], b"", Code::Internal),
        (tags, &[GRPC], &twice, Code::Internal),
        (tags, &[GRPC], b"\0\0\0\0\x09\x80", Code::Internal),
        (tags, &[GRPC], b"\x01\0\0\0\x01\x80", Code::Internal),
        (tags, &[GRPC], b"\0\xff\xff\xff\xff", Code::ResourceExhausted),
        (tags, &[GRPC, ("a-bin", "!"), ("grpc-timeout", "99999999H")], NO_ARGUMENTS, Code::Ok),
    ];
    for (path, headers, body, wanted) in cases {
        let found = status(send(path, headers, body).await).await;
        assert_eq!(found, wanted, "{path} {headers:?} {body:?}");
    }
}

#[tokio::test]
async fn the_server_keeps_a_deadline_that_its_client_does_not() {
    let mut rig = Rig::plain().await;
    let headers = [GRPC, ("grpc-timeout", "500m")];
    let (response, mut stream) = open(&connect(&rig).await, "/Probe/wait", &headers);
    stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
    let response = soon(response).await.unwrap();
    assert_eq!(status(response).await, Code::DeadlineExceeded);
    rig.expect(Event::Began).await;
    rig.expect(Event::Dropped).await;
}

/// A server that hands each call of one connection to `answer`, and keeps what that returns.
pub(crate) async fn mock<T: Send + 'static>(
    mut answer: impl FnMut(SendResponse<Bytes>) -> T + Send + 'static,
) -> ProbeClient {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let socket = listener.accept().await.unwrap().0;
        socket.set_nodelay(true).unwrap();
        let mut connection = h2::server::handshake(socket).await.unwrap();
        let mut kept = Vec::new();
        while let Some(Ok((request, respond))) = connection.accept().await {
            kept.push((request, answer(respond)));
        }
    });
    Channel::lazy(address).into()
}

pub(crate) fn response(status: u16, head: Headers<'_>) -> http::Response<()> {
    let mut response = http::Response::builder().status(status).body(()).unwrap();
    *response.headers_mut() = header_map(head);
    response
}

/// A server that gives this response, which has trailers unless `end` is empty.
pub(crate) async fn answering(
    status: u16,
    head: Headers<'_>,
    body: &[u8],
    end: Headers<'_>,
) -> ProbeClient {
    let head = response(status, head);
    let (body, trailers) = (Bytes::copy_from_slice(body), header_map(end));
    mock(move |mut respond| {
        let mut stream = respond.send_response(head.clone(), false).unwrap();
        stream.send_data(body.clone(), trailers.is_empty()).unwrap();
        if !trailers.is_empty() {
            stream.send_trailers(trailers.clone()).unwrap();
        }
    })
    .await
}

#[tokio::test]
async fn a_bad_response_is_an_error_and_never_a_reply() {
    let (nil, ok) = (b"\0\0\0\0\x01\xc0", ("grpc-status", "0"));
    let bad_details = [("grpc-status", "5"), ("grpc-status-details-bin", "!")];
    #[rustfmt::skip]
    let cases: [(_, Headers<'_>, &[u8], Headers<'_>, _); 8] = [
        (200, &[GRPC], nil, &[ok], Code::Ok),
        (503, &[], b"busy", &[], Code::Unavailable),
        (200, &[("content-type", "text/html")], b"<p>", &[], Code::Unknown),
        (200, &[GRPC], nil, &[], Code::Unknown),
        (200, &[GRPC], b"", &[ok], Code::Internal),
        (200, &[GRPC], &nil.repeat(2), &[ok], Code::Internal),
        (200, &[GRPC], &nil[..5], &[ok], Code::Internal),
        (200, &[GRPC], nil, &bad_details, Code::NotFound),
    ];
    for (status, head, body, end, wanted) in cases {
        let client = answering(status, head, body, end).await;
        let found = code(soon(client.wait()).await);
        assert_eq!(found, wanted, "{status} {head:?} {body:?} {end:?}");
    }
}

#[tokio::test]
async fn pings_find_a_server_that_has_stopped() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let channel = Channel::builder(format!("http://{}", listener.local_addr().unwrap()));
    let channel = channel.grpc_ping_interval(Duration::from_millis(10));
    let client = ProbeClient::from(channel.keepalive(Duration::from_millis(100)).lazy());
    tokio::spawn(async move {
        let socket = listener.accept().await.unwrap().0;
        let mut connection = h2::server::handshake(socket).await.unwrap();
        let _call = connection.accept().await;
        std::future::pending::<()>().await;
    });
    assert_eq!(code(soon(client.wait()).await), Code::Unavailable);
}
