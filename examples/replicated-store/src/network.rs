//! openraft's calls to the other nodes.

use std::collections::HashMap;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use openraft::errors::{
    NetworkError, RPCError, ReplicationClosed, StreamingError, Timeout, Unreachable,
};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, RPCTypes, RaftNetworkFactory, RaftNetworkV2};
use ringcall::{Call, Channel, Code};

use crate::{ReplicaClient, State, Types};

/// The appends that may be on their way to one node.
const PIPELINE: usize = 64;

type Sent<T> = Result<T, RPCError<Types>>;

/// One node's connections to the others.
pub struct Network {
    id: u64,
    /// By address. Votes, heartbeats, entries and snapshots share a channel, which connects at its
    /// first call and again after a failure.
    channels: HashMap<String, Channel>,
    connect: fn(&str) -> Channel,
}

impl Network {
    /// The network of the node with this id.
    pub fn new(id: u64) -> Self {
        Self::through(id, |address| Channel::lazy(address))
    }

    /// The same, with the channels that `connect` makes, such as over a simulator's streams.
    pub fn through(id: u64, connect: fn(&str) -> Channel) -> Self {
        Self {
            id,
            channels: HashMap::new(),
            connect,
        }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        let channel = self.channels.entry(node.addr.clone());
        let channel = channel.or_insert_with(|| (self.connect)(&node.addr));
        Link {
            id: self.id,
            target,
            stub: channel.clone().into(),
        }
    }
}

/// The way from one node to another.
pub struct Link {
    id: u64,
    target: u64,
    stub: ReplicaClient,
}

impl Link {
    /// Gives a call openraft's time limit, and its failure openraft's meaning. openraft does the
    /// retrying, and backs off from a node that is unreachable.
    async fn send<T>(&self, action: RPCTypes, option: RPCOption, call: Call<'_, T>) -> Sent<T> {
        let timeout = option.soft_ttl();
        let outcome = call.timeout(timeout).await;
        outcome.map_err(|status| match status.code() {
            Code::Unavailable => Unreachable::new(&status).into(),
            Code::DeadlineExceeded => RPCError::Timeout(Timeout {
                action,
                id: self.id,
                target: self.target,
                timeout,
            }),
            _ => NetworkError::new(&status).into(),
        })
    }

    async fn append(
        &self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let call = self.stub.append(request);
        let appended = self.send(RPCTypes::AppendEntries, option, call).await?;
        Ok(appended.map_err(Into::into))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = State;

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Sent<VoteResponse<Types>> {
        let call = self.stub.vote(request);
        self.send(RPCTypes::Vote, option, call).await
    }

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        self.append(request, option).await
    }

    /// Sends each request as it comes, with no wait for the answers to those before it.
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Sent<BoxStream<'s, Sent<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let link: &Self = self;
        let calls = requests.map(move |request| link.append(request, option.clone()));
        Box::pin(ready(Ok(calls.buffered(PIPELINE).boxed())))
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = self.stub.install(vote, snapshot.meta, snapshot.snapshot);
        tokio::select! {
            installed = self.send(RPCTypes::InstallSnapshot, option, call) => Ok(installed?),
            closed = cancel => Err(closed.into()), // Dropping the call cancels it.
        }
    }
}
