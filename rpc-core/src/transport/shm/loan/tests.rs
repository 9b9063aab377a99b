mod footprint;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};
use tokio::net::UnixStream;

use super::control_block::{SLABS, SLOTS};
use super::lender::{MAX_UNSEEN, POOL_LIMIT};
use super::view::Views;
use super::*;
use crate::memory::{Pages, Slab};
use crate::transport::shm::segment::Segment;

const MIB: usize = 1 << 20;

struct End {
    loans: Loans,
    doorbell: Doorbell,
}

/// A lender that shares `pools`, and its borrower.
fn pair(pools: &[&Pool], trusted: bool) -> (End, End) {
    let segment = Arc::new(Segment::create(4096).unwrap().0);
    let control_block = |side| ControlBlock::new(segment.clone(), side * ControlBlock::SIZE);
    let end = |side: usize, socket, pools| End {
        loans: Loans::new(control_block(side), control_block(1 - side), pools, trusted),
        doorbell: Doorbell::new(socket),
    };
    let (left, right) = UnixStream::pair().unwrap();
    let pools = pools.iter().copied().cloned().collect();
    (end(0, left, pools), end(1, right, Vec::new()))
}

impl End {
    /// Lends `bytes`, after `to` has mapped their slab if it is new.
    fn lend(&mut self, bytes: &Bytes, to: &mut End) -> Ticket {
        let mut answer = self.offer(bytes);
        if to.loans.has_offer() {
            to.loans.answer_offer(&mut to.doorbell).unwrap();
            answer = self.offer(bytes);
        }
        match answer {
            Lend::Lent(ticket) => ticket,
            other => panic!("{other:?}"),
        }
    }

    fn offer(&mut self, bytes: &Bytes) -> Lend {
        self.loans.lend(bytes, &self.doorbell)
    }

    fn fetch(&mut self, descriptor: LoanDescriptor, len: usize) -> Result<(), Status> {
        let ticket = zerocopy::transmute!(descriptor);
        self.loans.fetch(ticket, len, Some(1))
    }

    fn take(&mut self, ticket: Ticket, len: usize, from: &mut End) -> Bytes {
        self.fetch(zerocopy::transmute!(ticket), len).unwrap();
        for _ in 0..len / PIECE * 2 + 4 {
            from.loans.work();
            self.loans.work();
            while let Some(event) = self.loans.receive() {
                if let LinkEvent::Fetched(_, bytes) = event {
                    return bytes;
                }
            }
        }
        panic!("the buffer did not arrive");
    }

    fn send(&mut self, bytes: &Bytes, to: &mut End) -> Bytes {
        let ticket = self.lend(bytes, to);
        to.take(ticket, bytes.len(), self)
    }
}

