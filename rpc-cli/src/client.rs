//! Connecting, for every command that has a server.

use std::collections::BTreeMap;
use std::time::Duration;

use ringcall::{Address, Call, Channel, RdmaOptions};
use serde::Serialize;

use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::{tls, values};

/// How long connecting, or a call with no stream, may take unless the user says otherwise.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "connection")]
#[command(next_help_heading = "Connection")]
pub(crate) struct Options {
    /// Send this with every call; the value of a key that ends in -bin is base64
    #[arg(short = 'H', long, value_name = "KEY=VALUE", value_parser = values::entry)]
    metadata: Vec<(String, Vec<u8>)>,
    /// The limit on connecting and on each call [default: 10s, and none on a call with a stream]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    timeout: Option<Duration>,
    /// This host's RDMA interface, where the route to the server does not pick it
    #[arg(long, value_name = "IP", value_parser = values::rdma_at)]
    rdma_address: Option<RdmaOptions>,
    #[command(flatten)]
    tls: tls::Options,
    /// The name in the server's certificate [default: the host in the address]
    #[arg(long, value_name = "NAME", requires = "ca", help_heading = "TLS")]
    tls_name: Option<String>,
}

impl Options {
    pub(crate) async fn connect(self, address: &Address) -> Result<Client> {
        let builder = Channel::builder(address)
            .hello_timeout(self.timeout.unwrap_or(PATIENCE))
            .rdma(self.rdma_address.unwrap_or_default());
        let builder = self.tls.client(builder, self.tls_name.as_deref())?;
        let connected = builder.connect().await;
        Ok(Client {
            channel: connected.map_err(|status| Failure::setup(Exit::Unreachable, &status))?,
            address: address.clone(),
            metadata: self.metadata,
            timeout: self.timeout,
        })
    }
}

pub(crate) struct Client {
    pub(crate) channel: Channel,
    address: Address,
    metadata: Vec<(String, Vec<u8>)>,
    timeout: Option<Duration>,
}

impl Client {
    pub(crate) fn patience(&self) -> Duration {
        self.timeout.unwrap_or(PATIENCE)
    }

    /// Gives a call the user's metadata.
    pub(crate) fn labelled<'a, T>(&self, call: Call<'a, T>) -> Call<'a, T> {
        (self.metadata.iter()).fold(call, |call, (key, value)| call.metadata(key, value))
    }

    /// Gives a call with no stream its metadata and its timeout.
    pub(crate) fn brief<'a, T>(&self, call: Call<'a, T>) -> Call<'a, T> {
        self.labelled(call).timeout(self.patience())
    }

    /// The same for a call with a stream, which may last as long as it likes by default.
    pub(crate) fn lasting<'a, T>(&self, call: Call<'a, T>) -> Call<'a, T> {
        self.timeout
            .into_iter()
            .fold(self.labelled(call), Call::timeout)
    }

    pub(crate) fn route(&self) -> Result<Route> {
        let peer = self.channel.peer();
        let peer = peer.ok_or_else(|| Failure::new(Exit::Unreachable, "the connection is lost"))?;
        let passed_over = peer.passed_over().iter();
        Ok(Route {
            address: self.address.to_string(),
            transport: peer.transport().scheme(),
            passed_over: passed_over
                .map(|(t, why)| (t.scheme(), why.clone()))
                .collect(),
            details: peer.details().to_vec(),
            heading: format!("{} over {}", self.address, peer.transport()),
        })
    }
}

/// How a server was reached.
#[derive(Serialize)]
pub(crate) struct Route {
    address: String,
    transport: &'static str,
    passed_over: BTreeMap<&'static str, String>,
    details: Vec<(&'static str, String)>,
    #[serde(skip)]
    pub(crate) heading: String,
}

impl Route {
    pub(crate) fn show(&self, output: Output) -> Result {
        output.text(&self.heading)?;
        for transport in values::TRANSPORTS {
            if let Some(why) = self.passed_over.get(transport.scheme()) {
                output.text(format_args!("  not {transport}: {why}"))?;
            }
        }
        let mut details = self.details.iter();
        details.try_for_each(|(name, value)| output.text(format_args!("  {name}: {value}")))
    }
}
