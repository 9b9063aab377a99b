//! `ringcall serve`: the echo server that `bench` measures.

use ringcall::{Address, Bytes, RdmaOptions, Server, Status};
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::{tls, values};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to listen, as host:port or with a scheme such as rdma://; port 0 picks a free one
    #[arg(value_parser = values::address)]
    address: Address,
    /// This host's RDMA interface, where it is not the one that clients connect to
    #[arg(long, value_name = "IP", value_parser = values::rdma_at)]
    rdma_address: Option<RdmaOptions>,
    #[command(flatten)]
    tls: tls::Options,
}

#[ringcall::service(name = "ringcall.Bench")]
pub(crate) trait Bench {
    async fn echo(&self, data: Bytes) -> std::result::Result<Bytes, Status>;
}

struct Echo;

impl Bench for Echo {
    async fn echo(&self, data: Bytes) -> std::result::Result<Bytes, Status> {
        Ok(data)
    }
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let watch =
        |kind| signal(kind).map_err(|e| Failure::local(format!("cannot catch signals: {e}")));
    let (mut interrupt, mut terminate) = (
        watch(SignalKind::interrupt())?,
        watch(SignalKind::terminate())?,
    );
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };

    let failed = |status| Failure::setup(Exit::Local, &status);
    let builder = Server::builder()
        .add_service(BenchServer::new(Echo))
        .rdma(options.rdma_address.unwrap_or_default());
    let server = options
        .tls
        .server(builder)?
        .bind(options.address)
        .await
        .map_err(failed)?;
    let address = server.local_addr().to_string();
    output.text(format_args!("listening at {address}"))?;
    output.data(&serde_json::json!({ "address": address }))?;
    server.serve_with_shutdown(stop).await.map_err(failed)
}
