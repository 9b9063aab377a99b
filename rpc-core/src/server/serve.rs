//! The accept loop, and shutdown.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};
use tokio::task::JoinSet;

use super::throttle::Throttle;
use super::{Health, ServerBuilder};
use crate::memory::budget::Budget;
use crate::sys::dice::Dice;
use crate::sys::fork::LeakInChild;
use crate::sys::timer::Clock;
use crate::transport::{self, Listener, Socket};
use crate::types::{Address, Method, Open, Peer, Shutdown, Status, Transport};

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
    address: Address,
    shared: Arc<Shared>,
}

/// What all of a server's connections share.
pub(super) struct Shared {
    pub(super) config: ServerBuilder,
    /// The only one that it offers, if its address names one.
    pub(super) transport: Option<Transport>,
    pub(super) shutdown: Shutdown,
    /// The log lines of connections that fail while being accepted, in the hello, and later.
    unaccepted: Throttle,
    pub(super) turned_away: Throttle,
    pub(super) closed: Throttle,
    /// The same for one-way calls that fail.
    unheard: Throttle,
    /// Numbers the connections.
    connections: AtomicU64,
    pub(super) budget: Budget,
    #[cfg(feature = "grpc")]
    pub(super) windows: crate::connection::grpc::Windows,
    #[cfg(feature = "grpc")]
    pub(super) turns: Arc<super::grpc::Turns>,
}

impl Server {
    /// Begins a server with the default settings.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    pub(super) fn new(config: ServerBuilder, listener: Listener, address: Address) -> Self {
        Self {
            listener: LeakInChild::new(listener),
            shared: Shared::new(config, address.transport),
            address,
        }
    }

    /// Where the server listens, with the port that it got.
    pub fn local_addr(&self) -> Address {
        self.address.clone()
    }

    /// What balanced channels and gRPC's health checks are told.
    pub fn health(&self) -> Health {
        self.shared.config.health.clone()
    }

    /// Serves for ever. Dropping the future closes every connection.
    pub async fn serve(self) -> Result<(), Status> {
        self.serve_with_shutdown(std::future::pending::<()>()).await
    }

    /// Serves until `signal` completes. New calls are then refused, handlers are
    /// [told](crate::Context::shutdown), and running calls get the
    /// [grace period](ServerBuilder::shutdown_grace) to finish before their connections close.
    ///
    /// # Errors
    ///
    /// `DeadlineExceeded` if a `run_to_completion` handler has not finished by then.
    pub async fn serve_with_shutdown(self, signal: impl Future) -> Result<(), Status> {
        let sockets = stream::unfold(self.listener, async |listener| {
            Some((listener.accept().await, listener))
        });
        self.shared.serve(sockets, Clock::System, signal).await
    }
}

#[cfg(feature = "rdma-model")]
impl Server {
    pub(crate) async fn serve_only(self, established: transport::Established) {
        let never = std::future::pending;
        self.shared.drive(established, never(), never()).await;
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Server({})", self.address)
    }
}

/// Gives the signal to shut down, also if the server is dropped.
struct StopOnDrop<'a>(&'a Shared);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.config.health.stop();
        self.0.shutdown.signal();
    }
}

impl Shared {
    pub(super) fn new(config: ServerBuilder, transport: Option<Transport>) -> Arc<Self> {
        let bytes = config.max_buffered_bytes;
        Arc::new(Self {
            budget: Budget::new(
                bytes,
                usize::try_from(config.settings.parameters.message).unwrap_or(usize::MAX),
            ),
            #[cfg(feature = "grpc")]
            windows: crate::connection::grpc::Windows::new(&config.settings, bytes),
            #[cfg(feature = "grpc")]
            turns: Arc::default(),
            config,
            transport,
            shutdown: Shutdown::default(),
            unaccepted: Throttle::default(),
            turned_away: Throttle::default(),
            closed: Throttle::default(),
            unheard: Throttle::default(),
            connections: 1.into(),
        })
    }

    /// Serves `sockets` until `signal`, or until they and their connections have ended.
    pub(super) async fn serve(
        self: Arc<Self>,
        sockets: impl Stream<Item = std::io::Result<Socket>>,
        clock: Clock,
        signal: impl Future,
    ) -> Result<(), Status> {
        let (stop, mut sockets) = (StopOnDrop(&self), Box::pin(sockets));
        let (mut connections, dice) = (JoinSet::new(), Dice::new(clock));
        dice.start();
        let mut signal = pin!(async {
            signal.await;
        });
        loop {
            let socket = tokio::select! {
                biased;
                () = &mut signal => break,
                Some(_) = connections.join_next() => continue,
                socket = sockets.next() => socket,
            };
            let Some(socket) = socket else {
                let ended = async { while connections.join_next().await.is_some() {} };
                tokio::select! {
                    biased;
                    () = &mut signal => break,
                    () = ended => break,
                }
            };
            let limit = self.config.max_connections;
            match socket {
                Ok(socket) if connections.len() < limit => {
                    connections.spawn(self.clone().carry(socket, dice.fraction()));
                }
                Ok(socket) => {
                    let reason = format!("the server has its max_connections of {limit}");
                    transport::refuse(socket, reason);
                }
                Err(error) => {
                    if let Some(suppressed) = self.unaccepted.admit(Instant::now()) {
                        tracing::warn!(%error, suppressed, "cannot accept a connection");
                    }
                    clock.sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(sockets);
        drop(stop);
        let finished = async {
            while connections.join_next().await.is_some() {}
            // Some handlers outlive their connections.
            self.config.counts.running.idle().await;
        };
        let grace = self.config.shutdown_grace;
        clock.timeout(grace, finished).await;
        connections.shutdown().await;
        match self.config.counts.must_finish.count() {
            0 => Ok(()),
            left => Err(Status::deadline_exceeded(format!(
                "the shutdown_grace of {grace:?} ended with run_to_completion handlers \
                 unfinished ({left}); they go on only while the runtime does"
            ))),
        }
    }

    /// Tells a new connection's handlers of the server and of that connection.
    pub(super) fn open(&self, peer: &mut Peer) -> Open {
        let open = Open::new(&self.connections);
        (peer.shutdown, peer.connection) = (Some(self.shutdown.clone()), Some(open.0.clone()));
        open
    }

    /// Whether the server has room for another call.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.config.counts.running.count() < self.config.max_calls
    }

    #[cold]
    pub(super) fn busy(&self) -> Status {
        super::admission::busy(self.config.max_calls)
    }

    /// Logs the failure of a one-way call, of which its caller hears nothing.
    #[cold]
    pub(super) fn report_unheard(&self, method: Option<&Method>, status: &Status) {
        if let Some(suppressed) = self.unheard.admit(Instant::now()) {
            let method = method.map(tracing::field::display);
            tracing::warn!(method, ?status, suppressed, "a one-way call failed");
        }
    }
}
