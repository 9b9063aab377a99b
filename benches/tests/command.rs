//! The benchmark program, run for the shortest rounds. Nothing here judges a speed.

use std::process::{Command, Stdio};

use serde_json::Value;

fn bench(arguments: &[&str]) -> Vec<u8> {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_bench"));
    let output = bench.args(arguments).arg("--json").output().unwrap();
    let tables = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{tables}");
    output.stdout
}

#[test]
fn single_cells_run_and_their_saved_runs_combine() {
    let cells = [
        "service",
        "nested",
        "download",
        "upload",
        "chat",
        "plain-main",
        "unordered",
        "one-core-main",
        "actor",
        "parallel",
        "blocked",
        "block-in-place-other",
        "neighbours",
        "rate-10k",
        "connect",
        "busy-64",
        "in-turn-workers",
        "metadata",
        "tls",
    ];
    let folder = tempfile::tempdir().unwrap();
    let files = cells.map(|cell| {
        let file = folder.path().join(cell).display().to_string();
        let run = bench(&[
            cell,
            "--only=ringcall-tcp,ringcall-tcp-trait",
            "--rounds=1",
            "--millis=2",
        ]);
        std::fs::write(&file, run).unwrap();
        file
    });
    let mut arguments = vec!["--from", &files[0]];
    arguments.extend(files.iter().map(String::as_str));
    let report: Value = serde_json::from_slice(&bench(&arguments)).unwrap();
    let combined = report["cells"].as_array().unwrap();
    assert_eq!(Vec::from_iter(combined.iter().map(|c| &c["cell"])), cells);
    for row in combined.iter().flat_map(|c| c["rows"].as_array().unwrap()) {
        assert!(!row["overall"].as_object().unwrap().is_empty(), "{row}");
    }
}

#[test]
fn every_row_of_the_base_cell_gets_figures_and_leaves_no_file() {
    let bench = Command::new(env!("CARGO_BIN_EXE_bench"))
        .args(["lone", "--rounds=2", "--millis=1", "--json"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let scratch = format!("ringcall-bench-{}-", bench.id());
    let output = bench.wait_with_output().unwrap();
    let tables = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{tables}");
    assert!(tables.contains("| floor-shm "), "{tables}");

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    for row in report["cells"][0]["rows"].as_array().unwrap() {
        assert_eq!(row["rounds"].as_array().unwrap().len(), 2, "{row}");
        for figure in [
            "p50_ns",
            "p99_ns",
            "p99.9_ns",
            "calls_per_s",
            "cpu_per_call_ns",
        ] {
            assert!(row["overall"][figure].as_f64().unwrap() > 0.0, "{row}");
        }
    }
    for entry in std::fs::read_dir("/dev/shm").unwrap() {
        let name = entry.unwrap().file_name();
        assert!(
            !name.to_string_lossy().starts_with(&scratch),
            "{name:?} was left"
        );
    }
}
