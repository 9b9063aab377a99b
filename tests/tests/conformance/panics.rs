//! A handler's panic fails its own call and nothing else.

use ringcall::Code;

use crate::harness::{Route, failure};

on_any_transport!(
    a_panic_fails_only_its_call_whether_spawned_or_in_place,
    a_panic_in_a_stream_of_replies_fails_only_its_call,
);

async fn a_panic_fails_only_its_call_whether_spawned_or_in_place(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    // A method's first calls are spawned, and many quick ones earn it polling in place.
    for (quick_calls, yields) in [(0, 0), (300, 0), (300, 2)] {
        for _ in 0..quick_calls {
            client.probe.maybe_panic(false, 0).await.unwrap();
        }
        let status = failure(client.probe.maybe_panic(true, yields).await, Code::Internal);
        assert!(status.may_have_run());
        assert!(!status.message().contains("secret"), "{status}");
    }
    client.finish_hold("bystander", held).await;
}

async fn a_panic_in_a_stream_of_replies_fails_only_its_call(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    let mut numbers = client.probe.count_then_panic(3).await.unwrap();
    for number in 0..3 {
        assert_eq!(numbers.message().await.unwrap(), Some(number));
    }
    failure(numbers.message().await, Code::Internal);
    client.finish_hold("bystander", held).await;
}
