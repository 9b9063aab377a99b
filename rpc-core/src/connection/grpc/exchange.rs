//! The server's end of one call.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context as Cx, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::{FutureExt, stream};
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::oneshot;
use tokio::task::coop;

use super::compression::{self, Accepted};
use super::receive::{Decoding, Messages};
use super::send::{Sender, Unsent};
use super::{Arrival, Shared, headers};
use crate::memory::Body;
use crate::memory::budget::{Charge, Purpose};
use crate::sys::clock;
use crate::types::deadline::before;
use crate::types::{
    Code, Compressed, Context, Expiry, Method, Response, Status, Streaming, deadline_passed,
};

/// How long memory stays set aside for a reply. A slow handler must not keep it from others.
const RESERVATION: Duration = Duration::from_secs(2);

/// What a call holds of its connection's limits for as long as its handler runs, which may be
/// longer than its stream lasts.
pub(crate) struct Running {
    shared: Arc<Shared>,
    _charges: [Option<Charge>; 2],
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.handlers.add_permits(1);
    }
}

/// A request's messages, before they are read.
pub(crate) struct Unread {
    stream: RecvStream,
    compressed: Option<Compressed>,
    /// The size of the request's headers.
    head: usize,
}

type Report = Box<dyn FnOnce(&Status) + Send>;

/// The means of answering one call.
pub(crate) struct Exchange {
    respond: SendResponse<Unsent>,
    content_type: HeaderValue,
    deadline: Option<Instant>,
    accepted: Accepted,
    /// The size of the headers or trailers that the client is sure to take.
    header_limit: u32,
    shared: Arc<Shared>,
    /// The memory that is set aside for the reply.
    reserved: Option<Charge>,
    on_end: Option<Report>,
}

