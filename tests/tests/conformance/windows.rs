//! Flow control: one call's trouble is not another's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use futures_util::future::join_all;
use ringcall::{Streaming, Transport};
use ringcall_tests::mirror::{Blob, Order};

use crate::harness::{Client, KIB, MIB, Route, endless};

on_every_transport!(
    many_unread_streams_stop_no_other_call,
    messages_larger_than_a_window_move,
    a_small_call_overtakes_large_messages,
    thousands_of_kept_buffers_stay_intact_and_stall_nothing,
);

on_any_transport!(
    unread_replies_stop_their_sender_and_no_other_call,
    unread_empty_replies_stop_their_sender_too,
    unread_requests_stop_their_sender_and_no_other_call,
);

/// Makes calls until `sent` has stopped growing, and fails if it passes `most` first.
async fn stalls_at(client: &Client, most: u64, sent: impl AsyncFn() -> u64) -> u64 {
    let mut before = 0;
    loop {
        for _ in 0..50 {
            client.ping().await;
        }
        let now = sent().await;
        assert!(now <= most, "{now} messages were sent that nobody read");
        if now > 0 && now == before {
            return now;
        }
        before = now;
    }
}

async fn replies_stall_and_resume(route: Route, size: usize, most: u64) {
    let (_server, client) = route.pair().await;
    let mut replies = client.mirror.produce(endless("made", size)).await.unwrap();
    let made = stalls_at(&client, most, async || client.count("made").await).await;
    for id in 0..made + made.min(1000) + 1 {
        let blob = replies.get_mut().message().await.unwrap().unwrap();
        blob.check(id, size).unwrap();
    }
}

async fn unread_replies_stop_their_sender_and_no_other_call(route: Route) {
    replies_stall_and_resume(route, 64 * KIB, 256).await;
}

async fn unread_empty_replies_stop_their_sender_too(route: Route) {
    replies_stall_and_resume(route, 0, 200_000).await;
}

async fn unread_requests_stop_their_sender_and_no_other_call(route: Route) {
    let (_server, client) = route.pair().await;
    let (taken, enough) = (
        Arc::new(AtomicU64::new(0)),
        Arc::new(AtomicBool::new(false)),
    );
    let items = std::iter::repeat(Blob::new(0, 64 * KIB).data).take_while({
        let (taken, enough) = (taken.clone(), enough.clone());
        move |_| !enough.load(Ordering::SeqCst) && taken.fetch_add(1, Ordering::SeqCst) < u64::MAX
    });
    let probe = client.probe.clone();
    let upload = tokio::spawn(async move {
        let items = Streaming::iter(items);
        probe.hold_then_read("upload".into(), items).await
    });

    stalls_at(&client, 256, async || taken.load(Ordering::SeqCst)).await;
    enough.store(true, Ordering::SeqCst);
    client.probe.record("upload released").await.unwrap();
    let read = upload.await.unwrap().unwrap();
    assert_eq!(read, taken.load(Ordering::SeqCst));
}

async fn many_unread_streams_stop_no_other_call(route: Route) {
    let (_server, client) = route.pair().await;
    let calls = (0..16).map(|_| client.mirror.produce(endless("made", 64 * KIB)));
    let unread: Vec<_> = join_all(calls).await;
    assert!(unread.iter().all(Result::is_ok));
    stalls_at(&client, 16 * 256, async || client.count("made").await).await;
    client.call_every_way(4, MIB).await;
}

async fn messages_larger_than_a_window_move(route: Route) {
    let (_server, client) = route.pair().await;
    client.call_every_way(2, 6 * MIB).await;
}

async fn a_small_call_overtakes_large_messages(route: Route) {
    let (server, client) = route.pair().await;
    // Shared memory would hand the message over whole. With this much taken it has to cut it up.
    let pool = client.channel.pool();
    let shared = route.transport() == Transport::SharedMemory;
    let _taken = shared.then(|| pool.alloc(pool.limit() / 2).unwrap());

    // With the server stopped, the large request is sure to be under way before the small one.
    server.process.stop();
    let mut large = client
        .probe
        .record_padded("large", Blob::new(1, 32 * MIB).data);
    let mut small = client.probe.count("large");
    assert!(futures_util::poll!(&mut large).is_pending());
    assert!(futures_util::poll!(&mut small).is_pending());
    server.process.resume();

    assert_eq!(small.await.unwrap(), 0, "the large request arrived first");
    large.await.unwrap();
    assert_eq!(client.count("large").await, 1);
}

async fn thousands_of_kept_buffers_stay_intact_and_stall_nothing(route: Route) {
    let (server, client) = route.pair().await;
    let mut kept = Vec::new();
    for (count, size) in [(4000, 3 * KIB), (200, 128 * KIB)] {
        let mut replies = client
            .mirror
            .produce(Order::new(count, size))
            .await
            .unwrap();
        for id in 0..count {
            let blob = replies.get_mut().message().await.unwrap().unwrap();
            kept.push((blob, id, size));
        }
    }
    client.call_every_way(4, 256 * KIB).await;
    drop((client, server));
    for (blob, id, size) in kept {
        blob.check(id, size).unwrap();
    }
}
