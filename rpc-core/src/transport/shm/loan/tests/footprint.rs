//! The memory that loans keep, and whose it is.

use super::*;
use crate::memory::budget::Budget;

/// Whether `bytes` lie in a mapping of a file.
fn is_in_file(bytes: &[u8]) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| {
        let mut ends = line.split(['-', ' ']);
        let mut end = || usize::from_str_radix(ends.next().unwrap(), 16).unwrap();
        (end()..end()).contains(&bytes.as_ptr().addr()) && line.contains("memfd:")
    })
}

fn until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

#[tokio::test]
async fn bytes_that_outlive_their_link_move_to_private_memory_on_both_sides() {
    let (mut a, mut b) = pair(&[], true);
    let pool = a.loans.pool().clone();
    let own = pooled(&pool, 3 * THRESHOLD);
    let sent = [
        own.slice(5..20_000),
        own.slice(9000..),
        pattern(THRESHOLD + 1),
    ];
    let mut received = Vec::from(sent.each_ref().map(|bytes| a.send(bytes, &mut b)));
    assert!(received.iter().all(|bytes| is_in_file(bytes)));
    let places: Vec<_> = received.iter().map(|bytes| bytes.as_ptr()).collect();
    drop((a, b));
    until(|| pool.in_use() == own.len() && !is_in_file(&own));
    assert!(received.iter().map(|bytes| bytes.as_ptr()).eq(places));
    while !received.is_empty() {
        assert_eq!(received, sent[..received.len()]);
        assert!(!is_in_file(&received.pop().unwrap()));
    }
}

#[tokio::test]
async fn pages_that_the_lender_could_write_again_stay_lent() {
    struct Kept(Arc<crate::memory::Buffer>);
    impl AsRef<[u8]> for Kept {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let shared = Pool::new(MIB);
    let (mut a, mut b) = pair(&[&shared], true);
    let unfrozen = Kept(a.loans.pool().alloc(2 * THRESHOLD).unwrap().into());
    let sent = [
        Bytes::from_owner(unfrozen),
        pooled(&shared, THRESHOLD),
        pattern(4 * THRESHOLD),
    ];
    let [unfrozen, of_shared, staged] = sent.map(|bytes| a.send(&bytes, &mut b));
    drop((a, b));
    until(|| !is_in_file(&staged));
    assert!(is_in_file(&unfrozen) && is_in_file(&of_shared));
    assert_eq!(shared.in_use(), THRESHOLD);
}

#[tokio::test]
async fn borrowers_that_keep_everything_leave_a_quarter_of_a_shared_pool() {
    let pool = Pool::new(MIB);
    let hoard = |_| {
        let (mut a, mut b) = pair(&[&pool], true);
        let kept: Vec<_> = (0..128)
            .map(|_| a.send(&pooled(&pool, THRESHOLD), &mut b))
            .collect();
        (a, b, kept)
    };
    let _hoarders: Vec<_> = (0..4).map(hoard).collect();
    assert_eq!(pool.in_use(), MIB / 4 * 3);
}

/// A server's end whose loans count in `budget`, and its client's.
fn pair_within(budget: &Budget, pools: &[&Pool]) -> (End, End) {
    let (mut server, client) = pair(pools, true);
    server.loans.account = Some(budget.account(usize::MAX));
    (server, client)
}

/// Keeps all that the server lends of the blocks that `make` gives.
fn hoard(server: &mut End, client: &mut End, make: impl Fn() -> Bytes) -> Vec<Bytes> {
    let next = || loop {
        let block = make();
        match server.offer(&block) {
            Lend::Lent(ticket) => return Some(client.take(ticket, block.len(), server)),
            Lend::Later => client.loans.answer_offer(&mut client.doorbell).unwrap(),
            Lend::Refused => return None,
        }
    };
    std::iter::from_fn(next).collect()
}

#[tokio::test]
async fn a_peer_that_never_releases_holds_a_share_of_the_budget_until_it_does() {
    const BLOCK: usize = 256 << 10;
    let shared = Pool::new(256 * MIB);
    let blocks: [&dyn Fn() -> Bytes; 2] = [&|| vec![1; BLOCK].into(), &|| {
        shared.alloc(BLOCK).unwrap().freeze()
    }];
    for make in blocks {
        let budget = Budget::new(64 * MIB, 0);
        let (mut server, mut client) = pair_within(&budget, &[&shared]);
        let kept = hoard(&mut server, &mut client, make);
        let held = kept.len() * BLOCK;
        assert!(held > 0 && (held..=16 * MIB).contains(&budget.used()));
        // A handler's buffer is then sent by copy.
        let own = server.loans.pool().alloc(BLOCK).unwrap().freeze();
        assert!(matches!(server.offer(&own), Lend::Refused));

        let (mut server_of_other, mut other) = pair_within(&budget, &[&shared]);
        assert!(!hoard(&mut server_of_other, &mut other, make).is_empty());
        drop((server, server_of_other, other, own));
        assert!(budget.used() >= held);
        drop(kept);
        until(|| budget.used() == 0);
    }
}

#[tokio::test]
async fn a_server_with_nothing_to_spare_still_reads_in_place() {
    let budget = Budget::new(8 * MIB, 0);
    let (mut server, mut client) = pair_within(&budget, &[]);
    for (len, charged) in [(2 * MIB, 0), (MIB / 2, MIB / 2)] {
        let [first, second] = [(); 2].map(|()| pooled(client.loans.pool(), len));
        let kept = client.send(&first, &mut server);
        assert_eq!(budget.used(), charged);
        assert_eq!(client.send(&second, &mut server), second);
        assert!(kept == first && is_in_file(&kept));
    }
    drop(server);
    assert_eq!(budget.used(), 0);
}
