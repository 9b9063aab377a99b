//! What the kernel says of its RDMA devices in files.

use std::fs;

const ROOT: &str = "/sys/class/infiniband";

/// The names of the devices, in order.
pub(super) fn devices() -> Vec<String> {
    list("")
}

/// The network interfaces on a port of the device's own hardware. InfiniBand's GIDs name none.
pub(super) fn interfaces(device: &str, port: u8) -> Vec<String> {
    let folder = format!("{device}/device/net");
    let index = Some((port - 1).to_string());
    let mut names = list(&folder);
    names.retain(|name| read(&format!("{folder}/{name}/dev_port")) == index);
    names
}

fn list(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("{ROOT}/{folder}"))
        .into_iter()
        .flatten()
        .flatten();
    let mut names: Vec<_> = entries.flat_map(|e| e.file_name().into_string()).collect();
    names.sort();
    names
}

/// The value in a file whose path starts with a device's name.
pub(super) fn read(path: &str) -> Option<String> {
    let text = fs::read_to_string(format!("{ROOT}/{path}")).ok()?;
    Some(text.trim().to_owned())
}

/// A device with no node of its own, such as Soft-RoCE, lacks the file or has -1 in it.
pub(super) fn numa_node(device: &str) -> Option<u32> {
    read(&format!("{device}/device/numa_node"))?.parse().ok()
}
