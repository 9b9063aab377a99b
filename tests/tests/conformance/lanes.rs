//! What is particular to UCX: its lanes, its settings, and its manners in the host program.

use std::ffi::c_int;
use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use procfs::net::TcpState;
use ringcall::{Code, Transport};
use ringcall_tests::process::{Process, Usage};
use ringcall_tests::role::{Role, Settings};
use rustix::process::{Pid, Signal, WaitOptions, getpid, waitpid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use crate::harness::{
    Client, KIB, Local, MIB, RIG, Route, assert_mentions, failure, isolated, on_a_thread, run,
    shell, ucx_lanes, until,
};
use crate::mock;

on!([ucx: Ucx] [
    a_plain_address_never_leads_to_ucx_or_starts_it,
    a_bad_setting_is_named,
    memory_is_registered_by_itself_whatever_the_environment_says,
    no_lane_leaves_atomics_to_a_nic_whatever_the_environment_says,
    a_forked_child_has_ucx_unless_its_parent_has_started_it,
    a_malformed_request_is_refused,
    only_the_hellos_token_admits_a_client,
    a_client_stops_joining_when_the_hellos_socket_ends,
    the_program_keeps_its_signals,
    the_programs_own_handlers_survive_the_start_of_ucx,
    an_inherited_ignored_signal_stays_ignored,
    rust_still_reports_a_stack_overflow,
    a_peer_that_stops_in_mid_transfer_costs_no_core_and_can_then_die,
]);

mod root {
    use super::*;

    on!([ucx: Ucx] [
        killed_processes_leave_no_shared_memory,
        a_loopback_connection_listens_nowhere_else,
        a_connection_listens_only_on_the_interface_of_its_hello,
        a_configuration_file_chooses_the_interface,
    ]);
}

/// A server on a plain address, which is started through `wrapper`.
async fn serve_all(route: Route, wrapper: &[&str]) -> Process {
    let (program, address) = ([wrapper, &[RIG]].concat(), format!("{}:0", route.host()));
    let server = Process::start(&program, Role::Server, &address, Settings::default());
    server.await.unwrap()
}

fn in_proc(process: &Process) -> procfs::process::Process {
    procfs::process::Process::new(process.pid().as_raw_pid()).unwrap()
}

async fn a_plain_address_never_leads_to_ucx_or_starts_it(route: Route) {
    let server = serve_all(route, &[]).await;
    let has_modules = |server: &Process| {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", in_proc(server).pid));
        maps.unwrap().contains("libuct_")
    };
    let plain = Client::connect(&server.greeting).await;
    assert_eq!(plain.transport(), Transport::SharedMemory);
    let named = crate::harness::connect(&format!("ucx://{}", server.greeting)).await;
    assert_mentions(
        failure(named, Code::Unavailable),
        &["server refused", "UCX"],
    );
    assert!(!has_modules(&server));

    let (server, _client) = route.pair().await;
    assert!(has_modules(&server.process));
    let refused = crate::harness::connect(&server.address.replace("ucx://", "")).await;
    assert_mentions(failure(refused, Code::Unavailable), &["UCX alone"]);
}

async fn a_bad_setting_is_named(route: Route) {
    let sound = route.remote(Settings::default()).await;
    for (setting, named) in [
        ("UCX_NET_DEVICES=absent0:1", "absent0:1"),
        ("UCX_TLS=pigeon", "pigeon"),
        ("UCX_RNDV_THRESH=plenty", "RNDV_THRESH"),
    ] {
        for level in ["warn", "error", "fatal"] {
            let level = format!("UCX_LOG_LEVEL={level}");
            let program = ["env", &level, "UCX_LOG_FILE=/dev/null", setting, RIG];
            let client =
                Process::start(&program, Role::Client, &sound.address, Settings::default());
            assert_mentions(client.await.unwrap_err(), &["UCX", named]);
        }

        let wrapper = ["env", setting];
        let server = route.remote_under(&wrapper, Settings::default()).await;
        let refused = crate::harness::connect(&server.address).await;
        let refused = failure(refused, Code::Unavailable);
        assert_mentions(refused, &["server refused", named]);
    }
}

/// Had the setting counted, verbs lanes would use one key for all memory, or not open at all on a
/// device that has no such key.
async fn memory_is_registered_by_itself_whatever_the_environment_says(route: Route) {
    let wrapper = ["env", "UCX_IB_REG_METHODS=odp"];
    let server = route.remote_under(&wrapper, Settings::default()).await;
    let client = Client::connect(&server.address).await;
    client.call_every_way(1, 100 * KIB).await;
}

async fn no_lane_leaves_atomics_to_a_nic_whatever_the_environment_says(route: Route) {
    if !isolated(&["UCX_ATOMIC_MODE=device"]).await {
        return;
    }
    let (_server, client) = route.pair().await;
    for (_, lane) in client.channel.peer().unwrap().details() {
        let is_nic = lane.starts_with("rc_") || lane.starts_with("dc_");
        assert!(!(is_nic && lane.contains(" amo")), "{lane}");
    }
}

/// Runs `part` in a forked child, where it must pass.
async fn in_a_child(part: impl Future<Output = ()> + Send + 'static) {
    unsafe extern "C" {
        fn fork() -> c_int;
        safe fn _exit(code: c_int) -> !;
    }
    // SAFETY: the test has the process to itself, and the child leaves its runtime alone.
    let child = match unsafe { fork() } {
        0 => _exit(std::thread::spawn(|| run(part)).join().is_err().into()),
        child => Pid::from_raw(child),
    };
    let ended = on_a_thread(move || waitpid(child, WaitOptions::empty())).await;
    assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
}

async fn a_forked_child_has_ucx_unless_its_parent_has_started_it(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let server = route.remote(Settings::default()).await;
    let address = server.address.clone();
    in_a_child(async move { Client::connect(&address).await.ping().await }).await;

    let parent = Client::connect(&server.address).await;
    let address = server.address.clone();
    in_a_child(async move {
        let refused = crate::harness::connect(&address).await;
        assert_mentions(failure(refused, Code::Unavailable), &["UCX", "fork"]);
    })
    .await;
    parent.call_every_way(1, 100 * KIB).await;
    Client::connect(&server.address).await.ping().await;
}

/// Reads one message of the hello, whole.
async fn message(socket: &mut TcpStream) -> Vec<u8> {
    let mut message = vec![0; 16];
    socket.read_exact(&mut message).await.unwrap();
    let len = u32::from_le_bytes(message[12..].try_into().unwrap());
    message.resize(16 + len as usize, 0);
    socket.read_exact(&mut message[16..]).await.unwrap();
    message
}

async fn a_malformed_request_is_refused(route: Route) {
    let (server, client) = route.pair().await;
    let place = server.address.replace("ucx://", "");
    let mut socket = TcpStream::connect(place).await.unwrap();
    let proposal = mock::hello(mock::VERSION, &mock::terms(Some("ucx")));
    socket.write_all(&proposal).await.unwrap();
    let answer = message(&mut socket).await;
    assert_mentions(String::from_utf8_lossy(&answer), &["version 2 of the UCX"]);
    client.ping().await;
}

async fn only_the_hellos_token_admits_a_client(route: Route) {
    let server = route.remote(Settings::default()).await;
    let relay = TcpListener::bind(format!("{}:0", route.host())).await;
    let relay = relay.unwrap();
    let address = format!("ucx://{}", relay.local_addr().unwrap());
    let pass_on = async |change: u8| {
        let mut near = relay.accept().await.unwrap().0;
        let far = TcpStream::connect(server.address.replace("ucx://", "")).await;
        let mut far = far.unwrap();
        far.write_all(&message(&mut near).await).await.unwrap();
        let mut answer = message(&mut far).await;
        // The answer ends with the token, the length of the worker's address, and that address.
        let is_length = |at: &usize| {
            let rest = (answer.len() - at - 4) as u32;
            answer[*at..].starts_with(&rest.to_le_bytes())
        };
        let length = (16..answer.len() - 4).find(is_length).unwrap();
        answer[length - 1] ^= change;
        near.write_all(&answer).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
    };

    let began = std::time::Instant::now();
    let (honest, ()) = tokio::join!(Client::connect(&address), pass_on(0));
    let patience = Duration::from_secs(1) + 2 * began.elapsed();
    let forger = Settings::default()
        .channel(&address)
        .hello_timeout(patience);
    let (refused, ()) = tokio::join!(forger.connect(), pass_on(1));
    assert!(!failure(refused, Code::Unavailable).may_have_run());
    honest.ping().await;
}

async fn a_client_stops_joining_when_the_hellos_socket_ends(route: Route) {
    let server = route.remote(Settings::default()).await;
    let relay = TcpListener::bind(format!("{}:0", route.host())).await;
    let relay = relay.unwrap();
    let address = format!("ucx://{}", relay.local_addr().unwrap());
    let answer_and_close = async {
        let mut near = relay.accept().await.unwrap().0;
        let far = TcpStream::connect(server.address.replace("ucx://", "")).await;
        let mut far = far.unwrap();
        far.write_all(&message(&mut near).await).await.unwrap();
        let answer = message(&mut far).await;
        server.process.stop();
        near.write_all(&answer).await.unwrap();
    };
    let (refused, ()) = tokio::join!(crate::harness::connect(&address), answer_and_close);
    let refused = failure(refused, Code::Unavailable);
    assert_mentions(refused, &["closed the connection during the hello"]);
}

async fn the_program_keeps_its_signals(route: Route) {
    let catches = |process: &Process| {
        let caught = in_proc(process).status().unwrap().sigcgt;
        [Signal::HUP, Signal::ILL, Signal::FPE].map(|one| caught >> (one.as_raw() - 1) & 1 == 1)
    };
    let (server, client) = route.pair().await;
    client.ping().await;
    assert_eq!(catches(&server.process), [false; 3]);

    let asking = serve_all(route, &["env", "UCX_HANDLE_ERRORS=bt"]).await;
    assert_eq!(catches(&asking), [false, true, true]);
    let asking = serve_all(route, &["env", "UCX_DEBUG_SIGNO=SIGHUP"]).await;
    assert_eq!(catches(&asking), [true, false, false]);
}

async fn the_programs_own_handlers_survive_the_start_of_ucx(route: Route) {
    static CAUGHT: AtomicI32 = AtomicI32::new(0);
    extern "C" fn catch(number: c_int) {
        CAUGHT.store(number, Ordering::SeqCst);
    }
    unsafe extern "C" {
        fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
        safe fn raise(number: c_int) -> c_int;
    }

    if !isolated(&[]).await {
        return;
    }
    let numbers = [Signal::HUP, Signal::ILL, Signal::FPE, Signal::SEGV].map(Signal::as_raw);
    for number in numbers {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(number, catch) };
    }
    let (_server, client) = route.pair().await;
    client.ping().await;
    for number in numbers {
        raise(number);
        assert_eq!(CAUGHT.load(Ordering::SeqCst), number);
    }
}

