//! A channel's settings.

use std::time::Duration;

use super::Channel;
use super::balancer::Balancer;
use crate::connection::{Settings, shared_setters};
use crate::service::middleware::{Stack, middleware_setters};
use crate::types::setting::{at_least, within};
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
    /// It has replicas, whose addresses may be replaced later.
    pub(super) changeable: bool,
    pub(super) connections: usize,
    pub(super) dns_refresh_interval: Duration,
    pub(super) settings: Settings,
    pub(super) middleware: Stack,
    pub(super) timeout: Option<Duration>,
    #[cfg(feature = "grpc")]
    pub(super) grpc: crate::connection::grpc::Config,
}

impl ChannelBuilder {
    pub(super) fn new(addresses: Result<Vec<Address>, Status>, changeable: bool) -> Self {
        let mut settings = Settings::default();
        // These two protect the server, which alone sets them.
        settings.parameters.calls = u64::MAX;
        settings.parameters.buffered = u64::MAX;
        let changeable = changeable || addresses.iter().flatten().any(|address| address.dns);
        settings.transports.health_service = changeable.then(String::new);
        Self {
            addresses,
            dns_refresh_interval: Duration::from_secs(5),
            changeable,
            connections: 1,
            settings,
            middleware: Stack::default(),
            timeout: None,
            #[cfg(feature = "grpc")]
            grpc: Default::default(),
        }
    }

    shared_setters!(ClientTlsConfig);
    middleware_setters!();
    #[cfg(feature = "grpc")]
    crate::connection::grpc::grpc_setters!();

    /// The connections to each server: 1 by default, and from 1 to 1,024. One connection is served
    /// by one task on each side, so more can use more cores. Calls are spread over them as on a
    /// [`balanced`](Channel::balanced) channel, with the same rules.
    pub fn connections(mut self, each: usize) -> Self {
        self.connections = each;
        self
    }

    /// Fails a call with `DeadlineExceeded` if its response has not come within this time, as
    /// tonic's `Endpoint::timeout` does. A stream of replies must only begin by then. It is off by
    /// default, and at least 1 ms. A call's own timeout holds too.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How often a [`balanced`](Channel::balanced) channel looks its names up: every 5 s by
    /// default, and at most every 10 ms. It also does so when a connection is lost.
    pub fn dns_refresh_interval(mut self, interval: Duration) -> Self {
        self.dns_refresh_interval = interval;
        self
    }

    /// Calls a replica only while its [`Health`](crate::Health), or gRPC's health service, does not
    /// have this service as not serving. For a [`balanced`](Channel::balanced) channel the default
    /// is `Some("")`, the server as a whole. For others it is `None`, which ignores health.
    pub fn health_check(mut self, service: Option<&str>) -> Self {
        self.settings.transports.health_service = service.map(Into::into);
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
        Channel::new(Balancer::new(self))
    }

    pub(super) fn check(&self) -> Result<(), Status> {
        within("connections", self.connections, 1..=1024)?;
        if let Some(timeout) = self.timeout {
            at_least("timeout", timeout, Duration::from_millis(1))?;
        }
        at_least(
            "dns_refresh_interval",
            self.dns_refresh_interval,
            Duration::from_millis(10),
        )?;
        #[cfg(feature = "grpc")]
        self.grpc.check()?;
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
