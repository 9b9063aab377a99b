//! The same store over tonic, tuned as in [`tonic`](crate::contenders::peers::tonic), with protobuf
//! messages and one connection between any two processes.
//!
//! The `-streamed` rows pipeline their appends in one lasting call, which spares HTTP/2 the headers
//! of each. The client goes straight to the first node, and no call of a write has a time limit.

use std::collections::HashMap;
use std::future::ready;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, stream_append_sequential};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use replicated_store::{Node, NotLeader, Replica, State, Types};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

use super::protobuf::replica_client::ReplicaClient;
use super::protobuf::replica_server::{self, ReplicaServer};
use super::protobuf::{AppendReply, AppendRequest, Packed, Write, Written};
use super::settings::settings;
use crate::contenders::peers::tonic::{Reply, listen, widen};
use crate::job::Job;
use crate::job::load::Extra;
use crate::scenarios::store::StoreClient;

pub(super) fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let network = Network {
            stubs: HashMap::new(),
            streamed: job.load.extra == Extra::StreamedAppends,
        };
        let node = Node::start(job.replica, settings(), network).await?;
        let service = ReplicaServer::new(Handler(node));
        listen(job, widen!(Server::builder()).add_service(service)).await
    })
}

fn stub(address: &str) -> ReplicaClient<Channel> {
    let endpoint = Endpoint::from_shared(address.to_owned()).expect("a node announced it");
    ReplicaClient::new(widen!(endpoint.tcp_nodelay(true)).connect_lazy())
}

struct Handler(Node);

fn failed(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

fn packed(result: Result<impl serde::Serialize, ringcall::Status>) -> Reply<Packed> {
    Ok(Response::new(Packed::new(&result.map_err(failed)?)))
}

#[tonic::async_trait]
impl replica_server::Replica for Handler {
    type AppendAllStream = BoxStream<'static, Result<AppendReply, Status>>;

    async fn vote(&self, request: Request<Packed>) -> Reply<Packed> {
        packed(self.0.vote(request.get_ref().open()?).await)
    }

    async fn append(&self, request: Request<AppendRequest>) -> Reply<AppendReply> {
        let appended = self.0.append(request.into_inner().open()?).await;
        Ok(Response::new(appended.map_err(failed)?.into()))
    }

    async fn append_all(
        &self,
        requests: Request<Streaming<AppendRequest>>,
    ) -> Reply<Self::AppendAllStream> {
        let until_broken = |_: &mut (), request: Result<AppendRequest, _>| {
            ready(request.and_then(AppendRequest::open).ok())
        };
        let results = self
            .0
            .raft
            .stream_append(requests.into_inner().scan((), until_broken));
        let replies = results.map(|result| Ok(result.map_err(failed)?.map_err(Into::into).into()));
        Ok(Response::new(replies.boxed()))
    }

    async fn install(&self, request: Request<Packed>) -> Reply<Packed> {
        let (vote, meta, state) = request.get_ref().open()?;
        packed(self.0.install(vote, meta, state).await)
    }

    async fn initialize(&self, request: Request<Packed>) -> Reply<Packed> {
        let formed = self.0.initialize(request.get_ref().open()?).await;
        let wait = self.0.raft.wait(Some(Duration::from_secs(10)));
        let led = wait.applied_index_at_least(Some(1), "its first entry is committed");
        led.await.map_err(failed)?;
        packed(formed)
    }

    async fn put(&self, request: Request<Write>) -> Reply<Written> {
        let written = self.0.put(request.into_inner().into()).await;
        written.map_err(failed)?.map_err(deposed)?;
        Ok(Response::new(Written {}))
    }

    async fn get(&self, request: Request<Packed>) -> Reply<Packed> {
        let value = self.0.get(&request.get_ref().open::<String>()?).await;
        packed(Ok(value.map_err(failed)?.map_err(deposed)?))
    }
}

fn deposed(_: NotLeader) -> Status {
    failed("the first node no longer leads")
}

struct Network {
    stubs: HashMap<u64, ReplicaClient<Channel>>,
    streamed: bool,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        let stub = self.stubs.entry(target).or_insert_with(|| stub(&node.addr));
        Link {
            stub: stub.clone(),
            streamed: self.streamed,
        }
    }
}

struct Link {
    stub: ReplicaClient<Channel>,
    streamed: bool,
}

type Sent<T> = Result<T, RPCError<Types>>;

fn unreachable(status: Status) -> RPCError<Types> {
    Unreachable::new(&status).into()
}

fn unpack<T: serde::de::DeserializeOwned>(reply: Reply<Packed>) -> Result<T, Status> {
    reply?.get_ref().open()
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = State;

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Sent<VoteResponse<Types>> {
        unpack(self.stub.vote(Packed::new(&request)).await).map_err(unreachable)
    }

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let reply = self.stub.append(AppendRequest::from(request)).await;
        let reply = reply.and_then(|reply| reply.into_inner().open());
        reply.map_err(unreachable)
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Sent<BoxStream<'s, Sent<AppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        if !self.streamed {
            return stream_append_sequential(self, requests, option);
        }
        let requests = requests.map(AppendRequest::from);
        Box::pin(async move {
            let replies = self.stub.append_all(requests).await.map_err(unreachable)?;
            let open = |reply: Result<_, _>| reply.and_then(AppendReply::open).map_err(unreachable);
            Ok(replies.into_inner().map(open).boxed())
        })
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let request = Packed::new(&(vote, snapshot.meta, snapshot.snapshot));
        Ok(unpack(self.stub.install(request).await).map_err(unreachable)?)
    }
}

pub(super) struct Client {
    leader: ReplicaClient<Channel>,
    id: u64,
    serial: u64,
}

impl StoreClient for Client {
    async fn form(addresses: Vec<String>, clients: usize) -> Result<Vec<Self>> {
        let mut leader = stub(&addresses[0]);
        leader.initialize(Packed::new(&addresses)).await?;
        let client = |_| Self {
            leader: leader.clone(),
            id: fastrand::u64(..),
            serial: 0,
        };
        Ok((0..clients).map(client).collect())
    }

    async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        self.serial += 1;
        let write = Write {
            client: self.id,
            serial: self.serial,
            key: key.to_owned(),
            value: value.to_owned(),
        };
        self.leader.put(write).await?;
        Ok(())
    }

    async fn get(&mut self, key: &str) -> Result<Option<String>> {
        Ok(unpack(self.leader.get(Packed::new(&key)).await)?)
    }
}
