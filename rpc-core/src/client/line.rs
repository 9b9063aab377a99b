//! One connection of a channel, and the choice among several.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::ChannelBuilder;
use crate::address::Address;
use crate::connection::{self, Connection};
use crate::envelope::Origin;
use crate::protocol::{Budget, Side};
use crate::status::{Code, Status};
use crate::{telemetry, timer, transport};

/// The most times that failures double a line's load.
const MAX_PENALTY: u8 = 10;

/// A line that loses a choice and has the higher penalty gets one in this many calls all the
/// same, which is how it is found to have recovered.
const PROBE: u64 = 32;

/// A connection, which closes once this is dropped and its calls have ended.
///
/// Each call of a balanced channel holds its line, so the count of references measures the load.
pub(super) struct Line {
    pub(super) carrier: Carrier,
    /// Rises with each failed call, and is halved by each other.
    penalty: AtomicU8,
}

pub(super) enum Carrier {
    Ringcall(Arc<Connection>),
    #[cfg(feature = "grpc")]
    Grpc(Arc<crate::grpc::Client>),
}

/// Carries a connection until it ends.
type Driver = BoxFuture<'static, ()>;

impl Line {
    /// Connects within the time of a hello. The error names the address.
    pub(super) async fn connect(
        address: &Address,
        plan: &ChannelBuilder,
    ) -> Result<(Self, Driver), Status> {
        let in_time = async {
            timer::start()?;
            let limit = plan.settings.hello_timeout;
            let late = || Status::unavailable(format!("no answer within {limit:?}"));
            let dialled = timer::timeout(limit, dial(address.clone(), plan)).await;
            dialled.ok_or_else(late)?
        };
        let (carrier, driver) = in_time.await.map_err(|error: Status| {
            let problem = format!("cannot connect to {address}: {}", error.message());
            Status::new(error.code(), problem).never_ran()
        })?;
        let line = Self {
            carrier,
            penalty: AtomicU8::new(0),
        };
        let counted = telemetry::count_connection(Side::Client, line.origin());
        Ok((line, driver.map(|()| drop(counted)).boxed()))
    }

    /// The connection, unless it is one of gRPC.
    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        match &self.carrier {
            Carrier::Ringcall(connection) => Some(connection),
            #[cfg(feature = "grpc")]
            Carrier::Grpc(_) => None,
        }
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
            Carrier::Ringcall(connection) => connection.lock().takes_calls(),
            #[cfg(feature = "grpc")]
            Carrier::Grpc(client) => client.takes_calls(),
        }
    }

    /// Notes how a call ended. A server that fails calls at once has no load to show for them,
    /// and would otherwise win every choice. Of two threads' notes one may be lost.
    #[inline]
    pub(super) fn record(&self, code: Code) {
        let penalty = match (code, self.penalty()) {
            (Code::Ok, 0) | (Code::Cancelled, _) => return,
            (Code::Ok, penalty) => penalty / 2,
            (_, penalty) => MAX_PENALTY.min(penalty + 1),
        };
        self.penalty.store(penalty, Ordering::Relaxed);
    }

    #[inline]
    fn penalty(&self) -> u8 {
        self.penalty.load(Ordering::Relaxed)
    }

    /// One more than its calls, doubled for each step of the penalty.
    #[inline]
    fn load(self: &Arc<Self>) -> usize {
        // An idle line is held by its member, and by the list of those that are ready.
        (Arc::strong_count(self) - 1) << self.penalty()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(connection) = self.connection() {
            // Streams of replies outlive their channel, and the connection closes after them.
            let mut state = connection.lock();
            state.protocol.retire();
            state.commit();
        }
    }
}

/// The only line, or the less loaded of two that are drawn at random.
#[inline]
pub(super) fn choose(lines: &[Arc<Line>]) -> Option<&Arc<Line>> {
    if lines.len() < 2 {
        return lines.first();
    }
    let random = fastrand::u64(..);
    let below = |bits: u64, end: usize| (((bits & 0xff_ffff) * end as u64) >> 24) as usize;
    let first = below(random >> 40, lines.len());
    let second = below(random >> 16, lines.len() - 1);
    let (mut better, mut worse) = (&lines[first], &lines[second + usize::from(second >= first)]);
    if worse.load() < better.load() {
        std::mem::swap(&mut better, &mut worse);
    }
    let probes = worse.penalty() > better.penalty() && random.is_multiple_of(PROBE);
    Some(if probes { worse } else { better })
}

async fn dial(address: Address, plan: &ChannelBuilder) -> Result<(Carrier, Driver), Status> {
    let settings = &plan.settings;
    #[cfg(feature = "grpc")]
    if address.grpc.is_some() {
        let connect = crate::grpc::Client::connect(&address, settings, plan.ping_interval);
        let (client, driver) = connect.await?;
        tracing::info!(%address, "connected");
        let driver = driver.map(move |reason| tracing::debug!(%address, ?reason, "disconnected"));
        return Ok((Carrier::Grpc(Arc::new(client)), driver.boxed()));
    }
    let established = transport::connect(&address, &settings.terms, &settings.transports).await?;
    let peer = &established.peer;
    tracing::info!(%address, transport = %peer.transport, passed_over = ?peer.passed_over, "connected");
    let (connection, lifeline) = Connection::new(
        established,
        Side::Client,
        Budget::unlimited(),
        settings.spin,
    );
    let driver = connection::drive(connection.clone(), lifeline, ());
    let driver = driver.map(move |reason| tracing::debug!(%address, %reason, "disconnected"));
    Ok((Carrier::Ringcall(connection), driver.boxed()))
}
