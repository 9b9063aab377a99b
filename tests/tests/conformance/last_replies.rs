//! What a server sent just before it died.

use std::sync::mpsc;

use futures_util::future::join_all;
use ringcall::{Code, Spin};
use ringcall_tests::role::Settings;
use tokio::sync::oneshot;

use crate::harness::{Client, Route, failure, on_a_thread};

on_every_transport!(replies_sent_before_a_death_are_still_read);

async fn replies_sent_before_a_death_are_still_read(route: Route) {
    const CALLS: u64 = 8;
    // Each end has one thread. A client that never spins reads nothing while that is blocked.
    let settings = Settings {
        workers: 0,
        spin: Spin::Never,
        ..Settings::default()
    };
    let mut server = route.remote(settings).await;
    let watcher = Client::connect(&server.address).await;
    let (blocking, blocked) = oneshot::channel();
    let (died, death) = mpsc::channel();

    let address = server.address.clone();
    let calls = async move {
        let client = Client::connect_with(&address, settings).await;
        let answered = Vec::from_iter((0..CALLS).map(|_| client.spawn_hold("answered")));
        let unanswered = client.start_hold("unanswered").await;
        let started = client.probe.wait_for("answered started", CALLS);
        started.await.unwrap();
        blocking.send(()).unwrap();
        death.recv().unwrap();

        for reply in join_all(answered).await {
            reply.unwrap().unwrap();
        }
        failure(unanswered.await.unwrap(), Code::Unavailable);
    };
    let answer_and_die = async {
        blocked.await.unwrap();
        watcher.probe.record("answered released").await.unwrap();
        let finished = watcher.probe.wait_for("answered finished", CALLS);
        finished.await.unwrap();
        // The server's tasks take turns, so the one with the replies has had its own by the end.
        for _ in 0..10 {
            watcher.ping().await;
        }
        server.process.kill().await;
        died.send(()).unwrap();
    };
    let calls = on_a_thread(move || settings.runtime().block_on(calls));
    tokio::join!(calls, answer_and_die);
}
