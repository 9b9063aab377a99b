//! The leader gets SIGKILL while several clients write.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use replicated_store::{Client, Cluster};
use ringcall::Transport;
use tokio::sync::watch;

use crate::PROGRAM;

const WRITERS: usize = 8;

fn pair(writer: usize, number: usize) -> (String, String) {
    (
        format!("{writer}/{number}"),
        format!("{number} of {writer}"),
    )
}

/// Writes without a pause, until `writes` more have been acknowledged after the kill. Then it reads
/// back all that ever were.
async fn write_and_check(
    mut client: Client,
    writer: usize,
    writes: usize,
    acknowledged: &watch::Sender<[usize; WRITERS]>,
    killed: &watch::Sender<Option<usize>>,
) -> Result<()> {
    let (mut count, mut after_kill) = (0, 0);
    while after_kill < writes {
        after_kill += usize::from(killed.borrow().is_some());
        let (key, value) = pair(writer, count);
        client.put(&key, &value).await?;
        count += 1;
        acknowledged.send_modify(|counts| counts[writer] = count);
    }
    assert_ne!(Some(client.leader()), *killed.borrow());
    for (key, value) in (0..count).map(|number| pair(writer, number)) {
        assert_eq!(client.get(&key).await?, Some(value), "{key}");
    }
    assert_eq!(client.get(&pair(writer, count).0).await?, None);
    Ok(())
}

/// `address` names its transport, so the nodes can reach one another over no other.
async fn kill_the_leader(
    address: &str,
    transport: Transport,
    heartbeat: Duration,
    writes: usize,
) -> Result<()> {
    let mut cluster = Cluster::start(PROGRAM.as_ref(), address, heartbeat).await?;
    assert_eq!(cluster.transports, [transport; 3]);
    let (acknowledged, mut progress) = watch::channel([0; WRITERS]);
    let killed = watch::Sender::new(None);
    let mut writers = Vec::new();
    for writer in 0..WRITERS {
        let client = cluster.client()?;
        writers.push(write_and_check(
            client,
            writer,
            writes,
            &acknowledged,
            &killed,
        ));
    }
    let killer = async {
        let mut client = cluster.client()?;
        let under_way = |counts: &[usize; WRITERS]| counts.iter().all(|&count| count >= writes);
        progress.wait_for(under_way).await?;
        client.get("").await?;
        cluster.kill(client.leader()).await?;
        killed.send_replace(Some(client.leader()));
        Ok(())
    };
    tokio::try_join!(try_join_all(writers), killer)?;
    cluster.stop().await
}

mod shm {
    use super::*;

    #[tokio::test]
    async fn no_acknowledged_write_is_lost_with_the_leader() -> Result<()> {
        let heartbeat = Duration::from_millis(300);
        kill_the_leader("shm://127.0.0.1:0", Transport::SharedMemory, heartbeat, 200).await
    }
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod rdma {
    use anyhow::Context;

    use super::*;

    #[tokio::test]
    async fn no_acknowledged_write_is_lost_with_the_leader() -> Result<()> {
        let device = std::env::var("RINGCALL_TEST_RDMA_ADDR");
        let device = device.context("RINGCALL_TEST_RDMA_ADDR: run this under scripts/rdma-vm")?;
        // An emulated machine needs the time.
        let heartbeat = Duration::from_secs(1);
        kill_the_leader(
            &format!("rdma://{device}:0"),
            Transport::Rdma,
            heartbeat,
            25,
        )
        .await
    }
}
