//! An RDMA device, for people to read.

use ringcall::{RdmaAttributes, RdmaDevice, RdmaPort};

use crate::output::size;

pub(super) fn describe(device: &RdmaDevice) -> Vec<String> {
    let mut lines = vec![format!("Device {}", device.name)];
    lines.extend(
        device
            .problem
            .iter()
            .map(|problem| format!("  problem: {problem}")),
    );
    lines.extend(device.numa_node.map(|node| format!("  NUMA node: {node}")));
    lines.extend(device.ports.iter().flat_map(port));
    lines.extend(device.attributes.iter().flat_map(attributes));
    if device.attributes.is_some() {
        let operations = list(&device.send_operations, "none");
        lines.push(format!("  send operations of ibv_wr_*: {operations}"));
    }
    lines.extend(
        device
            .max_inline
            .map(|bytes| format!("  inline size: {bytes} B")),
    );
    let shares = device.shared_receive_queue;
    lines.extend(shares.map(|shares| format!("  shared receive queue: {}", has(shares))));
    lines.extend(device.tried.iter().map(|tried| format!("  tried: {tried}")));
    lines.push(String::new());
    lines
}

fn port(port: &RdmaPort) -> Vec<String> {
    let mut line = format!(
        "  port {}: {}, {}, MTU {} of {}",
        port.number, port.state, port.link_layer, port.active_mtu, port.max_mtu
    );
    line.extend(port.speed.iter().map(|speed| format!(", {speed}")));
    line.extend((port.lid != 0).then(|| format!(", LID {}", port.lid)));
    let gids = port.gids.iter().map(|gid| {
        let notes = gid.kind.iter().chain(&gid.netdev);
        let notes: String = notes.map(|note| format!(", {note}")).collect();
        format!("    GID {}: {}{notes}", gid.index, gid.address)
    });
    [line].into_iter().chain(gids).collect()
}

fn attributes(a: &RdmaAttributes) -> [String; 9] {
    let windows = match a.windows {
        true => a.max_windows.to_string(),
        false => "none, and none are needed".into(),
    };
    [
        format!(
            "  model: vendor {:#x}, part {:#x}, firmware {}",
            a.vendor_id, a.part_id, a.firmware
        ),
        format!(
            "  queue pairs: {}, of depth {}, with {} completions",
            a.max_queue_pairs, a.max_queue_depth, a.max_completions
        ),
        format!(
            "  READs in flight: {} out, {} in",
            a.max_reads_outgoing, a.max_reads_incoming
        ),
        format!("  largest region: {}", size(a.max_region_bytes)),
        format!("  memory windows: {windows}"),
        format!("  atomics: {}", has(a.atomics)),
        format!("  on-demand paging: {}", list(&a.on_demand_paging, "no")),
        format!("  completion timestamps: {}", has(a.completion_timestamps)),
        format!("  device memory: {}", size(a.device_memory_bytes)),
    ]
}

fn has(feature: bool) -> &'static str {
    if feature { "yes" } else { "no" }
}

fn list(names: &[&str], if_none: &str) -> String {
    if names.is_empty() {
        if_none.into()
    } else {
        names.join(", ")
    }
}