fn pattern(len: usize) -> Bytes {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn pooled(pool: &Pool, len: usize) -> Bytes {
    pool.copy(&pattern(len)).unwrap().freeze()
}

#[tokio::test]
async fn heap_bytes_are_copied_once_and_once_more_for_an_untrusted_peer() {
    for len in [THRESHOLD, PIECE, PIECE + 1, 3 * PIECE] {
        for trusted in [true, false] {
            let (mut a, mut b) = pair(&[], trusted);
            let received = a.send(&pattern(len), &mut b);
            assert_eq!(received, pattern(len));
            assert_eq!(a.loans.bytes_copied(), len as u64);
            assert_eq!(b.loans.bytes_copied(), if trusted { 0 } else { len as u64 });
            assert_eq!(a.loans.pool().in_use() > 0, trusted);
            drop(received);
            assert_eq!(a.loans.pool().in_use(), 0);
        }
    }
}

#[tokio::test]
async fn a_pool_that_was_not_shared_is_never_passed() {
    let (mut a, mut b) = pair(&[], true);
    let private = Pool::new(MIB);
    let received = a.send(&pooled(&private, THRESHOLD), &mut b);
    assert_eq!(received, pattern(THRESHOLD));
    assert_eq!(private.in_use(), 0);
}

#[tokio::test]
async fn a_loan_that_is_declined_while_it_is_filled_comes_back() {
    let (mut a, mut b) = pair(&[], true);
    let ticket = a.lend(&pattern(MIB), &mut b);
    b.loans.fetch(ticket, MIB, None).unwrap();
    while a.loans.is_behind() {
        a.loans.work();
    }
    assert!(b.loans.receive().is_none());
    assert_eq!(a.loans.pool().in_use(), 0);
}

#[tokio::test]
async fn a_release_that_overtakes_a_return_waits_for_it() {
    let pool = Pool::new(MIB);
    let (mut a, mut b) = pair(&[&pool], true);
    let received = a.send(&pooled(&pool, 3 * THRESHOLD), &mut b);
    let ticket = b.lend(&received.slice(100..100 + THRESHOLD), &mut a);
    drop(received);
    assert!(pool.in_use() > 0);
    let back = a.take(ticket, THRESHOLD, &mut b);
    assert_eq!(back, pattern(100 + THRESHOLD)[100..]);
    assert_eq!(a.loans.bytes_copied() + b.loans.bytes_copied(), 0);
    drop(back);
    assert_eq!(pool.in_use(), 0);
}

#[tokio::test]
async fn one_loan_can_be_sent_back_any_number_of_times() {
    let (mut a, mut b) = pair(&[], true);
    let sent = pattern(THRESHOLD);
    let received = a.send(&sent, &mut b);
    for _ in 0..300 {
        assert_eq!(b.send(&received, &mut a), sent);
    }
    drop(received);
    assert_eq!(a.loans.pool().in_use() + b.loans.pool().in_use(), 0);
}

#[tokio::test]
async fn a_borrower_that_keeps_everything_takes_only_half_of_the_pool_and_of_the_slots() {
    for (limit, half) in [(MIB, MIB / 2), (64 * MIB, SLOTS / 2 * THRESHOLD)] {
        let pool = Pool::new(limit);
        let (mut a, mut b) = pair(&[&pool], true);
        let sent = pattern(THRESHOLD);
        let send = |_| a.send(&pool.copy(&sent).unwrap().freeze(), &mut b);
        let kept: Vec<_> = (0..2 * SLOTS).map(send).collect();
        assert!(kept.iter().all(|bytes| *bytes == sent));
        assert_eq!(pool.in_use(), half);
    }
}

#[tokio::test]
async fn with_no_slot_or_half_the_pool_gone_bytes_are_left_to_frames() {
    let (mut a, mut b) = pair(&[], true);
    let bytes = pooled(a.loans.pool(), THRESHOLD);
    for _ in 0..SLOTS {
        a.lend(&bytes, &mut b);
    }
    assert!(matches!(a.offer(&bytes), Lend::Refused));

    let (mut a, _b) = pair(&[], true);
    let _half = a.loans.pool().alloc(POOL_LIMIT / 2).unwrap();
    assert!(matches!(a.offer(&bytes), Lend::Refused));
}

#[tokio::test]
async fn copies_wait_for_a_peer_that_does_not_read_and_not_for_one_that_keeps() {
    let (mut a, mut b) = pair(&[], true);
    let bytes = Bytes::from(vec![1; MAX_UNSEEN as usize]);
    let ticket = a.lend(&bytes, &mut b);
    assert!(matches!(a.offer(&bytes), Lend::Later));
    let _kept = b.take(ticket, bytes.len(), &mut a);
    a.lend(&bytes, &mut b);
}

#[tokio::test]
async fn a_loan_outlives_the_link_and_is_reused_only_after_its_release() {
    let pool = Pool::new(MIB);
    let (mut a, mut b) = pair(&[&pool], true);
    let [first, second] = [(); 2].map(|()| a.send(&pooled(&pool, THRESHOLD), &mut b));
    drop((a, b, second));
    assert_eq!(pool.in_use(), THRESHOLD);
    let rest: Vec<_> = std::iter::from_fn(|| pool.alloc(THRESHOLD).ok()).collect();
    assert_eq!(rest.len(), MIB / THRESHOLD - 1);
    assert_eq!(first, pattern(THRESHOLD));
    drop((first, rest));
    assert_eq!(pool.in_use(), 0);
}

#[tokio::test]
async fn loans_that_are_never_released_end_with_the_peer() {
    let pool = Pool::new(MIB);
    let (mut a, mut b) = pair(&[&pool], true);
    a.lend(&pooled(&pool, THRESHOLD), &mut b);
    drop(a);
    assert_eq!(pool.in_use(), THRESHOLD);
    drop(b);
    // A child that another test is starting has the pipe open until it executes.
    while pool.in_use() > 0 {
        std::thread::yield_now();
    }
}

#[tokio::test]
async fn both_sides_unmap_the_pool_of_an_idle_connection() {
    let (mut a, mut b) = pair(&[], true);
    let bytes = pooled(a.loans.pool(), THRESHOLD);
    let slab = Arc::downgrade(&Slab::of(&*bytes).unwrap().0);
    let descriptor: LoanDescriptor = zerocopy::transmute!(a.lend(&bytes, &mut b));
    drop((
        b.take(zerocopy::transmute!(descriptor), THRESHOLD, &mut a),
        bytes,
    ));
    a.loans.work();
    for mapped in [true, false] {
        a.loans.pool().sweep();
        assert_eq!(slab.strong_count() > 0, mapped);
    }
    a.loans.tidy();
    b.loans.tidy();
    assert!(b.fetch(descriptor, THRESHOLD).is_err());
    assert_eq!(a.send(&pattern(MIB), &mut b), pattern(MIB));
}

#[tokio::test]
async fn tickets_that_point_nowhere_are_errors() {
    let (mut a, mut b) = pair(&[], true);
    let _held = a.send(&pattern(THRESHOLD), &mut b);
    let descriptor = |flags, slot, slab, offset| LoanDescriptor {
        flags,
        slot,
        slab,
        offset,
        filled: 0,
    };
    for (descriptor, len) in [
        (descriptor(0, SLOTS as u16, 0, 0), 1),
        (descriptor(0, 0, 1, 0), 1),
        (descriptor(0, 0, SLABS as u16, 0), 1),
        (descriptor(0, 0, 0, u64::MAX), 2),
        (descriptor(0, 0, 0, 1), usize::MAX),
        (descriptor(0, 0, 0, 0), POOL_LIMIT),
        (descriptor(RETURNED, 0, 0, 0), 1),
    ] {
        assert!(b.fetch(descriptor, len).is_err(), "{descriptor:?}");
    }
    for (descriptor, len) in [
        (descriptor(RETURNED, 1, 0, 0), 1),
        (descriptor(RETURNED, u16::MAX, 0, 0), 1),
        (descriptor(RETURNED, 0, 0, 1), THRESHOLD),
        (descriptor(RETURNED, 0, 0, u64::MAX), 2),
    ] {
        assert!(a.fetch(descriptor, len).is_err(), "{descriptor:?}");
    }
}

#[tokio::test]
async fn a_slab_that_the_peer_cannot_map_is_left_to_frames_and_offered_again_later() {
    let (mut a, mut b) = pair(&[], true);
    let bytes = pooled(a.loans.pool(), THRESHOLD);
    for _ in 0..2 {
        assert!(matches!(a.offer(&bytes), Lend::Later));
    }
    drop(b.doorbell.take_passed());
    b.loans.answer_offer(&mut b.doorbell).unwrap();
    assert!(matches!(a.offer(&bytes), Lend::Refused));
    assert!(!b.loans.has_offer());
    assert!((0..slabs::PAUSE).any(|_| matches!(a.offer(&bytes), Lend::Later)));
    assert_eq!(a.send(&bytes, &mut b), bytes);
}

#[test]
fn a_file_that_could_fault_is_not_mapped() {
    let memfd = |allocated: bool, seals| {
        let fd = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&fd, 4096).unwrap();
        if allocated {
            rustix::io::write(&fd, &[1; 4096]).unwrap();
        }
        fs::fcntl_add_seals(&fd, seals).unwrap();
        fd
    };
    let pipe = || OwnedFd::from(std::io::pipe().unwrap().1);
    let segment = Arc::new(Segment::create(4096).unwrap().0);
    let views = Views::new(ControlBlock::new(segment, 0), pipe());
    let both = SealFlags::SHRINK | SealFlags::FUTURE_WRITE;
    for fd in [
        memfd(true, SealFlags::SHRINK),
        memfd(true, SealFlags::FUTURE_WRITE),
        memfd(false, both),
        Pages::shared(4096).unwrap().1,
        pipe(),
    ] {
        assert!(views.open(fd, None).is_err());
    }
    let good = memfd(true, both);
    let open = || {
        views
            .open(good.as_fd().try_clone_to_owned().unwrap(), None)
            .unwrap()
    };
    let mapped: Vec<_> = std::iter::from_fn(open).take(4 * SLABS).collect();
    assert_eq!(mapped.len(), 2 * SLABS);
}

