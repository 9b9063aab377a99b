//! Keeps a channel's connections: makes them, replaces lost ones, and lists those that are ready.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::health::Progress;
use super::resolver::{Found, Resolver};
use super::runtime::Runtime;
use super::subchannel::{Driver, Subchannel};
use super::{ChannelBuilder, backoff};
use crate::service::telemetry::Target;
use crate::sys::dice::Dice;
use crate::sys::fork::Generation;
use crate::sys::lock;
use crate::sys::tickets::Order;
use crate::sys::timer::Clock;
use crate::sys::watch::Watch;
use crate::transport::Refusal;
use crate::types::{Address, Status};

/// A call waits out a back-off only if it ends within this time, as gRPC's first does. During a
/// longer one it fails at once, with the last attempt's error.
const MAX_BACKOFF_WAIT: Duration = Duration::from_millis(1200);

/// What the clones of a channel share. Its tasks hold it weakly, and end when it is dropped.
pub(super) struct Balancer {
    /// The subchannels that took calls when last looked at.
    pub(super) ready: ArcSwap<Vec<Arc<Subchannel>>>,
    /// There may be several endpoints, and lost ones are replaced without waiting for a call.
    pub(super) balanced: bool,
    pub(super) clock: Clock,
    pub(super) dice: Dice,
    /// Keeps ordered calls in the order of their first polls, until a connection has them. One that
    /// waits for a connection or a layer takes a ticket, as does each that comes while one is out.
    pub(super) order: Arc<Order>,
    pub(super) config: Arc<ChannelBuilder>,
    progress: Progress,
    endpoints: Mutex<Endpoints>,
    /// Counts the ends of attempts and the changes of addresses, for calls that wait.
    news: Watch<u64>,
}

#[derive(Default)]
struct Endpoints {
    list: BTreeMap<u64, Endpoint>,
    /// Numbers the endpoints, and the ends of attempts.
    serial: u64,
    last_success: u64,
    resolver: Resolver,
    /// The serial number at which the last finished look-up began.
    last_lookup: u64,
    /// Why there are no endpoints, if the builder was given a bad address or setting.
    bad_address: Option<Status>,
    /// Where the channel connects: the runtime that made it, and after that a caller's.
    runtime: Option<Runtime>,
    /// It has been asked to connect, which a lazy channel is by its first call.
    started: bool,
}

/// The place of one connection to one address.
struct Endpoint {
    address: Address,
    /// The latest, which may have closed.
    subchannel: Option<Arc<Subchannel>>,
    ready: bool,
    /// The process in which an attempt is under way, and what ends that when dropped.
    attempt: Option<(Generation, oneshot::Sender<()>)>,
    /// Failed attempts since the last success.
    failures: u32,
    not_before: Option<Instant>,
    /// The serial number and the error of the last attempt, if that failed.
    failure: Option<(u64, Status)>,
}

impl Balancer {
    pub(super) fn new(config: ChannelBuilder) -> Arc<Self> {
        let mut endpoints = Endpoints {
            runtime: Runtime::current(),
            resolver: Resolver::new(
                config.changeable && config.settings.transports.connector.is_none(),
            ),
            ..Endpoints::default()
        };
        match &config.addresses {
            Ok(addresses) => endpoints.resolver.set(addresses),
            Err(bad_address) => endpoints.bad_address = Some(bad_address.clone()),
        }
        endpoints.assign(config.connections);
        Arc::new(Self {
            ready: ArcSwap::default(),
            balanced: config.changeable || config.connections > 1,
            clock: config.settings.transports.clock(),
            dice: Dice::new(config.settings.transports.clock()),
            order: Arc::default(),
            config: Arc::new(config),
            progress: Progress::default(),
            endpoints: Mutex::new(endpoints),
            news: Watch::default(),
        })
    }

    pub(super) fn set_addresses(self: &Arc<Self>, addresses: &[Address]) {
        let mut endpoints = lock(&self.endpoints);
        endpoints.bad_address = None;
        endpoints.resolver.set(addresses);
        endpoints.assign(self.config.connections);
        self.publish(&endpoints);
        let started = endpoints.started;
        drop(endpoints);
        if started {
            self.reconnect(..);
        }
        self.news.update(|count| *count += 1);
    }

