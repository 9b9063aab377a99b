//! Every kind of runtime, and every way of waiting.

use std::time::Duration;

use futures_util::future::try_join_all;
use ringcall::{Code, Spin};
use ringcall_tests::role::Settings;
use tokio::runtime::Builder;

use crate::harness::{Client, HOUR, KIB, Route, assert_mentions, endless, failure, on_a_thread};

on_every_transport!(
    current_thread_runtimes_work_in_each_spin_mode,
    multi_thread_runtimes_work_in_each_spin_mode,
    client_and_server_can_share_one_thread_in_each_spin_mode,
    paused_time_breaks_nothing,
    threads_outside_the_runtime_can_share_a_channel,
    a_channel_outlives_the_runtime_that_connected_it,
    calls_fail_while_their_runtime_stops,
    a_channel_reconnects_on_the_runtime_that_made_it,
    a_caller_with_no_runtime_can_connect_and_stream,
);

on_any_transport!(
    calls_that_are_always_ready_do_not_outrun_a_timeout,
    an_executor_that_blocks_a_runtime_gets_its_replies,
);

on!(lazy [tcp: Tcp] [a_channel_with_no_runtime_fails_its_calls_until_it_gets_one]);

fn each_spin_mode(workers: usize) -> [Settings; 3] {
    [Spin::Adaptive, Spin::Always, Spin::Never].map(|spin| Settings {
        workers,
        spin,
        ..Settings::default()
    })
}

async fn exercise(client: Client) {
    client.call_every_way(20, 32).await;
    client.call_every_way(2, 600 * KIB).await;
    let at_once = (0..64).map(|id| client.echo(id, 32));
    try_join_all(at_once).await.unwrap();
    let held = client.start_hold("spawned").await;
    client.finish_hold("spawned", held).await;
}

async fn two_processes(route: Route, workers: usize) {
    for settings in each_spin_mode(workers) {
        let test = async move {
            let (_server, client) = route.pair_with(settings, settings).await;
            exercise(client).await;
        };
        on_a_thread(move || settings.runtime().block_on(test)).await;
    }
}

async fn current_thread_runtimes_work_in_each_spin_mode(route: Route) {
    two_processes(route, 0).await;
}

async fn multi_thread_runtimes_work_in_each_spin_mode(route: Route) {
    two_processes(route, 3).await;
}

async fn client_and_server_can_share_one_thread_in_each_spin_mode(route: Route) {
    for settings in each_spin_mode(0) {
        let test = async move {
            let server = route.local(|server| server.spin(settings.spin)).await;
            exercise(Client::connect_with(&server.address, settings).await).await;
        };
        on_a_thread(move || settings.runtime().block_on(test)).await;
    }
}

async fn paused_time_breaks_nothing(route: Route) {
    // Paused time leaps whenever the runtime waits, and soon passes any keepalive or timeout.
    let test = async move {
        let (_remote, far) = route.pair().await;
        let local = route.local(|server| server).await;
        for client in [far, Client::connect(&local.address).await] {
            let held = client.start_hold("across the leap").await;
            for _ in 0..4 {
                tokio::time::advance(HOUR).await;
            }
            exercise(client.clone()).await;
            client.finish_hold("across the leap", held).await;
        }
    };
    let mut builder = Builder::new_current_thread();
    on_a_thread(move || {
        let runtime = builder.enable_all().start_paused(true).build();
        runtime.unwrap().block_on(test);
    })
    .await;
}

async fn calls_that_are_always_ready_do_not_outrun_a_timeout(route: Route) {
    let [settings, ..] = each_spin_mode(0);
    let test = async move {
        let (_server, client) = route.pair().await;
        let moment = Duration::from_millis(20);
        let calls = async {
            loop {
                client.ping().await;
            }
        };
        let _: tokio::time::error::Elapsed = tokio::time::timeout(moment, calls).await.unwrap_err();

        let mut replies = client.mirror.produce(endless("", 8)).await.unwrap();
        let messages = async { while replies.get_mut().message().await.unwrap().is_some() {} };
        tokio::time::timeout(moment, messages).await.unwrap_err();
    };
    on_a_thread(move || settings.runtime().block_on(test)).await;
}

