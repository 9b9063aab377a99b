//! Tests that need a device. `RINGCALL_TEST_RDMA_ADDR` is its address; `scripts/rdma-vm` sets it.
//! They share the device's pool, so run them with `--test-threads 1`.

mod fork;
mod process;
mod remote;
mod survey;
mod veth;

use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::data_path::RdmaLink;
use super::setup::{Client, Invitation, Server};
use super::traffic::Traffic;
use super::verbs::Card;
use super::{RdmaOptions, dial, offer};
use crate::transport::{Ends, Link};
use crate::types::{Code, Status};

type DeviceLink = RdmaLink<Card>;

fn variable(name: &str) -> String {
    let hint = "run this test under `scripts/rdma-vm -2`, or set it for a real device";
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; {hint}"))
}

fn address(name: &str) -> IpAddr {
    variable(name).parse().expect("an IP address")
}

fn is_iwarp(link: &DeviceLink) -> bool {
    link.details().contains(&("protocol", "iWARP".into()))
}

fn ends_at(address: IpAddr) -> Ends {
    let (local, remote) = (SocketAddr::new(address, 1), SocketAddr::new(address, 2));
    Ends { local, remote }
}

fn ends() -> Ends {
    ends_at(address("RINGCALL_TEST_RDMA_ADDR"))
}

async fn connect(client: &RdmaOptions, server: &RdmaOptions) -> [DeviceLink; 2] {
    let listener = Server::new(server, ends()).unwrap();
    join(Client::new(client, ends(), true).unwrap(), listener).await
}

async fn join(client: Client, listener: Server) -> [DeviceLink; 2] {
    let invitation = listener.invitation();
    let joined = tokio::try_join!(client.join(&invitation), listener.join());
    joined.unwrap().into()
}

/// Runs one side, parking whenever it can, until its traffic is done.
async fn drive(link: &mut dyn Link, mut traffic: Traffic) -> Result<(), Status> {
    loop {
        link.arm()?;
        let turned = traffic.turn(link);
        if traffic.is_done() && !link.is_behind() {
            return Ok(());
        }
        turned?;
        poll_fn(|cx| link.poll_wake(cx)).await;
    }
}

async fn exchange(a: &mut dyn Link, b: &mut dyn Link, frames: usize) {
    let [from_a, from_b] = Traffic::pair(1, [frames; 2], a.max_frame());
    tokio::try_join!(drive(a, from_a), drive(b, from_b)).unwrap();
}

