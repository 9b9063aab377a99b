//! Calls that keep their order, and calls that get no reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, poll};
use ringcall::{Bytes, Channel, Code, ServerBuilder, Status};
use ringcall_tests::role::Settings;
use tokio::sync::{Semaphore, mpsc};
use tower::limit::ConcurrencyLimitLayer;

use crate::harness::{Client, KIB, Local, MIB, Route, assert_mentions, failure};

on_every_transport!(
    calls_of_every_size_start_in_the_order_of_their_first_polls_and_one_at_a_time,
    one_way_calls_all_run_though_the_channel_is_dropped_at_once,
);

on_any_transport!(
    the_order_holds_while_connecting_and_through_layers,
    a_waiting_ordered_call_holds_up_no_other_method_or_connection,
    a_balanced_channel_refuses_ordered_calls_and_its_members_take_them,
    a_one_way_call_ends_before_its_handler_and_a_flood_is_held_back,
    one_way_calls_wait_for_a_server_at_its_max_calls,
    one_way_calls_that_have_arrived_outlive_the_age_and_grace_of_their_connection,
    only_the_server_makes_a_method_one_way,
    a_channels_timeout_covers_the_wait_for_an_earlier_call_in_a_layer,
);

#[ringcall::service]
trait Log {
    #[rpc(ordered)]
    async fn append(&self, number: u64, data: Bytes) -> Result<(), Status>;
    #[rpc(ordered, one_way)]
    async fn post(&self, number: u64, data: Bytes) -> Result<(), Status>;
    /// Waits for a permit of the gate.
    #[rpc(ordered)]
    async fn pause(&self) -> Result<(), Status>;
    /// The same, and then records its number.
    #[rpc(one_way)]
    async fn note(&self, number: u64) -> Result<(), Status>;
}

struct Handler {
    seen: mpsc::UnboundedSender<u64>,
    is_busy: AtomicBool,
    gate: Arc<Semaphore>,
}

impl Log for Handler {
    async fn append(&self, number: u64, _: Bytes) -> Result<(), Status> {
        assert!(!self.is_busy.swap(true, Ordering::SeqCst));
        if number.is_multiple_of(3) {
            tokio::task::yield_now().await;
        }
        self.seen.send(number).unwrap();
        self.is_busy.store(false, Ordering::SeqCst);
        Ok(())
    }

    async fn post(&self, number: u64, data: Bytes) -> Result<(), Status> {
        self.append(number, data).await
    }

    async fn pause(&self) -> Result<(), Status> {
        self.gate.acquire().await.unwrap().forget();
        Ok(())
    }

    async fn note(&self, number: u64) -> Result<(), Status> {
        self.pause().await?;
        self.seen.send(number).unwrap();
        Ok(())
    }
}

struct Rig {
    server: Local,
    seen: mpsc::UnboundedReceiver<u64>,
    gate: Arc<Semaphore>,
}

impl Rig {
    async fn new(route: Route, adjust: fn(ServerBuilder) -> ServerBuilder) -> Self {
        let ((sender, seen), gate) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(0)));
        let service = LogServer::new(Handler {
            seen: sender,
            is_busy: false.into(),
            gate: gate.clone(),
        });
        let server = route.local(|it| adjust(it).add_service(service)).await;
        Self { server, seen, gate }
    }

    async fn connect(&self) -> LogClient {
        Client::connect(&self.server.address).await.channel.into()
    }

    async fn take(&mut self, count: u64) -> Vec<u64> {
        let mut numbers = Vec::new();
        while (numbers.len() as u64) < count {
            numbers.push(self.seen.recv().await.unwrap());
        }
        numbers
    }
}

fn data(number: u64) -> Bytes {
    let sizes = [0, 0, 0, 30, 30, 900, 5 * KIB, 70 * KIB, MIB];
    vec![0; fastrand::Rng::with_seed(number).choice(sizes).unwrap()].into()
}

/// Polls each call once in order, and then waits for them from the last to the first.
async fn send_backwards(log: &LogClient, count: u64) {
    let mut calls = Vec::new();
    for number in 0..count {
        let mut call = match number % 4 {
            0 => log.post(number, data(number)),
            _ => log.append(number, data(number)),
        };
        match poll!(&mut call) {
            std::task::Poll::Ready(ended) => ended.unwrap(),
            std::task::Poll::Pending => calls.push(call),
        }
    }
    for call in calls.into_iter().rev() {
        call.await.unwrap();
    }
}

async fn calls_of_every_size_start_in_the_order_of_their_first_polls_and_one_at_a_time(
    route: Route,
) {
    let mut rig = Rig::new(route, |it| it.max_calls_per_connection(50)).await;
    let count = if route.is_emulated() { 60 } else { 400 };
    send_backwards(&rig.connect().await, count).await;
    assert_eq!(rig.take(count).await, Vec::from_iter(0..count));
}

async fn the_order_holds_while_connecting_and_through_layers(route: Route) {
    let mut rig = Rig::new(route, |it| it).await;
    let builder = || Settings::default().channel(&rig.server.address);
    let (lazy, layered) = (builder().lazy(), builder());
    send_backwards(&lazy.into(), 50).await;
    assert_eq!(rig.take(50).await, Vec::from_iter(0..50));

    // It holds each call back for a time of its own.
    let dawdle = tower::layer::layer_fn(|next: ringcall::middleware::Next| {
        tower::service_fn(move |request| {
            let pause = Duration::from_millis(fastrand::u64(..4));
            let next = next.clone();
            tokio::time::sleep(pause).then(|()| tower::ServiceExt::oneshot(next, request))
        })
    });
    // A call that overtook another would get the only permit, and wait for that one.
    let layered = layered.layer(dawdle).layer(ConcurrencyLimitLayer::new(1));
    let log = LogClient::from(layered.connect().await.unwrap());
    let mut calls = Vec::from_iter((0..25).map(|number| log.append(number, data(number))));
    try_join_all(&mut calls).await.unwrap();
    assert_eq!(rig.take(25).await, Vec::from_iter(0..25));
}

