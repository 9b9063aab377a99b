//! Balanced channels whose members are gRPC servers.

use std::time::Duration;

use ringcall::{Channel, Server, Status};
use tokio::sync::oneshot;

use crate::probe::soon;

#[ringcall::service]
trait Named {
    async fn name(&self) -> Result<u8, Status>;
}

impl Named for u8 {
    async fn name(&self) -> Result<u8, Status> {
        Ok(*self)
    }
}

/// Returns the server's address, and what shuts it down when dropped.
async fn serve(name: u8, address: &str) -> (String, oneshot::Sender<()>) {
    let builder = Server::builder().add_service(NamedServer::new(name));
    let server = builder.accept_grpc(true).bind(address).await.unwrap();
    let (address, (stop, signal)) = (server.local_addr().to_string(), oneshot::channel());
    tokio::spawn(server.serve_with_shutdown(signal));
    (address, stop)
}

async fn until_peers(channel: &Channel, count: usize) {
    while channel.peers().len() != count {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// The servers that answer 100 calls, none of which may fail.
async fn names(channel: &Channel) -> Vec<u8> {
    let (client, mut names) = (NamedClient::from(channel.clone()), Vec::new());
    for _ in 0..100 {
        names.push(client.name().await.unwrap());
    }
    names.sort_unstable();
    names.dedup();
    names
}

#[tokio::test]
async fn a_grpc_member_shares_calls_leaves_with_none_lost_and_rejoins() {
    let (native, _stop) = serve(1, "127.0.0.1:0").await;
    let (grpc, stop) = serve(2, "127.0.0.1:0").await;
    let builder = Channel::balanced([native, format!("http://{grpc}")]);
    let channel = builder.connect().await.unwrap();
    soon(until_peers(&channel, 2)).await;
    assert_eq!(names(&channel).await, [1, 2]);

    drop(stop);
    names(&channel).await;
    soon(until_peers(&channel, 1)).await;
    assert_eq!(names(&channel).await, [1]);

    let _back = serve(3, &grpc).await;
    soon(until_peers(&channel, 2)).await;
    assert_eq!(names(&channel).await, [1, 3]);
}
