//! What ringcall aims for.

use super::target::Bound::{About, AtLeast, AtMost};
use super::target::{Target, target};
use crate::cells::baselines;
use crate::contenders::ringcall_name;
use crate::job::Transport::{self, Rdma, Shm, Tcp, UcxShm, UcxTcp};
use crate::job::load::{KEEPALIVE, Load, Stub};

const KIB: f64 = 1024.0;

pub(super) const TRANSPORTS: [Transport; 5] = [Shm, Tcp, Rdma, UcxShm, UcxTcp];

/// The targets that name their cell.
#[rustfmt::skip]
pub(super) fn named() -> Vec<Target> {
    let mut targets = vec![
        target("service", "ringcall-shm", "p50_ns", AtMost(1.5)).times(&["ringcall-shm-bare"]),
        target("service", "ringcall-shm", "p50_ns", AtMost(0.5)).times(&["iceoryx2-shm"]),
        target("actor", "ringcall-shm", "p50_ns", AtMost(2.2)).times(&["ringcall-shm-bare"]),
        target("parallel", "ringcall-shm", "handlers_at_once", AtLeast(2.0)),
        target("one-core-main", "ringcall-shm", "p50_ns", AtMost(1.0)).times(&["tarpc-unix"]),
        target("lone", "ringcall-shm", "p50_ns", AtMost(0.35)).times(&["iceoryx2-shm"]),
        target("lone", "ringcall-shm", "p99_ns", AtMost(0.5)).times(&["iceoryx2-shm"]),
        target("lone", "ringcall-shm", "p50_ns", AtMost(150.0)).above(&["floor-shm"]),
        target("4k", "ringcall-shm", "p50_ns", AtMost(0.8)).times(&["iceoryx2-shm"]),
        target("many", "ringcall-shm", "calls_per_s", AtLeast(5.0)).times(&["iceoryx2-shm"]),
        target("download", "ringcall-shm", "messages_per_s", AtLeast(0.75)).times(&["ucp_am_bw-shm"]),
        target("upload", "ringcall-shm", "messages_per_s", AtLeast(0.75)).times(&["ucp_am_bw-shm"]),
        target("idle-1000", "ringcall-shm", "resident_per_connection_bytes", AtMost(256.0 * KIB)),
        target("idle-1000", "ringcall-tcp", "resident_per_connection_bytes", AtMost(32.0 * KIB)),

        target("nested", "ringcall-shm-view", "p50_ns", AtMost(1200.0)),
        target("repeated", "ringcall-shm-view", "p50_ns", AtMost(0.25)).times(&["tarpc-unix"]),
        target("nested", "floor-msgpack", "p50_ns", AtMost(1.5)).times(&["floor-bincode"]),
        target("repeated", "floor-msgpack", "p50_ns", AtMost(1.5)).times(&["floor-bincode"]),
        target("relay", "ringcall-shm-relay-view", "p50_ns", AtMost(1.2)).times(&["ringcall-shm-relay-bytes"]),
        target("relay", "ringcall-shm-relay-bytes-view", "p50_ns", AtMost(1.2)).times(&["ringcall-shm-relay-bytes"]),

        target("lone", "ringcall-tcp", "p50_ns", AtMost(1.25)).times(&["floor-tcp"]),
        target("lone", "ringcall-tcp", "p50_ns", AtMost(0.25)).times(&["tarpc-tcp"]),
        target("many", "ringcall-tcp", "calls_per_s", AtLeast(5.0)).times(&["tarpc-tcp"]),

        target("lone", "ringcall-rdma", "p50_ns", AtMost(1.5)).times(&["ib_send_lat"]),
        target("many", "ringcall-rdma", "calls_per_s", AtLeast(3.0)).times(&["ib_send_bw"]),
        target("lone", "ringcall-rdma", "p50_ns", AtMost(0.25)).times(&baselines::RUAPC),
        target("4k", "ringcall-rdma", "p50_ns", AtMost(0.25)).times(&baselines::RUAPC),
        target("many", "ringcall-rdma", "calls_per_s", AtLeast(4.0)).times(&baselines::RUAPC),
        target("rdma-model", "ringcall-rdma-model", "own_time_ns", AtMost(400.0)),
        target("plain-main", "ringcall-rdma-trait", "p50_ns", AtMost(2.0)).times(&["ib_send_lat"]),
        target("blocks", "ringcall-rdma-blocks", "calls_per_s", AtLeast(0.9)).times(&["ib_read_bw"]),
        target("region", "ringcall-rdma-region", "p50_ns", AtMost(1.3)).times(&["ib_read_lat"]),

        target("lone", "ringcall-ucx-shm", "p50_ns", AtMost(250.0)).above(&["ucp_am_lat-shm"]),
        target("lone", "ringcall-ucx-tcp", "p50_ns", AtMost(1.2)).times(&["ucp_am_lat-tcp"]),
        target("1m", "ringcall-ucx-shm", "p50_ns", AtMost(1.2)).times(&["ucp_am_lat-shm"]),
        target("1m", "ringcall-ucx-tcp", "p50_ns", AtMost(1.2)).times(&["ucp_am_lat-tcp"]),

        target("hand-over", "ringcall-shm-pooled", "p50_ns", AtMost(4.0)).times(&["ringcall-shm-bare"]),
        target("hand-over-32m", "ringcall-shm-pooled", "p50_ns", AtMost(4.0)).times(&["ringcall-shm-bare"]),
        target("write-and-read", "ringcall-shm-pooled", "p50_ns", AtMost(1.1)).times(&["iceoryx2-shm-loaned"]),
        target("1m", "ringcall-shm", "p50_ns", AtMost(0.2)).times(&["tonic-unix"]),
        target("1m", "ringcall-tcp", "p50_ns", AtMost(1.2)).times(&["floor-tcp"]),
        target("beside-stream", "ringcall-shm", "p99_ns", AtMost(0.1)).times(&["tonic-unix", "tonic-unix-stock"]),
        target("beside-stream", "ringcall-tcp", "p99_ns", AtMost(0.1)).times(&["tonic-tcp", "tonic-tcp-stock"]),

        target("surcharges", "ringcall-shm-deadline", "p50_ns", AtMost(60.0)).above(&["ringcall-shm"]),
        target("telemetry", "ringcall-shm-subscriber", "p50_ns", AtMost(20.0)).above(&["ringcall-shm"]),
        target("telemetry", "ringcall-shm-metrics", "p50_ns", AtMost(100.0)).above(&["ringcall-shm"]),
        target("grpc", "tonic-into-ringcall", "p50_ns", AtMost(1.1)).times(&["tonic-tcp-stock"]),
        target("grpc", "tonic-into-ringcall", "server_cpu_per_call_ns", AtMost(0.7)).times(&["tonic-tcp-stock"]),
        target("grpc-many", "tonic-into-ringcall", "server_cpu_per_call_ns", AtMost(0.7)).times(&["tonic-tcp-stock"]),
        // The same cost, with 5% for noise.
        target("methods", "ringcall-shm-200-methods", "p50_ns", AtMost(1.05)).times(&["ringcall-shm-1-method"]),

        target("region", "ringcall-shm-region", "p50_ns", AtMost(50.0)),
        target("region", "ringcall-shm-region-into", "p50_ns", AtMost(50.0)),
    ];
    for cell in ["writes", "writes-many"] {
        targets.extend([
            target(cell, "ringcall-shm-store", "calls_per_s", AtLeast(3.0)).times(&["tonic-unix-store", "tonic-unix-store-streamed"]),
            target(cell, "ringcall-tcp-store", "calls_per_s", AtLeast(3.0)).times(&["tonic-tcp-store", "tonic-tcp-store-streamed"]),
        ]);
    }
    for cell in ["in-turn", "in-turn-workers"] {
        targets.extend([
            target(cell, "ringcall-shm", "p50_ns", AtMost(3.0)).times(&["ringcall-shm-bare"]),
            target(cell, "ringcall-tcp", "p50_ns", AtMost(1.3)).times(&["ringcall-tcp-bare"]),
        ]);
    }
    for cell in ["blocked", "blocked-other", "block-in-place", "block-in-place-other"] {
        targets.push(target(cell, "ringcall-shm", "p50_ns", AtMost(2e6)));
    }
    for side in ["client", "server"] {
        targets.extend([
            target("lone", "ringcall-rdma", &format!("{side}_inline_sends_per_call"), About(1.0)),
            target("lone", "ringcall-rdma", &format!("{side}_doorbells_per_call"), About(1.0)),
            target("many", "ringcall-rdma", &format!("{side}_doorbells_per_call"), AtMost(1.0 / 8.0)),
            target("many", "ringcall-rdma", &format!("{side}_pinned_bytes"), AtMost(KIB * KIB)),
        ]);
    }
    for transport in TRANSPORTS {
        let row = |variant| ringcall_name(transport, variant);
        let (own, ucx) = (&row(""), matches!(transport, UcxShm | UcxTcp));
        targets.extend([
            target("idle", own, "cpu_of_both_percent", AtMost(1.0)),
            target("busy-64", own, "calls_per_s", AtLeast(if ucx || transport == Rdma { 0.7 } else { 0.5 })).times(&[&row("-one-connection")]),
            target("rate-1k", own, "cpu_of_client_percent", AtMost(10.0)).above(&["floor-pacer"]),
            target("rate-1k", own, "cpu_of_server_percent", AtMost(10.0)),
            target("kill", own, "max_time_to_fail_ns", AtMost(100e6)),
            target("stop", own, "max_time_to_fail_ns", AtMost(KEEPALIVE.as_nanos() as f64)),
        ]);
        for figure in ["timer_p50_ns", "timer_p99_ns", "socket_p50_ns", "socket_p99_ns"] {
            targets.push(target("neighbours", own, figure, AtMost(100e3)));
        }
        targets.push(match ucx {
            true => target("connect", own, "p50_ns", AtMost(1.5e6)),
            false => target("idle-1000", own, "p50_ns", AtMost(1.1)).times(&[&row("-one-connection")]),
        });
        if matches!(transport, Tcp | Rdma) {
            targets.push(target("cut", own, "max_time_to_fail_ns", AtMost(KEEPALIVE.as_nanos() as f64)));
        }
        if matches!(transport, Shm | Tcp) {
            targets.extend([
                target("plain-main", &row("-trait"), "p50_ns", AtMost(2.0)).times(&[&row("-trait-pinned")]),
                target("one-core", own, "p50_ns", AtMost(1.0)).times(&["tarpc-unix"]),
                target("no-spin", own, "p50_ns", AtMost(1.0)).times(&["tarpc-unix"]),
            ]);
        }
        if !ucx {
            for cell in ["appends", "appends-many"] {
                targets.push(target(cell, &row("-one-way"), "calls_per_s", AtLeast(2.0)).times(&[&row("-append")]));
                targets.push(target(cell, &row("-ordered"), "calls_per_s", AtLeast(0.8)).times(&[&row("-append")]));
            }
            targets.push(target("beside-reads", own, "max_reads_waited_for", AtMost(8.0)));
            for load in ["-100us", "-10us", "-1ms", "-100x", "-100x-1ms", "-clients"] {
                let cell = &format!("overload{load}");
                targets.push(target(cell, own, "rate_kept_percent", AtLeast(80.0)));
                targets.push(target(cell, own, "started_late_percent", AtMost(1.0)));
            }
        }
    }
    targets
}

/// For a row that no target names: it is twice as fast as the best peer, or it is within 1.2 times
/// its floor. Meeting one of the two is enough.
pub(super) fn general(cell: &str, load: Load, transport: Transport, stub: Stub) -> [Target; 2] {
    let (own, figure) = (
        ringcall_name(transport, baselines::variant(stub)),
        load.figure(),
    );
    let within = |factor: f64| match figure.ends_with("_per_s") {
        true => target(cell, &own, figure, AtLeast(factor.recip())),
        false => target(cell, &own, figure, AtMost(factor)),
    };
    [
        within(0.5).times(baselines::peers(load, transport)),
        within(1.2).times(baselines::floors(load, transport, stub)),
    ]
}
