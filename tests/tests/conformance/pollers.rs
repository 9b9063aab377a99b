//! Which task and thread serve a connection.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use ringcall::Status;
use ringcall_tests::role::Settings;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task;

use crate::harness::{Client, Route, connect, on_a_thread, until};

on_every_transport!(calls_run_once_while_their_connections_move_between_pollers);

on_any_transport!(
    a_runtime_that_is_driven_now_and_then_gets_its_replies,
    pollers_end_with_their_last_connection,
);

// These wait until a handler runs in place. Under emulation none is quick enough for that, so they
// have no RDMA route.
on!(in_place [
    shm: Shm,
    tcp: Tcp,
    #[cfg(feature = "tls")]
    tls: Tls,
    #[cfg(feature = "ucx")]
    ucx: Ucx
] [
    one_task_serves_many_quiet_connections,
    calls_are_answered_beside_a_handler_that_blocks,
    calls_that_arrive_with_one_that_blocks_are_answered,
    a_backlog_on_one_connection_is_shared_between_workers,
    a_handler_that_asks_an_actor_needs_no_task,
]);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Work {
    None,
    Compute,
    AskActor,
    Block,
    BlockInPlace,
    AskActorAndBlock,
    /// Blocks for long enough to retire a poller, and to make its load heavy.
    Nap,
}

#[ringcall::service]
trait Shop {
    /// Returns the id of the task in which it ended.
    async fn work(&self, work: Work) -> Result<String, Status>;

    /// Notes the number, and returns it. A `work` that blocks does not get this one spawned.
    async fn note(&self, number: u32, work: Work) -> Result<u32, Status>;
}

#[derive(Default)]
struct Floor {
    blocked: Notify,
    is_open: Mutex<bool>,
    opened: Condvar,
    computing: AtomicU32,
    overlapped: AtomicBool,
    noted: Mutex<Vec<u32>>,
}

impl Floor {
    fn block(&self) {
        self.blocked.notify_one();
        let open = (self.opened).wait_while(self.is_open.lock().unwrap(), |open| !*open);
        *open.unwrap() = false;
    }

    fn unblock(&self) {
        *self.is_open.lock().unwrap() = true;
        self.opened.notify_one();
    }

    fn compute(&self) {
        let overlaps = self.computing.fetch_add(1, SeqCst) > 0;
        self.overlapped.fetch_or(overlaps, SeqCst);
        let began = Instant::now();
        while began.elapsed() < Duration::from_micros(8) {}
        self.computing.fetch_sub(1, SeqCst);
    }
}

struct Handler(Arc<Floor>, mpsc::UnboundedSender<oneshot::Sender<()>>);

impl Handler {
    async fn ask_actor(&self) {
        let (question, answer) = oneshot::channel();
        self.1.send(question).unwrap();
        answer.await.unwrap();
    }
}

impl Shop for Handler {
    async fn work(&self, work: Work) -> Result<String, Status> {
        match work {
            Work::None => {}
            Work::Compute => self.0.compute(),
            Work::AskActor => self.ask_actor().await,
            Work::Block => self.0.block(),
            Work::BlockInPlace => task::block_in_place(|| self.0.block()),
            Work::AskActorAndBlock => {
                self.ask_actor().await;
                self.0.block();
            }
            Work::Nap => std::thread::sleep(Duration::from_millis(5)),
        }
        Ok(task::id().to_string())
    }

    async fn note(&self, number: u32, work: Work) -> Result<u32, Status> {
        self.0.noted.lock().unwrap().push(number);
        self.work(work).await.map(|_| number)
    }
}

/// A server on a runtime of its own, until this is dropped.
struct Rig {
    address: String,
    floor: Arc<Floor>,
    runtime: Handle,
    _running: oneshot::Sender<()>,
}

impl Rig {
    async fn start(route: Route, workers: usize) -> Self {
        let (started, rig) = oneshot::channel();
        let serve = async move {
            let (actor, mut questions) = mpsc::unbounded_channel();
            let floor = Arc::new(Floor::default());
            let service = ShopServer::new(Handler(floor.clone(), actor));
            let builder = Settings::default().server(&Default::default());
            let builder = builder.add_service(service);
            let (address, _folder) = route.fresh_address();
            let server = builder.bind(address).await.unwrap();
            let (_running, stopped) = oneshot::channel();
            _ = started.send(Self {
                address: server.local_addr().to_string(),
                floor,
                runtime: Handle::current(),
                _running,
            });
            tokio::spawn(server.serve());
            tokio::spawn(async move {
                while let Some(question) = questions.recv().await {
                    _ = question.send(());
                }
            });
            stopped.await.unwrap_err();
        };
        let settings = Settings {
            workers,
            ..Settings::default()
        };
        std::thread::spawn(move || settings.runtime().block_on(serve));
        rig.await.unwrap()
    }

    async fn clients(&self, count: usize) -> Vec<ShopClient> {
        let connect = async |_| connect(&self.address).await.unwrap().into();
        // The first goes alone, so that the others find its UCX worker.
        let mut clients = vec![connect(0).await];
        clients.extend(join_all((1..count).map(connect)).await);
        clients
    }
}

/// Handlers that follow each other find the caches warm, so even unoptimised ones count as quick.
async fn burst(client: &ShopClient) {
    let replies = join_all((0..64).map(|_| client.work(Work::None))).await;
    assert!(replies.iter().all(Result::is_ok));
}

/// Calls until two calls in a row end in the same task, which then is a poller.
async fn warm_up(client: &ShopClient, work: Work) {
    while client.work(work).await.unwrap() != client.work(work).await.unwrap() {
        burst(client).await;
    }
}

