//! Keeps a channel's connections: makes them, replaces lost ones, and lists those that are ready.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::ChannelBuilder;
use super::line::Line;
use crate::address::Address;
use crate::connection::Connection;
use crate::status::Status;
use crate::timer;

/// The pause after a failure to connect doubles from the first of these to the second.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];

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
    /// Where a balanced channel connects to new addresses. A lazy one has none until it is called.
    runtime: Option<Handle>,
}

/// The place of one connection to one address.
struct Member {
    address: Address,
    /// The latest, which may have closed.
    line: Option<Arc<Line>>,
    ready: bool,
    /// Dropping it ends the attempt under way.
    attempt: Option<oneshot::Sender<()>>,
    back_off: Duration,
    not_before: Instant,
    /// The serial number and the error of the last attempt, if that failed.
    failure: Option<(u64, Status)>,
}

impl Members {
    pub(super) fn new(plan: ChannelBuilder) -> Arc<Self> {
        let mut roster = Roster::default();
        match &plan.addresses {
            Ok(addresses) => roster.assign(addresses, plan.connections),
            Err(mistake) => roster.mistake = Some(mistake.clone()),
        }
        Arc::new(Self {
            ready: ArcSwap::default(),
            first: OnceLock::new(),
            balanced: plan.changeable || plan.connections > 1,
            plan: Arc::new(plan),
            roster: Mutex::new(roster),
            news: watch::Sender::new(()),
        })
    }

    pub(super) fn set_addresses(self: &Arc<Self>, addresses: &[Address]) {
        let mut roster = timer::lock(&self.roster);
        roster.mistake = None;
        roster.assign(addresses, self.plan.connections);
        self.publish(&roster);
        let runtime = roster.runtime.clone();
        drop(roster);
        if let Some(runtime) = runtime {
            let _entered = runtime.enter();
            self.mend(..);
        }
        self.news.send_replace(());
    }

    /// Each member's address, and its latest line.
    pub(super) fn list(&self) -> Vec<(Address, Option<Arc<Line>>)> {
        let roster = timer::lock(&self.roster);
        let members = roster.members.values();
        (members.map(|member| (member.address.clone(), member.line.clone()))).collect()
    }

    /// Waits until a member has connected, or the next attempt of each has failed.
    pub(super) async fn connect(self: &Arc<Self>) -> Result<(), Status> {
        let mut news = self.news.subscribe();
        let began = timer::lock(&self.roster).serial;
        loop {
            // An attempt ends with no outcome if its runtime stops. This caller's may be another.
            let runtime_runs = self.mend(..);
            if !self.ready.load().is_empty() {
                return Ok(());
            }
            if !runtime_runs {
                let problem = "cannot connect: the caller's runtime has stopped";
                return Err(Status::unavailable(problem).never_ran());
            }
            if timer::lock(&self.roster).members.is_empty() {
                news.mark_changed();
            }
            // The sender lives as long as `self`.
            let _ = news.changed().await;
            if let Some(outcome) = timer::lock(&self.roster).outcome_since(began) {
                return outcome.map_err(Status::never_ran);
            }
        }
    }

    /// Looks at these members, takes lost lines off the list, and begins to replace them.
    /// False means that the runtime is stopping, and has refused to.
    #[cold]
    pub(super) fn mend(self: &Arc<Self>, numbers: impl RangeBounds<u64>) -> bool {
        let mut roster = timer::lock(&self.roster);
        let (mut lost, mut attempts) = (false, Vec::new());
        for (&number, member) in roster.members.range_mut(numbers) {
            if member.ready && member.line.as_ref().is_some_and(|line| line.takes_calls()) {
                continue;
            }
            lost |= std::mem::take(&mut member.ready);
            if member.attempt.is_none() {
                let (keep, unwanted) = oneshot::channel();
                member.attempt = Some(keep);
                let attempt = Attempt {
                    members: Arc::downgrade(self),
                    number,
                    outcome: None,
                };
                let (address, plan) = (member.address.clone(), self.plan.clone());
                attempts.push(attempt.run(address, plan, member.not_before, unwanted));
            }
        }
        if lost {
            self.publish(&roster);
        }
        if self.balanced {
            roster.runtime = Handle::try_current().ok();
        }
        // A runtime that is stopping drops an attempt at once, which takes the lock.
        drop(roster);
        // In a task, so that it gets through even if every call that waits for it times out.
        let mut outcomes = attempts
            .into_iter()
            .map(|attempt| tokio::spawn(attempt).now_or_never());
        !outcomes.any(|outcome| matches!(outcome, Some(Err(_))))
    }

    fn conclude(&self, number: u64, outcome: Option<Result<Line, Status>>) {
        let mut guard = timer::lock(&self.roster);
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
                // There is a pause after a success too, for a server that accepts and hangs up.
                member.pause(Duration::ZERO);
                roster.last_success = roster.serial;
                self.publish(roster);
            }
            Some(Err(error)) => {
                if self.balanced && member.failure.is_none() {
                    tracing::warn!(%error, "leaving a server out until it can be reached");
                }
                member.failure = Some((roster.serial, error));
                member.pause(2 * member.back_off);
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
        let mut first = None;
        for member in self.members.values() {
            let (_, error) = member.failure.as_ref().filter(|(at, _)| *at > began)?;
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
            back_off: Duration::ZERO,
            not_before: Instant::now(),
            failure: None,
        }
    }

    /// Holds the next attempt back for about this long.
    fn pause(&mut self, back_off: Duration) {
        let [least, most] = BACK_OFF;
        self.back_off = back_off.clamp(least, most);
        let jitter = 0.5 + fastrand::f64() / 2.0;
        self.not_before = Instant::now() + self.back_off.mul_f64(jitter);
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
        address: Address,
        plan: Arc<ChannelBuilder>,
        not_before: Instant,
        unwanted: oneshot::Receiver<()>,
    ) {
        let connect = async {
            timer::sleep(not_before - Instant::now()).await;
            Line::connect(&address, &plan).await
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
