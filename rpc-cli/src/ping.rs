//! `ringcall ping`: times calls that do nothing.

use std::time::{Duration, Instant};

use ringcall::{Address, inspect};

use crate::failure::{Failure, Result};
use crate::latencies::Latencies;
use crate::output::{Output, time};
use crate::{client, values};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The server, as host:port or with a scheme such as rdma://
    #[arg(value_parser = values::address)]
    address: Address,
    /// How many calls to make
    #[arg(short, long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The pause between calls [default: none]
    #[arg(short, long, value_name = "TIME", value_parser = values::time)]
    interval: Option<Duration>,
    #[command(flatten)]
    client: client::Options,
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let client = options.client.connect(&options.address).await?;
    let route = client.route()?;
    output.text(&route.heading)?;
    let mut latencies = Latencies::new();
    for number in 1..=options.count {
        if let Some(pause) = options.interval.filter(|_| number > 1) {
            tokio::time::sleep(pause).await;
        }
        let began = Instant::now();
        let answer = client.brief(inspect::ping(&client.channel)).await;
        let taken = began.elapsed();
        answer.map_err(Failure::call)?;
        latencies.record(taken);
        output.text(format_args!(
            "{number:>4}  {}",
            time(taken.as_nanos() as u64)
        ))?;
    }
    let (calls, summary) = (options.count, latencies.summary());
    let [min, p50, max] = [summary.min, summary.p50, summary.max].map(time);
    output.text(format_args!("min {min}, p50 {p50}, max {max}"))?;
    output.data(&serde_json::json!({ "connection": route, "calls": calls, "latency_ns": summary }))
}
