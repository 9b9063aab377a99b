//! Starts a store of three processes, writes to it, kills the leader, writes on, and checks that
//! every acknowledged write is there. `lib.rs` is the guide to the store itself.
//!
//! ```text
//! cargo run --release -p replicated-store
//! cargo run --release -p replicated-store -- tcp://127.0.0.1:0
//! cargo run --release -p replicated-store --features rdma -- rdma://DEVICE_ADDRESS:0
//! ```

use std::env;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use replicated_store::{Client, Cluster, HEARTBEAT, Network, Node, ReplicaServer, config};
use ringcall::Server;
use tokio::io::AsyncReadExt;

/// One of the three processes. It prints its address, and serves until its parent goes away.
async fn serve(id: u64, address: &str, heartbeat: Duration) -> Result<()> {
    let node = Node::start(id, config(heartbeat), Network::new(id)).await?;
    let service = ReplicaServer::new(node);
    let server = Server::builder().add_service(service).bind(address).await?;
    println!("{}", server.local_addr());
    let mut parent = tokio::io::stdin();
    tokio::select! {
        outcome = server.serve() => Ok(outcome?),
        _ = parent.read_u8() => Ok(()),
    }
}

/// Writes new keys for a quarter of a second, and notes each that is acknowledged.
async fn write(client: &mut Client, written: &mut Vec<(String, String)>) -> Result<()> {
    let (began, before) = (Instant::now(), written.len());
    while began.elapsed() < Duration::from_millis(250) {
        let number = written.len();
        let (key, value) = (format!("key {number}"), format!("value {number}"));
        client.put(&key, &value).await?;
        written.push((key, value));
    }
    let (writes, time, leader) = (written.len() - before, began.elapsed(), client.leader());
    println!("node {leader} leads, and committed {writes} writes, one at a time, in {time:.0?}");
    Ok(())
}

async fn demonstrate(address: &str) -> Result<()> {
    let mut cluster = Cluster::start(&env::current_exe()?, address, HEARTBEAT).await?;
    println!("transport: {}", cluster.transports[0]);
    let (mut client, mut written) = (cluster.client()?, Vec::new());
    client.get("").await?; // This waits for a leader.
    write(&mut client, &mut written).await?;

    let (leader, killed) = (client.leader(), Instant::now());
    cluster.kill(leader).await?;
    println!("killed node {leader}");
    client.get("").await?;
    println!("the others elected a leader in {:.1?}", killed.elapsed());
    write(&mut client, &mut written).await?;

    for (key, value) in &written {
        let found = client.read(key).await?;
        ensure!(found.as_ref() == Some(value), "{key} holds {found:?}");
    }
    println!("all {} acknowledged writes are there", written.len());
    cluster.stop().await
}

async fn run(arguments: &[String]) -> Result<()> {
    match arguments {
        [] => demonstrate("127.0.0.1:0").await,
        [address] if !address.starts_with('-') => demonstrate(address).await,
        [flag, id, address, millis] if flag == "--node" => {
            serve(id.parse()?, address, Duration::from_millis(millis.parse()?)).await
        }
        _ => bail!("usage: replicated-store [ADDRESS]"),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Err(error) = run(&Vec::from_iter(env::args().skip(1))).await {
        eprintln!("replicated-store: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
