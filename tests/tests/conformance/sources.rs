//! The error behind a status.

use std::error::Error;
use std::io::{self, ErrorKind};

use ringcall::{Channel, Code, Server, Status, inspect};

const ANY_PORT: &str = "127.0.0.1:0";

fn kind(status: &Status) -> Option<ErrorKind> {
    status.source()?.downcast_ref().map(io::Error::kind)
}

#[tokio::test]
async fn bind_tells_that_the_address_is_in_use() {
    let first = Server::builder().bind(ANY_PORT).await.unwrap();
    let second = Server::builder().bind(first.local_addr()).await;
    assert_eq!(kind(&second.unwrap_err()), Some(ErrorKind::AddrInUse));
}

#[tokio::test]
async fn a_source_survives_a_clone_and_does_not_reach_the_peer() {
    let status = Status::from(io::Error::from(ErrorKind::NotFound));
    assert_eq!(kind(&status.clone()), Some(ErrorKind::NotFound));
    let server = Server::builder().interceptor(move |_| Err(status.clone()));
    let server = server.bind(ANY_PORT).await.unwrap();
    let channel = Channel::lazy(server.local_addr());
    tokio::spawn(server.serve());
    let received = inspect::ping(&channel).await.unwrap_err();
    assert_eq!(received.code(), Code::NotFound);
    assert!(received.source().is_none());
}

#[tokio::test]
async fn connect_tells_that_the_connection_was_refused() {
    // A socket that does not listen keeps its port from others.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(ANY_PORT.parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    for connections in [1, 2] {
        let builder = Channel::builder(address).connections(connections);
        let of_call = inspect::ping(&builder.clone().lazy()).await.unwrap_err();
        for status in [builder.connect().await.unwrap_err(), of_call] {
            assert_eq!(kind(&status), Some(ErrorKind::ConnectionRefused));
        }
    }
}

#[tokio::test]
async fn connect_tells_that_a_socket_file_is_missing() {
    let folder = tempfile::tempdir().unwrap();
    let outcome = Channel::connect(format!("shm://{}/none", folder.path().display())).await;
    assert_eq!(kind(&outcome.unwrap_err()), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn a_layers_error_is_the_source() {
    let failing = tower::layer::layer_fn(|_| {
        tower::service_fn(|_| async { Err(io::Error::from(ErrorKind::BrokenPipe)) })
    });
    let channel = Channel::builder(ANY_PORT).layer(failing).lazy();
    let status = inspect::ping(&channel).await.unwrap_err();
    assert_eq!(kind(&status), Some(ErrorKind::BrokenPipe));
}
