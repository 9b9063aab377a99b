//! The link's Unix socket. It carries wake-ups and descriptors, and ends when the peer does.
//!
//! Every message is one byte, which is a wake-up unless descriptors come with it. After [`SLAB`] they
//! are a slab that is on offer and, until the peer has it, the end of a pipe to keep while it holds
//! any loan. After [`REGION`] there is the file of a region.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::transport::peer_closed;
use crate::types::{Process, Status};

const SEND: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

const SLAB: u8 = 0;
const REGION: u8 = 1;

/// The files of regions that are kept until their announcements come. Further ones are not mapped.
const MAX_FILES: usize = 64;

/// The bytes that one read takes.
const RINGS: usize = 64;

/// More reads than this never lie ahead of a descriptor, since the socket holds only so much.
const MAX_READS: usize = 4096;

pub(super) fn send_fd(socket: &UnixStream, fd: BorrowedFd<'_>) -> io::Result<()> {
    send_fds(socket, SLAB, &[fd])
}

fn send_fds(socket: &UnixStream, kind: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[kind])], &mut control, SEND)?;
    Ok(())
}

pub(super) struct Received {
    len: usize,
    pub(super) fd: Option<OwnedFd>,
    second: Option<OwnedFd>,
    /// The kernel dropped a descriptor.
    lost: bool,
}

/// Reads once, and no further than the first message with descriptors.
pub(super) fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<Received> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let message = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let fds = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    let mut fds = fds.flatten().collect::<Vec<_>>().into_iter();
    Ok(Received {
        len: message.bytes,
        fd: fds.next(),
        second: fds.next(),
        lost: message.flags.contains(ReturnFlags::CTRUNC),
    })
}

pub(super) struct Doorbell {
    socket: UnixStream,
    /// Why nothing more will come.
    pub(super) ended: Option<Status>,
    /// The socket was read behind the task's back, which may have taken its wake-up.
    pub(super) missed: bool,
    passed: Passed,
    regions_sent: u64,
}

/// What the peer has passed, less any descriptor that this process had no room for.
#[derive(Default)]
struct Passed {
    /// Its latest offer of a slab.
    offer: Option<Vec<OwnedFd>>,
    /// The files of regions, each with its number, and the last number. They count from 1.
    files: VecDeque<(u64, OwnedFd)>,
    regions: u64,
    /// The peer is trusted, so its files are worth keeping.
    keeps_files: bool,
}

impl Passed {
    /// Reads once, and says whether that emptied the socket.
    fn read(&mut self, socket: &UnixStream) -> Result<bool, Status> {
        let mut bytes = [0; RINGS];
        let received = match receive(socket, &mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            Ok(received) if received.len > 0 => received,
            _ => return Err(peer_closed()),
        };
        if received.fd.is_none() && !received.lost {
            return Ok(received.len < RINGS);
        }
        if bytes[received.len - 1] == REGION {
            self.regions += 1;
            let is_kept = self.keeps_files && self.files.len() < MAX_FILES;
            (self.files).extend(
                received
                    .fd
                    .filter(|_| is_kept)
                    .map(|file| (self.regions, file)),
            );
        } else {
            self.offer = Some(received.fd.into_iter().chain(received.second).collect());
        }
        Ok(false)
    }
}

impl Doorbell {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            ended: None,
            missed: false,
            passed: Passed::default(),
            regions_sent: 0,
        }
    }

    /// Has the files of the peer's regions kept from now on.
    pub(super) fn trust(&mut self) {
        self.passed.keeps_files = true;
    }

    pub(super) fn is_trusted(&self) -> bool {
        self.passed.keeps_files
    }

    pub(super) fn ring(&self) {
        // A full socket has rung already, and a closed one is found when it is read.
        let _ = rustix::net::send(&self.socket, &[0], SEND);
    }

    pub(super) fn pass(&self, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        send_fds(&self.socket, SLAB, fds)
    }

    /// Passes the file of a region, and returns its number.
    pub(super) fn pass_region(&mut self, file: BorrowedFd<'_>) -> io::Result<u64> {
        send_fds(&self.socket, REGION, &[file])?;
        self.regions_sent += 1;
        Ok(self.regions_sent)
    }

    /// The descriptors of the offer that the peer has just made, as far as they have come.
    pub(super) fn take_passed(&mut self) -> Vec<OwnedFd> {
        self.read_until(|passed| passed.offer.is_some());
        self.passed.offer.take().unwrap_or_default()
    }

    /// The file of the region that the peer has just announced.
    pub(super) fn take_region(&mut self, number: u64) -> Option<OwnedFd> {
        self.read_until(|passed| passed.regions >= number);
        let files = &mut self.passed.files;
        let earlier = files.drain(..files.partition_point(|(known, _)| *known <= number));
        earlier
            .filter(|(known, _)| *known == number)
            .map(|(_, file)| file)
            .next()
    }

    fn read_until(&mut self, has_come: impl Fn(&Passed) -> bool) {
        for _ in 0..MAX_READS {
            if has_come(&self.passed) {
                break;
            }
            self.missed = true;
            if !matches!(self.passed.read(&self.socket), Ok(false)) {
                break;
            }
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let readable = self.socket.poll_read_ready(cx);
        if std::mem::take(&mut self.missed) && readable.is_pending() {
            return Poll::Ready(());
        }
        if ready!(readable).is_err() {
            self.ended.get_or_insert_with(peer_closed);
        }
        if self.ended.is_none() {
            // `WouldBlock` tells tokio that the socket is empty, which saves a read that says so.
            let _ = self.socket.try_io(Interest::READABLE, || {
                match self.passed.read(&self.socket) {
                    Ok(true) => return Err(ErrorKind::WouldBlock.into()),
                    Ok(false) => {}
                    Err(status) => self.ended = Some(status),
                }
                Ok(())
            });
        }
        Poll::Ready(())
    }

    /// Looks for the socket's end, and takes nothing from it.
    pub(super) fn refresh(&mut self) {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        let gone = match rustix::net::recv(&self.socket, &mut [0], flags) {
            Ok((count, _)) => count == 0,
            Err(error) => error.kind() == ErrorKind::ConnectionReset,
        };
        if gone {
            self.ended.get_or_insert_with(peer_closed);
        }
    }

    pub(super) fn process(&self) -> Option<Process> {
        let credentials = self.socket.peer_cred().ok()?;
        Some(Process {
            uid: credentials.uid(),
            gid: credentials.gid(),
            pid: credentials.pid().filter(|pid| *pid > 0),
        })
    }

    /// Whether the peer is known to have this process's user and PID namespace.
    pub(super) fn peer_is_kin(&self) -> bool {
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/pid")).ok();
        let kin = |peer: Process| {
            let same_user = peer.uid == rustix::process::geteuid().as_raw();
            Some(same_user && namespace(&peer.pid?.to_string())? == namespace("self")?)
        };
        self.process().and_then(kin) == Some(true)
    }
}
