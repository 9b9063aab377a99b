//! The log and the vote, in memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};

use crate::Types;

/// A node's log. Clones share it.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    vote: Option<VoteOf<Types>>,
    last_purged: Option<LogIdOf<Types>>,
    entries: BTreeMap<u64, EntryOf<Types>>,
}

impl Log {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("no holder of the log panics")
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64>,
    {
        let log = self.lock();
        Ok(Vec::from_iter(
            log.entries.range(range).map(|(_, entry)| entry.clone()),
        ))
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = self.lock();
        let last = log.entries.values().next_back().map(|entry| entry.log_id);
        Ok(LogState {
            last_purged_log_id: log.last_purged,
            last_log_id: last.or(log.last_purged),
        })
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.lock().vote = Some(*vote); // A real store syncs it to disk before it returns.
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>>,
    {
        let indexed = entries.into_iter().map(|entry| (entry.log_id.index, entry));
        self.lock().entries.extend(indexed);
        flushed.io_completed(Ok(())); // A real store calls this once they are on disk.
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.lock().entries.split_off(&last.next_index());
        Ok(())
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        let mut log = self.lock();
        log.entries = log.entries.split_off(&(last.index + 1));
        log.last_purged = Some(last);
        Ok(())
    }
}
