//! Who gets in under TLS, what the others are told, and what crosses the network.

pub(crate) mod suite;

use std::sync::Arc;
use std::time::Duration;

use ringcall::{
    Body, Bytes, Certificate, Channel, ClientTlsConfig, Code, Identity, Method, Request, Response,
    Routes, Server, ServerBuilder, ServerTlsConfig, Service, Shape, Status, Transport,
};
use ringcall_tests::role::Settings;
use ringcall_tests::tls::{Authority, NAME};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Client, KIB, Local, Route, assert_mentions, failure, isolated, shell, until};

on!([
    shm: Shm,
    socket_file: SocketFile,
    tcp: Tcp,
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma,
    #[cfg(feature = "ucx")]
    ucx: Ucx
] [each_side_sees_the_others_certificate]);

on!(refusals [socket_file: SocketFile, tcp: Tcp] [
    a_server_with_the_wrong_certificate_is_refused,
    a_client_with_the_wrong_certificate_or_none_is_refused,
    tls_on_one_side_only_is_an_error_that_says_so,
]);

on!(settings [tcp: Tcp] [
    an_optional_client_certificate_may_be_missing_but_not_forged,
    a_client_does_not_reconnect_in_plain_text,
    an_unfinished_handshake_runs_out_of_time,
    rdma_is_passed_over_unless_the_client_allows_plain_text,
]);

on!(port [shm: Shm, tcp: Tcp] [
    the_name_to_check_is_the_addresses_host,
    neither_the_hello_nor_a_call_can_be_read_on_the_network,
]);

on!(file [socket_file: SocketFile] [a_socket_file_needs_a_domain_name]);

#[cfg(any(feature = "rdma", feature = "rdma-dlopen", feature = "ucx"))]
on!(device [
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma,
    #[cfg(feature = "ucx")]
    ucx: Ucx
] [plain_text_is_refused_unless_both_sides_allow_it_by_name]);

on!(root [tcp: Tcp] [shared_memory_is_not_tried_at_another_address]);

/// A service whose one method answers with the caller's certificate, or with nothing.
struct Door;

static KNOCK: Method = Method::new("Door", "knock", Shape::Unary, "raw");

impl Service for Door {
    fn register(self, routes: &mut Routes) {
        routes.add(&KNOCK, &Arc::new(self), |_, request| async move {
            let chain = request.peer_certs();
            let peer = request.context().peer().unwrap();
            assert_eq!(peer.certificates(), chain.as_deref().map(Vec::as_slice));
            let own = chain.map_or(Bytes::new(), |chain| chain[0].to_vec().into());
            Ok(Response::new(Body::One(own.into())))
        });
    }
}

async fn knock(channel: &Channel, words: &'static str) -> Bytes {
    let request = Request::new(Body::One(Bytes::from(words).into()));
    let reply = channel.call(&KNOCK, Ok(request), |reply| reply).await;
    reply.unwrap().into_inner().into_one().unwrap().into_bytes()
}

fn serving(ca: &Authority) -> ServerTlsConfig {
    ServerTlsConfig::new().identity(ca.issue(NAME).identity())
}

fn trusting(ca: &Authority) -> ClientTlsConfig {
    let config = ClientTlsConfig::new().ca_certificate(ca.certificate());
    config.domain_name(NAME)
}

async fn serve(route: Route, tls: ServerTlsConfig) -> Local {
    let adjust = |server: ServerBuilder| server.add_service(Door).tls_config(tls).unwrap();
    route.local(adjust).await
}

async fn connect(address: &str, tls: ClientTlsConfig) -> Result<Channel, Status> {
    let channel = Settings::default().channel(address).tls_config(tls)?;
    channel.connect().await
}

async fn assert_refused(server: &Local, tls: ClientTlsConfig, words: &[&str]) {
    let status = failure(connect(&server.address, tls).await, Code::Unavailable);
    assert_mentions(status.message(), words);
    assert!(!status.may_have_run());
}

