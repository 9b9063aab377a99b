//! A client's connection, as a server's handlers see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http::Extensions;

use super::Context;
use crate::sys::watch::Watch;

/// The connection that a call came on. Clones are the same, and none keeps it open.
///
/// ```
/// use std::sync::Mutex;
///
/// use ringcall::{Context, Status};
///
/// /// What one client holds. It is dropped when that client has gone.
/// #[derive(Default)]
/// struct Locks(Mutex<Vec<tokio::sync::OwnedSemaphorePermit>>);
///
/// fn hold(cx: &Context, lock: tokio::sync::OwnedSemaphorePermit) {
///     let connection = cx.connection().expect("this runs in a handler");
///     connection.state::<Locks>().0.lock().unwrap().push(lock);
/// }
/// ```
#[derive(Clone)]
pub struct Connection {
    id: u64,
    record: Watch<Record>,
}

#[derive(Default)]
struct Record {
    is_closed: bool,
    /// Gone once no handler is left to start.
    state: Option<Extensions>,
}

impl Connection {
    /// A number that no other connection of this server has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// This connection's value of type `T`, which is made on first use.
    ///
    /// The connection drops it once it has closed and its one-way calls have run. After that each
    /// caller gets a value of its own.
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let known = |record: &Record| record.state.as_ref()?.get::<Arc<T>>().cloned();
        if let Some(known) = { known(&self.record.lock()) } {
            return known;
        }
        // It is the user's code, so it is made and dropped outside the lock.
        let new = Arc::<T>::default();
        match &mut self.record.lock().state {
            Some(state) => state.get_or_insert_with(|| new.clone()).clone(),
            None => new.clone(),
        }
    }

    /// Whether it has ended, for whatever reason.
    pub fn is_closed(&self) -> bool {
        self.record.lock().is_closed
    }

    /// Waits until it has. Cancel safe.
    pub async fn closed(&self) {
        let closed = |record: &Record| record.is_closed.then_some(());
        self.record.wait_for(closed).await;
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Connection({})", self.id)
    }
}

/// The server's hold on a [`Connection`]. Dropping it closes that, and drops its state.
pub(crate) struct Open(pub(crate) Connection);

impl Open {
    pub(crate) fn new(ids: &AtomicU64) -> Self {
        let (id, record) = (ids.fetch_add(1, Ordering::Relaxed), Watch::default());
        record.update(|record: &mut Record| record.state = Some(Extensions::new()));
        Self(Connection { id, record })
    }

    pub(crate) fn close(&self) {
        self.0.record.update(|record| record.is_closed = true);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.close();
        let _state = self.0.record.lock().state.take();
    }
}

impl Context {
    /// In a handler, the connection that the call came on.
    pub fn connection(&self) -> Option<Connection> {
        self.peer()?.connection.clone()
    }
}
