//! Lets a `run_to_completion` handler finish, whatever becomes of its call.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll};

use futures_util::stream;
use tokio::runtime::Handle;

use super::in_flight::{InFlight, Permit};
use super::routes::{Boxed, CallResult, Handler, Routes, Started, guarded};
use crate::memory::Body;
use crate::service::telemetry::in_current_trace;
use crate::types::{Request, Streaming, deadline};

/// What a server counts of its calls.
#[derive(Debug, Default)]
pub(super) struct Counts {
    /// Those that have a task.
    pub(super) running: Arc<InFlight>,
    /// Those whose handler must finish.
    pub(super) must_finish: Arc<InFlight>,
    /// Those whose handler has yet to start, and the connections on which they can wait.
    pub(super) waiting: AtomicUsize,
    pub(super) connections: Arc<InFlight>,
}

impl Routes {
    /// Makes the handlers that are so marked run to completion.
    pub(super) fn protect(&mut self, counts: &Arc<Counts>) {
        for route in self.routes().filter(|route| route.method.run_to_completion) {
            let (inner, counts) = (route.handler(), counts.clone());
            route.set_handler(Box::new(ToCompletion { inner, counts }));
        }
    }
}

struct ToCompletion {
    inner: Box<dyn Handler>,
    counts: Arc<Counts>,
}

impl Handler for ToCompletion {
    fn copy(&self) -> Box<dyn Handler> {
        let (inner, counts) = (self.inner.copy(), self.counts.clone());
        Box::new(Self { inner, counts })
    }

    fn start(&mut self, request: Request<Body>, cx: Option<&mut Context<'_>>) -> Started {
        let mut handler = match self.inner.start(request, None) {
            Started::Pending(handler) => handler,
            finished => return finished,
        };
        let permit = self.counts.must_finish.enter();
        // The caller's deadline would fail the calls that the handler needs in order to finish.
        let handler = std::future::poll_fn(move |cx| {
            let _held: &Permit = &permit;
            let poll = deadline::without(|| handler.as_mut().poll(cx));
            poll.map(|outcome| Some(outcome?.map(|reply| reply.map(without_deadline))))
        });
        let mut handler = DetachOnDrop {
            handler: Some(Box::pin(in_current_trace(handler))),
            polled: false,
            counts: self.counts.clone(),
        };
        match cx.map(|cx| guarded(None, || Pin::new(&mut handler).poll(cx))) {
            Some(Ok(Poll::Ready(Some(outcome)))) => Started::Finished(outcome),
            Some(Err(status)) => Started::Finished(Err(status)),
            _ => Started::Pending(Box::pin(handler)),
        }
    }
}

fn without_deadline(replies: Body) -> Body {
    match replies {
        Body::Many(mut replies) => Body::Many(Streaming::new(stream::poll_fn(move |cx| {
            deadline::without(|| replies.poll_with_trailers(cx))
        }))),
        one => one,
    }
}

/// A handler that goes on in a task of its own if it is dropped half-way, as by a timeout layer.
struct DetachOnDrop {
    /// Empty once it has returned or panicked.
    handler: Option<Boxed>,
    polled: bool,
    counts: Arc<Counts>,
}

impl Future for DetachOnDrop {
    type Output = Option<CallResult>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(mut handler) = self.handler.take() else {
            return Poll::Ready(None);
        };
        self.polled = true;
        let poll = handler.as_mut().poll(cx);
        self.handler = poll.is_pending().then_some(handler);
        poll
    }
}

impl Drop for DetachOnDrop {
    fn drop(&mut self) {
        if let Some(handler) = self.handler.take().filter(|_| self.polled)
            && let Ok(runtime) = Handle::try_current()
        {
            let permit = self.counts.running.enter();
            runtime.spawn(async move { drop((handler.await, permit)) });
        }
    }
}
