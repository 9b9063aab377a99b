//! Runs a test over each transport, and gives it servers and clients.

use std::fmt::Debug;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use ringcall::{Channel, Code, ServerBuilder, Status, Transport};
use ringcall_test_support::{assert_passed, rerun};
use ringcall_tests::journal::Journal;
use ringcall_tests::mirror::{Blob, MirrorClient, Order};
use ringcall_tests::probe::ProbeClient;
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// Makes a module for each of the routes, with a test for each `async fn(Route)`. A file with
/// several such lists gives each later one the name of a module to stand in.
macro_rules! on {
    ($group:ident $routes:tt $tests:tt) => {
        mod $group {
            use super::*;
            on!($routes $tests);
        }
    };
    ([$($(#[$cfg:meta])* $module:ident: $route:ident),*] $tests:tt) => {
        $($(#[$cfg])* mod $module { on!(@tests $route $tests); })*
    };
    (@tests Tls [$($test:ident),* $(,)?]) => {
        $(#[test]
        fn $test() {
            crate::tls::suite::run(super::$test(crate::harness::Route::Tcp));
        })*
    };
    (@tests $route:ident [$($test:ident),* $(,)?]) => {
        $(#[test]
        fn $test() {
            crate::harness::run(super::$test(crate::harness::Route::$route));
        })*
    };
}

/// For tests whose result a transport can change: set-up, waking, sizes, buffers, a peer's death.
macro_rules! on_every_transport {
    ($($tests:tt)*) => {
        on!([
            shm: Shm,
            socket_file: SocketFile,
            tcp: Tcp,
            #[cfg(feature = "tls")]
            tls: Tls,
            #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
            rdma: Rdma,
            #[cfg(feature = "ucx")]
            ucx: Ucx
        ] [$($tests)*]);
    };
}

/// For tests of what lies above the transports. They run on one that carries packets and one that
/// carries a stream. The other routes stand in `full`, which only `scripts/test full` runs.
macro_rules! on_any_transport {
    ($($tests:tt)*) => {
        mod any {
            use super::*;
            on!([shm: Shm, tcp: Tcp] [$($tests)*]);
            on!(full [
                socket_file: SocketFile,
                #[cfg(feature = "tls")]
                tls: Tls,
                #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
                rdma: Rdma,
                #[cfg(feature = "ucx")]
                ucx: Ucx
            ] [$($tests)*]);
        }
    };
}

pub(crate) const RIG: &str = env!("CARGO_BIN_EXE_rig");
pub(crate) const NOBODY: u32 = 65534;
pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Longer than any test lives.
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

/// Runs a test on a multi-thread runtime, and fails it if it hangs.
pub(crate) fn run(test: impl Future<Output = ()>) {
    const PATIENCE: Duration = Duration::from_secs(150);
    let runtime = Settings::default().runtime();
    let outcome = runtime.block_on(async { tokio::time::timeout(PATIENCE, test).await });
    if outcome.is_err() {
        runtime.shutdown_background();
        panic!("the test did not end within {PATIENCE:?}");
    }
}

/// Runs a part of a test on a thread of its own, where it may block or start a runtime.
pub(crate) async fn on_a_thread<T: Send + 'static>(part: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, outcome) = oneshot::channel();
    std::thread::spawn(|| done.send(part()).is_ok());
    outcome.await.expect("the thread panicked")
}

/// Runs the calling test again in a process of its own, under `wrapper` (such as `unshare --net`).
/// The copy gets true and goes on. The original gets false once the copy has passed.
pub(crate) async fn isolated(wrapper: &[&str]) -> bool {
    let Some(copy) = rerun(wrapper) else {
        // One huge page under a stack or the heap would look like a leak. Children inherit this.
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        return true;
    };
    let output = Command::from(copy).kill_on_drop(true).output().await;
    assert_passed(&output.unwrap());
    false
}

/// Runs a line of shell, which must succeed.
pub(crate) fn shell(line: &str) {
    let status = std::process::Command::new("sh")
        .args(["-ec", line])
        .status();
    assert!(status.unwrap().success(), "`{line}` failed");
}

/// Waits for something that gives no event, such as a count in `/proc`.
pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The status of a call that must have failed with `code`.
#[track_caller]
pub(crate) fn failure<T>(outcome: Result<T, Status>, code: Code) -> Status {
    let Err(status) = outcome else {
        panic!("expected {code}, but the call succeeded");
    };
    assert_eq!(status.code(), code, "{status:?}");
    status
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl Debug, words: &[&str]) {
    let text = format!("{text:?}");
    for word in words {
        let found = text.to_lowercase().contains(&word.to_lowercase());
        assert!(found, "{text} does not mention {word:?}");
    }
}

/// Connects with the tests' own settings.
pub(crate) async fn connect(address: &str) -> Result<Channel, Status> {
    Settings::default().channel(address).connect().await
}

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs {name}; see scripts/test"))
}

/// The lanes that the `UCX_*` variables are meant to choose: `shm`, `tcp` or `verbs`.
pub(crate) fn ucx_lanes() -> String {
    std::env::var("RINGCALL_TEST_UCX_LANES").unwrap_or("shm".into())
}

fn assert_intended_lanes(details: &[(&str, String)]) {
    let intended: &[&str] = match &*ucx_lanes() {
        "shm" => &["posix/", "sysv/"],
        "tcp" => &["tcp/"],
        "verbs" => &["rc_"],
        other => panic!("there are no lanes named {other}"),
    };
    let is_intended = |lane: &str| intended.iter().any(|name| lane.starts_with(name));
    assert!(
        !details.is_empty() && details.iter().all(|(_, lane)| is_intended(lane)),
        "{details:?}"
    );
}

/// A way for a client to reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Shm,
    SocketFile,
    Tcp,
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    Rdma,
    #[cfg_attr(not(feature = "ucx"), allow(dead_code))]
    Ucx,
}

impl Route {
    pub(crate) fn transport(self) -> Transport {
        match self {
            Self::Shm | Self::SocketFile => Transport::SharedMemory,
            Self::Tcp => Transport::Tcp,
            Self::Rdma => Transport::Rdma,
            Self::Ucx => Transport::Ucx,
        }
    }

    /// Whether it needs an RDMA device, which is usually the guest's.
    pub(crate) fn is_emulated(self) -> bool {
        self == Self::Rdma || (self == Self::Ucx && ucx_lanes() == "verbs")
    }

    pub(crate) fn host(self) -> String {
        match self {
            _ if self.is_emulated() => variable("RINGCALL_TEST_RDMA_ADDR"),
            _ => "127.0.0.1".into(),
        }
    }

    /// An address to bind, and the folder that must outlive it.
    pub(crate) fn fresh_address(self) -> (String, TempDir) {
        let folder = TempDir::new().unwrap();
        let address = match self {
            Self::SocketFile => format!("shm://{}/test.sock", folder.path().display()),
            _ => format!("{}://{}:0", self.transport().scheme(), self.host()),
        };
        (address, folder)
    }

    /// A server in another process, and a client of it.
    pub(crate) async fn pair(self) -> (Remote, Client) {
        self.pair_with(Settings::default(), Settings::default())
            .await
    }

    pub(crate) async fn pair_with(self, server: Settings, client: Settings) -> (Remote, Client) {
        let server = self.remote(server).await;
        let client = Client::connect_with(&server.address, client).await;
        assert_eq!(client.transport(), self.transport());
        if self == Self::Ucx {
            assert_intended_lanes(client.channel.peer().unwrap().details());
        }
        (server, client)
    }

    /// A server in another process.
    pub(crate) async fn remote(self, settings: Settings) -> Remote {
        self.remote_under(&[], settings).await
    }

    /// A server in another process, which is started through `wrapper`.
    pub(crate) async fn remote_under(self, wrapper: &[&str], settings: Settings) -> Remote {
        let (address, folder) = self.fresh_address();
        // The server may be another user.
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let program = [wrapper, &[RIG]].concat();
        let process = Process::start(&program, Role::Server, &address, settings);
        let process = process.await.unwrap();
        Remote {
            address: process.greeting.clone(),
            process,
            settings,
            _folder: folder,
        }
    }

    /// A server on the caller's runtime.
    pub(crate) async fn local(self, adjust: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Local {
        let (address, folder) = self.fresh_address();
        Local {
            _folder: Some(folder),
            ..Local::bind(&address, adjust).await
        }
    }
}

/// A server in another process.
pub(crate) struct Remote {
    pub(crate) address: String,
    pub(crate) process: Process,
    settings: Settings,
    _folder: TempDir,
}

impl Remote {
    /// Starts another process on the same address, after the first was killed.
    pub(crate) async fn restart(&mut self) {
        let process = Process::start(&[RIG], Role::Server, &self.address, self.settings);
        self.process = process.await.unwrap();
    }
}

/// A server in this process. It shuts down when `shutdown` fires or is dropped.
pub(crate) struct Local {
    pub(crate) address: String,
    pub(crate) journal: Journal,
    pub(crate) shutdown: oneshot::Sender<()>,
    pub(crate) serving: JoinHandle<Result<(), Status>>,
    _folder: Option<TempDir>,
}

impl Local {
    pub(crate) async fn bind(
        address: &str,
        adjust: impl FnOnce(ServerBuilder) -> ServerBuilder,
    ) -> Self {
        let journal = Journal::default();
        let builder = adjust(Settings::default().server(&journal));
        let server = builder.bind(address).await.unwrap();
        let (shutdown, signal) = oneshot::channel();
        Self {
            address: server.local_addr().to_string(),
            journal,
            shutdown,
            serving: tokio::spawn(server.serve_with_shutdown(async { _ = signal.await })),
            _folder: None,
        }
    }
}

/// Both stubs, on one channel.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) channel: Channel,
    pub(crate) mirror: MirrorClient,
    pub(crate) probe: ProbeClient,
}

impl From<Channel> for Client {
    fn from(channel: Channel) -> Self {
        Self {
            mirror: channel.clone().into(),
            probe: channel.clone().into(),
            channel,
        }
    }
}

impl Client {
    pub(crate) async fn connect(address: &str) -> Self {
        Self::connect_with(address, Settings::default()).await
    }

    pub(crate) async fn connect_with(address: &str, settings: Settings) -> Self {
        settings.channel(address).connect().await.unwrap().into()
    }

    pub(crate) fn transport(&self) -> Transport {
        self.channel.peer().expect("it is connected").transport()
    }

    /// Echoes a blob, and checks the reply.
    pub(crate) async fn echo(&self, id: u64, size: usize) -> Result<(), Status> {
        let reply = self.mirror.echo(Blob::new(id, size)).await?;
        reply.get_ref().check(id, size)
    }

    pub(crate) async fn ping(&self) {
        self.echo(1, 32).await.unwrap();
    }

    /// Makes one call of each kind, and checks the replies.
    pub(crate) async fn call_every_way(&self, count: u64, size: usize) {
        let order = Order::new(count, size);
        self.echo(count, size).await.unwrap();
        let tally = self.mirror.absorb(order.blobs()).await.unwrap();
        assert_eq!(tally.into_inner(), order.tally());
        let mut produced = self.mirror.produce(order.clone()).await.unwrap();
        order.check(produced.get_mut()).await.unwrap();
        let mut reflected = self.mirror.reflect(order.blobs()).await.unwrap();
        order.check(reflected.get_mut()).await.unwrap();
    }

    /// Starts a `hold` in a task.
    pub(crate) fn spawn_hold(&self, tag: &'static str) -> JoinHandle<Result<(), Status>> {
        let probe = self.probe.clone();
        tokio::spawn(async move { probe.hold(tag).await })
    }

    /// Starts a `hold` in a task, and waits until its handler runs.
    pub(crate) async fn start_hold(&self, tag: &'static str) -> JoinHandle<Result<(), Status>> {
        let held = self.spawn_hold(tag);
        self.wait_for(&format!("{tag} started")).await;
        held
    }

    pub(crate) async fn wait_for(&self, event: &str) {
        self.probe.wait_for(event, 1).await.unwrap();
    }

    pub(crate) async fn count(&self, event: &str) -> u64 {
        self.probe.count(event).await.unwrap()
    }

    /// Calls until the channel has a connection again.
    pub(crate) async fn recover(&self) {
        until(async || match self.echo(1, 32).await {
            Ok(()) => true,
            Err(status) if status.code() == Code::Unavailable => false,
            Err(status) => panic!("{status:?}"),
        })
        .await;
    }

    /// Fails unless the channel works, and is still on the connection that `held` was started on.
    pub(crate) async fn finish_hold(&self, tag: &str, held: JoinHandle<Result<(), Status>>) {
        self.probe.record(&format!("{tag} released")).await.unwrap();
        held.await.unwrap().unwrap();
    }
}

/// An order for more blobs than anyone can read, which the journal counts under `tag`.
pub(crate) fn endless(tag: &str, size: usize) -> Order {
    Order {
        tag: tag.into(),
        ..Order::new(u64::MAX, size)
    }
}
