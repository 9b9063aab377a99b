//! `ringcall bench`: measures echoes to `ringcall serve`.

mod load;
mod plot;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ringcall::Address;

use self::load::{Load, Measured};
use crate::failure::{Failure, Result};
use crate::output::{Output, scaled, size, time};
use crate::{client, values};

/// The largest echo that fits in a message of the default limit, with room for its field's name.
const MAX_SIZE: u64 = 63 << 20;

/// The most that the calls in flight may carry together, each way.
const MAX_IN_FLIGHT_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where `ringcall serve` listens; with rdma:// it is RDMA or an error
    #[arg(value_parser = values::address)]
    address: Address,
    /// The sizes of the echoes
    #[arg(long, value_name = "BYTES,…", value_delimiter = ',', default_value = "32,4KiB,1MiB", value_parser = echo_size)]
    size: Vec<u64>,
    /// The numbers of calls in flight, each of which is measured with each size
    #[arg(long, value_name = "CALLS,…", value_delimiter = ',', default_value = "1,64", value_parser = clap::value_parser!(u64).range(1..=4096))]
    in_flight: Vec<u64>,
    /// How long each is measured
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = values::time)]
    duration: Duration,
    /// How long each runs before it is measured
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = values::time)]
    warm_up: Duration,
    /// Send from the connection's pool, which spares large messages a copy, and not from the heap
    #[arg(long)]
    pooled: bool,
    /// Also draw the latencies in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    client: client::Options,
}

fn echo_size(text: &str) -> std::result::Result<u64, String> {
    match text.parse() {
        Ok(bytesize::ByteSize(bytes @ ..=MAX_SIZE)) => Ok(bytes),
        Ok(_) => Err(format!("the most is {}", size(MAX_SIZE))),
        Err(_) => Err("expected a size such as 32, 4KiB or 1MiB".into()),
    }
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let loads = loads(&options)?;
    let client = Arc::new(options.client.connect(&options.address).await?);
    // A file that cannot be written is better found before the measuring than after it.
    let create = |path| Ok((path, File::create(path).map_err(|e| unwritable(path, &e))?));
    let plot = options.plot.as_deref().map(create).transpose()?;
    let route = client.route()?;
    route.show(output)?;

    let mut results = Vec::new();
    for (number, load) in (1..).zip(&loads) {
        let label = format!("{number}/{}: {load}", loads.len());
        let measure = async {
            load.run(&client, options.warm_up).await?;
            load.run(&client, options.duration).await
        };
        let measured = with_progress(label, options.warm_up + options.duration, measure).await?;
        show(&measured, output)?;
        results.push(measured);
    }
    if let Some((path, mut file)) = plot {
        let svg = plot::draw(&route.heading, &results)
            .map_err(|e| Failure::local(format!("cannot draw the plot: {e}")))?;
        file.write_all(svg.as_bytes())
            .map_err(|e| unwritable(path, &e))?;
    }
    let results: Vec<_> = results.iter().map(data).collect();
    output.data(&serde_json::json!({ "connection": route, "results": results }))
}

fn loads(options: &Options) -> Result<Vec<Load>> {
    let mut loads = Vec::new();
    for &bytes in &options.size {
        for &calls in &options.in_flight {
            let load = Load {
                size: bytes as usize,
                in_flight: calls as usize,
                pooled: options.pooled,
            };
            if bytes * calls > MAX_IN_FLIGHT_BYTES {
                let limit = size(MAX_IN_FLIGHT_BYTES);
                return Err(Failure::input(format!(
                    "{load} is more than {limit}; lower --size or --in-flight"
                )));
            }
            loads.push(load);
        }
    }
    Ok(loads)
}

fn unwritable(path: &Path, error: &std::io::Error) -> Failure {
    Failure::local(format!("cannot write {}: {error}", path.display()))
}

/// Shows a bar while `work` runs, if standard error is a terminal.
async fn with_progress<T>(label: String, length: Duration, work: impl Future<Output = T>) -> T {
    const TICK: Duration = Duration::from_millis(100);
    let style = ProgressStyle::with_template("{msg} {wide_bar}").expect("the template is valid");
    let bar = ProgressBar::new(length.as_millis() as u64)
        .with_style(style)
        .with_message(label);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        return work.await;
    }
    // This gives the drawing to another thread, so that no call waits for the terminal.
    bar.enable_steady_tick(TICK);
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(TICK, &mut work).await {
            Ok(outcome) => return outcome,
            Err(_) => bar.set_position(bar.elapsed().as_millis() as u64),
        }
    }
}

fn show(measured: &Measured, output: Output) -> Result {
    const WIDTH: u64 = 40;
    let rate = scaled(
        measured.calls_per_second(),
        &["calls/s", "k calls/s", "M calls/s"],
    );
    let bandwidth = scaled(
        measured.bytes_per_second(),
        &["B/s", "kB/s", "MB/s", "GB/s"],
    );
    output.text("")?;
    output.text(format_args!(
        "{}: {rate}, {bandwidth} each way",
        measured.load
    ))?;
    let s = measured.latencies.summary();
    let [min, p50, p90, p99, p99_9, max] = [s.min, s.p50, s.p90, s.p99, s.p99_9, s.max].map(time);
    output.text(format_args!(
        "  min {min}, p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p99_9}, max {max}"
    ))?;

    let bins = measured.latencies.bins();
    let fullest = bins.iter().map(|bin| bin.calls).fold(1, u64::max);
    bins.iter().try_for_each(|bin| {
        let share = 100.0 * bin.calls as f64 / measured.latencies.calls() as f64;
        let bar = "█".repeat((bin.calls * WIDTH / fullest) as usize);
        let row = format!("  ≤ {:>7} {share:5.1}% {bar}", time(bin.up_to_ns));
        output.text(row.trim_end())
    })
}

fn data(measured: &Measured) -> serde_json::Value {
    serde_json::json!({
        "size": measured.load.size,
        "in_flight": measured.load.in_flight,
        "pooled": measured.load.pooled,
        "calls": measured.latencies.calls(),
        "seconds": measured.taken.as_secs_f64(),
        "calls_per_second": measured.calls_per_second(),
        "bytes_per_second": measured.bytes_per_second(),
        "latency_ns": measured.latencies.summary(),
        "histogram": measured.latencies.bins(),
    })
}
