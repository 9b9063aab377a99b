//! The example's own network and client, with ringcall's default settings.

use anyhow::Result;
use replicated_store::{Client, Network, Node, ReplicaClient, ReplicaServer};
use ringcall::{Channel, Server};

use super::settings::settings;
use crate::job::Job;
use crate::process::{network, server};
use crate::scenarios::store::StoreClient;

pub(super) fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let node = Node::start(job.replica, settings(), Network::new(job.replica)).await?;
        let address = format!("{}://{}", job.transport.scheme(), network::any_port(job)?);
        let builder = Server::builder().add_service(ReplicaServer::new(node));
        let server = builder.bind(address).await?;
        server::announce(server.local_addr());
        Ok(server.serve().await?)
    })
}

impl StoreClient for Client {
    async fn form(addresses: Vec<String>, clients: usize) -> Result<Vec<Self>> {
        let stub = |address| ReplicaClient::from(Channel::lazy(address));
        let nodes = Vec::from_iter(addresses.iter().map(stub));
        nodes[0].initialize(addresses).await?;
        Self::new(nodes.clone())?.get("").await?; // This waits for a leader.
        (0..clients).map(|_| Self::new(nodes.clone())).collect()
    }

    async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        Ok(Self::put(self, key, value).await?)
    }

    async fn get(&mut self, key: &str) -> Result<Option<String>> {
        Ok(Self::get(self, key).await?)
    }
}
