use std::sync::atomic::AtomicUsize;

use bytes::BufMut;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::types::Code;

const MIB: usize = 1 << 20;

fn mapped(pool: &Pool) -> usize {
    pool.mapped(|_| true)
}

#[test]
fn nothing_is_mapped_until_it_is_needed() {
    let pool = Pool::new(1 << 40);
    assert_eq!(mapped(&pool), 0);
    let _buffer = pool.alloc(1).unwrap();
    assert_eq!(mapped(&pool), FIRST_STEP);
}

#[test]
fn an_exhausted_pool_names_its_limit_and_the_cure() {
    let pool = Pool::new(MIB);
    let held: Vec<_> = (0..256).map(|_| pool.alloc(PAGE).unwrap()).collect();
    for len in [0, PAGE, MIB + 1, usize::MAX] {
        let error = pool.alloc(len).unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert!(error.message().contains("limit is 1048576"), "{error}");
        assert!(error.message().contains("Pool::new"), "{error}");
    }
    drop(held);
    assert_eq!(pool.alloc(MIB).unwrap().len(), MIB);
}

#[test]
fn every_pool_clears_what_it_reuses() {
    let private = Pool::private(MIB, Some(0), |_| Ok(()));
    for pool in [Pool::new(MIB), Pool::for_one_peer(MIB, None), private] {
        let mut first = pool.alloc(8000).unwrap();
        first.fill(7);
        first.truncate(1);
        let place = first.as_ptr();
        drop(first);
        let second = pool.alloc(8192).unwrap();
        assert_eq!(second.as_ptr(), place);
        assert!(second.iter().all(|byte| *byte == 0));
    }
}

#[test]
fn an_empty_buffer_shows_only_what_is_put_in_it() {
    let pool = Pool::new(MIB);
    let place = pool.copy(&[7; PAGE]).unwrap().as_ptr();
    let mut buffer = pool.alloc_empty(PAGE).unwrap();
    assert_eq!((buffer.as_ptr(), buffer.len()), (place, 0));
    buffer.put_slice(b"abc");
    buffer.truncate(2);
    buffer.put_u8(b'd');
    assert_eq!(buffer.remaining_mut(), PAGE - 3);
    assert_eq!(buffer.freeze(), "abd");
}

#[test]
fn a_slice_leads_to_its_slab_and_outlives_its_pool() {
    let pool = Pool::new(MIB);
    let _first = pool.alloc(PAGE).unwrap();
    let slice = pool.copy(&[9; PAGE]).unwrap().freeze().slice(100..200);
    let (slab, offset) = Slab::of(&*slice).unwrap();
    assert_eq!(offset, PAGE + 100);
    assert!(pool.owns(&slab) && !Pool::new(MIB).owns(&slab));
    assert!(Slab::of(&*vec![0; PAGE]).is_none());
    drop((pool, slab));
    assert_eq!(slice, [9; 100][..]);
}

#[test]
fn a_slab_can_be_read_through_its_descriptor_and_not_changed() {
    let buffer = Pool::new(MIB).copy(b"abc").unwrap();
    let fd = buffer.place().0.share(|fd| fd.try_clone_to_owned());
    let fd = &fd.unwrap().unwrap();
    let mut seen = [0; 3];
    rustix::io::pread(fd, &mut seen, 0).unwrap();
    assert_eq!(&seen, b"abc");
    assert!(Pages::open(fd, PAGE, false).is_ok());
    assert!(Pages::open(fd, PAGE, true).is_err());
    assert!(rustix::io::pwrite(fd, b"x", 0).is_err());
    assert!(rustix::fs::ftruncate(fd, 0).is_err());
}

#[test]
fn unused_slabs_make_way_when_no_more_can_be_registered() {
    struct Pinned(Arc<AtomicUsize>, usize);
    impl Drop for Pinned {
        fn drop(&mut self) {
            self.0.fetch_sub(self.1, Relaxed);
        }
    }
    let pinned = Arc::new(AtomicUsize::new(0));
    let pool = Pool::private(64 * MIB, None, move |slab| {
        let pin = || {
            let guard = Pinned(pinned.clone(), slab.len());
            let fits = pinned.fetch_add(slab.len(), Relaxed) + slab.len() <= 2 * MIB;
            fits.then_some(guard)
                .ok_or_else(|| Status::resource_exhausted("memlock"))
        };
        slab.lease(1, pin).map(drop)
    });
    let small = pool.alloc(MIB).unwrap();
    assert_eq!(pool.alloc(2 * MIB).unwrap_err().message(), "memlock");
    drop(small);
    let large = pool.alloc(2 * MIB).unwrap();
    let found = large.place().0.lease::<Pinned>(1, || unreachable!());
    assert_eq!(found.unwrap().1, 2 * MIB);
}

/// Fills `pool` with blocks of `len` bytes, and keeps 3 MiB of them, evenly spread.
fn scatter(pool: &Pool, len: usize) -> Vec<Buffer> {
    let all: Vec<_> = std::iter::from_fn(|| pool.alloc_uncleared(len).ok()).collect();
    let step = all.len() / (3 * MIB / len);
    let mut kept: Vec<_> = all.into_iter().step_by(step).collect();
    (kept.iter_mut().zip(1..)).for_each(|(buffer, mark): (_, u32)| buffer.fill(mark as u8));
    kept
}