async fn ping_pong([client, server]: &mut [DeviceLink; 2], calls: usize) {
    for _ in 0..calls {
        drive(client, Traffic::small(1, 0)).await.unwrap();
        drive(server, Traffic::small(0, 1)).await.unwrap();
        drive(server, Traffic::small(1, 0)).await.unwrap();
        drive(client, Traffic::small(0, 1)).await.unwrap();
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Status>, words: &str) -> Status {
    let status = result.err().expect("it should have failed");
    assert!(status.message().contains(words), "{status}");
    status
}

#[tokio::test]
async fn a_dial_and_an_offer_join_into_a_link_that_pins_under_a_mebibyte() {
    let dial = dial(&RdmaOptions::new(), ends(), true).unwrap();
    let offer = offer(&RdmaOptions::new(), ends(), &dial.request).unwrap();
    let (mut client, mut server) = tokio::try_join!((dial.join)(offer.reply), offer.join).unwrap();
    exchange(&mut *client, &mut *server, 500).await;
    for link in [client, server] {
        assert!((1..=1 << 20).contains(&link.counters().pinned_bytes));
    }
}

#[tokio::test]
async fn shallow_and_deep_queues_are_filled_and_only_a_shared_one_has_senders_wait() {
    for (send, receive) in [(4, 4), (4, 64), (63, 5)] {
        let options = RdmaOptions::new().send_queue_depth(send).unwrap();
        let options = options.receive_queue_depth(receive).unwrap();
        let [mut client, mut server] = connect(&options, &options).await;
        for link in [&client, &server] {
            let attributes = link.queue_pair().attributes();
            match link.shares_receives() {
                true => assert_eq!((attributes.rnr_retry, attributes.min_rnr_timer), (7, 10)),
                false => assert_eq!(attributes.rnr_retry, 0),
            }
        }
        exchange(&mut client, &mut server, 600).await;
    }
}

#[tokio::test]
async fn a_dropped_link_ends_its_peer() {
    let [client, mut server] = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    drop(client);
    assert_fails(drive(&mut server, Traffic::small(0, 1)).await, "closed");
}

#[tokio::test]
async fn a_refresh_finds_the_end_of_the_peer_though_the_runtime_has_not_run() {
    let [client, mut server] = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    drop(client);
    let look = || {
        server.refresh();
        server.receive().map(drop)
    };
    let ended = std::iter::repeat_with(look).find(Result::is_err);
    assert_fails(ended.unwrap(), "closed");
}

#[tokio::test]
async fn a_stranger_is_rejected_and_the_token_works_once() {
    let options = RdmaOptions::new();
    let join = async |invitation: &Invitation| {
        let client = Client::new(&options, ends(), true).unwrap();
        client.join(invitation).await
    };
    let listener = Server::new(&options, ends()).unwrap();
    let invitation = &listener.invitation();
    let server = tokio::spawn(listener.join());

    let mut guess = invitation.clone();
    guess.token ^= 1;
    assert_fails(join(&guess).await, "rejected");
    let mut client = join(invitation).await.unwrap();
    let mut server = server.await.unwrap().unwrap();
    assert_fails(join(invitation).await, "rejected");
    exchange(&mut client, &mut server, 10).await;
}

#[tokio::test]
async fn an_offer_that_nobody_takes_up_times_out() {
    let options = RdmaOptions::new().connect_timeout(Duration::from_millis(1));
    let listener = Server::new(&options.unwrap(), ends()).unwrap();
    assert_fails(listener.join().await, "within 1ms");
}

#[tokio::test]
async fn a_malformed_request_or_reply_is_refused() {
    let options = RdmaOptions::new();
    for bytes in [&[][..], &[0], &[1; 100]] {
        assert_fails(offer(&options, ends(), bytes), "version");
        let join = dial(&options, ends(), true).unwrap().join;
        assert_fails(join(bytes.to_vec()).await, "malformed");
    }
}

#[tokio::test]
async fn an_address_with_no_device_is_refused_at_once() {
    let loopback = Ipv4Addr::LOCALHOST.into();
    let words = "no RDMA device has the address 127.0.0.1";
    let options = RdmaOptions::new().local_address(loopback).unwrap();
    let status = assert_fails(Server::new(&options, ends()), words);
    assert_eq!(status.code(), Code::Unavailable);
    assert_fails(dial(&options, ends(), true), words);
}

#[tokio::test]
async fn the_options_reach_the_queue_pair() {
    let options = RdmaOptions::new().traffic_class(104);
    let options = options.ack_timeout(Duration::from_millis(200)).unwrap();
    for link in connect(&options, &options).await {
        let attributes = link.queue_pair().attributes();
        assert!(attributes.max_rd_atomic > 0);
        // On iWARP it is TCP that sends again.
        assert!(is_iwarp(&link) || (attributes.timeout, attributes.retry_cnt) == (16, 6));
        let path = attributes.ah_attr;
        assert!(path.is_global == 0 || path.grh.traffic_class == 104);
    }
}

#[tokio::test]
async fn offers_share_one_listener_for_each_address() {
    let [first, second] = [(); 2].map(|()| Server::new(&RdmaOptions::new(), ends()).unwrap());
    let [first, second] = [first.invitation(), second.invitation()];
    assert_eq!(first.listeners, second.listeners);
    assert_eq!(first.listeners[0].0, ends().local.ip());
    assert_ne!(first.token, second.token);
}