async fn threads_outside_the_runtime_can_share_a_channel(route: Route) {
    let (_server, client) = route.pair().await;
    let [settings, ..] = each_spin_mode(0);
    let threads = (0..3).map(|thread| {
        let client = client.clone();
        let calls = async move {
            for id in 0..200 {
                client.echo(thread * 1000 + id, 32).await.unwrap();
            }
        };
        on_a_thread(move || settings.runtime().block_on(calls))
    });
    futures_util::future::join_all(threads).await;
    assert_eq!(client.channel.counters().calls, 600);
}

async fn a_channel_outlives_the_runtime_that_connected_it(route: Route) {
    let server = route.remote(Settings::default()).await;
    let address = server.address.clone();
    let connect = async move { Client::connect(&address).await };
    let client = on_a_thread(|| Settings::default().runtime().block_on(connect)).await;
    client.call_every_way(2, 32).await;
}

async fn calls_fail_while_their_runtime_stops(route: Route) {
    let server = route.remote(Settings::default()).await;
    let address = server.address.clone();
    let (report, outcome) = tokio::sync::oneshot::channel();
    on_a_thread(move || {
        let runtime = Settings::default().runtime();
        let client = runtime.block_on(Client::connect(&address));
        let (handle, (began, begun)) = (runtime.handle().clone(), std::sync::mpsc::channel());
        runtime.spawn_blocking(move || {
            began.send(()).unwrap();
            while handle.block_on(client.echo(1, 32)).is_ok() {}
            report.send(handle.block_on(client.echo(2, 32))).unwrap();
        });
        begun.recv().unwrap();
    })
    .await;
    assert!(!failure(outcome.await.unwrap(), Code::Unavailable).may_have_run());
}

async fn an_executor_that_blocks_a_runtime_gets_its_replies(route: Route) {
    let (_server, client) = route.pair().await;
    let [settings, ..] = each_spin_mode(0);
    // Without a budget, which would stop any future of tokio's in the same way.
    let calls = tokio::task::coop::unconstrained(async move {
        for id in 0..50 {
            client.echo(id, 32).await.unwrap();
        }
    });
    let blocking = async { futures_executor::block_on(calls) };
    on_a_thread(move || settings.runtime().block_on(blocking)).await;
}

async fn a_channel_reconnects_on_the_runtime_that_made_it(route: Route) {
    let (mut server, client) = route.pair().await;
    server.process.kill().await;
    server.restart().await;
    let ([settings, ..], caller) = (each_spin_mode(0), client.clone());
    on_a_thread(move || {
        let runtime = settings.runtime();
        runtime.block_on(caller.recover());
        assert_eq!(runtime.metrics().num_alive_tasks(), 0);
    })
    .await;
    assert_eq!(client.channel.peers().len(), 1);
    exercise(client).await;
}

async fn a_caller_with_no_runtime_can_connect_and_stream(route: Route) {
    let server = route.remote(Settings::default()).await;
    let client = Client::from(Settings::default().channel(&server.address).lazy());
    on_a_thread(move || futures_executor::block_on(client.call_every_way(3, KIB))).await;
}

async fn a_channel_with_no_runtime_fails_its_calls_until_it_gets_one(route: Route) {
    let server = route.remote(Settings::default()).await;
    let builder = Settings::default().channel(&server.address);
    on_a_thread(move || {
        let client = Client::from(builder.lazy());
        let call = || futures_executor::block_on(client.echo(1, 32));
        for _ in 0..2 {
            let status = failure(call(), Code::Unavailable);
            assert_mentions(&status, &["tokio runtime"]);
            assert!(!status.may_have_run());
            let runtime = Settings::default().runtime();
            runtime.block_on(client.ping());
            call().unwrap();
        }
    })
    .await;
}
