//! Mixed calls for a long time, while peers are killed, paused and overloaded.
//!
//! There are two servers. The steady one is only paused: every call to it must succeed, and it must
//! not grow. The doomed one is killed and restarted. This process is a client of both, and must not
//! grow either. A doomed client in a fourth process calls the steady server until it is killed.
//!
//! Growth under load has allowances. So at the end every connection is closed, and then neither
//! process may hold one descriptor or shared mapping more than before the load.

mod ledger;
mod load;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringcall::{Channel, Code};
use tempfile::NamedTempFile;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use ledger::{Book, Clerk, Ledger, LedgerClient, LedgerServer};
pub use load::{Load, Outages};

use crate::mirror::{Blob, MirrorClient};
use crate::process::{Handles, Process, Usage};
use crate::role::{Role, Settings};

/// Whatever takes longer than this has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// That of the channels to the server that is never harmed.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(20);

/// Time enough for closed connections to be cleared away.
const SHORT_REST: Duration = Duration::from_secs(1);

/// Time enough, too, for an idle connection's pool to give its slabs back, which a leak would not.
const LONG_REST: Duration = Duration::from_secs(15);

/// How much more memory a process may hold at the end than after its first tenth of the run.
/// An allocator keeps what the busiest moment needed.
const MEMORY_SLACK: u64 = 48 << 20;

/// So does a pool, whose slabs are pinned over RDMA and have descriptors on shared memory. Neither
/// allowance depends on the length of the run, so a long one shows any leak per call or per kill.
const PINNED_SLACK: u64 = 16 << 20;
const DESCRIPTOR_SLACK: usize = 16;

/// The processes that must not grow: this one, and the steady server.
const SIDES: [&str; 2] = ["client", "server"];

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The run ends when it has reached all three of `calls`, `kills` and `seconds`.
#[derive(Debug, clap::Args)]
pub struct Soak {
    /// Where the servers listen, with port 0. Its scheme chooses the transport
    #[arg(default_value = "127.0.0.1:0")]
    address: String,
    /// Calls whose replies must have been checked
    #[arg(long, default_value_t = 100_000)]
    calls: u64,
    /// Processes that must have been killed
    #[arg(long, default_value_t = 10)]
    kills: u64,
    /// Time that must have passed
    #[arg(long, default_value_t = 0)]
    seconds: u64,
    /// Connections from this process to each server
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    clients: u8,
    /// Chooses the calls and the faults, though not how they interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Soak {
    /// Runs it, and prints the totals or the fault.
    pub fn run(&self) -> ExitCode {
        match Settings::default().runtime().block_on(self.supervise()) {
            Ok(()) => ExitCode::SUCCESS,
            Err(fault) => {
                eprintln!("the soak failed: {fault}");
                ExitCode::FAILURE
            }
        }
    }

    async fn supervise(&self) -> Outcome {
        let ledger = NamedTempFile::new()?;
        let load = Arc::new(Load::new(Book::open(ledger.path())?));
        let mut cast = Cast::start(self, ledger.path().into()).await?;

        let mut drivers = JoinSet::new();
        for (channel, outages) in cast.channels.clone() {
            let (load, seed) = (load.clone(), cast.random.u64(..));
            drivers.spawn(async move { load.drive(channel, seed, outages).await });
        }
        tokio::select! {
            outcome = self.inflict(&mut cast, &load) => outcome?,
            Some(ended) = drivers.join_next() => ended??,
        }
        drivers.shutdown().await;
        cast.disconnect().await
    }

