//! Servers that stop once and come back at the same address, so that a channel has to reconnect.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use ringcall::{Channel, Code, ServerBuilder, Status};
use tokio_util::sync::CancellationToken;

#[ringcall::service]
trait Restart {
    /// A server that has restarted gives its address. Any other begins to restart.
    async fn restart(&self) -> Result<Option<String>, Status>;
}

enum Life {
    First(CancellationToken),
    Second(String),
}

impl Restart for Life {
    async fn restart(&self) -> Result<Option<String>, Status> {
        match self {
            Self::First(stop) => stop.cancel(),
            Self::Second(address) => return Ok(Some(address.clone())),
        }
        Ok(None)
    }
}

/// Binds `first`, which makes way for `second` when asked. Gives their address, and what runs them.
pub(super) async fn bind(
    [first, second]: [ServerBuilder; 2],
    address: &str,
) -> Result<(String, impl Future<Output = Result<(), Status>> + use<>)> {
    let stop = CancellationToken::new();
    let first = first.add_service(RestartServer::new(Life::First(stop.clone())));
    let first = first.bind(address).await?;
    let address = first.local_addr().to_string();
    let second = second.add_service(RestartServer::new(Life::Second(address.clone())));
    Ok((address.clone(), async move {
        first.serve_with_shutdown(stop.cancelled()).await?;
        second.bind(address).await?.serve().await
    }))
}

/// Returns once each of the channel's servers has restarted, and has answered it since.
pub(super) async fn reconnect(channel: &Channel, servers: usize) -> Result<()> {
    let (client, mut restarted) = (RestartClient::from(channel.clone()), HashSet::new());
    while restarted.len() < servers {
        match client.restart().await {
            Err(status) if status.code() == Code::Unavailable => {}
            answer => restarted.extend(answer?),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
