//! A call's whole way: telemetry, middleware, the choice of a connection, connecting, and streams.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryFutureExt};
use http::Extensions;
use tokio::runtime::Handle;

use super::Channel;
use super::call::{CallResult, fix_deadline, one, polled_after_its_end};
use super::middleware::{ClientMiddleware, through};
use super::subchannel::{Carrier, InFlight, choose};
use crate::connection::{Connection, Incoming, send_stream};
use crate::memory::{Body, Payload};
use crate::protocol::{Key, Protocol};
use crate::service::middleware::watched;
use crate::service::telemetry::{self, Observation};
use crate::types::deadline::before;
use crate::types::{Code, MetadataMap, Method, Request, Response, Status, Streaming};

/// How often a call that never ran is sent again, on a balanced channel or over gRPC.
const RESENDS: u8 = 3;

/// Gives the response only if it has taken the request: through layers, or over gRPC.
type Connecting<'a> =
    Pin<Box<dyn Future<Output = Result<Option<Response<Body>>, Status>> + Send + 'a>>;

pub(super) struct Routed<'a> {
    channel: &'a Channel,
    method: &'static Method,
    /// Taken when it is sent, unless it may have to be sent again.
    request: Option<Result<Request<Body>, Status>>,
    connecting: Option<Connecting<'a>>,
    sent: Option<Incoming>,
    begun: bool,
    resends: u8,
    /// The attempt under way, where the call may be sent again: on a balanced channel, or over gRPC.
    in_flight: Option<InFlight>,
    observation: Observation,
}

impl<'a> Routed<'a> {
    /// `begun` makes this the rest of a call that has been through the layers, and is observed.
    #[inline]
    pub(super) fn new(
        channel: &'a Channel,
        method: &'static Method,
        request: Result<Request<Body>, Status>,
        begun: bool,
    ) -> Self {
        Self {
            channel,
            method,
            request: Some(request),
            connecting: None,
            sent: None,
            begun,
            resends: 0,
            in_flight: None,
            observation: Observation::default(),
        }
    }

