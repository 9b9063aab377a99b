//! HTTP and gRPC-Web on the port of a server's calls.

use axum::routing::{get, post};
use axum::{Extension, Router};
use ringcall::{Bytes, Peer, Server, ServerBuilder, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::bare::{NO_ARGUMENTS, connect, open};
use crate::probe::{Event, Rig, SCHEMES, soon};

pub(crate) fn with_router(builder: ServerBuilder) -> ServerBuilder {
    let who = async |peer: Extension<Peer>| peer.remote_addr().unwrap().ip().to_string();
    let router = Router::new().route("/who", get(who));
    builder.http_service(router.route("/echo", post(async |body: Bytes| body)))
}

/// The whole response to one HTTP/1 request.
async fn http1(rig: &Rig, line: &str, headers: &str, body: &[u8]) -> String {
    let mut socket = TcpStream::connect(&rig.place).await.unwrap();
    let len = body.len();
    let head = format!(
        "{line} HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n"
    );
    socket
        .write_all(&[head.as_bytes(), body].concat())
        .await
        .unwrap();
    let mut response = Vec::new();
    soon(socket.read_to_end(&mut response)).await.unwrap();
    String::from_utf8_lossy(&response).into()
}

#[tokio::test]
async fn one_port_answers_both_kinds_of_call_and_both_versions_of_http() {
    let rig = Rig::new(with_router(Server::builder())).await;
    for scheme in SCHEMES {
        rig.client(scheme).tags().await.unwrap();
    }
    assert!(
        http1(&rig, "GET /who", "", b"")
            .await
            .ends_with("127.0.0.1")
    );
    assert!(
        http1(&rig, "POST /echo", "", b"hello")
            .await
            .ends_with("hello")
    );
    assert!(
        http1(&rig, "PROPFIND /absent", "", b"")
            .await
            .starts_with("HTTP/1.1 404")
    );

    let (response, mut stream) = open(&connect(&rig).await, "/echo", &[]);
    let (sent, mut echoed) = (vec![3; 1 << 20], Vec::new());
    stream.send_data(sent.clone().into(), true).unwrap();
    let mut body = soon(response).await.unwrap().into_body();
    while let Some(data) = soon(body.data()).await.transpose().unwrap() {
        body.flow_control().release_capacity(data.len()).unwrap();
        echoed.extend(data);
    }
    assert!(echoed == sent);
}

#[tokio::test]
async fn a_probe_gets_through_to_a_full_server_and_an_idle_one_holds_up_no_shutdown() {
    let builder = Server::builder().max_calls(1);
    let builder = builder.shutdown_grace(std::time::Duration::MAX);
    let mut rig = Rig::new(with_router(builder)).await;
    let client = rig.client("http");
    let mut call = client.wait();
    rig.begin(&mut call).await;
    let mut idle = TcpStream::connect(&rig.place).await.unwrap();
    idle.write_all(b"GET /who HTTP/1.1\r\nhost: a\r\n\r\n")
        .await
        .unwrap();
    let mut start = [0; 12];
    soon(idle.read_exact(&mut start)).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    drop(call);
    rig.stop = None;
    soon(rig.served).await.unwrap().unwrap();
}

#[tokio::test]
async fn grpc_web_meets_the_middleware_and_the_deadlines_of_calls() {
    let builder = with_router(Server::builder()).grpc_web(tonic_web::GrpcWebLayer::new());
    let mut rig = Rig::new(
        builder.interceptor(|request| match request.metadata().get("tag") {
            Some(_) => Ok(request),
            None => Err(Status::unauthenticated("no tag")),
        }),
    )
    .await;
    let web = "content-type: application/grpc-web\r\n";
    let tagged = format!("{web}tag: from-a-browser\r\n");
    let answer = http1(&rig, "POST /Probe/tags", &tagged, NO_ARGUMENTS).await;
    assert!(
        answer.contains("from-a-browser") && answer.contains("grpc-status:0"),
        "{answer}"
    );
    let refused = http1(&rig, "POST /Probe/tags", web, NO_ARGUMENTS).await;
    assert!(refused.contains("grpc-status: 16"), "{refused}");
    let hurried = format!("{tagged}grpc-timeout: 500m\r\n");
    let late = http1(&rig, "POST /Probe/wait", &hurried, NO_ARGUMENTS).await;
    assert!(late.contains("grpc-status: 4"), "{late}");
    rig.expect(Event::Began).await;
    rig.expect(Event::Dropped).await;
    assert!(
        http1(&rig, "GET /who", "", b"")
            .await
            .ends_with("127.0.0.1")
    );

    let headers = [("content-type", "application/grpc-web"), ("tag", "two")];
    let (response, mut stream) = open(&connect(&rig).await, "/Probe/tags", &headers);
    stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
    let data = soon(response).await.unwrap().into_body().data().await;
    assert!(data.unwrap().unwrap().windows(3).any(|word| word == b"two"));
}
