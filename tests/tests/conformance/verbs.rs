//! What only RDMA does.

use futures_util::{StreamExt, stream};
use ringcall::{Code, RdmaOptions, Transport};
use ringcall_tests::probe::Work;
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};

use crate::harness::{
    Client, KIB, Local, MIB, NOBODY, RIG, Route, assert_mentions, failure, shell, until, variable,
};
use crate::keepalive::watchful;

on!([rdma: Rdma] [
    a_lone_small_call_is_one_inline_send_and_one_doorbell_each_way,
    a_connection_pins_at_most_a_mebibyte_for_small_calls,
]);

// These change the guest's links or need its root, and run one at a time.
on!([veth: Rdma] [
    a_dead_link_fails_pending_calls_and_the_client_recovers,
    every_call_is_right_with_one_packet_in_a_hundred_lost,
    the_routed_device_is_used_among_several_with_one_down,
    a_low_memlock_limit_is_named_with_its_remedy,
    a_bare_address_finds_the_devices_beside_tcp_and_moves_when_one_goes_down,
]);

mod full {
    use super::*;

    on!(many [veth: Rdma] [
        an_ordinary_user_holds_two_hundred_connections,
        a_thousand_connections_that_share_a_receive_queue_pin_little_each,
    ]);
}

fn detail(client: &Client, name: &str) -> String {
    let peer = client.channel.peer().unwrap();
    let found = peer.details().iter().find(|(key, _)| *key == name);
    found.unwrap_or_else(|| panic!("{peer:?}")).1.clone()
}

async fn a_lone_small_call_is_one_inline_send_and_one_doorbell_each_way(route: Route) {
    const CALLS: u64 = 500;
    let (_server, client) = route.pair().await;
    // A method's first call carries its name.
    client.probe.work().await.unwrap();
    // A connection's own receive queue starts with three, and grows with its first six packets.
    for _ in 0..8 {
        client.ping().await;
    }

    let both = async || {
        let theirs = client.probe.work().await.unwrap();
        [Work::from(client.channel.counters()), theirs]
    };
    let before = both().await;
    for _ in 1..CALLS {
        client.ping().await;
    }
    for (before, after) in before.into_iter().zip(both().await) {
        let spent = [
            after.packets - before.packets,
            after.inline - before.inline,
            after.doorbells - before.doorbells,
        ];
        assert_eq!(spent, [CALLS; 3], "packets, inline sends and doorbells");
        let signalled = after.signalled - before.signalled;
        assert!((1..=CALLS / 4).contains(&signalled), "{signalled}");
    }
}

async fn a_connection_pins_at_most_a_mebibyte_for_small_calls(route: Route) {
    let (server, client) = route.pair().await;
    client.call_every_way(100, 32).await;
    let pinned = [
        client.channel.counters().pinned_bytes,
        client.probe.work().await.unwrap().pinned,
        server.process.usage().pinned,
    ];
    let allowed = 1..=MIB as u64;
    assert!(pinned.iter().all(|n| allowed.contains(n)), "{pinned:?}");
}

/// Runs a line of shell when it is dropped, to put the guest's links back.
struct Undo(&'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        shell(self.0);
    }
}

/// Makes the veth pair drop this share of its packets.
fn lose(share: &str) -> Undo {
    for link in ["$RDMA_VM_LINK_A", "$RDMA_VM_LINK_B"] {
        shell(&format!("tc qdisc add dev {link} root netem loss {share}"));
    }
    Undo("tc qdisc del dev $RDMA_VM_LINK_A root; tc qdisc del dev $RDMA_VM_LINK_B root")
}

/// A server on one end of the veth pair, and a client whose RDMA packets cross from the other.
/// The hello's socket stays on loopback, so it tells neither end what happens to the pair.
async fn across_the_pair(settings: Settings) -> (Local, Client) {
    let address = format!("rdma://{}:0", variable("RDMA_VM_ADDR_B"));
    let keepalive = settings.keepalive.unwrap();
    // Once the pair's path has failed, a client would choose any other device that it is offered.
    let [near, far] = ["RDMA_VM_ADDR_A", "RDMA_VM_ADDR_B"].map(|name| {
        let device = variable(name).parse().unwrap();
        RdmaOptions::default().local_address(device).unwrap()
    });
    let server = Local::bind(&address, |server| server.keepalive(keepalive).rdma(far)).await;
    let channel = settings.channel(&server.address).rdma(near).connect();
    (server, channel.await.unwrap().into())
}

async fn a_dead_link_fails_pending_calls_and_the_client_recovers(_: Route) {
    let (server, client) = across_the_pair(watchful()).await;
    let pending = client.start_hold("pending").await;
    {
        let _undo = lose("100%");
        assert!(failure(pending.await.unwrap(), Code::Unavailable).may_have_run());
        server.journal.wait_for("pending dropped", 1).await;
    }
    client.recover().await;
    assert_eq!(client.transport(), Transport::Rdma);
    assert_eq!(client.count("pending started").await, 1);
}

