//! The client's end of a gRPC connection, and of each call on it.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, Reason, SendStream};
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::{Extensions, HeaderMap, HeaderValue, StatusCode};
use tokio::sync::oneshot;

use super::receive::Messages;
use super::send::{check_size, send};
use super::{MAX_WINDOW, STREAM_WINDOW, Shared, before, broken, headers, ping};
use crate::address::Address;
use crate::body::Body;
use crate::buffer::Payload;
use crate::envelope::{self, Origin, Request, Response};
use crate::metadata::MetadataMap;
use crate::method::Method;
use crate::protocol::{Budget, deadline_passed};
use crate::settings::Settings;
use crate::status::{Code, Status};
use crate::streaming::Streaming;
use crate::transport::Http2;

const AGENT: &str = concat!("grpc-rust-ringcall/", env!("CARGO_PKG_VERSION"));

/// A connection to a gRPC server. It closes once this and its calls are dropped.
pub(crate) struct Client {
    streams: SendRequest<Bytes>,
    /// The scheme and the authority.
    base: String,
    shared: Arc<Shared>,
}

impl Client {
    /// Also returns the future that carries the connection, and gives the error that ended it.
    pub(crate) async fn connect(
        address: &Address,
        settings: &Settings,
        ping_interval: Option<Duration>,
    ) -> Result<(Self, impl Future<Output = Option<Status>> + Send + use<>), Status> {
        let Http2 { stream, peer } =
            Http2::connect(address, &settings.terms, &settings.transports).await?;
        let shared = Shared::new(peer, settings, Budget::unlimited());
        let handshake = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            // Wide, so that calls which nobody reads do not stop the others.
            .initial_connection_window_size(MAX_WINDOW)
            .max_header_list_size(shared.max_metadata)
            .enable_push(false)
            .handshake(stream);
        let (streams, mut connection) = handshake.await.map_err(broken)?;
        let mut pings = connection.ping_pong().expect("nobody has taken it");
        // The pong shows that the server speaks HTTP/2, and comes after its limits.
        let greeted = tokio::select! {
            biased;
            end = &mut connection => end.map(|()| false),
            pong = pings.ping(Ping::opaque()) => pong.map(|_| true),
        };
        if !matches!(greeted, Ok(true)) {
            let cause = greeted.map_or_else(|error| error.to_string(), |_| "it hung up".into());
            return Err(Status::unavailable(format!(
                "the server did not begin HTTP/2 ({cause}); check that it takes gRPC \
                 (accept_grpc), and whether it wants http:// or https://"
            )));
        }
        let (base, silence) = (
            address.to_string(),
            ping::silence(Some(pings), ping_interval, settings),
        );
        let driver = async move {
            tokio::select! {
                end = connection => end.err().map(broken),
                status = silence => Some(status),
            }
        };
        let client = Self {
            streams,
            base,
            shared,
        };
        Ok((client, driver))
    }

    pub(crate) fn origin(&self) -> Arc<dyn Origin> {
        self.shared.clone()
    }

    /// False once the connection has ended, or the server has asked for no more calls.
    pub(crate) fn takes_calls(&self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        !matches!(
            self.streams.clone().poll_ready(&mut cx),
            Poll::Ready(Err(_))
        )
    }

    /// Makes one call. Dropping the future, or its stream of replies, cancels it.
    pub(crate) async fn call(
        &self,
        method: &'static Method,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let Request { context, message } = request;
        let opened = self.open(method, &context, &message);
        let (response, mut stream) = opened.map_err(Status::never_ran)?;
        let (deadline, shared) = (context.deadline(), &self.shared);
        let sending = match message {
            Body::Many(requests) => {
                let (failed, failure) = oneshot::channel();
                tokio::spawn(send_requests(stream, requests, shared.clone(), failed));
                Sending::Task(failure)
            }
            one => {
                stream.send_all(one.into_many(), shared).await?;
                Sending::Done { _stream: stream }
            }
        };
        let mut call = Open { sending, deadline };
        let (head, body) = call
            .wait(response.map(|r| r.map_err(unanswered)))
            .await?
            .into_parts();
        let mut replies = Messages::new(body, shared);
        let (mut metadata, end) = if head.headers.contains_key(tonic::Status::GRPC_STATUS) {
            let trailers = call.check(trailers(Some(head.headers)))?;
            (MetadataMap::new(), Some(trailers))
        } else if head.status == StatusCode::OK && headers::codec(&head.headers).is_some() {
            (headers::to_metadata(&head.headers), None)
        } else {
            return Err(headers::not_grpc(head.status));
        };
        let body = match (method.shape().streams_replies(), end) {
            (true, None) => Body::Many(call.into_stream(replies)),
            (true, Some(trailers)) => Body::Many(Streaming::new(stream::iter([Err(ok(trailers))]))),
            (false, Some(_)) => return Err(no_reply()),
            (false, None) => {
                let reply = call.wait(replies.at_most_one()).await?;
                metadata.merge(call.check(trailers(replies.take_trailers()))?);
                Body::One(reply.ok_or_else(no_reply)?)
            }
        };
        Ok(Response::from_parts(metadata, body, Extensions::new()))
    }

