//! A channel's settings.

use super::Channel;
use crate::connection::{Settings, shared_setters};
use crate::service::middleware::{Stack, middleware_setters};
use crate::types::setting::within;
use crate::types::{Address, Status};

/// Sets up a [`Channel`]. A value that is out of range is [refused](crate#settings).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// # let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// # let address = server.local_addr();
/// # tokio::spawn(server.serve());
/// use std::time::Duration;
///
/// let channel = ringcall::Channel::builder(address)
///     .keepalive(Duration::from_secs(2))
///     .connections(2)
///     .connect()
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelBuilder {
    pub(super) addresses: Result<Vec<Address>, Status>,
    /// The addresses may be replaced later.
    pub(super) changeable: bool,
    pub(super) connections: usize,
    pub(super) settings: Settings,
    pub(super) middleware: Stack,
    #[cfg(feature = "grpc")]
    pub(super) ping_interval: Option<std::time::Duration>,
}

impl ChannelBuilder {
    pub(super) fn new(addresses: Result<Vec<Address>, Status>, changeable: bool) -> Self {
        let mut settings = Settings::default();
        // These two protect the server, which alone sets them.
        settings.parameters.calls = u64::MAX;
        settings.parameters.buffered = u64::MAX;
        Self {
            addresses,
            changeable,
            connections: 1,
            settings,
            middleware: Stack::default(),
            #[cfg(feature = "grpc")]
            ping_interval: None,
        }
    }

    shared_setters!(ClientTlsConfig);
    middleware_setters!();
    #[cfg(feature = "grpc")]
    crate::connection::grpc::ping_setter!();

    /// The connections to each server: 1 by default, and from 1 to 1,024. One connection is served
    /// by one task on each side, so more can use more cores. Calls are spread over them as on a
    /// [`balanced`](Channel::balanced) channel, with the same rules.
    pub fn connections(mut self, each: usize) -> Self {
        self.connections = each;
        self
    }

    /// Connects now, and fails if that does. Of several connections it waits for the first, and
    /// fails only if all do.
    pub async fn connect(self) -> Result<Channel, Status> {
        let channel = self.lazy();
        channel.balancer.connect().await?;
        Ok(channel)
    }

    /// Connects at the first call, which is also where a bad address or setting is reported.
    pub fn lazy(mut self) -> Channel {
        self.addresses = self.check().and(self.addresses);
        Channel::new(self)
    }

    pub(super) fn check(&self) -> Result<(), Status> {
        within("connections", self.connections, 1..=1024)?;
        #[cfg(feature = "grpc")]
        self.check_ping_interval()?;
        self.settings.check()
    }
}

pub(super) fn parse_all(
    addresses: impl IntoIterator<Item: ToString>,
) -> Result<Vec<Address>, Status> {
    let addresses = addresses.into_iter();
    addresses
        .map(|address| address.to_string().parse())
        .collect()
}