/// The server's address with no scheme.
fn place(server: &Local) -> &str {
    server.address.split_once("://").unwrap().1
}

async fn each_side_sees_the_others_certificate(route: Route) {
    let ca = Authority::new("ours");
    let (theirs, own) = (ca.issue(NAME), ca.issue("client.test"));
    let tls = ServerTlsConfig::new().identity(theirs.identity());
    let tls = tls.client_ca_root(ca.certificate());
    let server = serve(route, tls.allow_plain_text(route.transport())).await;
    let tls = trusting(&ca).identity(own.identity());
    let channel = connect(&server.address, tls.allow_plain_text(route.transport()));
    let channel = channel.await.unwrap();

    let peer = channel.peer().unwrap();
    assert_eq!(peer.transport(), route.transport());
    assert_eq!(peer.certificates().unwrap(), [theirs.cert.der().clone()]);
    assert_eq!(knock(&channel, "").await, own.cert.der().to_vec());
    Client::from(channel).call_every_way(3, 100 * KIB).await;
}

async fn a_server_with_the_wrong_certificate_is_refused(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca)).await;
    let misnamed = trusting(&ca).domain_name("other.test");
    assert_refused(&server, misnamed, &["other.test", NAME, "domain_name"]).await;
    for name in ["theirs", "ours"] {
        let stranger = trusting(&Authority::new(name));
        assert_refused(&server, stranger, &["unknown CA", "ca_certificate"]).await;
    }
    connect(&server.address, trusting(&ca)).await.unwrap();

    let expired = ServerTlsConfig::new().identity(ca.issue_until(NAME, 1980).identity());
    assert_refused(&serve(route, expired).await, trusting(&ca), &["expired"]).await;
}

async fn a_client_with_the_wrong_certificate_or_none_is_refused(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca).client_ca_root(ca.certificate())).await;
    let missing = ["requires a client certificate", "identity"];
    assert_refused(&server, trusting(&ca), &missing).await;
    for (issued, fault) in [
        (Authority::new("theirs").issue("a.test"), "does not trust"),
        (ca.issue_until("a.test", 1980), "expired"),
    ] {
        let tls = trusting(&ca).identity(issued.identity());
        assert_refused(&server, tls, &[fault, "this side's certificate"]).await;
    }
}

async fn tls_on_one_side_only_is_an_error_that_says_so(route: Route) {
    let ca = Authority::new("ours");
    let secure = serve(route, serving(&ca)).await;
    let status = failure(Channel::connect(&secure.address).await, Code::Unavailable);
    assert_mentions(status, &["requires TLS", "give the client a tls_config"]);
    let plain = route.local(|server| server).await;
    assert_refused(&plain, trusting(&ca), &["give the server a tls_config"]).await;
}

async fn an_optional_client_certificate_may_be_missing_but_not_forged(route: Route) {
    let ca = Authority::new("ours");
    let tls = serving(&ca).client_ca_root(ca.certificate());
    let server = serve(route, tls.client_auth_optional(true)).await;
    let nameless = connect(&server.address, trusting(&ca)).await.unwrap();
    assert_eq!(knock(&nameless, "").await, "");
    let forged = Authority::new("ours").issue("a.test").identity();
    assert_refused(&server, trusting(&ca).identity(forged), &["does not trust"]).await;
}

async fn a_client_does_not_reconnect_in_plain_text(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca)).await;
    let client = Client::from(connect(&server.address, trusting(&ca)).await.unwrap());
    server.shutdown.send(()).unwrap();
    server.serving.await.unwrap().unwrap();
    let plain = Local::bind(&server.address, |server| server).await;
    until(async || {
        let status = failure(client.probe.record("heard").await, Code::Unavailable);
        status.message().contains("give the server a tls_config")
    })
    .await;
    assert_eq!(plain.journal.count("heard"), 0);
}

