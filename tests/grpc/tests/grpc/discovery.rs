//! Calls follow the health of replicas and the age of connections.

use std::time::Duration;

use futures_util::future::join_all;
use ringcall::{Channel, Code, Server};

use crate::probe::{ProbeClient, Rig, SCHEMES, soon};

/// Makes calls, none of which may fail, until the channel's only peers are `rigs`.
async fn until_served_by(channel: &Channel, rigs: &[&Rig]) {
    let mut wanted: Vec<_> = rigs.iter().map(|rig| rig.place.clone()).collect();
    wanted.sort();
    loop {
        soon(ProbeClient::from(channel.clone()).tags())
            .await
            .unwrap();
        let peers = channel.peers().into_iter();
        let mut places: Vec<_> = peers
            .map(|it| it.remote_addr().unwrap().to_string())
            .collect();
        places.sort();
        if places == wanted {
            return;
        }
    }
}

#[tokio::test]
async fn a_replica_gets_calls_only_while_it_is_serving() {
    for scheme in SCHEMES {
        for service in ["", "Probe"] {
            let (a, b) = (Rig::plain().await, Rig::plain().await);
            b.health.set_serving(service, false);
            let builder =
                Channel::balanced([&a, &b].map(|rig| format!("{scheme}://{}", rig.place)));
            let builder = match service {
                "" => builder,
                name => builder.health_check(Some(name)),
            };
            let channel = builder.connect().await.unwrap();
            soon(until_served_by(&channel, &[&a])).await;
            b.health.set_serving(service, true);
            soon(until_served_by(&channel, &[&a, &b])).await;
            a.health.set_serving(service, false);
            soon(until_served_by(&channel, &[&b])).await;
            soon(a.client(scheme).tags())
                .await
                .expect("a plain channel ignores health");

            b.health.set_serving(service, false);
            let client = ProbeClient::from(channel);
            let error = soon(async {
                loop {
                    if let Err(error) = client.tags().await {
                        return error;
                    }
                }
            });
            let error = error.await;
            assert_eq!(
                (error.code(), error.may_have_run()),
                (Code::Unavailable, false)
            );
            assert!(error.message().contains("not serving"), "{error}");
        }
    }
}

#[tokio::test]
async fn connections_are_renewed_at_their_age_with_no_failed_call() {
    for scheme in SCHEMES {
        let builder = Server::builder().max_connection_age(Duration::from_millis(30));
        let mut rig = Rig::new(builder).await;
        let channel = rig.channel(scheme).connect().await.unwrap();
        let (client, mut ports) = (ProbeClient::from(channel.clone()), Vec::new());
        let mut slow = client.wait();
        rig.begin(&mut slow).await;
        while ports.len() < 6 {
            let stream = client.count(ringcall::Streaming::iter([1, 2]));
            let (calls, count) = tokio::join!(join_all((0..8).map(|_| client.tags())), stream);
            assert!(calls.iter().all(Result::is_ok), "{scheme}: {calls:?}");
            assert_eq!(count.unwrap(), 2);
            ports.push(channel.peer().unwrap().local_addr());
            ports.dedup();
        }
        rig.open_gate();
        soon(slow).await.unwrap();
    }
}

#[tokio::test]
async fn the_grace_after_a_connections_age_ends_its_calls() {
    for scheme in SCHEMES {
        let builder = Server::builder().max_connection_age(Duration::from_millis(200));
        let rig = Rig::new(builder.max_connection_age_grace(Duration::from_millis(10))).await;
        let error = soon(rig.client(scheme).wait()).await.unwrap_err();
        assert_eq!(error.code(), Code::Unavailable);
    }
}
