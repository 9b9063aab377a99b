//! Calls over gRPC behave as other calls do. Both ends are ringcall's.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use ringcall::{Bytes, CallError, Channel, Code, Server, Status, Streaming};

use self::health::health_check_response::ServingStatus;
use self::health::health_client::HealthClient;
use crate::probe::{Event, ProbeClient, Rig, blocks, code, silent, soon};

mod health {
    ringcall::proto!("/usr/share/grpc-proto/grpc/health/v1/health.proto");
}

#[tokio::test]
async fn one_port_serves_a_trait_under_both_protocols_with_its_typed_errors() {
    let rig = Rig::plain().await;
    for scheme in ["shm", "tcp", "http"] {
        let client = rig.client(scheme);
        assert_eq!(client.caller().await.unwrap(), (scheme == "http", 0));
        assert!(matches!(client.refuse(7).await, Err(CallError::Service(7))));
        let block = Bytes::from_iter((0..5 << 20).map(|i: u32| (i % 251) as u8));
        assert!(client.echo(block.clone()).await.unwrap() == block);
        let count = client.count(Streaming::iter(0..20_000)).await;
        assert_eq!(count.unwrap(), 20_000);
    }
}

#[tokio::test]
async fn a_dropped_call_cancels_its_handler_unless_that_runs_to_completion() {
    let mut rig = Rig::plain().await;
    let client = rig.client("http");
    rig.begin(&mut client.wait()).await;
    rig.expect(Event::Dropped).await;
    rig.begin(&mut client.commit()).await;
    // The server answers this after it has seen the reset.
    client.tags().await.unwrap();
    rig.open_gate();
    rig.expect(Event::Finished).await;
}

#[tokio::test]
async fn a_stream_of_requests_that_is_dropped_or_fails_does_not_look_complete() {
    let mut rig = Rig::plain().await;
    let client = rig.client("http");
    rig.begin(&mut client.count(silent())).await;
    rig.expect(Event::Dropped).await;

    let (sender, items) = Streaming::channel(1);
    let mut call = client.count(items);
    rig.begin(&mut call).await;
    sender.fail(Status::data_loss("the disk failed")).await;
    assert_eq!(code(call.await), Code::DataLoss);
    rig.expect(Event::Dropped).await;
}

#[tokio::test]
async fn a_call_that_is_stalled_both_ways_stops_no_other_and_can_be_cancelled() {
    let mut rig = Rig::plain().await;
    let client = rig.client("http");
    let mut replies = client.flood(blocks()).await.unwrap();
    rig.expect(Event::Began).await;
    for _ in 0..30 {
        replies.message().await.unwrap().unwrap();
    }
    for _ in 0..30 {
        soon(client.zeros(100_000)).await.unwrap();
    }
    drop(replies);
    rig.expect(Event::Dropped).await;
}

