//! A region as the peer of its owner holds it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;
use tokio::task::coop;

use super::{PendingOperation, RegionHandle};
use crate::connection::Connection;
use crate::protocol::{Action, Completion, Key, Mapping, Protocol};
use crate::sys::deferred_drop;
use crate::types::{Origin, Status};

/// One step of a [`RemoteRegion::batch`]. Each is explained at the method of the same name.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are the arguments of those methods")]
#[non_exhaustive]
pub enum Operation {
    Read {
        offset: usize,
        len: usize,
    },
    Write {
        offset: usize,
        data: Bytes,
    },
    WriteAndNotify {
        offset: usize,
        data: Bytes,
        value: u16,
    },
    CompareAndSwap {
        offset: usize,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        offset: usize,
        amount: u64,
    },
}

impl Operation {
    fn into_action(self) -> (usize, Action) {
        let write = |data, immediate| Action::Write { data, immediate };
        match self {
            Self::Read { offset, len } => (offset, Action::Read { len }),
            Self::Write { offset, data } => (offset, write(data, None)),
            Self::WriteAndNotify {
                offset,
                data,
                value,
            } => (offset, write(data, Some(value.into()))),
            Self::CompareAndSwap {
                offset,
                expected,
                new,
            } => (offset, Action::CompareSwap { expected, new }),
            Self::FetchAdd { offset, amount } => (offset, Action::FetchAdd { amount }),
        }
    }
}

/// The peer's memory, which is acted on with no handler running there.
///
/// An operation that is out of range or not allowed, or whose region has been revoked, fails
/// before anything is sent. One that has begun takes place even if its future is dropped.
///
/// ```
/// use ringcall::{Bytes, Context, RegionHandle, Status};
///
/// /// Part of a handler, whose caller has sent the handle of a region.
/// async fn take_next(cx: &Context, handle: RegionHandle) -> Result<Bytes, Status> {
///     let remote = cx.remote_region(handle)?;
///     let slot = remote.fetch_add(0, 1).await? % 16;
///     let timeout = std::time::Duration::from_millis(50);
///     remote.read(8 + slot as usize * 64, 64).timeout(timeout).await
/// }
/// ```
#[derive(Clone)]
pub struct RemoteRegion {
    connection: Arc<Connection>,
    handle: RegionHandle,
    size: usize,
    mapping: Option<Arc<Mapping>>,
}

/// A batch that is being waited for.
struct Waiting<'a>(&'a Connection, Option<Key>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.1 {
            self.0.lock().protocol.forget_batch(key);
        }
    }
}

