//! The workers that a new connection may share: those of its runtime that lead to the same peer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use tokio::runtime;

use super::context::Context;
use super::host;
use super::shared::SharedWorker;
use crate::sys::{background, lock};
use crate::types::Status;

/// How long a worker outlives its last link, in case the peer connects again.
const LINGER: Duration = Duration::from_secs(1);

/// A worker's lock is taken under this one, and never the other way round.
static WORKERS: LazyLock<Mutex<HashMap<Key, Vec<Entry>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Peer {
    Server(SocketAddr),
    /// The number that its greetings give.
    Client(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    runtime: runtime::Id,
    /// The address of the context.
    context: usize,
    peer: Peer,
}

struct Entry {
    worker: Arc<SharedWorker>,
    users: usize,
    /// A look at whether it has lingered for long enough is due.
    is_timed: bool,
}

/// Keeps a worker from being destroyed.
pub(super) struct Lease {
    worker: Arc<SharedWorker>,
    key: Key,
}

impl Key {
    pub(super) fn new(context: &'static Context, peer: Peer) -> Self {
        Self {
            runtime: runtime::Handle::current().id(),
            context: context.as_ptr().addr(),
            peer,
        }
    }

    /// Up to `most` of its workers that are `wanted`.
    pub(super) fn find(self, most: usize, wanted: impl Fn(&SharedWorker) -> bool) -> Vec<Lease> {
        let mut all = lock(&WORKERS);
        let entries = all.get_mut(&self).into_iter().flatten();
        let lease = |entry: &mut Entry| {
            entry.users += 1;
            let (worker, key) = (entry.worker.clone(), self);
            Lease { worker, key }
        };
        let found = entries.filter(|entry| wanted(&entry.worker));
        found.take(most).map(lease).collect()
    }

    /// A worker that is `wanted`, or else a new one with this `id`.
    pub(super) fn find_or_make(
        self,
        context: &'static Context,
        id: u64,
        wanted: impl Fn(&SharedWorker) -> bool,
    ) -> Result<Lease, Status> {
        /// Hellos that come together wait here, and then find the worker of the first.
        static MAKING: Mutex<()> = Mutex::new(());
        if let Some(found) = self.find(1, &wanted).pop() {
            return Ok(found);
        }
        let _making = lock(&MAKING);
        if let Some(found) = self.find(1, &wanted).pop() {
            return Ok(found);
        }
        let worker = SharedWorker::new(context, id)?;
        lock(&WORKERS).entry(self).or_default().push(Entry {
            worker: worker.clone(),
            users: 1,
            is_timed: false,
        });
        Ok(Lease { worker, key: self })
    }

    /// Applies `change` to a worker's entry, and then gives the worker up if it has no more use.
    fn review(self, worker: *const SharedWorker, change: fn(&mut Entry)) {
        let mut all = lock(&WORKERS);
        let Some(entries) = all.get_mut(&self) else {
            return;
        };
        let is_it = |entry: &Entry| Arc::as_ptr(&entry.worker) == worker;
        let Some(place) = entries.iter().position(is_it) else {
            return;
        };
        let entry = &mut entries[place];
        change(entry);
        if entry.users > 0 {
            return;
        }
        let mut state = entry.worker.lock();
        // Nobody makes progress on it now, so only its end frees what it still holds.
        let lingers = state.has_room() && state.is_empty();
        let left = LINGER
            .checked_sub(state.last_close.elapsed())
            .filter(|_| lingers);
        drop(state);
        let Some(left) = left else {
            let _destroyed = entries.swap_remove(place);
            if entries.is_empty() {
                all.remove(&self);
            }
            return drop(all);
        };
        if !std::mem::replace(&mut entry.is_timed, true) {
            let worker = Arc::downgrade(&entry.worker);
            let review = move || self.review(worker.as_ptr(), |entry| entry.is_timed = false);
            background::after(left, review);
        }
    }
}

impl Deref for Lease {
    type Target = SharedWorker;

    #[inline]
    fn deref(&self) -> &SharedWorker {
        &self.worker
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A forked child's copy of the registry keeps the worker for good.
        if !host::is_inherited() {
            (self.key).review(Arc::as_ptr(&self.worker), |entry| entry.users -= 1);
        }
    }
}
