//! Channels over several servers, or with several connections to one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::{join_all, try_join_all};
use futures_util::stream;
use ringcall::{Access, Channel, ChannelBuilder, Code, Status, Streaming};
use ringcall_tests::journal::Journal;
use ringcall_tests::role::Settings;
use tokio::task::JoinHandle;

use crate::harness::{
    Client, HOUR, KIB, Local, Route, assert_mentions, endless, failure, on_a_thread, until,
};

on_every_transport!(a_killed_replica_fails_only_its_calls_in_flight_and_rejoins);

on_any_transport!(
    calls_of_every_kind_are_spread_over_all_servers,
    a_replica_that_shuts_down_under_load_fails_no_call,
    a_removed_server_finishes_its_calls_and_is_then_left,
    several_connections_to_one_server_all_carry_calls,
);

on!(choice [shm: Shm, tcp: Tcp] [
    a_busy_server_is_passed_over,
    an_open_stream_counts_as_load,
    a_server_that_fails_at_once_gets_few_calls_until_it_recovers,
    a_hung_server_is_avoided_however_callers_give_up,
    cancelled_calls_cost_a_sound_server_no_share,
    a_call_that_waited_in_the_client_goes_to_another_server,
    an_empty_or_dead_set_fails_calls_that_never_ran,
    a_bad_address_is_named_and_changes_nothing,
    dropping_the_channel_closes_its_connections_and_stops_its_attempts,
    middleware_and_deadlines_hold,
    a_balanced_channel_has_no_regions_and_no_servers_memory,
    a_balanced_channel_outlives_its_first_runtime,
]);

fn balanced(addresses: &[&str]) -> ChannelBuilder {
    Settings::default().balanced(addresses)
}

async fn with_peers(builder: ChannelBuilder, count: usize) -> Client {
    let client = Client::from(builder.connect().await.unwrap());
    until_peers(&client, count).await;
    client
}

async fn until_peers(client: &Client, count: usize) {
    until(async || client.channel.peers().len() == count).await;
}

async fn servers<const N: usize>(route: Route) -> [Local; N] {
    let servers = join_all([(); N].map(|()| route.local(|builder| builder))).await;
    servers.try_into().ok().unwrap()
}

async fn record(client: &Client, event: &str, times: u64) {
    for _ in 0..times {
        client.probe.record(event).await.unwrap();
    }
}

const CALLERS: usize = 8;

/// Tasks that each make one call after another.
struct Load {
    calls: Arc<AtomicU64>,
    /// The count of calls at which they stop.
    end: Arc<AtomicU64>,
    callers: Vec<JoinHandle<Vec<Status>>>,
}

impl Load {
    async fn start(client: &Client) -> Self {
        let (calls, end) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(!0)));
        let caller = |_| {
            let (client, calls, end) = (client.clone(), calls.clone(), end.clone());
            tokio::spawn(async move {
                let mut failures = Vec::new();
                while calls.fetch_add(1, Ordering::Relaxed) < end.load(Ordering::Relaxed) {
                    failures.extend(client.probe.record("load").await.err());
                }
                failures
            })
        };
        let callers = (0..CALLERS).map(caller).collect();
        until(async || calls.load(Ordering::Relaxed) > 300).await;
        Self {
            calls,
            end,
            callers,
        }
    }

    /// Makes some more calls, and returns the count of all, and the failures.
    async fn finish(self) -> (u64, Vec<Status>) {
        let end = self.calls.load(Ordering::Relaxed) + 1000;
        self.end.store(end, Ordering::Relaxed);
        let failures = try_join_all(self.callers).await.unwrap().concat();
        let calls = self.calls.load(Ordering::Relaxed) - CALLERS as u64;
        (calls, failures)
    }
}

async fn calls_of_every_kind_are_spread_over_all_servers(route: Route) {
    let [a, b, c] = servers(route).await;
    let twice = format!(" {} ", a.address);
    let client = with_peers(balanced(&[&a.address, &b.address, &twice, &c.address]), 3).await;
    record(&client, "call", 600).await;
    let counts = [&a, &b, &c].map(|server| server.journal.count("call"));
    assert_eq!(counts.iter().sum::<u64>(), 600);
    assert!(counts.iter().all(|n| (120..280).contains(n)), "{counts:?}");
    assert_eq!(client.channel.counters().calls, 600);
    assert_eq!(client.channel.peers().len(), 3);
    assert_eq!(client.transport(), route.transport());
    for size in [0, KIB, 300 * KIB] {
        client.call_every_way(3, size).await;
    }
}

