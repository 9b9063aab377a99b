//! Sends messages on a stream, in the same way for both sides.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes};
use h2::SendStream;
use tokio::sync::oneshot;
use tokio::task::coop;

use super::compression::compress;
use super::{PREFIX, Shared};
use crate::memory::budget::Charge;
use crate::memory::{Body, Payload};
use crate::protocol::too_large;
use crate::types::{Compression, Status, Streaming};

/// Messages that are ready together share a frame until it is this long.
const GATHER: usize = 32 << 10;

pub(super) fn check_size(message: &Payload, shared: &Shared) -> Result<(), Status> {
    if message.len() > shared.max_message {
        return Err(too_large("message", message.len(), shared.max_message));
    }
    Ok(())
}

/// Bytes for h2 to write, which count against the budget until it has.
#[derive(Default)]
pub(super) struct Unsent {
    bytes: Bytes,
    _charge: Option<Charge>,
    _unwritten: Option<Arc<oneshot::Sender<()>>>,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// How the messages of one stream are sent.
pub(super) struct Sender<'a> {
    pub(super) shared: &'a Arc<Shared>,
    pub(super) compression: Option<Compression>,
    /// The memory that was set aside for the first of them.
    pub(super) reserved: Option<Charge>,
    /// Dropped once h2 has written or discarded all the messages.
    pub(super) unwritten: Option<Arc<oneshot::Sender<()>>>,
}

impl Sender<'_> {
    /// Sends `body` as the window allows, and stops as soon as the stream is reset. The caller ends
    /// the stream. Trailers come back as an error whose code is `Ok`.
    ///
    /// Only whole messages are handed to h2, and the first without waiting.
    pub(super) async fn send(
        mut self,
        stream: &mut SendStream<Unsent>,
        body: Body,
    ) -> Result<(), Status> {
        match body {
            Body::One(message) => {
                let mut frame = Vec::new();
                self.append(message, &mut frame)?;
                let sent = stream.send_data(self.charge(frame.into()), false);
                sent.map_err(|error| self.shared.broken(error))
            }
            // Boxed, so that the tasks of other calls have no room for it.
            Body::Many(messages) => Box::pin(self.send_many(stream, messages)).await,
        }
    }

    async fn send_many(
        &mut self,
        stream: &mut SendStream<Unsent>,
        mut messages: Streaming<Payload>,
    ) -> Result<(), Status> {
        let mut first = true;
        loop {
            let mut frame = Vec::new();
            let gathered = poll_fn(|cx| match self.gather(&mut messages, &mut frame, cx) {
                Poll::Pending => stream.poll_reset(cx).map(|why| Err(self.shared.reset(why))),
                ready => ready,
            });
            let more = gathered.await;
            // What came before an error goes out before it.
            if !frame.is_empty() {
                let unsent = self.charge(frame.into());
                if !std::mem::take(&mut first) {
                    coop::cooperative(room(stream, self.shared)).await?;
                }
                let sent = stream.send_data(unsent, false);
                sent.map_err(|error| self.shared.broken(error))?;
            }
            if !more? {
                return Ok(());
            }
        }
    }

    /// Waits for a message, appends all that are ready, and says whether more may follow.
    fn gather(
        &self,
        messages: &mut Streaming<Payload>,
        frame: &mut Vec<u8>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Status>> {
        while frame.len() < GATHER {
            match messages.poll_with_trailers(cx) {
                Poll::Ready(Some(message)) => self.append(message?, frame)?,
                Poll::Ready(None) => return Poll::Ready(Ok(false)),
                Poll::Pending if frame.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        Poll::Ready(Ok(true))
    }

    /// Appends the whole of `message` with its prefix, or nothing.
    fn append(&self, message: Payload, frame: &mut Vec<u8>) -> Result<(), Status> {
        check_size(&message, self.shared)?;
        let prefix = |flag, len: usize, frame: &mut Vec<u8>| {
            frame.reserve(PREFIX + len);
            frame.put_u8(flag);
            frame.put_u32(len as u32);
        };
        if let Some(compression) = self.compression.as_ref().filter(|it| it.is_enabled()) {
            let mut packed = Vec::new();
            compress(compression.encoding, message.clone(), &mut packed)?;
            // One that grows past the limit would be refused, where the plain one is not.
            if packed.len() <= self.shared.max_message {
                prefix(1, packed.len(), frame);
                frame.put_slice(&packed);
                return Ok(());
            }
        }
        prefix(0, message.len(), frame);
        match message.as_slice() {
            Some(bytes) => frame.put_slice(bytes),
            None => frame.put(message.into_reader()),
        }
        Ok(())
    }

    pub(super) fn charge(&mut self, bytes: Bytes) -> Unsent {
        let memory = self.shared.memory.as_ref();
        Unsent {
            _charge: memory
                .and_then(|memory| memory.charge_unsent(bytes.len(), self.reserved.take())),
            bytes,
            _unwritten: self.unwritten.clone(),
        }
    }
}

/// Waits until the peer's window and h2's buffer have room beyond what is queued.
pub(super) async fn room(stream: &mut SendStream<Unsent>, shared: &Shared) -> Result<(), Status> {
    stream.reserve_capacity(1);
    poll_fn(|cx| {
        while stream.capacity() == 0 {
            if let Poll::Ready(reason) = stream.poll_reset(cx) {
                return Poll::Ready(Err(shared.reset(reason)));
            }
            let closed = || Status::cancelled("the call's stream has closed");
            let capacity = ready!(stream.poll_capacity(cx)).ok_or_else(closed)?;
            capacity.map_err(|error| shared.broken(error))?;
        }
        Poll::Ready(Ok(()))
    })
    .await
}
