//! The TCP transport: length-prefixed records on the hello's own socket.
//!
//! A record is a packet, or a slice of a lent buffer. Slices are written straight from the buffer
//! and read straight into their final place, and packets pass between them.

mod pipe;
mod reader;
mod socket;
mod writer;

use std::task::{Context, Poll};

use bytes::Bytes;
pub(crate) use pipe::Pump;
pub(super) use pipe::pipe;
use reader::Reader;
use socket::Socket;
use writer::Writer;

use super::{Link, LinkEvent, Sign, failed};
use crate::protocol::{Lend, Ticket, Wire};
use crate::types::{Counters, Status};

/// A record starts with its length, as a little-endian `u32`.
const PREFIX: usize = 4;
/// Set in the length of a slice, which the number of its loan then follows as another `u32`.
const SLICE: u32 = 1 << 31;
const MAX_PACKET: usize = 16 << 10;

/// Below this, copying a buffer into packets costs less than the system calls of a loan.
const LEND_THRESHOLD: usize = 16 << 10;

/// What carries the records. No method waits. Those with a body are for one that a poller watches.
trait Bytestream: Send {
    /// Writes as much of `first` and then `second` as fits. The next write must begin with the rest.
    fn write(&mut self, first: &[u8], second: &[u8]) -> Result<usize, Status>;

    /// Reads into `buffer`, and returns 0 if nothing has arrived.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Status>;

    /// Appends up to `len` bytes to `first`, which has the capacity, and may read on into `second`.
    /// Returns how many bytes each got.
    fn read_both(
        &mut self,
        first: &mut Vec<u8>,
        len: usize,
        second: &mut [u8],
    ) -> Result<(usize, usize), Status>;

    /// Whether bytes that it has taken still need the connection's task.
    fn is_behind(&self) -> bool;

    /// As [`Link::sign`], while the reader has no unread bytes.
    fn sign(&self, _sign: &mut Sign) {}

    fn watch(&mut self) -> std::io::Result<()> {
        Ok(())
    }

    fn unwatch(&mut self) {}

    /// Ready if there may be something to read or, when `writing`, room to write.
    fn poll_wake(&mut self, _cx: &mut Context<'_>, _writing: bool) -> Poll<()> {
        Poll::Pending
    }
}

struct TcpLink<S> {
    socket: S,
    reader: Reader,
    writer: Writer,
}

impl<S> TcpLink<S> {
    fn new(socket: S) -> Self {
        Self {
            socket,
            reader: Reader::default(),
            writer: Writer::default(),
        }
    }
}

pub(super) fn link(stream: super::handshake::Stream) -> Result<Box<dyn Link>, Status> {
    let socket = Socket::new(stream).map_err(failed("set up the socket"))?;
    Ok(Box::new(TcpLink::new(socket)))
}

impl<S: Bytestream> Wire for TcpLink<S> {
    fn max_frame(&self) -> usize {
        MAX_PACKET
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let appended = self.writer.append(header, body);
        if self.writer.has_a_batch() {
            // A socket that has failed fails the next flush too.
            let _ = self.flush();
        }
        appended
    }

    fn lend_threshold(&self) -> usize {
        LEND_THRESHOLD
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        self.writer.lend(buffer)
    }
}

impl<S: Bytestream> Link for TcpLink<S> {
    fn flush(&mut self) -> Result<(), Status> {
        self.writer.flush(&mut self.socket)
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        if self.writer.take_progress() {
            return Ok(LinkEvent::Busy);
        }
        self.reader.receive(&mut self.socket)
    }

    fn sign(&self, sign: &mut Sign) {
        match self.reader.has_unread() {
            true => *sign = Sign::None,
            false => self.socket.sign(sign),
        }
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.socket.watch().map_err(failed("watch the socket"))
    }

    fn disarm(&mut self) {
        self.socket.unwatch();
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let wake = self.socket.poll_wake(cx, self.writer.is_behind());
        // A flush that made room must be followed by the appends that were waiting for it.
        if !self.writer.take_progress() && wake.is_pending() {
            return Poll::Pending;
        }
        self.refresh();
        Poll::Ready(())
    }

    fn refresh(&mut self) {
        self.reader.drained = false;
    }

    fn is_behind(&self) -> bool {
        self.writer.is_behind() || self.socket.is_behind()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        self.reader.expect(ticket[0] as u32, len, token)
    }

    fn counters(&self) -> Counters {
        Counters {
            bytes_copied: self.writer.counters.bytes_copied + self.reader.bytes_copied,
            ..self.writer.counters
        }
    }
}
