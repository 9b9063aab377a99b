//! The side that accepts.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use super::devices::{self, Opened};
use super::listener::{Listener, Request, Task, Token};
use super::messages::{self, Invitation, MAX_ADDRESSES};
use super::{scoped, tie, timed_out};
use crate::sys::fork::LeakInChild;
use crate::sys::timer;
use crate::transport::Ends;
use crate::transport::rdma::RdmaOptions;
use crate::transport::rdma::data_path::{LaneKind, LinkHandle, Path, RdmaLink};
use crate::transport::rdma::verbs::{self, Card, Id};
use crate::types::Status;

/// An offer to one client.
pub(crate) struct Server {
    token: Token,
    options: RdmaOptions,
    client: IpAddr,
}

impl Server {
    /// Listens at the address that the options name, or else at all that devices have.
    pub(crate) fn new(options: &RdmaOptions, ends: Ends) -> Result<Self, Status> {
        let listen = |address| Listener::at(scoped(address, 0, ends));
        let listeners = match options.local_address {
            Some(address) => vec![listen(address)?],
            None => {
                // This names the cause on a host that has no RDMA at all.
                Id::new()?;
                let hello = ends.local.ip();
                let own = devices::interfaces().into_iter().map(|it| it.ip());
                let all = [hello].into_iter().chain(own.filter(|it| *it != hello));
                all.flat_map(listen).take(MAX_ADDRESSES).collect()
            }
        };
        if listeners.is_empty() {
            return Err(Status::unavailable(
                "no RDMA device has an IP address; give one to an interface that `rdma link` lists",
            ));
        }
        Ok(Self {
            token: Token::new(listeners)?,
            options: options.clone(),
            client: ends.remote.ip(),
        })
    }

    pub(crate) fn invitation(&self) -> Invitation {
        let addresses = self.token.listeners.iter().map(|it| it.address);
        Invitation {
            token: self.token.value,
            listeners: addresses.map(|it| (it.ip(), it.port())).collect(),
        }
    }

    pub(crate) async fn join(self) -> Result<RdmaLink<Card>, Status> {
        let (limit, client) = (self.options.connect_timeout, self.client);
        let joined = timer::timeout(limit, self.accept()).await;
        joined.unwrap_or_else(|| Err(timed_out(limit, client)))
    }

    async fn accept(mut self) -> Result<RdmaLink<Card>, Status> {
        let request = loop {
            let request = self.token.next_request().await;
            match request.greeting.lane() {
                Some(LaneKind::Packets) => break request,
                _ => request.id.reject(None),
            }
        };
        let id = &request.id;
        let prepare = async {
            id.configure(&self.options)?;
            let opened = Opened::of(id)?;
            let link = opened.link(id, &self.options).await?;
            let reads = opened.reads().min(request.reads);
            let agreement = messages::agree(link.handle().capabilities, request.greeting, reads)?;
            Ok((link, opened, reads, agreement))
        };
        let prepared: Result<_, Status> = prepare.await;
        let (mut link, opened, reads, agreement) =
            prepared.inspect_err(|it| id.reject(Some(it)))?;
        let accepted = messages::for_link(self.token.value, &link, reads);
        let details = verbs::describe(&opened.device.nic, id);
        let _lanes = Task::spawn(self.accept_lanes(Arc::downgrade(link.handle()), opened))?;
        link.start(agreement, Box::new(ServerPath { details, _lanes }));
        tie(id, link.handle());
        id.accept(&accepted)?;
        poll_fn(|cx| link.poll_proven(cx)).await?;
        Ok(link)
    }

    /// From now on the token is good only for each further lane, once, on the same device.
    async fn accept_lanes(mut self, link: Weak<LinkHandle<Card>>, opened: Arc<Opened>) {
        let mut spent = vec![LaneKind::Packets];
        loop {
            let Request {
                id,
                greeting,
                reads,
            } = self.token.next_request().await;
            let kind = greeting.lane().filter(|kind| !spent.contains(kind));
            let link = link.upgrade().filter(|_| opened.device.nic.carries(&id));
            let Some((kind, link)) = kind.zip(link) else {
                id.reject(None);
                continue;
            };
            spent.push(kind);
            if let Err(status) = id
                .configure(&self.options)
                .and_then(|()| link.accept(kind, &id))
            {
                id.reject(Some(&status));
                continue;
            }
            tie(&id, &link);
            let accepted = messages::for_lane(self.token.value, kind, opened.reads().min(reads));
            id.accept(&accepted)
                .unwrap_or_else(|status| link.fail(status));
        }
    }
}

struct ServerPath {
    details: Vec<(&'static str, String)>,
    _lanes: LeakInChild<Task>,
}

impl Path for ServerPath {
    fn details(&self) -> Vec<(&'static str, String)> {
        self.details.clone()
    }
}
