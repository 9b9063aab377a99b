//! Three nodes, each in a child process.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use ringcall::{Channel, Transport};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::{Client, ReplicaClient};

/// A running store. A node exits when its input closes, so none outlives this, or this process.
pub struct Cluster {
    processes: Vec<Child>,
    nodes: Vec<ReplicaClient>,
    /// How this process reaches each node.
    pub transports: Vec<Transport>,
}

impl Cluster {
    /// Runs `program`, which is this package's, three times. Each node binds `address`.
    pub async fn start(program: &Path, address: &str, heartbeat: Duration) -> Result<Self> {
        let (mut processes, mut nodes, mut transports) = (Vec::new(), Vec::new(), Vec::new());
        let mut addresses = Vec::new();
        for id in 0..3 {
            let mut process = Command::new(program)
                .args(["--node", &id.to_string(), address])
                .arg(heartbeat.as_millis().to_string())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let output = BufReader::new(process.stdout.take().expect("it is piped"));
            let bound = output.lines().next_line().await?;
            let bound = bound.with_context(|| format!("node {id} did not start"))?;
            let channel = Channel::connect(&bound).await?;
            transports.push(channel.peer().context("a node has gone")?.transport());
            nodes.push(ReplicaClient::from(channel));
            addresses.push(bound);
            processes.push(process);
        }
        nodes[0].initialize(addresses).await?;
        Ok(Self {
            processes,
            nodes,
            transports,
        })
    }

    /// A new client. All of them share one connection to each node.
    pub fn client(&self) -> Result<Client> {
        Client::new(self.nodes.clone())
    }

    /// Sends a node SIGKILL, and waits until it is gone.
    pub async fn kill(&mut self, id: usize) -> Result<()> {
        Ok(self.processes[id].kill().await?)
    }

    /// Closes the nodes' input, and waits until they are gone.
    pub async fn stop(self) -> Result<()> {
        for mut process in self.processes {
            process.wait().await?;
        }
        Ok(())
    }
}
