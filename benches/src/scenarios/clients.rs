//! The kinds of client that the scenarios drive. A contender implements one or more.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures_util::stream::{BoxStream, Stream, StreamExt};

use crate::figures::Figures;
use crate::job::Job;
use crate::pb::{Document, Payload};

/// The metadata of a call, for [`Extra::Metadata`](crate::job::load::Extra). Handlers look up the first.
pub(crate) const METADATA: [(&str, &str); 2] = [("tenant", "tenant-0042"), TOKEN];

pub(crate) const TOKEN: (&str, &str) = ("authorization", "Bearer 6f1d2c3b4a5968778695a4b3c2d1e0f0");

/// An asynchronous stub for the methods of `proto/bench.proto`. Clones share one connection.
pub(crate) trait Client: Clone + Send + 'static {
    async fn connect(job: &Job, address: &str) -> Result<Self>;

    fn echo(&mut self, data: Bytes) -> impl Future<Output = Result<Bytes>> + Send;

    /// Gives `None` if the server was too busy, or the time ran out.
    fn work(
        &mut self,
        _: Bytes,
        _timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Option<Bytes>>> + Send {
        lacking()
    }

    fn hang(&mut self, _: Bytes) -> impl Future<Output = Result<Bytes>> + Send {
        lacking()
    }

    fn repeat(&mut self, _: Bytes) -> impl Future<Output = Result<Replies>> + Send {
        lacking()
    }

    fn total(&mut self, _: Requests) -> impl Future<Output = Result<u64>> + Send {
        lacking()
    }

    fn chat(&mut self, _: Requests) -> impl Future<Output = Result<Replies>> + Send {
        lacking()
    }

    fn mirror(&mut self, _: Document) -> impl Future<Output = Result<Document>> + Send {
        lacking()
    }

    /// Has the server run `neighbours::lateness`.
    async fn lateness(&mut self, _length: Duration, _other_core: usize) -> Result<Figures> {
        lacking().await
    }

    /// The connection's counters, with names that begin with `client_` or `server_`, and those of
    /// the server's handlers.
    async fn counters(&mut self) -> Result<Figures> {
        Ok(Figures::new())
    }
}

pub(crate) type Requests = BoxStream<'static, Bytes>;
pub(crate) type Replies = BoxStream<'static, Result<Bytes>>;

pub(crate) fn payloads(requests: Requests) -> impl Stream<Item = Payload> + Send + 'static {
    requests.map(|data| Payload { data })
}

async fn lacking<T>() -> Result<T> {
    bail!("this contender lacks that method")
}

/// A client that builds each request in memory that its server reads in place.
pub(crate) trait ZeroCopyClient: Sized + 'static {
    async fn connect(job: &Job, address: &str) -> Result<Self>;

    /// Does all that a buffer of `size` bytes needs except filling it: takes an empty one, and sends
    /// one that was filled earlier. Returns the length that the server saw.
    async fn hand_over(&mut self, _size: usize) -> Result<u64> {
        bail!("this contender sends only what it has written")
    }

    /// Copies `source` into a new buffer, and returns the server's `pooled::sum`.
    async fn sum(&mut self, source: &[u8]) -> Result<u64>;
}

/// An echo client that needs no runtime: it spins for its replies, which come in order.
pub(crate) trait PollingClient: Sized {
    fn connect(job: &Job, address: &str) -> Result<Self>;

    fn send(&mut self, request: &[u8]) -> Result<()>;

    /// Waits for the oldest call's reply, and passes it to `read`.
    fn receive(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()>;
}
