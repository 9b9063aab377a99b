//! The four kinds of call.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use ringcall::{Body, Bytes, Code, Method, Request, Shape, Streaming};
use ringcall_tests::mirror::{Blob, Order};
use tokio::task::JoinSet;

use crate::harness::{Client, KIB, Route, failure};

on_every_transport!(
    every_kind_of_call_gives_the_right_replies,
    a_thousand_calls_at_once_each_get_their_own_reply,
    tasks_share_a_connection_for_calls_of_every_kind,
    one_server_serves_many_connections,
    a_handler_sees_its_method_and_its_caller,
    the_owner_of_sent_bytes_may_use_the_channel_as_it_drops,
);

on_any_transport!(
    streams_may_be_empty,
    a_two_way_call_replies_before_its_requests_end,
    a_handler_may_reply_without_reading_its_requests,
    replies_come_in_the_order_that_handlers_finish,
    a_stream_outlives_its_stub_and_channel,
);

async fn every_kind_of_call_gives_the_right_replies(route: Route) {
    let (_server, client) = route.pair().await;
    client.call_every_way(1, 32).await;
    client.call_every_way(500, 32).await;
}

async fn streams_may_be_empty(route: Route) {
    let (_server, client) = route.pair().await;
    client.call_every_way(0, 32).await;
}

async fn a_two_way_call_replies_before_its_requests_end(route: Route) {
    let (_server, client) = route.pair().await;
    let (sender, requests) = Streaming::<Blob>::channel(1);
    let call = client.mirror.reflect(requests.map(Result::unwrap));
    let mut replies = call.await.unwrap().into_inner();
    for id in 0..50 {
        sender.send(Blob::new(id, 100)).await.unwrap();
        let reply = replies.message().await.unwrap().unwrap();
        reply.check(id, 100).unwrap();
    }
    drop(sender);
    assert!(replies.message().await.unwrap().is_none());
}

async fn a_handler_may_reply_without_reading_its_requests(route: Route) {
    let (_server, client) = route.pair().await;
    let wrong = Blob {
        id: 1,
        data: Bytes::from_static(b"not what blob 1 holds"),
    };
    let status = client.mirror.absorb(stream::repeat(wrong)).await;
    assert_eq!(status.unwrap_err().code(), ringcall::Code::DataLoss);
    client.ping().await;
}

async fn replies_come_in_the_order_that_handlers_finish(route: Route) {
    let (_server, client) = route.pair().await;
    let first = client.start_hold("first").await;
    let second = client.start_hold("second").await;
    client.finish_hold("second", second).await;
    assert!(!first.is_finished());
    client.finish_hold("first", first).await;
}

async fn a_thousand_calls_at_once_each_get_their_own_reply(route: Route) {
    let (_server, client) = route.pair().await;
    let calls = (0..1000).map(|id| client.echo(id, id as usize));
    for outcome in join_all(calls).await {
        outcome.unwrap();
    }
}

async fn tasks_share_a_connection_for_calls_of_every_kind(route: Route) {
    let (_server, client) = route.pair().await;
    let mut tasks = JoinSet::new();
    for task in 0..32 {
        let client = client.clone();
        tasks.spawn(async move { client.call_every_way(8, task * task * 37).await });
    }
    tasks.join_all().await;
    assert_eq!(client.channel.counters().calls, 32 * 4);
}

async fn one_server_serves_many_connections(route: Route) {
    let (server, _client) = route.pair().await;
    let clients = join_all((0..8).map(|_| Client::connect(&server.address))).await;
    join_all(clients.iter().map(|client| client.call_every_way(8, KIB))).await;
}

async fn a_stream_outlives_its_stub_and_channel(route: Route) {
    let (_server, client) = route.pair().await;
    let order = Order::new(64, 64 * KIB);
    let mut replies = client.mirror.produce(order.clone()).await.unwrap();
    drop(client);
    order.check(replies.get_mut()).await.unwrap();
}

async fn a_handler_sees_its_method_and_its_caller(route: Route) {
    let (server, client) = route.pair().await;
    let caller = client.probe.caller().await.unwrap();
    let peer = client.channel.peer().unwrap();
    assert_eq!(caller.method, "Probe/caller");
    assert_eq!(caller.scheme, route.transport().scheme());
    assert_eq!(caller.remote_addr, peer.local_addr());
    assert_eq!(caller.remote_addr.is_none(), route == Route::SocketFile);
    if matches!(route, Route::Shm | Route::SocketFile) {
        assert_eq!(caller.uid, Some(rustix::process::geteuid().as_raw()));
        assert_eq!(caller.pid, Some(std::process::id() as i32));
        let server_pid = server.process.pid().as_raw_pid();
        assert_eq!(peer.process().unwrap().pid, Some(server_pid));
    } else {
        assert_eq!((caller.uid, caller.pid), (None, None));
    }
}

async fn the_owner_of_sent_bytes_may_use_the_channel_as_it_drops(route: Route) {
    struct Owner(
        Vec<u8>,
        ringcall::Channel,
        tokio::sync::mpsc::UnboundedSender<u64>,
    );

    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Owner {
        fn drop(&mut self) {
            self.2.send(self.1.counters().calls).unwrap();
        }
    }

    let (_server, client) = route.pair().await;
    let (report, mut dropped) = tokio::sync::mpsc::unbounded_channel();
    for (calls, size) in [(1, 12 << 10), (2, 1 << 20)] {
        let mut blob = Blob::new(1, size);
        let owner = Owner(blob.data.to_vec(), client.channel.clone(), report.clone());
        blob.data = ringcall::Bytes::from_owner(owner);
        client.mirror.echo(blob).await.unwrap();
        assert_eq!(dropped.recv().await, Some(calls));
    }

    static ABSENT: Method = Method::new("test.Absent", "Call", Shape::Unary, "raw");
    let owner = Owner(vec![0; 8], client.channel.clone(), report);
    let request = Request::new(Body::One(Bytes::from_owner(owner).into()));
    let call = client.channel.call(&ABSENT, Ok(request), |outcome| outcome);
    failure(call.await, Code::Unimplemented);
    assert_eq!(dropped.recv().await, Some(3));
}
