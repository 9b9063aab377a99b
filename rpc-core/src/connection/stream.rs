//! Carries streams of messages, in the same way for both sides.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, stream};
use tokio::task::coop;

use super::{Connection, Locked, next_epoch};
use crate::memory::Payload;
use crate::protocol::{Key, Packer, Protocol, Reply, Side, StreamItem, Unpacker};
use crate::types::{Code, Status, Streaming};

/// The receiving end of a call. On a client it owns the call, and cancels it when dropped.
pub(crate) struct Incoming {
    connection: Option<Arc<Connection>>,
    key: Key,
}

impl Incoming {
    #[inline]
    pub(crate) fn new(connection: Arc<Connection>, key: Key) -> Self {
        Self {
            connection: Some(connection),
            key,
        }
    }

    /// Waits for the only reply, which ends the call.
    #[inline]
    pub(crate) fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Reply, Status>> {
        let answer = ready!(self.lock().poll_reply(self.key, cx));
        self.connection = None;
        Poll::Ready(answer)
    }

    /// Waits until `take` finds something.
    #[inline]
    pub(crate) fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl Fn(&mut Protocol, Key) -> Option<T>,
    ) -> Poll<T> {
        let mut state = self.lock();
        let found = state.poll_stream(self.key, cx, take);
        // Taking a message, or finding none, may have opened its stream's window.
        if state.protocol.has_control() {
            state.active = true;
            state.flush_now();
        }
        found
    }

    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        let connection = self.connection.as_ref();
        connection.expect("the call is not over").lock()
    }

    #[inline(never)]
    fn abandon(&self) {
        let mut state = self.lock();
        if state.protocol.side() == Side::Client {
            state.release(self.key);
        }
    }

    pub(crate) fn into_stream(mut self) -> Streaming<Payload> {
        let mut unpacker = Unpacker::default();
        Streaming::new(stream::poll_fn(move |cx| match unpacker.next() {
            None => self
                .poll_item(cx)
                .map(|next| next.map(|item| Ok(unpacker.open(item?)))),
            Some(message) => Poll::Ready(Some(Ok(message))),
        }))
    }

    #[inline(never)]
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<StreamItem, Status>>> {
        let budget = ready!(coop::poll_proceed(cx));
        let item = ready!(self.poll_with(cx, |protocol, key| protocol.take_message(key)));
        budget.made_progress();
        Poll::Ready(item)
    }
}

impl Drop for Incoming {
    #[inline]
    fn drop(&mut self) {
        if self.connection.is_some() {
            self.abandon();
        }
    }
}

/// Sends `messages` as the window allows, and returns their trailers, under the code `Ok`, if
/// they have any. The caller ends the call. It stops as soon as the call is over.
pub(crate) async fn send_stream(
    connection: &Connection,
    key: Key,
    messages: Streaming<Payload>,
) -> Result<Option<Status>, Status> {
    let mut packer = Packer::new(messages, &connection.lock().protocol);
    // The caller may have appended headers.
    let mut appended = true;
    poll_fn(|cx| {
        next_epoch();
        packer.refresh();
        let mut state = connection.lock();
        state.protocol.watch(key, cx.waker())?;
        while state.protocol.takes_more(key) {
            // The stream is the user's code, so it runs without the lock.
            let next = state.unlocked(|| {
                let budget = ready!(coop::poll_proceed(cx));
                let next = ready!(packer.poll_next(cx));
                budget.made_progress();
                Poll::Ready(next)
            });
            let state = &mut *state;
            let Poll::Ready(next) = next else {
                state.protocol.rest(key);
                break;
            };
            let Some(item) = next.transpose()? else {
                return Poll::Ready(Ok::<_, Status>(()));
            };
            state.protocol.send(&mut *state.link, key, item)?;
            appended = true;
        }
        if std::mem::take(&mut appended) || state.protocol.has_control() {
            state.commit();
        }
        Poll::Pending
    })
    .await?;
    let trailers = packer.messages.take_trailers();
    Ok(trailers.map(|trailers| Status::with_metadata(Code::Ok, "", trailers)))
}

/// Sends a client's stream of requests to its end. If the future is dropped, the call fails.
pub(crate) fn send_requests(
    connection: Arc<Connection>,
    key: Key,
    requests: Streaming<Payload>,
) -> impl Future<Output = ()> {
    let mut sending = Sending {
        connection,
        key,
        end: Err(Status::cancelled(
            "the runtime of the stream of requests has stopped",
        )),
    };
    async move {
        let sent = AssertUnwindSafe(send_stream(&sending.connection, key, requests));
        let panicked = |_| Err(Status::internal("the stream of requests panicked"));
        sending.end = sent.catch_unwind().await.unwrap_or_else(panicked);
        drop(sending);
    }
}

/// Ends the client's side of a call when it is dropped.
struct Sending {
    connection: Arc<Connection>,
    key: Key,
    end: Result<Option<Status>, Status>,
}

impl Drop for Sending {
    fn drop(&mut self) {
        let state = &mut *self.connection.lock();
        match &self.end {
            Ok(trailers) => (state.protocol).end(&mut *state.link, self.key, trailers.as_ref()),
            Err(status) => return state.fail(self.key, status.clone()),
        }
        state.commit();
    }
}