async fn an_unfinished_handshake_runs_out_of_time(route: Route) {
    let (tls, moment) = (serving(&Authority::new("ours")), Duration::from_millis(100));
    let server = route.local(|server| server.hello_timeout(moment).tls_config(tls).unwrap());
    let server = server.await;
    let mut socket = TcpStream::connect(place(&server)).await.unwrap();
    // On a slow machine the time may be up already.
    let _ = socket.write_all(b"\x16\x03\x01\x02\x00\x01").await;
    assert_eq!(crate::mock::read_until_closed(&mut socket).await, b"");
}

async fn rdma_is_passed_over_unless_the_client_allows_plain_text(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca).allow_plain_text(Transport::Rdma)).await;
    let channel = connect(place(&server), trusting(&ca)).await.unwrap();
    let (transport, reason) = channel.peer().unwrap().passed_over()[1].clone();
    assert_eq!(transport, Transport::Rdma);
    assert_mentions(reason, &["TLS", "allow_plain_text(Transport::Rdma)"]);
    let named = connect(&format!("rdma://{}", place(&server)), trusting(&ca)).await;
    assert_mentions(failure(named, Code::Unavailable), &["allow_plain_text"]);
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen", feature = "ucx"))]
async fn plain_text_is_refused_unless_both_sides_allow_it_by_name(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca)).await;
    let willing = trusting(&ca).allow_plain_text(route.transport());
    assert_refused(&server, willing, &["server refused", "allow_plain_text"]).await;

    let server = serve(route, serving(&ca).allow_plain_text(route.transport())).await;
    let another = trusting(&ca).allow_plain_text(Transport::Tcp);
    let remedy = format!("allow_plain_text(Transport::{:?})", route.transport());
    assert_refused(&server, another, &[&remedy]).await;
}

async fn the_name_to_check_is_the_addresses_host(route: Route) {
    let ca = Authority::new("ours");
    let tls = ClientTlsConfig::new().ca_certificate(ca.certificate());
    for (right, wrong) in [("127.0.0.1", "localhost"), ("localhost", "127.0.0.1")] {
        let identity = ca.issue(right).identity();
        let server = serve(route, ServerTlsConfig::new().identity(identity)).await;
        let by = |host| server.address.replace("127.0.0.1", host);
        connect(&by(right), tls.clone()).await.unwrap();
        let refused = connect(&by(wrong), tls.clone()).await;
        assert_mentions(failure(refused, Code::Unavailable), &["another name"]);
    }
}

async fn a_socket_file_needs_a_domain_name(route: Route) {
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca)).await;
    let tls = ClientTlsConfig::new().ca_certificate(ca.certificate());
    let status = failure(connect(&server.address, tls).await, Code::InvalidArgument);
    assert_mentions(status, &["socket file", "domain_name"]);
}

/// Passes one direction of a connection on, and returns all that went by.
async fn tap(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Vec<u8> {
    let mut all = Vec::new();
    while let Ok(count @ 1..) = from.read_buf(&mut all).await
        && to.write_all(&all[all.len() - count..]).await.is_ok()
    {}
    let _ = to.shutdown().await;
    all
}

async fn neither_the_hello_nor_a_call_can_be_read_on_the_network(route: Route) {
    const WORDS: &str = "for the porter's ears only";
    let ca = Authority::new("ours");
    let server = serve(route, serving(&ca)).await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let overheard = async {
        let (near, _) = relay.accept().await.unwrap();
        let far = TcpStream::connect(place(&server)).await.unwrap();
        let (near, far) = (near.into_split(), far.into_split());
        tokio::join!(tap(near.0, far.1), tap(far.0, near.1))
    };
    let call = async {
        let scheme = route.transport().scheme();
        let address = format!("{scheme}://{}", relay.local_addr().unwrap());
        let channel = connect(&address, trusting(&ca)).await.unwrap();
        assert_eq!(channel.peer().unwrap().transport(), route.transport());
        knock(&channel, WORDS).await;
    };
    let ((up, down), ()) = tokio::join!(overheard, call);
    for bytes in [up, down] {
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains("RINGCALL") && !text.contains(WORDS));
        let mut rest = &bytes[..];
        assert!(!rest.is_empty());
        while !rest.is_empty() {
            let [0x14..=0x17, 3, _, high, low, body @ ..] = rest else {
                panic!("bytes outside a TLS record: {}", rest.escape_ascii());
            };
            rest = &body[u16::from_be_bytes([*high, *low]).into()..];
        }
    }
}

