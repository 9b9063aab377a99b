//! What set-up makes of each card.

use std::collections::HashMap;

use super::*;
use crate::memory::Pool;
use crate::transport::rdma::traffic::pooled;

fn details(card: Profile) -> HashMap<&'static str, String> {
    let (_fabric, links) = connect(0, [card; 2]);
    links[0].details().into_iter().collect()
}

#[test]
fn each_card_gets_what_it_can_do() {
    // The inline size, and then: a shared receive queue, atomics, and READs into pools.
    for (card, inline, expected) in [
        (MLX5, 236, [true, false, true]),
        (BNXT_RE, 96, [true, true, true]),
        (IRDMA_ROCE, 96, [false, false, true]),
        (IRDMA_IWARP, 96, [false, false, false]),
        (ERDMA, 96, [false, true, false]),
        (MANA, 220, [false, false, true]),
        (SOFT_ROCE, 220, [true, false, true]),
        (SOFT_IWARP, 80, [false, false, true]),
    ] {
        let details = details(card);
        let found = [
            details["shared receive queue"] == "yes",
            details["atomics"] == "yes",
            details["tried"].contains("closed memory yes"),
        ];
        assert_eq!(found, expected, "{}", card.name);
        assert_eq!(details["inline size"], inline.to_string(), "{}", card.name);
        assert_eq!(details["one-sided regions"], "yes", "{}", card.name);
    }
}

#[test]
fn what_a_card_claims_and_cannot_do_is_not_used() {
    let boastful = details(Profile {
        atomics: Atomics::Broken,
        shared_queues: SharedQueues::Broken,
        ..BNXT_RE
    });
    let used = ["atomics", "shared receive queue", "one-sided regions"].map(|it| &boastful[it]);
    assert_eq!(used, ["no", "no", "yes"]);
    assert_eq!(
        details(Profile { reads: 0, ..MLX5 })["one-sided regions"],
        "no"
    );
}

#[test]
fn a_deep_receive_queue_is_filled_on_a_card_that_takes_only_short_chains() {
    let depths = [1024; 2];
    let (fabric, mut links) = connect(0, [Profile { depths, ..MANA }; 2]);
    let before = links[1].counters().pinned_bytes;
    for _ in 0..4000 {
        Traffic::small(1, 0).turn(&mut links[0]).unwrap();
        finish(
            &fabric,
            &mut links,
            &mut [Traffic::default(), Traffic::small(0, 1)],
        );
    }
    assert!(links[1].counters().pinned_bytes > 200 * before);
}

#[test]
fn only_the_pool_of_the_device_is_registered_for_writing() {
    let (fabric, mut links) = connect(0, defaults());
    let pools = [links[0].pool().unwrap(), Pool::new(8 * MIB)];
    let buffers = pools.each_ref().map(|pool| pooled(pool, &vec![1; MIB]));
    finish(&fabric, &mut links, &mut Traffic::lending(&buffers));
    assert_eq!(buffers.map(|it| fabric.may_write(&it)), [true, false]);
}
