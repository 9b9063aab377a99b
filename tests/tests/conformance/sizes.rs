//! Messages of every size up to the limit, and one byte more.

use futures_util::stream;
use ringcall::prost::Message;
use ringcall::{Code, Status};
use ringcall_tests::mirror::{Blob, Order};
use ringcall_tests::role::Settings;

use crate::harness::{KIB, MIB, Route, assert_mentions, failure};

on_every_transport!(
    every_small_size_arrives_intact,
    sizes_around_each_power_of_two_arrive_intact,
);

on_any_transport!(
    the_default_limit_is_64_mib,
    a_request_over_the_servers_limit_fails_alone,
    a_reply_over_the_clients_limit_fails_alone,
    a_streamed_message_over_the_limit_fails_its_call_alone,
);

const LIMIT: usize = 100_000;

fn limited() -> Settings {
    Settings {
        max_message_size: Some(LIMIT),
        ..Settings::default()
    }
}

/// How much data makes blob 0 this long when it is encoded.
fn data_for(encoded: usize) -> usize {
    let size = encoded - 1 - ringcall::prost::length_delimiter_len(encoded - 5);
    assert_eq!(Blob::new(0, size).encoded_len(), encoded);
    size
}

#[track_caller]
fn assert_one_over<T>(outcome: Result<T, Status>, limit: usize) -> Status {
    let status = failure(outcome, Code::ResourceExhausted);
    let (size, limit) = ((limit + 1).to_string(), limit.to_string());
    assert_mentions(status.message(), &[&size, &limit]);
    status
}

async fn every_small_size_arrives_intact(route: Route) {
    let (_server, client) = route.pair().await;
    for size in 0..=600 {
        client.echo(0, size).await.unwrap();
    }
}

async fn sizes_around_each_power_of_two_arrive_intact(route: Route) {
    let (_server, client) = route.pair().await;
    for power in (10..=16).map(|shift| 1 << shift) {
        // Whatever the headers take, one of these fills a packet to its last byte.
        for size in power - 64..=power + 1 {
            client.echo(0, size).await.unwrap();
        }
    }
    for power in [128 * KIB, 256 * KIB, MIB, 4 * MIB] {
        for encoded in power - 1..=power + 1 {
            client.echo(0, data_for(encoded)).await.unwrap();
        }
    }
}

async fn the_default_limit_is_64_mib(route: Route) {
    let (_server, client) = route.pair().await;
    client.echo(0, data_for(64 * MIB)).await.unwrap();
    let over = data_for(64 * MIB + 1);
    assert_one_over(client.echo(0, over).await, 64 * MIB);
    assert_one_over(client.mirror.make(Order::new(1, over)).await, 64 * MIB);
}

async fn a_request_over_the_servers_limit_fails_alone(route: Route) {
    let (_server, client) = route.pair_with(limited(), Settings::default()).await;
    let held = client.start_hold("bystander").await;
    client.echo(0, data_for(LIMIT)).await.unwrap();
    let status = assert_one_over(client.echo(0, data_for(LIMIT + 1)).await, LIMIT);
    assert!(!status.may_have_run());
    client.finish_hold("bystander", held).await;
}

async fn a_reply_over_the_clients_limit_fails_alone(route: Route) {
    let (_server, client) = route.pair_with(Settings::default(), limited()).await;
    let held = client.start_hold("bystander").await;
    let make = |encoded| client.mirror.make(Order::new(1, data_for(encoded)));
    let largest = make(LIMIT).await.unwrap().into_inner();
    largest.check(0, data_for(LIMIT)).unwrap();
    assert!(assert_one_over(make(LIMIT + 1).await, LIMIT).may_have_run());
    client.finish_hold("bystander", held).await;
}

async fn a_streamed_message_over_the_limit_fails_its_call_alone(route: Route) {
    let (_server, client) = route.pair_with(limited(), limited()).await;
    let held = client.start_hold("bystander").await;
    let over = data_for(LIMIT + 1);

    let requests = stream::iter([Blob::new(0, 10), Blob::new(0, over)]);
    assert_one_over(client.mirror.absorb(requests).await, LIMIT);

    let first_reply = async {
        let mut replies = client.mirror.produce(Order::new(1, over)).await?;
        replies.get_mut().message().await
    };
    assert_one_over(first_reply.await, LIMIT);
    client.finish_hold("bystander", held).await;
}
