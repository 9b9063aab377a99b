//! Keeps a channel's connections: makes them, replaces lost ones, and lists those that are ready.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::health::Progress;
use super::line::{Driver, Line};
use super::runtime::Runtime;
use super::{ChannelBuilder, backoff};
use crate::connection::Connection;
use crate::sys::fork::Generation;
use crate::sys::{lock, timer};
use crate::types::{Address, Status};

/// A call waits out a back-off only if it ends within this time, as gRPC's first does. During a
/// longer one it fails at once, with the last attempt's error.
const MAX_BACKOFF_WAIT: Duration = Duration::from_millis(1200);

/// What the clones of a channel share. Its tasks hold it weakly, and end when it is dropped.
pub(super) struct Members {
    /// The lines that took calls when last looked at.
    pub(super) ready: ArcSwap<Vec<Arc<Line>>>,
    /// The first connection of a channel that is not balanced. Since it stays here even when it
    /// has closed, calls can borrow it, which spares them four atomic operations.
    pub(super) first: OnceLock<Arc<Connection>>,
    /// There may be several members, and lost ones are replaced without waiting for a call.
    pub(super) balanced: bool,
    pub(super) plan: Arc<ChannelBuilder>,
    progress: Progress,
    roster: Mutex<Roster>,
    /// Tells waiting calls that an attempt has ended, or that the addresses have changed.
    news: watch::Sender<()>,
}

#[derive(Default)]
struct Roster {
    members: BTreeMap<u64, Member>,
    /// Numbers the members, and the ends of attempts.
    serial: u64,
    last_success: u64,
    /// Why there are no members, if the builder was given a bad address.
    mistake: Option<Status>,
    /// Where the channel connects: the runtime that made it, and after that a caller's.
    runtime: Option<Runtime>,
    /// It has been asked to connect, which a lazy channel is by its first call.
    started: bool,
}

/// The place of one connection to one address.
struct Member {
    address: Address,
    /// The latest, which may have closed.
    line: Option<Arc<Line>>,
    ready: bool,
    /// The process in which an attempt is under way, and what ends that when dropped.
    attempt: Option<(Generation, oneshot::Sender<()>)>,
    /// Failed attempts since the last success.
    failures: u32,
    not_before: Instant,
    /// The serial number and the error of the last attempt, if that failed.
    failure: Option<(u64, Status)>,
}

impl Members {
    pub(super) fn new(plan: ChannelBuilder) -> Arc<Self> {
        let mut roster = Roster {
            runtime: Runtime::current(),
            ..Roster::default()
        };
        match &plan.addresses {
            Ok(addresses) => roster.assign(addresses, plan.connections),
            Err(mistake) => roster.mistake = Some(mistake.clone()),
        }
        Arc::new(Self {
            ready: ArcSwap::default(),
            first: OnceLock::new(),
            balanced: plan.changeable || plan.connections > 1,
            plan: Arc::new(plan),
            progress: Progress::default(),
            roster: Mutex::new(roster),
            news: watch::Sender::new(()),
        })
    }

    pub(super) fn set_addresses(self: &Arc<Self>, addresses: &[Address]) {
        let mut roster = lock(&self.roster);
        roster.mistake = None;
        roster.assign(addresses, self.plan.connections);
        self.publish(&roster);
        let started = roster.started;
        drop(roster);
        if started {
            self.mend(..);
        }
        self.news.send_replace(());
    }

    /// Each member's address, and its latest line.
    pub(super) fn list(&self) -> Vec<(Address, Option<Arc<Line>>)> {
        let roster = lock(&self.roster);
        let members = roster.members.values();
        (members.map(|member| (member.address.clone(), member.line.clone()))).collect()
    }

    /// Waits until a member has connected, or each has failed again or is in a long back-off.
    pub(super) async fn connect(self: &Arc<Self>) -> Result<(), Status> {
        // An attempt ends by itself well within this time, if anything drives its runtime.
        let attempt = (self.plan.settings.hello_timeout).saturating_add(MAX_BACKOFF_WAIT);
        let outcome = timer::timeout(attempt.saturating_mul(2), self.next_outcome()).await;
        let idle = "cannot connect: the tokio runtime that made this channel is blocked or idle; \
                    make the channel on one that keeps running";
        (outcome.unwrap_or_else(|| Err(Status::unavailable(idle)))).map_err(Status::never_ran)
    }

    async fn next_outcome(self: &Arc<Self>) -> Result<(), Status> {
        let mut news = self.news.subscribe();
        // The outcome may be known already.
        news.mark_changed();
        let began = lock(&self.roster).serial;
        loop {
            // An attempt ends with no outcome if its runtime stops. This caller's may be another.
            let has_runtime = self.mend(..);
            if !self.ready.load().is_empty() {
                return Ok(());
            }
            if !has_runtime {
                return Err(Status::unavailable(
                    "cannot connect: neither the channel nor its caller has a tokio runtime that \
                     is running; make the channel, or this call, inside one",
                ));
            }
            // The sender lives as long as `self`.
            let _ = news.changed().await;
            if let Some(outcome) = lock(&self.roster).outcome_since(began) {
                return outcome;
            }
        }
    }

