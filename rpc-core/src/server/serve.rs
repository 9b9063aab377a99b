//! The accept loop, and shutdown.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinSet;

use super::ServerBuilder;
use super::dispatch::Dispatcher;
use super::in_flight::InFlight;
use super::throttle::Throttle;
use crate::connection::{self, Connection};
use crate::protocol::{Budget, Side};
use crate::service::telemetry;
use crate::sys::fork::LeakInChild;
use crate::sys::timer;
use crate::transport::{self, Accepted, Established, Listener, Socket};
use crate::types::{Address, Code, Origin, Status};

/// The pause after a failure to accept, which is most often a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A server that is listening. It answers once [`serve`](Self::serve) runs.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// let (stop, stopped) = tokio::sync::oneshot::channel();
/// # stop.send(()).unwrap();
/// server.serve_with_shutdown(async { stopped.await.unwrap_or(()) }).await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a server answers nothing until `serve` is awaited"]
pub struct Server {
    listener: LeakInChild<Listener>,
    shared: Arc<Shared>,
}

/// What all of a server's connections share.
pub(super) struct Shared {
    pub(super) config: ServerBuilder,
    address: Address,
    /// The log lines of connections that fail while being accepted, in the hello, and later.
    unaccepted: Throttle,
    turned_away: Throttle,
    closed: Throttle,
    /// The bytes that may still be buffered.
    allowance: Arc<AtomicUsize>,
}