    /// One for `address` alone, which begins on `subchannel`'s connection.
    pub(super) fn member(&self, address: Address, subchannel: &Subchannel) -> Arc<Self> {
        let mut config = ChannelBuilder::clone(&self.config);
        (config.addresses, config.changeable, config.connections) = (Ok(vec![address]), false, 1);
        config.settings.transports.health_service = None;
        let member = Self::new(config);
        let runtime = lock(&self.endpoints).runtime.clone();
        lock(&member.endpoints).runtime = runtime;
        member.adopt(subchannel.share(member.progress.clone()));
        member
    }

    /// Gives the only endpoint of a new balancer its connection.
    fn adopt(&self, subchannel: Subchannel) {
        let number = lock(&self.endpoints).serial;
        self.conclude(number, Some(Ok(subchannel)));
    }

    /// Has `task` run where the channel does, if that or the caller has a runtime.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Option<JoinHandle<T>> {
        let runtime = lock(&self.endpoints).live_runtime()?;
        Some(runtime.spawn(task))
    }

    /// The serial number of a new look-up, and its names.
    pub(super) fn begin_lookup(&self) -> (u64, Vec<Address>) {
        let mut endpoints = lock(&self.endpoints);
        endpoints.serial += 1;
        (
            endpoints.serial,
            endpoints.resolver.names().cloned().collect(),
        )
    }

    pub(super) fn end_lookup(self: &Arc<Self>, began: u64, found: Found) {
        let mut endpoints = lock(&self.endpoints);
        let first_new = endpoints.serial + 1;
        endpoints.last_lookup = began;
        endpoints.resolver.note(found);
        endpoints.assign(self.config.connections);
        self.publish(&endpoints);
        drop(endpoints);
        self.connect_vacant(first_new..);
        self.news.update(|count| *count += 1);
    }

    /// What the span of a new call says of its server.
    pub(super) fn target(&self) -> Target {
        let endpoints = lock(&self.endpoints);
        let given = endpoints.resolver.given();
        let is_grpc = match self.ready.load().first() {
            Some(subchannel) => subchannel.connection().is_none(),
            None => given.first().is_some_and(|address| address.grpc.is_some()),
        };
        let address = given.first().filter(|_| given.len() == 1).cloned();
        Target { is_grpc, address }
    }

    /// Each endpoint's address, and its latest subchannel.
    pub(super) fn list(&self) -> Vec<(Address, Option<Arc<Subchannel>>)> {
        let endpoints = lock(&self.endpoints);
        let endpoints = endpoints.list.values();
        (endpoints.map(|endpoint| (endpoint.address.clone(), endpoint.subchannel.clone())))
            .collect()
    }

    /// Waits until an endpoint has connected, or each has failed again or is in a long back-off.
    pub(super) async fn connect(self: &Arc<Self>) -> Result<(), Status> {
        // An attempt ends by itself well within this time, if anything drives its runtime.
        let attempt = (self.config.settings.hello_timeout).saturating_add(MAX_BACKOFF_WAIT);
        let outcome = self
            .clock
            .timeout(attempt.saturating_mul(2), self.next_outcome())
            .await;
        let idle = "cannot connect: the tokio runtime that made this channel is blocked or idle; \
                    make the channel on one that keeps running";
        (outcome.unwrap_or_else(|| Err(Status::unavailable(idle)))).map_err(Status::never_ran)
    }

    async fn next_outcome(self: &Arc<Self>) -> Result<(), Status> {
        // The outcome may be known already.
        let mut seen = None;
        let began = lock(&self.endpoints).serial;
        loop {
            // An attempt ends with no outcome if its runtime stops. This caller's may be another.
            let has_runtime = self.reconnect(..);
            if !self.ready.load().is_empty() {
                return Ok(());
            }
            if !has_runtime {
                return Err(no_runtime());
            }
            let news = |count: &u64| Some(*count).filter(|count| Some(*count) != seen);
            seen = Some(self.news.wait_for(news).await);
            if let Some(outcome) = lock(&self.endpoints).outcome_since(began, self.clock.now()) {
                return outcome;
            }
        }
    }

    /// Looks at these endpoints, takes lost subchannels off the list, and begins to replace them.
    /// False means that there is no runtime to do so.
    #[cold]
    pub(super) fn reconnect(self: &Arc<Self>, numbers: impl RangeBounds<u64>) -> bool {
        let mut endpoints = lock(&self.endpoints);
        // A server that is lost may have moved.
        if !endpoints.resolver.hurry() {
            let Some(runtime) = endpoints.live_runtime() else {
                return false;
            };
            let times = [
                self.config.dns_refresh_interval,
                self.config.settings.hello_timeout,
            ];
            (endpoints.resolver).start(&runtime, Arc::downgrade(self), times);
        }
        drop(endpoints);
        self.connect_vacant(numbers)
    }

    fn connect_vacant(self: &Arc<Self>, numbers: impl RangeBounds<u64>) -> bool {
        let mut endpoints = lock(&self.endpoints);
        endpoints.started = true;
        let (mut lost, mut vacant) = (false, Vec::new());
        for (&number, endpoint) in endpoints.list.range_mut(numbers) {
            if endpoint.ready
                && endpoint
                    .subchannel
                    .as_ref()
                    .is_some_and(|subchannel| subchannel.takes_calls())
            {
                continue;
            }
            lost |= std::mem::take(&mut endpoint.ready);
            // An attempt from before a fork goes on in the parent alone.
            std::mem::forget(endpoint.attempt.take_if(|(began, _)| began.is_inherited()));
            if endpoint.attempt.is_none() {
                vacant.push(number);
            }
        }
        if lost {
            self.publish(&endpoints);
        }
        if vacant.is_empty() {
            return true;
        }
        let Some(runtime) = endpoints.live_runtime() else {
            return false;
        };
        let begin = |number| {
            let endpoint = endpoints.list.get_mut(&number)?;
            let (keep, unwanted) = oneshot::channel();
            endpoint.attempt = Some((Generation::current(), keep));
            let attempt = Attempt {
                balancer: Arc::downgrade(self),
                number,
                is_first: endpoint.failures == 0,
                outcome: None,
            };
            let (address, config) = (endpoint.address.clone(), self.config.clone());
            let progress = self.progress.clone();
            let balancer = Arc::downgrade(self);
            let (clock, not_before) = (self.clock, endpoint.not_before);
            let connect = async move {
                balancer.upgrade().inspect(|it| _ = it.dice.start());
                if let Some(time) = not_before {
                    clock.sleep(time - clock.now()).await;
                }
                Subchannel::connect(&address, &config, progress).await
            };
            Some(attempt.run(connect, unwanted))
        };
        let attempts: Vec<_> = vacant.into_iter().filter_map(begin).collect();
        // A runtime that is stopping drops an attempt at once, which takes the lock.
        drop(endpoints);
        for attempt in attempts {
            // In a task, so that it gets through even if every call that waits for it times out.
            runtime.spawn(attempt);
        }
        true
    }

    fn conclude(&self, number: u64, outcome: Option<Result<Subchannel, Status>>) {
        let mut guard = lock(&self.endpoints);
        let endpoints = &mut *guard;
        let Some(endpoint) = endpoints.list.get_mut(&number) else {
            return;
        };
        endpoints.serial += 1;
        endpoint.attempt = None;
        match outcome {
            Some(Ok(subchannel)) => {
                (endpoint.subchannel, endpoint.ready, endpoint.failure) =
                    (Some(Arc::new(subchannel)), true, None);
                endpoint.back_off(0, self);
                endpoints.last_success = endpoints.serial;
                self.publish(endpoints);
            }
            Some(Err(error)) => {
                if self.balanced && endpoint.failure.is_none() {
                    tracing::warn!(%error, "leaving a server out until it can be reached");
                }
                endpoint.failure = Some((endpoints.serial, error));
                endpoint.back_off(endpoint.failures.saturating_add(1), self);
            }
            None => {}
        }
        drop(guard);
        self.news.update(|count| *count += 1);
    }

    fn publish(&self, endpoints: &Endpoints) {
        let ready = endpoints.list.values().filter(|endpoint| endpoint.ready);
        let subchannels = ready.filter_map(|endpoint| endpoint.subchannel.clone());
        self.ready.store(Arc::new(subchannels.collect()));
    }
}

