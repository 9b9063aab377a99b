//! What a small call costs, in counts that do not depend on the clock: allocations, doorbells and
//! system calls, of both sides together.
//!
//! A loaded machine adds to those counts in known ways. Each test keeps those out, and says how.

use std::alloc::System;
use std::ffi::c_int;
use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ringcall::Transport::{SharedMemory, Tcp};
use ringcall::metadata::AsciiMetadataValue;
use ringcall::{
    Call, Channel, Context, Request, Response, Server, Spin, Status, Streaming, Transport, View,
};
use ringcall_test_support::in_own_process;
use rustix::process::{Signal, getpid};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tokio::task;

use self::pb::tally_client::TallyClient;
use self::pb::tally_server::{Tally, TallyServer};
use self::pb::{Number, Order};

mod pb {
    ringcall::proto!(
        "../proto/tally.proto",
        "../proto/shop.proto",
        views = ["Order"]
    );
    pub(crate) use self::shop::{Item, Order};
}

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The calls in one run.
const RUN: u64 = 8;

/// A deadline or a keepalive time that no test reaches.
const LONG: Duration = Duration::from_secs(3600);

/// The task that ran the last handler, and how often that has changed.
static HANDLER_TASK: Mutex<(Option<task::Id>, u64)> = Mutex::new((None, 0));

fn note_task() {
    let (last, changes) = &mut *HANDLER_TASK.lock().unwrap();
    *changes += u64::from(last.replace(task::id()) != Some(task::id()));
}

#[ringcall::service]
trait Plain {
    async fn mirror(&self, value: u64) -> Result<u64, Status>;
    async fn doorbells(&self, cx: &Context) -> Result<u64, Status>;
}

#[ringcall::service(codec = Prost)]
trait Flows {
    async fn numbers(&self, numbers: Streaming<u64>) -> Result<Streaming<u64>, Status> {
        Ok(numbers)
    }

    async fn orders(
        &self,
        orders: Streaming<View<Order>>,
    ) -> Result<Streaming<View<Order>>, Status> {
        Ok(orders)
    }
}

struct Handler;

impl Flows for Handler {}

impl Plain for Handler {
    async fn mirror(&self, value: u64) -> Result<u64, Status> {
        note_task();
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
        note_task();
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

#[derive(Clone, Copy, Debug, PartialEq)]
enum Usage {
    Bare,
    /// With a token that interceptors set and check, a deadline, a balanced channel and a logger.
    Service,
}

const USAGES: [Usage; 2] = [Usage::Bare, Usage::Service];

const TOKEN: &str = "Bearer 0123456789abcdef0123456789abcdef";

struct Client {
    usage: Usage,
    plain: PlainClient,
    tally: TallyClient,
}

impl Client {
    /// One run. Its calls take turns between the trait's stub and the `.proto` stub.
    async fn run(&self) {
        for value in 1..=RUN / 2 {
            assert_eq!(self.call(self.plain.mirror(value)).await, value);
            let number = Number { value: value as _ };
            assert_eq!(self.call(self.tally.add(number)).await.into_inner(), number);
        }
    }

    async fn call<T>(&self, call: Call<'_, T>) -> T {
        let call = match self.usage {
            Usage::Bare => call,
            Usage::Service => call.timeout(LONG),
        };
        call.await.unwrap()
    }

    /// The doorbells of both sides. Asking costs one call.
    async fn doorbells(&self) -> u64 {
        self.plain.doorbells().await.unwrap() + self.plain.as_ref().counters().doorbells
    }
}

/// Two sides that spin need two cores, so the tests run one at a time.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `test` on a new connection. Sides that spin get a thread each. Sides that sleep share one,
/// so that each is sure to be asleep when the other sends.
fn connected<T>(
    transport: Transport,
    spin: Spin,
    usage: Usage,
    test: impl AsyncFnOnce(Client) -> T,
) -> T {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let (bound, address) = oneshot::channel();
    let (running, stopped) = oneshot::channel::<()>();
    let serve = async move {
        let mut builder = Server::builder().spin(spin).keepalive(LONG);
        if usage == Usage::Service {
            // An earlier test of this process may have installed it.
            _ = tracing_subscriber::fmt().with_test_writer().try_init();
            builder =
                builder.interceptor(|request| match request.metadata().get("authorization") {
                    Some(token) if token == TOKEN => Ok(request),
                    _ => Err(Status::unauthenticated("no such token")),
                });
        }
        let builder = builder.add_service(PlainServer::new(Handler));
        let builder = builder.add_service(FlowsServer::new(Handler));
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
            let (address, token) = (
                address.await.unwrap(),
                AsciiMetadataValue::from_static(TOKEN),
            );
            let builder = match usage {
                Usage::Bare => Channel::builder(address),
                Usage::Service => Channel::balanced([address]).interceptor(move |mut request| {
                    (request.metadata_mut()).insert("authorization", token.clone());
                    Ok(request)
                }),
            };
            let builder = builder.spin(spin).keepalive(LONG);
            let channel = builder.connect().await.unwrap();
            let (plain, tally) = (channel.clone().into(), channel.into());
            test(Client {
                usage,
                plain,
                tally,
            })
            .await
        })
    })
}