impl Server {
    /// Begins a server with the default settings.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    pub(super) fn new(config: ServerBuilder, listener: Listener, address: Address) -> Self {
        let shared = Arc::new(Shared {
            allowance: Arc::new(AtomicUsize::new(config.max_buffered_bytes)),
            config,
            address,
            unaccepted: Throttle::default(),
            turned_away: Throttle::default(),
            closed: Throttle::default(),
        });
        let listener = LeakInChild::new(listener);
        Self { listener, shared }
    }

    /// Where the server listens, with the port that it got.
    pub fn local_addr(&self) -> Address {
        self.shared.address.clone()
    }

    /// What gRPC's health checks are told, under [`accept_grpc`](ServerBuilder::accept_grpc).
    #[cfg(feature = "grpc")]
    pub fn health(&self) -> super::Health {
        self.shared.config.health.clone()
    }

    /// Serves for ever. Dropping the future closes every connection.
    pub async fn serve(self) -> Result<(), Status> {
        self.serve_with_shutdown(std::future::pending::<()>()).await
    }

    /// Serves until `signal` completes. New calls are then refused, and running ones get the
    /// [grace period](ServerBuilder::shutdown_grace) to finish before their connections close.
    ///
    /// # Errors
    ///
    /// `DeadlineExceeded` if a `run_to_completion` handler has not finished by then.
    pub async fn serve_with_shutdown(self, signal: impl Future) -> Result<(), Status> {
        let Self { listener, shared } = self;
        let (stop, stopping) = watch::channel(false);
        let mut connections = JoinSet::new();
        let mut signal = pin!(async {
            signal.await;
        });
        loop {
            let socket = tokio::select! {
                biased;
                () = &mut signal => break,
                Some(_) = connections.join_next() => continue,
                socket = listener.accept() => socket,
            };
            let limit = shared.config.max_connections;
            match socket {
                Ok(socket) if connections.len() < limit => {
                    connections.spawn(shared.clone().carry(socket, stopping.clone()));
                }
                Ok(socket) => {
                    let reason = format!("the server has its max_connections of {limit}");
                    transport::refuse(&socket, reason);
                }
                Err(error) => {
                    if let Some(suppressed) = shared.unaccepted.admit(Instant::now()) {
                        tracing::warn!(%error, suppressed, "cannot accept a connection");
                    }
                    timer::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(listener);
        #[cfg(feature = "grpc")]
        shared.config.health.stop();
        stop.send_replace(true);
        let finished = async {
            while connections.join_next().await.is_some() {}
            // Some handlers outlive their connections.
            shared.config.counts.running.idle().await;
        };
        let grace = shared.config.shutdown_grace;
        timer::timeout(grace, finished).await;
        connections.shutdown().await;
        match shared.config.counts.must_finish.count() {
            0 => Ok(()),
            left => Err(Status::deadline_exceeded(format!(
                "the shutdown_grace of {grace:?} ended with run_to_completion handlers \
                 unfinished ({left}); they go on only while the runtime does"
            ))),
        }
    }
}

#[cfg(feature = "rdma-model")]
impl Server {
    pub(crate) async fn serve_only(self, established: Established) {
        let (_never, signal) = watch::channel(false);
        self.shared.drive(established, signal).await;
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Server({})", self.shared.address)
    }
}

async fn stopped(mut signal: watch::Receiver<bool>) {
    // An error means that the server has been dropped, which aborts its connections.
    let _ = signal.wait_for(|stop| *stop).await;
}

impl Shared {
    /// Carries one connection from its hello to its end.
    async fn carry(self: Arc<Self>, socket: Socket, signal: watch::Receiver<bool>) {
        let mut stopping = pin!(stopped(signal.clone()));
        let settings = &self.config.settings;
        let only = self.address.transport;
        let hello = Box::pin(transport::accept(
            socket,
            only,
            &settings.parameters,
            &settings.transports,
        ));
        let hello = tokio::select! {
            hello = timer::timeout(settings.hello_timeout, hello) => hello,
            () = &mut stopping => return,
        };
        let late = || Status::unavailable("the client did not finish its hello in time");
        let established = match hello.unwrap_or_else(|| Err(late())) {
            Ok(Accepted::Ringcall(established)) => established,
            #[cfg(feature = "grpc")]
            Ok(Accepted::Grpc(connection)) => {
                let limit = usize::try_from(settings.parameters.buffered).unwrap_or(usize::MAX);
                let budget = Budget::new(limit, self.allowance.clone());
                // Boxed, so that other connections' tasks have no room for it.
                return Box::pin(super::grpc::carry(&self, connection, budget, stopping)).await;
            }
            Err(reason) => {
                if let Some(suppressed) = self.turned_away.admit(Instant::now()) {
                    tracing::info!(%reason, suppressed, "turned a connection away");
                }
                return;
            }
        };
        self.drive(established, signal).await;
    }

    /// Carries a connection that has had its hello.
    async fn drive(self: Arc<Self>, established: Established, signal: watch::Receiver<bool>) {
        let settings = &self.config.settings;
        let budget = Budget::new(established.limits.buffered, self.allowance.clone());
        let (connection, control_socket) =
            Connection::new(established, Side::Server, budget, settings.spin);
        let peer = connection.peer();
        tracing::debug!(?peer, "connected");
        let _counted = telemetry::count_connection(Side::Server, connection.clone());
        let dispatchers = Arc::new(InFlight::default());
        let dispatcher = Dispatcher::new(self.clone(), connection.clone(), dispatchers.clone());
        let mut driven = pin!(connection::drive(
            connection.clone(),
            control_socket,
            dispatcher
        ));
        let reason = tokio::select! {
            biased;
            reason = &mut driven => reason,
            () = stopped(signal) => {
                connection.lock().go_away();
                driven.await
            }
        };
        // A handler may still be running in a poller.
        dispatchers.idle().await;
        if reason.code() == Code::Unavailable {
            tracing::debug!(?peer, %reason, "disconnected");
        } else if let Some(suppressed) = self.closed.admit(Instant::now()) {
            tracing::warn!(?peer, %reason, suppressed, "closed a connection");
        }
    }

    /// Whether the server has room for another call.
    #[inline]
    pub(super) fn admit(&self) -> Result<(), Status> {
        let limit = self.config.max_calls;
        if self.config.counts.running.count() >= limit {
            let problem = format!("the server is busy with its max_calls of {limit}; try later");
            return Err(Status::resource_exhausted(problem));
        }
        Ok(())
    }
}
