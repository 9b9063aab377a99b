//! Follows the IP addresses of a balanced channel's names.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Weak;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::balancer::Balancer;
use crate::sys::fork::Generation;
use crate::sys::timer;
use crate::types::{Address, Place};

/// The least time between two look-ups, however many connections fail.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// What a look-up found for each name, which is nothing if it failed.
pub(super) type Found = Vec<(Address, Vec<SocketAddr>)>;

/// The addresses that a channel was given, and what their names stand for.
#[derive(Default)]
pub(super) struct Resolver {
    given: Vec<Address>,
    /// Whether names are to be followed. If not, each attempt to connect looks its own up.
    follows: bool,
    /// The last answer for each name that has been looked up, or nothing if all have failed.
    known: HashMap<Address, Vec<SocketAddr>>,
    /// Hurries the task of this process, which ends when this is dropped.
    task: Option<(Generation, mpsc::Sender<()>)>,
}

impl Resolver {
    pub(super) fn new(follows: bool) -> Self {
        Self {
            follows,
            ..Self::default()
        }
    }

    pub(super) fn set(&mut self, addresses: &[Address]) {
        self.given = addresses.into();
        self.known.retain(|name, _| addresses.contains(name));
    }

    pub(super) fn given(&self) -> &[Address] {
        &self.given
    }

    /// Those of the addresses that are to be looked up.
    pub(super) fn names(&self) -> impl Iterator<Item = &Address> {
        self.given.iter().filter(|address| self.is_name(address))
    }

    fn is_name(&self, address: &Address) -> bool {
        let has_host = matches!(address.place, Place::Network(_));
        self.follows && has_host && address.socket_addr().is_none()
    }

    /// Whether some name has had no look-up yet.
    pub(super) fn is_pending(&self) -> bool {
        self.names().any(|name| !self.known.contains_key(name))
    }

    /// A name whose look-up has failed keeps its last answer.
    pub(super) fn note(&mut self, found: Found) {
        for (name, ips) in found {
            if self.given.contains(&name) && !(ips.is_empty() && self.known.contains_key(&name)) {
                self.known.insert(name, ips);
            }
        }
    }

    /// Where to connect. A name with no answer stands for itself, so its attempts give the error.
    pub(super) fn addresses(&self) -> Vec<Address> {
        let each = |address: &Address| match self.known.get(address) {
            Some(ips) if !ips.is_empty() => ips.iter().map(|ip| address.resolved_to(*ip)).collect(),
            None if self.is_name(address) => Vec::new(),
            _ => vec![address.clone()],
        };
        self.given.iter().flat_map(each).collect()
    }

    /// Has the names looked up soon, and says whether a task is there to do it or none is needed.
    pub(super) fn hurry(&mut self) -> bool {
        // A task from before a fork goes on in the parent alone.
        std::mem::forget(self.task.take_if(|(began, _)| began.is_inherited()));
        let hurried =
            |(_, task): &(_, mpsc::Sender<()>)| task.try_send(()).is_ok() || !task.is_closed();
        self.names().next().is_none() || self.task.as_ref().is_some_and(hurried)
    }

    /// Starts the task, which looks the names up now, when hurried, and at each `interval`.
    pub(super) fn start(
        &mut self,
        runtime: &Handle,
        balancer: Weak<Balancer>,
        [interval, limit]: [Duration; 2],
    ) {
        let (hurry, mut hurried) = mpsc::channel(1);
        self.task = Some((Generation::current(), hurry));
        runtime.spawn(async move {
            while let Some((began, names)) = balancer.upgrade().map(|it| it.begin_lookup()) {
                let found = join_all(names.into_iter().map(|name| look_up(name, limit))).await;
                if let Some(balancer) = balancer.upgrade() {
                    balancer.end_lookup(began, found);
                }
                timer::sleep(MIN_INTERVAL.min(interval)).await;
                timer::timeout(interval.saturating_sub(MIN_INTERVAL), hurried.recv()).await;
            }
        });
    }
}

async fn look_up(name: Address, limit: Duration) -> (Address, Vec<SocketAddr>) {
    let Place::Network(place) = &name.place else {
        return (name, Vec::new());
    };
    let found = timer::timeout(limit, tokio::net::lookup_host(place.clone())).await;
    let ips = found.and_then(Result::ok).into_iter().flatten().collect();
    (name, ips)
}
