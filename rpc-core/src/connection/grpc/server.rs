//! The server's end of a gRPC connection, and of each call on it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use h2::server::SendResponse;
use h2::{Ping, Reason, RecvStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::coop;

use super::receive::Messages;
use super::send::send;
use super::{Held, MAX_WINDOW, STREAM_WINDOW, Shared, broken, headers, narrow, ping, reset};
use crate::connection::Settings;
use crate::memory::Body;
use crate::protocol::Budget;
use crate::sys::clock;
use crate::sys::timer;
use crate::transport::Http2;
use crate::types::deadline::before;
use crate::types::{
    Code, Context, Expiry, Method, Origin, Request, Response, Status, Streaming, deadline_passed,
};

/// Hands each call of a connection to `dispatch`. After `stopping` it takes no more, and returns
/// once the others have ended. What `opened` gives is kept for as long as the connection.
pub(crate) async fn serve<T>(
    Http2 { stream, peer }: Http2,
    settings: &Settings,
    ping_interval: Option<Duration>,
    budget: Budget,
    stopping: impl Future<Output = ()>,
    opened: impl FnOnce(Arc<dyn Origin>) -> T,
    dispatch: impl Fn(Exchange, http::Request<RecvStream>),
) -> Result<(), Status> {
    let shared = Shared::new(peer, settings, budget);
    let _kept = opened(shared.clone());
    let calls = narrow(settings.parameters.calls).max(1);
    let handlers = Arc::new(Semaphore::new((calls as usize).min(Semaphore::MAX_PERMITS)));
    // Wide, so that calls which nobody reads do not stop the others, but so far within the budget
    // that their senders wait before they fail.
    let window = narrow(settings.parameters.buffered / 2).clamp(1 << 16, MAX_WINDOW);
    let ready_by = clock::after(Instant::now(), settings.hello_timeout);
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(window)
        .max_concurrent_streams(calls)
        // h2's own limit would close the connection of a client that drops many calls at once.
        .max_pending_accept_reset_streams((calls as usize).max(1024))
        .max_header_list_size(shared.max_metadata)
        .handshake(stream);
    let mut stopping = pin!(stopping.fuse());
    let late = || Status::unavailable("the client did not begin HTTP/2 in time");
    let mut connection = tokio::select! {
        ready = timer::timeout(settings.hello_timeout, handshake) => {
            ready.ok_or_else(late)?.map_err(broken)?
        }
        () = &mut stopping => return Ok(()),
    };
    let mut pings = connection.ping_pong().expect("nobody has taken it");
    let mut silence = pin!(async {
        // h2's handshake reads only the preface. A pong or a call shows that the client goes on.
        let pong = timer::timeout(ready_by - Instant::now(), pings.ping(Ping::opaque())).await;
        // While that ping is unanswered, no other can be sent to find a client that has stopped.
        if pong.is_none() && (shared.counters().calls == 0 || ping_interval.is_some()) {
            return late();
        }
        ping::silence(pings, ping_interval, settings).await
    });
    loop {
        let call = tokio::select! {
            biased;
            () = &mut stopping => {
                connection.graceful_shutdown();
                continue;
            }
            call = connection.accept() => call,
            status = &mut silence => return Err(status),
        };
        let Some((request, respond)) = call.transpose().map_err(broken)? else {
            return Ok(());
        };
        shared.count_call();
        if let Some(exchange) = Exchange::begin(&request, respond, &shared, &handlers) {
            dispatch(exchange, request);
        }
    }
}

/// What a call holds of its connection's limits for as long as its handler runs, which may be
/// longer than its stream lasts.
pub(crate) struct Charge {
    _request: Held,
    _handler: OwnedSemaphorePermit,
}

type Report = Box<dyn FnOnce(&Status) + Send>;

/// The means of answering one call.
pub(crate) struct Exchange {
    respond: SendResponse<Bytes>,
    content_type: HeaderValue,
    deadline: Option<Instant>,
    shared: Arc<Shared>,
    /// A permit for each handler that the connection may have running.
    handlers: Arc<Semaphore>,
    on_end: Option<Report>,
}

impl Exchange {
    /// Answers at once a request that no handler could take.
    fn begin(
        request: &http::Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
        shared: &Arc<Shared>,
        handlers: &Arc<Semaphore>,
    ) -> Option<Self> {
        let head = request.headers();
        let refusal = match headers::codec(head) {
            None => Some(StatusCode::UNSUPPORTED_MEDIA_TYPE),
            Some(_) if request.method() != http::Method::POST => {
                Some(StatusCode::METHOD_NOT_ALLOWED)
            }
            Some(_) => None,
        };
        if let Some(refusal) = refusal {
            let mut response = http::Response::new(());
            *response.status_mut() = refusal;
            // If this fails the client has gone.
            let _ = respond.send_response(response, true);
            return None;
        }
        let mut exchange = Self {
            respond,
            content_type: head[CONTENT_TYPE].clone(),
            deadline: None,
            shared: shared.clone(),
            handlers: handlers.clone(),
            on_end: None,
        };
        let timeout = match head.get(headers::ENCODING) {
            Some(encoding) if encoding != "identity" => Err(Status::unimplemented(
                "the server takes no compressed messages; turn compression off",
            )),
            _ => (head.get(headers::TIMEOUT).map(headers::to_timeout)).transpose(),
        };
        match timeout {
            Ok(Some(Duration::ZERO)) => {
                exchange.fail(&deadline_passed());
                None
            }
            Ok(timeout) => {
                exchange.deadline = timeout.map(|timeout| clock::after(Instant::now(), timeout));
                Some(exchange)
            }
            Err(status) => {
                exchange.fail(&status);
                None
            }
        }
    }

    /// Gives `report` the status that the call is answered with. It is dropped if there is none.
    pub(crate) fn on_end(&mut self, report: impl FnOnce(&Status) + Send + 'static) {
        self.on_end = Some(Box::new(report));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Makes the request for `method`'s handler. It waits for the message if there is only one, and
    /// then until the connection has room for the handler.
    pub(crate) async fn read(
        &mut self,
        method: &'static Method,
        request: http::Request<RecvStream>,
    ) -> Result<(Request<Body>, Charge), Status> {
        let (head, body) = request.into_parts();
        let mut held = Held::new(&self.shared);
        held.add(headers::size(&head.headers))?;
        let context = Context {
            metadata: headers::to_metadata(&head.headers),
            expiry: self.deadline.map_or(Expiry::Never, Expiry::At),
            method: Some(method),
            origin: Some(self.shared.clone()),
            ..Context::default()
        };
        let deadline = self.deadline;
        let message = if method.shape().streams_requests() {
            let next = move |mut messages: Messages| async move {
                let message = before(deadline, messages.next()).await.transpose()?;
                Some((message, messages))
            };
            let messages = Messages::read_ahead(body, &self.shared);
            Body::Many(Streaming::new(stream::unfold(messages, next)))
        } else {
            let message = before(deadline, Messages::new(body, &self.shared).at_most_one()).await?;
            let message = message.ok_or_else(|| Status::internal("the request has no message"))?;
            held.add(message.len())?;
            Body::One(message)
        };
        let charge = Charge {
            _request: held,
            _handler: before(deadline, self.room_for_handler()).await?,
        };
        Ok((Request { context, message }, charge))
    }

    /// Fails if the stream has been reset, even if there is room.
    async fn room_for_handler(&mut self) -> Result<OwnedSemaphorePermit, Status> {
        tokio::select! {
            biased;
            reason = poll_fn(|cx| self.respond.poll_reset(cx)) => Err(reset(reason)),
            permit = self.handlers.clone().acquire_owned() => Ok(permit.expect("nobody closes it")),
        }
    }

    /// Waits until the call is cancelled, times out or loses its connection.
    pub(crate) async fn interrupted(&mut self) -> Status {
        let reset = poll_fn(|cx| self.respond.poll_reset(cx)).map(|reason| Err(reset(reason)));
        let Err(status) = before::<std::convert::Infallible>(self.deadline, reset).await;
        status
    }

    /// Ends the call with no reply.
    pub(crate) fn fail(mut self, status: &Status) {
        let trailers = self.conclude(status);
        let mut response = self.response(trailers);
        let accepted = HeaderValue::from_static("identity");
        (response.headers_mut()).insert(headers::ACCEPT_ENCODING, accepted);
        // If this fails the client has gone.
        let _ = self.respond.send_response(response, true);
    }

    /// Sends the replies, drops `running`, and ends the call. If replies are still unwritten at the
    /// deadline, it resets the stream, since the status would wait behind them.
    pub(crate) async fn reply(mut self, response: Response<Body>, running: impl Send) {
        let (mut metadata, body, _) = response.into_parts();
        let trailers = matches!(body, Body::One(_)).then(|| metadata.take_trailing());
        let limit = self.shared.max_metadata;
        let head = match headers::from_metadata(&metadata, limit) {
            Ok(head) => self.response(head),
            Err(status) => return self.fail(&status),
        };
        let Ok(mut stream) = self.respond.send_response(head, false) else {
            return;
        };
        let (unwritten, written) = self.deadline.map(|_| oneshot::channel()).unzip();
        let sent = send(&mut stream, body.into_many(), &self.shared, unwritten);
        let status = match before(self.deadline, sent).await {
            Ok(()) => Status::with_metadata(Code::Ok, "", trailers.unwrap_or_default()),
            Err(status) => status,
        };
        drop(running);
        let _ = stream.send_trailers(self.conclude(&status));
        if let Some((deadline, written)) = self.deadline.zip(written) {
            let written = timer::timeout(deadline - Instant::now(), coop::unconstrained(written));
            if written.await.is_none() {
                stream.send_reset(Reason::CANCEL);
            }
        }
    }

    /// Reports the call's end, and returns its trailers.
    fn conclude(&mut self, status: &Status) -> HeaderMap {
        let (trailers, cut) = headers::from_status(status, self.shared.max_metadata);
        if let Some(report) = self.on_end.take() {
            report(cut.as_ref().unwrap_or(status));
        }
        trailers
    }

    fn response(&self, mut head: HeaderMap) -> http::Response<()> {
        head.insert(CONTENT_TYPE, self.content_type.clone());
        let mut response = http::Response::new(());
        *response.headers_mut() = head;
        response
    }
}
