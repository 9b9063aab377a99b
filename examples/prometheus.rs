//! Exports the metrics of a balanced client and its two servers to Prometheus, and prints a scrape.
//!
//! ```text
//! cargo run --release --example prometheus
//! ```

use std::error::Error;
use std::net::TcpListener;

use metrics_exporter_prometheus::PrometheusBuilder;
use ringcall::{Channel, Server, Status, telemetry};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[ringcall::service]
trait Divider {
    async fn divide(&self, dividend: u32, divisor: u32) -> Result<u32, Status>;
}

struct Exact;

impl Divider for Exact {
    async fn divide(&self, dividend: u32, divisor: u32) -> Result<u32, Status> {
        let quotient = dividend.checked_div(divisor);
        quotient.ok_or_else(|| Status::invalid_argument("cannot divide by zero"))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // A real service names its port. This asks the kernel for a free one.
    let exporter = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let prometheus = PrometheusBuilder::new().with_http_listener(exporter);
    prometheus.install()?;
    telemetry::enable_metrics()?;

    let mut replicas = Vec::new();
    for _ in 0..2 {
        let builder = Server::builder().add_service(DividerServer::new(Exact));
        let server = builder.bind("127.0.0.1:0").await?;
        replicas.push(server.local_addr());
        tokio::spawn(server.serve());
    }
    let divider = DividerClient::from(Channel::balanced(replicas).connect().await?);
    let mut failures = 0;
    for number in 0..1000 {
        failures += u32::from(divider.divide(number, number % 50).await.is_err());
    }
    println!("# 1000 calls, of which {failures} failed, as http://{exporter}/metrics has them");

    // Counts reach the exporter once a second, unless they are flushed.
    telemetry::flush_metrics();
    let mut socket = TcpStream::connect(exporter).await?;
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut response = String::new();
    socket.read_to_string(&mut response).await?;
    let (_, scrape) = response.split_once("\r\n\r\n").ok_or("no HTTP response")?;
    print!("{scrape}");
    Ok(())
}
