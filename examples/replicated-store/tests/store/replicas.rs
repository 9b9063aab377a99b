//! Nodes within this process, where their insides can be seen.

use std::time::Duration;

use anyhow::Result;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{Config, SnapshotPolicy, StorageError};
use replicated_store::{
    Client, Log, Machine, Network, Node, Put, Replica, ReplicaClient, ReplicaServer, Types, config,
};
use ringcall::{Channel, Server};

const MINUTE: Option<Duration> = Some(Duration::from_secs(60));

/// A node that does not serve yet. It keeps no log that a snapshot covers.
async fn bind(id: u64) -> Result<(Node, Server)> {
    let config = Config {
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // Only node 0 ever leads, however slow the machine is.
        enable_elect: id == 0,
        ..config(Duration::from_millis(300))
    };
    let node = Node::start(id, config, Network::new(id)).await?;
    let builder = Server::builder().add_service(ReplicaServer::new(node.clone()));
    Ok((node, builder.bind("127.0.0.1:0").await?))
}

#[tokio::test]
async fn a_late_node_catches_up_from_a_snapshot_and_ignores_a_repeated_write() -> Result<()> {
    let ((leader, first), (_, second), (late, third)) =
        (bind(0).await?, bind(1).await?, bind(2).await?);
    let addresses = [&first, &second, &third].map(|server| server.local_addr().to_string());
    tokio::spawn(first.serve());
    tokio::spawn(second.serve());
    leader.initialize(addresses.to_vec()).await?;
    let stubs = addresses.map(|address| ReplicaClient::from(Channel::lazy(address)));
    let mut client = Client::new(stubs.to_vec())?;
    assert_eq!(client.get("key").await?, None);

    let old = Put {
        client: 7,
        serial: 1,
        key: "key".into(),
        value: "old".into(),
    };
    let written = leader.raft.client_write(old.clone()).await?.log_id;
    assert_eq!(client.get("key").await?.unwrap(), "old");
    client.put("key", "new").await?;
    let calls = stubs[0].as_ref().counters().calls;
    for _ in 0..10 {
        assert_eq!(client.read("key").await?.unwrap(), "new");
    }
    assert_eq!(stubs[0].as_ref().counters().calls, calls + 1);
    client.put("long", "short").await?;
    client.put("long", &"x".repeat(300)).await?;
    assert_eq!(client.read("long").await?.unwrap().len(), 300);
    assert_eq!(client.read("absent").await?, None);
    let redirected = stubs[1].get("key").await?.unwrap_err();
    assert_eq!(redirected.0, Some(0));

    leader.raft.trigger().snapshot().await?;
    let wait = leader.raft.wait(MINUTE);
    wait.metrics(|now| now.purged > Some(written), "the log is purged")
        .await?;
    tokio::spawn(third.serve());

    let repeated = leader.raft.client_write(old).await?.log_id;
    for node in [leader, late] {
        let wait = node.raft.wait(MINUTE);
        let now = wait
            .applied_index_at_least(Some(repeated.index), "it has caught up")
            .await?;
        assert!(now.snapshot > Some(written));
        assert_eq!(node.machine.get("key").unwrap(), "new");
    }
    Ok(())
}

struct Empty;

impl StoreBuilder<Types, Log, Machine> for Empty {
    async fn build(&self) -> Result<((), Log, Machine), StorageError<Types>> {
        Ok(Default::default())
    }
}

#[tokio::test]
async fn the_storage_passes_openraft_s_suite() -> Result<()> {
    Ok(Suite::test_all(Empty).await?)
}
