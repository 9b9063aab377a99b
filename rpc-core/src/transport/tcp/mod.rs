//! The TCP transport: length-prefixed records on the hello's own socket.
//!
//! A record is a packet, or a slice of a lent buffer. Slices are written straight from the buffer
//! and read straight into their final place, and packets pass between them.

mod reader;
mod socket;
mod writer;

use std::task::{Context, Poll};

use bytes::Bytes;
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

struct TcpLink {
    socket: Socket,
    reader: Reader,
    writer: Writer,
}

pub(super) fn link(stream: super::handshake::Stream) -> Result<Box<dyn Link>, Status> {
    Ok(Box::new(TcpLink {
        socket: Socket::new(stream).map_err(failed("set up the socket"))?,
        reader: Reader::default(),
        writer: Writer::default(),
    }))
}

impl Wire for TcpLink {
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

impl Link for TcpLink {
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
        match self.reader.has_unread() || self.socket.has_unread() {
            true => *sign = Sign::None,
            false if matches!(sign, Sign::Socket(_)) => {}
            false => *sign = Sign::Socket(self.socket.share()),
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
        self.writer.is_behind()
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
