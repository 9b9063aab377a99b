//! Watches the frames that a client reads, for two things that h2 gets wrong.
//!
//! h2 leaves out, with no error, the first trailer that passes its own limit and all that follow.
//! So its limit is set far above `max_metadata_size`, and a block that could hold a single trailer
//! large enough to span the gap ends the connection. Whatever h2 then keeps of trailers that it has
//! cut is still over `max_metadata_size`, and is refused for that.
//!
//! A server that sends a client away follows its GOAWAY with a ping, and refuses the calls that come
//! after the pong. h2 would send that pong ahead of calls that it has queued. So reading pauses after
//! a GOAWAY, which makes h2 write them first.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const FRAME_HEADER: usize = 9;
const HEADERS: u8 = 1;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;

/// h2's limit on a decoded header list.
pub(super) fn for_h2(max_metadata: u32) -> u32 {
    max_metadata.saturating_mul(16)
}

/// A client's socket. It fails when the server sends a header block that is far too large.
pub(super) struct FrameWatch<S> {
    socket: S,
    limit: usize,
    /// The header of the next frame, of which `filled` bytes have come.
    header: [u8; FRAME_HEADER],
    filled: usize,
    /// What is still to come of the current frame.
    rest: usize,
    /// The encoded size of the current header block so far.
    block: usize,
    /// The next read is to pause.
    pauses: bool,
    /// What came after a GOAWAY.
    held: Bytes,
}

impl<S> FrameWatch<S> {
    pub(super) fn new(socket: S, max_metadata: u32) -> Self {
        Self {
            socket,
            // HPACK's shortest code has five bits, so a value decodes to 4/5 of h2's limit at most.
            limit: for_h2(max_metadata) as usize / 2,
            header: [0; FRAME_HEADER],
            filled: 0,
            rest: 0,
            block: 0,
            pauses: false,
            held: Bytes::new(),
        }
    }

    /// Looks at `bytes` up to the end of a GOAWAY, and returns the rest.
    fn scan<'a>(&mut self, mut bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        loop {
            let skipped = self.rest.min(bytes.len());
            self.rest -= skipped;
            bytes = &bytes[skipped..];
            if skipped > 0 && self.rest == 0 && self.header[3] == GOAWAY {
                self.pauses = true;
                return Ok(bytes);
            }
            self.filled += io::Read::read(&mut bytes, &mut self.header[self.filled..])?;
            if self.filled < FRAME_HEADER {
                return Ok(&[]);
            }
            let [high, middle, low, kind, ..] = self.header;
            self.filled = 0;
            self.rest = u32::from_be_bytes([0, high, middle, low]) as usize;
            self.block = match kind {
                HEADERS => self.rest,
                CONTINUATION => self.block + self.rest,
                _ => 0,
            };
            if self.block > self.limit {
                return Err(io::Error::other(format!(
                    "the server sent over {} bytes of metadata; raise max_metadata_size",
                    self.limit
                )));
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameWatch<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.pauses) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let start = buffer.filled().len();
        if self.held.is_empty() {
            ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        } else {
            let count = self.held.len().min(buffer.remaining());
            buffer.put_slice(&self.held[..count]);
            self.held.advance(count);
        }
        let rest = self.scan(&buffer.filled()[start..])?;
        if !rest.is_empty() {
            self.held = [rest, &self.held].concat().into();
            buffer.set_filled(buffer.filled().len() - rest.len());
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FrameWatch<S> {
    crate::transport::write_to_socket!();
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::AsyncReadExt;

    use super::*;

    #[test]
    fn reading_pauses_once_between_a_goaway_and_what_follows() {
        let (goaway, ping) = (
            [0, 0, 1, GOAWAY, 0, 0, 0, 0, 0, 5],
            [0, 0, 1, 6, 0, 0, 0, 0, 0, 9],
        );
        let bytes = [goaway, ping].concat();
        let (mut socket, mut buffer) = (FrameWatch::new(&bytes[..], 10), [0; 64]);
        for wanted in [Some(&goaway[..]), None, Some(&ping), Some(&[])] {
            let count = socket.read(&mut buffer).now_or_never();
            assert_eq!(count.map(|count| &buffer[..count.unwrap()]), wanted);
        }
    }

    #[test]
    fn only_one_blocks_frames_add_up_however_the_bytes_are_split() {
        let frame = |kind, len: u8| {
            let header = [0, 0, len, kind, 0, 0, 0, 0, 1];
            [&header[..], &vec![CONTINUATION; len.into()]].concat()
        };
        for (last, fits) in [(40, true), (41, false)] {
            let frames = [(HEADERS, 80), (0, 200), (0, 0), (HEADERS, 40)];
            let frames = frames.into_iter().chain([(CONTINUATION, last)]);
            let bytes: Vec<_> = frames.flat_map(|(kind, len)| frame(kind, len)).collect();
            for size in 1..=bytes.len() {
                let mut limit = FrameWatch::new((), 10);
                let scanned = bytes
                    .chunks(size)
                    .try_for_each(|part| limit.scan(part).map(drop));
                assert_eq!(scanned.is_ok(), fits, "{size}");
            }
        }
    }
}
