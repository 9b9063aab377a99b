//! The messages that arrive on a stream, in the same way for both sides.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{FlowControl, RecvStream};
use http::HeaderMap;
use http_body::Frame;
use tokio::sync::mpsc;
use tonic::codec::HEADER_SIZE;

use super::{Encoded, Held, Shared, broken};
use crate::memory::Payload;
use crate::sys::lock;
use crate::types::Status;

/// What a frame that waits for its reader costs beyond its bytes.
const FRAME_OVERHEAD: usize = 64;

/// A waiting frame that is smaller than this is copied, so that it does not keep h2's buffer alive.
const SMALL_FRAME: usize = 4096;

pub(super) struct Messages {
    decoded: tonic::Streaming<Payload>,
    progress: Arc<Mutex<Progress>>,
}

/// What goes round tonic's decoder, which would take a cancelled stream for a complete one.
struct Progress {
    /// What has been read and is not yet a whole message.
    held: Held,
    failure: Option<Status>,
    trailers: Option<HeaderMap>,
}

impl Messages {
    /// Leaves the frames with h2 until they are asked for.
    pub(super) fn new(mut stream: RecvStream, shared: &Arc<Shared>) -> Self {
        let window = stream.flow_control().clone();
        Self::from_source(Source::Direct(stream), window, shared)
    }

    /// Takes the frames from h2 as they arrive, so that they count against the budget while
    /// nobody reads them. The stream's window opens only when they are read.
    pub(super) fn read_ahead(mut stream: RecvStream, shared: &Arc<Shared>) -> Self {
        let window = stream.flow_control().clone();
        let (sender, queue) = mpsc::unbounded_channel();
        tokio::spawn(forward(stream, sender, shared.clone()));
        Self::from_source(Source::Queued(queue), window, shared)
    }

    fn from_source(source: Source, window: FlowControl, shared: &Arc<Shared>) -> Self {
        let progress = Arc::new(Mutex::new(Progress {
            held: Held::new(shared),
            failure: None,
            trailers: None,
        }));
        let frames = Frames {
            source,
            window,
            progress: progress.clone(),
        };
        // On a client too: as a request, the decoder leaves the status to this module.
        let limit = Some(shared.max_message);
        let decoded = tonic::Streaming::new_request(Encoded, frames, None, limit);
        Self { decoded, progress }
    }

    /// The next message, or `None` once the peer has ended the stream. Cancel safe.
    pub(super) async fn next(&mut self) -> Result<Option<Payload>, Status> {
        let next = self.decoded.message().await;
        let mut progress = lock(&self.progress);
        let message = next.map_err(|error| match (progress.failure.take(), error.code()) {
            (Some(failure), _) => failure,
            (None, tonic::Code::OutOfRange) => Status::resource_exhausted(format!(
                "{}; raise max_message_size",
                error.message().trim_start_matches("Error, ")
            )),
            (None, _) => Status::internal(error.message()),
        })?;
        if let Some(message) = &message {
            progress.held.release(HEADER_SIZE + message.len());
        }
        Ok(message)
    }

    /// Reads to the end a stream that may hold one message.
    pub(super) async fn at_most_one(&mut self) -> Result<Option<Payload>, Status> {
        let Some(message) = self.next().await? else {
            return Ok(None);
        };
        // It counts for as long as the peer keeps the stream open.
        lock(&self.progress).held.add(message.len())?;
        match self.next().await? {
            None => Ok(Some(message)),
            Some(_) => Err(Status::internal("expected one message, found a stream")),
        }
    }

    /// The trailers of a stream that has ended.
    pub(super) fn take_trailers(&mut self) -> Option<HeaderMap> {
        lock(&self.progress).trailers.take()
    }
}

enum LinkEvent {
    /// With its charge, if it has waited in a queue.
    Data(Bytes, Option<Held>),
    /// The peer has ended the stream, with these trailers.
    End(Option<HeaderMap>),
}

fn poll_event(stream: &mut RecvStream, cx: &mut Context<'_>) -> Poll<Result<LinkEvent, Status>> {
    let event = match ready!(stream.poll_data(cx)) {
        Some(data) => data.map(|data| LinkEvent::Data(data, None)),
        None => ready!(stream.poll_trailers(cx)).map(LinkEvent::End),
    };
    Poll::Ready(event.map_err(broken))
}

/// Queues what arrives, until the stream ends, the budget is full or the reader has gone.
async fn forward(
    mut stream: RecvStream,
    queue: mpsc::UnboundedSender<Result<LinkEvent, Status>>,
    shared: Arc<Shared>,
) {
    let charge = |event| {
        let LinkEvent::Data(mut data, _) = event else {
            // A request's trailers mean nothing in gRPC.
            return Ok(LinkEvent::End(None));
        };
        let mut held = Held::new(&shared);
        held.add(data.len() + FRAME_OVERHEAD)?;
        if data.len() < SMALL_FRAME {
            data = Bytes::copy_from_slice(&data);
        }
        Ok(LinkEvent::Data(data, Some(held)))
    };
    loop {
        let event = tokio::select! {
            biased;
            event = poll_fn(|cx| poll_event(&mut stream, cx)) => event.and_then(charge),
            () = queue.closed() => return,
        };
        let more = matches!(event, Ok(LinkEvent::Data(..)));
        if queue.send(event).is_err() || !more {
            return;
        }
    }
}

enum Source {
    Direct(RecvStream),
    Queued(mpsc::UnboundedReceiver<Result<LinkEvent, Status>>),
}

struct Frames {
    source: Source,
    window: FlowControl,
    progress: Arc<Mutex<Progress>>,
}

impl Frames {
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        let stopped = || Err(Status::unavailable("the server's runtime has stopped"));
        let event = match &mut self.source {
            Source::Direct(stream) => ready!(poll_event(stream, cx)),
            Source::Queued(queue) => ready!(queue.poll_recv(cx)).unwrap_or_else(stopped),
        };
        let mut progress = lock(&self.progress);
        Poll::Ready(Ok(match event? {
            LinkEvent::Data(data, queued) => {
                // This fails only if the stream is gone, which a later poll reports.
                let _ = self.window.release_capacity(data.len());
                match queued {
                    Some(mut queued) => queued.pass(data.len(), &mut progress.held),
                    None => progress.held.add(data.len())?,
                }
                Some(data)
            }
            LinkEvent::End(trailers) => {
                progress.trailers = trailers;
                None
            }
        }))
    }
}

impl http_body::Body for Frames {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let data = ready!(self.poll_data(cx)).map_err(|failure| {
            lock(&self.progress).failure = Some(failure);
            "the stream has failed"
        });
        Poll::Ready(data.map(|data| data.map(Frame::data)).transpose())
    }
}