async fn shared_memory_is_not_tried_at_another_address(_: Route) {
    if !isolated(&["unshare", "--net"]).await {
        return;
    }
    // A connection to the second address of a subnet comes from the first.
    shell("ip link set lo up; for n in 1 2; do ip address add 192.0.2.$n/24 dev lo; done");
    let ca = Authority::new("ours");
    let server = Local::bind("0.0.0.0:0", |server| {
        server.tls_config(serving(&ca)).unwrap()
    })
    .await;
    for (host, transport) in [
        ("192.0.2.1", Transport::SharedMemory),
        ("192.0.2.2", Transport::Tcp),
    ] {
        let channel = connect(&server.address.replace("0.0.0.0", host), trusting(&ca)).await;
        assert_eq!(channel.unwrap().peer().unwrap().transport(), transport);
    }
}

#[test]
fn bad_settings_are_errors_that_name_the_setting() {
    let ca = Authority::new("ours");
    let (good, other) = (ca.issue(NAME), ca.issue(NAME));
    let pem = good.cert.pem();
    let no_x509 = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let (cut_key, cut_cert) = (&good.key[..100], &pem[..100]);
    let check = |outcome: Result<(), Status>, words: &[&str]| {
        let status = failure(outcome, Code::InvalidArgument);
        assert_mentions(&status, words);
        assert!(!status.message().contains(&good.key[40..60]));
    };
    let server = |tls| Server::builder().tls_config(tls).map(drop);
    let client = |tls| Channel::builder("127.0.0.1:1").tls_config(tls).map(drop);
    for (cert, key, words) in [
        ("server.pem", &*good.key, ["certificate", "text of a PEM"]),
        (&good.key, &pem, ["certificate", "text of a PEM"]),
        (cut_cert, &good.key, ["certificate", "damaged"]),
        (no_x509, &good.key, ["identity", "certificate"]),
        (&pem, cut_key, ["key", "PRIVATE KEY"]),
        (&pem, &other.key, ["identity", "does not belong"]),
    ] {
        let identity = Identity::from_pem(cert, key);
        check(server(serving(&ca).identity(identity.clone())), &words);
        check(client(trusting(&ca).identity(identity)), &words);
    }
    for bad in ["", cut_cert, no_x509].map(Certificate::from_pem) {
        check(
            server(serving(&ca).client_ca_root(bad.clone())),
            &["client_ca_root"],
        );
        check(
            client(trusting(&ca).ca_certificate(bad)),
            &["ca_certificate"],
        );
    }
    check(server(ServerTlsConfig::new()), &["identity"]);
    check(client(ClientTlsConfig::new()), &["ca_certificate"]);
    check(
        client(trusting(&ca).domain_name("a b")),
        &["domain_name", "a b"],
    );
}

#[test]
fn a_private_key_is_not_printed() {
    let issued = Authority::new("ours").issue(NAME);
    let tls = ServerTlsConfig::new().identity(issued.identity());
    let printed = format!(
        "{tls:?} {:?}",
        Server::builder().tls_config(tls.clone()).unwrap()
    );
    let as_numbers = format!("{:?}", &issued.key.as_bytes()[40..60]);
    assert!(!printed.contains(&issued.key[40..60]));
    assert!(!printed.contains(as_numbers.trim_matches(['[', ']'])));
}
