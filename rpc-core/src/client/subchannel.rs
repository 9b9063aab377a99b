//! One connection of a channel, and the choice among several.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};

use super::health::{Health, Progress};
use super::runtime::Runtime;
use super::{ChannelBuilder, happy_eyeballs};
use crate::connection::{self, Connection, Spin};
use crate::memory::Payload;
use crate::memory::budget::Account;
use crate::protocol::Side;
use crate::service::telemetry;
use crate::sys::dice::Dice;
use crate::sys::fork::Generation;
use crate::sys::timer;
use crate::transport::{self, Established};
use crate::types::{Address, Code, Origin, Status, Streaming};

/// A connection, which closes once this is dropped and its calls have ended.
///
/// Each waiting call of a balanced channel holds its subchannel, so the count of references measures the
/// load.
pub(super) struct Subchannel {
    pub(super) carrier: Carrier,
    /// Where the connection is driven, and so the tasks of its streams of requests.
    pub(super) runtime: Runtime,
    health: Health,
    user: Arc<User>,
}

/// The channels that use a connection. It is retired when the last has let go.
struct User(Option<Arc<Connection>>, Generation);

#[derive(Clone)]
pub(super) enum Carrier {
    Ringcall(Arc<Connection>),
    #[cfg(feature = "grpc")]
    Grpc(Arc<crate::connection::grpc::Client>),
}

impl Carrier {
    fn connection(&self) -> Option<&Arc<Connection>> {
        match self {
            Self::Ringcall(connection) => Some(connection),
            #[cfg(feature = "grpc")]
            Self::Grpc(_) => None,
        }
    }
}

/// Carries a connection until it ends.
pub(super) type Driver = BoxFuture<'static, ()>;

impl Subchannel {
    /// Connects within the time of a hello. The error names the address.
    pub(super) async fn connect(
        address: &Address,
        config: &ChannelBuilder,
        progress: Progress,
    ) -> Result<(Self, Driver), Status> {
        let in_time = async {
            let options = &config.settings.transports;
            let limit = config.settings.hello_timeout;
            let late = || Status::unavailable(format!("no answer within {limit:?}"));
            let dialled = async {
                if options.connector.is_some() {
                    return dial(address.clone(), config).await;
                }
                timer::start()?;
                happy_eyeballs::connect(address, limit, |one| dial(one, config)).await
            };
            // tokio has no other way to say that a runtime cannot open sockets.
            let dialled = AssertUnwindSafe(dialled).catch_unwind();
            let dialled = options
                .clock()
                .timeout(limit, dialled)
                .await
                .ok_or_else(late)?;
            let panicked = "connecting panicked; check that the runtime is built with `enable_io`";
            dialled.unwrap_or_else(|_| Err(Status::internal(panicked)))
        };
        let dialled = in_time.await.map_err(|error: Status| {
            let problem = format!(
                "cannot connect to {}: {}",
                address.with_ip(),
                error.message()
            );
            Status::new(error.code(), problem)
                .with_source_of([&error])
                .never_ran()
        })?;
        Ok(Self::new(dialled, progress))
    }

    pub(super) fn new((carrier, driver): (Carrier, Driver), progress: Progress) -> (Self, Driver) {
        let subchannel = Self {
            user: Arc::new(User(carrier.connection().cloned(), Generation::current())),
            carrier,
            runtime: Runtime::current().expect("a subchannel connects in a task"),
            health: Health::new(progress),
        };
        let counted = telemetry::count_connection(Side::Client, subchannel.origin());
        (subchannel, driver.map(|()| drop(counted)).boxed())
    }

    /// The same connection for another channel, whose calls are no part of this one's load.
    pub(super) fn share(&self, progress: Progress) -> Self {
        Self {
            carrier: self.carrier.clone(),
            runtime: self.runtime.clone(),
            health: Health::new(progress),
            user: self.user.clone(),
        }
    }

    /// The connection, unless it is one of gRPC.
    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        self.carrier.connection()
    }

    pub(super) fn origin(&self) -> Arc<dyn Origin> {
        match &self.carrier {
            Carrier::Ringcall(connection) => connection.clone(),
            #[cfg(feature = "grpc")]
            Carrier::Grpc(client) => client.origin(),
        }
    }

    /// Once false, it stays so.
    pub(super) fn takes_calls(&self) -> bool {
        match &self.carrier {
            _ if self.is_inherited() => false,
            Carrier::Ringcall(connection) => connection.lock().takes_calls(),
            #[cfg(feature = "grpc")]
            Carrier::Grpc(client) => client.takes_calls(),
        }
    }

    /// Notes how a call ended.
    #[inline]
    pub(super) fn ended(&self, code: Code) {
        self.health.ended(code);
    }

    /// Whether this process is a forked child of the one that connected.
    fn is_inherited(&self) -> bool {
        self.runtime.handle().is_none()
    }

    /// One more than its calls, doubled for each step of the penalty.
    #[inline]
    fn load(self: &Arc<Self>) -> usize {
        // An idle subchannel is held by its endpoint, and by the list of those that are ready.
        (Arc::strong_count(self) - 1) << self.health.penalty()
    }
}