    /// Looks at these members, takes lost lines off the list, and begins to replace them.
    /// False means that there is no runtime to do so.
    #[cold]
    pub(super) fn mend(self: &Arc<Self>, numbers: impl RangeBounds<u64>) -> bool {
        let mut roster = lock(&self.roster);
        roster.started = true;
        let (mut lost, mut vacant) = (false, Vec::new());
        for (&number, member) in roster.members.range_mut(numbers) {
            if member.ready && member.line.as_ref().is_some_and(|line| line.takes_calls()) {
                continue;
            }
            lost |= std::mem::take(&mut member.ready);
            // An attempt from before a fork goes on in the parent alone.
            std::mem::forget(member.attempt.take_if(|(began, _)| began.is_inherited()));
            if member.attempt.is_none() {
                vacant.push(number);
            }
        }
        if lost {
            self.publish(&roster);
        }
        if vacant.is_empty() {
            return true;
        }
        let Some(runtime) = roster.live_runtime() else {
            return false;
        };
        let begin = |number| {
            let member = roster.members.get_mut(&number)?;
            let (keep, unwanted) = oneshot::channel();
            member.attempt = Some((Generation::current(), keep));
            let attempt = Attempt {
                members: Arc::downgrade(self),
                number,
                outcome: None,
            };
            let (address, plan) = (member.address.clone(), self.plan.clone());
            let progress = self.progress.clone();
            let connect = async move { Line::connect(&address, &plan, progress).await };
            Some(attempt.run(connect, member.not_before, unwanted))
        };
        let attempts: Vec<_> = vacant.into_iter().filter_map(begin).collect();
        // A runtime that is stopping drops an attempt at once, which takes the lock.
        drop(roster);
        for attempt in attempts {
            // In a task, so that it gets through even if every call that waits for it times out.
            runtime.spawn(attempt);
        }
        true
    }

    fn conclude(&self, number: u64, outcome: Option<Result<Line, Status>>) {
        let mut guard = lock(&self.roster);
        let roster = &mut *guard;
        let Some(member) = roster.members.get_mut(&number) else {
            return;
        };
        roster.serial += 1;
        member.attempt = None;
        match outcome {
            Some(Ok(line)) => {
                if let Some(connection) = line.connection().filter(|_| !self.balanced) {
                    self.first.get_or_init(|| connection.clone());
                }
                (member.line, member.ready, member.failure) = (Some(Arc::new(line)), true, None);
                member.back_off(0);
                roster.last_success = roster.serial;
                self.publish(roster);
            }
            Some(Err(error)) => {
                if self.balanced && member.failure.is_none() {
                    tracing::warn!(%error, "leaving a server out until it can be reached");
                }
                member.failure = Some((roster.serial, error));
                member.back_off(member.failures.saturating_add(1));
            }
            None => {}
        }
        drop(guard);
        self.news.send_replace(());
    }

    fn publish(&self, roster: &Roster) {
        let ready = roster.members.values().filter(|member| member.ready);
        let lines = ready.filter_map(|member| member.line.clone());
        self.ready.store(Arc::new(lines.collect()));
    }
}

impl Roster {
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

    /// Keeps the members whose address stays, and adds `connections` for each new address.
    fn assign(&mut self, addresses: &[Address], connections: usize) {
        let wanted: HashSet<_> = addresses.iter().collect();
        (self.members).retain(|_, member| wanted.contains(&member.address));
        let mut known: HashSet<_> = self.members.values().map(|m| m.address.clone()).collect();
        let new = addresses.iter().filter(|&new| known.insert(new.clone()));
        for address in new.flat_map(|address| std::iter::repeat_n(address, connections)) {
            self.serial += 1;
            self.members.insert(self.serial, Member::new(address));
        }
    }

    /// How connecting has turned out for a call that began to wait at the serial number `began`.
    fn outcome_since(&self, began: u64) -> Option<Result<(), Status>> {
        if self.last_success > began {
            return Some(Ok(()));
        }
        let (mut first, soon) = (None, Instant::now() + MAX_BACKOFF_WAIT);
        for member in self.members.values() {
            let (at, error) = member.failure.as_ref()?;
            if *at <= began && member.not_before <= soon {
                return None;
            }
            first.get_or_insert(error);
        }
        let empty = || Status::unavailable("the channel has no addresses; see `set_addresses`");
        Some(Err(match first {
            None => self.mistake.clone().unwrap_or_else(empty),
            Some(error) if self.members.len() == 1 => error.clone(),
            Some(error) => {
                let (count, first) = (self.members.len(), error.message());
                let problem = format!("all {count} connections of the channel are down: {first}");
                Status::new(error.code(), problem)
            }
        }))
    }
}

impl Member {
    fn new(address: &Address) -> Self {
        Self {
            address: address.clone(),
            line: None,
            ready: false,
            attempt: None,
            failures: 0,
            not_before: Instant::now(),
            failure: None,
        }
    }

    /// Holds the next attempt back, after this many failures in a row.
    fn back_off(&mut self, failures: u32) {
        self.failures = failures;
        self.not_before = Instant::now() + backoff::delay(&self.address, failures, fastrand::f64());
    }
}

/// One try at connecting a member. It reports when dropped, so also if its runtime stops.
struct Attempt {
    members: Weak<Members>,
    number: u64,
    outcome: Option<Result<Line, Status>>,
}

impl Attempt {
    async fn run(
        mut self,
        connect: impl Future<Output = Result<(Line, Driver), Status>>,
        not_before: Instant,
        unwanted: oneshot::Receiver<()>,
    ) {
        let connect = async {
            timer::sleep(not_before - Instant::now()).await;
            connect.await
        };
        let connected = tokio::select! {
            biased;
            _ = unwanted => return,
            connected = connect => connected,
        };
        let (members, number) = (self.members.clone(), self.number);
        let carry_on = move || {
            if let Some(members) = members.upgrade().filter(|members| members.balanced) {
                members.mend(number..=number);
            }
        };
        self.outcome = Some(connected.map(|(line, driver)| {
            let carry_on = carry_on.clone();
            tokio::spawn(async move {
                driver.await;
                carry_on();
            });
            line
        }));
        drop(self);
        carry_on();
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(members) = self.members.upgrade() {
            members.conclude(self.number, self.outcome.take());
        }
    }
}
