//! What a transport implements.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll};

use bytes::Bytes;

use crate::memory::Pool;
use crate::memory::budget::Account;
use crate::protocol::{Completion, OneSided, Ticket, Wire};
use crate::types::{Counters, Process, Status};

/// What [`Link::receive`] found.
#[derive(Debug)]
#[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
pub(crate) enum LinkEvent<'a> {
    /// Nothing.
    Idle,
    /// No packet yet, but the link did some work, such as moving part of a lent buffer or
    /// making ready to.
    Busy,
    /// One frame or several, whole, in memory that the peer cannot change. A packet with no
    /// frame stands for other bytes from the peer, and shows that it is alive.
    Packet(&'a [u8]),
    /// The buffer that was asked for under this token. Buffers may come in any order.
    Fetched(u64, Bytes),
    /// The one-sided work with this token has ended. It fails alone only if nothing was posted.
    Completed(u64, Result<Completion, Status>),
    /// A write with this immediate value has landed in an exposed region.
    Notified(u32),
}

/// How to tell, without the link, that it may have something to receive. A sign may be wrong either
/// way, so it only hastens a receive.
pub(crate) enum Sign {
    /// Only a receive can tell.
    None,
    Word(super::shm::Word),
    /// The socket is readable.
    Socket(Weak<socket2::Socket>),
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    Shared(Box<dyn Watch>),
}

/// The sign of a link that shares a queue with others.
pub(crate) trait Watch: Send {
    fn is_set(&self) -> bool;
}

/// Reliable, ordered, bounded packets between two processes.
///
/// One thread at a time uses a link, but it may be any thread, inside a runtime or not. No method
/// blocks. After an error the link is only dropped, which releases everything that it holds.
pub(crate) trait Link: Wire + Send {
    /// Hands everything appended so far to the transport. It is called after every round of
    /// receives too, so it is the place to return credit, and is cheap with nothing to do.
    fn flush(&mut self) -> Result<(), Status>;

    /// Whether a flush costs so little that a one-way call need not wait for others to share it.
    fn flushes_cheaply(&self) -> bool {
        false
    }

    /// Takes the next thing that has arrived. This is the call that a spinning connection repeats.
    /// The end of the link is reported only after every packet that came before it.
    fn receive(&mut self) -> Result<LinkEvent<'_>, Status>;

    /// Pauses between two empty receives, for a fraction of a microsecond at most. A link that
    /// can watch for arrivals more cheaply than by receiving does so, and returns at the first.
    fn linger(&mut self) {
        std::hint::spin_loop();
    }

    /// Brings `sign` up to date, after a round of receives. It is what this link last made it.
    fn sign(&self, _sign: &mut Sign) {}

    /// Asks for [`Link::poll_wake`] to fire when something arrives, or when room comes back after
    /// a refused append or lend. The caller then receives, retries its appends and flushes once
    /// more before it sleeps, which catches whatever came before the request took effect.
    fn arm(&mut self) -> Result<(), Status>;

    /// Says that the connection is about to spin, so wake-ups would be wasted until the next arm.
    fn disarm(&mut self) {}

    /// Ready if the link's descriptor has fired, in which case it needs arming again. Only a
    /// poller calls this, armed or not, each time the connection has been woken. It makes no system
    /// call unless the descriptor has fired.
    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Has the next receive look afresh, and report a peer that has gone even if no poller has
    /// run since.
    fn refresh(&mut self) {}

    /// Whether something that was flushed still waits for later flushes. A poller
    /// then takes over from whoever flushed, and an armed link wakes it when it can go on.
    fn is_behind(&self) -> bool {
        false
    }

    /// Whether large buffers cannot move yet, because their path is still being connected.
    fn is_connecting(&self) -> bool {
        false
    }

    /// Starts to fetch the `len` bytes that the peer lent, all to arrive under `token`. With no
    /// token the buffer is not wanted, and goes back to the peer. The ticket is the peer's word,
    /// and is not to be trusted. It is called before the next receive after the packet that held
    /// it.
    fn fetch(&mut self, _ticket: Ticket, _len: usize, _token: Option<u64>) -> Result<(), Status> {
        Err(Status::internal(
            "the peer lent a buffer on a transport that has no loans",
        ))
    }

    /// Gives a server's new link its connection's account, before any other use.
    fn set_account(&mut self, _account: Account) {}

    /// The pool whose buffers this link lends with no copy, if it has one of its own.
    fn pool(&mut self) -> Option<Pool> {
        None
    }

    /// The link's own remote memory access. Without it, regions are served in frames.
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        None
    }

    /// The peer's process, if the kernel vouches for it.
    fn process(&self) -> Option<Process> {
        None
    }

    /// What [`Peer::details`](crate::Peer::details) gives. It is asked once, of a new link.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The link's share of the connection's counters.
    fn counters(&self) -> Counters;
}

/// The two ends of the TCP socket that carries the hello.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

/// A link that is being set up. Dropping the future gives up, and frees what it holds.
pub(crate) type Joining = Pin<Box<dyn Future<Output = Result<Box<dyn Link>, Status>> + Send>>;

/// A client's first step toward a transport.
pub(crate) struct Dial {
    /// Goes to the server in the hello.
    pub(crate) request: Vec<u8>,
    /// Takes the server's [`Offer::reply`], and connects.
    pub(crate) join: Box<dyn FnOnce(Vec<u8>) -> Joining + Send>,
}

/// A server's answer to a [`Dial`], good for one connection.
pub(crate) struct Offer {
    /// Goes to the client in the hello: where to connect, and the one-time token to show there.
    pub(crate) reply: Vec<u8>,
    /// Waits for the client that has the token.
    pub(crate) join: Joining,
}
