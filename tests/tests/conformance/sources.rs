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
