//! Which of a server's addresses a client tries first, and what it remembers of them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use if_addrs::{IfAddr, Interface};

use crate::sys::fork::PerProcess;
use crate::sys::lock;

/// How long a failure is remembered.
pub(super) const MEMORY: Duration = Duration::from_secs(60);

/// The client's own address, if that is set, and one of the server's listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub(super) from: Option<SocketAddr>,
    pub(super) to: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Failure {
    /// A connection on it has gone dead, or another route was quicker to connect.
    Suspect,
    /// Nothing answered in all the time allowed.
    Silent,
}

#[derive(Default)]
struct Routes {
    /// A path fails whatever the port.
    failures: HashMap<(Option<SocketAddr>, IpAddr), (Failure, Instant)>,
    /// The connections on each, those being made included.
    connections: HashMap<Route, usize>,
}

static ROUTES: PerProcess<Mutex<Routes>> = PerProcess::new(Mutex::default);

impl Route {
    fn path(self) -> (Option<SocketAddr>, IpAddr) {
        (self.from, self.to.ip())
    }

    pub(super) fn remember(self, failure: Option<Failure>) {
        let failures = &mut lock(&ROUTES).failures;
        match failure {
            Some(failure) => failures.insert(self.path(), (failure, Instant::now())),
            None => failures.remove(&self.path()),
        };
    }
}

/// Counts as a connection on its route.
pub(super) struct InUse(pub(super) Route);

impl InUse {
    pub(super) fn new(route: Route) -> Self {
        lock(&ROUTES).count(route)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let connections = &mut lock(&ROUTES).connections;
        match connections.get_mut(&self.0) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = connections.remove(&self.0),
        }
    }
}

/// Puts the routes in the order in which to try them, leaving out silent ones unless `insist`. The
/// first then counts as in use, so that connections which are made together spread out.
pub(super) fn rank(
    routes: &mut Vec<Route>,
    hello: IpAddr,
    interfaces: &[Interface],
    insist: bool,
) -> Option<InUse> {
    let mut known = lock(&ROUTES);
    known
        .failures
        .retain(|_, (_, time)| time.elapsed() < MEMORY);
    let is_near = |to: IpAddr| interfaces.iter().any(|it| is_on_link(&it.addr, to));
    known.rank(routes, hello, is_near, insist);
    routes.first().map(|first| known.count(*first))
}

impl Routes {
    fn count(&mut self, route: Route) -> InUse {
        *self.connections.entry(route).or_default() += 1;
        InUse(route)
    }

    fn rank(
        &self,
        routes: &mut Vec<Route>,
        hello: IpAddr,
        is_near: impl Fn(IpAddr) -> bool,
        insist: bool,
    ) {
        let failure = |route: &Route| self.failures.get(&route.path()).map(|(kind, _)| *kind);
        routes.retain(|route| insist || failure(route) != Some(Failure::Silent));
        // Many clients with one connection each spread out too.
        fastrand::shuffle(routes);
        routes.sort_by_key(|route| {
            let (to, connections) = (route.to.ip(), self.connections.get(route));
            (failure(route), to != hello, !is_near(to), connections)
        });
    }
}

fn is_on_link(own: &IfAddr, other: IpAddr) -> bool {
    match (own, other) {
        (IfAddr::V4(own), IpAddr::V4(other)) => own.ip & own.netmask == other & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(other)) => own.ip & own.netmask == other & own.netmask,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(last: u8) -> Route {
        let to = SocketAddr::from(([192, 0, 2, last], 1));
        Route { from: None, to }
    }

    /// The order of routes 1 to 4, of which the first three are on the client's own subnets.
    fn order(known: &Routes, hello: u8, insist: bool) -> Vec<Route> {
        let mut routes = Vec::from_iter((1..=4).map(route));
        let is_near = |to| to != route(4).to.ip();
        known.rank(&mut routes, route(hello).to.ip(), is_near, insist);
        routes
    }

    #[test]
    fn the_address_that_was_asked_for_comes_first_and_then_the_least_used_near_one() {
        let mut known = Routes::default();
        known.connections.extend([(route(1), 2), (route(3), 1)]);
        assert_eq!(order(&known, 9, false), [2, 3, 1, 4].map(route));
        assert_eq!(order(&known, 1, false), [1, 2, 3, 4].map(route));
    }

    #[test]
    fn a_route_that_failed_comes_last_and_a_silent_one_only_if_rdma_was_named() {
        let mut known = Routes::default();
        for (last, failure) in [(1, Failure::Silent), (2, Failure::Suspect)] {
            (known.failures).insert(route(last).path(), (failure, Instant::now()));
        }
        assert_eq!(order(&known, 1, true), [3, 4, 2, 1].map(route));
        assert_eq!(order(&known, 1, false), [3, 4, 2].map(route));
    }
}