async fn an_inherited_ignored_signal_stays_ignored(route: Route) {
    let server = route.remote_under(&["nohup"], Settings::default()).await;
    Client::connect(&server.address).await.ping().await;
    let ignored = in_proc(&server.process).status().unwrap().sigign;
    assert_eq!(ignored >> (Signal::HUP.as_raw() - 1) & 1, 1);
}

async fn rust_still_reports_a_stack_overflow(route: Route) {
    fn descend(depth: u64) -> u64 {
        let frame = std::hint::black_box([depth; 64]);
        if depth == 0 {
            0
        } else {
            descend(depth - 1) + frame[1]
        }
    }

    let Some(copy) = ringcall_test_support::rerun(&["prlimit", "--core=0"]) else {
        let server = route.local(|server| server).await;
        Client::connect(&server.address).await.ping().await;
        descend(u64::MAX);
        return;
    };
    let output = Command::from(copy).output().await.unwrap();
    assert_eq!(output.status.signal(), Some(Signal::ABORT.as_raw()));
    let said = String::from_utf8_lossy(&output.stderr);
    assert_mentions(said, &["has overflowed its stack"]);
}

async fn a_peer_that_stops_in_mid_transfer_costs_no_core_and_can_then_die(route: Route) {
    const WINDOW: Duration = Duration::from_millis(500);
    if !isolated(&[]).await {
        return;
    }
    for round in 0..if route.is_emulated() { 1 } else { 6 } {
        let (mut server, client) = route.pair().await;
        let blob = ringcall_tests::mirror::Blob::new(1, 8 * MIB);
        let mirror = client.mirror.clone();
        let calls = tokio::spawn(async move {
            loop {
                if let Err(status) = mirror.echo(blob.clone()).await {
                    return status;
                }
            }
        });
        until(async || client.channel.counters().calls > 1 + round).await;
        server.process.stop();
        until(async || {
            let before = Usage::of(getpid()).cpu;
            tokio::time::sleep(WINDOW).await;
            Usage::of(getpid()).cpu - before < WINDOW / 10
        })
        .await;
        server.process.kill().await;
        assert_eq!(calls.await.unwrap().code(), Code::Unavailable);
        until(async || client.channel.pool().in_use() == 0).await;
    }
}