impl Exchange {
    /// Answers at once a request that no handler could take.
    pub(crate) fn begin(arrival: Arrival) -> Option<(Self, http::request::Parts, Unread)> {
        if headers::codec(arrival.request.headers()).is_none() {
            arrival.refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE);
            return None;
        } else if arrival.request.method() != http::Method::POST {
            arrival.refuse(StatusCode::METHOD_NOT_ALLOWED);
            return None;
        }
        let (head, stream) = arrival.request.into_parts();
        let shared = arrival.shared;
        let peer_limit = headers::certain_limit(&head.headers, shared.peer_metadata);
        let mut exchange = Self {
            respond: arrival.respond,
            content_type: head.headers[CONTENT_TYPE].clone(),
            deadline: None,
            accepted: Accepted::by(&head.headers),
            header_limit: shared.max_metadata.min(peer_limit),
            shared,
            reserved: None,
            on_end: None,
        };
        match exchange.read_head(&head.headers) {
            Ok(compressed) => {
                let unread = Unread {
                    stream,
                    compressed,
                    head: headers::size(&head.headers),
                };
                Some((exchange, head, unread))
            }
            Err(status) => {
                exchange.fail(&status);
                None
            }
        }
    }

    fn read_head(&mut self, head: &HeaderMap) -> Result<Option<Compressed>, Status> {
        match head.get(headers::TIMEOUT).map(headers::to_timeout) {
            Some(Ok(Duration::ZERO)) => return Err(deadline_passed()),
            Some(timeout) => {
                self.deadline = Some(clock::after(self.shared.peer.clock.now(), timeout?))
            }
            None => {}
        }
        compression::announced(head).map_err(|unknown| {
            Status::unimplemented(format!(
                "the server lacks the compression \"{unknown}\"; use gzip, zstd or deflate"
            ))
        })
    }

    /// Gives `report` the status that the call is answered with. It is dropped if there is none.
    pub(crate) fn on_end(&mut self, report: impl FnOnce(&Status) + Send + 'static) {
        self.on_end = Some(Box::new(report));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The context of the call, but for its metadata and method.
    pub(crate) fn context(&self, unread: &Unread) -> Context {
        let mut context = Context {
            expiry: self.deadline.map_or(Expiry::Never, Expiry::At),
            clock: self.shared.peer.clock,
            origin: Some(self.shared.clone()),
            ..Context::default()
        };
        if let Some(compressed) = unread.compressed.clone() {
            context.extensions.insert(compressed);
        }
        context
    }

    /// Gives the messages for `method`'s handler, each of at most `limit` bytes. It waits for the
    /// message if there is only one, and then until the connection has room for the handler, and
    /// memory for a reply of `reply_size`.
    pub(crate) async fn read(
        &mut self,
        method: &Method,
        unread: Unread,
        limit: Option<usize>,
        reply_size: usize,
    ) -> Result<(Body, Running), Status> {
        let (deadline, compressed) = (self.deadline, unread.compressed);
        let decoding = Decoding { compressed, limit };
        let memory = self.shared.memory.as_ref();
        let head = memory.and_then(|memory| memory.overdraw(unread.head));
        let mut messages = Messages::new(unread.stream, decoding, &self.shared);
        let (body, charge) = if method.shape().streams_requests() {
            let clock = self.shared.peer.clock;
            let next = move |mut messages: Messages| async move {
                let message = before(clock, deadline, messages.next()).await.transpose()?;
                Some((message, messages))
            };
            messages.read_ahead();
            (
                Body::Many(Streaming::new(stream::unfold(messages, next))),
                None,
            )
        } else {
            let message = self.unless_interrupted(messages.at_most_one()).await?;
            let missing = || Status::internal("the request has no message");
            let (message, charge) = message.ok_or_else(missing)?;
            (Body::One(message), charge)
        };
        let shared = self.shared.clone();
        let permit = match shared.handlers.try_acquire() {
            Ok(permit) => permit,
            Err(_) => {
                let permit =
                    async { Ok(shared.handlers.acquire().await.expect("nobody closes it")) };
                Box::pin(self.unless_interrupted(permit)).await?
            }
        };
        if let Some(memory) = shared.memory.as_ref().filter(|_| reply_size > 0) {
            let claim = memory.claim(Purpose::Replies, reply_size, || ()).map(Ok);
            self.reserved = Box::pin(self.unless_interrupted(claim)).await?;
        }
        // A call that is over by now must start no handler.
        if let Poll::Ready(reason) = (self.respond).poll_reset(&mut Cx::from_waker(Waker::noop())) {
            return Err(shared.reset(reason));
        } else if deadline.is_some_and(|deadline| deadline <= self.shared.peer.clock.now()) {
            return Err(deadline_passed());
        }
        permit.forget();
        let _charges = [head, charge];
        Ok((body, Running { shared, _charges }))
    }

    async fn unless_interrupted<T>(
        &mut self,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::select! {
            biased;
            done = work => done,
            status = self.ended() => Err(status),
        }
    }

    /// Waits until the call is cancelled, times out or loses its connection.
    pub(crate) async fn interrupted(&mut self) -> Status {
        if self.reserved.is_some() {
            let clock = self.shared.peer.clock;
            if let Some(status) = Box::pin(clock.timeout(RESERVATION, self.ended())).await {
                return status;
            }
            self.reserved = None;
        }
        self.ended().await
    }

    async fn ended(&mut self) -> Status {
        let reset = poll_fn(|cx| self.respond.poll_reset(cx));
        let reset = reset.map(|reason| Err(self.shared.reset(reason)));
        let Err(status) =
            before::<std::convert::Infallible>(self.shared.peer.clock, self.deadline, reset).await;
        status
    }

    /// Ends the call with no reply.
    pub(crate) fn fail(mut self, status: &Status) {
        let mut trailers = self.conclude(status);
        trailers.insert(headers::ACCEPT_ENCODING, compression::ACCEPTED);
        let response = self.response(trailers);
        // If this fails the client has gone.
        let _ = self.respond.send_response(response, true);
    }

    /// Sends the replies, drops `running`, and ends the call. If replies are still unwritten at the
    /// deadline, it resets the stream, since the status would wait behind them.
    pub(crate) async fn reply(mut self, response: Response<Body>, running: impl Send) {
        let (mut metadata, body, extensions) = response.into_parts();
        let trailers = matches!(body, Body::One(_)).then(|| metadata.take_trailing());
        let mut head = match headers::from_metadata(&metadata, self.header_limit) {
            Ok(head) => head,
            Err(status) => return self.fail(&status),
        };
        let compression = self.shared.compression(&extensions);
        let compression = compression.filter(|it| self.accepted.has(it.encoding));
        headers::announce(compression.as_ref(), &mut head);
        let head = self.response(head);
        let Ok(mut stream) = self.respond.send_response(head, false) else {
            return;
        };
        let (unwritten, written) = self.deadline.map(|_| oneshot::channel()).unzip();
        let sender = Sender {
            shared: &self.shared,
            compression,
            reserved: self.reserved.take(),
            unwritten: unwritten.map(Arc::new),
        };
        let status = match before(
            self.shared.peer.clock,
            self.deadline,
            sender.send(&mut stream, body),
        )
        .await
        {
            Ok(()) => Status::with_metadata(Code::Ok, "", trailers.unwrap_or_default()),
            Err(status) => status,
        };
        drop(running);
        let _ = stream.send_trailers(self.conclude(&status));
        if let Some((deadline, written)) = self.deadline.zip(written) {
            let written = self.shared.peer.clock.timeout(
                deadline - self.shared.peer.clock.now(),
                coop::unconstrained(written),
            );
            if written.await.is_none() {
                stream.send_reset(Reason::CANCEL);
            }
        }
    }

    /// Reports the call's end, and returns its trailers.
    fn conclude(&mut self, status: &Status) -> HeaderMap {
        let (trailers, cut) = headers::from_status(status, self.header_limit);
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