fn are_intact(kept: &[impl AsRef<[u8]>]) -> bool {
    let is_marked = |(bytes, mark): (&[u8], u32)| bytes == vec![mark as u8; bytes.len()];
    kept.iter().map(AsRef::as_ref).zip(1..).all(is_marked)
}

fn slabs(pool: &Pool) -> Vec<Arc<Slab>> {
    lock(&pool.0.classes).values().flatten().cloned().collect()
}

/// The bytes of `slabs` that have memory behind them.
fn resident(slabs: &[Arc<Slab>]) -> usize {
    let page = rustix::param::page_size();
    let of_one = |slab: &Arc<Slab>| {
        let mut pages = vec![0; slab.len().div_ceil(page)];
        // SAFETY: the range is mapped, and there is a byte for each of its pages.
        let code = unsafe { libc::mincore(slab.as_ptr().cast(), slab.len(), pages.as_mut_ptr()) };
        assert_eq!(code, 0);
        pages.iter().filter(|flags| **flags & 1 == 1).count() * page
    };
    slabs.iter().map(of_one).sum()
}

#[test]
fn a_pool_in_scattered_use_gives_a_large_buffer_and_stays_within_its_limit() {
    let pool = Pool::new(256 * MIB);
    let kept = scatter(&pool, 16 << 10);
    let old = slabs(&pool);
    let large: Vec<_> = std::iter::from_fn(|| pool.alloc(4 * MIB).ok()).collect();
    assert!(large.len() >= 62, "{}", large.len());
    assert!(resident(&old) + large.len() * 4 * MIB <= pool.limit());
    assert!(are_intact(&kept));
}

#[test]
fn an_idle_pool_keeps_only_the_pages_of_its_buffers() {
    let private = || Pool::private(64 * MIB, None, |slab| slab.lease(1, || Ok(())).map(drop));
    for (pool, len, shared) in [
        (Pool::new(64 * MIB), 48 << 10, false),
        (Pool::new(64 * MIB), 48 << 10, true),
        (Pool::with_huge_pages(64 * MIB), 8 << 10, false),
        (private(), 2 << 10, false),
    ] {
        let kept = scatter(&pool, len).into_iter();
        let kept: Vec<_> = kept.map(Buffer::freeze).collect();
        let old = slabs(&pool);
        old.iter()
            .filter(|_| shared)
            .for_each(|slab| slab.share(|_| ()).unwrap());
        let lease = Arc::downgrade(&old[old.len() / 2].lease(1, || Ok(())).unwrap());
        (0..2).for_each(|_| pool.sweep());
        assert!(resident(&old) <= 8 * MIB, "{}", resident(&old));
        assert!(are_intact(&kept) && lease.strong_count() == 0);
        assert!(Slab::of(&*kept[kept.len() / 2]).is_none());
        drop(kept);
        assert!(resident(&old) <= 2 * MIB, "{}", resident(&old));
        drop(old);
        pool.sweep();
        assert_eq!(mapped(&pool) + pool.0.usage.unlisted.load(Relaxed), 0);
    }
}

#[test]
fn a_slab_stays_while_it_is_used_lent_or_could_lose_a_write() {
    let pool = Pool::new(64 * MIB);
    let mut buffer = scatter(&pool, 64 << 10).swap_remove(20);
    let slab = buffer.place().0.clone();
    slab.share(|_| ()).unwrap();
    let is_retired_by_sweeps = |meanwhile: &dyn Fn()| {
        (0..3).for_each(|_| (meanwhile(), pool.sweep()).1);
        slab.is_retired()
    };
    assert!(!is_retired_by_sweeps(&|| {}));
    buffer.fill(1);
    let (loan, bytes) = (slab.lend(), buffer.freeze());
    assert!(!is_retired_by_sweeps(&|| {}));
    Slab::of(&*bytes);
    drop(loan);
    assert!(!is_retired_by_sweeps(&|| drop(Slab::of(&*bytes))));
    assert!(is_retired_by_sweeps(&|| {}));
    assert!(are_intact(&[bytes]) && slab.lend().is_none() && slab.share(|_| ()).is_none());
}

#[test]
fn a_pool_shrinks_by_itself() {
    let pool = Pool::new(MIB);
    drop(pool.alloc(PAGE).unwrap());
    while mapped(&pool) > 0 {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 16,
        failure_persistence: None,
        ..Config::default()
    })]

    /// Each step allocates that length, or frees the oldest buffer.
    #[test]
    fn buffers_are_aligned_apart_and_within_the_limit(
        steps in prop::collection::vec(prop::option::of(prop_oneof![0..9000usize, 0..MIB]), 0..80)
    ) {
        let pool = Pool::new(4 * MIB);
        let mut held = std::collections::VecDeque::<Buffer>::new();
        for step in steps {
            let Some(len) = step else {
                held.pop_front();
                continue;
            };
            let Ok(buffer) = pool.alloc(len) else {
                prop_assert!(!held.is_empty());
                continue;
            };
            let new = buffer.as_ptr_range();
            prop_assert_eq!(buffer.len(), len);
            prop_assert_eq!(new.start.addr() % if len < PAGE { LINE } else { PAGE }, 0);
            let mut others = held.iter().map(|other| other.as_ptr_range());
            prop_assert!(others.all(|old| old.end <= new.start || new.end <= old.start));
            prop_assert!(mapped(&pool) <= pool.limit());
            held.push_back(buffer);
        }
        held.clear();
        prop_assert_eq!(pool.in_use(), 0);
    }
}
