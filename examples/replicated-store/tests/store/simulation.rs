//! The store under turmoil, with partitions and restarts that a seed chooses.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::stream;
use replicated_store::{
    Client, HEARTBEAT, Log, Machine, Network, Node, ReplicaClient, ReplicaServer, config,
};
use ringcall::{Channel, Server};
use turmoil::net::{TcpListener, TcpStream};

const NODES: [&str; 3] = ["node-0", "node-1", "node-2"];

/// Each lasts for some simulated seconds, and there is calm after the last.
const FAULTS: usize = 6;

fn connect(address: &str) -> Channel {
    let connector = tower::service_fn(|uri: http::Uri| async move {
        TcpStream::connect(uri.authority().unwrap().as_str()).await
    });
    let second = Duration::from_secs(1);
    let builder = Channel::builder(address).keepalive(second);
    builder
        .hello_timeout(second)
        .connect_with_connector_lazy(connector)
}

/// `disk` outlives the node.
async fn serve(id: u64, disk: (Log, Machine)) -> turmoil::Result {
    let listener = TcpListener::bind("0.0.0.0:7000").await?;
    let incoming = stream::unfold(listener, async |listener| {
        Some((listener.accept().await.map(|(stream, _)| stream), listener))
    });
    let node = Node::resume(id, config(HEARTBEAT), Network::through(id, connect), disk).await?;
    let server = Server::builder().add_service(ReplicaServer::new(node));
    Ok(server.serve_with_incoming(incoming).await?)
}

/// Writes until there is calm, and then reads back all that was acknowledged.
async fn write_and_check(
    mut client: Client,
    writer: usize,
    is_calm: &Cell<bool>,
) -> turmoil::Result {
    let pair = |number| (format!("{writer}/{number}"), format!("value {number}"));
    let mut count = 0;
    while !is_calm.get() {
        let (key, value) = pair(count);
        client.put(&key, &value).await?;
        assert_eq!(client.read(&key).await?, Some(value), "{key}");
        count += 1;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    assert!(count > 5, "only {count} writes were acknowledged");
    for (key, value) in (0..count).map(pair) {
        assert_eq!(client.get(&key).await?, Some(value), "{key}");
    }
    Ok(())
}

fn simulate(seed: u64) -> turmoil::Result {
    let mut builder = turmoil::Builder::new();
    let builder = builder
        .rng_seed(seed)
        .tick_duration(Duration::from_millis(5));
    let builder = builder.max_message_latency(Duration::from_millis(10));
    let mut sim = builder
        .simulation_duration(Duration::from_secs(300))
        .build();
    for (id, name) in (0..).zip(NODES) {
        let disk = <(Log, Machine)>::default();
        sim.host(name, move || serve(id, disk.clone()));
    }
    let is_calm = Rc::new(Cell::new(false));
    let calm = is_calm.clone();
    sim.client("client", async move {
        let addresses = NODES.map(|name| format!("{name}:7000"));
        let stubs = addresses
            .each_ref()
            .map(|it| ReplicaClient::from(connect(it)));
        stubs[0].initialize(addresses.into()).await?;
        let client = || Client::new(stubs.to_vec()).unwrap();
        try_join_all((0..3).map(|writer| write_and_check(client(), writer, &calm))).await?;
        Ok(())
    });

    let mut random = fastrand::Rng::with_seed(seed);
    let wait =
        |sim: &mut turmoil::Sim<'_>, steps| (0..steps).try_for_each(|_| sim.step().map(drop));
    for fault in 0..FAULTS {
        wait(&mut sim, random.u32(300..600))?;
        // Each node has its turn, so the leader has too.
        let victim = NODES[(fault + seed as usize) % NODES.len()];
        let others = NODES.into_iter().filter(|name| *name != victim);
        let crashes = fault / NODES.len() == seed as usize % 2;
        match crashes {
            true => sim.crash(victim),
            false => others
                .clone()
                .for_each(|other| sim.partition(victim, other)),
        }
        wait(&mut sim, random.u32(100..900))?;
        match crashes {
            true => sim.bounce(victim),
            false => others.for_each(|other| sim.repair(victim, other)),
        }
    }
    NODES.into_iter().for_each(|name| sim.bounce(name));
    is_calm.set(true);
    sim.run()
}

#[test]
fn no_acknowledged_write_is_lost_to_partitions_and_restarts() {
    for seed in 0..4 {
        simulate(seed).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}
