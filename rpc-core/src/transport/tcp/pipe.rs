//! TCP's records on any stream.
//!
//! The stream may be the user's code, which must not run under a connection's lock or outside its
//! runtime. So the link only fills and empties two buffers, and the connection's task pumps those.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{Bytestream, TcpLink};
use crate::sys::lock;
use crate::transport::{Duplex, Link, failed, peer_closed};
use crate::types::Status;

/// The most that waits in each direction.
const CAPACITY: usize = 64 << 10;

#[derive(Default)]
struct Buffers {
    incoming: BytesMut,
    outgoing: BytesMut,
    /// Why nothing follows `incoming`.
    end: Option<Status>,
}

#[derive(Clone, Default)]
struct Pipe(Arc<Mutex<Buffers>>);

pub(in crate::transport) fn pipe(stream: Box<dyn Duplex>) -> (Box<dyn Link>, Pump) {
    let pipe = Pipe::default();
    let pump = Pump {
        stream,
        pipe: pipe.clone(),
        writing: BytesMut::new(),
        is_flushed: true,
    };
    (Box::new(TcpLink::new(pipe)), pump)
}

impl Bytestream for Pipe {
    fn write(&mut self, first: &[u8], second: &[u8]) -> Result<usize, Status> {
        let outgoing = &mut lock(&self.0).outgoing;
        let before = outgoing.len();
        for part in [first, second] {
            outgoing.extend_from_slice(&part[..part.len().min(CAPACITY - outgoing.len())]);
        }
        Ok(outgoing.len() - before)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Status> {
        self.take(buffer.len(), |bytes| {
            buffer[..bytes.len()].copy_from_slice(bytes)
        })
    }

    fn read_both(
        &mut self,
        first: &mut Vec<u8>,
        len: usize,
        _second: &mut [u8],
    ) -> Result<(usize, usize), Status> {
        Ok((self.take(len, |bytes| first.extend_from_slice(bytes))?, 0))
    }

    fn is_behind(&self) -> bool {
        !lock(&self.0).outgoing.is_empty()
    }
}

impl Pipe {
    /// Gives `copy` up to `len` bytes, and returns how many.
    fn take(&self, len: usize, copy: impl FnOnce(&[u8])) -> Result<usize, Status> {
        let Buffers { incoming, end, .. } = &mut *lock(&self.0);
        if let Some(end) = end.as_ref().filter(|_| incoming.is_empty()) {
            return Err(end.clone());
        }
        let count = len.min(incoming.len());
        copy(&incoming[..count]);
        incoming.advance(count);
        Ok(count)
    }
}

/// Moves bytes between a link's buffers and its stream.
pub(crate) struct Pump {
    stream: Box<dyn Duplex>,
    pipe: Pipe,
    /// What has left the link's buffer, and is not yet in the stream.
    writing: BytesMut,
    is_flushed: bool,
}

impl Pump {
    /// Says whether the link has something new to do. If not, the stream will wake `cx`.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        let mut made_room = false;
        let written = self.poll_write(&mut made_room, cx);
        let mut scratch = [const { std::mem::MaybeUninit::uninit() }; 16 << 10];
        let mut scratch = ReadBuf::uninit(&mut scratch);
        let buffers = lock(&self.pipe.0);
        if buffers.end.is_some() || buffers.incoming.len() >= CAPACITY {
            return true;
        }
        drop(buffers);
        let read = Pin::new(&mut self.stream).poll_read(cx, &mut scratch);
        let mut buffers = lock(&self.pipe.0);
        buffers.incoming.extend_from_slice(scratch.filled());
        // What the peer sent before it went counts for more than a failure to write.
        buffers.end = match (read, written) {
            (Poll::Ready(Ok(())), _) => scratch.filled().is_empty().then(peer_closed),
            (Poll::Ready(Err(error)), _) => Some(failed("read from the peer")(error)),
            (_, Poll::Ready(Err(error))) => Some(failed("write to the peer")(error)),
            _ => return made_room,
        };
        true
    }

    /// Ready once all that the link had is flushed.
    fn poll_write(&mut self, made_room: &mut bool, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.writing.is_empty() {
                self.is_flushed = false;
                match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.writing))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.writing.advance(count),
                }
            }
            std::mem::swap(&mut self.writing, &mut lock(&self.pipe.0).outgoing);
            if self.writing.is_empty() {
                break;
            }
            *made_room = true;
        }
        if !self.is_flushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what a link has left behind, and closes the stream.
    pub(crate) async fn finish(&mut self) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_write(&mut false, cx)).await?;
        self.stream.shutdown().await
    }
}
