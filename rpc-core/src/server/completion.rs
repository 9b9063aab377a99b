//! Lets a `run_to_completion` handler finish, whatever becomes of its call.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream;
use tokio::runtime::Handle;

use super::Routes;
use super::handler::{Factory, Handler};
use super::in_flight::{InFlight, Permit};
use crate::memory::Body;
use crate::service::middleware::CallResult;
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
            let (inner, counts) = (route.factory(), counts.clone());
            route.set_factory(Arc::new(move || {
                Box::pin(ToCompletion {
                    inner: inner.clone(),
                    counts: counts.clone(),
                    call: None,
                    polled: false,
                })
            }));
        }
    }
}

/// A handler that goes on in a task of its own if it is dropped half-way, as by a timeout layer.
struct ToCompletion {
    inner: Factory,
    counts: Arc<Counts>,
    /// Empty once it has returned or panicked.
    call: Option<BoxFuture<'static, CallResult>>,
    polled: bool,
}

impl Handler for ToCompletion {
    fn start(mut self: Pin<&mut Self>, request: Request<Body>) {
        let mut handler = (self.inner)();
        handler.as_mut().start(request);
        let permit = self.counts.must_finish.enter();
        // The caller's deadline would fail the calls that the handler needs in order to finish.
        let call = std::future::poll_fn(move |cx| {
            let _held: &Permit = &permit;
            let poll = deadline::without(|| handler.as_mut().poll(cx));
            poll.map_ok(|reply| reply.map(without_deadline))
        });
        self.call = Some(Box::pin(in_current_trace(call)));
        self.polled = false;
    }
}

impl Future for ToCompletion {
    type Output = CallResult;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<CallResult> {
        let mut call = self.call.take().expect("a call has been started");
        self.polled = true;
        let poll = call.as_mut().poll(cx);
        self.call = poll.is_pending().then_some(call);
        poll
    }
}

impl Drop for ToCompletion {
    fn drop(&mut self) {
        if let Some(call) = self.call.take().filter(|_| self.polled)
            && let Ok(runtime) = Handle::try_current()
        {
            let permit = self.counts.running.enter();
            runtime.spawn(async move { drop((call.await, permit)) });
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
