//! The side that connects.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::devices::{self, Opened};
use super::messages::{self, Greeting, Invitation};
use super::routes::{self, Failure, InUse, MEMORY, Route};
use super::{PORT_TRIES, is_port_taken, scoped, tie, timed_out};
use crate::sys::timer;
use crate::transport::Ends;
use crate::transport::rdma::RdmaOptions;
use crate::transport::rdma::data_path::{
    LaneKind, LinkHandle, Path, RdmaLink, Reads, WorkCompletion,
};
use crate::transport::rdma::verbs::{self, Card, ConnParam, Id, service};
use crate::types::{Code, Status};

/// How long a route has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);

pub(crate) struct Client {
    options: RdmaOptions,
    from: Option<SocketAddr>,
    ends: Ends,
    is_named: bool,
}

impl Client {
    /// Fails at once on a host with no device, before the server is troubled.
    pub(crate) fn new(options: &RdmaOptions, ends: Ends, is_named: bool) -> Result<Self, Status> {
        let from = (options.local_address).map(|address| scoped(address, 0, ends));
        let id = Id::new()?;
        from.map(|from| id.bind(from)).transpose()?;
        Ok(Self {
            options: options.clone(),
            from,
            ends,
            is_named,
        })
    }

    /// Tries the server's addresses, best first. The server accepts only one.
    pub(crate) async fn join(self, invitation: &Invitation) -> Result<RdmaLink<Card>, Status> {
        let mut routes = Vec::from_iter(invitation.listeners.iter().map(|&(ip, port)| Route {
            from: self.from,
            to: scoped(ip, port, self.ends),
        }));
        let hello = self.ends.remote.ip();
        let first = routes::rank(&mut routes, hello, &devices::interfaces(), self.is_named);
        let first = first.ok_or_else(|| {
            Status::unavailable(format!(
                "none of the server's RDMA addresses answered when they were last tried, less than \
                 {MEMORY:?} ago; check the path with `rping`"
            ))
        })?;
        let mut untried = [first]
            .into_iter()
            .chain(routes[1..].iter().copied().map(InUse::new));
        let (mut attempts, mut running) = (FuturesUnordered::new(), Vec::new());
        let mut deadline = pin!(timer::sleep(self.options.connect_timeout));
        let mut first_error = None;
        loop {
            if let Some(next) = untried.next() {
                let (route, attempt) = (next.0, self.attempt(next, invitation.token));
                running.push(route);
                attempts.push(async move { (route, attempt.await) });
            }
            let ended = tokio::select! {
                biased;
                ended = attempts.next() => ended,
                () = &mut deadline => {
                    running.iter().for_each(|route| route.remember(Some(Failure::Silent)));
                    return Err(timed_out(self.options.connect_timeout, running[0].to.ip()));
                }
                () = timer::sleep(HEAD_START) => continue,
            };
            match ended {
                Some((route, Ok(link))) => {
                    let overtaken = running.iter().take_while(|other| **other != route);
                    overtaken.for_each(|other| other.remember(Some(Failure::Suspect)));
                    route.remember(None);
                    return Ok(link);
                }
                Some((_, Err(status))) if status.code() == Code::ResourceExhausted => {
                    return Err(status);
                }
                Some((route, Err(status))) => {
                    running.retain(|other| *other != route);
                    first_error.get_or_insert(status);
                }
                None => return Err(first_error.expect("there was a route")),
            }
        }
    }

    async fn attempt(&self, in_use: InUse, token: u128) -> Result<RdmaLink<Card>, Status> {
        let (Route { from, to }, options) = (in_use.0, &self.options);
        let prepare = |id: Arc<Id>| async move {
            let opened = Opened::of(&id)?;
            let link = opened.link(&id, options).await?;
            let asked = messages::for_link(token, &link, opened.reads());
            Ok(((link, opened), asked))
        };
        let ((mut link, opened), id, accepted) = connect(from, to, options, prepare).await?;
        let greeting = Greeting::read(&accepted).filter(|it| it.token.get() == token);
        let greeting = greeting.ok_or_else(|| {
            Status::internal("the server accepted the RDMA connection on malformed terms")
        })?;
        let reads = opened.reads().min(accepted.reads);
        let agreement = messages::agree(link.handle().capabilities, greeting, reads)?;
        tie(&id, link.handle());
        let path = ClientPath {
            details: verbs::describe(&opened.device.nic, &id),
            lanes: Arc::new(Lanes {
                link: Arc::downgrade(link.handle()),
                opened,
                from: id.source(),
                to,
                token,
                reads,
                options: options.clone(),
            }),
            in_use,
        };
        link.start(agreement, Box::new(path));
        link.probe();
        poll_fn(|cx| link.poll_proven(cx)).await?;
        Ok(link)
    }
}

/// Finds the route to a listener, has `prepare` make the queue pair and the request, and connects.
pub(super) async fn connect<T, Prepared: Future<Output = Result<(T, ConnParam), Status>>>(
    from: Option<SocketAddr>,
    to: SocketAddr,
    options: &RdmaOptions,
    prepare: impl Fn(Arc<Id>) -> Prepared,
) -> Result<(T, Arc<Id>, ConnParam), Status> {
    let mut tries = 1;
    loop {
        let id = Arc::new(Id::new()?);
        from.map(|from| id.bind(from)).transpose()?;
        id.configure(options)?;
        id.resolve(to).await?;
        let (prepared, asked) = prepare(id.clone()).await?;
        match id.connect(&asked).await {
            Err(status) if is_port_taken(&status) && tries < PORT_TRIES => tries += 1,
            accepted => return Ok((prepared, id, accepted?)),
        }
    }
}

/// What it takes to connect a link's further lanes.
struct Lanes {
    link: Weak<LinkHandle<Card>>,
    opened: Arc<Opened>,
    from: Option<SocketAddr>,
    to: SocketAddr,
    token: u128,
    reads: Reads,
    options: RdmaOptions,
}

impl Lanes {
    async fn open(self: Arc<Self>, kind: LaneKind) {
        let prepare = |id: Arc<Id>| {
            let link = (self.link.upgrade()).filter(|_| self.opened.device.nic.carries(&id));
            let link = link.ok_or_else(|| Status::unavailable("the route to the server has moved"));
            let asked = messages::for_lane(self.token, kind, self.reads);
            std::future::ready(link.and_then(|link| Ok((link.create(kind, &id)?, asked))))
        };
        let limit = self.options.connect_timeout;
        let connecting = connect(self.from, self.to, &self.options, prepare);
        let connected = timer::timeout(limit, connecting).await;
        let connected = connected.unwrap_or_else(|| Err(timed_out(limit, self.to.ip())));
        if let Some(link) = self.link.upgrade() {
            let lane = connected.map(|(lane, id, _)| {
                tie(&id, &link);
                lane
            });
            link.connected(kind, lane);
        }
    }
}

struct ClientPath {
    lanes: Arc<Lanes>,
    details: Vec<(&'static str, String)>,
    in_use: InUse,
}

impl Path for ClientPath {
    fn open(&self, kind: LaneKind) {
        let service = service::runtime().expect("it has connected the first lane");
        service.spawn(self.lanes.clone().open(kind));
    }

    fn on_failure(&self, failed: WorkCompletion) {
        if verbs::is_unanswered(failed) {
            self.in_use.0.remember(Some(Failure::Suspect));
        }
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        self.details.clone()
    }
}
