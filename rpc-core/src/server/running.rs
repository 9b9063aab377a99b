//! A call that has a task of its own.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::handler::{Boxed, Replies, guarded, panicked, poll_replies};
use super::in_flight::Permit;
use super::routes::Route;
use super::serve::Shared;
use crate::connection::{Connection, State, next_epoch, send_stream};
use crate::memory::{Body, Payload};
use crate::protocol::{Accepted, Key, Reply};
use crate::service::telemetry::Observation;
use crate::sys::clock::Moment;
use crate::types::nesting::InHandler;
use crate::types::{MetadataMap, Origin, Status, Streaming, deadline_passed};

/// Ends a call with its only reply, or with its error.
#[inline]
pub(super) fn answer(state: &mut State, key: Key, answer: Result<Reply, Status>) {
    let link = &mut *state.link;
    match answer {
        Ok((metadata, message)) => state.protocol.reply(link, key, &metadata, message),
        Err(status) => state.protocol.end(link, key, Some(&status)),
    }
}

/// What is left of a call whose handler has been started.
pub(super) enum Rest {
    Handler(Boxed),
    Stream(MetadataMap, Streaming<Payload>),
}

/// Counts toward the server's calls, and answers its call even if its task is dropped.
pub(super) struct Running {
    /// Given up with the answer.
    permit: Option<Permit>,
    connection: Arc<Connection>,
    call: Accepted,
    observation: Observation,
    /// For a one-way call, who is told of a failure.
    log: Option<Arc<Shared>>,
}

impl Running {
    pub(super) fn new(
        permit: Permit,
        connection: Arc<Connection>,
        call: Accepted,
        observation: Observation,
        log: Option<Arc<Shared>>,
    ) -> Self {
        Self {
            permit: Some(permit),
            connection,
            call,
            observation,
            log,
        }
    }

    /// Takes the call to its end. `polled` says that the handler has been polled in place.
    pub(super) async fn run(mut self, route: Arc<Route>, rest: Rest, polled: bool) {
        let outcome = match rest {
            Rest::Stream(metadata, replies) => Ok((metadata, Body::Many(replies))),
            Rest::Handler(handler) => self.handle(&route, handler, polled).await,
        };
        match outcome {
            Ok((metadata, Body::Many(replies))) => {
                let end = self.stream(&metadata, replies).await;
                let end = end.unwrap_or_else(|status| Some(status.with_may_have_run(true)));
                self.observation.end(end.as_ref());
                self.finish(|state, key| state.protocol.end(&mut *state.link, key, end.as_ref()));
            }
            outcome => {
                let outcome = outcome.and_then(|(metadata, body)| Ok((metadata, body.into_one()?)));
                self.observation.end(outcome.as_ref().err());
                if let (Err(status), Some(server)) = (&outcome, &self.log) {
                    server.report_unheard(Some(route.method), status);
                }
                self.finish(|state, key| answer(state, key, outcome));
            }
        }
    }

    /// Polls the handler until it returns or, unless it runs to completion, its call fails.
    async fn handle(&self, route: &Route, mut handler: Boxed, polled: bool) -> Replies {
        let now = || self.connection.peer().clock.now();
        if !polled && self.call.deadline.is_some_and(|deadline| deadline <= now()) {
            return Err(deadline_passed().never_ran());
        }
        let (mut is_first, mut busy) = (!polled, Duration::ZERO);
        let handler = poll_fn(|cx| {
            next_epoch();
            let _entered = (self.observation.enter(), InHandler::enter(self.call.depth));
            let began = Moment::now();
            let poll = guarded(self.call.deadline, || poll_replies(&mut handler, cx));
            busy += Moment::now().since(began);
            if std::mem::take(&mut is_first) {
                route.record(busy);
            }
            poll?
        });
        let interrupted = poll_fn(|cx| {
            let watched = self
                .connection
                .lock()
                .protocol
                .watch(self.call.key, cx.waker());
            watched.err().map_or(Poll::Pending, Poll::Ready)
        });
        let outcome = route.supervise(handler, interrupted).await;
        route.note_cost(busy);
        outcome.map_err(|status| route.has_run(status))
    }

    async fn stream(
        &self,
        metadata: &MetadataMap,
        replies: Streaming<Payload>,
    ) -> Result<Option<Status>, Status> {
        {
            let mut state = self.connection.lock();
            let state = &mut *state;
            state
                .protocol
                .send_headers(&mut *state.link, self.call.key, metadata)?;
        }
        let mut sending = pin!(send_stream(&self.connection, self.call.key, replies));
        poll_fn(|cx| -> Poll<Result<_, Status>> {
            let _entered = (self.observation.enter(), InHandler::enter(self.call.depth));
            guarded(self.call.deadline, || sending.as_mut().poll(cx))?
        })
        .await
    }

    fn finish(&mut self, end: impl FnOnce(&mut State, Key)) {
        // The call leaves the server's count first, so that whoever has its answer finds room.
        self.permit = None;
        let mut state = self.connection.lock();
        end(&mut state, self.call.key);
        state.commit();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.permit.is_some() {
            let status = match std::thread::panicking() {
                true => panicked(),
                false => Status::unavailable("the server's runtime has stopped"),
            };
            self.observation.end(Some(&status));
            self.finish(|state, key| answer(state, key, Err(status)));
        }
    }
}