pub(super) fn no_runtime() -> Status {
    let problem = "cannot connect: neither the channel nor its caller has a tokio runtime that is \
                   running; make the channel, or this call, inside one";
    Status::unavailable(problem).never_ran()
}

#[cfg(feature = "rdma-model")]
impl super::Channel {
    /// A channel with the default settings, over a link that no hello has made.
    pub(crate) fn over(link: crate::transport::Established) -> Self {
        let channel = Self::lazy("rdma://127.0.0.1:0");
        let balancer = &channel.balancer;
        let (address, _) = balancer.list().remove(0);
        let carried = super::subchannel::carry(link, address, balancer.config.settings.spin);
        let (subchannel, driver) = Subchannel::new(carried, balancer.progress.clone());
        tokio::spawn(driver);
        balancer.adopt(subchannel);
        channel
    }
}

impl Endpoints {
    /// The channel's runtime while that lives. After that the caller's takes its place.
    fn live_runtime(&mut self) -> Option<Handle> {
        self.runtime
            .as_ref()
            .and_then(Runtime::if_alive)
            .or_else(|| {
                self.runtime = Runtime::current();
                self.runtime.as_ref()?.if_alive()
            })
    }

    /// Keeps the endpoints whose address stays, and adds `connections` for each new address.
    fn assign(&mut self, connections: usize) {
        let addresses = self.resolver.addresses();
        let wanted: HashSet<_> = addresses.iter().collect();
        (self.list).retain(|_, endpoint| wanted.contains(&endpoint.address));
        let mut known: HashSet<_> = self.list.values().map(|m| m.address.clone()).collect();
        let new = addresses.iter().filter(|&new| known.insert(new.clone()));
        for address in new.flat_map(|address| std::iter::repeat_n(address, connections)) {
            self.serial += 1;
            self.list.insert(self.serial, Endpoint::new(address));
        }
    }

