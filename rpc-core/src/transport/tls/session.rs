//! TLS on a socket that never blocks and that no reactor drives.
//!
//! To its caller a session behaves as the bare socket does, so the TCP link's wake-ups need to know
//! nothing of what rustls buffers: a write counts only bytes whose records the kernel has taken,
//! and a read comes up short only when no plain text is left here.

use std::io::{self, BufRead, IoSlice, Write};

use rustix::net::{RecvFlags, SendFlags};
use socket2::Socket;

use crate::transport::{failed, peer_closed};
use crate::types::Status;

/// The most that one system call reads. Left to itself, rustls would read 4 KiB at a time.
const INBOX: usize = 64 << 10;

pub(in crate::transport) struct Session {
    tls: rustls::Connection,
    /// Bytes at the start of the caller's next write that rustls has encrypted already.
    sealed: usize,
    /// Records from the socket, of which rustls has had the first `fed` bytes.
    inbox: Vec<u8>,
    fed: usize,
    /// Why the stream has ended. It is reported after the plain text that came before.
    end: Option<Status>,
}

impl Session {
    /// Takes over from the hello, with whatever rustls has read beyond it.
    pub(in crate::transport) fn new(tls: rustls::Connection) -> Self {
        Self {
            tls,
            sealed: 0,
            inbox: Vec::with_capacity(INBOX),
            fed: 0,
            end: None,
        }
    }

    /// Writes until all has gone or the socket is full. The next write must begin with the bytes
    /// that this one did not count.
    pub(in crate::transport) fn write(
        &mut self,
        socket: &Socket,
        mut parts: &mut [IoSlice<'_>],
    ) -> io::Result<usize> {
        let mut written = 0;
        loop {
            while self.tls.wants_write() {
                match self.tls.write_tls(&mut NoSignal(socket)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(written),
                    sent => sent?,
                };
            }
            written += self.sealed;
            IoSlice::advance_slices(&mut parts, std::mem::take(&mut self.sealed));
            self.sealed = match &*parts {
                [] => return Ok(written),
                [part] => self.tls.writer().write(part)?,
                parts => self.tls.writer().write_vectored(parts)?,
            };
            if !self.tls.wants_write() {
                return Err(io::Error::other("the TLS session has ended"));
            }
        }
    }

    /// Gives `take` up to `len` bytes, in pieces with their offsets, and returns how many. It reads
    /// the socket at most once, so that a flood of records with no data cannot hold the thread.
    pub(in crate::transport) fn read(
        &mut self,
        socket: &Socket,
        len: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<usize, Status> {
        let (mut count, mut received) = (0, false);
        while count < len {
            let mut reader = self.tls.reader();
            let step = match reader.fill_buf() {
                Ok([]) => Err(peer_closed()),
                Ok(text) => {
                    let piece = text.len().min(len - count);
                    take(count, &text[..piece]);
                    reader.consume(piece);
                    count += piece;
                    continue;
                }
                Err(_) if self.end.is_some() => break,
                Err(_) if self.fed < self.inbox.len() => self.decrypt(),
                Err(_) if std::mem::replace(&mut received, true) => break,
                Err(_) => self.receive(socket),
            };
            if let Err(end) = step
                && self.end.replace(end).is_some()
            {
                break;
            }
        }
        match &self.end {
            Some(end) if count == 0 => Err(end.clone()),
            _ => Ok(count),
        }
    }

    /// Whether a read that came up short has left something that the kernel will not announce again.
    pub(in crate::transport) fn has_more(&self) -> bool {
        self.inbox.len() == self.inbox.capacity() || self.end.is_some()
    }

    fn receive(&mut self, socket: &Socket) -> Result<(), Status> {
        self.inbox.clear();
        self.fed = 0;
        let room = rustix::buffer::spare_capacity(&mut self.inbox);
        match rustix::net::recv(socket, room, RecvFlags::empty()) {
            Ok((0, _)) => Err(peer_closed()),
            Ok(_) | Err(rustix::io::Errno::WOULDBLOCK) => Ok(()),
            Err(error) => Err(failed("read from the peer")(error)),
        }
    }

    fn decrypt(&mut self) -> Result<(), Status> {
        let fed = self.tls.read_tls(&mut &self.inbox[self.fed..]);
        self.fed += fed.map_err(failed("read a TLS record"))?;
        let state = self.tls.process_new_packets();
        state.map(drop).map_err(failed("decrypt a TLS record"))
    }
}

/// Writes without raising SIGPIPE.
struct NoSignal<'a>(&'a Socket);

impl Write for NoSignal<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::NOSIGNAL.bits() as i32;
        self.0.send_vectored_with_flags(parts, flags)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
