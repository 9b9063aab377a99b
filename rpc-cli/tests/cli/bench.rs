//! `serve` and `bench`.

use ringcall::{Bytes, Server, Status};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::program::{Serving, has, run};
use crate::services::start;

const BRIEFLY: [&str; 4] = ["--duration", "50ms", "--warm-up", "0s"];

/// Measures `ringcall serve`, checks the figures against each other, and gives them.
fn measure(address: &str, options: &[&str]) -> Value {
    let server = Serving::start(&[address]);
    let loads = [
        "bench",
        &server.address,
        "--json",
        "--size",
        "0,128KiB",
        "--in-flight",
        "1,4",
    ];
    let report = run(&[&loads[..], &BRIEFLY, options].concat()).json();
    let results = report["results"].as_array().unwrap();
    let loads: Vec<_> = results
        .iter()
        .map(|r| [&r["size"], &r["in_flight"]])
        .collect();
    assert_eq!(
        json!(loads),
        json!([[0, 1], [0, 4], [131072, 1], [131072, 4]])
    );
    for result in results {
        let bins = result["histogram"].as_array().unwrap().iter();
        let calls: u64 = bins.map(|bin| bin["calls"].as_u64().unwrap()).sum();
        assert_eq!(result["calls"], calls);
        assert!(Some(calls) >= result["in_flight"].as_u64());
        let times = ["min", "p50", "p99", "max"].map(|name| result["latency_ns"][name].as_u64());
        assert!(times[0] > Some(0) && times.is_sorted(), "{times:?}");
    }
    report
}

#[test]
fn each_size_is_measured_with_each_number_in_flight() {
    assert_eq!(
        measure("127.0.0.1:0", &["--pooled"])["connection"]["transport"],
        "shm"
    );
    assert_eq!(
        measure("tcp://127.0.0.1:0", &[])["connection"]["transport"],
        "tcp"
    );
}

#[test]
fn there_is_a_histogram_and_a_plot_and_no_progress_bar_in_a_pipe() {
    let (server, folder) = (
        Serving::start(&["127.0.0.1:0"]),
        tempfile::tempdir().unwrap(),
    );
    let bench = |plot: &str| {
        run(&[
            &["bench", &server.address, "--size", "32", "--plot", plot],
            &BRIEFLY[..],
        ]
        .concat())
    };
    let plot = format!("{}/plot.svg", folder.path().display());
    let lines = ["32 B, 1 in flight: ", "32 B, 64 in flight: ", "p99.9", "█"];
    has(bench(&plot).text(), &lines);
    has(
        &std::fs::read_to_string(&plot).unwrap(),
        &["32 B, 64 in flight", "99.9%", "</svg>"],
    );
    bench(&format!("{plot}/under")).fails(1, &["cannot write"]);
}

#[test]
fn a_server_that_answers_wrongly_never_or_not_at_all_fails_the_run() {
    #[ringcall::service(name = "ringcall.Bench")]
    trait Faulty {
        async fn echo(&self, data: Bytes) -> Result<Bytes, Status> {
            match data.len() {
                1 => std::future::pending().await,
                len => Ok(vec![0; len].into()),
            }
        }
    }
    impl Faulty for () {}

    let address = start(Server::builder().add_service(FaultyServer::new(())));
    run(&["bench", &address]).fails(1, &["differs"]);
    run(&["bench", &address, "--size", "1", "--timeout", "2s"]).fails(5, &["no reply"]);
    run(&["bench", &start(Server::builder())]).fails(2, &["ringcall serve"]);
}

#[test]
fn serve_ends_in_order_when_it_is_told_to() {
    let mut server = Serving::start(&["127.0.0.1:0"]);
    kill_process(Pid::from_child(&server.child), Signal::TERM).unwrap();
    assert!(server.child.wait().unwrap().success());
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod rdma {
    #[test]
    fn a_device_is_measured_and_its_path_is_reported() {
        let report = super::measure(
            &crate::doctor::rdma::any_port(),
            &["--pooled", "--timeout", "60s"],
        );
        assert_eq!(report["connection"]["transport"], "rdma");
        crate::program::has(&report["connection"]["details"].to_string(), &["MTU"]);
    }
}