#[test]
fn greedy_peers_cannot_use_up_the_mappings_of_the_process() {
    let total_after = |peers| (0..peers).fold(0, |total, _| total + view::allowance(total));
    assert!(view::allowance(total_after(64)) >= 16);
    assert!(total_after(10_000) < 32 << 10);
}

#[tokio::test]
async fn loans_that_are_never_filled_do_not_pile_up() {
    let (mut a, mut b) = pair(&[], true);
    let _held = a.send(&pattern(THRESHOLD), &mut b);
    let never = LoanDescriptor {
        filled: u64::MAX,
        ..LoanDescriptor::default()
    };
    let accepted = (0..2 * SLOTS).take_while(|_| b.fetch(never, THRESHOLD).is_ok());
    assert_eq!(accepted.count(), SLOTS);
}

#[tokio::test]
async fn a_large_copy_is_made_a_piece_at_a_time_on_both_sides() {
    let (mut a, mut b) = pair(&[], false);
    let ticket = a.lend(&vec![1; 8 * MIB].into(), &mut b);
    b.fetch(zerocopy::transmute!(ticket), 8 * MIB).unwrap();
    for end in [&mut a, &mut b] {
        end.loans.receive();
        for done in (0..8 * MIB).step_by(PIECE) {
            assert!(end.loans.is_behind());
            assert_eq!(end.loans.bytes_copied(), done as u64);
            end.loans.work();
        }
    }
    assert!(matches!(b.loans.receive(), Some(LinkEvent::Fetched(..))));
}

#[tokio::test]
async fn a_slab_that_is_gone_is_unmapped_by_the_peer_of_a_busy_connection() {
    let pool = Pool::new(MIB);
    let (mut a, mut b) = pair(&[&pool], true);
    let _held = a.send(&pattern(THRESHOLD), &mut b);
    let ticket = a.lend(&pooled(&pool, THRESHOLD), &mut b);
    drop(b.take(ticket, THRESHOLD, &mut a));
    // It takes the room of the slab that was lent from.
    let _whole = pool.alloc(MIB).unwrap();
    a.send(&pattern(THRESHOLD), &mut b);
    a.loans.tidy();
    b.loans.tidy();
    assert!(b.fetch(zerocopy::transmute!(ticket), THRESHOLD).is_err());
}

#[tokio::test]
async fn the_descriptor_of_a_slab_is_closed_even_if_its_message_is_never_sent() {
    let (mut a, mut b) = pair(&[], true);
    let bytes = pooled(a.loans.pool(), THRESHOLD);
    assert!(matches!(a.offer(&bytes), Lend::Later));
    b.loans.answer_offer(&mut b.doorbell).unwrap();
    a.loans.tidy();
    assert!(Slab::of(&*bytes).unwrap().0.share(|_| ()).is_none());
}
