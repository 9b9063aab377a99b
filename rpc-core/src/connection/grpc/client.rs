//! The client's end of a gRPC connection, and of each call on it.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures_util::{FutureExt, stream};
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, Reason, SendStream};
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::{Extensions, HeaderValue, StatusCode};
use tokio::sync::oneshot;

use super::frame_watch::{self, FrameWatch};
use super::receive::{Decoding, Messages};
use super::send::{Sender, Unsent, check_size};
use super::{Config, MAX_WINDOW, STREAM_WINDOW, Shared, compression, headers, ping};
use crate::connection::Settings;
use crate::memory::{Body, Payload};
use crate::sys::timer::Clock;
use crate::transport::Http;
use crate::types::deadline::before;
use crate::types::{
    self, Address, Code, Compression, DecodingLimit, MetadataMap, Method, Origin, Request,
    Response, Status, Streaming, deadline_passed,
};

/// A connection to a gRPC server. It closes once this and its calls are dropped.
pub(crate) struct Client {
    streams: SendRequest<Unsent>,
    /// The scheme and the authority.
    base: String,
    shared: Arc<Shared>,
    is_retired: AtomicBool,
    alive: Option<oneshot::Sender<()>>,
}

impl Client {
    /// Also returns the future that carries the connection, and gives the error that ended it.
    pub(crate) async fn connect(
        address: &Address,
        settings: &Settings,
        config: Config,
    ) -> Result<(Self, impl Future<Output = Option<Status>> + Send + use<>), Status> {
        let Http { stream, peer, .. } =
            Http::connect(address, &settings.parameters, &settings.transports).await?;
        let shared = Arc::new(Shared::new(peer, settings, config));
        let handshake = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            // Wide, so that calls which nobody reads do not stop the others.
            .initial_connection_window_size(MAX_WINDOW)
            .max_header_list_size(frame_watch::for_h2(shared.max_metadata))
            .enable_push(false)
            .handshake(FrameWatch::new(stream, shared.max_metadata));
        let (streams, mut connection) = handshake.await.map_err(|error| shared.broken(error))?;
        let mut pings = connection.ping_pong().expect("nobody has taken it");
        // The pong shows that the server speaks HTTP/2, and comes after its limits.
        let greeted = tokio::select! {
            biased;
            end = &mut connection => end.map(|()| false),
            pong = pings.ping(Ping::opaque()) => pong.map(|_| true),
        };
        if !matches!(greeted, Ok(true)) {
            let cause = greeted
                .as_ref()
                .map_or_else(|error| error.to_string(), |_| "it hung up".into());
            let status = Status::unavailable(format!(
                "the server did not begin HTTP/2 ({cause}); check that it takes gRPC \
                 (accept_grpc), and whether it wants http:// or https://"
            ));
            return Err(greeted.err().into_iter().fold(status, Status::with_source));
        }
        let silence = ping::silence(pings, config.ping_interval, settings, shared.peer.clock);
        let client = Self {
            streams,
            base: address.base_uri(settings.transports.has_tls()),
            shared: shared.clone(),
            is_retired: false.into(),
            alive: None,
        };
        let driver = async move {
            tokio::select! {
                biased;
                end = connection => end.err().map(|error| shared.broken(error)),
                status = silence => Some(status),
            }
        };
        Ok((client, driver))
    }

    pub(crate) fn origin(&self) -> Arc<dyn Origin> {
        self.shared.clone()
    }

    /// False once the connection has ended or is retired, or the server has asked for no more calls.
    pub(crate) fn takes_calls(&self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        let ready = self.streams.clone().poll_ready(&mut cx);
        !self.is_retired.load(Ordering::Relaxed) && !matches!(ready, Poll::Ready(Err(_)))
    }

    /// Drops `alive` when this is dropped.
    pub(crate) fn hold(&mut self, alive: oneshot::Sender<()>) {
        self.alive = Some(alive);
    }

    /// Has the channel make no more calls here.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    /// The calls that the server lets this connection have at once.
    pub(crate) fn max_calls(&self) -> usize {
        self.streams.current_max_send_streams()
    }