    async fn inflict(&self, cast: &mut Cast, load: &Load) -> Outcome {
        let start = Instant::now();
        let share = |done: u64, wanted: u64| match wanted {
            0 => 1.0,
            _ => done as f64 / wanted as f64,
        };
        let mut baseline = None;
        loop {
            let (answered, seconds) = (load.answered.load(Relaxed), start.elapsed().as_secs());
            let others = share(answered, self.calls).min(share(seconds, self.seconds));
            let progress = others.min(share(cast.kills, self.kills));
            match baseline {
                None if progress >= 0.1 => {
                    baseline = Some(cast.usage_at_rest(load, SHORT_REST).await?)
                }
                Some(before) if progress >= 1.0 => {
                    return self.conclude(cast, load, before, start).await;
                }
                _ => {}
            }
            sleep(Duration::from_millis(cast.random.u64(..100))).await;
            let fault = timeout(PATIENCE, cast.suffer()).await;
            fault.map_err(|_| "a client did not notice a fault, or did not recover")??;
        }
    }

    async fn conclude(
        &self,
        cast: &mut Cast,
        load: &Load,
        before: [Usage; 2],
        start: Instant,
    ) -> Outcome {
        let grew = |(before, after): (&Usage, &Usage)| {
            after.descriptors > before.descriptors + DESCRIPTOR_SLACK
                || after.pinned > before.pinned + PINNED_SLACK
                || after.memory > before.memory + MEMORY_SLACK
        };
        let mut after = cast.usage_at_rest(load, SHORT_REST).await?;
        if before.iter().zip(&after).any(grew) {
            after = cast.usage_at_rest(load, LONG_REST).await?;
        }
        println!(
            "{} calls checked, {} abandoned and {} unavailable; {} kills and {} pauses; {:.0?}",
            load.answered.load(Relaxed),
            load.abandoned.load(Relaxed),
            load.unavailable.load(Relaxed),
            cast.kills,
            cast.pauses,
            start.elapsed(),
        );
        for (name, (before, after)) in SIDES.iter().zip(before.iter().zip(after)) {
            println!("the {name} went from {before} to {after}");
            if grew((before, &after)) {
                return Err(format!("the {name} grew (seed {})", self.seed).into());
            }
        }
        Ok(())
    }
}

/// The other processes, and this one's channels to them.
struct Cast {
    ledger: PathBuf,
    random: Rng,
    /// It is dropped first, or it would report its server's end as a fault.
    doomed_client: Process,
    doomed_server: Process,
    steady: Process,
    channels: Vec<(Channel, Outages)>,
    /// What this process and the steady server held with no connection, before the load.
    unconnected: [Handles; 2],
    kills: u64,
    pauses: u64,
}

fn handles(steady: &Process) -> [Handles; 2] {
    [rustix::process::getpid(), steady.pid()].map(Handles::of)
}

async fn start(role: Role, address: &str) -> Outcome<Process> {
    let program = [std::env::current_exe()?];
    Ok(Process::start(&program, role, address, Settings::default()).await?)
}

impl Cast {
    async fn start(soak: &Soak, ledger: PathBuf) -> Outcome<Self> {
        let mut random = Rng::with_seed(soak.seed);
        let steady = start(Role::SoakServer(ledger.clone()), &soak.address).await?;
        let doomed_server = start(Role::SoakServer(ledger.clone()), &soak.address).await?;
        // A transport keeps what it opens for its first connection and its first large message.
        let visitor = Settings::default().channel(&steady.greeting).connect();
        let visitor = visitor.await?;
        let large = Blob::new(0, 1 << 20);
        let mirror = MirrorClient::from(visitor.clone());
        mirror.echo(large.clone()).await?;
        // So does the server's connection to itself, where UCX maps some memory only once a
        // message of a certain size has gone in that direction.
        let relay = LedgerClient::from(visitor);
        for bits in 0..=20 {
            relay.bounce(2, large.data.slice(..1 << bits)).await?;
        }
        drop((mirror, relay));
        sleep(SHORT_REST).await;
        let unconnected = handles(&steady);

        let client = Role::SoakClient(ledger.clone(), random.u64(..));
        let doomed_client = start(client, &steady.greeting).await?;

        let mut channels = Vec::new();
        for _ in 0..soak.clients {
            let settings = Settings::default();
            // Pools are trimmed on a heartbeat.
            let patient = settings.channel(&steady.greeting).keepalive(KEEPALIVE);
            channels.push((patient.connect().await?, Outages::Never));
            let watchful = settings.channel(&doomed_server.greeting);
            let watchful = watchful.keepalive(Duration::from_secs(2));
            channels.push((watchful.connect().await?, Outages::Expected));
        }
        let transport = channels[0].0.peer().map(|peer| peer.transport());
        println!("soaking {}", transport.ok_or("the connection was lost")?);
        Ok(Self {
            ledger,
            random,
            steady,
            doomed_server,
            doomed_client,
            channels,
            unconnected,
            kills: 0,
            pauses: 0,
        })
    }

