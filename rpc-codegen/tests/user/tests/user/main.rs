//! Calls through generated clients and servers.

mod archives;
mod arguments;
mod attributes;
mod codecs;
mod listing;
mod protos;
mod schemas;
mod traits;
mod versions;

use ringcall::{Channel, Server, ServerBuilder, Service, Status, Streaming};

/// Starts a server, and returns a channel to it.
async fn serve_all(builder: ServerBuilder) -> Channel {
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    Channel::connect(address).await.unwrap()
}

async fn serve<Client: From<Channel>>(service: impl Service) -> Client {
    serve_all(Server::builder().add_service(service))
        .await
        .into()
}

async fn collect<T>(mut stream: Streaming<T>) -> Result<Vec<T>, Status> {
    let mut items = Vec::new();
    while let Some(item) = stream.message().await? {
        items.push(item);
    }
    Ok(items)
}

/// Checks that a call was refused before its handler, in these words.
#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, words: &str) {
    let status = outcome.unwrap_err();
    assert!(status.message().contains(words), "{status}");
    assert!(!status.may_have_run(), "{status}");
    let before_the_handler = "cannot decode the request of ";
    assert!(status.message().starts_with(before_the_handler), "{status}");
}
