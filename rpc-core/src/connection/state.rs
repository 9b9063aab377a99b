//! What the connection's lock guards, and the steps that move bytes between protocol and link.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::time::Timespec;

use super::tick::Timers;
use super::waiter::{Epoch, Spin, Waiter};
use crate::memory::budget::Account;
use crate::protocol::{Key, Limits, MIN_FRAME, Protocol, Side, Wire};
use crate::sys::timer::Clock;
use crate::transport::{Link, LinkEvent};
use crate::types::{Code, Counters, Peer, Status};

/// The frames after which [`State::receive`] takes in no more packets, so that they are served.
const BATCH: usize = 32;

/// The same for [`State::catch_up`], and the bytes, since small calls wait meanwhile.
const BACKLOG: usize = 16 << 10;
const BACKLOG_BYTES: usize = 256 << 10;

/// Who looks at the link next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkOwner {
    /// A poller, which has been asked to.
    Woken,
    /// A poller, when the link shows a sign.
    Poller,
    /// A poller, when the link wakes it. The link is armed.
    Parked,
    /// A lone caller, who wakes a poller if it cannot finish. The link is not armed, so the timer
    /// takes it back when calls stop.
    Caller,
}

pub(crate) struct State {
    pub(crate) protocol: Protocol,
    pub(crate) link: Box<dyn Link>,
    pub(super) owner: LinkOwner,
    /// Asks a poller for a visit.
    pub(super) waker: Option<Waker>,
    /// Waits for the connection to close.
    pub(super) driver: Option<Waker>,
    /// The last caller to yield to its runtime. The alarm wakes it too, in case it is polled by an
    /// executor that blocks that runtime's thread.
    pub(super) paused: Option<Waker>,
    /// Something was sent or received since a poller's last visit.
    pub(super) active: bool,
    pub(super) spin: Spin,
    /// How lone callers wait.
    pub(super) waiter: Waiter,
    /// Taken when the call that is now yielding began to.
    pub(super) yielded: Option<Epoch>,
    /// Calls follow each other so closely that the waiter alone makes their task yield.
    pub(super) is_dense: bool,
    /// The coarse time of the last call that found no other running.
    pub(super) last_call: Timespec,
    pub(super) timers: Timers,
    pub(super) parks: u64,
    pub(super) closed: Option<Status>,
    /// For the errors of calls to name.
    pub(super) peer: Option<Box<Peer>>,
}

impl State {
    pub(super) fn new(link: Box<dyn Link>, protocol: Protocol, spin: Spin, timers: Timers) -> Self {
        Self {
            protocol,
            link,
            owner: LinkOwner::Woken,
            waker: None,
            driver: None,
            paused: None,
            active: false,
            spin: spin.within_quota(),
            waiter: Waiter::default(),
            yielded: None,
            is_dense: false,
            last_call: Timespec::default(),
            timers,
            parks: 0,
            closed: None,
            peer: None,
        }
    }

    /// Takes in what has arrived, and says whether anything had.
    #[inline]
    pub(super) fn receive(&mut self) -> bool {
        self.receive_up_to(BATCH, false)
    }

    /// The same for a link that has been left alone for a while. It is read dry, so that the time
    /// which calls wait counts, and a cancellation overtakes its call. A link may skip a look after
    /// a short packet, and `looks_twice` makes up for that.
    pub(super) fn catch_up(&mut self, looks_twice: bool) -> bool {
        self.receive_up_to(BACKLOG, looks_twice)
    }

    #[inline]
    fn receive_up_to(&mut self, frames: usize, looks_twice: bool) -> bool {
        self.try_receive(frames, looks_twice)
            .unwrap_or_else(|status| {
                self.close(status);
                true
            })
    }