#[tokio::test]
async fn a_deadline_ends_a_call_and_a_stream() {
    let rig = Rig::plain().await;
    let (client, moment) = (rig.client("http"), Duration::from_millis(30));
    let waited = client.wait().timeout(moment).await;
    assert_eq!(code(waited), Code::DeadlineExceeded);
    let flood = async {
        client
            .flood(silent())
            .timeout(moment)
            .await?
            .trailers()
            .await
    };
    assert_eq!(code(soon(flood).await), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_panic_fails_only_its_call() {
    let rig = Rig::plain().await;
    let client = rig.client("http");
    assert_eq!(code(client.panic(false).await), Code::Internal);
    let mut replies = client.panic(true).await.unwrap();
    assert_eq!(code(replies.message().await), Code::Internal);
    let panics = Streaming::new(stream::poll_fn(|_| panic!("the test asked for this")));
    assert_eq!(code(client.count(panics).await), Code::Internal);
    client.tags().await.unwrap();
}

#[tokio::test]
async fn a_message_over_either_sides_limit_fails_only_its_call_and_gives_the_limit() {
    for (on_server, on_client) in [(1000, 9000), (9000, 1000)] {
        let rig = Rig::new(Server::builder().max_message_size(on_server)).await;
        let channel = rig.channel("http").max_message_size(on_client).lazy();
        let client = ProbeClient::from(channel);
        for call in [client.echo(vec![0; 2000].into()), client.zeros(2000)] {
            let error = call.await.unwrap_err();
            assert_eq!(error.code(), Code::ResourceExhausted);
            let says = |text| error.message().contains(text);
            assert!(says(" 200") || says(" 201"), "{error}");
            assert!(says("1000") && says("max_message_size"), "{error}");
        }
        client.zeros(900).await.unwrap();
    }
}

#[tokio::test]
async fn metadata_over_the_limit_is_not_sent() {
    let rig = Rig::plain().await;
    let client = rig.client("http");
    let call = client.tags().metadata("tag", "a".repeat(70_000));
    let error = call.await.unwrap_err();
    assert!(error.code() == Code::ResourceExhausted && !error.may_have_run());
    let tags = client.tags().metadata("tag", "a".repeat(30_000)).await;
    assert_eq!(tags.unwrap()[0].len(), 30_000);
}

#[tokio::test]
async fn max_calls_counts_both_protocols_together() {
    let mut rig = Rig::new(Server::builder().max_calls(1)).await;
    for (holder, other) in [("http", "tcp"), ("tcp", "http")] {
        let (holder, other) = (rig.client(holder), rig.client(other));
        let mut held = holder.wait();
        rig.begin(&mut held).await;
        assert_eq!(code(other.tags().await), Code::ResourceExhausted);
        rig.open_gate();
        held.await.unwrap();
        rig.expect(Event::Finished).await;
        other.tags().await.unwrap();
    }
}

#[tokio::test]
async fn calls_past_the_connections_limit_wait_in_the_client() {
    let rig = Rig::new(Server::builder().max_calls_per_connection(2).max_calls(2)).await;
    let client = rig.client("http");
    for reply in soon(join_all((0..50).map(|len| client.zeros(len)))).await {
        reply.unwrap();
    }
}

#[tokio::test]
async fn shutdown_lets_calls_finish_tells_health_watchers_and_the_client_reconnects() {
    let mut rig = Rig::new(Server::builder().shutdown_grace(Duration::MAX)).await;
    let channel = rig.channel("http").lazy();
    let (client, checks) = (
        ProbeClient::from(channel.clone()),
        HealthClient::new(channel),
    );
    let about = health::HealthCheckRequest {
        service: "Probe".into(),
    };
    let mut watch = checks.watch(about).await.unwrap().into_inner();
    let mut next = async || Ok(soon(watch.message()).await?.unwrap().status());
    assert_eq!(next().await.unwrap(), ServingStatus::Serving);
    rig.health.set_serving("Probe", false);
    assert_eq!(next().await.unwrap(), ServingStatus::NotServing);
    rig.health.set_serving("Probe", true);
    assert_eq!(next().await.unwrap(), ServingStatus::Serving);

    let mut running = client.wait();
    rig.begin(&mut running).await;
    rig.stop = None;
    assert_eq!(next().await.unwrap(), ServingStatus::NotServing);
    assert_eq!(code(next().await), Code::Unavailable);
    let refused = client.tags().await.unwrap_err();
    assert!(refused.code() == Code::Unavailable && !refused.may_have_run());
    rig.open_gate();
    running.await.unwrap();
    soon(&mut rig.served).await.unwrap().unwrap();

    let _again = Rig::at(Server::builder(), &rig.place).await;
    client.tags().await.unwrap();
}

#[tokio::test]
async fn a_health_service_of_the_users_takes_the_standard_ones_place() {
    #[ringcall::service(name = "grpc.health.v1.Health", codec = ringcall::codec::Prost)]
    trait Own {
        #[rpc(name = "Check")]
        async fn check(&self) -> Result<(), Status> {
            Err(Status::aborted("the user's"))
        }
    }
    impl Own for () {}

    let rig = Rig::new(Server::builder().add_service(OwnServer::new(()))).await;
    let checks = HealthClient::new(rig.channel("http").lazy());
    let answer = checks.check(health::HealthCheckRequest::default()).await;
    assert_eq!(code(answer), Code::Aborted);
}

#[tokio::test]
async fn the_grace_period_ends_a_call_that_never_would() {
    let mut rig = Rig::new(Server::builder().shutdown_grace(Duration::from_millis(30))).await;
    let client = rig.client("http");
    let mut endless = client.wait();
    rig.begin(&mut endless).await;
    rig.stop = None;
    let error = soon(endless).await.unwrap_err();
    assert!(error.code() == Code::Unavailable && error.may_have_run());
    rig.expect(Event::Dropped).await;
}

#[tokio::test]
async fn a_stream_of_replies_outlives_its_channel() {
    let rig = Rig::plain().await;
    let mut replies = rig.client("http").flood(silent()).await.unwrap();
    for _ in 0..30 {
        replies.message().await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_server_takes_no_grpc_unless_asked_and_errors_name_the_setting() {
    let server = Server::builder().bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", server.local_addr());
    tokio::spawn(server.serve());
    let grpc = || Server::builder().accept_grpc(true);
    for error in [
        Channel::connect(address).await.unwrap_err(),
        grpc().bind("http://127.0.0.1:0").await.unwrap_err(),
        Server::builder()
            .bind("unix:///absent/socket")
            .await
            .unwrap_err(),
    ] {
        assert!(error.message().contains("accept_grpc"), "{error}");
    }
}