    /// How connecting has turned out for a call that began to wait at the serial number `began`.
    fn outcome_since(&self, began: u64, now: Instant) -> Option<Result<(), Status>> {
        if self.last_success > began {
            return Some(Ok(()));
        }
        // The servers may have moved, so they are down only by a look-up since then.
        let has_names = self.resolver.names().next().is_some();
        if self.resolver.is_pending() || (has_names && self.last_lookup <= began) {
            return None;
        }
        let (mut first, soon) = (None, now + MAX_BACKOFF_WAIT);
        for endpoint in self.list.values() {
            let (at, error) = endpoint.failure.as_ref()?;
            if *at <= began && endpoint.not_before <= Some(soon) {
                return None;
            }
            first.get_or_insert(error);
        }
        let empty = || Status::unavailable("the channel has no addresses; see `set_addresses`");
        Some(Err(match first {
            None => self.bad_address.clone().unwrap_or_else(empty),
            Some(error) if self.list.len() == 1 => error.clone(),
            Some(error) => {
                let (count, first) = (self.list.len(), error.message());
                let problem = format!("all {count} connections of the channel are down: {first}");
                Status::new(error.code(), problem).with_source_of([error])
            }
        }))
    }
}

impl Endpoint {
    fn new(address: &Address) -> Self {
        Self {
            address: address.clone(),
            subchannel: None,
            ready: false,
            attempt: None,
            failures: 0,
            not_before: None,
            failure: None,
        }
    }

    /// Holds the next attempt back, after this many failures in a row.
    fn back_off(&mut self, failures: u32, balancer: &Balancer) {
        self.failures = failures;
        // A server that is up and not serving yet is asked again soon, whatever its protocol.
        let is_up =
            (self.failure.as_ref()).is_some_and(|(_, error)| Refusal::NotServing.caused(error));
        let is_grpc = self.address.grpc.is_some() && !is_up;
        let delay = backoff::delay(is_grpc, failures, balancer.dice.fraction());
        self.not_before = Some(balancer.clock.now() + delay);
    }
}

/// One try at connecting an endpoint. It reports when dropped, so also if its runtime stops.
struct Attempt {
    balancer: Weak<Balancer>,
    number: u64,
    /// None has failed since the last success.
    is_first: bool,
    outcome: Option<Result<Subchannel, Status>>,
}

impl Attempt {
    async fn run(
        mut self,
        connect: impl Future<Output = Result<(Subchannel, Driver), Status>>,
        unwanted: oneshot::Receiver<()>,
    ) {
        let connected = tokio::select! {
            biased;
            _ = unwanted => return,
            connected = connect => connected,
        };
        let (balancer, number) = (self.balancer.clone(), self.number);
        let (failed, balanced) = (connected.is_err(), |balancer: &Arc<Balancer>| {
            balancer.balanced
        });
        let carry_on = move |lost| match balancer.upgrade().filter(balanced) {
            Some(balancer) if lost => _ = balancer.reconnect(number..=number),
            Some(balancer) => _ = balancer.connect_vacant(number..=number),
            None => {}
        };
        // One that has been down for a while must not keep the resolver busy.
        let is_news = failed && self.is_first;
        self.outcome = Some(connected.map(|(subchannel, driver)| {
            let carry_on = carry_on.clone();
            tokio::spawn(async move {
                driver.await;
                carry_on(true);
            });
            subchannel
        }));
        drop(self);
        carry_on(is_news);
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(balancer) = self.balancer.upgrade() {
            balancer.conclude(self.number, self.outcome.take());
        }
    }
}