async fn a_waiting_ordered_call_holds_up_no_other_method_or_connection(route: Route) {
    let mut rig = Rig::new(route, |it| it).await;
    let (log, other) = (rig.connect().await, rig.connect().await);
    let (mut paused, mut behind) = (log.pause(), log.append(1, Bytes::new()));
    assert!(poll!(&mut paused).is_pending() && poll!(&mut behind).is_pending());
    let late = log.append(2, Bytes::new());
    let late = late.timeout(Duration::from_millis(20)).await;
    failure(late, Code::DeadlineExceeded);
    Client::from(log.as_ref().clone()).ping().await;
    other.append(3, Bytes::new()).await.unwrap();

    rig.gate.add_permits(1);
    tokio::try_join!(paused, behind, log.append(4, Bytes::new())).unwrap();
    assert_eq!(rig.take(3).await, [3, 1, 4]);
}

async fn a_balanced_channel_refuses_ordered_calls_and_its_members_take_them(route: Route) {
    let mut rig = Rig::new(route, |it| it).await;
    let balanced = Settings::default().balanced(&[&rig.server.address]);
    let balanced: Channel = balanced.connect().await.unwrap();
    let refused = LogClient::from(balanced.clone()).pause().await;
    assert_mentions(failure(refused, Code::FailedPrecondition), &["members"]);

    let [member] = <[_; 1]>::try_from(balanced.members()).unwrap();
    let log = LogClient::from(member);
    log.append(1, Bytes::new()).await.unwrap();
    assert_eq!(balanced.counters().calls, 1);
    drop(balanced);
    log.append(2, Bytes::new()).await.unwrap();
    assert_eq!(log.as_ref().counters().calls, 2);
    assert_eq!(rig.take(2).await, [1, 2]);
}

async fn one_way_calls_all_run_though_the_channel_is_dropped_at_once(route: Route) {
    let mut rig = Rig::new(route, |it| it).await;
    let log = rig.connect().await;
    log.note(1000).await.unwrap();
    for number in 0..100 {
        log.post(number, data(number)).await.unwrap();
    }
    drop(log);
    assert_eq!(rig.take(100).await, Vec::from_iter(0..100));
    rig.gate.add_permits(1);
    assert_eq!(rig.take(1).await, [1000]);
    drop(rig.server.shutdown);
    rig.server.serving.await.unwrap().unwrap();
}

async fn a_one_way_call_ends_before_its_handler_and_a_flood_is_held_back(route: Route) {
    let mut rig = Rig::new(route, |it| it.max_calls_per_connection(8)).await;
    let log = rig.connect().await;
    for number in 0..8 {
        log.note(number).await.unwrap();
    }
    let held = log.note(8).timeout(Duration::from_millis(50)).await;
    assert!(!failure(held, Code::DeadlineExceeded).may_have_run());
    rig.gate.add_permits(1000);
    for number in 8..1000 {
        log.note(number).await.unwrap();
    }
    let mut seen = rig.take(1000).await;
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..1000));
}

async fn one_way_calls_wait_for_a_server_at_its_max_calls(route: Route) {
    let mut rig = Rig::new(route, |it| it.max_calls(4)).await;
    let log = rig.connect().await;
    let sent = join_all((0..50).map(|number| log.note(number))).await;
    assert!(sent.iter().all(Result::is_ok));
    let probe = Client::from(log.as_ref().clone());
    crate::harness::until(async || probe.echo(1, 8).await.is_err()).await;
    rig.gate.add_permits(50);
    let mut seen = rig.take(50).await;
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..50));
}

async fn one_way_calls_that_have_arrived_outlive_the_age_and_grace_of_their_connection(
    route: Route,
) {
    let mut rig = Rig::new(route, |server| {
        let server = server.max_connection_age(Duration::from_secs(1));
        server.max_connection_age_grace(Duration::from_millis(10))
    })
    .await;
    let log = rig.connect().await;
    let mut paused = log.pause();
    assert!(poll!(&mut paused).is_pending());
    log.post(7, Bytes::new()).await.unwrap();
    failure(paused.await, Code::Unavailable);
    assert_eq!(rig.take(1).await, [7]);
}

mod changed {
    #[ringcall::service]
    pub(super) trait Log {
        #[rpc(one_way)]
        async fn pause(&self) -> Result<(), ringcall::Status>;
    }
}

async fn only_the_server_makes_a_method_one_way(route: Route) {
    let rig = Rig::new(route, |it| it).await;
    let log = rig.connect().await;
    let changed = changed::LogClient::from(log.as_ref().clone());
    changed.pause().await.unwrap();
    // This would wait behind it for ever, as would the server's end.
    log.append(1, Bytes::new()).await.unwrap();
    drop((log, changed, rig.server.shutdown));
    rig.server.serving.await.unwrap().unwrap();
}

async fn a_channels_timeout_covers_the_wait_for_an_earlier_call_in_a_layer(route: Route) {
    let rig = Rig::new(route, |it| it).await;
    let channel = Settings::default().channel(&rig.server.address);
    let channel = channel.timeout(Duration::from_millis(20));
    let log = LogClient::from(channel.layer(ConcurrencyLimitLayer::new(0)).lazy());
    let log = log.max_decoding_message_size(KIB);
    // The first is polled only once, so it stays in the layers.
    let mut first = log.append(0, Bytes::new());
    assert!(poll!(&mut first).is_pending());
    failure(log.append(1, Bytes::new()).await, Code::DeadlineExceeded);
}
