//! Statuses, metadata and trailers.

use ringcall::metadata::MetadataValue;
use ringcall::{Bytes, Code, MetadataMap, Request, Streaming};
use ringcall_tests::mirror::{Blob, Failure, Order};

use crate::harness::{KIB, Route, failure};

on_every_transport!(metadata_larger_than_a_packet_arrives_whole);

on_any_transport!(
    every_code_arrives_with_its_message_details_and_metadata,
    a_stream_fails_only_after_the_messages_before_its_error,
    metadata_travels_both_ways_in_every_kind_of_call,
    metadata_of_one_call_does_not_reach_the_next,
    invalid_metadata_fails_the_call_before_it_is_sent,
    an_error_in_the_stream_of_requests_fails_the_call,
);

fn sample() -> MetadataMap {
    let every_byte: Vec<u8> = (0..=255).collect();
    let mut map = MetadataMap::new();
    map.append("tenant", MetadataValue::from_static("first"));
    map.append("empty", MetadataValue::from_static(""));
    map.append("tenant", MetadataValue::from_static("second, with spaces"));
    map.append_bin("raw-bin", MetadataValue::from_bytes(&every_byte));
    map
}

fn with<T>(metadata: &MetadataMap, message: T) -> Request<T> {
    Request::from_parts(metadata.clone(), Default::default(), message)
}

fn failing(count: u64, code: i32) -> Order {
    let failure = Failure {
        code,
        message: "ça a échoué\n100% ☹".into(),
        details: Blob::new(1, 300).data,
    };
    Order {
        failure: Some(failure),
        ..Order::new(count, 100)
    }
}

async fn every_code_arrives_with_its_message_details_and_metadata(route: Route) {
    let (_server, client) = route.pair().await;
    for code in 1..=16 {
        let order = failing(0, code);
        let sent = order.failure.clone().unwrap();
        let outcome = client.mirror.make(with(&sample(), order)).await;
        let status = failure(outcome, code.into());
        assert_eq!(status.message(), sent.message);
        assert_eq!(status.details(), sent.details);
        assert_eq!(status.metadata(), &sample());
        assert!(status.may_have_run());
    }
}

async fn a_stream_fails_only_after_the_messages_before_its_error(route: Route) {
    let (_server, client) = route.pair().await;
    let request = with(&sample(), failing(200, Code::Aborted.into()));
    let mut replies = client.mirror.produce(request).await.unwrap().into_inner();
    for id in 0..200 {
        let blob = replies.message().await.unwrap().unwrap();
        blob.check(id, 100).unwrap();
    }
    let status = failure(replies.message().await, Code::Aborted);
    assert_eq!(status.details(), Blob::new(1, 300).data);
    assert_eq!(status.metadata(), &sample());
    assert!(replies.message().await.unwrap().is_none());
}

async fn round_trip(route: Route, sent: MetadataMap) {
    let (_server, client) = route.pair().await;
    let (mirror, order) = (&client.mirror, Order::new(3, 10));

    let echoed = mirror.echo(with(&sent, Blob::new(1, 10))).await.unwrap();
    assert_eq!(echoed.metadata(), &sent);
    let absorbed = mirror.absorb(with(&sent, order.blobs())).await.unwrap();
    assert_eq!(absorbed.metadata(), &sent);

    let produced = mirror.produce(with(&sent, order.clone())).await.unwrap();
    let reflected = mirror.reflect(with(&sent, order.blobs())).await.unwrap();
    for mut response in [produced, reflected] {
        assert_eq!(response.metadata(), &sent);
        order.check(response.get_mut()).await.unwrap();
        let trailers = response.get_mut().trailers().await.unwrap();
        assert_eq!(trailers.as_ref(), Some(&sent));
    }
}

async fn metadata_travels_both_ways_in_every_kind_of_call(route: Route) {
    round_trip(route, sample()).await;
}

async fn metadata_larger_than_a_packet_arrives_whole(route: Route) {
    let mut metadata = sample();
    let large = MetadataValue::from_bytes(&Blob::new(1, 12 * KIB).data);
    metadata.append_bin("large-bin", large);
    round_trip(route, metadata).await;
}

async fn metadata_of_one_call_does_not_reach_the_next(route: Route) {
    let (_server, client) = route.pair().await;
    for _ in 0..50 {
        let call = client.mirror.echo(Blob::default()).metadata("tenant", "t1");
        assert_eq!(call.await.unwrap().metadata().get("tenant").unwrap(), "t1");
        let plain = client.mirror.echo(Blob::default()).await.unwrap();
        assert!(plain.metadata().is_empty(), "{:?}", plain.metadata());
    }
}

async fn invalid_metadata_fails_the_call_before_it_is_sent(route: Route) {
    let (_server, client) = route.pair().await;
    for (key, value) in [("two words", "fine"), ("fine", "two\r\nlines")] {
        let outcome = client.probe.record("ran").metadata(key, value).await;
        assert!(!failure(outcome, Code::InvalidArgument).may_have_run());
    }
    assert_eq!(client.count("ran").await, 0);
}

async fn an_error_in_the_stream_of_requests_fails_the_call(route: Route) {
    let (_server, client) = route.pair().await;
    client.probe.record("upload released").await.unwrap();
    let (sender, items) = Streaming::channel(2);
    sender.send(Bytes::from_static(b"half")).await.unwrap();
    sender.fail(ringcall::Status::data_loss("bad disk")).await;
    // Above all, the handler must not take half an upload for the whole.
    let outcome = client.probe.hold_then_read("upload".into(), items).await;
    assert_eq!(failure(outcome, Code::DataLoss).message(), "bad disk");
    client.ping().await;
}
