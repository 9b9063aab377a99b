//! A region as the peer of its owner holds it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;
use tokio::task::coop;

use super::RegionHandle;
use crate::connection::Connection;
use crate::protocol::{Action, Completion, Key, Protocol};
use crate::sys::deferred_drop;
use crate::types::Status;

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
        let write = |data, immediate| Action::Write {
            data: deferred_drop::guard(data),
            immediate,
        };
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
///     remote.read(8 + slot as usize * 64, 64).await
/// }
/// ```
#[derive(Clone)]
pub struct RemoteRegion {
    connection: Arc<Connection>,
    handle: RegionHandle,
    size: usize,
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
        let size = connection.lock().protocol.remote_len(handle.into())?;
        Ok(Self {
            connection,
            handle,
            size,
        })
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The `len` bytes at `offset`, up to the channel's `max_message_size`.
    pub async fn read(&self, offset: usize, len: usize) -> Result<Bytes, Status> {
        match self.one(Operation::Read { offset, len }).await? {
            Completion::Read(bytes) => Ok(bytes),
            other => unreachable!("a read ended in {other:?}"),
        }
    }

    /// Writes `data` at `offset`.
    pub async fn write(&self, offset: usize, data: Bytes) -> Result<(), Status> {
        self.one(Operation::Write { offset, data }).await.map(drop)
    }

    /// Writes `data` at `offset`, and then gives `value` to the owner's
    /// [`notified`](super::Region::notified). While the owner has no room for another notification
    /// this waits, and so do later operations on the region.
    pub async fn write_and_notify(
        &self,
        offset: usize,
        data: Bytes,
        value: u16,
    ) -> Result<(), Status> {
        self.one(Operation::WriteAndNotify {
            offset,
            data,
            value,
        })
        .await
        .map(drop)
    }

    /// Sets the word at `offset`, a multiple of 8, to `new` if it is `expected`, and returns what
    /// it was.
    pub async fn compare_and_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64, Status> {
        self.atomic(Operation::CompareAndSwap {
            offset,
            expected,
            new,
        })
        .await
    }

    /// Adds `amount`, wrapping, to the word at `offset`, a multiple of 8, and returns what it was.
    pub async fn fetch_add(&self, offset: usize, amount: u64) -> Result<u64, Status> {
        self.atomic(Operation::FetchAdd { offset, amount }).await
    }

    /// Sends several operations together. They take effect in order, except that reads in a row
    /// may overlap. If any is out of range or not allowed, none does.
    pub async fn batch(
        &self,
        operations: impl IntoIterator<Item = Operation>,
    ) -> Result<Vec<Completion>, Status> {
        let mut actions = Some(operations.into_iter().map(Operation::into_action).collect());
        let mut waiting = Waiting(&self.connection, None);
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

    async fn one(&self, operation: Operation) -> Result<Completion, Status> {
        Ok(self.batch([operation]).await?.remove(0))
    }

    async fn atomic(&self, operation: Operation) -> Result<u64, Status> {
        match self.one(operation).await? {
            Completion::Word(word) => Ok(word),
            other => unreachable!("an atomic operation ended in {other:?}"),
        }
    }
}

impl std::fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteRegion({:?}, {} bytes)", self.handle, self.size)
    }
}