async fn killed_processes_leave_no_shared_memory(route: Route) {
    if !isolated(&["unshare", "--ipc", "--mount"]).await {
        return;
    }
    shell("mount -t tmpfs own /dev/shm");
    let segments = || {
        let table = std::fs::read_to_string("/proc/sysvipc/shm").unwrap();
        table.lines().skip(1).count() + std::fs::read_dir("/dev/shm").unwrap().count()
    };
    let mut server = route.remote(Settings::default()).await;
    let client = Process::start(&[RIG], Role::Client, &server.address, Settings::default());
    let mut client = client.await.unwrap();
    assert!(segments() > 0 || ucx_lanes() != "shm");
    // Neither gets to clean up after the other.
    server.process.stop();
    client.kill().await;
    server.process.kill().await;
    assert_eq!(segments(), 0);
}

const NEAR: &str = "192.0.2.1";
const FAR: &str = "198.51.100.1";

/// Like [`isolated`], on a host with two interfaces beside `lo`, and no choice made between them.
async fn isolated_with_interfaces() -> bool {
    let unset =
        "env -u UCX_NET_DEVICES UCX_TLS=tcp RINGCALL_TEST_UCX_LANES=tcp unshare --net --mount";
    if !isolated(&unset.split(' ').collect::<Vec<_>>()).await {
        return false;
    }
    // UCX finds its devices in /sys.
    shell(&format!(
        "mount -t sysfs own /sys; ip link set lo up; ip link add near type veth peer name far
         ip address add {NEAR}/24 dev near; ip address add {FAR}/24 dev far
         ip link set near up; ip link set far up"
    ));
    let is_up = |name| {
        let state = std::fs::read_to_string(format!("/sys/class/net/{name}/operstate"));
        state.unwrap().trim() == "up"
    };
    until(async || is_up("near") && is_up("far")).await;
    true
}

