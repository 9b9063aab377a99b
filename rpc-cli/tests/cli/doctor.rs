//! `doctor`.

use serde_json::Value;

use crate::program::{PATH, Ran, Serving, finish, has, run, spawn};

/// The check of this name, in either group.
fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let groups = ["transports", "host_checks"].map(|group| report[group].as_array().unwrap());
    groups
        .into_iter()
        .flatten()
        .find(|check| check["name"] == name)
        .unwrap()
}

/// Runs the program with 64 KiB of lockable memory, as a user other than root.
fn with_low_memlock(arguments: &[&str]) -> Ran {
    // The other user may be unable to reach the build's folder, but can run an open file.
    let script = r#"ulimit -l 64 && exec 3<"$0" || exit
        [ "$(id -u)" = 0 ] && other="setpriv --reuid 65534 --regid 65534 --clear-groups"
        exec $other /proc/self/fd/3 "$@""#;
    finish(spawn("sh", &[&["-c", script, PATH], arguments].concat()))
}

#[test]
fn shared_memory_and_tcp_work_and_the_host_is_described() {
    let ran = run(&["doctor", "--require", "shm", "--require", "tcp"]);
    has(
        ran.text(),
        &[
            "shared memory works",
            "TCP works",
            "memlock",
            "huge pages",
            "NUMA",
            "quota",
        ],
    );
}

#[test]
fn rdma_is_said_to_work_or_else_comes_with_a_cause_and_fails_a_requirement() {
    let ran = run(&["doctor", "--json", "--require", "rdma"]);
    let report = serde_json::from_str(&ran.out).unwrap();
    let rdma = check(&report, "rdma");
    let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    if !cfg!(any(feature = "rdma", feature = "rdma-dlopen")) {
        has(
            &rdma.to_string(),
            &[
                "built without RDMA",
                "--features rdma-dlopen",
                "libclang-dev",
            ],
        );
    } else if devices == 0 {
        has(
            &rdma.to_string(),
            &["no usable RDMA device", "rdma link add"],
        );
    } else {
        return assert_eq!(report["rdma"]["devices"].as_array().unwrap().len(), devices);
    }
    assert_eq!(rdma["ok"], false);
    ran.fails(1, &["RDMA does not work"]);
}

#[test]
fn ucx_works_or_comes_with_how_to_add_it() {
    let said = if cfg!(feature = "ucx") {
        "UCX works"
    } else {
        "--features ucx"
    };
    has(run(&["doctor"]).text(), &[said]);
}

#[test]
fn a_low_memlock_limit_is_reported_with_how_to_raise_it() {
    let report = with_low_memlock(&["doctor", "--json"]).json();
    assert_eq!(report["host"]["memlock_bytes"], 64 << 10);
    assert_eq!(check(&report, "shm")["ok"], true);
    let memlock = check(&report, "memlock");
    assert_eq!(memlock["ok"], false);
    has(&memlock.to_string(), &["64 KiB", "ulimit -l"]);
}

#[test]
fn an_address_gets_the_transport_chosen_and_why_faster_ones_were_not() {
    let server = Serving::start(&["tcp://127.0.0.1:0"]);
    let address = server.address.trim_start_matches("tcp://");
    let reasons = [
        "over TCP\n",
        "  not shared memory: the server refused it",
        "  not RDMA: ",
    ];
    has(run(&["doctor", address]).text(), &reasons);

    let refused = run(&["doctor", &format!("shm://{address}")]);
    refused.fails(3, &["no shared memory"]);
    has(&refused.out, &["TCP works"]);
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
pub(crate) mod rdma {
    use super::*;

    fn ip() -> String {
        std::env::var("RINGCALL_TEST_RDMA_ADDR").expect("a device's address")
    }

    pub(crate) fn any_port() -> String {
        format!("rdma://{}:0", ip())
    }

    #[test]
    fn a_device_is_tried_and_described_with_the_path_to_a_server() {
        let server = Serving::start(&[&any_port()]);
        let ran = run(&["doctor", "--require", "rdma", &server.address]);
        let (host, path) = ran.text().split_once("over RDMA").unwrap();
        let device = [
            "RDMA works on",
            "port 1: active",
            "MTU",
            "GID 0",
            "atomics",
            "send operations",
            "inline size",
        ];
        has(host, &device);
        has(path, &["device", "MTU"]);
        assert_ne!(path.contains("GID"), path.contains("iWARP"), "{path}");
    }

    #[test]
    fn a_low_memlock_limit_is_named_as_the_reason_that_it_does_not_work() {
        let ran = with_low_memlock(&["doctor", "--json", "--require", "rdma"]);
        ran.fails(1, &["RDMA does not work"]);
        let report = serde_json::from_str(&ran.out).unwrap();
        has(
            &check(&report, "rdma").to_string(),
            &["memlock", "ulimit -l"],
        );
        has(&check(&report, "memlock").to_string(), &["enough for 0 "]);
    }
}

mod root {
    use super::*;

    #[test]
    fn in_the_guest_a_real_cgroups_quota_is_reported() {
        std::env::var("RDMA_VM_ADDR").expect("this changes cgroups, so it is for the guest alone");
        let folder = tempfile::tempdir().unwrap();
        let script = r#"set -e; mount -t cgroup2 none "$1"; cd "$1"
            echo +cpu >cgroup.subtree_control; mkdir -p limited/inner
            echo 150000 100000 >limited/cpu.max; echo $$ >limited/inner/cgroup.procs
            exec "$0" doctor --json"#;
        let arguments = [
            "--mount",
            "sh",
            "-c",
            script,
            PATH,
            folder.path().to_str().unwrap(),
        ];
        let report = finish(spawn("unshare", &arguments)).json();
        assert_eq!(report["host"]["cpu_quota"], 1.5);
        has(
            &check(&report, "CPU").to_string(),
            &["1.50 cores", "raise the quota"],
        );
    }
}
