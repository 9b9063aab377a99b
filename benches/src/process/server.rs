//! The server process, and the pipes over which its client asks how much CPU it has used.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::launch;
use crate::job::{Job, Side};

/// Called in the server once it listens: tells the client where, and starts answering the pipe.
pub(crate) fn announce(address: impl Display) {
    println!("{address}");
    // Read from another core, a running process's CPU clock is up to a scheduler tick behind. This
    // thread shares a pinned server's core, so its reading is exact.
    std::thread::spawn(|| {
        let origin = Instant::now();
        for _ in std::io::stdin().lines() {
            let clocks = Clocks::read(origin);
            println!("{} {}", clocks.wall, clocks.cpu);
        }
    });
}

/// The server of a contender that works alone.
pub(crate) fn serve_nothing(_: &Job) -> Result<()> {
    announce("");
    loop {
        std::thread::park();
    }
}

/// A process's clocks, in seconds.
#[derive(Clone, Copy)]
struct Clocks {
    wall: f64,
    cpu: f64,
}

impl Clocks {
    fn read(origin: Instant) -> Self {
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        Self {
            wall: origin.elapsed().as_secs_f64(),
            cpu: cpu.expect("CPU time is not negative").as_secs_f64(),
        }
    }

    fn share_since(self, before: Self) -> f64 {
        (self.cpu - before.cpu) / (self.wall - before.wall)
    }
}

/// The client's handle on its server, which is killed when this is dropped.
pub(crate) struct Server {
    process: Child,
    answers: BufReader<ChildStdout>,
    pub(crate) address: String,
}

/// How long something took, and the share of a core that each process used meanwhile.
pub(crate) struct Usage {
    pub(crate) seconds: f64,
    pub(crate) client: f64,
    pub(crate) server: f64,
}

impl Server {
    pub(crate) fn start(job: &Job) -> Result<Self> {
        let mut process = launch::command(job, Side::Server)?
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut server = Self {
            answers: BufReader::new(process.stdout.take().context("no pipe from the server")?),
            process,
            address: String::new(),
        };
        server.address = server.answer()?;
        Ok(server)
    }

    /// Runs `work`, and measures what both processes use while it does.
    pub(crate) async fn watch<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Usage)> {
        let server_before = self.clocks()?;
        let origin = Instant::now();
        let before = Clocks::read(origin);
        let output = work.await?;
        let after = Clocks::read(origin);
        let usage = Usage {
            seconds: after.wall - before.wall,
            client: after.share_since(before),
            server: self.clocks()?.share_since(server_before),
        };
        Ok((output, usage))
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    /// Ends the server in a way that lets callgrind write its profile.
    pub(crate) fn terminate(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        self.process.wait()?;
        Ok(())
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    /// The bytes that the client and the server have resident.
    pub(crate) fn resident(&self) -> Result<[f64; 2]> {
        let bytes = |id: u32| -> Result<f64> {
            let memory = Process::new(id.try_into()?)?.statm()?;
            Ok((memory.resident * procfs::page_size()) as f64)
        };
        Ok([bytes(std::process::id())?, bytes(self.id())?])
    }

    /// The most bytes that the server has had resident.
    pub(crate) fn peak_memory(&self) -> Result<u64> {
        let status = Process::new(self.id().try_into()?)?.status()?;
        Ok(status.vmhwm.context("the server has exited")? * 1024)
    }

    fn clocks(&mut self) -> Result<Clocks> {
        writeln!(
            self.process
                .stdin
                .as_ref()
                .context("no pipe to the server")?
        )?;
        let answer = self.answer()?;
        let (wall, cpu) = answer
            .split_once(' ')
            .context("the server sent no clocks")?;
        Ok(Clocks {
            wall: wall.parse()?,
            cpu: cpu.parse()?,
        })
    }

    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(
            self.answers.read_line(&mut line)? > 0,
            "the server has exited"
        );
        Ok(line.trim_end().to_owned())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if the server is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