    fn open(
        &self,
        method: &Method,
        context: &envelope::Context,
        body: &Body,
    ) -> Result<(ResponseFuture, Requests), Status> {
        if let Body::One(message) = body {
            check_size(message, &self.shared)?;
        }
        let mut head = headers::from_metadata(&context.metadata, self.shared.max_metadata)?;
        head.insert(CONTENT_TYPE, headers::content_type(method.codec())?);
        head.insert(TE, HeaderValue::from_static("trailers"));
        (head.entry(USER_AGENT)).or_insert(HeaderValue::from_static(AGENT));
        if let Some(deadline) = context.deadline() {
            let timeout = headers::from_timeout(deadline - Instant::now()).try_into();
            head.insert(headers::TIMEOUT, timeout.expect("a timeout is ASCII"));
        }
        let request = http::Request::post(format!("{}/{method}", self.base)).body(());
        let mut request = request.map_err(|error| {
            Status::invalid_argument(format!("gRPC cannot name the method {method}: {error}"))
        })?;
        *request.headers_mut() = head;
        let opened = self.streams.clone().send_request(request, false);
        let (response, stream) = opened.map_err(broken)?;
        self.shared.count_call();
        Ok((response, Requests(stream)))
    }
}

/// The sending half of a call. Dropping it cancels the call, unless that is over.
struct Requests(SendStream<Bytes>);

impl Requests {
    /// Fails only for a cause on this side. If the server has ended the call, its answer says why.
    async fn send_all(
        &mut self,
        requests: Streaming<Payload>,
        shared: &Arc<Shared>,
    ) -> Result<(), Status> {
        let sent = send(&mut self.0, requests, shared).await;
        let mut cx = Context::from_waker(Waker::noop());
        match sent {
            Err(status) if status.code() != Code::Ok && self.0.poll_reset(&mut cx).is_pending() => {
                Err(status)
            }
            _ => {
                let _ = self.0.send_data(Bytes::new(), true);
                Ok(())
            }
        }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.0.send_reset(Reason::CANCEL);
    }
}

/// Lives as long as the call does, unless the requests fail.
async fn send_requests(
    mut stream: Requests,
    requests: Streaming<Payload>,
    shared: Arc<Shared>,
    mut failed: oneshot::Sender<Status>,
) {
    let sent = {
        let sent = pin!(AssertUnwindSafe(stream.send_all(requests, &shared)).catch_unwind());
        tokio::select! {
            biased;
            () = failed.closed() => return,
            sent = sent => sent,
        }
    };
    match sent.unwrap_or_else(|_| Err(Status::internal("the stream of requests panicked"))) {
        Ok(()) => failed.closed().await,
        // The reset that follows wakes the call, which then finds this.
        Err(status) => drop(failed.send(status)),
    }
}

enum Sending {
    Done { _stream: Requests },
    Task(oneshot::Receiver<Status>),
}

/// A call that has been sent. Dropping it cancels the call, unless that is over.
struct Open {
    sending: Sending,
    deadline: Option<Instant>,
}

impl Open {
    async fn wait<T>(
        &mut self,
        step: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let result = before(self.deadline, step).await;
        self.check(result)
    }

    /// Replaces an error with its cause, if that lies on this side.
    fn check<T>(&mut self, result: Result<T, Status>) -> Result<T, Status> {
        result.map_err(|status| {
            if let Sending::Task(failure) = &mut self.sending
                && let Ok(cause) = failure.try_recv()
            {
                return cause;
            }
            // Some servers cancel a call whose time has run out.
            let late = self.deadline.is_some_and(|end| end <= Instant::now());
            match status.code() {
                Code::Cancelled if late => deadline_passed(),
                _ => status,
            }
        })
    }

    fn into_stream(self, replies: Messages) -> Streaming<Payload> {
        let next = |(mut call, mut replies): (Self, Messages)| async move {
            let item = match call.wait(replies.next()).await.transpose() {
                Some(item) => item,
                None => (call.check(trailers(replies.take_trailers()))).and_then(|t| Err(ok(t))),
            };
            Some((item, (call, replies)))
        };
        Streaming::new(stream::unfold((self, replies), next))
    }
}

/// The trailing metadata of a call that succeeded, or the error of one that did not.
fn trailers(headers: Option<HeaderMap>) -> Result<MetadataMap, Status> {
    let missing = || Status::unknown("the server ended the call with no grpc-status");
    let mut status = headers.and_then(headers::to_status).ok_or_else(missing)?;
    match status.code() {
        Code::Ok => Ok(std::mem::take(status.metadata_mut())),
        _ => Err(status),
    }
}

fn ok(trailers: MetadataMap) -> Status {
    Status::with_metadata(Code::Ok, "", trailers)
}

fn no_reply() -> Status {
    Status::internal("the server ended the call with no reply")
}

/// The status of a call that got no response.
fn unanswered(error: h2::Error) -> Status {
    // In these two ways a server promises that it has not touched a stream.
    let untouched = error.is_remote()
        && match error.reason() {
            Some(Reason::REFUSED_STREAM) => error.is_reset(),
            Some(Reason::NO_ERROR) => error.is_go_away(),
            _ => false,
        };
    broken(error).with_may_have_run(!untouched)
}