async fn a_killed_replica_fails_only_its_calls_in_flight_and_rejoins(route: Route) {
    let [a, b] = servers(route).await;
    let mut doomed = route.remote(Settings::default()).await;
    let client = with_peers(balanced(&[&a.address, &b.address, &doomed.address]), 3).await;
    let load = Load::start(&client).await;
    doomed.process.kill().await;
    let (_, failures) = load.finish().await;
    assert!(failures.len() <= CALLERS, "{failures:?}");
    for status in failures {
        assert!(failure(Err::<(), _>(status), Code::Unavailable).may_have_run());
    }

    doomed.restart().await;
    until_peers(&client, 3).await;
    record(&client, "after", 100).await;
    let restarted = Client::connect(&doomed.address).await;
    assert!(restarted.count("after").await > 0);
    assert_eq!(restarted.count("load").await, 0);
}

async fn a_replica_that_shuts_down_under_load_fails_no_call(route: Route) {
    let [a, b, leaving] = servers(route).await;
    let client = with_peers(balanced(&[&a.address, &b.address, &leaving.address]), 3).await;
    let load = Load::start(&client).await;
    leaving.shutdown.send(()).unwrap();
    leaving.serving.await.unwrap().unwrap();
    let (calls, failures) = load.finish().await;
    assert!(failures.is_empty(), "{failures:?}");
    let runs = [a.journal, b.journal, leaving.journal].map(|journal| journal.count("load"));
    assert_eq!(runs.iter().sum::<u64>(), calls);
}

/// Waits until a server with `max_connections(1)` has room for another client.
async fn until_vacant(server: &Local) {
    until(async || crate::harness::connect(&server.address).await.is_ok()).await;
}

/// Starts a `hold`, and then a call that must wait in the client if the server takes only one.
async fn hold_and_queue(client: &Client, server: &Local) -> [JoinHandle<Result<(), Status>>; 2] {
    let held = client.spawn_hold("held");
    server.journal.wait_for("held started", 1).await;
    let probe = client.probe.clone();
    let queued = tokio::spawn(async move { probe.record("queued").await });
    until(async || client.channel.counters().calls == 2).await;
    [held, queued]
}

async fn a_removed_server_finishes_its_calls_and_is_then_left(route: Route) {
    let old = route.local(|builder| builder.max_connections(1).max_calls_per_connection(1));
    let (old, [new]) = (old.await, servers(route).await);
    let client = with_peers(balanced(&[&old.address]), 1).await;
    let calls = hold_and_queue(&client, &old).await;
    client.channel.set_addresses([&new.address]).unwrap();
    record(&client, "later", 20).await;
    assert_eq!(new.journal.count("later"), 20);

    old.journal.record("held released");
    for call in calls {
        call.await.unwrap().unwrap();
    }
    assert_eq!(old.journal.count("queued"), 1);
    until_vacant(&old).await;

    // An address that stays keeps its connection, and a new one is connected with no call.
    let both = [&old.address, &new.address];
    client.channel.set_addresses(both).unwrap();
    until_peers(&client, 2).await;
    assert_eq!(client.channel.counters().calls, 20);
}

async fn several_connections_to_one_server_all_carry_calls(route: Route) {
    let [server] = servers(route).await;
    let builder = Settings::default().channel(&server.address).connections(3);
    let client = with_peers(builder, 3).await;
    let mut first_calls = 0;
    for _ in 0..100 {
        first_calls += u32::from(client.probe.work().await.unwrap().calls == 1);
    }
    assert_eq!(first_calls, 3);
}

async fn a_busy_server_is_passed_over(route: Route) {
    let [a, b] = servers(route).await;
    let client = with_peers(balanced(&[&a.address, &b.address]), 2).await;
    let _held = client.spawn_hold("held");
    let holds = |server: &Local| server.journal.count("held started");
    until(async || holds(&a) + holds(&b) == 1).await;
    record(&client, "call", 50).await;
    let idle = if holds(&a) == 1 { b } else { a };
    assert_eq!(idle.journal.count("call"), 50);
}

