//! The active messages, and where UCX's callbacks leave them. Nothing here calls UCX.

use std::ffi::c_void;
use std::ptr::NonNull;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::protocol::violation;
use crate::types::Status;

/// The packets that may be unread. With one fragment each they never fill UCX's shared-memory
/// queue, whose 64 places come back 32 at a time.
pub(super) const DEPTH: usize = 32;

/// The longest packet. With UCX's own headers it fits the 8 KiB segments of its lanes.
pub(super) const PACKET: usize = 8128;

/// The slices of lent buffers that may be on offer.
pub(super) const MAX_SLICES: usize = 16;

/// The id of an active message.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// The token of the hello, which each side sends first.
    Token,
    /// A [`Header`] and what follows it.
    Packet,
    /// A rendezvous whose header is a [`Label`].
    Slice,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    /// Counts packets, which UCX may deliver in any order.
    pub(super) number: U16,
    pub(super) credits: u8,
    /// 1 if a notice about regions follows, in place of frames.
    pub(super) is_notice: u8,
}

/// Which slice of which loan a rendezvous carries.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Label {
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
    /// The peer has shown the token. Until then, whatever comes is a stranger's.
    pub(super) admitted: bool,
    /// Packets by their number. A bit of `unread` is set for each that waits.
    packets: [Vec<u8>; DEPTH],
    unread: u32,
    next: u16,
    pub(super) slices: Vec<Slice>,
    /// The first error.
    pub(super) fault: Option<Status>,
}

impl Inbox {
    pub(super) fn new(token: u128) -> Self {
        Self {
            token,
            admitted: false,
            packets: Default::default(),
            unread: 0,
            next: 0,
            slices: Vec::new(),
            fault: None,
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, status: Status) {
        self.fault.get_or_insert(status);
    }

    pub(super) fn put_token(&mut self, shown: &[u8]) {
        self.admitted |= u128::read_from_bytes(shown).is_ok_and(|shown| shown == self.token);
    }

    #[inline]
    pub(super) fn put_packet(&mut self, packet: &[u8]) {
        if !self.admitted {
            return;
        }
        let (Ok((header, _)), ..=PACKET) = (Header::ref_from_prefix(packet), packet.len()) else {
            return self.fail(violation(format_args!(
                "a packet of {} bytes",
                packet.len()
            )));
        };
        let number = header.number.get();
        let place = usize::from(number) % DEPTH;
        if usize::from(number.wrapping_sub(self.next)) >= DEPTH || self.unread & 1 << place != 0 {
            return self.fail(violation("a packet with no credit, or one twice"));
        }
        self.unread |= 1 << place;
        self.packets[place].clear();
        self.packets[place].extend_from_slice(packet);
    }

    /// Says whether the rendezvous was kept.
    pub(super) fn put_slice(&mut self, label: &[u8], len: usize, data: NonNull<c_void>) -> bool {
        match Label::read_from_bytes(label) {
            _ if !self.admitted => {}
            Ok(label) if self.slices.len() < MAX_SLICES => {
                self.slices.push(Slice {
                    label,
                    len,
                    descriptor: data,
                });
                return true;
            }
            _ => self.fail(violation("too many slices of loans, or one with no label")),
        }
        false
    }

    #[inline]
    pub(super) fn has_packet(&self) -> bool {
        self.unread & 1 << (usize::from(self.next) % DEPTH) != 0
    }

    /// Moves on to the next packet in order, which must be there.
    #[inline]
    pub(super) fn take_packet(&mut self) -> Header {
        let place = usize::from(self.next) % DEPTH;
        self.unread &= !(1 << place);
        self.next = self.next.wrapping_add(1);
        let header = Header::read_from_prefix(&self.packets[place]);
        header.expect("it was checked as it came").0
    }

    /// What follows the header of the packet that was just taken.
    #[inline]
    pub(super) fn taken(&self) -> &[u8] {
        &self.packets[usize::from(self.next.wrapping_sub(1)) % DEPTH][size_of::<Header>()..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted() -> Inbox {
        let mut inbox = Inbox::new(7);
        inbox.put_token(7u128.as_bytes());
        inbox
    }

    /// A packet whose frames repeat its number.
    fn packet(number: u16) -> Vec<u8> {
        [number, 0, number].map(u16::to_le_bytes).concat()
    }

    #[test]
    fn packets_come_out_in_order_however_they_arrive() {
        let (mut inbox, mut random) = (admitted(), fastrand::Rng::with_seed(1));
        let mut next = 0u32;
        // The numbers wrap on the way.
        while next < 70_000 {
            let mut batch: Vec<_> = (next..).take(random.usize(1..=DEPTH)).collect();
            random.shuffle(&mut batch);
            for number in batch {
                inbox.put_packet(&packet(number as u16));
                while inbox.has_packet() {
                    assert_eq!(inbox.take_packet().number, next as u16);
                    assert_eq!(inbox.taken(), (next as u16).to_le_bytes());
                    next += 1;
                }
            }
            assert!(inbox.fault.is_none() && inbox.unread == 0);
        }
    }

    #[test]
    fn a_packet_that_is_early_repeated_short_or_long_is_a_fault() {
        for bad in [
            packet(DEPTH as u16),
            packet(1),
            vec![0; 3],
            vec![0; PACKET + 1],
        ] {
            let mut inbox = admitted();
            inbox.put_packet(&packet(1));
            inbox.put_packet(&bad);
            assert!(inbox.fault.is_some() && !inbox.has_packet());
        }
    }

    #[test]
    fn only_so_many_slices_are_kept() {
        let mut inbox = admitted();
        let offer = |_: &usize| inbox.put_slice(&[0; 8], 1, NonNull::dangling());
        assert_eq!((0..100).filter(offer).count(), MAX_SLICES);
        assert!(inbox.fault.is_some());
    }

    #[test]
    fn nothing_counts_before_the_right_token() {
        let mut inbox = Inbox::new(7);
        inbox.put_token(8u128.as_bytes());
        inbox.put_token(&[7]);
        inbox.put_packet(&packet(0));
        assert!(!inbox.put_slice(&[0; 8], 1, NonNull::dangling()));
        assert!(!inbox.admitted && !inbox.has_packet() && inbox.fault.is_none());
    }
}
