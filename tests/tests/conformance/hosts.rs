//! Awkward hosts. Each `root` test makes namespaces of its own, and changes nothing outside them.

use std::os::unix::fs::PermissionsExt;

use ringcall::{Channel, Code, Server, Transport};
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};
use rustix::process::{Resource, Rlimit, prlimit};

use crate::harness::{
    Client, HOUR, KIB, Local, MIB, NOBODY, RIG, Route, assert_mentions, failure, isolated, shell,
};
use crate::keepalive::watchful;

on!([shm: Shm, socket_file: SocketFile] [no_memory_for_a_segment_is_an_error]);
on!(path [socket_file: SocketFile] [a_file_that_is_no_socket_is_not_replaced]);

mod root {
    use super::*;

    on!(memory [shm: Shm, socket_file: SocketFile] [a_full_dev_shm_does_not_matter]);
    on!(names [shm: Shm, tcp: Tcp] [
        a_name_is_resolved_again_when_its_server_moves,
        a_silent_address_does_not_hide_a_names_others,
    ]);
    on!(network [tcp: Tcp] [
        a_dead_link_fails_pending_calls_and_the_client_recovers,
        rdma_that_is_not_there_is_an_error_and_never_tcp,
    ]);
    #[cfg(feature = "ucx")]
    on!(lanes [ucx: Ucx] [a_dead_link_fails_pending_calls_and_the_client_recovers]);
    on!(users [socket_file: SocketFile] [
        a_socket_file_joins_other_namespaces_and_users,
        a_socket_file_admits_the_users_that_its_server_allows,
    ]);
    on_any_transport!(deadlines_ignore_a_difference_of_clocks);
}

async fn no_memory_for_a_segment_is_an_error(route: Route) {
    let (server, first) = route.pair().await;
    first.call_every_way(2, 32).await;
    let pid = server.process.pid();
    let status = procfs::process::Process::new(pid.as_raw_pid()).and_then(|p| p.status());
    let mapped = status.unwrap().vmsize.unwrap() << 10;
    let limit_to = |current| {
        let maximum = None;
        prlimit(Some(pid), Resource::As, Rlimit { current, maximum }).unwrap()
    };

    limit_to(Some(mapped + 64 * KIB as u64));
    let refused = Channel::connect(&server.address).await.unwrap_err();
    assert_mentions(&refused, &["memory"]);
    assert!(!refused.may_have_run());
    limit_to(None);
    first.ping().await;
    Client::connect(&server.address).await.ping().await;
}

async fn a_file_that_is_no_socket_is_not_replaced(route: Route) {
    let (address, _folder) = route.fresh_address();
    let path = address.strip_prefix("shm://").unwrap();
    std::fs::write(path, "precious").unwrap();
    let refused = Server::builder().bind(&address).await.err().unwrap();
    assert_mentions(refused, &[path]);
    assert_eq!(std::fs::read_to_string(path).unwrap(), "precious");
}

async fn a_full_dev_shm_does_not_matter(route: Route) {
    if !isolated(&["unshare", "--mount"]).await {
        return;
    }
    shell("mount -t tmpfs -o size=4k small /dev/shm; head -c 4096 /dev/zero >/dev/shm/full");
    let (_server, client) = route.pair().await;
    client.call_every_way(4, MIB).await;
}

/// As [`isolated`], with only loopback. The copy gets the file that stands for `/etc/hosts`.
async fn with_own_names() -> Option<tempfile::NamedTempFile> {
    if !isolated(&["RESOLV_MULTI=on", "unshare", "--mount", "--net"]).await {
        return None;
    }
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let path = hosts.path();
    shell(&format!(
        "ip link set lo up; mount --bind {path:?} /etc/hosts"
    ));
    Some(hosts)
}

async fn a_silent_address_does_not_hide_a_names_others(route: Route) {
    let Some(hosts) = with_own_names().await else {
        return;
    };
    std::fs::write(&hosts, "127.0.0.2 store.test\n127.0.0.3 store.test\n").unwrap();
    let scheme = route.transport().scheme();
    // The resolver chooses the order, so each address is the silent one in turn.
    for (port, silent, live) in [(7000, 2, 3), (7001, 3, 2)] {
        let _silent = std::net::TcpListener::bind(format!("127.0.0.{silent}:{port}")).unwrap();
        let live = format!("127.0.0.{live}:{port}");
        let _server = crate::harness::Local::bind(&live, |server| server).await;
        let client = Client::connect(&format!("{scheme}://store.test:{port}")).await;
        let reached = client.channel.peer().unwrap().remote_addr().unwrap();
        assert_eq!(reached.to_string(), live);
        client.ping().await;
    }
}

