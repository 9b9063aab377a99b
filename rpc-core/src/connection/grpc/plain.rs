//! HTTP/2 requests that are not calls.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE};
use http_body::{Body as _, Frame};
use tonic::body::Body;

use super::Arrival;
use super::send::{Sender, Unsent, room};
use crate::types::Status;

impl Arrival {
    /// Sends what `answer` makes of the request. A reset of the stream drops its future.
    pub(crate) async fn answer<F: Future<Output = http::Response<Body>>>(
        mut self,
        answer: impl FnOnce(http::Request<Body>) -> F,
    ) {
        let is_head = self.request.method() == http::Method::HEAD;
        let response = tokio::select! {
            biased;
            _ = poll_fn(|cx| self.respond.poll_reset(cx)) => return,
            response = answer(self.request.map(|stream| Body::new(Frames(stream)))) => response,
        };
        let (mut head, body) = response.into_parts();
        // HTTP/2 forbids these.
        let of_http1 = [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE];
        let of_http1 = of_http1.iter().map(|name| name.as_str());
        for name in of_http1.chain(["keep-alive", "proxy-connection"]) {
            head.headers.remove(name);
        }
        if let Some(len) = body.size_hint().exact().filter(|len| *len > 0) {
            head.headers.entry(CONTENT_LENGTH).or_insert(len.into());
        }
        let (head, is_empty) = (http::Response::from_parts(head, ()), body.is_end_stream());
        let Ok(mut stream) = self.respond.send_response(head, is_empty || is_head) else {
            return;
        };
        let sender = Sender {
            shared: &self.shared,
            compression: None,
            reserved: None,
            unwritten: None,
        };
        if !is_empty && !is_head && send(&mut stream, body, sender).await.is_err() {
            stream.send_reset(Reason::INTERNAL_ERROR);
        }
    }
}

async fn send(
    stream: &mut SendStream<Unsent>,
    mut body: Body,
    mut sender: Sender<'_>,
) -> Result<(), Status> {
    let shared = sender.shared;
    loop {
        let frame = tokio::select! {
            biased;
            reason = poll_fn(|cx| stream.poll_reset(cx)) => return Err(shared.reset(reason)),
            frame = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)) => frame.transpose()?,
        };
        let end = match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                tokio::task::coop::cooperative(room(stream, shared)).await?;
                let sent = stream.send_data(sender.charge(data), false);
                sent.map_err(|error| shared.broken(error))?;
                continue;
            }
            Some(Err(frame)) => stream.send_trailers(frame.into_trailers().unwrap_or_default()),
            None => stream.send_data(Unsent::default(), true),
        };
        return end.map_err(|error| shared.broken(error));
    }
}

/// A request's body, whose window opens as it is read.
struct Frames(RecvStream);

impl http_body::Body for Frames {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if let Some(data) = ready!(self.0.poll_data(cx)?) {
            // This fails only if the stream is gone, which a later poll reports.
            let _ = self.0.flow_control().release_capacity(data.len());
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let trailers = ready!(self.0.poll_trailers(cx)?);
        Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}
