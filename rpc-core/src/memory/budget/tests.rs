use std::sync::atomic::AtomicBool;
use std::task::Wake;

use super::*;

const MIB: usize = 1 << 20;

/// Each part of it has 12 MiB.
fn budget() -> Budget {
    Budget::new(64 * MIB, 8 * MIB)
}

fn claim(account: &Account, depth: u8, bytes: usize) -> Result<Charge, Claim> {
    account.claim(
        Purpose::Requests,
        Class::new(depth, bytes),
        bytes,
        Waker::noop(),
    )
}

/// Claims until one has to wait.
fn fill(account: &Account, depth: u8, bytes: usize) -> (Vec<Charge>, Claim) {
    let mut held = Vec::new();
    loop {
        match claim(account, depth, bytes) {
            Ok(charge) => held.push(charge),
            Err(waiting) => return (held, waiting),
        }
    }
}

#[test]
fn a_claim_that_waits_is_woken_with_its_memory_in_order_of_arrival() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let budget = budget();
    let [first, second, third] = [(); 3].map(|()| budget.account(usize::MAX));
    let holder = |_| claim(&budget.account(usize::MAX), 0, 4 * MIB).ok();
    let mut held = Vec::from_iter((0..).map_while(holder));
    let flag = Arc::new(Flag(false.into()));
    let waker = Waker::from(flag.clone());
    let earlier =
        (second.claim(Purpose::Requests, Class::new(0, MIB), 4 * MIB, &waker)).unwrap_err();
    let later = claim(&third, 0, MIB).unwrap_err();
    assert!(first.others_wait() && !flag.0.load(Ordering::Relaxed));
    held.swap_remove(0);
    assert!(flag.0.load(Ordering::Relaxed) && later.take().is_none());
    drop(earlier);
    assert!(later.take().is_some());
    drop((held, later));
    assert_eq!(budget.used(), 0);
}

#[test]
fn small_claims_and_nested_calls_pass_a_full_budget() {
    let account = budget().account(usize::MAX);
    let mut all = vec![fill(&account, 0, MIB), fill(&account, 0, 1000)];
    assert!(all[1].0.len() > 1000);
    for depth in 1..=MAX_DEPTH {
        all.push(fill(&account, depth, 8 * MIB));
        assert_eq!(all.last().unwrap().0.len(), 1);
    }
}

#[test]
fn a_claim_that_only_its_reserve_can_take_holds_up_no_other() {
    let budget = budget();
    let _oversized = fill(&budget.account(usize::MAX), 0, 20 * MIB);
    let _next = claim(&budget.account(usize::MAX), 0, 20 * MIB).unwrap_err();
    let (held, _) = fill(&budget.account(usize::MAX), 0, MIB);
    assert_eq!(held.len(), 7, "it gets half, and its own reserve");
}

#[test]
fn an_account_at_its_own_limit_holds_up_no_other() {
    let budget = Budget::new(1 << 30, MIB);
    let _greedy = fill(&budget.account(16 * MIB), 0, MIB);
    assert!(fill(&budget.account(16 * MIB), 0, MIB).0.len() >= 3);
}

#[test]
fn spare_memory_is_never_all_taken() {
    let budget = budget();
    let take_all = |_| {
        let account = budget.account(usize::MAX);
        Vec::from_iter(std::iter::from_fn(|| account.try_charge_spare(4096)))
    };
    let held = Vec::from_iter((0..4).map(take_all));
    let sizes = Vec::from_iter(held.iter().map(|charges| charges.len() * 4096));
    assert_eq!(sizes, [6 * MIB, 3 * MIB, 3 * MIB / 2, 3 * MIB / 4]);
}

#[test]
fn random_claims_stay_within_the_limit_and_are_all_served() {
    for seed in 0..50 {
        let (mut rng, budget) = (fastrand::Rng::with_seed(seed), budget());
        let accounts = [16, 40, 1000].map(|limit| budget.account(limit * MIB));
        let (mut held, mut waiting) = (Vec::<Charge>::new(), Vec::<Claim>::new());
        for round in 0.. {
            let account = &accounts[rng.usize(..3)];
            let bytes = 1 + (rng.usize(..8 * MIB) >> rng.u32(..20));
            let purpose = [Purpose::Requests, Purpose::Replies][rng.usize(..2)];
            match rng.u8(..8) {
                0..4 if round < 500 => {
                    match account.claim(purpose, Class::new(0, bytes), bytes, Waker::noop()) {
                        Ok(charge) => held.push(charge),
                        Err(claim) => waiting.push(claim),
                    }
                }
                4 if round < 500 => held.extend(account.try_charge_spare(bytes)),
                5 if round < 500 && !waiting.is_empty() => {
                    waiting.swap_remove(rng.usize(..waiting.len()));
                }
                _ if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
                _ if round >= 500 => break,
                _ => {}
            }
            waiting.retain(|claim| claim.take().map(|charge| held.push(charge)).is_none());
            assert!(budget.used() <= 64 * MIB, "seed {seed}");
        }
        assert_eq!((waiting.len(), budget.used()), (0, 0), "seed {seed}");
    }
}
