//! What a small call costs, in counts that do not depend on the clock: allocations, doorbells and
//! system calls, of both sides together.
//!
//! A loaded machine adds to those counts, for instance when a handler that lost its core is sent
//! back to being spawned. So calls are counted in short runs, and one run within the budget is
//! enough. A cost that every call has is in every run.

use std::alloc::System;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use ringcall::Transport::{SharedMemory, Tcp};
use ringcall::{Channel, Context, Request, Response, Server, Spin, Status, Streaming, Transport};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use self::pb::Number;
use self::pb::tally_client::TallyClient;
use self::pb::tally_server::{Tally, TallyServer};

mod pb {
    ringcall::proto!("../proto/tally.proto");
}

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The calls in one run.
const RUN: u64 = 8;

/// Set in the copy of a test that runs under strace.
const TRACED: &str = "RINGCALL_TEST_TRACED";

/// A path that is looked up between runs, which marks them in the trace.
const MARK: &str = "between-runs";

#[ringcall::service]
trait Plain {
    async fn mirror(&self, value: u64) -> Result<u64, Status>;
    async fn doorbells(&self, cx: &Context) -> Result<u64, Status>;
}

struct Handler;

impl Plain for Handler {
    async fn mirror(&self, value: u64) -> Result<u64, Status> {
        Ok(value)
    }

