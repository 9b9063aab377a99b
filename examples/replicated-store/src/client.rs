//! A client that follows the leader.

use std::time::Duration;

use ringcall::{Call, Code, RemoteRegion, Status};
use tokio::time::Instant;

use crate::{NotLeader, Put, ReplicaClient, table};

/// How long one node may take to answer.
pub(crate) const ATTEMPT: Duration = Duration::from_secs(5);
/// The rest between attempts, since an election takes a while.
const PAUSE: Duration = Duration::from_millis(20);
/// How long to look for a leader.
const PATIENCE: Duration = Duration::from_secs(60);

/// Reads and writes, one at a time. For more at once, make more clients on the same stubs.
pub struct Client {
    nodes: Vec<ReplicaClient>,
    leader: usize,
    /// The table of the node with this id.
    table: Option<(usize, RemoteRegion)>,
    id: u64,
    serial: u64,
}

impl Client {
    /// A client of these nodes, which stand in the order of their ids.
    pub fn new(nodes: Vec<ReplicaClient>) -> anyhow::Result<Self> {
        anyhow::ensure!(!nodes.is_empty(), "a client needs at least one node");
        Ok(Self {
            nodes,
            leader: 0,
            table: None,
            id: getrandom::u64()?,
            serial: 0,
        })
    }

    /// The id of the node that served the last read or write.
    pub fn leader(&self) -> usize {
        self.leader
    }

    /// Writes a value. After an error, the write may or may not take effect.
    ///
    /// A leader can commit a write and die before it answers. Applied a second time, that write
    /// could undo a later one of another client, so every attempt carries the same serial.
    pub async fn put(&mut self, key: &str, value: &str) -> Result<(), Status> {
        self.serial += 1;
        let put = Put {
            client: self.id,
            serial: self.serial,
            key: key.to_owned(),
            value: value.to_owned(),
        };
        self.ask_leader(|node| node.put(put.clone())).await
    }

    /// Reads the latest value.
    pub async fn get(&mut self, key: &str) -> Result<Option<String>, Status> {
        self.ask_leader(|node| node.get(key)).await
    }

    /// Reads a value straight from the memory of the node that served this client last. So it is no
    /// older than what this client wrote or got before, but may lack other clients' later writes.
    /// What that node's table lacks comes from [`get`](Self::get).
    pub async fn read(&mut self, key: &str) -> Result<Option<String>, Status> {
        match self.read_table(key).await {
            Ok(Some(value)) => return Ok(Some(value)),
            Ok(None) => {}
            Err(_) => self.table = None,
        }
        self.get(key).await
    }

    async fn read_table(&mut self, key: &str) -> Result<Option<String>, Status> {
        let node = &self.nodes[self.leader];
        let table = match self.table.take().filter(|(id, _)| *id == self.leader) {
            Some((_, table)) => table,
            None => (node.as_ref()).remote_region(node.open_table().timeout(ATTEMPT).await?)?,
        };
        table::read(&self.table.insert((self.leader, table)).1, key).await
    }

    async fn ask_leader<T>(
        &mut self,
        call: impl Fn(&ReplicaClient) -> Call<'_, Result<T, NotLeader>>,
    ) -> Result<T, Status> {
        let (began, last) = (Instant::now(), self.leader);
        loop {
            let hint = match call(&self.nodes[self.leader]).timeout(ATTEMPT).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(NotLeader(hint))) => hint,
                Err(status) => match status.code() {
                    Code::Unavailable | Code::DeadlineExceeded => None,
                    _ => return Err(status),
                },
            };
            if began.elapsed() > PATIENCE {
                self.leader = last;
                let problem = format!("no leader in {PATIENCE:?}: are most of the nodes running?");
                return Err(Status::unavailable(problem));
            }
            self.leader = hint.map_or(self.leader + 1, |id| id as usize) % self.nodes.len();
            tokio::time::sleep(PAUSE).await;
        }
    }
}