impl Drop for Subchannel {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The connection is the parent's to close.
            std::mem::forget(self.carrier.clone());
        }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if let Some(connection) = self.0.as_ref().filter(|_| !self.1.is_inherited()) {
            // Streams of replies outlive their channel, and the connection closes after them.
            let mut state = connection.lock();
            state.protocol.retire();
            state.commit();
        }
    }
}

/// A call that waits, as part of a subchannel's load.
pub(super) struct InFlight {
    /// Empty once the wait has ended.
    subchannel: Option<Arc<Subchannel>>,
    /// The caller last found nothing, so to drop the call now is to give up on the server.
    waiting: bool,
}

impl InFlight {
    #[inline]
    pub(super) fn new(subchannel: &Arc<Subchannel>) -> Self {
        Self {
            subchannel: Some(subchannel.clone()),
            waiting: true,
        }
    }

    #[inline]
    pub(super) fn end(mut self) -> Arc<Subchannel> {
        self.subchannel.take().expect("only this takes it")
    }

    /// Lasts until `replies` end or are dropped, and tells the subchannel what becomes of them.
    pub(super) fn follow(mut self, mut replies: Streaming<Payload>) -> Streaming<Payload> {
        self.waiting = false;
        Streaming::new(stream::poll_fn(move |cx| {
            let (call, poll) = (&mut self, replies.poll_with_trailers(cx));
            call.waiting = poll.is_pending();
            let code = match &poll {
                Poll::Pending => return poll,
                Poll::Ready(Some(Ok(_))) => {
                    call.subchannel.iter().for_each(|it| it.health.answered());
                    return poll;
                }
                Poll::Ready(Some(Err(status))) => status.code(),
                Poll::Ready(None) => Code::Ok,
            };
            call.subchannel.take().inspect(|it| it.ended(code));
            poll
        }))
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if let Some(subchannel) = self.subchannel.as_ref().filter(|_| self.waiting) {
            subchannel.health.given_up();
        }
    }
}

/// The only subchannel, or the less loaded of two that are drawn at random.
#[inline]
pub(super) fn choose<'a>(
    subchannels: &'a [Arc<Subchannel>],
    dice: &Dice,
) -> Option<&'a Arc<Subchannel>> {
    if subchannels.len() < 2 {
        return subchannels.first();
    }
    let random = dice.roll();
    let below = |bits: u64, end: usize| (((bits & 0xff_ffff) * end as u64) >> 24) as usize;
    let first = below(random >> 40, subchannels.len());
    let second = below(random >> 16, subchannels.len() - 1);
    let (mut better, mut worse) = (
        &subchannels[first],
        &subchannels[second + usize::from(second >= first)],
    );
    if worse.load() < better.load() {
        std::mem::swap(&mut better, &mut worse);
    }
    let probes = worse.health.penalty() > better.health.penalty()
        && random.is_multiple_of(worse.health.probe_interval());
    Some(if probes { worse } else { better })
}

async fn dial(address: Address, config: &ChannelBuilder) -> Result<(Carrier, Driver), Status> {
    let settings = &config.settings;
    #[cfg(feature = "grpc")]
    if address.grpc.is_some() {
        return super::grpc::dial(address, config).await;
    }
    let established =
        transport::connect(&address, &settings.parameters, &settings.transports).await;
    // A server may have been rolled back to plain gRPC.
    #[cfg(feature = "grpc")]
    if let (Err(error), None) = (&established, address.transport)
        && transport::Refusal::MaybeGrpc.caused(error)
    {
        return super::grpc::dial(address, config).await.map_err(|second| {
            let problem = format!("{}; as gRPC, {}", error.message(), second.message());
            Status::new(second.code(), problem).with_source_of([&second])
        });
    }
    let established = established?;
    let peer = &established.peer;
    tracing::info!(%address, transport = %peer.transport, passed_over = ?peer.passed_over, "connected");
    Ok(carry(established, address, settings.spin))
}

/// Makes the connection over a link that has had its hello.
pub(super) fn carry(link: Established, address: Address, spin: Spin) -> (Carrier, Driver) {
    let (connection, companion) = Connection::new(link, Side::Client, Account::of_client(), spin);
    let driver = connection::drive(connection.clone(), companion, ());
    let driver = driver.map(move |reason| tracing::debug!(%address, %reason, "disconnected"));
    (Carrier::Ringcall(connection), driver.boxed())
}