async fn a_name_is_resolved_again_when_its_server_moves(route: Route) {
    let Some(hosts) = with_own_names().await else {
        return;
    };

    let scheme = route.transport().scheme();
    let name = format!("{scheme}://store.test:7000");
    let client = Client::from(Settings::default().channel(&name).lazy());
    for ip in ["127.0.0.2", "127.0.0.3"] {
        let address = format!("{scheme}://{ip}:7000");
        let server = Process::start(&[RIG], Role::Server, &address, Settings::default());
        let mut server = server.await.unwrap();
        std::fs::write(&hosts, format!("{ip} store.test\n")).unwrap();
        client.recover().await;
        let reached = client.channel.peer().unwrap().remote_addr().unwrap();
        assert_eq!(reached.ip().to_string(), ip);
        server.kill().await;
    }
}

async fn a_dead_link_fails_pending_calls_and_the_client_recovers(route: Route) {
    let host = ["unshare", "--net", "--mount"];
    if !isolated(&[&["env", "UCX_TLS=tcp", "UCX_NET_DEVICES=near"], &host[..]].concat()).await {
        return;
    }
    // Two hosts joined by a veth pair. The server's has no other interface.
    let program = [&["env", "UCX_NET_DEVICES=far"], &host[..], &[RIG]].concat();
    let scheme = if route == Route::Ucx { "ucx://" } else { "" };
    let everywhere = format!("{scheme}0.0.0.0:7000");
    let server = Process::start(&program, Role::Server, &everywhere, watchful());
    let server = server.await.unwrap();
    let pid = server.pid().as_raw_pid();
    let there = |line| shell(&format!("nsenter --net --target {pid} ip {line}"));
    shell(&format!(
        "ip link add near type veth peer name far netns {pid}"
    ));
    shell("ip address add 192.0.2.1/24 dev near; ip link set near up");
    there("address add 192.0.2.2/24 dev far");
    there("link set far up");

    let address = format!("{scheme}192.0.2.2:7000");
    if route == Route::Ucx {
        // UCX finds its devices in /sys.
        let mount = "mount -t sysfs own /sys";
        shell(&format!(
            "{mount}; nsenter --net --mount --root --target {pid} {mount}"
        ));
    }
    let client = Client::from(watchful().channel(&address).lazy());
    client.recover().await;
    let peer = client.channel.peer().unwrap();
    assert_eq!(peer.transport(), route.transport());
    if route == Route::Tcp {
        assert_eq!(peer.passed_over()[0].0, Transport::SharedMemory);
    }

    let pending = client.start_hold("pending").await;
    there("link set far down");
    assert!(failure(pending.await.unwrap(), Code::Unavailable).may_have_run());
    there("link set far up");
    client.recover().await;
    client.wait_for("pending dropped").await;
    assert_eq!(client.count("pending started").await, 1);
}

async fn rdma_that_is_not_there_is_an_error_and_never_tcp(route: Route) {
    if !isolated(&["unshare", "--mount"]).await {
        return;
    }
    shell("[ ! -d /dev/infiniband ] || mount -t tmpfs nothing /dev/infiniband");
    let server = Local::bind(&format!("{}:0", route.host()), |server| server).await;
    let outcome = Channel::connect(format!("rdma://{}", server.address)).await;
    let built = cfg!(any(feature = "rdma", feature = "rdma-dlopen"));
    let cause = if built { "device" } else { "feature" };
    assert_mentions(failure(outcome, Code::Unavailable), &["RDMA", cause]);
}

fn nobody() -> Settings {
    Settings {
        user: Some(NOBODY),
        ..Settings::default()
    }
}

async fn a_socket_file_joins_other_namespaces_and_users(route: Route) {
    let container = ["unshare", "--pid", "--ipc", "--net", "--kill-child"];
    let server = route.remote_under(&container, nobody()).await;
    let client = Client::connect(&server.address).await;
    client.call_every_way(4, MIB).await;
    let caller = client.probe.caller().await.unwrap();
    assert_eq!((caller.uid, caller.pid), (Some(0), None));
    let peer = client.channel.peer().unwrap();
    assert_eq!(peer.process().unwrap().uid, NOBODY);
}

async fn a_socket_file_admits_the_users_that_its_server_allows(route: Route) {
    let (address, folder) = route.fresh_address();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    let stranger = || Process::start(&[RIG], Role::Client, &address, nobody());

    let private = Local::bind(&address, |server| server).await;
    assert_mentions(stranger().await.unwrap_err(), &["permission denied"]);
    drop(private.shutdown);
    private.serving.await.unwrap().unwrap();

    let open = Local::bind(&address, |server| server.socket_file_mode(0o666)).await;
    let _client = stranger().await.unwrap();
    open.journal.wait_for("unary started", 1).await;
}

async fn deadlines_ignore_a_difference_of_clocks(route: Route) {
    let a_year_ahead = ["unshare", "--time", "--monotonic=31536000", "--kill-child"];
    let server = route.remote_under(&a_year_ahead, Settings::default()).await;
    let client = Client::connect(&server.address).await;
    let caller = client.probe.caller().timeout(HOUR).await.unwrap();
    let left = caller.time_left.unwrap();
    assert!(HOUR / 2 < left && left <= HOUR, "{left:?}");
}