    /// Makes one call. Dropping the future, or its stream of replies, cancels it.
    pub(crate) async fn call(
        &self,
        method: &'static Method,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let Request { context, message } = request;
        let compression = self.shared.compression(&context.extensions);
        let opened = self.open(method, &context, &message, compression);
        let (response, mut stream) = opened.map_err(Status::never_ran)?;
        let (deadline, shared) = (context.deadline(), &self.shared);
        let streams_replies = method.shape().streams_replies();
        // The holder of a stream of replies need not poll it, so a task keeps its deadline.
        let sending = if matches!(message, Body::Many(_)) || (streams_replies && deadline.is_some())
        {
            let (failed, failure) = oneshot::channel();
            tokio::spawn(send_requests(
                stream,
                message,
                deadline,
                shared.clone(),
                failed,
            ));
            Sending::Task(failure)
        } else {
            stream.send_all(message, shared).await?;
            Sending::Done { _stream: stream }
        };
        let limit = shared.max_metadata;
        let mut call = Open {
            sending,
            clock: shared.peer.clock,
            deadline,
            limit,
            announced: None,
        };
        let response = call
            .wait(response.map(|r| r.map_err(|error| unanswered(error, shared))))
            .await?;
        let (head, body) = response.into_parts();
        let is_grpc = headers::codec(&head.headers).is_some();
        let ended = body.is_end_stream();
        call.announced = match headers::to_status(&head.headers, limit) {
            Some(status) if ended || status.code() != Code::Ok => Some(status),
            stated if is_grpc && head.status == StatusCode::OK => stated,
            _ => Some(headers::not_grpc(head.status, &head.headers, limit)),
        };
        let compressed = compression::announced(&head.headers).map_err(|unknown| {
            let problem = format!("the server chose the compression \"{unknown}\", unasked");
            (call.announced_error()).unwrap_or_else(|| Status::internal(problem))
        })?;
        let mut extensions = Extensions::new();
        if let Some(compressed) = compressed.clone() {
            extensions.insert(compressed);
        }
        let decoding = Decoding {
            compressed,
            limit: context.extensions.get().map(|DecodingLimit(bytes)| *bytes),
        };
        let mut replies = Messages::new(body, decoding, shared);
        if ended || !is_grpc {
            let end = stream::iter([Err(ok(call.end(&mut replies)?))]);
            return match streams_replies {
                true => Ok(Response::new(Body::Many(Streaming::new(end)))),
                false => Err(no_reply()),
            };
        }
        headers::check_size(headers::size(&head.headers), limit)
            .map_err(|cause| call.announced_error().unwrap_or(cause))?;
        let mut metadata = headers::to_metadata(&head.headers);
        let body = if streams_replies {
            Body::Many(call.into_stream(replies))
        } else {
            let reply = call
                .read(async { Ok(replies.at_most_one().await?.map(|(reply, _)| reply)) })
                .await?;
            metadata.merge(call.end(&mut replies)?);
            Body::One(reply.ok_or_else(no_reply)?)
        };
        Ok(Response::from_parts(metadata, body, extensions))
    }

    fn open(
        &self,
        method: &Method,
        context: &types::Context,
        body: &Body,
        compression: Option<Compression>,
    ) -> Result<(ResponseFuture, Requests), Status> {
        if let Body::One(message) = body {
            check_size(message, &self.shared)?;
        }
        let mut head = headers::from_metadata(&context.metadata, self.shared.max_metadata)?;
        head.insert(CONTENT_TYPE, headers::content_type(method.codec())?);
        head.insert(TE, HeaderValue::from_static("trailers"));
        (head.entry(USER_AGENT)).or_insert(HeaderValue::from_static(headers::AGENT));
        head.insert(headers::ACCEPT_ENCODING, compression::ACCEPTED);
        headers::announce(compression.as_ref(), &mut head);
        if let Some(deadline) = context.deadline() {
            let timeout = headers::from_timeout(deadline - self.shared.peer.clock.now()).try_into();
            head.insert(headers::TIMEOUT, timeout.expect("a timeout is ASCII"));
        }
        let request = http::Request::post(format!("{}/{method}", self.base)).body(());
        let mut request = request.map_err(|error| {
            Status::invalid_argument(format!("gRPC cannot name the method {method}: {error}"))
        })?;
        *request.headers_mut() = head;
        let opened = self.streams.clone().send_request(request, false);
        let (response, stream) = opened.map_err(|error| self.shared.broken(error))?;
        self.shared.count_call();
        Ok((response, Requests(stream, compression)))
    }
}

/// The sending half of a call. Dropping it cancels the call, unless that is over.
struct Requests(SendStream<Unsent>, Option<Compression>);