    #[inline(never)]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        if !std::mem::replace(&mut self.begun, true) {
            self.begin();
        }
        let _entered = self.observation.enter();
        let mut poll = match self.sent {
            None => self.poll_send(cx),
            Some(_) => self.poll_reply(cx),
        };
        if let Poll::Ready(outcome) = &mut poll
            && (self.in_flight.is_some() || self.observation.is_open())
            && !self.conclude(outcome)
        {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.waiting = true;
        }
        poll
    }

    #[inline]
    fn begin(&mut self) {
        if telemetry::is_on() {
            self.observe();
        }
        if let Some(middleware) = &self.channel.middleware
            && let Err(status) = self.apply_middleware(middleware)
        {
            self.connecting = Some(Box::pin(std::future::ready(Err(status))));
        }
    }

    #[inline(never)]
    fn observe(&mut self) {
        let metadata = match &mut self.request {
            Some(Ok(request)) => request.metadata_mut(),
            _ => &mut MetadataMap::new(),
        };
        self.observation.begin_client(self.method, metadata);
    }

    #[inline(never)]
    fn apply_middleware(&mut self, middleware: &'a ClientMiddleware) -> Result<(), Status> {
        let Some(Ok(mut request)) = self.request.take_if(|request| request.is_ok()) else {
            return Ok(());
        };
        let _entered = self.observation.enter();
        fix_deadline(&mut request.context.expiry)?;
        request.context.method = Some(self.method);
        let request = middleware.interceptors.apply(request)?;
        match &middleware.layers {
            Some(layers) => self.connecting = Some(Box::pin(through(layers, request).map_ok(Some))),
            None => self.request = Some(Ok(request)),
        }
        Ok(())
    }

    /// Tells the subchannel and the observation how the call ended, or has its stream of replies do
    /// so. False means that the call is to be sent again instead.
    #[inline(never)]
    fn conclude(&mut self, outcome: &mut CallResult) -> bool {
        let in_flight = self.in_flight.take();
        if let Ok(Response {
            message: Body::Many(replies),
            ..
        }) = outcome
        {
            let mut stream = std::mem::replace(replies, Streaming::iter([]));
            if let Some(in_flight) = in_flight {
                stream = in_flight.follow(stream);
            }
            if self.observation.is_open() {
                let mut observation = std::mem::take(&mut self.observation);
                stream = watched(stream, move |status| observation.end(Some(status)));
            }
            *replies = stream;
        } else {
            let error = outcome.as_ref().err();
            if let Some(in_flight) = in_flight {
                in_flight.end(error.map_or(Code::Ok, Status::code));
                let unsent =
                    |error: &Status| error.code() == Code::Unavailable && !error.may_have_run();
                if error.is_some_and(unsent) && self.request.is_some() && self.resends < RESENDS {
                    self.resends += 1;
                    return false;
                }
            }
            self.observation.end(error);
        }
        self.request = None;
        true
    }

    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        loop {
            if let Some(connecting) = &mut self.connecting {
                let connected = ready!(connecting.as_mut().poll(cx));
                self.connecting = None;
                if let Some(response) = connected? {
                    return Poll::Ready(Ok(response));
                }
            }
            let request = match &mut self.request {
                Some(Ok(request)) => request,
                Some(Err(status)) => return Poll::Ready(Err(status.clone().never_ran())),
                None => return Poll::Ready(Err(polled_after_its_end())),
            };
            let deadline = fix_deadline(&mut request.context.expiry)?;
            let balancer = &self.channel.balancer;
            let subchannels = balancer.ready.load();
            let Some(subchannel) = choose(&subchannels) else {
                self.connect(deadline.map(|(end, _)| end));
                continue;
            };
            if balancer.balanced || subchannel.connection().is_none() {
                self.in_flight = Some(InFlight::new(subchannel));
            }
            match (&subchannel.carrier, subchannel.runtime.handle()) {
                // A forked child needs a connection of its own.
                (_, None) => {}
                (Carrier::Ringcall(connection), Some(runtime)) => {
                    if let Some(poll) = self.send(connection, runtime, deadline, cx) {
                        return poll;
                    }
                }
                #[cfg(feature = "grpc")]
                (Carrier::Grpc(client), Some(runtime)) => {
                    if self.send_grpc(client, runtime) {
                        continue;
                    }
                }
            }
            self.in_flight = None;
            balancer.reconnect(..);
        }
    }

    #[cold]
    fn connect(&mut self, deadline: Option<Instant>) {
        let balancer = &self.channel.balancer;
        self.connecting = Some(Box::pin(async move {
            let connected = before(deadline, balancer.connect()).await;
            connected.map(|()| None).map_err(Status::never_ran)
        }));
    }

    /// Begins to send the request, unless the connection takes no more calls.
    #[cfg(feature = "grpc")]
    #[inline(never)]
    fn send_grpc(
        &mut self,
        client: &Arc<crate::connection::grpc::Client>,
        runtime: &Handle,
    ) -> bool {
        let Some(Ok(request)) = self.request.take_if(|_| client.takes_calls()) else {
            return false;
        };
        self.request = request.try_clone().map(Ok);
        let (client, method, runtime) = (client.clone(), self.method, runtime.clone());
        self.connecting = Some(Box::pin(async move {
            let deadline = request.context.deadline();
            let mut call = std::pin::pin!(client.call(method, request));
            // The call spawns a task for a stream of requests.
            let call = std::future::poll_fn(|cx| {
                let _entered = runtime.enter();
                call.as_mut().poll(cx)
            });
            before(deadline, call).await.map(Some)
        }));
        true
    }

    /// Sends the request, unless the connection takes no more calls. A lone call with one reply
    /// usually gets it before the lock is released.
    #[inline]
    fn send(
        &mut self,
        connection: &Arc<Connection>,
        runtime: &Handle,
        deadline: Option<(Instant, Duration)>,
        cx: &mut Context<'_>,
    ) -> Option<Poll<CallResult>> {
        // What is left of the request may run the user's code when dropped, so it outlives the lock.
        let taken;
        let mut stream = None;
        let mut locked = connection.lock();
        if !locked.takes_calls() {
            return None;
        }
        let (request, message) = match &self.request {
            Some(Ok(Request {
                context,
                message: Body::One(message),
            })) if self.in_flight.is_some() => (context, Some(message.clone())),
            _ => {
                let Request { context, message } = self.request.take()?.ok()?;
                taken = context;
                match message {
                    Body::One(message) => (&taken, Some(message)),
                    Body::Many(messages) => {
                        stream = Some(messages);
                        (&taken, None)
                    }
                }
            }
        };
        let state = &mut *locked;
        let link = &mut *state.link;
        let (deadline, timeout) = deadline.unzip();
        let key = match state
            .protocol
            .open(link, self.method, &request.metadata, message, timeout)
        {
            Ok(key) => key,
            Err(status) => return Some(Poll::Ready(Err(status.never_ran()))),
        };
        if let Some(deadline) = deadline {
            state.protocol.set_deadline(key, deadline);
        }
        let single = stream.is_none() && !self.method.shape().streams_replies();
        let mut launched = false;
        if !single {
            launched = locked.launch(key, cx).is_ready();
            locked.watch_deadline(key);
        } else if let Poll::Ready(reply) = locked.exchange(key, cx) {
            return Some(Poll::Ready(reply.map(one)));
        }
        drop(locked);
        self.sent = Some(Incoming::new(connection.clone(), key));
        if let Some(stream) = stream {
            runtime.spawn(send_requests(
                Sending(connection.clone(), Some(key)),
                stream,
            ));
        }
        Some(if launched {
            self.poll_reply(cx)
        } else {
            Poll::Pending
        })
    }

    #[inline]
    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        let Some(sent) = &mut self.sent else {
            return Poll::Ready(Err(polled_after_its_end()));
        };
        if !self.method.shape().streams_replies() {
            let reply = ready!(sent.poll_reply(cx));
            self.sent = None;
            return Poll::Ready(reply.map(one));
        }
        let head = ready!(sent.poll_with(cx, Protocol::take_headers));
        let replies = self.sent.take().map(Incoming::into_stream);
        let body = Body::Many(replies.unwrap_or_else(|| Streaming::iter([])));
        Poll::Ready(head.map(|metadata| Response::from_parts(metadata, body, Extensions::new())))
    }
}

/// A call whose requests are still being sent. If their task is dropped, the call fails.
struct Sending(Arc<Connection>, Option<Key>);

impl Drop for Sending {
    fn drop(&mut self) {
        if let Some(key) = self.1 {
            let status = Status::cancelled("the runtime of the stream of requests has stopped");
            self.0.lock().fail(key, status);
        }
    }
}

async fn send_requests(mut sending: Sending, requests: Streaming<Payload>) {
    let Some(key) = sending.1 else { return };
    let sent = AssertUnwindSafe(send_stream(&sending.0, key, requests));
    let sent = sent.catch_unwind().await;
    sending.1 = None;
    let mut state = sending.0.lock();
    let state = &mut *state;
    match sent.unwrap_or_else(|_| Err(Status::internal("the stream of requests panicked"))) {
        Ok(trailers) => state.protocol.end(&mut *state.link, key, trailers.as_ref()),
        Err(status) => return state.fail(key, status),
    }
    state.commit();
}
