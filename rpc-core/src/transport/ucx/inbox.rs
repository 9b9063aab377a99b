//! The active messages, and where UCX's callbacks leave them. Nothing here calls UCX.

use std::ffi::c_void;
use std::ptr::NonNull;

use zerocopy::little_endian::{U16, U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::inboxes::LinkId;
use crate::protocol::violation;
use crate::types::Status;

/// The packets of a link that may be unread. Those of one alone never fill UCX's shared-memory
/// queue, whose 64 places come back 32 at a time.
pub(super) const DEPTH: usize = 32;

/// The longest batch of packets. With UCX's own headers it fits the 8 KiB segments of its lanes.
pub(super) const BATCH: usize = 8128;

/// The slices of lent buffers that may be on offer.
pub(super) const MAX_SLICES: usize = 16;

/// The id of an active message.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// A [`Join`] and the sender's address, which each side of a link sends first.
    Join,
    /// Packets of any links, each a [`Header`] and what follows it.
    Batch,
    /// A rendezvous whose header is a [`Label`].
    Slice,
}

/// Each message names its link by the receiver's number for it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Join {
    pub(super) link: U32,
    token: U128,
    /// The sender's number for the link.
    own: U32,
}

impl Join {
    pub(super) fn new(link: LinkId, token: u128, own: LinkId) -> Self {
        Self {
            link: link.into(),
            token: token.into(),
            own: own.into(),
        }
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) link: U32,
    /// The bytes that follow.
    pub(super) len: U16,
    /// Counts the link's packets, which UCX may deliver in any order.
    pub(super) number: U16,
    pub(super) credits: u8,
    pub(super) kind: u8,
}

pub(super) const FRAMES: u8 = 0;
/// A notice about regions follows.
pub(super) const NOTICE: u8 = 1;
/// The sender's link has gone, and touches no region again. It has no number, and costs no credit.
pub(super) const CLOSED: u8 = 2;

/// Which slice of which loan a rendezvous carries.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Label {
    pub(super) link: U32,
    pub(super) loan: U32,
    pub(super) index: U32,
}

/// A rendezvous that the peer has begun. It must go back to the worker that it came from.
pub(super) struct Slice {
    pub(super) label: Label,
    pub(super) len: usize,
    pub(super) descriptor: NonNull<c_void>,
}

pub(super) struct Inbox {
    token: u128,
    /// The peer's number for the link and its address, once it has shown the token. Until then,
    /// whatever comes is a stranger's.
    pub(super) peer: Option<(LinkId, Vec<u8>)>,
    is_closed: bool,
    pub(super) peer_has_closed: bool,
    /// Packets by their number. A bit of `unread` is set for each that waits.
    packets: [(Header, Vec<u8>); DEPTH],
    unread: u32,
    next: u16,
    pub(super) slices: Vec<Slice>,
    /// The first error.
    pub(super) fault: Option<Status>,
    /// An operation has failed, whose memory is safe only once the worker is gone.
    pub(super) has_lost_request: bool,
}

