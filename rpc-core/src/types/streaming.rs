//! Streams of messages.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::task::AtomicWaker;
use futures_util::{StreamExt, stream};
use sync_wrapper::SyncWrapper;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::types::{Code, MetadataMap, Status};

type Source<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// A stream of messages, which ends after its last message or its first error.
///
/// Dropping a stream of replies cancels its call.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// let mut words = ringcall::Streaming::iter(["one", "two"]);
/// while let Some(word) = words.message().await? {
///     println!("{word}");
/// }
/// # Ok(())
/// # }
/// ```
pub struct Streaming<T>(Box<State<T>>);

/// Boxed, because every request and response has room for a stream, and is moved many times.
struct State<T> {
    /// An error whose code is `Ok` ends the source well, and carries the trailers.
    source: Option<SyncWrapper<Source<T>>>,
    trailers: Option<MetadataMap>,
}

impl<T> Streaming<T> {
    /// Wraps any stream of results. To end it with trailers, yield an error whose code is `Ok`.
    pub fn new(stream: impl Stream<Item = Result<T, Status>> + Send + 'static) -> Self {
        Self(Box::new(State {
            source: Some(SyncWrapper::new(Box::pin(stream))),
            trailers: None,
        }))
    }

    /// A stream of these items.
    pub fn iter(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self
    where
        T: 'static,
    {
        Self::new(stream::iter(items.into_iter().map(Ok)))
    }

    /// A stream of what `producer` sends, which buffers `capacity` messages (at least one).
    ///
    /// It ends well only if the producer returns `Ok`. An error, a panic or a stopped runtime fails
    /// it, after the messages already sent. The producer gets a task when the stream is first
    /// polled, and is cancelled when the stream is dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let mut numbers = ringcall::Streaming::produce(16, |sender| async move {
    ///     for word in ["1", "two"] {
    ///         let number: u8 = word.parse().map_err(std::io::Error::other)?;
    ///         sender.send(number).await?;
    ///     }
    ///     Ok(())
    /// });
    /// assert_eq!(numbers.message().await.unwrap(), Some(1));
    /// assert!(numbers.message().await.is_err());
    /// # }
    /// ```
    pub fn produce<F>(capacity: usize, producer: impl FnOnce(Sender<T>) -> F) -> Self
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, mut messages) = Self::channel(capacity);
        let mut unfinished = Unfinished(Some(sender.clone()));
        let producer = producer(sender);
        let mut unstarted = Some(async move {
            let outcome = producer.await;
            if let (Some(sender), Err(status)) = (unfinished.take(), outcome) {
                sender.end(status);
            }
        });
        let mut task = JoinSet::new();
        Self::new(stream::poll_fn(move |cx| {
            if let Some(producer) = unstarted.take() {
                task.spawn(producer);
            }
            messages.poll_with_trailers(cx)
        }))
    }

    /// A stream of what the [`Sender`] sends, which buffers `capacity` messages (at least one).
    ///
    /// Dropping the last sender ends it well, unless a panic drops one. So prefer
    /// [`produce`](Self::produce) for a producer that can return early or be aborted.
    pub fn channel(capacity: usize) -> (Sender<T>, Self)
    where
        T: Send + 'static,
    {
        let (messages, mut receiver) = mpsc::channel(capacity.max(1));
        let failure = Arc::<Failure>::default();
        let sender = Sender {
            messages,
            failure: failure.clone(),
        };
        let stream = stream::poll_fn(move |cx| {
            let message = match receiver.poll_recv(cx) {
                Poll::Ready(message) => message,
                Poll::Pending => {
                    failure.reader.register(cx.waker());
                    if failure.status.get().is_none() {
                        return Poll::Pending;
                    }
                    // A message may have come just before the failure.
                    receiver.try_recv().ok()
                }
            };
            let status = failure.status.get();
            if status.is_some() {
                receiver.close();
            }
            Poll::Ready(message.map(Ok).or_else(|| status.cloned().map(Err)))
        });
        (sender, Self::new(stream))
    }

    /// The next message, or `None` at the end. Cancel safe: dropping the future loses nothing.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        poll_fn(|cx| self.poll_next_unpin(cx)).await.transpose()
    }

    /// Skips to the end of the stream and takes its trailing metadata, if it had any.
    pub async fn trailers(&mut self) -> Result<Option<MetadataMap>, Status> {
        while self.message().await?.is_some() {}
        Ok(self.0.trailers.take())
    }

    /// The stream with `f` applied to each message, until `f` fails. Unlike `StreamExt::map` it
    /// keeps the trailers.
    pub fn convert<U>(
        self,
        mut f: impl FnMut(T) -> Result<U, Status> + Send + 'static,
    ) -> Streaming<U>
    where
        T: 'static,
    {
        match self.0.source {
            Some(source) => Streaming::new(source.into_inner().map(move |item| f(item?))),
            None => Streaming(Box::new(State {
                source: None,
                trailers: self.0.trailers,
            })),
        }
    }

    /// The stream with `first` in front.
    pub(crate) fn after(self, first: T) -> Self
    where
        T: Send + 'static,
    {
        let (mut first, mut rest) = (Some(first), self.0.source.map(SyncWrapper::into_inner));
        Self::new(stream::poll_fn(move |cx| match (first.take(), &mut rest) {
            (None, Some(rest)) => rest.poll_next_unpin(cx),
            (first, _) => Poll::Ready(first.map(Ok)),
        }))
    }

    /// Like `poll_next`, but yields the trailers as they came: as an error whose code is `Ok`.
    pub(crate) fn poll_with_trailers(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<T, Status>>> {
        let item = ready!(self.poll_next_unpin(cx));
        let end = |trailers| Err(Status::with_metadata(Code::Ok, "", trailers));
        Poll::Ready(item.or_else(|| self.0.trailers.take().map(end)))
    }

    /// The trailers of a stream that has ended.
    pub(crate) fn take_trailers(&mut self) -> Option<MetadataMap> {
        self.0.trailers.take()
    }
}

