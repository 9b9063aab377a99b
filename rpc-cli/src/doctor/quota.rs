//! The CPU time that cgroups allow. The standard library tells only the whole cores of it.

use std::path::Path;

use procfs::ProcessCGroup;
use procfs::process::{MountInfo, Process};

use super::host::setting;

/// The tightest quota, in cores, of this process's cgroups and those above them.
pub(super) fn of_this_process() -> Option<f64> {
    let process = Process::myself().ok()?;
    tightest(&process.cgroups().ok()?.0, &process.mountinfo().ok()?.0)
}

fn tightest(groups: &[ProcessCGroup], mounts: &[MountInfo]) -> Option<f64> {
    let of_mount = |mount: &MountInfo| {
        let group = groups.iter().find(|group| match &*mount.fs_type {
            "cgroup2" => group.hierarchy == 0,
            "cgroup" => {
                mount.super_options.contains_key("cpu")
                    && group.controllers.iter().any(|c| c == "cpu")
            }
            _ => false,
        })?;
        // A container may have only its own part of the hierarchy mounted.
        let within = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        let quotas = within
            .ancestors()
            .filter_map(|path| quota(&mount.mount_point.join(path)));
        quotas.reduce(f64::min)
    };
    mounts.iter().filter_map(of_mount).reduce(f64::min)
}

/// With no quota, version 2 has `max` and version 1 has `-1`.
fn quota(group: &Path) -> Option<f64> {
    let file = |name| setting(group.join(name));
    let version_1 = || {
        Some(format!(
            "{} {}",
            file("cpu.cfs_quota_us")?,
            file("cpu.cfs_period_us")?
        ))
    };
    let both = file("cpu.max").or_else(version_1)?;
    let (time, period) = both.split_once(' ')?;
    Some(time.parse::<u64>().ok()? as f64 / period.parse::<u64>().ok()? as f64)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use procfs::{FromRead, ProcessCGroups};

    use super::*;

    /// `mount` is the root, the type and the options of a file system that holds `files`.
    fn found(
        groups: &str,
        [root, kind, options]: [&str; 3],
        files: &[(&str, &str)],
    ) -> Option<f64> {
        let folder = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{contents}\n")).unwrap();
        }
        let at = folder.path().display();
        let mount = format!("30 20 0:26 {root} {at} rw - {kind} cgroup {options}");
        let groups = ProcessCGroups::from_read(groups.as_bytes()).unwrap();
        tightest(&groups.0, &[MountInfo::from_line(&mount).unwrap()])
    }

    #[test]
    fn under_version_2_the_tightest_of_a_group_and_its_parents_counts() {
        let files = [
            ("a/cpu.max", "150000 100000"),
            ("a/b/cpu.max", "max 100000"),
            ("a/b/c/cpu.max", "400000 100000"),
        ];
        assert_eq!(
            found("0::/a/b/c", ["/", "cgroup2", "rw"], &files),
            Some(1.5)
        );
    }

    #[test]
    fn under_version_1_a_containers_own_mount_is_read() {
        let groups = "3:memory:/other\n2:cpu,cpuacct:/pods/a\n0::/";
        let mount = ["/pods/a", "cgroup", "rw,cpu,cpuacct"];
        let files = |quota| [("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", "100000")];
        assert_eq!(found(groups, mount, &files("50000")), Some(0.5));
        assert_eq!(found(groups, mount, &files("-1")), None);
    }
}
