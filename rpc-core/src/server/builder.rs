//! A server's settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::completion::Counts;
use super::{Health, Routes, Server, Service, inspect};
use crate::connection::{Settings, shared_setters};
use crate::service::middleware::{Stack, middleware_setters};
use crate::sys::timer;
use crate::transport::Listener;
use crate::types::setting::{at_least, refused};
use crate::types::{Address, Place, Status};

/// Sets up a [`Server`]. A value that is out of range is [refused](crate#settings).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// use std::time::Duration;
///
/// let server = ringcall::Server::builder()
///     .max_message_size(1 << 20)
///     .shutdown_grace(Duration::from_secs(5))
///     .bind("127.0.0.1:0")
///     .await?;
/// println!("listening at {}", server.local_addr());
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    pub(super) routes: Routes,
    pub(super) counts: Arc<Counts>,
    pub(super) settings: Settings,
    pub(super) max_calls: usize,
    pub(super) max_buffered_bytes: usize,
    pub(super) max_connections: usize,
    pub(super) shutdown_grace: Duration,
    pub(super) max_connection_age: Option<Duration>,
    pub(super) max_connection_age_grace: Option<Duration>,
    socket_file_mode: u32,
    reuse_port: bool,
    listing: bool,
    pub(super) middleware: Stack,
    pub(super) health: Health,
    #[cfg(feature = "grpc")]
    pub(super) accept_grpc: bool,
    #[cfg(feature = "grpc")]
    pub(super) grpc: crate::connection::grpc::Config,
    /// The routes without the leading interceptors, which gRPC runs before it reads a message.
    #[cfg(feature = "grpc")]
    pub(super) grpc_routes: Routes,
    /// By service, the size up to which gRPC reads and decompresses a message.
    #[cfg(feature = "grpc")]
    pub(super) decoding_limits: std::collections::BTreeMap<&'static str, usize>,
    #[cfg(feature = "http")]
    pub(super) http: super::http::Services,
}

impl ServerBuilder {
    pub(super) fn new() -> Self {
        Self {
            routes: Routes::new(),
            counts: Arc::default(),
            settings: Settings::default(),
            max_calls: 1 << 17,
            max_buffered_bytes: usize::try_from(4_u64 << 30).unwrap_or(usize::MAX),
            max_connections: 1 << 14,
            shutdown_grace: Duration::from_secs(20),
            max_connection_age: None,
            max_connection_age_grace: None,
            reuse_port: false,
            health: Health::default(),
            socket_file_mode: 0o600,
            listing: true,
            middleware: Stack::default(),
            #[cfg(feature = "grpc")]
            accept_grpc: false,
            #[cfg(feature = "grpc")]
            grpc: Default::default(),
            #[cfg(feature = "grpc")]
            grpc_routes: Routes::new(),
            #[cfg(feature = "grpc")]
            decoding_limits: Default::default(),
            #[cfg(feature = "http")]
            http: Default::default(),
        }
    }

    /// Serves the methods of `service`. Adding a method twice makes [`bind`](Self::bind) fail.
    pub fn add_service(mut self, service: impl Service) -> Self {
        service.register(&mut self.routes);
        self
    }

    shared_setters!(ServerTlsConfig);
    middleware_setters!();
    #[cfg(feature = "grpc")]
    crate::connection::grpc::grpc_setters!();

    /// Also answers gRPC clients, on the same port and with the same handlers, middleware, TLS and
    /// limits, and adds gRPC's [health](crate::Health) and reflection services. Off by default.
    #[cfg(feature = "grpc")]
    pub fn accept_grpc(mut self, accept: bool) -> Self {
        self.accept_grpc = accept;
        self
    }

    /// Whether clients may ask what the server serves, through
    /// [`inspect::list`](crate::inspect::list) or gRPC's reflection. On by default. When it is off
    /// they get `Unimplemented`, and no error tells a real method from a made-up one: calls to both
    /// meet the middleware.
    pub fn listing(mut self, allow: bool) -> Self {
        self.listing = allow;
        self
    }

    /// The calls that one connection may have running: 4,096 by default, and at least 1.
    /// Further calls wait in the client. Calls that handlers make may pass it by an eighth, so that
    /// none waits behind the calls that wait for it.
    pub fn max_calls_per_connection(mut self, calls: usize) -> Self {
        self.settings.parameters.calls = calls as u64;
        self
    }

    /// The calls that all connections together may have running or waiting to: 131,072 by default,
    /// and at least 1. Further calls fail with `ResourceExhausted`. Each connection keeps a share.
    pub fn max_calls(mut self, calls: usize) -> Self {
        self.max_calls = calls;
        self
    }

    /// The part of [`max_buffered_bytes`](Self::max_buffered_bytes) that one connection may hold:
    /// 1 GiB by default.
    pub fn max_buffered_bytes_per_connection(mut self, bytes: usize) -> Self {
        self.settings.parameters.buffered = bytes as u64;
        self
    }

