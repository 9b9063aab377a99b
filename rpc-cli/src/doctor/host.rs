//! The host's limits that bear on ringcall's speed.

use std::collections::BTreeMap;
use std::path::Path;

use ringcall::RdmaSurvey;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities, sched_getaffinity};
use serde::Serialize;

use super::{Check, quota};
use crate::output::size;

/// A limit that many hosts start with, and that holds little of a pool.
const SMALL_MEMLOCK: u64 = 64 << 20;

/// About what the first RDMA connection pins. Below it, a survey cannot make one to measure.
const FIRST_CONNECTION: u64 = 1 << 20;

const RAISE_MEMLOCK: &str =
    "for RDMA, raise it: `ulimit -l unlimited`, memlock in /etc/security/limits.conf,
LimitMEMLOCK=infinity in a systemd unit, or `--ulimit memlock=-1` for a container";

#[derive(Serialize)]
pub(super) struct Host {
    /// `None` if there is no limit.
    memlock_bytes: Option<u64>,
    /// Whether the process has `CAP_IPC_LOCK`.
    memlock_exempt: bool,
    transparent_huge_pages: Option<String>,
    reserved_huge_pages: u64,
    free_huge_pages: u64,
    /// Each node's CPUs.
    numa_nodes: BTreeMap<u32, String>,
    /// The cores that the process may run on.
    cores: u32,
    /// The cores' worth of time that its cgroups allow.
    cpu_quota: Option<f64>,
}

impl Host {
    pub(super) fn read() -> Self {
        let pages = |count| {
            setting(format!(
                "/sys/kernel/mm/hugepages/hugepages-2048kB/{count}_hugepages"
            ))?
            .parse()
            .ok()
        };
        let modes = setting("/sys/kernel/mm/transparent_hugepage/enabled");
        let node = |name: &String| {
            let cpus = setting(format!("/sys/devices/system/node/{name}/cpulist"))?;
            Some((name.strip_prefix("node")?.parse().ok()?, cpus))
        };
        Self {
            memlock_bytes: getrlimit(Resource::Memlock).current,
            memlock_exempt: capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)),
            transparent_huge_pages: modes
                .and_then(|modes| Some(modes.split(['[', ']']).nth(1)?.into())),
            reserved_huge_pages: pages("nr").unwrap_or(0),
            free_huge_pages: pages("free").unwrap_or(0),
            numa_nodes: entries("/sys/devices/system/node")
                .iter()
                .filter_map(node)
                .collect(),
            cores: sched_getaffinity(None).map_or(1, |cores| cores.count()),
            cpu_quota: quota::of_this_process(),
        }
    }

    pub(super) fn checks(&self, survey: Option<&RdmaSurvey>) -> [Check; 4] {
        [
            self.memlock(survey),
            self.huge_pages(),
            self.numa(survey),
            self.cpu(),
        ]
    }

    fn memlock(&self, survey: Option<&RdmaSurvey>) -> Check {
        let check = |finding: &str| Check::new("memlock", true, finding);
        let limit = match self.memlock_bytes {
            None => return check("unlimited"),
            Some(_) if self.memlock_exempt => return check("unlimited, through CAP_IPC_LOCK"),
            Some(limit) => limit,
        };
        let mut finding = size(limit);
        let each = survey.map(|survey| survey.connection_pinned_bytes);
        let has_devices = survey.is_some_and(|survey| !survey.devices.is_empty());
        if has_devices && each == Some(0) && limit < FIRST_CONNECTION {
            finding += ", enough for 0 RDMA connections";
        }
        if let Some(each) = each.filter(|each| *each > 0) {
            finding += &format!(
                ", enough for up to {} RDMA connections of {}",
                limit / each,
                size(each)
            );
        }
        if limit > SMALL_MEMLOCK {
            check(&finding)
        } else {
            check(&finding).fix(RAISE_MEMLOCK)
        }
    }

    fn huge_pages(&self) -> Check {
        let mode = self.transparent_huge_pages.as_deref().unwrap_or("never");
        let (free, reserved) = (self.free_huge_pages, self.reserved_huge_pages);
        let finding =
            format!("transparent: {mode}; reserved pages of 2 MiB: {free} free of {reserved}");
        let check = Check::new("huge pages", true, finding);
        match (mode, free) {
            ("never", 0) => check.fix("large messages are faster with them: write madvise to\n/sys/kernel/mm/transparent_hugepage/enabled, or set vm.nr_hugepages"),
            _ => check,
        }
    }

    fn numa(&self, survey: Option<&RdmaSurvey>) -> Check {
        let nodes = self
            .numa_nodes
            .iter()
            .map(|(node, cpus)| format!("node {node} has CPUs {cpus}"));
        let mut findings: Vec<_> = nodes.collect();
        match findings.len() {
            0 => findings.push("the kernel reports no nodes".into()),
            1 => {}
            _ => findings.extend(survey.iter().flat_map(|s| &s.devices).filter_map(|device| {
                let (name, node) = (&device.name, device.numa_node?);
                Some(format!(
                    "stay near {name} with `numactl --cpunodebind {node}`"
                ))
            })),
        }
        Check::new("NUMA", true, findings.join("; "))
    }

    fn cpu(&self) -> Check {
        let quota = self
            .cpu_quota
            .map_or("none".into(), |cores| format!("{cores:.2} cores"));
        let check = Check::new(
            "CPU",
            true,
            format!("cores: {}; quota: {quota}", self.cores),
        );
        match self.cpu_quota {
            Some(..2.0) if self.cores > 1 => check.fix("under a quota of less than 2 cores connections sleep where they would spin, which adds\nmicroseconds to a call; raise the quota, or give the process whole cores with a cpuset"),
            _ => check,
        }
    }
}

/// The contents of one of the kernel's files, if it has that file.
pub(super) fn setting(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

/// The names in one of the kernel's folders, in order.
pub(super) fn entries(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .map(|e| e.file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}
