//! The future of one call, and the direct way that most calls take.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Extensions;
use tokio::task::coop;

use super::Channel;
use super::routed::Routed;
use crate::connection::{Connection, Incoming};
use crate::memory::Body;
use crate::protocol::Reply;
use crate::service::telemetry;
use crate::sys::clock;
use crate::types::{Expiry, Method, Request, Response, Shape, Status, deadline, deadline_passed};

pub(super) type CallResult = Result<Response<Body>, Status>;

/// A call, which begins when it is first polled. Dropping it cancels the call.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// # let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// # let address = server.local_addr();
/// # tokio::spawn(server.serve());
/// # let channel = ringcall::Channel::lazy(address);
/// // Each method of a generated client returns a `Call`, as this function does.
/// ringcall::inspect::ping(&channel)
///     .timeout(std::time::Duration::from_secs(10))
///     .metadata("user", "ada")
///     .await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'a, T, E = Status> {
    untyped: Untyped<'a>,
    finish: fn(CallResult) -> Result<T, E>,
}

impl<'a, T, E> Call<'a, T, E> {
    #[inline]
    pub(super) fn new(
        channel: &'a Channel,
        method: &'static Method,
        request: Result<Request<Body>, Status>,
        finish: fn(CallResult) -> Result<T, E>,
    ) -> Self {
        let untyped = Untyped {
            channel,
            method,
            stage: Stage::New(request),
        };
        Self { untyped, finish }
    }

    /// Makes this the rest of a call that has been through the layers, and is observed already.
    pub(super) fn continued(mut self) -> Self {
        self.untyped.route(true);
        self
    }

    /// Fails the call with `DeadlineExceeded` if it has not ended this long after it began. The
    /// time covers connecting, and the whole of a stream of replies.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Stage::New(Ok(request)) = &mut self.untyped.stage {
            request.set_timeout(timeout);
        }
        self
    }

    /// Adds an entry to the request's metadata. A key or value that breaks the rules of
    /// [`metadata`](crate::metadata) fails the call with `InvalidArgument`.
    pub fn metadata(mut self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        if let Stage::New(Ok(request)) = &mut self.untyped.stage {
            let value = Bytes::copy_from_slice(value.as_ref());
            if let Err(error) = request.metadata_mut().append_pair(key.as_ref(), value) {
                self.untyped.stage = Stage::New(Err(error.into()));
            }
        }
        self
    }
}

impl<T, E> Future for Call<'_, T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.untyped.poll(cx).map(self.finish)
    }
}

impl<T, E> std::fmt::Debug for Call<'_, T, E> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Call({})", self.untyped.method)
    }
}

/// The part of a call that is compiled once for all methods.
struct Untyped<'a> {
    channel: &'a Channel,
    method: &'static Method,
    stage: Stage<'a>,
}

#[repr(u8)]
enum Stage<'a> {
    Over,
    New(Result<Request<Body>, Status>),
    /// It has gone the direct way, and waits for its reply.
    Sent(Incoming<&'a Connection>),
    Routed(Routed<'a>),
}

impl Untyped<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut yields_by_clock = false;
        let outcome = match &mut self.stage {
            Stage::New(_) => match self.send_directly(cx, &mut yields_by_clock) {
                Some(answer) => ready!(answer).map(one),
                None => ready!(self.poll_routed(cx)),
            },
            Stage::Sent(sent) => {
                let answer = ready!(sent.poll_reply(cx));
                self.stage = Stage::Over;
                answer.map(one)
            }
            Stage::Routed(routed) => ready!(routed.poll(cx)),
            Stage::Over => Err(polled_after_its_end()),
        };
        if !yields_by_clock {
            budget.made_progress();
        }
        Poll::Ready(outcome)
    }

    /// Sends a call with one message each way, if nothing stands between it and the channel's
    /// first connection. A lone call usually gets its reply before the lock is released.
    #[inline]
    fn send_directly(
        &mut self,
        cx: &mut Context<'_>,
        yields_by_clock: &mut bool,
    ) -> Option<Poll<Result<Reply, Status>>> {
        let connection = &**self.channel.balancer.first.get()?;
        let Stage::New(Ok(request)) = &mut self.stage else {
            return None;
        };
        let plain = self.channel.middleware.is_none() && !telemetry::is_on();
        if !plain || self.method.shape() != Shape::Unary {
            return None;
        }
        let (deadline, timeout) = match (request.context.expiry, deadline::inherited()) {
            (Expiry::After(timeout), None) if !timeout.is_zero() => (None, Some(timeout)),
            _ => fix_deadline(&mut request.context.expiry).ok()?.unzip(),
        };
        let Body::One(_) = &request.message else {
            return None;
        };
        // What is left of a request may run the user's code when dropped, so it outlives the lock.
        let context;
        let mut locked = connection.lock();
        if !locked.takes_calls() {
            return None;
        }
        let Stage::New(Ok(Request {
            context: rest,
            message: Body::One(message),
        })) = std::mem::replace(&mut self.stage, Stage::Over)
        else {
            unreachable!("that is what it was found to be");
        };
        context = rest;
        let state = &mut *locked;
        let (link, metadata) = (&mut *state.link, &context.metadata);
        let key = match state
            .protocol
            .open(link, self.method, metadata, Some(message), timeout)
        {
            Ok(key) => key,
            Err(status) => return Some(Poll::Ready(Err(status.never_ran()))),
        };
        if let Some(timeout) = timeout {
            let deadline = deadline.unwrap_or_else(|| clock::after(Instant::now(), timeout));
            state.protocol.set_deadline(key, deadline);
        }
        let answer = locked.exchange(key, cx);
        *yields_by_clock = locked.yields_by_clock();
        drop(locked);
        if answer.is_pending() {
            self.stage = Stage::Sent(Incoming::new(connection, key));
        }
        Some(answer)
    }

    #[inline(never)]
    fn poll_routed(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        self.route(false);
        match &mut self.stage {
            Stage::Routed(routed) => routed.poll(cx),
            _ => unreachable!("the call was new"),
        }
    }

    #[inline]
    fn route(&mut self, begun: bool) {
        if let Stage::New(request) = std::mem::replace(&mut self.stage, Stage::Over) {
            self.stage = Stage::Routed(Routed::new(self.channel, self.method, request, begun));
        }
    }
}

#[cold]
pub(super) fn polled_after_its_end() -> Status {
    Status::internal("a call was polled after it had ended")
}

#[inline]
pub(super) fn one((metadata, message): Reply) -> Response<Body> {
    Response::from_parts(metadata, Body::One(message), Extensions::new())
}

/// Pins down when the call ends, which is no later than the handler that makes it. Returns that
/// with the time left.
#[inline]
pub(super) fn fix_deadline(expiry: &mut Expiry) -> Result<Option<(Instant, Duration)>, Status> {
    let inherited = deadline::inherited();
    if matches!((*expiry, inherited), (Expiry::Never, None)) {
        return Ok(None);
    }
    settle_deadline(expiry, inherited).map(Some)
}

#[inline(never)]
fn settle_deadline(
    expiry: &mut Expiry,
    inherited: Option<Instant>,
) -> Result<(Instant, Duration), Status> {
    let now = Instant::now();
    let own = match *expiry {
        Expiry::Never => None,
        Expiry::After(timeout) => Some(clock::after(now, timeout)),
        Expiry::At(deadline) => Some(deadline),
    };
    let deadline = own.into_iter().chain(inherited).min().unwrap_or(now);
    *expiry = Expiry::At(deadline);
    if deadline <= now {
        return Err(deadline_passed().never_ran());
    }
    Ok((deadline, deadline - now))
}