fn allocations_so_far() -> usize {
    ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations
}

/// The allocations of `runs` runs whose handlers all ran in place, on the poller. A handler that
/// lost its core is spawned for a while, as a new one is, and that allocates.
async fn allocations(client: &Client, runs: u64) -> u64 {
    let changes = || HANDLER_TASK.lock().unwrap().1;
    let (mut counted, mut total) = (0, 0);
    for _ in 0..runs + 10_000 {
        let before = (allocations_so_far(), changes());
        client.run().await;
        if changes() == before.1 {
            total += (allocations_so_far() - before.0) as u64;
            counted += 1;
        } else {
            // Handlers that follow each other find the caches warm, and so count as quick.
            futures_util::future::join_all((0..64).map(|_| client.run())).await;
        }
        if counted == runs {
            return total;
        }
    }
    panic!("handlers were spawned in all but {counted} runs");
}

#[test]
fn a_bare_call_allocates_nothing() {
    assert_no_allocations(Usage::Bare);
}

#[test]
fn a_services_call_allocates_nothing() {
    assert_no_allocations(Usage::Service);
}

fn assert_no_allocations(usage: Usage) {
    const RUNS: u64 = 128;
    /// Each thread's lists of wakers grow once, whenever they are first needed.
    const ONCE: u64 = 16;
    let _turn = take_turn();
    if !in_own_process(&[]) {
        return;
    }
    for (transport, spin) in [
        (SharedMemory, Spin::Adaptive),
        (SharedMemory, Spin::Always),
        (SharedMemory, Spin::Never),
        (Tcp, Spin::Always),
        (Tcp, Spin::Never),
    ] {
        let total = connected(transport, spin, usage, async |client| {
            allocations(&client, 8).await;
            allocations(&client, RUNS).await
        });
        let calls = RUNS * RUN;
        assert!(
            total <= ONCE,
            "{total} allocations in {calls} calls, over {transport} with Spin::{spin:?}"
        );
    }
    // tokio allocates to watch a socket again after a spin that ran out, and load decides how many
    // spins do. So here one run with no allocation is enough.
    connected(Tcp, Spin::Adaptive, usage, async |client| {
        for _ in 0..10 * RUNS {
            if allocations(&client, 1).await == 0 {
                return;
            }
        }
        panic!("every run allocated, over TCP with Spin::Adaptive");
    });
}

/// The fewest allocations of both sides while `BURSTS` bursts of `message` go out and come back.
async fn stream_allocations<T: Clone + Send + 'static>(
    message: T,
    burst: usize,
    call: impl AsyncFnOnce(Streaming<T>) -> Result<Streaming<T>, Status>,
    read: impl Fn(T),
) -> usize {
    let (sender, requests) = Streaming::channel(burst);
    let mut replies = call(requests).await.unwrap();
    // Spare memory grows whenever more messages than before are alive at once.
    let mut counts = [0; 6];
    for count in &mut counts {
        let before = allocations_so_far();
        for _ in 0..BURSTS {
            for _ in 0..burst {
                sender.send(message.clone()).await.unwrap();
            }
            for _ in 0..burst {
                read(replies.message().await.unwrap().unwrap());
            }
        }
        *count = allocations_so_far() - before;
    }
    counts.into_iter().min().unwrap()
}

const BURSTS: usize = 50;

#[test]
fn streams_of_small_messages_and_of_views_allocate_nothing_for_each() {
    let _turn = take_turn();
    if !in_own_process(&[]) {
        return;
    }
    let item = |cents| pb::Item {
        article: format!("article {cents}"),
        cents,
    };
    let order = View::new(&Order {
        items: (0..20).map(item).collect(),
        ..Order::default()
    });
    let read = |order: View<Order>| {
        let items = order.get().items();
        assert_eq!(items.map(|item| item.cents()).sum::<i64>(), 190);
    };
    for (transport, burst) in [(SharedMemory, 1), (SharedMemory, 40), (Tcp, 1), (Tcp, 40)] {
        let counts = connected(transport, Spin::Never, Usage::Bare, async |client| {
            let flows = FlowsClient::new(client.plain.as_ref().clone());
            [
                stream_allocations(u64::MAX, burst, async |s| flows.numbers(s).await, drop).await,
                stream_allocations(order.clone(), burst, async |s| flows.orders(s).await, read)
                    .await,
            ]
        });
        // The frame that opens a window takes one, for many hundreds of messages.
        assert!(
            counts.iter().all(|count| *count <= BURSTS * burst / 250),
            "{counts:?} allocations in {BURSTS} bursts of {burst}, over {transport}"
        );
    }
}

