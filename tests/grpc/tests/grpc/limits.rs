//! Limits and deadlines hold over gRPC as they do on ringcall's own connections.

use std::future::poll_fn;
use std::time::Duration;

use h2::Reason;
use ringcall::{Code, Server, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::bare::{GRPC, NO_ARGUMENTS, connect, mock, open, response, status};
use crate::probe::{Event, ProbeClient, Rig, code, silent, soon};

#[tokio::test]
async fn handlers_that_outlive_their_streams_count_against_the_connections_calls() {
    #[ringcall::service]
    trait Absent {
        async fn call(&self) -> Result<(), Status>;
    }

    let mut rig = Rig::new(Server::builder().max_calls_per_connection(2)).await;
    let channel = rig.channel("http").lazy();
    let client = ProbeClient::from(channel.clone());
    for _ in 0..2 {
        rig.begin(&mut client.commit()).await;
    }
    for _ in 0..20 {
        let abandoned = client.commit().timeout(Duration::from_millis(5)).await;
        assert_eq!(code(abandoned), Code::DeadlineExceeded);
    }
    // The server answers this with no handler, after it has seen the resets.
    let absent = soon(AbsentClient::from(channel).call()).await;
    assert_eq!(code(absent), Code::Unimplemented);
    rig.open_gate();
    rig.expect(Event::Finished).await;
    soon(client.tags()).await.unwrap();
    rig.open_gate();
    rig.expect(Event::Finished).await;
}

#[tokio::test]
async fn a_call_that_arrives_with_its_reset_starts_no_handler() {
    let mut rig = Rig::plain().await;
    let client = connect(&rig).await;
    for _ in 0..50 {
        let (_, mut stream) = open(&client, "/Probe/commit", &[GRPC]);
        stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
        stream.send_reset(Reason::CANCEL);
    }
    let (response, mut stream) = open(&client, "/Probe/count", &[GRPC]);
    stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
    assert_eq!(status(soon(response).await.unwrap()).await, Code::Ok);
    rig.expect(Event::Began).await;
    rig.expect(Event::Finished).await;
}

#[tokio::test]
async fn a_client_that_is_silent_after_the_preface_loses_its_connection() {
    let rig = Rig::new(Server::builder().hello_timeout(Duration::from_millis(200))).await;
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let settings = b"\0\0\0\x04\0\0\0\0\0";
    for sent in [0, 5, settings.len()] {
        let mut socket = TcpStream::connect(&rig.place).await.unwrap();
        let greeting = [preface, &settings[..sent]].concat();
        socket.write_all(&greeting).await.unwrap();
        soon(socket.read_to_end(&mut Vec::new())).await.unwrap();
    }
}

#[tokio::test]
async fn at_the_deadline_the_server_resets_a_stream_whose_client_does_not_read() {
    let rig = Rig::plain().await;
    let socket = TcpStream::connect(&rig.place).await.unwrap();
    let mut builder = h2::client::Builder::new();
    let handshake = builder.initial_window_size(0).handshake(socket);
    let (client, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let ends = ["/Probe/tags", "/Probe/flood"].map(async |path| {
        let (_unread, mut stream) = open(&client, path, &[GRPC, ("grpc-timeout", "1S")]);
        stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
        poll_fn(|cx| stream.poll_reset(cx)).await.unwrap()
    });
    let reasons = soon(futures_util::future::join_all(ends)).await;
    assert_eq!(reasons, [Reason::CANCEL; 2]);
}

#[tokio::test]
async fn at_the_deadline_the_client_resets_a_stream_that_nobody_reads() {
    let (opened, mut streams) = mpsc::unbounded_channel();
    let client = mock(move |mut respond| {
        let stream = respond.send_response(response(200, &[GRPC]), false);
        opened.send(stream.unwrap()).unwrap();
    });
    let (client, second) = (client.await, Duration::from_secs(1));
    let mut one_way = client.end_with(0).timeout(second).await.unwrap();
    let mut both_ways = client.flood(silent()).timeout(second).await.unwrap();
    for _ in 0..2 {
        let mut stream = streams.recv().await.unwrap();
        let reason = soon(poll_fn(|cx| stream.poll_reset(cx))).await;
        assert_eq!(reason.unwrap(), Reason::CANCEL);
    }
    assert_eq!(code(one_way.message().await), Code::DeadlineExceeded);
    assert_eq!(code(both_ways.message().await), Code::DeadlineExceeded);
}

#[tokio::test]
async fn the_replies_of_a_method_that_runs_to_completion_pass_on_no_deadline() {
    let rig = Rig::plain().await;
    let client = rig.client("http");
    let call = client.ask_time_left(format!("http://{}", rig.place));
    let mut replies = call.timeout(Duration::from_secs(600)).await.unwrap();
    assert_eq!(replies.message().await.unwrap(), Some(None));
}

#[tokio::test]
async fn a_ping_interval_of_zero_is_refused() {
    let server = Server::builder().grpc_ping_interval(Duration::ZERO);
    let channel =
        ringcall::Channel::builder("http://127.0.0.1:0").grpc_ping_interval(Duration::ZERO);
    for status in [
        server.bind("127.0.0.1:0").await.unwrap_err(),
        channel.connect().await.unwrap_err(),
    ] {
        assert!(
            status.message().starts_with("grpc_ping_interval must"),
            "{status}"
        );
    }
}
