//! Starting, stopping and watching processes of the `rig` program.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use procfs::process::{MMPermissions, Process as Proc};
use rustix::process::{Pid, Signal, Uid, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::role::{Role, Settings};

const FAILED: &str = "failed: ";

/// A child that plays a [`Role`]. It ends when this is dropped or its parent dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    /// The line that it printed when it was ready.
    pub greeting: String,
}

impl Process {
    /// Runs `program`, which is the path of `rig` after any wrapper such as `unshare`, and waits
    /// until it is ready. The error is the one that stopped it.
    pub async fn start(
        program: &[impl AsRef<OsStr>],
        role: Role,
        address: &str,
        settings: Settings,
    ) -> Result<Self, String> {
        let part = serde_json::to_string(&(&role, address, settings)).expect("it is plain data");
        let mut child = Command::new(&program[0])
            .args(&program[1..])
            .args(["play", &part])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("cannot start a process");
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let Ok(Some(greeting)) = output.lines().next_line().await else {
            panic!("the {role:?} process ended early: {:?}", child.wait().await);
        };
        match greeting.strip_prefix(FAILED) {
            Some(error) => Err(error.to_owned()),
            None => Ok(Self { child, greeting }),
        }
    }

    /// Its process id.
    pub fn pid(&self) -> Pid {
        let id = self.child.id().and_then(|id| Pid::from_raw(id as i32));
        id.expect("the process has ended")
    }

    /// Fails if it has ended.
    pub fn check_running(&mut self) -> Result<(), String> {
        match self.child.try_wait().expect("cannot wait for a process") {
            Some(status) => Err(format!("a process ended by itself, with {status}")),
            None => Ok(()),
        }
    }

    /// Sends SIGKILL, and waits for the end.
    pub async fn kill(&mut self) {
        self.child.kill().await.expect("cannot kill a process");
    }

    /// Sends SIGSTOP, and waits until every thread has stopped.
    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).expect("cannot stop a process");
        waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED).expect("cannot wait for a process");
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).expect("cannot resume a process");
    }

    /// What it holds and has used.
    pub fn usage(&self) -> Usage {
        Usage::of(self.pid())
    }
}

/// The child's side of [`Process::start`].
pub fn play(part: &str) -> ExitCode {
    let (role, address, settings): (Role, String, Settings) =
        serde_json::from_str(part).expect("the argument is not from Process::start");
    if let Some(user) = settings.user {
        // There is one thread so far, and later ones inherit from it.
        rustix::thread::set_thread_uid(Uid::from_raw(user)).expect("only root can change its user");
    }
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    });
    match settings.runtime().block_on(role.play(&address, settings)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(status) => {
            // The parent reads only the first line, and then closes the pipe.
            if writeln!(std::io::stdout(), "{FAILED}{status}").is_err() {
                eprintln!("{FAILED}{status}");
            }
            ExitCode::FAILURE
        }
    }
}

/// The resources of a process, as the kernel reports them.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Resident bytes that are private or shared memory, and so not pages of the program.
    pub memory: u64,
    /// The most bytes that were ever resident, pages of the program included.
    pub peak_memory: u64,
    /// Bytes pinned for a NIC.
    pub pinned: u64,
    /// CPU time so far.
    pub cpu: Duration,
}

impl Usage {
    /// Reads them from `/proc`.
    pub fn of(pid: Pid) -> Self {
        let read = || -> procfs::ProcResult<Self> {
            let process = Proc::new(pid.as_raw_pid())?;
            let (stat, status) = (process.stat()?, process.status()?);
            let bytes = |kib: Option<u64>| kib.unwrap_or(0) << 10;
            let millis = (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second();
            Ok(Self {
                descriptors: process.fd_count()?,
                memory: bytes(status.rssanon) + bytes(status.rssshmem),
                peak_memory: bytes(status.vmhwm),
                pinned: bytes(status.vmpin),
                cpu: Duration::from_millis(millis),
            })
        };
        read().expect("cannot read a process's usage")
    }
}

/// What a process holds that can be counted exactly, and that every connection has some of.
#[derive(Clone, Copy, Debug)]
pub struct Handles {
    /// Open descriptors.
    pub descriptors: usize,
    /// Mappings of memory that is shared with a peer or a device.
    pub mappings: usize,
}

impl Handles {
    /// Reads them from `/proc`.
    pub fn of(pid: Pid) -> Self {
        let read = || -> procfs::ProcResult<Self> {
            let process = Proc::new(pid.as_raw_pid())?;
            let maps = process.maps()?.into_iter();
            let shared = maps.filter(|map| map.perms.contains(MMPermissions::SHARED));
            Ok(Self {
                descriptors: process.fd_count()?,
                mappings: shared.count(),
            })
        };
        read().expect("cannot read a process's handles")
    }

    /// Whether there are more of either kind than in `before`.
    pub fn exceed(self, before: Self) -> bool {
        self.descriptors > before.descriptors || self.mappings > before.mappings
    }
}

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (descriptors, memory, pinned) =
            (self.descriptors, self.memory >> 10, self.pinned >> 10);
        write!(
            f,
            "{descriptors} descriptors, {memory} KiB resident, {pinned} KiB pinned"
        )
    }
}