#[test]
fn a_small_call_rings_one_doorbell_each_way_and_none_for_a_peer_that_spins_on_shared_memory() {
    let _turn = take_turn();
    for (transport, spin, each) in [
        (SharedMemory, Spin::Always, 0),
        (SharedMemory, Spin::Never, 2),
        (Tcp, Spin::Always, 2),
        (Tcp, Spin::Never, 2),
    ] {
        let budget = each * (RUN + 1);
        // A side may be armed when it starts, so one run within the budget is enough.
        for usage in USAGES {
            let least = connected(transport, spin, usage, async |client| {
                let mut least = u64::MAX;
                for _ in 0..20 {
                    let before = client.doorbells().await;
                    client.run().await;
                    least = least.min(client.doorbells().await - before);
                }
                least
            });
            assert!(
                least <= budget,
                "{least} doorbells against {budget}: {transport}, {spin:?}, {usage:?}"
            );
        }
    }
}

/// Stops the timer's thread for good. Its ticks, and the waits for a lock that they cause, go with
/// time and not with calls.
fn stop_the_timer() {
    unsafe extern "C" {
        fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
        safe fn tgkill(process: c_int, thread: c_int, number: c_int) -> c_int;
        safe fn pause() -> c_int;
    }
    extern "C" fn stay(_: c_int) {
        loop {
            pause();
        }
    }

    // It holds no lock while it sleeps.
    let asleep = || {
        let mut threads = procfs::process::Process::myself().unwrap().tasks().unwrap();
        threads.find_map(|thread| {
            let stat = thread.ok()?.stat().ok()?;
            (stat.comm == "ringcall-timer" && stat.state == 'S').then_some(stat.pid)
        })
    };
    let nap = || std::thread::sleep(Duration::from_millis(1));
    let mut looks = (0..60_000).inspect(|_| nap());
    let timer = looks.find_map(|_| asleep()).expect("no timer sleeps");
    let number = Signal::USR1.as_raw();
    // SAFETY: the handler calls only `pause`, which a handler may.
    unsafe { signal(number, stay) };
    assert_eq!(tgkill(getpid().as_raw_pid(), timer, number), 0);
}

/// Runs the calling test again under strace, and fails unless its calls make at most `each` system
/// calls apiece, on all threads together.
///
/// Two kinds are how a side looks for work, so their number goes with time, and they are left out:
/// a read that finds nothing and, for sides that spin, an `epoll_wait` that cannot block.
fn assert_system_calls(transport: Transport, spin: Spin, usage: Usage, each: u64) {
    const RUNS: u64 = 8;
    /// A path that is looked up before and after the counted calls, which marks them in the trace.
    const MARK: &str = "counted-calls";

    let _turn = take_turn();
    let trace = tempfile::NamedTempFile::new().unwrap();
    let output = format!("--output={}", trace.path().display());
    // With a status to filter by, each system call is one line, whatever other threads do.
    let whole_lines = "--status=successful,failed";
    if in_own_process(&["strace", "--follow-forks", whole_lines, &output]) {
        return connected(transport, spin, usage, async |client| {
            stop_the_timer();
            client.run().await;
            fs::exists(MARK).unwrap();
            for _ in 0..RUNS {
                client.run().await;
            }
            fs::exists(MARK).unwrap();
        });
    }

    let is_a_look = |line: &str| {
        let empty_read = line.contains(" recv") && line.contains("EAGAIN");
        let poll = line.contains(" epoll_") && line.contains(", 1024, 0");
        empty_read || (poll && spin == Spin::Always)
    };
    let trace = fs::read_to_string(trace).unwrap();
    let lines = Vec::from_iter(trace.lines().filter(|line| !is_a_look(line)));
    let [_, counted, _] = Vec::from_iter(lines.split(|line| line.contains(MARK)))[..] else {
        panic!("the trace lacks its marks: {trace}");
    };
    let (count, calls) = (counted.len() as u64, RUNS * RUN);
    // A run's worth is to spare, for what the other thread does across the marks.
    assert!(
        count <= each * calls + RUN,
        "{count} system calls in {calls} calls: {counted:#?}"
    );
}

#[test]
fn spinning_on_shared_memory_takes_no_system_call() {
    assert_system_calls(SharedMemory, Spin::Always, Usage::Bare, 0);
}

#[test]
fn a_services_call_that_spins_on_shared_memory_takes_no_system_call() {
    assert_system_calls(SharedMemory, Spin::Always, Usage::Service, 0);
}

#[test]
fn spinning_on_tcp_takes_a_write_and_a_read_each_way() {
    assert_system_calls(Tcp, Spin::Always, Usage::Bare, 4);
}

/// Three each way. And the server yields to its runtime once, as it does after any call that takes
/// a whole slice, which a traced one does.
const SLEEPING: u64 = 7;

#[test]
fn sleeping_on_shared_memory_takes_a_write_a_wait_and_a_read_each_way() {
    assert_system_calls(SharedMemory, Spin::Never, Usage::Bare, SLEEPING);
}

#[test]
fn sleeping_on_tcp_takes_a_write_a_wait_and_a_read_each_way() {
    assert_system_calls(Tcp, Spin::Never, Usage::Bare, SLEEPING);
}

#[test]
fn a_services_call_that_sleeps_on_tcp_takes_no_more() {
    assert_system_calls(Tcp, Spin::Never, Usage::Service, SLEEPING);
}
