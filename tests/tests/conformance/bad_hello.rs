//! Strangers and other versions, at either end of the hello.

use std::time::Duration;

use ringcall::{Channel, Code, Status};
use ringcall_tests::mirror::Blob;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Client, HOUR, Route, assert_mentions, failure, run};
use crate::mock::{self, VERSION, hello, read_hello, read_until_closed, terms};

on_every_transport!(
    a_stranger_is_closed_at_once_and_harms_nobody,
    a_client_of_another_version_is_told_this_one,
    a_hello_that_never_ends_runs_out_of_time,
    unfinished_hellos_hold_up_no_other_client,
);

async fn a_stranger_is_closed_at_once_and_harms_nobody(route: Route) {
    let server = route.local(|server| server.hello_timeout(HOUR)).await;
    let client = Client::connect(&server.address).await;
    let held = client.start_hold("bystander").await;
    let mut announces_four_gib = hello(VERSION, b"");
    announces_four_gib[12..].fill(0xff);
    for opening in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
        b"\n",
        &Blob::new(1, 3000).data,
        &announces_four_gib,
        &hello(VERSION, &[0xff; 40]),
    ] {
        let mut socket = mock::socket(&server.address).await;
        socket.write_all(opening).await.unwrap();
        read_until_closed(&mut socket).await;
    }
    client.finish_hold("bystander", held).await;
    Client::connect(&server.address).await.ping().await;
}

async fn a_client_of_another_version_is_told_this_one(route: Route) {
    let server = route.local(|server| server.hello_timeout(HOUR)).await;
    for version in [VERSION - 1, 99] {
        let mut socket = mock::socket(&server.address).await;
        let proposal = hello(version, &terms(Some(route.transport().scheme())));
        socket.write_all(&proposal).await.unwrap();
        assert_eq!(read_hello(&mut socket).await, VERSION);
        read_until_closed(&mut socket).await;
    }
    Client::connect(&server.address).await.ping().await;
}

/// Ways to start a hello and not finish it.
fn unfinished(route: Route) -> Vec<Vec<u8>> {
    let proposal = hello(VERSION, &terms(Some(route.transport().scheme())));
    let mut openings = vec![vec![], proposal[..3].into(), proposal[..20].into()];
    if route == Route::Shm {
        // The server makes an offer, which is never taken.
        openings.push(proposal);
    }
    openings
}

async fn a_hello_that_never_ends_runs_out_of_time(route: Route) {
    let moment = Duration::from_millis(100);
    let server = route.local(|server| server.hello_timeout(moment)).await;
    for opening in unfinished(route) {
        let mut socket = mock::socket(&server.address).await;
        // On a slow machine the time may be up already.
        let _ = socket.write_all(&opening).await;
        read_until_closed(&mut socket).await;
    }
}

async fn unfinished_hellos_hold_up_no_other_client(route: Route) {
    let server = route.local(|server| server.hello_timeout(HOUR)).await;
    let mut sockets = Vec::new();
    for opening in unfinished(route).iter().cycle().take(40) {
        let mut socket = mock::socket(&server.address).await;
        socket.write_all(opening).await.unwrap();
        sockets.push(socket);
    }
    Client::connect(&server.address).await.ping().await;
}

/// Plays a server that answers the hello with `answer` and the first call with `reply`, and then
/// waits for the client to close. Returns what came of the client's call.
async fn call_a_mock_server(answer: &[u8], reply: Option<&[u8]>) -> Result<(), Status> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let server = async {
        let (mut socket, _): (TcpStream, _) = listener.accept().await.unwrap();
        read_hello(&mut socket).await;
        socket.write_all(answer).await.unwrap();
        if let Some(reply) = reply {
            socket.peek(&mut [0]).await.unwrap();
            socket.write_all(reply).await.unwrap();
        }
        read_until_closed(&mut socket).await;
    };
    let client = async {
        let channel = Channel::builder(address)
            .hello_timeout(HOUR)
            .keepalive(HOUR);
        Client::from(channel.connect().await?).echo(0, 0).await
    };
    tokio::join!(server, client).1
}

#[test]
fn a_client_says_what_is_wrong_with_a_servers_hello() {
    run(async {
        let web = call_a_mock_server(b"HTTP/1.1 400 \x1b[2J", None).await;
        assert_mentions(failure(web, Code::Unavailable), &["not speak", "HTTP"]);
        let newer = call_a_mock_server(&hello(99, b""), None).await;
        assert_mentions(newer.unwrap_err(), &["version 99", "version 2"]);
    });
}

#[test]
fn a_client_gives_up_on_a_silent_server() {
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let channel = Channel::builder(listener.local_addr().unwrap());
        let outcome = channel.hello_timeout(Duration::from_millis(50)).connect();
        assert!(!failure(outcome.await, Code::Unavailable).may_have_run());
    });
}

#[test]
fn a_client_ends_the_connection_of_a_server_that_sends_nonsense() {
    run(async {
        let packet = |frame: Vec<u8>| mock::record(frame.len() as u32, &frame);
        for (reply, fault) in [
            (packet(vec![0xee; 12]), "unknown kind"),
            (mock::record(1 << 30, b""), "packet of"),
            (
                packet(mock::frame(mock::MESSAGE, mock::LAST, 77, b"")),
                "not made",
            ),
            (
                packet(mock::length(mock::MESSAGE, mock::SPLIT, 0, 1 << 40)),
                "limit",
            ),
        ] {
            let outcome = call_a_mock_server(&hello(VERSION, &terms(None)), Some(&reply)).await;
            let status = outcome.unwrap_err();
            assert_mentions(&status, &["protocol error", fault]);
            assert!(status.may_have_run());
        }
    });
}