impl<T> Stream for Streaming<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(source) = &mut self.0.source else {
            return Poll::Ready(None);
        };
        let end = match ready!(source.get_mut().as_mut().poll_next(cx)) {
            Some(Ok(message)) => return Poll::Ready(Some(Ok(message))),
            Some(Err(mut status)) if status.code() == Code::Ok => {
                self.0.trailers = Some(std::mem::take(status.metadata_mut()));
                None
            }
            end => end,
        };
        self.0.source = None;
        Poll::Ready(end)
    }
}

impl<T> std::fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Streaming").finish_non_exhaustive()
    }
}

/// The sending half of [`Streaming::produce`] and [`Streaming::channel`].
#[derive(Debug)]
pub struct Sender<T> {
    messages: mpsc::Sender<T>,
    failure: Arc<Failure>,
}

/// It goes beside the queue, whose last place may be held by a send that never finishes.
#[derive(Debug, Default)]
struct Failure {
    status: OnceLock<Status>,
    reader: AtomicWaker,
}

impl<T> Sender<T> {
    /// Waits for room and sends. Fails with `Cancelled` once the stream has been dropped.
    /// If the future is dropped, the message is not sent.
    pub async fn send(&self, message: T) -> Result<(), Status> {
        let sent = self.messages.send(message).await;
        sent.map_err(|_| Status::cancelled("the stream's call has ended"))
    }

    /// Ends the stream with an error, after the messages already sent. It never waits.
    pub fn fail(self, status: Status) -> impl Future<Output = ()> {
        self.end(status);
        std::future::ready(())
    }

    /// Waits until the stream has been dropped.
    pub async fn closed(&self) {
        self.messages.closed().await;
    }

    fn end(&self, status: Status) {
        self.failure.status.get_or_init(|| status);
        self.failure.reader.wake();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self {
            messages: self.messages.clone(),
            failure: self.failure.clone(),
        }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.end(Status::internal("the stream's producer panicked"));
        }
    }
}

/// Fails its stream if it is dropped with its sender.
struct Unfinished<T>(Option<Sender<T>>);

impl<T> Unfinished<T> {
    fn take(&mut self) -> Option<Sender<T>> {
        self.0.take()
    }
}

impl<T> Drop for Unfinished<T> {
    fn drop(&mut self) {
        // A panic is reported by the sender itself.
        if let Some(sender) = self.take().filter(|_| !std::thread::panicking()) {
            sender.end(Status::aborted("the stream's producer was stopped"));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::stream::FuturesUnordered;

    use super::*;

    #[test]
    fn a_failure_wakes_the_reader_while_an_unfinished_send_holds_the_only_place() {
        let (sender, mut stream) = Streaming::channel(1);
        let other = sender.clone();
        other.send(0).now_or_never().unwrap().unwrap();
        let mut unfinished = Box::pin(other.send(1));
        assert!((&mut unfinished).now_or_never().is_none());
        assert_eq!(stream.message().now_or_never().unwrap().unwrap(), Some(0));

        // This polls its future again only if that has been woken.
        let mut reader = FuturesUnordered::from_iter([stream.message()]);
        assert!(reader.next().now_or_never().is_none());
        drop(sender.fail(Status::data_loss("")));
        let end = reader.next().now_or_never().flatten().expect("no wake-up");
        assert_eq!(end.unwrap_err().code(), Code::DataLoss);
    }
}
