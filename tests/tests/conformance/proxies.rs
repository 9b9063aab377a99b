//! Clients that reach their server through something else.

use ringcall::{Code, Transport};
use ringcall_tests::role::Settings;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::harness::{Client, KIB, Local, Route, assert_mentions, connect, failure};

on!([tcp: Tcp, #[cfg(feature = "tls")] tls: Tls] [
    a_bare_address_keeps_its_calls_in_a_proxy,
    a_named_transport_may_leave_a_proxy,
    a_bare_address_is_an_error_behind_a_proxy_if_the_server_has_no_tcp,
]);

#[cfg(feature = "tls")]
on!(identity [tls: Tls] [a_socket_file_under_tls_must_be_the_servers_own]);

async fn forward(
    mut near: impl AsyncRead + AsyncWrite + Unpin,
    mut far: impl AsyncRead + AsyncWrite + Unpin,
) {
    let _ = copy_bidirectional(&mut near, &mut far).await;
}

/// The address of a proxy that passes one connection on to `server`, and its task.
async fn proxy(server: &str) -> (String, JoinHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = server.rsplit('/').next().unwrap().to_owned();
    let task = tokio::spawn(async move {
        let (near, _) = listener.accept().await.unwrap();
        forward(near, TcpStream::connect(server).await.unwrap()).await;
    });
    (address, task)
}

async fn a_bare_address_keeps_its_calls_in_a_proxy(_: Route) {
    let server = Local::bind("127.0.0.1:0", |server| server).await;
    let (address, proxy) = proxy(&server.address).await;
    let client = Client::connect(&address).await;
    let peer = client.channel.peer().unwrap();
    assert_eq!(peer.transport(), Transport::Tcp);
    assert_mentions(&peer.passed_over()[0], &["SharedMemory", "proxy"]);
    client.call_every_way(2, KIB).await;

    let held = client.start_hold("held").await;
    proxy.abort();
    failure(held.await.unwrap(), Code::Unavailable);
}

async fn a_named_transport_may_leave_a_proxy(_: Route) {
    let server = Local::bind("127.0.0.1:0", |server| server).await;
    let (address, proxy) = proxy(&server.address).await;
    let client = Client::connect(&format!("shm://{address}")).await;
    assert_eq!(client.transport(), Transport::SharedMemory);
    proxy.await.unwrap();
    client.call_every_way(2, KIB).await;
}

async fn a_bare_address_is_an_error_behind_a_proxy_if_the_server_has_no_tcp(_: Route) {
    let server = Route::Shm.remote(Settings::default()).await;
    let (address, _proxy) = proxy(&server.address).await;
    let refused = failure(connect(&address).await, Code::Unavailable);
    assert_mentions(refused, &["proxy", "shm://"]);
}

#[cfg(feature = "tls")]
async fn a_socket_file_under_tls_must_be_the_servers_own(_: Route) {
    use tokio::net::{UnixListener, UnixStream};

    let server = Route::SocketFile.remote(Settings::default()).await;
    Client::connect(&server.address).await.ping().await;

    let (address, _folder) = Route::SocketFile.fresh_address();
    let path = |address: &str| address.replace("shm://", "");
    let listener = UnixListener::bind(path(&address)).unwrap();
    let far = UnixStream::connect(path(&server.address)).await.unwrap();
    tokio::spawn(async move { forward(listener.accept().await.unwrap().0, far).await });
    let refused = failure(connect(&address).await, Code::Unavailable);
    assert_mentions(refused, &["another process"]);
}