    /// The memory that the server holds for all its clients' requests, replies and streams: 4 GiB by
    /// default. When it is full, senders wait and no call fails. Less than 8 MiB counts as that, and
    /// there is always room for one request and one reply of any size.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.max_buffered_bytes = bytes;
        self
    }

    /// The connections that may be open: 16,384 by default, and at least 1. Further clients get
    /// `ResourceExhausted`.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.max_connections = connections;
        self
    }

    /// How long running calls may go on after the signal to shut down: 20 s by default, which is
    /// within the 30 s after which Kubernetes kills a pod.
    pub fn shutdown_grace(mut self, time: Duration) -> Self {
        self.shutdown_grace = time;
        self
    }

    /// Asks a client to make its new calls on a new connection once one is about this old, give or
    /// take a tenth. That spreads clients over the replicas behind a TCP load balancer, and fails
    /// no call. It is off by default, and at least 10 ms.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.max_connection_age = Some(age);
        self
    }

    /// Closes a connection this long after its [age](Self::max_connection_age), which fails the
    /// calls that it still has. By default they may take for ever.
    pub fn max_connection_age_grace(mut self, time: Duration) -> Self {
        self.max_connection_age_grace = Some(time);
        self
    }

    /// Sets `SO_REUSEPORT`, so that other servers of this user can listen on the same port, and
    /// the kernel shares new connections among them. Off by default.
    pub fn reuse_port(mut self, reuse: bool) -> Self {
        self.reuse_port = reuse;
        self
    }

    /// The server's [`Health`], for a probe that must be made before the server is.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// The permissions of a socket file, whose writers may connect: `0o600` by default, and at most
    /// `0o777`.
    pub fn socket_file_mode(mut self, mode: u32) -> Self {
        self.socket_file_mode = mode;
        self
    }

    /// Listens at `address`, and at each IP address of a name. `host:port` offers shared memory,
    /// RDMA and TCP, and a scheme only its own transport. A socket file, `shm:` or `unix:`, offers
    /// shared memory.
    pub async fn bind(mut self, address: impl ToString) -> Result<Server, Status> {
        self.prepare()?;
        let address: Address = address.to_string().parse()?;
        let is_file = matches!(address.place, Place::File(_));
        #[cfg(feature = "grpc")]
        let is_file = is_file && self.accept_grpc;
        if address.dns || (address.grpc.is_some() && !is_file) {
            return Err(Status::invalid_argument(format!(
                "cannot listen at {address}; bind host:port or unix:path, with accept_grpc"
            )));
        }
        timer::start()?;
        let bound = Listener::bind(&address, self.socket_file_mode, self.reuse_port).await;
        let (listener, address) = bound.map_err(|error| {
            Status::unavailable(format!("cannot listen at {address}: {error}")).with_source(error)
        })?;
        Ok(Server::new(self, listener, address))
    }

    /// Takes over a socket that listens already, such as one from systemd. It offers all that
    /// `host:port` does.
    pub fn listen(mut self, listener: tokio::net::TcpListener) -> Result<Server, Status> {
        self.prepare()?;
        timer::start()?;
        let address = Address::new(None, Place::Network(listener.local_addr()?.to_string()));
        Ok(Server::new(
            self,
            Listener::Network(vec![listener]),
            address,
        ))
    }

    /// [Binds](Self::bind) and [serves](Server::serve), as tonic's builder does. The type of
    /// `"0.0.0.0:7000".parse()?` is inferred here, which it cannot be for `bind`.
    pub async fn serve(self, address: SocketAddr) -> Result<(), Status> {
        self.bind(address).await?.serve().await
    }

    /// The same, [until `signal`](Server::serve_with_shutdown).
    pub async fn serve_with_shutdown(
        self,
        address: SocketAddr,
        signal: impl Future,
    ) -> Result<(), Status> {
        self.bind(address).await?.serve_with_shutdown(signal).await
    }

    /// Checks the settings, and completes the routes.
    pub(super) fn prepare(&mut self) -> Result<(), Status> {
        self.check()?;
        #[cfg(feature = "http")]
        if !self.http.is_empty() {
            let options = &mut self.settings.transports;
            (options.http1, options.http2) = (true, true);
        }
        #[cfg(feature = "grpc")]
        if self.accept_grpc {
            if !self.listing {
                self.refuse_reflection();
            }
            self.routes.add_standard_services(&self.health)?;
            self.settings.transports.http2 = true;
        }
        self.health
            .start(self.routes.methods().map(|method| method.service()));
        let (methods, descriptors) = (self.routes.methods(), &self.routes.descriptors);
        let listing = self.listing.then(|| inspect::listing(methods, descriptors));
        inspect::register(&mut self.routes, listing);
        if !self.listing {
            self.routes.hide_names();
        }
        self.routes.check()?;
        self.routes.protect(&self.counts);
        self.routes.apply_options();
        #[cfg(feature = "grpc")]
        for (service, options) in &self.routes.options {
            let limit = options.max_decoding_message_size;
            self.decoding_limits
                .extend(limit.map(|limit| (*service, limit)));
        }
        let routes = std::mem::replace(&mut self.routes, Routes::new());
        let layered = routes.behind_layers(&self.middleware);
        self.routes = layered.behind_interceptors(&self.middleware.leading);
        #[cfg(feature = "grpc")]
        {
            self.grpc_routes = layered;
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Status> {
        at_least(
            "max_calls_per_connection",
            self.settings.parameters.calls,
            1,
        )?;
        at_least("max_calls", self.max_calls, 1)?;
        at_least("max_connections", self.max_connections, 1)?;
        if let Some(age) = self.max_connection_age {
            at_least("max_connection_age", age, Duration::from_millis(10))?;
        }
        if self.socket_file_mode > 0o777 {
            let mode = self.socket_file_mode;
            return Err(refused(
                "socket_file_mode",
                "at most 0o777",
                format_args!("{mode:#o}"),
            ));
        }
        #[cfg(feature = "grpc")]
        self.grpc.check()?;
        self.settings.check()
    }

    /// Takes the place of the standard reflection, unless a service of the user's already has.
    #[cfg(feature = "grpc")]
    fn refuse_reflection(&mut self) {
        for (method, _) in crate::server::grpc::Reflection::VERSIONS {
            if self.routes.get(method.service(), method.name()).is_err() {
                inspect::refuse(&mut self.routes, method);
            }
        }
    }
}