async fn an_open_stream_counts_as_load(route: Route) {
    let [a, b] = servers(route).await;
    let client = with_peers(balanced(&[&a.address]), 1).await;
    let stream = client.mirror.produce(endless("", 64 * KIB)).await.unwrap();
    (client.channel.set_addresses([&a.address, &b.address])).unwrap();
    until_peers(&client, 2).await;
    record(&client, "during", 50).await;
    assert_eq!(a.journal.count("during"), 0);
    drop(stream);
    record(&client, "after", 50).await;
    assert!(a.journal.count("after") > 0);
}

async fn a_server_that_fails_at_once_gets_few_calls_until_it_recovers(route: Route) {
    let broken = route.local(|builder| {
        builder.interceptor(|request| match request.metadata().get("mended") {
            Some(_) => Ok(request),
            None => Err(Status::internal("the disk is gone")),
        })
    });
    let (broken, [sound]) = (broken.await, servers(route).await);
    let client = with_peers(balanced(&[&sound.address]), 1).await;
    let held: Vec<_> = (0..50).map(|_| client.spawn_hold("held")).collect();
    sound.journal.wait_for("held started", 50).await;
    let both = [&sound.address, &broken.address];
    client.channel.set_addresses(both).unwrap();
    until_peers(&client, 2).await;
    let mut failures = 0;
    for _ in 0..500 {
        failures += u32::from(client.probe.record("call").await.is_err());
    }
    assert!((1..60).contains(&failures), "{failures} calls failed");

    sound.journal.record("held released");
    try_join_all(held).await.unwrap();
    for _ in 0..1500 {
        let call = client.probe.record("mended").metadata("mended", "yes");
        call.await.unwrap();
    }
    assert!(broken.journal.count("mended") > 300);
}

/// A service that says nothing until `mended` is in its journal, and counts calls under `asked`.
#[ringcall::service]
trait Replica {
    async fn get(&self) -> Result<(), Status>;
    async fn scan(&self) -> Result<Streaming<()>, Status>;
}

impl Replica for Journal {
    async fn get(&self) -> Result<(), Status> {
        self.record("asked");
        self.wait_for("mended", 1).await;
        Ok(())
    }

    async fn scan(&self) -> Result<Streaming<()>, Status> {
        let journal = self.clone();
        Ok(Streaming::new(stream::once(async move {
            Replica::get(&journal).await
        })))
    }
}

async fn replica(route: Route) -> (Local, Journal) {
    let journal = Journal::default();
    let service = ReplicaServer::new(journal.clone());
    (route.local(|b| b.add_service(service)).await, journal)
}

async fn a_hung_server_is_avoided_however_callers_give_up(route: Route) {
    for streams in [false, true] {
        let ((a, sound), (b, hung)) = (replica(route).await, replica(route).await);
        sound.record("mended");
        let client = with_peers(balanced(&[&a.address, &b.address]), 2).await;
        let stub = ReplicaClient::from(client.channel);
        let call = async || match streams {
            true => stub.scan().await?.message().await.map(drop),
            false => stub.get().await,
        };
        for _ in 0..300 {
            let asked = hung.count("asked");
            tokio::select! {
                outcome = call() => outcome.unwrap(),
                () = hung.wait_for("asked", asked + 1) => {}
            }
        }
        let lost = hung.count("asked");
        assert!(lost < 50, "{lost} calls went to the hung server");

        hung.record("mended");
        while hung.count("asked") == lost {
            call().await.unwrap();
        }
        for _ in 0..100 {
            call().await.unwrap();
        }
        assert!(hung.count("asked") > lost + 20);
    }
}

async fn cancelled_calls_cost_a_sound_server_no_share(route: Route) {
    let [a, b] = servers(route).await;
    let client = with_peers(balanced(&[&a.address]), 1).await;
    client.ping().await;
    for started in 1..=20 {
        tokio::select! {
            _ = client.probe.hold("held") => unreachable!(),
            () = a.journal.wait_for("held started", started) => {}
        }
    }
    (client.channel.set_addresses([&a.address, &b.address])).unwrap();
    until_peers(&client, 2).await;
    record(&client, "call", 40).await;
    assert!(a.journal.count("call") > 4);
}

