//! The network devices that a connection's worker opens.
//!
//! A worker listens on every interface that it may use, and trusts whoever connects there with the
//! process's memory. So it gets no interface but the one that the program chose for the hello.

use std::fs;
use std::net::IpAddr;

use crate::transport::Ends;

pub(super) const LOOPBACK: &str = "lo";

/// UCX aborts the process on a longer list.
const MAX_DEVICES: usize = 64;

/// A value for `UCX_NET_DEVICES`.
pub(super) fn for_hello(ends: Ends) -> String {
    if ends.remote.ip().to_canonical().is_loopback() {
        return LOOPBACK.into();
    }
    let mut devices = vec![interface(ends.local.ip().to_canonical()).unwrap_or(LOOPBACK.into())];
    devices.extend(rdma_ports());
    devices.truncate(MAX_DEVICES);
    devices.join(",")
}

fn interface(ip: IpAddr) -> Option<String> {
    let all = if_addrs::get_if_addrs().ok()?;
    let found = all.iter().find(|interface| interface.ip() == ip)?;
    // An address may have a label, as in `eth0:1`.
    found.name.split(':').next().map(String::from)
}

/// The active ports, named as in `mlx5_0:1`.
fn rdma_ports() -> Vec<String> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries("/sys/class/infiniband".into()) {
        for port in entries(device.path().join("ports")) {
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            if state.contains("ACTIVE") {
                let (device, port) = (device.file_name(), port.file_name());
                ports.push(format!("{}:{}", device.display(), port.display()));
            }
        }
    }
    ports.sort();
    ports
}
