//! Arguments that the server lacks, over gRPC.

use ringcall::{Channel, Server, Status, Streaming};

#[ringcall::service(name = "Store")]
trait OldStore {
    async fn clear(&self) -> Result<(), Status> {
        Ok(())
    }
}

#[ringcall::service(name = "Store")]
trait NewStore {
    async fn clear(&self, #[serde(default)] dry_run: bool) -> Result<(), Status>;
}

#[ringcall::service(name = "Queue", codec = Prost)]
trait OldQueue {
    async fn head(&self, mut items: Streaming<u32>) -> Result<u32, Status> {
        Ok(items.message().await?.unwrap_or_default())
    }
}

#[ringcall::service(name = "Queue", codec = Prost)]
trait NewQueue {
    async fn head(&self, skip: u32, items: Streaming<u32>) -> Result<u32, Status>;
}

impl OldStore for () {}
impl OldQueue for () {}

#[tokio::test]
async fn an_argument_that_the_server_lacks_fails_the_call_unless_it_is_its_default() {
    let builder = Server::builder()
        .accept_grpc(true)
        .add_service(OldStoreServer::new(()))
        .add_service(OldQueueServer::new(()));
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", server.local_addr());
    tokio::spawn(server.serve());
    let channel = Channel::connect(address).await.unwrap();

    let store = NewStoreClient::new(channel.clone());
    store.clear(false).await.unwrap();
    let status = store.clear(true).await.unwrap_err();
    assert!(status.message().contains("`dry_run`"), "{status}");

    let queue = NewQueueClient::new(channel);
    assert_eq!(queue.head(0, Streaming::iter([5])).await.unwrap(), 5);
    let status = queue.head(1, Streaming::iter([5])).await.unwrap_err();
    assert!(status.message().contains("`skip`"), "{status}");
}