async fn a_call_that_waited_in_the_client_goes_to_another_server(route: Route) {
    let first = route.local(|builder| builder.max_calls_per_connection(1));
    let (first, [second]) = (first.await, servers(route).await);
    let client = with_peers(balanced(&[&first.address]), 1).await;
    let [held, queued] = hold_and_queue(&client, &first).await;
    let both = [&first.address, &second.address];
    client.channel.set_addresses(both).unwrap();
    first.serving.abort();
    assert!(failure(held.await.unwrap(), Code::Unavailable).may_have_run());
    queued.await.unwrap().unwrap();
    assert_eq!(first.journal.count("queued"), 0);
    assert_eq!(second.journal.count("queued"), 1);
    assert_eq!(second.journal.count("held started"), 0);
}

async fn an_empty_or_dead_set_fails_calls_that_never_ran(route: Route) {
    let refused = failure(balanced(&[]).connect().await, Code::Unavailable);
    assert_mentions(refused, &["no addresses"]);
    let client = Client::from(balanced(&[]).lazy());
    assert!(!failure(client.echo(1, 1).await, Code::Unavailable).may_have_run());

    let mut a = route.remote(Settings::default()).await;
    let mut b = route.remote(Settings::default()).await;
    (client.channel.set_addresses([&a.address, &b.address])).unwrap();
    until_peers(&client, 2).await;
    a.process.kill().await;
    b.process.kill().await;
    until_peers(&client, 0).await;
    let down = failure(client.echo(1, 1).await, Code::Unavailable);
    assert!(!down.may_have_run());
    assert_mentions(down, &["all 2 connections", &a.address]);
    b.restart().await;
    client.recover().await;
}

async fn a_bad_address_is_named_and_changes_nothing(route: Route) {
    let [server] = servers(route).await;
    let bad = balanced(&[&server.address, "no port"]).connect().await;
    assert_mentions(failure(bad, Code::InvalidArgument), &["no port"]);
    let client = with_peers(balanced(&[&server.address]), 1).await;
    let bad = client.channel.set_addresses(["no port"]);
    assert_mentions(failure(bad, Code::InvalidArgument), &["no port"]);
    client.ping().await;
    let fixed = Channel::lazy(&server.address).set_addresses([&server.address]);
    assert_mentions(failure(fixed, Code::FailedPrecondition), &["balanced"]);
}

async fn dropping_the_channel_closes_its_connections_and_stops_its_attempts(route: Route) {
    let server = route.local(|builder| builder.max_connections(1)).await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let builder = balanced(&[&server.address, &address]).hello_timeout(HOUR);
    let client = with_peers(builder.interceptor(Ok), 1).await;
    let (mut hello, _) = silent.accept().await.unwrap();
    client.ping().await;
    drop(client);
    let mut nowhere = tokio::io::sink();
    tokio::io::copy(&mut hello, &mut nowhere).await.unwrap();
    until_vacant(&server).await;
}

async fn middleware_and_deadlines_hold(route: Route) {
    let [a, b] = servers(route).await;
    let seen = Arc::new(AtomicU64::new(0));
    let counter = seen.clone();
    let builder = balanced(&[&a.address, &b.address])
        .max_message_size(8 * KIB)
        .interceptor(move |mut request| {
            counter.fetch_add(1, Ordering::Relaxed);
            request.set_timeout(HOUR);
            Ok(request)
        });
    let client = with_peers(builder, 2).await;
    for _ in 0..20 {
        assert!(client.probe.caller().await.unwrap().time_left.is_some());
    }
    assert_eq!(seen.load(Ordering::Relaxed), 20);
    failure(client.echo(1, 9 * KIB).await, Code::ResourceExhausted);
    let late = client.probe.hold("late").timeout(HOUR / 100_000);
    failure(late.await, Code::DeadlineExceeded);
}

async fn a_balanced_channel_has_no_regions_and_no_servers_memory(route: Route) {
    let [server] = servers(route).await;
    let channel = with_peers(balanced(&[&server.address]), 1).await.channel;
    let (process, buffer) = (Channel::lazy("").pool(), channel.alloc(64).unwrap());
    assert_eq!(channel.pool().limit(), process.limit());
    let exposed = channel.expose(buffer, Access::READ);
    failure(exposed, Code::FailedPrecondition);
    failure(channel.remote_region(1.into()), Code::FailedPrecondition);
}

async fn a_balanced_channel_outlives_its_first_runtime(route: Route) {
    let [a, b] = servers(route).await;
    let builder = balanced(&[&a.address, &b.address]);
    let first = || {
        let runtime = Settings::default().runtime();
        runtime.block_on(with_peers(builder, 2))
    };
    let client = on_a_thread(first).await;
    client.ping().await;
    until_peers(&client, 2).await;
}