    async fn doorbells(&self, cx: &Context) -> Result<u64, Status> {
        Ok(cx.counters().unwrap().doorbells)
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Numbers = Streaming<Number>;

impl Tally for Handler {
    type CountDownStream = Numbers;
    type SquareStream = Numbers;

    async fn add(&self, request: Request<Number>) -> Reply<Number> {
        Ok(Response::new(request.into_inner()))
    }

    async fn count_down(&self, _: Request<Number>) -> Reply<Numbers> {
        Err(Status::unimplemented("only Add is counted"))
    }

    async fn sum(&self, _: Request<Numbers>) -> Reply<Number> {
        Err(Status::unimplemented("only Add is counted"))
    }

    async fn square(&self, _: Request<Numbers>) -> Reply<Numbers> {
        Err(Status::unimplemented("only Add is counted"))
    }
}

struct Client {
    plain: PlainClient,
    tally: TallyClient,
}

impl Client {
    /// One run. Its calls take turns between the trait's stub and the `.proto` stub.
    async fn run(&self) {
        for value in 1..=RUN / 2 {
            assert_eq!(self.plain.mirror(value).await.unwrap(), value);
            let number = Number { value: value as _ };
            assert_eq!(self.tally.add(number).await.unwrap().into_inner(), number);
        }
    }

    /// The doorbells of both sides. Asking costs one call.
    async fn doorbells(&self) -> u64 {
        self.plain.doorbells().await.unwrap() + self.plain.as_ref().counters().doorbells
    }
}

/// Runs `test` with nothing else going on in this process. Sides that spin get a thread each. Sides
/// that sleep share one, so that each is sure to be asleep when the other sends.
fn connected<T>(transport: Transport, spin: Spin, test: impl AsyncFnOnce(Client) -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let never_silent = std::time::Duration::from_secs(3600);
    let (bound, address) = oneshot::channel();
    let (running, stopped) = oneshot::channel::<()>();
    let serve = async move {
        let builder = Server::builder().spin(spin).keepalive(never_silent);
        let builder = builder.add_service(PlainServer::new(Handler));
        let builder = builder.add_service(TallyServer::new(Handler));
        let server = builder.bind("127.0.0.1:0").await.unwrap();
        bound.send(server.local_addr().over(transport)).unwrap();
        tokio::spawn(server.serve());
        stopped.await.unwrap_err();
    };
    std::thread::scope(|scope| {
        runtime().block_on(async {
            let _running = running;
            match spin {
                Spin::Never => drop(tokio::spawn(serve)),
                _ => drop(scope.spawn(|| runtime().block_on(serve))),
            }
            let builder = Channel::builder(address.await.unwrap());
            let builder = builder.spin(spin).keepalive(never_silent);
            let channel = builder.connect().await.unwrap();
            let (plain, tally) = (channel.clone().into(), channel.into());
            test(Client { plain, tally }).await
        })
    })
}

/// Fails unless some run's `cost` is within `budget`.
fn assert_within(
    transport: Transport,
    spin: Spin,
    budget: u64,
    cost: impl AsyncFn(&Client) -> u64,
) {
    let least = connected(transport, spin, async |client| {
        let mut least = u64::MAX;
        for _ in 0..2000 {
            least = least.min(cost(&client).await);
            if least <= budget {
                break;
            }
        }
        least
    });
    assert!(
        least <= budget,
        "{least} in {RUN} calls, against a budget of {budget}, over {transport} with Spin::{spin:?}"
    );
}

#[test]
fn a_small_call_allocates_nothing() {
    let so_far = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    for transport in [SharedMemory, Tcp] {
        for spin in [Spin::Always, Spin::Never] {
            assert_within(transport, spin, 0, async |client| {
                let before = so_far();
                client.run().await;
                (so_far() - before) as u64
            });
        }
    }
}

#[test]
fn a_small_call_rings_one_doorbell_each_way_and_none_for_a_peer_that_spins_on_shared_memory() {
    for (transport, spin, each) in [
        (SharedMemory, Spin::Always, 0),
        (SharedMemory, Spin::Never, 2),
        (Tcp, Spin::Always, 2),
        (Tcp, Spin::Never, 2),
    ] {
        assert_within(transport, spin, each * (RUN + 1), async |client| {
            let before = client.doorbells().await;
            client.run().await;
            client.doorbells().await - before
        });
    }
}

/// Runs the calling test again under strace, and fails unless some run makes at most `each` system
/// calls for each call.
///
/// Those whose number goes with time are left out: `epoll_wait`, which a side makes whenever its
/// slice is used up; reads that find nothing; and for sides that spin, the ticks of the timer's
/// thread, the yields that let it have a lock, and all reads of a socket.
fn assert_system_calls(transport: Transport, spin: Spin, each: u64) {
    if std::env::var_os(TRACED).is_some() {
        return connected(transport, spin, async |client| {
            for _ in 0..20 {
                client.run().await;
                std::fs::exists(MARK).unwrap();
            }
        });
    }
    let trace = tempfile::NamedTempFile::new().unwrap();
    let counted = match (transport, spin) {
        (_, Spin::Never) => "--trace=!/^epoll_p?wait",
        (Tcp, _) => "--trace=!/^epoll_p?wait,futex,sched_yield,recvfrom",
        _ => "--trace=!/^epoll_p?wait,futex,sched_yield",
    };
    let output = Command::new("strace")
        .args(["--follow-forks", "--seccomp-bpf", counted, "--output"])
        .args([trace.path(), &std::env::current_exe().unwrap()])
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(TRACED, "1")
        .output()
        .expect("cannot run strace: run scripts/install-packages");
    assert!(output.status.success(), "{output:?}");

    let trace = std::fs::read_to_string(trace).unwrap();
    // A system call that overlaps one of another thread takes two lines.
    let counts = |line: &&str| !line.contains("resumed>") && !line.contains("EAGAIN");
    let lines = Vec::from_iter(trace.lines().filter(counts));
    let runs = Vec::from_iter(lines.split(|line| line.contains(MARK)));
    let whole = &runs[1..runs.len() - 1];
    let least = whole.iter().min_by_key(|run| run.len()).unwrap();
    assert!(least.len() as u64 <= each * RUN, "{least:#?}");
}

#[test]
fn spinning_on_shared_memory_takes_no_system_call() {
    assert_system_calls(SharedMemory, Spin::Always, 0);
}

#[test]
fn spinning_on_tcp_takes_one_write_each_way() {
    assert_system_calls(Tcp, Spin::Always, 2);
}

#[test]
fn sleeping_on_shared_memory_takes_a_write_and_a_read_each_way() {
    assert_system_calls(SharedMemory, Spin::Never, 4);
}

#[test]
fn sleeping_on_tcp_takes_a_write_and_a_read_each_way() {
    assert_system_calls(Tcp, Spin::Never, 4);
}
