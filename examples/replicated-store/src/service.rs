//! The service that every node offers, to the other nodes and to clients.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use openraft::errors::{ClientWriteError, LinearizableReadError, RaftError};
use openraft::network::NetSnapshot;
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use openraft::{BasicNode, Config, Raft, RaftNetworkFactory, ReadPolicy, Snapshot};
use ringcall::{Access, Context, Region, RegionHandle, SharedBuffer, Status};
use serde::{Deserialize, Serialize};

use crate::{Log, Machine, Put, State, Types};

/// One node of the store. openraft's own messages are serde types, so they travel as they are.
#[ringcall::service]
pub trait Replica {
    /// Asks for this node's vote.
    async fn vote(&self, request: VoteRequest<Types>) -> Result<VoteResponse<Types>, Status>;

    /// Adds to this node's log. With no entries, it is a heartbeat. The leader sends the next
    /// before it has the answer, so they must start in order.
    #[rpc(ordered)]
    async fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<StreamAppendResult<Types>, Status>;

    /// Replaces this node's state. One that can outgrow a message (64 MiB) needs a `Streaming`.
    #[rpc(always_spawn)]
    async fn install(
        &self,
        vote: VoteOf<Types>,
        meta: SnapshotMetaOf<Types>,
        state: State,
    ) -> Result<SnapshotResponse<Types>, Status>;

    /// Forms a cluster of the nodes at these addresses, which stand in the order of their ids.
    async fn initialize(&self, addresses: Vec<String>) -> Result<(), Status>;

    /// Returns once a majority holds the write, and the leader has applied it.
    async fn put(&self, put: Put) -> Result<Result<(), NotLeader>, Status>;

    /// Reads a value that is no older than any write that was acknowledged before the call.
    async fn get(&self, key: &str) -> Result<Result<Option<String>, NotLeader>, Status>;

    /// Lets the caller read this node's table of values, for as long as its connection lasts.
    async fn open_table(&self, cx: &Context) -> Result<RegionHandle, Status>;
}

/// Only the leader serves clients. Another node answers with the leader's id, if it knows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct NotLeader(pub Option<u64>);

/// The handler of [`Replica`].
#[derive(Clone)]
pub struct Node {
    /// Its share in the consensus.
    pub raft: Raft<Types, Machine>,
    /// What it has applied.
    pub machine: Machine,
}

impl Node {
    /// Starts an empty node, which reaches the others through `network`.
    pub async fn start<N>(id: u64, config: Config, network: N) -> anyhow::Result<Self>
    where
        N: RaftNetworkFactory<Types, Network: NetSnapshot<Types, SnapshotData = State>>,
    {
        Self::resume(id, config, network, Default::default()).await
    }

    /// Starts a node from what it has stored.
    pub async fn resume<N>(
        id: u64,
        config: Config,
        network: N,
        (log, machine): (Log, Machine),
    ) -> anyhow::Result<Self>
    where
        N: RaftNetworkFactory<Types, Network: NetSnapshot<Types, SnapshotData = State>>,
    {
        let config = Arc::new(config.validate()?);
        let raft = Raft::new(id, config, network, log, machine.clone()).await?;
        Ok(Self { raft, machine })
    }
}

/// This node has stopped, or has no majority behind it. Another may do better.
fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl Replica for Node {
    async fn vote(&self, request: VoteRequest<Types>) -> Result<VoteResponse<Types>, Status> {
        self.raft.vote(request).await.map_err(unavailable)
    }

    async fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<StreamAppendResult<Types>, Status> {
        let appended = self.raft.append_entries(request).await;
        Ok(appended.map_err(unavailable)?.map_err(Into::into))
    }

    async fn install(
        &self,
        vote: VoteOf<Types>,
        meta: SnapshotMetaOf<Types>,
        state: State,
    ) -> Result<SnapshotResponse<Types>, Status> {
        let snapshot = Snapshot {
            meta,
            snapshot: state,
        };
        let installed = self.raft.install_full_snapshot(vote, snapshot).await;
        installed.map_err(unavailable)
    }

    async fn initialize(&self, addresses: Vec<String>) -> Result<(), Status> {
        let members = BTreeMap::from_iter((0..).zip(addresses.iter().map(BasicNode::new)));
        let formed = self.raft.initialize(members).await;
        formed.map_err(|error| Status::failed_precondition(error.to_string()))
    }

    async fn put(&self, put: Put) -> Result<Result<(), NotLeader>, Status> {
        match self.raft.client_write(put).await {
            Ok(_) => Ok(Ok(())),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(to))) => {
                Ok(Err(NotLeader(to.leader_id)))
            }
            Err(error) => Err(unavailable(error)),
        }
    }

    async fn get(&self, key: &str) -> Result<Result<Option<String>, NotLeader>, Status> {
        match self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
            Ok(_) => Ok(Ok(self.machine.get(key))),
            Err(RaftError::APIError(LinearizableReadError::ForwardToLeader(to))) => {
                Ok(Err(NotLeader(to.leader_id)))
            }
            Err(error) => Err(unavailable(error)),
        }
    }

    async fn open_table(&self, cx: &Context) -> Result<RegionHandle, Status> {
        let connection = cx.connection().expect("a handler has a connection");
        let opened = connection.state::<OnceLock<Result<Region<SharedBuffer>, Status>>>();
        let region = opened.get_or_init(|| cx.expose(self.machine.table.0.clone(), Access::READ));
        region.as_ref().map(Region::handle).map_err(Status::clone)
    }
}