/// Calls on each connection in turn, until one task has answered on all.
async fn until_one_task_serves(clients: &[ShopClient]) {
    loop {
        burst(&clients[0]).await;
        let mut tasks = HashSet::new();
        for client in clients {
            tasks.insert(client.work(Work::None).await.unwrap());
        }
        if tasks.len() == 1 {
            return;
        }
    }
}

async fn one_task_serves_many_quiet_connections(route: Route) {
    for workers in [0, 4] {
        let rig = Rig::start(route, workers).await;
        until_one_task_serves(&rig.clients(6).await).await;
    }
}

async fn calls_are_answered_beside_a_handler_that_blocks(route: Route) {
    let held = (2, Work::AskActorAndBlock);
    for (workers, blocking) in [(2, Work::Block), (1, Work::BlockInPlace), held] {
        let rig = Rig::start(route, workers).await;
        let clients = rig.clients(2).await;
        warm_up(&clients[0], Work::None).await;
        let beside = async {
            rig.floor.blocked.notified().await;
            for client in &clients {
                client.work(Work::None).await.unwrap();
            }
            rig.floor.unblock();
        };
        tokio::join!(clients[0].work(blocking), beside).0.unwrap();
    }
}

async fn calls_that_arrive_with_one_that_blocks_are_answered(route: Route) {
    let rig = Rig::start(route, 2).await;
    let test = async move {
        let client = &rig.clients(1).await[0];
        warm_up(client, Work::None).await;
        let quick = || join_all((0..4).map(|_| client.work(Work::None)));
        let (mut before, mut after) = (Box::pin(quick()), Box::pin(quick()));
        let mut blocking = Box::pin(client.work(Work::Block));
        let sent = std::future::poll_fn(|cx| {
            let before = before.as_mut().poll(cx).is_ready();
            assert!(blocking.as_mut().poll(cx).is_pending());
            std::task::Poll::Ready([before, after.as_mut().poll(cx).is_ready()])
        });
        for (done, calls) in sent.await.into_iter().zip([before, after]) {
            assert!(done || calls.await.iter().all(Result::is_ok));
        }
        rig.floor.unblock();
        blocking.await.unwrap();
    };
    let settings = Settings {
        workers: 0,
        ..Settings::default()
    };
    on_a_thread(move || settings.runtime().block_on(test)).await;
}

async fn a_backlog_on_one_connection_is_shared_between_workers(route: Route) {
    let rig = Rig::start(route, 2).await;
    let client = &rig.clients(1).await[0];
    warm_up(client, Work::None).await;
    while !rig.floor.overlapped.load(SeqCst) {
        let replies = join_all((0..64).map(|_| client.work(Work::Compute))).await;
        assert!(replies.iter().all(Result::is_ok));
    }
}

async fn a_handler_that_asks_an_actor_needs_no_task(route: Route) {
    for workers in [0, 2] {
        let rig = Rig::start(route, workers).await;
        warm_up(&rig.clients(1).await[0], Work::AskActor).await;
    }
}

/// The load invites splits and the naps retirements, but the test waits for neither.
async fn calls_run_once_while_their_connections_move_between_pollers(route: Route) {
    const CLIENTS: u32 = 16;
    const ROUNDS: u32 = 6;
    const CALLS: u32 = 64;
    let rig = Rig::start(route, 3).await;
    let clients = rig.clients(CLIENTS as usize).await;
    let numbers = AtomicU32::new(0);
    let keep_busy = async |(client, index): (&ShopClient, u32)| {
        for call in 0..CALLS {
            let work = match (call + index) % 32 {
                0 => Work::AskActor,
                _ => Work::Compute,
            };
            let number = numbers.fetch_add(1, SeqCst);
            assert_eq!(client.note(number, work).await.unwrap(), number);
            if call == CALLS / 2 && index == 0 {
                client.work(Work::Nap).await.unwrap();
            }
        }
    };
    for _ in 0..ROUNDS {
        burst(&clients[0]).await;
        join_all(clients.iter().zip(0..).map(keep_busy)).await;
    }
    let mut noted = std::mem::take(&mut *rig.floor.noted.lock().unwrap());
    noted.sort_unstable();
    assert!(noted.into_iter().eq(0..CLIENTS * ROUNDS * CALLS));

    // A task watches each queue that links share. RDMA has one of those for each worker.
    let watchers = match route {
        Route::Rdma => rig.runtime.metrics().num_workers(),
        Route::Ucx => 1,
        _ => 0,
    };
    // The server, the actor, a task for each connection, and the first poller.
    let most = 2 + clients.len() + 1 + watchers;
    let tasks = || rig.runtime.metrics().num_alive_tasks();
    println!(
        "{} tasks after the calls, of which {most} may stay",
        tasks()
    );
    until(async || tasks() <= most).await;
    drop(clients);
    until(async || tasks() == 2).await;
}

async fn a_runtime_that_is_driven_now_and_then_gets_its_replies(route: Route) {
    let rig = Rig::start(route, 2).await;
    let settings = Settings {
        workers: 0,
        ..Settings::default()
    };
    on_a_thread(move || {
        let runtime = settings.runtime();
        let clients = runtime.block_on(rig.clients(4));
        // The longer pauses outlast a lone caller's hold on its link, and a poller's on a member.
        for millis in [0, 2, 45, 60] {
            let pause = || std::thread::sleep(Duration::from_millis(millis));
            runtime.block_on(join_all(clients.iter().map(burst)));
            pause();
            runtime.block_on(async { clients[0].work(Work::Nap).await.unwrap() });
            pause();
        }
    })
    .await;
}

async fn pollers_end_with_their_last_connection(route: Route) {
    let rig = Rig::start(route, 2).await;
    Client::connect(&rig.address).await.ping().await;
    // The server and the actor remain.
    until(async || rig.runtime.metrics().num_alive_tasks() == 2).await;
}
