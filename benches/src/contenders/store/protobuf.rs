//! openraft's messages to and from those of `store.proto`.

use openraft::raft::{AppendEntriesRequest, AppendResult, StreamAppendError, StreamAppendResult};
use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf};
use openraft::{EntryPayload, Vote};
use replicated_store::{Put, Types};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

use self::entry::Payload;
pub(super) use self::stubs::*;

#[allow(unreachable_pub)]
mod stubs {
    include!(concat!(env!("OUT_DIR"), "/peers/store.rs"));
}

impl Packed {
    pub(super) fn new(value: &impl Serialize) -> Self {
        let data = rmp_serde::to_vec(value).expect("these types can be encoded");
        Self { data }
    }

    pub(super) fn open<T: DeserializeOwned>(&self) -> Result<T, Status> {
        rmp_serde::from_slice(&self.data).map_err(|error| Status::internal(error.to_string()))
    }
}

impl From<Put> for Write {
    fn from(
        Put {
            client,
            serial,
            key,
            value,
        }: Put,
    ) -> Self {
        Self {
            client,
            serial,
            key,
            value,
        }
    }
}

impl From<Write> for Put {
    fn from(
        Write {
            client,
            serial,
            key,
            value,
        }: Write,
    ) -> Self {
        Self {
            client,
            serial,
            key,
            value,
        }
    }
}

impl From<LogIdOf<Types>> for LogId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self {
            term: id.leader_id.term,
            node: id.leader_id.node_id,
            index: id.index,
        }
    }
}

impl LogId {
    fn open(self) -> LogIdOf<Types> {
        let (term, node_id) = (self.term, self.node);
        openraft::LogId::new(LeaderIdOf::<Types> { term, node_id }, self.index)
    }
}

impl Entry {
    fn new(entry: EntryOf<Types>) -> Self {
        Self {
            id: Some(entry.log_id.into()),
            payload: Some(match entry.payload {
                EntryPayload::Normal(put) => Payload::Write(put.into()),
                other => Payload::Other(Packed::new(&other)),
            }),
        }
    }

    fn open(self) -> Result<EntryOf<Types>, Status> {
        let (Some(id), Some(payload)) = (self.id, self.payload) else {
            return Err(Status::internal("an entry is incomplete"));
        };
        Ok(openraft::Entry {
            log_id: id.open(),
            payload: match payload {
                Payload::Write(write) => EntryPayload::Normal(write.into()),
                Payload::Other(other) => other.open()?,
            },
        })
    }
}

impl From<AppendEntriesRequest<Types>> for AppendRequest {
    fn from(request: AppendEntriesRequest<Types>) -> Self {
        Self {
            term: request.vote.leader_id.term,
            leader: request.vote.leader_id.node_id,
            elected: request.vote.committed,
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Entry::new).collect(),
            committed: request.leader_commit.map(Into::into),
        }
    }
}

impl AppendRequest {
    pub(super) fn open(self) -> Result<AppendEntriesRequest<Types>, Status> {
        let (term, node_id) = (self.term, self.leader);
        let entries = self.entries.into_iter().map(Entry::open);
        Ok(AppendEntriesRequest {
            vote: Vote {
                leader_id: LeaderIdOf::<Types> { term, node_id },
                committed: self.elected,
            },
            prev_log_id: self.previous.map(LogId::open),
            entries: entries.collect::<Result<_, _>>()?,
            leader_commit: self.committed.map(LogId::open),
        })
    }
}

impl From<StreamAppendResult<Types>> for AppendReply {
    fn from(result: StreamAppendResult<Types>) -> Self {
        Self {
            refusal: result.as_ref().err().map(Packed::new),
            matched: result.ok().flatten().map(Into::into),
        }
    }
}

impl AppendReply {
    pub(super) fn open(self) -> Result<AppendResult<Types>, Status> {
        Ok(match self.refusal {
            Some(refusal) => Err(refusal.open::<StreamAppendError<Types>>()?.into()),
            None => Ok(self.matched.map(LogId::open)),
        })
    }
}
