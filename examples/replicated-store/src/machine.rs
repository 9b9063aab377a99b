//! The map that committed entries are applied to, and its snapshot, in memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use serde::{Deserialize, Serialize};

use crate::Types;
use crate::table::Table;

/// A write. It takes effect once, however often it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Put {
    /// Who writes. A client sends one write at a time.
    pub client: u64,
    /// Counts that client's writes, from 1.
    pub serial: u64,
    /// Where to write.
    pub key: String,
    /// What to write.
    pub value: String,
}

impl fmt::Display for Put {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "put {:?}", self.key)
    }
}

/// What a snapshot holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    values: BTreeMap<String, String>,
    /// Each client's last serial. A real store also expires these, through the log.
    serials: BTreeMap<u64, u64>,
}

impl State {
    fn put(&mut self, put: Put, table: &Table) {
        let last = self.serials.entry(put.client).or_default();
        if put.serial > *last {
            *last = put.serial;
            table.put(&put.key, &put.value);
            self.values.insert(put.key, put.value);
        }
    }
}

/// A node's state machine. Clones share it.
#[derive(Clone, Default)]
pub struct Machine {
    contents: Arc<Mutex<Contents>>,
    pub(crate) table: Table,
}

#[derive(Default)]
struct Contents {
    applied: SnapshotMetaOf<Types>,
    state: State,
    snapshot: Option<SnapshotOf<Types, State>>,
}

impl Machine {
    /// The value on this node, which may be behind the leader.
    pub fn get(&self, key: &str) -> Option<String> {
        self.lock().state.values.get(key).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents
            .lock()
            .expect("no holder of the machine panics")
    }
}

impl Contents {
    fn take_snapshot(&mut self) -> &SnapshotOf<Types, State> {
        self.snapshot.insert(openraft::Snapshot {
            meta: self.applied.clone(),
            snapshot: self.state.clone(),
        })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = State;
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.lock().applied.clone();
        Ok((applied.last_log_id, applied.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (mut machine, id) = (self.lock(), Some(entry.log_id));
            machine.applied.last_log_id = id;
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(put) => machine.state.put(put, &self.table),
                EntryPayload::Membership(members) => {
                    machine.applied.last_membership = StoredMembership::new(id, members);
                }
            }
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        state: State,
    ) -> io::Result<()> {
        let mut machine = self.lock();
        (state.values.iter()).for_each(|(key, value)| self.table.put(key, value));
        (machine.applied, machine.state) = (meta.clone(), state);
        machine.take_snapshot();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, State>>> {
        Ok(self.lock().snapshot.clone())
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = State;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, State>> {
        Ok(self.lock().take_snapshot().clone())
    }
}