async fn every_call_is_right_with_one_packet_in_a_hundred_lost(_: Route) {
    let (_server, client) = across_the_pair(Settings::default()).await;
    let _undo = lose("1%");
    for id in 0..100 {
        client.echo(id, 32).await.unwrap();
    }
    client.call_every_way(200, KIB).await;
    client.call_every_way(2, 300 * KIB).await;
    assert_eq!(client.channel.counters().calls, 108);
    shell("tc -s qdisc show | grep -q 'dropped [1-9]'");
}

async fn the_routed_device_is_used_among_several_with_one_down(route: Route) {
    // The guest's devices differ in MTU, and each has a link-local GID beside its routed one.
    let hosts = [
        route.host(),
        variable("RDMA_VM_ADDR_A"),
        variable("RDMA_VM_ADDR_B"),
    ];
    let reach = async |host: &str| {
        let server = Local::bind(&format!("rdma://{host}:0"), |server| server).await;
        let client = Client::connect(&server.address).await;
        client.call_every_way(4, 64 * KIB).await;
    };
    // The spare stays: deleting a device waits for every process that has it open, as this one will.
    shell("ip link add spare type dummy; rdma link add a_spare type $RDMA_VM_DRIVER netdev spare");
    for host in &hosts {
        reach(host).await;
    }
}

async fn a_low_memlock_limit_is_named_with_its_remedy(route: Route) {
    // Root may lock any amount, whatever the limit says.
    let nobody = Settings {
        user: Some(NOBODY),
        ..Settings::default()
    };
    let (tight, usual) = (
        ["prlimit", "--memlock=131072"],
        ["prlimit", "--memlock=8388608"],
    );
    let remedy = ["memlock", "128 KiB", "ulimit -l"];

    let server = route.remote_under(&usual, nobody).await;
    Client::connect(&server.address)
        .await
        .call_every_way(2, 4 * MIB)
        .await;
    let program = [&tight[..], &[RIG]].concat();
    let client = Process::start(&program, Role::Client, &server.address, nobody);
    assert_mentions(client.await.unwrap_err(), &remedy);

    let server = route.remote_under(&tight, nobody).await;
    let refused = ringcall::Channel::connect(&server.address).await;
    assert_mentions(refused.unwrap_err(), &remedy);
}

async fn a_bare_address_finds_the_devices_beside_tcp_and_moves_when_one_goes_down(_: Route) {
    // These stay, as the spare does.
    shell(
        "for n in 0 1 2; do ip link add net$n up type dummy; ip addr add 10.8.$n.1/24 dev net$n; done
         for n in 1 2; do rdma link add card$n type $RDMA_VM_DRIVER netdev net$n; done
         for link in dummy0 $RDMA_VM_LINK_A $RDMA_VM_LINK_B; do ip link set $link down; done",
    );
    let _undo = Undo(
        "for link in dummy0 $RDMA_VM_LINK_A $RDMA_VM_LINK_B; do ip link set $link up; done
         for n in 0 1 2; do ip link set net$n down; done",
    );
    let server = Local::bind("rdma://10.8.0.1:0", |server| server).await;
    let bare = server.address.trim_start_matches("rdma://");
    let mut clients = [Client::connect(bare).await, Client::connect(bare).await];
    clients.sort_by_key(|client| detail(client, "device"));
    let devices = || clients.each_ref().map(|client| detail(client, "device"));
    assert_eq!(devices(), ["card1", "card2"]);

    let lost = clients[0].start_hold("lost").await;
    let kept = clients[1].start_hold("kept").await;
    shell("ip link set net1 down");
    failure(lost.await.unwrap(), Code::Unavailable);
    clients[0].recover().await;
    clients[0].call_every_way(2, 300 * KIB).await;
    clients[1].finish_hold("kept", kept).await;
    assert_eq!(devices(), ["card2", "card2"]);
}

/// Makes this many connections, and then calls on all of them.
async fn call_on_many(address: &str, count: usize) -> Vec<Client> {
    let connecting = stream::iter(0..count).map(|_| Client::connect(address));
    let clients: Vec<_> = connecting.buffer_unordered(4).collect().await;
    let call = async |client: &Client| client.echo(1, 2 * KIB).await.unwrap();
    stream::iter(&clients).for_each_concurrent(None, call).await;
    clients
}

async fn an_ordinary_user_holds_two_hundred_connections(route: Route) {
    let nobody = Settings {
        user: Some(NOBODY),
        ..Settings::default()
    };
    let limited = ["prlimit", "--memlock=8388608"];
    let server = route.remote_under(&limited, nobody).await;
    let _clients = call_on_many(&server.address, 200).await;
    eprintln!("{} bytes are pinned", server.process.usage().pinned);
}

async fn a_thousand_connections_that_share_a_receive_queue_pin_little_each(route: Route) {
    // A posted receive cannot be withdrawn. Heartbeats use up those that the burst left in its memory.
    let beating = Settings {
        keepalive: None,
        ..Settings::default()
    };
    let server = route.remote(beating).await;
    let clients = call_on_many(&server.address, 1000).await;
    let each = match &*detail(&clients[0], "shared receive queue") {
        "yes" => 16 * KIB,
        _ => 40 * KIB,
    };
    until(async || server.process.usage().pinned <= 1000 * each as u64).await;
    eprintln!("{} bytes are pinned", server.process.usage().pinned);
}