    #[inline]
    fn try_receive(&mut self, most: usize, looks_twice: bool) -> Result<bool, Status> {
        let (mut news, mut looks_again, mut taken, mut bytes) = (false, false, 0, 0);
        while taken < most && bytes < BACKLOG_BYTES {
            taken += 1;
            let event = self.link.receive();
            match event {
                Ok(LinkEvent::Idle) if std::mem::take(&mut looks_again) => continue,
                Ok(LinkEvent::Idle) => return Ok(news),
                Ok(LinkEvent::Packet(packet @ [_, ..])) => {
                    self.timers.heard = true;
                    bytes += packet.len();
                    taken += match self.protocol.receive(packet, || self.timers.clock.now())? {
                        0 => {
                            // A link may skip a look after a short packet. After a heartbeat
                            // nothing would prompt another.
                            self.link.refresh();
                            continue;
                        }
                        frames => frames - 1,
                    };
                }
                Ok(LinkEvent::Packet(_)) => {
                    // That was a stretch of a large buffer. Small calls must not wait for more.
                    self.timers.heard = true;
                    self.protocol.link_moved();
                    return Ok(true);
                }
                other => {
                    take_in(&mut self.protocol, other?);
                    bytes += BACKLOG_BYTES / BATCH;
                }
            }
            (news, looks_again) = (true, looks_twice);
            if self.protocol.has_pending_operations() {
                self.run_pending_operations()?;
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn run_pending_operations(&mut self) -> Result<(), Status> {
        while let Some((ticket, len, token)) = self.protocol.next_loan() {
            self.link.fetch(ticket, len, token)?;
        }
        self.run_commands()
    }

    /// Sends what the link has room for, and says whether a backlog moved.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        let mut moved = self.protocol.has_backlog()
            && self
                .protocol
                .transmit(&mut *self.link, || self.timers.clock.now());
        if let Err(status) = self.link.flush() {
            self.drain_and_close(status);
        }
        if self.protocol.has_waiting() {
            // What has just gone has made room.
            moved |= self.protocol.serve_waiting();
            self.timers.watch_reservations();
        }
        if self.protocol.awaits_flush() {
            self.protocol.flushed();
        }
        if self.protocol.is_draining() {
            moved |= self.close_if_spent();
        }
        moved
    }

    /// Says whether that has left a frame to send instead.
    #[cold]
    fn close_if_spent(&mut self) -> bool {
        let had_control = self.protocol.has_control();
        if self.protocol.is_spent() {
            self.close(Status::unavailable("the connection has closed"));
        }
        self.protocol.has_control() && !had_control
    }

    /// Sees to it that what was just appended goes out: now if no other call could share its
    /// packet, and otherwise when the poller has given those calls their turn.
    #[inline]
    pub(crate) fn commit(&mut self) {
        self.active = true;
        if self.protocol.calls() > 1 {
            return self.wake_driver();
        }
        self.flush_now();
    }

    /// Flushes, and leaves what does not fit to a poller.
    #[inline]
    pub(super) fn flush_now(&mut self) {
        self.flush();
        if self.protocol.has_backlog() || self.link.is_behind() || self.protocol.has_accepted() {
            self.wake_driver();
        }
    }

    /// Fails a call whose stream of requests has failed, and tells the server.
    pub(crate) fn fail(&mut self, key: Key, status: Status) {
        self.protocol.fail_sending(key, status);
        self.commit();
    }

    /// Asks the client to make its next calls elsewhere.
    pub(crate) fn ask_to_leave(&mut self) {
        self.protocol.ask_to_leave();
        self.commit();
    }

    /// Refuses new calls, and asks the client to close once it has its answers.
    pub(crate) fn go_away(&mut self) {
        self.protocol.go_away();
        self.commit();
    }

    #[inline]
    pub(super) fn wake_driver(&mut self) {
        if std::mem::replace(&mut self.owner, LinkOwner::Woken) != LinkOwner::Woken {
            self.queue_waker();
        }
    }

    #[inline(never)]
    fn queue_waker(&mut self) {
        self.protocol.woken.extend(self.waker.clone());
    }

    /// Closes after taking in what the peer sent before it went, which may hold answers or a
    /// better reason. The bound is for a peer that only pretends to have gone.
    #[cold]
    pub(super) fn drain_and_close(&mut self, reason: Status) {
        self.link.refresh();
        (0..1024).any(|_| !self.receive());
        self.close(reason);
    }

    /// Ends the connection and fails its calls. Only the first reason counts.
    #[cold]
    pub(super) fn close(&mut self, reason: Status) {
        if self.closed.is_some() {
            return;
        }
        if reason.code() != Code::Unavailable {
            self.protocol.send_close(&mut *self.link, &reason);
            // The link may be what failed.
            let _ = self.link.flush();
        }
        let counters = Counters {
            pinned_bytes: 0,
            ..self.link.counters()
        };
        self.link = Box::new(Closed(counters));
        let named = self.peer.take().map(|peer| peer.lost(reason.clone()));
        self.protocol.close(named.as_ref().unwrap_or(&reason));
        self.timers.stop();
        self.protocol.woken.extend(self.paused.take());
        self.closed = Some(reason);
        self.wake_driver();
        self.protocol.woken.extend(self.driver.take());
    }

    /// A connection as a forked child sees it: closed, and with no call.
    pub(super) fn inherited() -> Self {
        let limits = Limits {
            message: 0,
            metadata: 0,
            calls: 0,
            buffered: 0,
        };
        let protocol = Protocol::new(Side::Client, limits, Account::of_client());
        let timers = Timers::new(None, Clock::System, [Duration::ZERO; 2]);
        let link = Box::new(Closed(Counters::default()));
        let mut state = Self::new(link, protocol, Spin::Never, timers);
        state.close(Status::unavailable(
            "the connection belongs to the process that this one was forked from",
        ));
        state
    }

    pub(super) fn counters(&self) -> Counters {
        let link = self.link.counters();
        Counters {
            calls: self.protocol.calls_begun,
            parks: self.parks,
            bytes_copied: link.bytes_copied + self.protocol.bytes_copied,
            ..link
        }
    }
}

/// Passes on an arrival that is no packet.
#[inline(never)]
fn take_in(protocol: &mut Protocol, event: LinkEvent<'_>) {
    match event {
        LinkEvent::Completed(token, completion) => protocol.completed(token, completion),
        LinkEvent::Notified(immediate) => protocol.notified(immediate),
        LinkEvent::Fetched(token, buffer) => protocol.fetched(token, buffer),
        LinkEvent::Busy => protocol.link_moved(),
        LinkEvent::Idle | LinkEvent::Packet(_) => {}
    }
}

/// Stands in for a link that has been dropped, and keeps its counters.
struct Closed(Counters);

impl Wire for Closed {
    fn max_frame(&self) -> usize {
        MIN_FRAME
    }

    fn append(&mut self, _header: &[u8], _body: &[u8]) -> bool {
        false
    }
}

impl Link for Closed {
    fn flush(&mut self) -> Result<(), Status> {
        Ok(())
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        Ok(LinkEvent::Idle)
    }

    fn arm(&mut self) -> Result<(), Status> {
        Ok(())
    }

    fn poll_wake(&mut self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    fn counters(&self) -> Counters {
        self.0
    }
}
