//! A socket that is read and written directly, and known to tokio only while it is armed.
//!
//! A socket that stayed in the runtime's epoll set would wake an idle worker for every packet.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustix::net::{RecvFlags, SendFlags};
use socket2::MaybeUninitSlice;
use tokio::io::unix::AsyncFd;

use super::Bytestream;
use crate::transport::handshake::Stream;
#[cfg(feature = "tls")]
use crate::transport::tls::{self, Session};
use crate::transport::{Sign, failed, peer_closed};
use crate::types::Status;

/// Unsent bytes that the kernel may hold. More would only make small calls queue behind slices.
const NOT_SENT: u32 = 128 << 10;

pub(super) struct Socket {
    watched: Option<AsyncFd<Arc<socket2::Socket>>>,
    socket: Arc<socket2::Socket>,
    /// The last write left something over.
    full: bool,
    #[cfg(feature = "tls")]
    tls: Option<Box<Session>>,
}

impl Socket {
    pub(super) fn new(stream: Stream) -> io::Result<Self> {
        match stream {
            Stream::Plain(socket) => Self::plain(socket),
            #[cfg(feature = "tls")]
            Stream::Tls(stream) => {
                let (socket, tls) = tls::split(*stream);
                Ok(Self {
                    tls: Some(Session::new(tls).into()),
                    ..Self::plain(socket)?
                })
            }
        }
    }

    fn plain(socket: tokio::net::TcpStream) -> io::Result<Self> {
        let socket = socket2::Socket::from(socket.into_std()?);
        socket.set_tcp_notsent_lowat(NOT_SENT)?;
        Ok(Self {
            watched: None,
            socket: Arc::new(socket),
            full: false,
            #[cfg(feature = "tls")]
            tls: None,
        })
    }

    #[inline]
    fn send(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::NOSIGNAL;
        let both = &mut [IoSlice::new(first), IoSlice::new(second)];
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.write(
                &self.socket,
                &mut both[..1 + usize::from(!second.is_empty())],
            );
        }
        if second.is_empty() {
            return Ok(rustix::net::send(&self.socket, first, flags)?);
        }
        self.socket
            .send_vectored_with_flags(both, flags.bits() as i32)
    }

    #[inline]
    fn count(read: io::Result<usize>) -> Result<usize, Status> {
        match read {
            Ok(0) => Err(peer_closed()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            read => read.map_err(failed("read from the peer")),
        }
    }

    /// Whether bytes wait that the kernel has handed over already.
    fn has_unread(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.as_ref().is_some_and(|tls| tls.has_more());
        #[cfg(not(feature = "tls"))]
        false
    }
}

impl Bytestream for Socket {
    fn write(&mut self, first: &[u8], second: &[u8]) -> Result<usize, Status> {
        let written = self.send(first, second);
        let written = match written {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            written => written.map_err(failed("write to the peer"))?,
        };
        self.full = written < first.len() + second.len();
        Ok(written)
    }

    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Status> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.read(&self.socket, buffer.len(), |at, piece| {
                buffer[at..][..piece.len()].copy_from_slice(piece);
            });
        }
        let read = rustix::net::recv(&self.socket, buffer, RecvFlags::empty());
        Self::count(read.map(|(count, _)| count).map_err(io::Error::from))
    }

    fn read_both(
        &mut self,
        first: &mut Vec<u8>,
        len: usize,
        second: &mut [u8],
    ) -> Result<(usize, usize), Status> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            let append = |_, piece: &[u8]| first.extend_from_slice(piece);
            return Ok((tls.read(&self.socket, len, append)?, 0));
        }
        // SAFETY: the kernel writes only initialised bytes through this view.
        let second = unsafe { &mut *(std::ptr::from_mut(second) as *mut [MaybeUninit<u8>]) };
        let room = &mut first.spare_capacity_mut()[..len];
        let mut both = [MaybeUninitSlice::new(room), MaybeUninitSlice::new(second)];
        let read = self.socket.recv_vectored(&mut both);
        let count = Self::count(read.map(|(count, _)| count))?;
        let filled = count.min(len);
        // SAFETY: the kernel has written that many bytes at the start of the spare capacity.
        unsafe { first.set_len(first.len() + filled) };
        Ok((filled, count - filled))
    }

    #[inline]
    fn is_behind(&self) -> bool {
        false
    }

    fn sign(&self, sign: &mut Sign) {
        match self.has_unread() {
            true => *sign = Sign::None,
            false if matches!(sign, Sign::Socket(_)) => {}
            false => *sign = Sign::Socket(Arc::downgrade(&self.socket)),
        }
    }

    fn watch(&mut self) -> io::Result<()> {
        if self.watched.is_none() {
            // SAFETY: the `AsyncFd` holds the socket, so its descriptor stays open and the same.
            self.watched = Some(unsafe { AsyncFd::register(self.socket.clone()) }?);
        }
        Ok(())
    }

    fn unwatch(&mut self) {
        self.watched = None;
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>, writing: bool) -> Poll<()> {
        let Some(watched) = &self.watched else {
            return Poll::Pending;
        };
        // A writer that stopped of its own accord gets no event from the kernel.
        let mut fired = (writing && !self.full) || self.has_unread();
        let writable = (writing && self.full).then(|| watched.poll_write_ready(cx));
        for poll in [Some(watched.poll_read_ready(cx)), writable] {
            if let Some(Poll::Ready(event)) = poll {
                fired = true;
                event.into_iter().for_each(|mut event| event.clear_ready());
            }
        }
        if fired {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}
