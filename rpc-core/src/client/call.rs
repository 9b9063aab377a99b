//! The future of one call: telemetry, interceptors and the choice of a connection, then one send.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Extensions;
use tokio::task::{JoinError, JoinHandle, coop};
use tracing::Instrument;

use super::Channel;
use super::balancer::Balancer;
use super::subchannel::{Carrier, InFlight, Subchannel, choose};
use crate::connection::{Connection, Incoming, send_requests};
use crate::memory::{Body, Payload};
use crate::protocol::{Key, Protocol, Reply, Urgency};
use crate::service::middleware::{CallResult, Next, watched};
use crate::service::telemetry::Observation;
use crate::sys::tickets::Ticket;
use crate::types::deadline::{TimeLeft, before, inherited};
use crate::types::nesting;
use crate::types::{Code, MetadataMap, Method, Request, Response, Status, Streaming};

/// How often a call that never ran is sent again, on a balanced channel or over gRPC.
const RESENDS: u8 = 3;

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
            request: Some(request),
            is_new: true,
            has_task: false,
            wait: None,
            resends: 0,
            in_flight: None,
            observation: Observation::default(),
        };
        Self { untyped, finish }
    }

    /// Makes this the rest of a call that has been through the layers, and is observed already.
    pub(super) fn continued(mut self) -> Self {
        self.untyped.is_new = false;
        self
    }

    /// Fails the call with `DeadlineExceeded` if it has not ended this long after it began. The
    /// time covers connecting, and the whole of a stream of replies.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Some(request) = self.untyped.unstarted() {
            request.set_timeout(timeout);
        }
        self
    }

    /// Adds an entry to the request's metadata. A key or value that breaks the rules of
    /// [`metadata`](crate::metadata) fails the call with `InvalidArgument`.
    pub fn metadata(mut self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        if let Some(request) = self.untyped.unstarted() {
            let value = Bytes::copy_from_slice(value.as_ref());
            if let Err(error) = request.metadata_mut().append_pair(key.as_ref(), value) {
                self.untyped.request = Some(Err(error.into()));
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
    /// Kept for as long as it may have to be sent.
    request: Option<Result<Request<Body>, Status>>,
    /// Neither telemetry nor the middleware has seen it.
    is_new: bool,
    /// It is an ordered call that is polled by a task of its own, and so may wait with its ticket.
    has_task: bool,
    wait: Option<Wait<'a>>,
    resends: u8,
    /// Set while a call that may be sent again waits for its server.
    in_flight: Option<InFlight>,
    observation: Observation,
}

enum Wait<'a> {
    /// Connecting, after which the call is sent; or the layers or gRPC, which give the response.
    Boxed(BoxFuture<'a, Result<Option<Response<Body>>, Status>>),
    Sent(Incoming),
}

impl<'a> Untyped<'a> {
    #[inline]
    fn unstarted(&mut self) -> Option<&mut Request<Body>> {
        match &mut self.request {
            Some(Ok(request)) if self.is_new => Some(request),
            _ => None,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        let budget = match coop::poll_proceed(cx) {
            Poll::Ready(budget) => Some(budget),
            // Its place is that of this poll.
            Poll::Pending if self.is_new && self.method.ordered => None,
            Poll::Pending => return Poll::Pending,
        };
        if self.is_new {
            let metadata = match &mut self.request {
                Some(Ok(request)) => request.metadata_mut(),
                _ => &mut MetadataMap::new(),
            };
            let target = || self.channel.balancer.target();
            self.observation.begin_client(self.method, metadata, target);
        }
        let _entered = self.observation.enter();
        let mut yields_by_clock = false;
        let mut result = ready!(self.advance(cx, &mut yields_by_clock));
        self.request = None;
        if self.observation.is_open() {
            self.observe_end(&mut result);
        }
        match budget {
            Some(budget) if !yields_by_clock => budget.made_progress(),
            Some(_) => {}
            None => return self.put_off(result),
        }
        Poll::Ready(result)
    }

    /// Keeps the result for the next poll, which the runtime has been asked for.
    #[cold]
    fn put_off(&mut self, result: CallResult) -> Poll<CallResult> {
        self.wait = Some(Wait::Boxed(Box::pin(std::future::ready(result.map(Some)))));
        Poll::Pending
    }

    #[inline(always)]
    fn advance(&mut self, cx: &mut Context<'_>, yields_by_clock: &mut bool) -> Poll<CallResult> {
        loop {
            let result = match &mut self.wait {
                None => match ready!(self.send(cx, yields_by_clock)?) {
                    Some(reply) => return Poll::Ready(Ok(one(reply))),
                    None => continue,
                },
                Some(Wait::Sent(sent)) if !self.method.shape().streams_replies() => {
                    let reply = ready!(sent.poll_reply(cx));
                    self.wait = None;
                    match self.land(reply.as_ref().err()) {
                        true => continue,
                        false => return Poll::Ready(reply.map(one)),
                    }
                }
                Some(_) => ready!(self.poll_response(cx)),
            };
            if let Some(result) = result {
                return Poll::Ready(result);
            }
        }
    }

    /// Waits for a boxed step or a stream of replies. It gives nothing if the call is to be sent.
    #[inline(never)]
    fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Option<CallResult>> {
        let head = match &mut self.wait {
            Some(Wait::Boxed(step)) => ready!(step.as_mut().poll(cx)).transpose(),
            Some(Wait::Sent(sent)) => {
                let headers = ready!(sent.poll_with(cx, Protocol::take_headers));
                let Some(Wait::Sent(sent)) = self.wait.take() else {
                    unreachable!("it was found to be sent");
                };
                Some(headers.map(|headers| response(headers, Body::Many(sent.into_stream()))))
            }
            None => None,
        };
        self.wait = None;
        Poll::Ready(head.and_then(|mut result| {
            if let Some(replies) = replies(&mut result)
                && let Some(in_flight) = self.in_flight.take()
            {
                *replies = in_flight.follow(std::mem::replace(replies, Streaming::iter([])));
            }
            (!self.land(result.as_ref().err())).then_some(result)
        }))
    }

    /// Shows the request to the middleware. That fixes its deadline, so it gives the time left.
    #[inline]
    fn intercept(&mut self) -> Result<Option<TimeLeft>, Status> {
        let (Some(middleware), Some(Ok(request))) = (&self.channel.middleware, &mut self.request)
        else {
            return Ok(None);
        };
        let clock = self.channel.balancer.clock;
        request.context.clock = clock;
        let time_left = request.context.expiry.fix(clock, inherited())?;
        request.context.method = Some(self.method);
        middleware.interceptors.apply(&mut request.context)?;
        let deadline = request.context.deadline();
        if let Some(layers) = middleware.layers(self.method)
            && let Some(Ok(mut request)) = self.request.take()
        {
            if self.method.ordered && !self.take_ticket(&mut request).is_due(None) {
                return self.layers_in_turn(layers.clone(), request).map(|()| None);
            }
            let call = before(clock, deadline, layers.run(request));
            self.wait = Some(Wait::Boxed(Box::pin(async { call.await.map(Some) })));
        }
        Ok(time_left.filter(|time| Some(time.deadline) == deadline))
    }

    /// Chooses a connection and sends. It gives nothing if there is another step to take.
    #[inline(never)]
    fn send(
        &mut self,
        cx: &mut Context<'_>,
        yields_by_clock: &mut bool,
    ) -> Poll<Result<Option<Reply>, Status>> {
        let time_left = match std::mem::take(&mut self.is_new) {
            true => self.intercept()?,
            false => None,
        };
        let Some(Ok(request)) = &mut self.request else {
            let has_layers = self.wait.is_some();
            return Poll::Ready(has_layers.then_some(None).ok_or_else(|| self.unsendable()));
        };
        let time_left = match time_left {
            None => request
                .context
                .expiry
                .fix(self.channel.balancer.clock, inherited())?,
            known => known,
        };
        let balancer = &self.channel.balancer;
        let subchannels = balancer.ready.load();
        let subchannel = choose(&subchannels, &balancer.dice);
        if self.method.ordered
            && !may_go(balancer, self.method, request, subchannel)?
            && !self.has_task
        {
            return Poll::Ready(self.send_in_turn().map(|()| None));
        }
        let Some(subchannel) = subchannel else {
            self.connect(time_left.map(|time| time.deadline));
            return Poll::Ready(Ok(None));
        };
        #[cfg_attr(not(feature = "grpc"), expect(clippy::infallible_destructuring_match))]
        let connection = match &subchannel.carrier {
            Carrier::Ringcall(connection) => connection,
            #[cfg(feature = "grpc")]
            Carrier::Grpc(client) => {
                self.send_grpc(subchannel, client);
                return Poll::Ready(Ok(None));
            }
        };
        let mut locked = connection.lock();
        if !locked.takes_calls() {
            drop(locked);
            balancer.reconnect(..);
            return Poll::Ready(Ok(None));
        }
        let (state, metadata) = (&mut *locked, &request.context.metadata);
        let message = match &request.message {
            Body::One(message) => Some(message),
            Body::Many(_) => None,
        };
        let is_unary = message.is_some() && !self.method.shape().streams_replies();
        let depth = nesting::depth();
        let urgency = Urgency { time_left, depth };
        let key = (state.protocol).open(&mut *state.link, self.method, metadata, message, urgency);
        let key = key.map_err(Status::never_ran)?;
        if self.method.ordered
            && let Some(ticket) = request.context.extensions.remove::<Ticket>()
        {
            ticket.give_up();
        }
        // A lone call usually gets its reply before the lock is released.
        let (reply, launched) = match is_unary {
            true if self.method.one_way => (locked.hand_over(key, cx), false),
            true => (locked.exchange(key, cx), false),
            false => (Poll::Pending, locked.launch(key, cx).is_ready()),
        };
        if let Poll::Ready(reply) = reply {
            *yields_by_clock = locked.yields_by_clock();
            drop(locked);
            let again = balancer.balanced && self.answered(subchannel, reply.as_ref().err());
            return Poll::Ready(if again { Ok(None) } else { reply.map(Some) });
        }
        locked.watch_deadline(key);
        drop(locked);
        self.await_reply(subchannel, connection, key);
        if launched {
            Poll::Ready(Ok(None))
        } else {
            Poll::Pending
        }
    }

    #[inline]
    fn await_reply(
        &mut self,
        subchannel: &Arc<Subchannel>,
        connection: &Arc<Connection>,
        key: Key,
    ) {
        self.wait = Some(Wait::Sent(Incoming::new(connection.clone(), key)));
        let balanced = self.channel.balancer.balanced;
        self.in_flight = balanced.then(|| InFlight::new(subchannel));
        match &self.request {
            Some(Ok(request)) if matches!(request.message, Body::Many(_)) => {
                self.send_stream(subchannel, connection, key);
            }
            _ if balanced => {}
            _ => self.request = None,
        }
    }

    #[inline(never)]
    fn send_stream(&mut self, subchannel: &Subchannel, connection: &Arc<Connection>, key: Key) {
        if let (Some(Ok(request)), Some(runtime)) =
            (self.request.take(), subchannel.runtime.handle())
        {
            let requests = request.message.into_many();
            runtime.spawn(send_requests(connection.clone(), key, requests));
        }
    }

    fn take_ticket(&self, request: &mut Request<Body>) -> Ticket {
        let new = || self.channel.balancer.order.ticket(self.method.service());
        request.extensions_mut().get_or_insert_with(new).clone()
    }

    /// Has a task send an ordered call once it can go. The calls behind it then do not depend on
    /// whether its caller goes on polling.
    #[cold]
    fn send_in_turn(&mut self) -> Result<(), Status> {
        let Some(Ok(mut request)) = self.request.take() else {
            return Err(self.unsendable());
        };
        let ticket = self.take_ticket(&mut request);
        let (channel, method) = (self.channel.clone(), self.method);
        self.go_on_in_task(async move {
            let ready = async {
                channel.balancer.connect().await?;
                ticket.due().await;
                Ok(())
            };
            let ready = before(channel.balancer.clock, request.context.deadline(), ready).await;
            ready.map_err(Status::never_ran)?;
            drop(ticket);
            let mut call = channel.call(method, Ok(request), |it| it).continued();
            call.untyped.has_task = true;
            call.await
        })
    }

    /// The same for the layers. In them a call could take a permit that an earlier one waits for.
    #[cold]
    fn layers_in_turn(&mut self, layers: Next, mut request: Request<Body>) -> Result<(), Status> {
        let ticket = self.take_ticket(&mut request);
        let (clock, deadline) = (self.channel.balancer.clock, request.context.deadline());
        // The channel's own timeout may be among the layers, and must cover the wait too.
        let timeout = self.channel.balancer.config.timeout;
        let timeout = timeout.and_then(|timeout| clock.now().checked_add(timeout));
        let deadline = deadline.into_iter().chain(timeout).min();
        self.go_on_in_task(async move {
            let due = before(clock, deadline, ticket.due().map(Ok)).await;
            due.map_err(Status::never_ran)?;
            drop(ticket);
            before(clock, deadline, layers.run(request)).await
        })
    }

    fn go_on_in_task(
        &mut self,
        rest: impl Future<Output = CallResult> + Send + 'static,
    ) -> Result<(), Status> {
        let (mut rest, depth) = (Box::pin(rest), nesting::depth());
        let rest = poll_fn(move |cx| nesting::at(depth, || rest.as_mut().poll(cx)));
        let task = self.channel.balancer.spawn(rest.in_current_span());
        let mut task = AbortOnDrop(task.ok_or_else(super::balancer::no_runtime)?);
        self.wait = Some(Wait::Boxed(Box::pin(async move {
            match (&mut task.0).await.map_err(JoinError::try_into_panic) {
                Ok(result) => result.map(Some),
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                Err(Err(_)) => Err(Status::unavailable("the channel's runtime has stopped")),
            }
        })));
        Ok(())
    }

    #[cold]
    fn unsendable(&mut self) -> Status {
        match self.request.take() {
            Some(Err(status)) => status.never_ran(),
            _ => Status::internal("a call was polled after it had ended"),
        }
    }

    #[cold]
    fn connect(&mut self, deadline: Option<Instant>) {
        let connected = before(
            self.channel.balancer.clock,
            deadline,
            self.channel.balancer.connect(),
        );
        let connected = async { connected.await.map(|()| None).map_err(Status::never_ran) };
        self.wait = Some(Wait::Boxed(Box::pin(connected)));
    }

    #[cfg(feature = "grpc")]
    #[inline(never)]
    fn send_grpc(
        &mut self,
        subchannel: &Arc<Subchannel>,
        client: &Arc<crate::connection::grpc::Client>,
    ) {
        let runtime = subchannel.runtime.handle().filter(|_| client.takes_calls());
        let request = self.request.take_if(|_| runtime.is_some());
        let (Some(runtime), Some(Ok(request))) = (runtime.cloned(), request) else {
            self.channel.balancer.reconnect(..);
            return;
        };
        self.request = request.try_clone().map(Ok);
        self.in_flight = Some(InFlight::new(subchannel));
        let (client, method, clock) = (client.clone(), self.method, self.channel.balancer.clock);
        self.wait = Some(Wait::Boxed(Box::pin(async move {
            let deadline = request.context.deadline();
            let mut call = std::pin::pin!(client.call(method, request));
            // The call spawns a task for a stream of requests.
            let call = poll_fn(|cx| {
                let _entered = runtime.enter();
                call.as_mut().poll(cx)
            });
            before(clock, deadline, call).await.map(Some)
        })));
    }

    /// Ends a wait, and says whether the call is to be sent again.
    #[inline]
    fn land(&mut self, error: Option<&Status>) -> bool {
        (self.in_flight.take()).is_some_and(|in_flight| self.answered(&in_flight.end(), error))
    }

    /// Tells the subchannel how the call ended, and says whether that is to be sent again.
    #[inline]
    fn answered(&mut self, subchannel: &Subchannel, error: Option<&Status>) -> bool {
        subchannel.ended(error.map_or(Code::Ok, Status::code));
        let unsent = |error: &Status| error.code() == Code::Unavailable && !error.may_have_run();
        let again = error.is_some_and(unsent) && self.request.is_some() && self.resends < RESENDS;
        self.resends += u8::from(again);
        again
    }

    /// Ends the observation, or has the stream of replies do so.
    #[inline(never)]
    fn observe_end(&mut self, result: &mut CallResult) {
        let mut observation = std::mem::take(&mut self.observation);
        let Some(replies) = replies(result) else {
            return observation.end(result.as_ref().err());
        };
        let unwatched = std::mem::replace(replies, Streaming::iter([]));
        *replies = watched(unwatched, move |status| observation.end(Some(status)));
    }
}

struct AbortOnDrop(JoinHandle<CallResult>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Whether an ordered call can be given to `subchannel` now. It fails if that would keep no order.
#[inline(never)]
fn may_go(
    balancer: &Balancer,
    method: &Method,
    request: &Request<Body>,
    subchannel: Option<&Arc<Subchannel>>,
) -> Result<bool, Status> {
    let fix = match subchannel.map(|it| it.connection()) {
        _ if balancer.balanced => "a balanced channel keeps no order; call one of its `members`",
        Some(None) => "gRPC keeps no order; connect with ringcall's own protocol",
        None => return Ok(false),
        Some(Some(_)) => {
            return Ok(match request.extensions().get::<Ticket>() {
                Some(ticket) => ticket.is_due(None),
                None => balancer.order.is_clear(method.service()),
            });
        }
    };
    Err(Status::failed_precondition(format!("{method} is ordered, and {fix}")).never_ran())
}

#[inline]
fn replies(result: &mut CallResult) -> Option<&mut Streaming<Payload>> {
    match result.as_mut().ok()?.get_mut() {
        Body::Many(replies) => Some(replies),
        Body::One(_) => None,
    }
}

#[inline]
fn one((metadata, message): Reply) -> Response<Body> {
    response(metadata, Body::One(message))
}

#[inline]
fn response(metadata: MetadataMap, body: Body) -> Response<Body> {
    Response::from_parts(metadata, body, Extensions::new())
}