    /// Ends every connection, and waits until nothing is left of them or of the killed ones.
    async fn disconnect(mut self) -> Outcome {
        self.doomed_client.kill().await;
        drop((self.doomed_client, self.channels));
        let (before, start) = (self.unconnected, Instant::now());
        loop {
            let after = handles(&self.steady);
            let Some(side) = (0..2).find(|&side| after[side].exceed(before[side])) else {
                return Ok(());
            };
            if start.elapsed() > PATIENCE {
                let (name, before, after) = (SIDES[side], before[side], after[side]);
                return Err(format!("the {name} leaked: {before:?} became {after:?}").into());
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    fn check_running(&mut self) -> Outcome {
        self.steady.check_running()?;
        self.doomed_server.check_running()?;
        Ok(self.doomed_client.check_running()?)
    }

    /// Causes one fault, and waits until every channel works again.
    async fn suffer(&mut self) -> Outcome {
        self.check_running()?;
        match self.random.u32(..100) {
            0..35 => {
                self.doomed_server.kill().await;
                let role = Role::SoakServer(self.ledger.clone());
                self.doomed_server = start(role, &self.doomed_server.greeting).await?;
                self.kills += 1;
            }
            35..70 => {
                self.doomed_client.kill().await;
                let role = Role::SoakClient(self.ledger.clone(), self.random.u64(..));
                self.doomed_client = start(role, &self.steady.greeting).await?;
                self.kills += 1;
            }
            70 => {
                // Until the keepalive gives up on it. Its channel is the last.
                self.doomed_server.stop();
                while ping(&self.channels[self.channels.len() - 1].0).await? {}
                self.doomed_server.resume();
                self.pauses += 1;
            }
            71..80 => {
                // A stopped client holds up none of the others.
                self.doomed_client.stop();
                self.recover().await?;
                let steady = MirrorClient::from(self.channels[0].0.clone());
                steady.echo(Blob::new(0, 1 << 20)).await?;
                self.doomed_client.resume();
                self.pauses += 1;
            }
            _ => {
                let all = [&self.steady, &self.doomed_server, &self.doomed_client];
                let process = all[self.random.usize(..all.len())];
                process.stop();
                sleep(Duration::from_millis(self.random.u64(..50))).await;
                process.resume();
                self.pauses += 1;
            }
        }
        self.recover().await
    }

    async fn recover(&self) -> Outcome {
        for (channel, _) in &self.channels {
            while !ping(channel).await? {
                sleep(Duration::from_millis(5)).await;
            }
        }
        Ok(())
    }

    /// What this process and the steady server hold with every channel up and no call running.
    async fn usage_at_rest(&mut self, load: &Load, rest: Duration) -> Outcome<[Usage; 2]> {
        self.check_running()?;
        let _stopped = load.gate.write().await;
        self.doomed_client.stop();
        timeout(PATIENCE, self.recover()).await??;
        sleep(rest).await;
        let usage = [Usage::of(rustix::process::getpid()), self.steady.usage()];
        self.doomed_client.resume();
        Ok(usage)
    }
}

/// Whether the channel's server answers.
async fn ping(channel: &Channel) -> Outcome<bool> {
    let mirror = MirrorClient::from(channel.clone());
    match mirror.echo(Blob::default()).await {
        Ok(_) => Ok(true),
        Err(status) if status.code() == Code::Unavailable => Ok(false),
        Err(status) => Err(status.into()),
    }
}
