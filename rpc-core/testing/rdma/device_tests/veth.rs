//! Tests that spoil the veth pair of `scripts/rdma-vm -2`, and so run only there.

use std::process::Command;

use tokio::sync::{Mutex, MutexGuard};

use super::*;
use crate::protocol::OneSided;

/// Sole use of the pair, which is mended afterwards.
struct Pair {
    interfaces: [String; 2],
    _turn: MutexGuard<'static, ()>,
}

impl Pair {
    async fn take() -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        Self {
            interfaces: ["RDMA_VM_LINK_A", "RDMA_VM_LINK_B"].map(variable),
            _turn: TURN.lock().await,
        }
    }

    fn ends(&self, options: RdmaOptions) -> (Client, Server) {
        let at = |name| options.clone().local_address(address(name)).unwrap();
        let client = Client::new(&at("RDMA_VM_ADDR_A"), ends(), true).unwrap();
        (client, Server::new(&at("RDMA_VM_ADDR_B"), ends()).unwrap())
    }

    async fn connect(&self) -> [DeviceLink; 2] {
        let (client, listener) = self.ends(RdmaOptions::new());
        join(client, listener).await
    }

    fn lose(&self, share: &str) {
        for interface in &self.interfaces {
            run(&format!(
                "tc qdisc replace dev {interface} root netem loss {share}"
            ));
        }
    }

    fn has_dropped(&self) -> bool {
        let statistics = run(&format!("tc -s qdisc show dev {}", self.interfaces[0]));
        statistics.contains("dropped") && !statistics.contains("dropped 0,")
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // Deleting a queue also clears its statistics. There has to be one to delete.
        self.lose("0%");
        for interface in &self.interfaces {
            run(&format!("tc qdisc del dev {interface} root"));
        }
    }
}

fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap())
        .args(words)
        .output()
        .unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn the_atomics_of_soft_roce_are_not_used() {
    for link in Pair::take().await.connect().await {
        assert!(!link.has_atomics());
    }
}

#[tokio::test]
async fn the_defaults_ride_out_one_percent_loss() {
    let pair = Pair::take().await;
    let mut links = pair.connect().await;
    pair.lose("1%");
    ping_pong(&mut links, 300).await;
    let [client, server] = &mut links;
    exchange(client, server, 1000).await;
    assert!(pair.has_dropped());
}

#[tokio::test]
async fn loans_ride_out_one_percent_loss() {
    let pair = Pair::take().await;
    let links = pair.connect().await;
    pair.lose("1%");
    remote::lend_both_ways(links, 30).await;
    assert!(pair.has_dropped());
}

#[tokio::test]
async fn reads_and_writes_ride_out_one_percent_loss() {
    let pair = Pair::take().await;
    let links = pair.connect().await;
    pair.lose("1%");
    remote::use_regions_both_ways(links, 300).await;
    assert!(pair.has_dropped());
}

#[tokio::test]
async fn a_send_over_a_dead_link_fails() {
    let pair = Pair::take().await;
    let mut links = pair.connect().await;
    ping_pong(&mut links, 1).await;
    pair.lose("100%");
    for link in &mut links {
        assert_fails(drive(link, Traffic::small(1, 1)).await, "does not answer");
    }
}

#[tokio::test]
async fn a_connection_over_a_dead_link_times_out_and_that_is_remembered() {
    let pair = Pair::take().await;
    // The neighbour is then known, so it is the connection request that gets lost.
    pair.connect().await;
    pair.lose("100%");
    let options = RdmaOptions::new().connect_timeout(Duration::from_millis(300));
    let (client, listener) = pair.ends(options.unwrap());
    assert_fails(client.join(&listener.invitation()).await, "within 300ms");

    // A client that can do without RDMA does not wait again.
    let from = RdmaOptions::new().local_address(address("RDMA_VM_ADDR_A"));
    let client = Client::new(&from.unwrap(), ends(), false).unwrap();
    assert_fails(client.join(&listener.invitation()).await, "last tried");
}

#[tokio::test]
async fn a_client_with_no_route_is_told_so() {
    let pair = Pair::take().await;
    let (client, listener) = pair.ends(RdmaOptions::new());
    run(&format!("ip link set {} down", pair.interfaces[0]));
    let joined = client.join(&listener.invitation()).await;
    run(&format!("ip link set {} up", pair.interfaces[0]));
    assert_fails(joined, "no RDMA device has a route to");
}

#[tokio::test]
async fn a_lost_arp_request_only_delays_the_connection() {
    let pair = Pair::take().await;
    pair.lose("100%");
    run(&format!("ip neigh flush dev {}", pair.interfaces[0]));
    let (client, listener) = pair.ends(RdmaOptions::new());
    let mend = async {
        while !pair.has_dropped() {
            tokio::task::yield_now().await;
        }
        pair.lose("0%");
    };
    let (mut links, ()) = tokio::join!(biased; join(client, listener), mend);
    ping_pong(&mut links, 1).await;
}

#[tokio::test]
async fn an_address_that_does_not_answer_only_delays_the_next() {
    let pair = Pair::take().await;
    let server = Server::new(&RdmaOptions::new(), ends()).unwrap();
    let mut invitation = server.invitation();
    // No host has this address on the pair's subnet, and it is the one that the hello reached.
    let IpAddr::V4(near) = address("RDMA_VM_ADDR_B") else {
        panic!("the pair has IPv4 addresses");
    };
    let silent = Ipv4Addr::from_bits(near.to_bits() + 7).into();
    invitation.listeners.insert(0, (silent, 1));
    let client = Client::new(&RdmaOptions::new(), ends_at(silent), true).unwrap();
    let joined = tokio::try_join!(client.join(&invitation), server.join());
    ping_pong(&mut joined.unwrap().into(), 1).await;
    drop(pair);
}