impl Inbox {
    pub(super) fn new(token: u128) -> Self {
        Self {
            token,
            peer: None,
            is_closed: false,
            peer_has_closed: false,
            packets: Default::default(),
            unread: 0,
            next: 0,
            slices: Vec::new(),
            fault: None,
            has_lost_request: false,
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, status: Status) {
        self.fault.get_or_insert(status);
    }

    /// Takes nothing more, and gives the slices that wait.
    pub(super) fn close(&mut self) -> Vec<Slice> {
        self.is_closed = true;
        std::mem::take(&mut self.slices)
    }

    #[inline]
    fn is_open(&self) -> bool {
        self.peer.is_some() && !self.is_closed
    }

    pub(super) fn put_join(&mut self, join: &Join, address: &[u8]) {
        if join.token == self.token && self.peer.is_none() {
            self.peer = Some((join.own.get(), address.into()));
        }
    }

    #[inline]
    pub(super) fn put_packet(&mut self, header: Header, body: &[u8]) {
        if !self.is_open() {
            return;
        }
        if body.len() > BATCH {
            return self.fail(violation(format_args!("a packet of {} bytes", body.len())));
        }
        let number = header.number.get();
        let place = usize::from(number) % DEPTH;
        if usize::from(number.wrapping_sub(self.next)) >= DEPTH || self.unread & 1 << place != 0 {
            return self.fail(violation("a packet with no credit, or one twice"));
        }
        self.unread |= 1 << place;
        let kept = &mut self.packets[place];
        kept.0 = header;
        kept.1.clear();
        kept.1.extend_from_slice(body);
    }

    /// Says whether the rendezvous was kept.
    pub(super) fn put_slice(&mut self, label: Label, len: usize, data: NonNull<c_void>) -> bool {
        if !self.is_open() {
            return false;
        }
        if self.slices.len() == MAX_SLICES {
            self.fail(violation("too many slices of loans"));
            return false;
        }
        self.slices.push(Slice {
            label,
            len,
            descriptor: data,
        });
        true
    }

    #[inline]
    pub(super) fn has_packet(&self) -> bool {
        self.unread & 1 << (usize::from(self.next) % DEPTH) != 0
    }

    /// Takes the next packet in order, if it is there, in exchange for the room in `body`.
    #[inline]
    pub(super) fn take_packet(&mut self, body: &mut Vec<u8>) -> Option<Header> {
        if !self.has_packet() {
            return None;
        }
        let place = usize::from(self.next) % DEPTH;
        self.unread &= !(1 << place);
        self.next = self.next.wrapping_add(1);
        std::mem::swap(body, &mut self.packets[place].1);
        Some(self.packets[place].0)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn admitted() -> Inbox {
        let mut inbox = Inbox::new(7);
        inbox.put_join(&Join::new(0, 7, 0), &[]);
        inbox
    }

    fn header(number: u16) -> Header {
        Header {
            number: number.into(),
            ..Header::default()
        }
    }

    fn offer_slice(inbox: &mut Inbox) -> bool {
        inbox.put_slice(Label::new_zeroed(), 1, NonNull::dangling())
    }

    #[test]
    fn packets_come_out_in_order_however_they_arrive() {
        let (mut inbox, mut random) = (admitted(), fastrand::Rng::with_seed(1));
        let (mut next, mut body) = (0u32, Vec::new());
        // The numbers wrap on the way.
        while next < 70_000 {
            let mut batch: Vec<_> = (next..).take(random.usize(1..=DEPTH)).collect();
            random.shuffle(&mut batch);
            for number in batch {
                inbox.put_packet(header(number as u16), &number.to_le_bytes());
                while let Some(header) = inbox.take_packet(&mut body) {
                    assert_eq!(header.number, next as u16);
                    assert_eq!(body, next.to_le_bytes());
                    next += 1;
                }
            }
            assert!(inbox.fault.is_none() && inbox.unread == 0);
        }
    }

    #[test]
    fn a_packet_that_is_early_repeated_or_long_is_a_fault() {
        for (number, len) in [(DEPTH as u16, 0), (1, 0), (0, BATCH + 1)] {
            let mut inbox = admitted();
            inbox.put_packet(header(1), &[]);
            inbox.put_packet(header(number), &vec![0; len]);
            assert!(inbox.fault.is_some() && !inbox.has_packet());
        }
    }

    #[test]
    fn only_so_many_slices_are_kept() {
        let mut inbox = admitted();
        assert_eq!(
            (0..100).filter(|_| offer_slice(&mut inbox)).count(),
            MAX_SLICES
        );
        assert!(inbox.fault.is_some());
    }

    #[test]
    fn nothing_counts_before_the_right_token_or_after_the_close() {
        let (mut early, mut late) = (Inbox::new(7), admitted());
        early.put_join(&Join::new(0, 8, 0), &[]);
        late.close();
        for mut inbox in [early, late] {
            inbox.put_packet(header(0), &[]);
            assert!(!offer_slice(&mut inbox) && !inbox.has_packet() && inbox.fault.is_none());
        }
    }
}