/// The address of each listening socket on the host, in order.
fn listening() -> Vec<String> {
    let sockets = [procfs::net::tcp().unwrap(), procfs::net::tcp6().unwrap()].concat();
    let listening = sockets.iter().filter(|one| one.state == TcpState::Listen);
    let mut addresses: Vec<_> = listening.map(|one| one.local_address.ip()).collect();
    addresses.sort();
    addresses.iter().map(IpAddr::to_string).collect()
}

async fn a_loopback_connection_listens_nowhere_else(route: Route) {
    if !isolated_with_interfaces().await {
        return;
    }
    let (_server, client) = route.pair().await;
    client.call_every_way(2, 100 * KIB).await;
    // The server's port, and a worker at each end.
    assert_eq!(listening(), ["127.0.0.1"; 3]);
}

async fn a_connection_listens_only_on_the_interface_of_its_hello(_: Route) {
    if !isolated_with_interfaces().await {
        return;
    }
    let mut kept = Vec::new();
    for ip in [NEAR, FAR] {
        let server = Local::bind(&format!("ucx://{ip}:0"), |server| server).await;
        let client = Client::connect(&server.address).await;
        client.call_every_way(2, 100 * KIB).await;
        kept.push((server, client));
    }
    assert_eq!(listening(), [[NEAR; 3], [FAR; 3]].concat());
}

async fn a_configuration_file_chooses_the_interface(_: Route) {
    if !isolated_with_interfaces().await {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("ucx.conf"), "UCX_NET_DEVICES=far\n").unwrap();
    let setting = format!("UCX_CONFIG_DIR={}", folder.path().display());
    let (program, address) = (["env", &setting, RIG], format!("ucx://{NEAR}:0"));
    let server = Process::start(&program, Role::Server, &address, Settings::default());
    let server = server.await.unwrap();
    let client = Process::start(
        &program,
        Role::Client,
        &server.greeting,
        Settings::default(),
    );
    let _client = client.await.unwrap();
    assert_eq!(listening(), [NEAR, FAR, FAR]);
}