impl Requests {
    /// Fails only for a cause on this side. If the server has ended the call, its answer says why.
    async fn send_all(&mut self, requests: Body, shared: &Arc<Shared>) -> Result<(), Status> {
        let sender = Sender {
            shared,
            compression: self.1.take(),
            reserved: None,
            unwritten: None,
        };
        let sent = sender.send(&mut self.0, requests).await;
        let mut cx = Context::from_waker(Waker::noop());
        match sent {
            Err(status) if status.code() != Code::Ok && self.0.poll_reset(&mut cx).is_pending() => {
                Err(status)
            }
            _ => {
                let _ = self.0.send_data(Unsent::default(), true);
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

/// Lives as long as the call does, unless the requests fail or the deadline passes.
async fn send_requests(
    mut stream: Requests,
    requests: Body,
    deadline: Option<Instant>,
    shared: Arc<Shared>,
    mut failed: oneshot::Sender<Status>,
) {
    let failure = async {
        let sent = AssertUnwindSafe(stream.send_all(requests, &shared)).catch_unwind();
        let panicked = |_| Err(Status::internal("the stream of requests panicked"));
        sent.await.unwrap_or_else(panicked)?;
        std::future::pending().await
    };
    let Err(status) = tokio::select! {
        biased;
        () = failed.closed() => return,
        failure = before::<Infallible>(shared.peer.clock, deadline, failure) => failure,
    };
    // The reset that follows wakes the call, which then finds this.
    let _ = failed.send(status);
}

enum Sending {
    Done { _stream: Requests },
    Task(oneshot::Receiver<Status>),
}

/// A call that has been sent. Dropping it cancels the call, unless that is over.
struct Open {
    sending: Sending,
    clock: Clock,
    deadline: Option<Instant>,
    /// The limit on the server's metadata.
    limit: u32,
    /// What the response's headers say of the outcome. It counts if no trailers say otherwise.
    announced: Option<Status>,
}

impl Open {
    async fn wait<T>(
        &mut self,
        step: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let result = before(self.clock, self.deadline, step).await;
        self.check(result)
    }

    /// Waits for a reply, or for the end of the replies.
    async fn read(
        &mut self,
        step: impl Future<Output = Result<Option<Payload>, Status>>,
    ) -> Result<Option<Payload>, Status> {
        let read = self.wait(step).await;
        let reply = read.map_err(|cause| self.announced_error().unwrap_or(cause))?;
        if reply.is_some() {
            // Only trailers can say that these are all of the replies.
            self.announced.take_if(|status| status.code() == Code::Ok);
        }
        Ok(reply)
    }

    fn announced_error(&mut self) -> Option<Status> {
        self.announced.take_if(|status| status.code() != Code::Ok)
    }

    /// The trailing metadata of a call that succeeded, or the error of one that did not.
    fn end(&mut self, replies: &mut Messages) -> Result<MetadataMap, Status> {
        let trailers = replies.take_trailers();
        let stated = trailers.and_then(|trailers| headers::to_status(&trailers, self.limit));
        let missing = || Status::unknown("the server ended the call with no grpc-status");
        let mut status = stated.or(self.announced.take()).unwrap_or_else(missing);
        match status.code() {
            Code::Ok => Ok(std::mem::take(status.metadata_mut())),
            _ => self.check(Err(status)),
        }
    }

    /// Replaces an error with its cause, if that lies on this side.
    fn check<T>(&mut self, result: Result<T, Status>) -> Result<T, Status> {
        result.map_err(|status| {
            if let Sending::Task(failure) = &mut self.sending
                && let Ok(cause) = failure.try_recv()
            {
                // It may be the error of another call, which says nothing of this one.
                return cause.with_may_have_run(true);
            }
            // Some servers cancel a call whose time has run out.
            let late = self.deadline.is_some_and(|end| end <= self.clock.now());
            match status.code() {
                Code::Cancelled if late => deadline_passed(),
                _ => status,
            }
        })
    }

    fn into_stream(self, replies: Messages) -> Streaming<Payload> {
        let next = |(mut call, mut replies): (Self, Messages)| async move {
            let item = match call.read(replies.next()).await.transpose() {
                Some(item) => item,
                None => Err(call.end(&mut replies).map_or_else(|error| error, ok)),
            };
            Some((item, (call, replies)))
        };
        Streaming::new(stream::unfold((self, replies), next))
    }
}

fn ok(trailers: MetadataMap) -> Status {
    Status::with_metadata(Code::Ok, "", trailers)
}

fn no_reply() -> Status {
    Status::internal("the server ended the call with no reply")
}

/// The status of a call that got no response.
fn unanswered(error: h2::Error, shared: &Shared) -> Status {
    // In these two ways a server promises that it has not touched a stream. h2 gives the server's
    // GOAWAY, whatever its code, only to the streams above the last one that it names.
    let refused = error.is_reset() && error.reason() == Some(Reason::REFUSED_STREAM);
    let untouched = error.is_remote() && (refused || error.is_go_away());
    shared.broken(error).with_may_have_run(!untouched)
}
