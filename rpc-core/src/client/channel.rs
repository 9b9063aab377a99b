//! The untyped client, of one server or of several.

use std::sync::Arc;

use super::balancer::Balancer;
use super::builder::parse_all;
use super::middleware::ClientMiddleware;
use super::subchannel::Subchannel;
use super::{Call, ChannelBuilder};
use crate::connection::Connection;
use crate::connection::region::{
    Region, RegionHandle, RemoteRegion, memory_methods, no_connection,
};
use crate::memory::{Access, Body, Buffer, Pool};
use crate::types::{Counters, Method, Peer, Request, Response, Status};

/// A client's way to one server, or to [several](Self::balanced). Clones share its connections,
/// each of which carries many calls at once.
///
/// When a connection is lost its calls fail, and none that may have run is sent again. The next
/// call resolves the name, chooses a transport and connects anew.
///
/// A channel's tasks run on the tokio runtime that made it, so its callers need none. If there was
/// none, or that has stopped, it moves to the runtime of its next caller.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// # let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// # let address = server.local_addr();
/// # tokio::spawn(server.serve());
/// #[ringcall::service]
/// trait Clock {
///     async fn now(&self) -> Result<u64, ringcall::Status>;
/// }
///
/// let channel = ringcall::Channel::connect(address).await?;
/// println!("connected over {}", channel.peer().unwrap().transport());
/// let clock = ClockClient::from(channel.clone());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Channel {
    pub(super) balancer: Arc<Balancer>,
    pub(super) middleware: Option<Arc<ClientMiddleware>>,
}

impl Channel {
    /// Connects with the default settings.
    pub async fn connect(address: impl ToString) -> Result<Self, Status> {
        Self::builder(address).connect().await
    }

    /// A channel with the default settings that connects at its first call.
    pub fn lazy(address: impl ToString) -> Self {
        Self::builder(address).lazy()
    }

    /// Begins a channel with other settings. [`Address`](crate::Address) lists the forms of address.
    pub fn builder(address: impl ToString) -> ChannelBuilder {
        ChannelBuilder::new(parse_all([address]), false)
    }

    /// Begins a channel over replicas of one service. Each call goes to the less loaded of two
    /// connections drawn at random, and lost connections are replaced in the background. An
    /// address that is given twice counts once. A name stands for all its IP addresses, which are
    /// [followed](ChannelBuilder::dns_refresh_interval), and a replica that is
    /// [not serving](ChannelBuilder::health_check) gets no calls.
    ///
    /// Nobody knows which server a call will reach, so such a channel has no regions or ordered
    /// calls, and its [`alloc`](Self::alloc) takes memory that no server can see. Its
    /// [`members`](Self::members) have them.
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), ringcall::Status> {
    /// let channel = ringcall::Channel::balanced(["a:7000", "b:7000"]).connect().await?;
    /// channel.set_addresses(["b:7000", "c:7000"])?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn balanced(addresses: impl IntoIterator<Item: ToString>) -> ChannelBuilder {
        ChannelBuilder::new(parse_all(addresses), true)
    }

    /// Replaces the addresses of a [`balanced`](Self::balanced) channel and its clones. Those that
    /// stay keep their connections. The others get no new calls, and close when theirs have ended.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if any address is malformed or the builder had a bad setting, and
    /// `FailedPrecondition` on another kind of channel. Nothing changes then.
    pub fn set_addresses(
        &self,
        addresses: impl IntoIterator<Item: ToString>,
    ) -> Result<(), Status> {
        if !self.balancer.config.changeable {
            let problem = "this channel's address is fixed; make it with `Channel::balanced`";
            return Err(Status::failed_precondition(problem));
        }
        self.balancer.config.check()?;
        self.balancer.set_addresses(&parse_all(addresses)?);
        Ok(())
    }

    /// A plain channel for each connection that now takes calls, in the order of
    /// [`peers`](Self::peers). It has this channel's settings and middleware, and can do what a
    /// balanced one cannot: regions, and ordered calls.
    ///
    /// Each begins on that very connection, and keeps it open. If that is lost, it connects to the
    /// same address anew.
    pub fn members(&self) -> Vec<Self> {
        let member = |(address, subchannel): (_, Option<Arc<Subchannel>>)| {
            let subchannel = subchannel.filter(|subchannel| subchannel.takes_calls())?;
            Some(self.moved_to(self.balancer.member(address, &subchannel)))
        };
        self.balancer
            .list()
            .into_iter()
            .filter_map(member)
            .collect()
    }

    pub(super) fn new(balancer: Arc<Balancer>) -> Self {
        let mut channel = Self {
            balancer,
            middleware: None,
        };
        channel.middleware = ClientMiddleware::new(&channel.balancer.config, &channel);
        channel
    }

    /// Makes a call from encoded messages. Stubs are built on this.
    ///
    /// The bodies are streams exactly where the method's shape says so. `finish` turns the outcome
    /// into the caller's types.
    #[inline]
    pub fn call<T, E>(
        &self,
        method: &'static Method,
        request: Result<Request<Body>, Status>,
        finish: fn(Result<Response<Body>, Status>) -> Result<T, E>,
    ) -> Call<'_, T, E> {
        Call::new(self, method, request, finish)
    }

    /// The server at the other end of the latest connection, and the transport that was chosen.
    /// With several connections, it is the first of [`peers`](Self::peers) while there are any.
    pub fn peer(&self) -> Option<Peer> {
        let subchannel = self.balancer.ready.load().first().cloned();
        let subchannel = subchannel.or_else(|| self.latest().next())?;
        Some(subchannel.origin().peer().clone())
    }

    /// The server at the other end of each connection that now takes calls.
    pub fn peers(&self) -> Vec<Peer> {
        let open = self.latest().filter(|subchannel| subchannel.takes_calls());
        open.map(|subchannel| subchannel.origin().peer().clone())
            .collect()
    }

    /// The counters of the latest connection, which are zero before the first. With several
    /// connections they are the sums, which fall when one is replaced or removed.
    pub fn counters(&self) -> Counters {
        let each = self
            .latest()
            .map(|subchannel| subchannel.origin().counters());
        each.fold(Counters::default(), Counters::plus)
    }

    fn latest(&self) -> impl Iterator<Item = Arc<Subchannel>> {
        let endpoints = self.balancer.list().into_iter();
        endpoints.filter_map(|(_, subchannel)| subchannel)
    }

    memory_methods!();

    fn carrier(&self) -> Result<Arc<Connection>, Status> {
        self.current().ok_or_else(no_connection)
    }

    /// The latest ringcall connection, unless calls may take others.
    fn current(&self) -> Option<Arc<Connection>> {
        if self.balancer.balanced {
            return None;
        }
        let connection = |subchannel: &Subchannel| subchannel.connection().cloned();
        match self.balancer.ready.load().first() {
            Some(subchannel) => connection(subchannel),
            None => connection(&*self.latest().next()?),
        }
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let endpoints = self.balancer.list().into_iter();
        let mut addresses: Vec<_> = endpoints.map(|(address, _)| address.to_string()).collect();
        addresses.dedup();
        f.debug_struct("Channel")
            .field("addresses", &addresses)
            .field("peers", &self.peers())
            .finish()
    }
}