impl RemoteRegion {
    pub(crate) fn new(connection: Arc<Connection>, handle: RegionHandle) -> Result<Self, Status> {
        let (size, mapping) = connection.lock().protocol.remote_region(handle.into())?;
        Ok(Self {
            connection,
            handle,
            size,
            mapping,
        })
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The `len` bytes at `offset`, up to the channel's `max_message_size`.
    #[inline]
    pub fn read(
        &self,
        offset: usize,
        len: usize,
    ) -> PendingOperation<impl Future<Output = Result<Bytes, Status>>> {
        self.pending(async move {
            match self.one(offset, Action::Read { len }).await? {
                Completion::Read(bytes) => Ok(bytes),
                other => unreachable!("a read ended in {other:?}"),
            }
        })
    }

    /// Fills `buffer` with the bytes at `offset`, and gives it back. It may be a `&mut [u8]`, an
    /// array or a [`Buffer`](crate::Buffer). A mapped region is read with no allocation.
    #[inline]
    pub fn read_into<B: AsMut<[u8]>>(
        &self,
        offset: usize,
        mut buffer: B,
    ) -> PendingOperation<impl Future<Output = Result<B, Status>>> {
        self.pending(async move {
            let bytes = buffer.as_mut();
            match (self.mapping.as_ref()).and_then(|mapping| mapping.read_into(offset, bytes)) {
                Some(()) => coop::consume_budget().await,
                None => bytes.copy_from_slice(&self.read(offset, bytes.len()).await?),
            }
            Ok(buffer)
        })
    }

    /// Writes `data` at `offset`.
    pub fn write(
        &self,
        offset: usize,
        data: Bytes,
    ) -> PendingOperation<impl Future<Output = Result<(), Status>>> {
        let immediate = None;
        let write = Action::Write { data, immediate };
        self.pending(async move { self.one(offset, write).await.map(drop) })
    }

    /// Writes `data` at `offset`, and then gives `value` to the owner's
    /// [`notified`](super::Region::notified). While the owner has no room for another notification
    /// this waits, and so do later operations on the region.
    pub fn write_and_notify(
        &self,
        offset: usize,
        data: Bytes,
        value: u16,
    ) -> PendingOperation<impl Future<Output = Result<(), Status>>> {
        let immediate = Some(value.into());
        let write = Action::Write { data, immediate };
        self.pending(async move { self.one(offset, write).await.map(drop) })
    }

    /// Sets the word at `offset`, a multiple of 8, to `new` if it is `expected`, and returns what
    /// it was.
    pub fn compare_and_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> PendingOperation<impl Future<Output = Result<u64, Status>>> {
        self.pending(self.atomic(offset, Action::CompareSwap { expected, new }))
    }

    /// Adds `amount`, wrapping, to the word at `offset`, a multiple of 8, and returns what it was.
    pub fn fetch_add(
        &self,
        offset: usize,
        amount: u64,
    ) -> PendingOperation<impl Future<Output = Result<u64, Status>>> {
        self.pending(self.atomic(offset, Action::FetchAdd { amount }))
    }

    /// Sends several operations together. They take effect in order, except that reads in a row
    /// may overlap. If any is out of range or not allowed, none does.
    pub fn batch(
        &self,
        operations: impl IntoIterator<Item = Operation>,
    ) -> PendingOperation<impl Future<Output = Result<Vec<Completion>, Status>>> {
        let actions = Vec::from_iter(operations.into_iter().map(Operation::into_action));
        self.pending(async move {
            let mut completions = Vec::new();
            if self.apply(&actions, |completion| completions.push(completion)) {
                coop::consume_budget().await;
                return Ok(completions);
            }
            self.submit(actions).await
        })
    }

    #[inline]
    fn pending<T, F: Future<Output = Result<T, Status>>>(
        &self,
        operation: F,
    ) -> PendingOperation<F> {
        PendingOperation::new(self.connection.peer().clock, operation)
    }

    /// Says whether the actions have taken place through the mapping. The owner takes notifications.
    #[inline]
    fn apply(&self, actions: &[(usize, Action)], done: impl FnMut(Completion)) -> bool {
        let notifies = || actions.iter().any(|(_, action)| action.notifies());
        let mapping = self.mapping.as_ref().filter(|_| !notifies());
        mapping.is_some_and(|mapping| mapping.apply(actions, done).is_some())
    }

    #[inline]
    async fn one(&self, offset: usize, action: Action) -> Result<Completion, Status> {
        let (actions, mut completion) = ([(offset, action)], Completion::Written);
        if self.apply(&actions, |done| completion = done) {
            coop::consume_budget().await;
            return Ok(completion);
        }
        Ok(self.submit(actions.into()).await?.remove(0))
    }

    async fn atomic(&self, offset: usize, action: Action) -> Result<u64, Status> {
        match self.one(offset, action).await? {
            Completion::Word(word) => Ok(word),
            other => unreachable!("an atomic operation ended in {other:?}"),
        }
    }

    /// Gives the actions to the connection, and waits for them.
    async fn submit(&self, mut actions: Vec<(usize, Action)>) -> Result<Vec<Completion>, Status> {
        for (_, action) in &mut actions {
            if let Action::Write { data, .. } = action {
                *data = deferred_drop::guard(std::mem::take(data));
            }
        }
        let (mut actions, mut waiting) = (Some(actions), Waiting(&self.connection, None));
        poll_fn(|cx| {
            let budget = ready!(coop::poll_proceed(cx));
            let mut state = self.connection.lock();
            if let Some(actions) = actions.take() {
                let key = state.submit(self.handle.into(), actions)?;
                waiting.1 = Some(key);
                ready!(state.launch(key, cx));
            }
            let key = waiting.1.expect("the batch has been submitted");
            let completions = ready!(state.poll_call(key, cx, Protocol::take_completions));
            state.protocol.forget_batch(key);
            waiting.1 = None;
            state.after_call();
            budget.made_progress();
            Poll::Ready(completions)
        })
        .await
    }
}

impl std::fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteRegion({:?}, {} bytes)", self.handle, self.size)
    }
}
