//! ruapc over RDMA, with MessagePack and `Bytes` payloads, on the device that ringcall uses.
//!
//! `ruapc-rdma` has the settings that were quickest in the guest: a poll thread that spins for 1 ms
//! after each completion, one dispatch worker, and the smallest receive buffers. No spin, and deeper
//! queues, were slower. `-stock` has the defaults, and `-unpinned` has those on every core.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use ruapc::rdma::RdmaSocketPoolConfig;
use ruapc::{Context, Endpoint, Router, Server, SocketPoolConfig};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::contenders::contender::Contender;
use crate::job::load::Placement;
use crate::job::{Job, Transport};
use crate::process::{network, server};
use crate::scenarios::clients::Client;
use crate::scenarios::only_echo;

pub(super) fn contenders() -> Vec<Contender> {
    let row = |name| Contender::new(name, Transport::Rdma, serve, only_echo::<Stub>);
    vec![
        row(TUNED),
        row("ruapc-rdma-stock"),
        row("ruapc-rdma-unpinned").varied(|load| load.placement = Placement::Unpinned),
    ]
}

const TUNED: &str = "ruapc-rdma";

#[derive(Serialize, Deserialize, JsonSchema)]
struct Data(#[schemars(with = "Vec<u8>")] Bytes);

#[ruapc::service]
trait Bench {
    async fn echo(&self, context: &Context, data: &Data) -> ruapc::Result<Data>;
}

struct Handler;

impl Bench for Handler {
    async fn echo(&self, _: &Context, data: &Data) -> ruapc::Result<Data> {
        Ok(Data(data.0.clone()))
    }
}

/// The name of the RoCE device that has this address.
fn device_with(address: IpAddr) -> Option<String> {
    let wanted = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let found = entries(Path::new("/sys/class/infiniband")).find(|device| {
        let ports = entries(&device.path().join("ports"));
        let gids = ports.flat_map(|port| entries(&port.path().join("gids")));
        gids.flat_map(|gid| fs::read_to_string(gid.path()))
            .any(|gid| gid.trim().parse::<Ipv6Addr>() == Ok(wanted))
    });
    found?.file_name().into_string().ok()
}

fn config(job: &Job) -> Result<SocketPoolConfig> {
    let mut rdma = RdmaSocketPoolConfig::default();
    // On InfiniBand no GID holds the address, and ruapc chooses.
    let device = device_with(job.rdma.context("this row needs --rdma")?);
    rdma.path.device_filter.extend(device);
    if job.contender == TUNED {
        (rdma.polling.poll_spin_us, rdma.polling.dispatch_workers) = (1000, 1);
        rdma.connection.max_msg_size = 16 << 10;
    }
    Ok(SocketPoolConfig {
        rdma: Some(rdma),
        ..SocketPoolConfig::default()
    })
}

fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let mut router = Router::default();
        Arc::new(Handler).ruapc_export(&mut router);
        let listening = Server::create(router, &config(job)?)?;
        server::announce(listening.listen(network::any_port(job)?).await?);
        std::future::pending().await
    })
}

#[derive(Clone)]
struct Stub {
    client: ruapc::Client,
    context: Context,
}

impl Client for Stub {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let endpoint = Endpoint::rdma(ruapc::Transport::TCP, [address.parse()?])?;
        let patience = Duration::from_secs(60);
        let mut stub = Self {
            client: ruapc::Client {
                timeout: patience,
                connect_timeout: patience,
                ..ruapc::Client::default()
            },
            context: Context::create(&config(job)?)?.with_endpoint(endpoint),
        };
        // It connects at the first call, which must not use up the warm-up.
        stub.echo(Bytes::new()).await?;
        Ok(stub)
    }

    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        Ok(self.client.echo(&self.context, &Data(data)).await?.0)
    }
}
