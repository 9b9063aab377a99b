//! The messages that arrive on a stream, in the same way for both sides.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{FlowControl, RecvStream};
use http::HeaderMap;
use tokio::sync::mpsc;

use super::compression::decompress;
use super::memory::Unclaimed;
use super::{PREFIX, Shared};
use crate::memory::Payload;
use crate::memory::budget::{Charge, Purpose};
use crate::types::{Compressed, CompressionEncoding, Status};

/// Less than this is copied out of a frame, so that it does not keep h2's buffer alive.
const SMALL: usize = 4096;

/// The room that a message gets at first. It then grows with what arrives, not what is announced.
const FIRST_ROOM: usize = 256 << 10;

/// How many times larger a message is taken to become, at each try at decompressing it.
const EXPANSION: usize = 16;

/// How the messages of one stream are to be read.
pub(super) struct Decoding {
    pub(super) compressed: Option<Compressed>,
    /// The `max_decoding_message_size` of the stub or service.
    pub(super) limit: Option<usize>,
}

/// A message, and the memory that it has on a server.
pub(super) type Charged = (Payload, Option<Charge>);

/// After an error or a dropped future, it is only dropped.
pub(super) struct Messages {
    source: Source,
    decoding: Decoding,
    /// The unread rest of the last frame.
    frame: Bytes,
    trailers: Option<Box<HeaderMap>>,
    shared: Arc<Shared>,
}

enum Source {
    Direct(RecvStream),
    Queued(mpsc::UnboundedReceiver<Result<Event, Status>>, FlowControl),
    Ended,
}

enum Event {
    /// With its charge, if it has waited in a queue.
    Data(Bytes, Option<Box<Unclaimed>>),
    /// The peer has ended the stream, with these trailers.
    End(Option<Box<HeaderMap>>),
}

impl Source {
    /// Takes the frames from h2 as they arrive, so that they count against the budget while
    /// nobody reads them. The stream's window opens only when they are read.
    fn read_ahead(&mut self, shared: &Arc<Shared>) {
        *self = match std::mem::replace(self, Self::Ended) {
            Self::Direct(mut stream) => {
                let window = stream.flow_control().clone();
                let (sender, queue) = mpsc::unbounded_channel();
                tokio::spawn(forward(stream, sender, shared.clone()));
                Self::Queued(queue, window)
            }
            other => other,
        };
    }
}

impl Messages {
    /// Leaves the frames with h2 until they are asked for.
    pub(super) fn new(stream: RecvStream, decoding: Decoding, shared: &Arc<Shared>) -> Self {
        Self {
            source: Source::Direct(stream),
            decoding,
            frame: Bytes::new(),
            trailers: None,
            shared: shared.clone(),
        }
    }

    /// For a stream that its handler may leave unread.
    pub(super) fn read_ahead(&mut self) {
        self.source.read_ahead(&self.shared);
    }

    /// The next message, or `None` once the peer has ended the stream.
    pub(super) async fn next(&mut self) -> Result<Option<Payload>, Status> {
        Ok(self.next_charged().await?.map(|(message, _)| message))
    }

    /// Reads to the end a stream that may hold one message.
    pub(super) async fn at_most_one(&mut self) -> Result<Option<Charged>, Status> {
        let message = self.next_charged().await?;
        let has_memory = matches!(message, Some((_, Some(_))));
        match self.fill(has_memory).await? {
            false => Ok(message),
            true => Err(Status::internal("expected one message, found a stream")),
        }
    }

