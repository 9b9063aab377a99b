//! What a process of the `rig` program does.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringcall::{Channel, Server, ServerBuilder, Spin, Status};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::depot::{DepotServer, Yard};
use crate::journal::Journal;
use crate::mirror::{Blob, Glass, MirrorClient, MirrorServer, Order};
use crate::probe::{ProbeClient, ProbeServer, Puppet};
use crate::soak;

/// A keepalive that no test outlasts, so that a loaded machine is not taken for a dead peer and
/// a peer's death is never noticed by its silence alone.
pub const NEVER_SILENT: Duration = Duration::from_secs(3600);

/// How one end of a connection is set up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The runtime's worker threads. With none it is a current-thread runtime.
    pub workers: usize,
    /// When to spin.
    #[serde(with = "SpinDef")]
    pub spin: Spin,
    /// How long a silent peer lives, if not the default.
    pub keepalive: Option<Duration>,
    /// The size limit, if not the default.
    pub max_message_size: Option<usize>,
    /// What a server buffers in all, if not the default.
    pub max_buffered_bytes: Option<usize>,
    /// What a server buffers for one connection, if not the default.
    pub max_buffered_bytes_per_connection: Option<usize>,
    /// The user that a process becomes before it starts.
    pub user: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Spin")]
enum SpinDef {
    Adaptive,
    Always,
    Never,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: 2,
            spin: Spin::Adaptive,
            keepalive: Some(NEVER_SILENT),
            max_message_size: None,
            max_buffered_bytes: None,
            max_buffered_bytes_per_connection: None,
            user: None,
        }
    }
}

/// Applies settings to either builder, whose setters have the same names.
macro_rules! apply {
    ($settings:ident, $builder:expr, $side:tt) => {{
        let mut builder = $builder.spin($settings.spin);
        // In the guest, on a loaded machine, UCX can take longer to start than the default allows.
        if std::env::var_os("RDMA_VM_ADDR").is_some() {
            builder = builder.hello_timeout(Duration::from_secs(60));
        }
        #[cfg(feature = "tls")]
        if let Some(sides) = crate::tls::switched_on() {
            builder = builder
                .tls_config(sides.$side)
                .expect("the settings are sound");
        }
        if let Some(keepalive) = $settings.keepalive {
            builder = builder.keepalive(keepalive);
        }
        if let Some(size) = $settings.max_message_size {
            builder = builder.max_message_size(size);
        }
        builder
    }};
}

impl Settings {
    /// A runtime with these workers.
    pub fn runtime(self) -> Runtime {
        let mut builder = match self.workers {
            0 => Builder::new_current_thread(),
            _ => Builder::new_multi_thread(),
        };
        let builder = builder.worker_threads(self.workers.max(1)).enable_all();
        builder.build().expect("cannot start a runtime")
    }

    /// A server of the mirror, the probe and the depot.
    pub fn server(self, journal: &Journal) -> ServerBuilder {
        let mut builder = apply!(self, Server::builder(), 0);
        if let Some(bytes) = self.max_buffered_bytes_per_connection {
            builder = builder.max_buffered_bytes_per_connection(bytes);
        }
        if let Some(bytes) = self.max_buffered_bytes {
            builder = builder.max_buffered_bytes(bytes);
        }
        let yard = Yard::default();
        builder
            .share_pool(&yard.shared)
            .add_service(DepotServer::new(yard))
            .add_service(MirrorServer::new(Glass(journal.clone())))
            .add_service(ProbeServer::new(Puppet(journal.clone())))
    }

    /// A channel to `address`.
    pub fn channel(self, address: &str) -> ringcall::ChannelBuilder {
        apply!(self, Channel::builder(address), 1)
    }

    /// A balanced channel over `addresses`.
    pub fn balanced(self, addresses: &[&str]) -> ringcall::ChannelBuilder {
        apply!(self, Channel::balanced(addresses), 1)
    }
}

/// The job of a process. It prints one line when it is ready, or the error that stopped it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
    /// Binds the address, prints the one that clients use, and serves.
    Server,
    /// Connects, prints its transport's scheme, and keeps two calls open: a `hold` tagged `unary`,
    /// and an endless `Produce` tagged `stream` that it does not read.
    Client,
    /// Makes this many connections, and on each sends and fetches blobs of this size without end.
    Greedy(usize, usize),
    /// A `Server` that also keeps the soak's ledger in this file.
    SoakServer(PathBuf),
    /// Makes the soak's calls, with this ledger and seed.
    SoakClient(PathBuf, u64),
}

impl Role {
    /// Plays the role until it fails.
    pub async fn play(self, address: &str, settings: Settings) -> Result<(), Status> {
        let itself = Arc::new(OnceLock::new());
        let serve = async |builder: ServerBuilder| {
            let server = builder.bind(address).await?;
            if matches!(self, Self::SoakServer(_)) {
                let channel = settings.channel(&server.local_addr().to_string());
                // Pools are trimmed on a heartbeat.
                let channel = channel.keepalive(soak::KEEPALIVE).lazy();
                itself.get_or_init(|| channel.into());
            }
            println!("{}", server.local_addr());
            server.serve().await
        };
        match self.clone() {
            Self::Server => serve(settings.server(&Journal::default())).await,
            Self::SoakServer(ledger) => {
                let (book, itself) = (soak::Book::open(&ledger)?, itself.clone());
                let ledger = soak::LedgerServer::new(soak::Clerk { book, itself });
                let server = settings.server(&Journal::default()).add_service(ledger);
                // The load has more calls than this, so they wait, nested ones included.
                serve(server.max_calls_per_connection(16)).await
            }
            Self::SoakClient(ledger, seed) => {
                let channel = settings.channel(address).connect().await?;
                println!("connected");
                let load = soak::Load::new(soak::Book::open(&ledger)?);
                load.drive(channel, seed, soak::Outages::Never).await
            }
            Self::Greedy(connections, size) => {
                let (mut callers, blob) = (JoinSet::new(), Blob::new(0, size));
                for _ in 0..connections {
                    let mirror = MirrorClient::from(settings.channel(address).connect().await?);
                    for _ in 0..8 {
                        callers.spawn(grab(mirror.clone(), blob.clone()));
                    }
                }
                println!("connected");
                callers.join_all().await;
                Ok(())
            }
            Self::Client => {
                let channel = settings.channel(address).connect().await?;
                let mut order = Order::new(u64::MAX, 64 << 10);
                order.tag = "stream".into();
                let mirror = MirrorClient::from(channel.clone());
                let _unread = mirror.produce(order).await?;
                let peer = channel.peer().expect("it is connected");
                println!("{}", peer.transport().scheme());
                ProbeClient::from(channel).hold("unary").await
            }
        }
    }
}

/// Calls without end. The server may cut it off for being stopped or slow.
async fn grab(mirror: MirrorClient, blob: Blob) {
    let order = Order::new(1, blob.data.len());
    while tokio::try_join!(mirror.make(order.clone()), mirror.echo(blob.clone())).is_ok() {}
}