    /// The trailers of a stream that has ended.
    pub(super) fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.trailers.take().map(|boxed| *boxed)
    }

    async fn next_charged(&mut self) -> Result<Option<Charged>, Status> {
        if !self.fill(false).await? {
            return Ok(None);
        }
        let prefix = self.take(PREFIX, false).await?;
        let (flag, len) = (prefix[0], (&prefix[1..]).get_u32() as usize);
        if len > self.limit() {
            return Err(self.over_limit(format_args!("of {len} bytes")));
        }
        let compressed = self.decoding.compressed.as_ref();
        compressed.inspect(|compressed| compressed.0.set_enabled(flag == 1));
        match (flag, compressed.map(Compressed::encoding)) {
            (0, _) => {}
            (1, Some(encoding)) => return Box::pin(self.unpack(encoding, len)).await.map(Some),
            _ => {
                return Err(Status::internal(format!(
                    "a message has the flag {flag}, which its grpc-encoding does not allow"
                )));
            }
        }
        let charge = self.claim(len).await;
        let message = match self.take(len, charge.is_some()).await? {
            small if len < SMALL => Payload::copy_from_slice(&small),
            large => Payload::join([large]),
        };
        Ok(Some((message, charge)))
    }

    /// Reads a compressed message of `len` bytes. It never grows past the memory that it has.
    async fn unpack(
        &mut self,
        encoding: CompressionEncoding,
        len: usize,
    ) -> Result<Charged, Status> {
        let limit = self.limit();
        let larger = |size: usize| size.max(SMALL).saturating_mul(EXPANSION).min(limit);
        let mut room = larger(len);
        let mut charge = self.claim(len + room).await;
        let packed = self.take(len, charge.is_some()).await?;
        loop {
            if let Some(plain) = decompress(encoding, &packed, room)? {
                charge
                    .iter_mut()
                    .for_each(|it| it.release(len + room - plain.len()));
                return Ok((Payload::join([plain.into()]), charge));
            } else if room == limit {
                return Err(self.over_limit("that was being decompressed"));
            }
            // A claim that waited while it held another could wait for itself.
            let memory = self.shared.memory.as_ref();
            let _kept = memory.map(|memory| memory.keep(len)).transpose()?;
            drop(charge);
            room = larger(room);
            charge = self.claim(len + room).await;
        }
    }

    /// Waits until the server has memory for `bytes`.
    async fn claim(&mut self, bytes: usize) -> Option<Charge> {
        let waiting = || self.source.read_ahead(&self.shared);
        let memory = self.shared.memory.as_ref()?;
        memory.claim(Purpose::Requests, bytes, waiting).await
    }

    /// The next `len` bytes.
    async fn take(&mut self, len: usize, has_memory: bool) -> Result<Bytes, Status> {
        if len <= self.frame.len() {
            return Ok(self.frame.split_to(len));
        }
        let shared = self.shared.clone();
        let Some(memory) = shared.memory.as_ref().filter(|_| has_memory) else {
            return self.gather(len, false).await;
        };
        let watched = async {
            tokio::select! {
                biased;
                bytes = self.gather(len, true) => bytes,
                status = memory.trickled(shared.peer.clock) => Err(status),
            }
        };
        Box::pin(watched).await
    }

    /// The same, from several frames.
    async fn gather(&mut self, len: usize, has_memory: bool) -> Result<Bytes, Status> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            if !self.fill(has_memory).await? {
                return Err(Status::internal("the stream ended inside a message"));
            }
            let lacking = len - bytes.len();
            let piece = self.frame.split_to(lacking.min(self.frame.len()));
            if bytes.capacity() - bytes.len() < piece.len() {
                let room = FIRST_ROOM.max(3 * bytes.len()).max(piece.len());
                bytes.reserve_exact(room.min(lacking));
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }

    /// Waits for unread bytes, and says whether there are any. A peer whose message `has_memory`
    /// must not take long.
    async fn fill(&mut self, has_memory: bool) -> Result<bool, Status> {
        let watched = has_memory.then(|| self.shared.clone());
        let (clock, mut stalled) = (self.shared.peer.clock, None);
        poll_fn(|cx| {
            let filled = self.poll_fill(cx);
            match watched.as_ref().and_then(|shared| shared.memory.as_ref()) {
                Some(memory) if filled.is_pending() => {
                    let stalled = stalled.get_or_insert_with(|| Box::pin(memory.stalled(clock)));
                    stalled.as_mut().poll(cx).map(Err)
                }
                _ => filled,
            }
        })
        .await
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Status>> {
        let stopped = || Err(Status::unavailable("the server's runtime has stopped"));
        while self.frame.is_empty() {
            let (event, window) = match &mut self.source {
                Source::Direct(stream) => (
                    ready!(poll_event(stream, &self.shared, cx)),
                    stream.flow_control(),
                ),
                Source::Queued(queue, window) => {
                    (ready!(queue.poll_recv(cx)).unwrap_or_else(stopped), window)
                }
                Source::Ended => return Poll::Ready(Ok(false)),
            };
            match event? {
                Event::Data(data, _unclaimed) => {
                    // This fails only if the stream is gone, which a later poll reports.
                    let _ = window.release_capacity(data.len());
                    self.frame = data;
                }
                Event::End(trailers) => (self.source, self.trailers) = (Source::Ended, trailers),
            }
        }
        Poll::Ready(Ok(true))
    }

    fn limit(&self) -> usize {
        let all = self.shared.max_message;
        self.decoding.limit.map_or(all, |own| own.min(all))
    }

    fn over_limit(&self, which: impl std::fmt::Display) -> Status {
        let limit = self.limit();
        let setting = match limit < self.shared.max_message {
            true => "max_decoding_message_size",
            false => "max_message_size",
        };
        Status::resource_exhausted(format!(
            "a message {which} is over the limit of {limit} bytes; raise {setting}"
        ))
    }
}

fn poll_event(
    stream: &mut RecvStream,
    shared: &Shared,
    cx: &mut Context<'_>,
) -> Poll<Result<Event, Status>> {
    let event = match ready!(stream.poll_data(cx)) {
        Some(data) => data.map(|data| Event::Data(data, None)),
        None => ready!(stream.poll_trailers(cx)).map(|end| Event::End(end.map(Box::new))),
    };
    Poll::Ready(event.map_err(|error| shared.broken(error)))
}

/// Queues what arrives, until the stream ends, the budget is full or the reader has gone.
async fn forward(
    mut stream: RecvStream,
    queue: mpsc::UnboundedSender<Result<Event, Status>>,
    shared: Arc<Shared>,
) {
    let charge = |event| {
        let Event::Data(mut data, _) = event else {
            // A request's trailers mean nothing in gRPC.
            return Ok(Event::End(None));
        };
        let kept = shared.memory.as_ref().map(|memory| memory.keep(data.len()));
        if data.len() < SMALL {
            data = Bytes::copy_from_slice(&data);
        }
        Ok(Event::Data(data, kept.transpose()?.map(Box::new)))
    };
    loop {
        let event = tokio::select! {
            biased;
            event = poll_fn(|cx| poll_event(&mut stream, &shared, cx)) => event.and_then(charge),
            () = queue.closed() => return,
        };
        let more = matches!(event, Ok(Event::Data(..)));
        if queue.send(event).is_err() || !more {
            return;
        }
    }
}
