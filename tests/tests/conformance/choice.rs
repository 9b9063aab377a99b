//! Which transport a connection takes, and what it says of the others.

use ringcall::{Address, Channel, Code, Server, Transport};
use tokio::io::AsyncWriteExt;

use crate::harness::{Client, Local, Route, assert_mentions, failure, run};
use crate::mock;

on_every_transport!(an_address_survives_being_printed_and_parsed);

on!(port [
    shm: Shm,
    tcp: Tcp,
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma
] [
    one_port_serves_the_transport_that_a_client_names,
    a_plain_address_takes_what_is_offered_and_says_why_not_the_faster_ones,
    a_named_transport_that_is_not_offered_is_an_error,
]);

const FASTEST_FIRST: [Transport; 3] = [Transport::SharedMemory, Transport::Rdma, Transport::Tcp];

fn over(address: &str, transport: Transport) -> String {
    let address: Address = address.parse().unwrap();
    address.over(transport).to_string()
}

async fn an_address_survives_being_printed_and_parsed(route: Route) {
    let server = route.local(|server| server).await;
    let parsed: Address = server.address.parse().unwrap();
    assert_eq!(parsed.to_string(), server.address);
    assert_eq!(parsed.socket_addr().is_none(), route == Route::SocketFile);
    let channel = crate::harness::connect(&parsed.to_string()).await.unwrap();
    assert_eq!(channel.peer().unwrap().transport(), route.transport());
}

async fn one_port_serves_the_transport_that_a_client_names(route: Route) {
    let server = Local::bind(&format!("{}:0", route.host()), |server| server).await;
    let plain = Client::connect(&server.address).await;
    let named = Client::connect(&over(&server.address, route.transport())).await;
    for (client, transport) in [(plain, Transport::SharedMemory), (named, route.transport())] {
        assert_eq!(client.transport(), transport);
        assert_eq!(client.channel.peer().unwrap().passed_over(), []);
        let seen = client.probe.caller().await.unwrap();
        assert_eq!(seen.scheme, transport.scheme());
    }
}

async fn a_plain_address_takes_what_is_offered_and_says_why_not_the_faster_ones(route: Route) {
    let server = route.local(|server| server).await;
    let (_, plain) = server.address.split_once("://").unwrap();
    let client = Client::connect(plain).await;
    client.ping().await;

    let peer = client.channel.peer().unwrap();
    assert_eq!(peer.transport(), route.transport());
    let (passed, reasons): (Vec<_>, Vec<_>) = peer.passed_over().iter().cloned().unzip();
    let faster = FASTEST_FIRST.into_iter();
    let faster: Vec<_> = faster.take_while(|t| *t != route.transport()).collect();
    assert_eq!(passed, faster);
    assert!(reasons.iter().all(|why| !why.is_empty()), "{reasons:?}");
}

async fn a_named_transport_that_is_not_offered_is_an_error(route: Route) {
    let server = route.local(|server| server).await;
    for other in FASTEST_FIRST
        .into_iter()
        .filter(|t| *t != route.transport())
    {
        let outcome = Channel::connect(over(&server.address, other)).await;
        let status = failure(outcome, Code::Unavailable);
        assert_mentions(status.message(), &[&other.to_string()]);
        assert!(!status.may_have_run());
    }
    Client::connect(&server.address).await.ping().await;
}

#[test]
fn a_malformed_address_is_an_error_that_quotes_it() {
    run(async {
        for address in [
            "127.0.0.1",
            "127.0.0.1:70000",
            "ftp://127.0.0.1:0",
            "shm://",
        ] {
            let connected = failure(Channel::connect(address).await, Code::InvalidArgument);
            assert_mentions(connected.message(), &[address]);
            failure(Server::builder().bind(address).await, Code::InvalidArgument);
            let lazy = Client::from(Channel::lazy(address));
            failure(lazy.echo(0, 0).await, Code::InvalidArgument);
        }
    });
}

#[test]
fn only_a_server_that_is_bound_to_ucx_offers_it() {
    run(async {
        let server = Local::bind("127.0.0.1:0", |server| server).await;
        let mut socket = mock::socket(&over(&server.address, Transport::Tcp)).await;
        let proposal = mock::hello(mock::VERSION, &mock::terms(Some("ucx")));
        socket.write_all(&proposal).await.unwrap();
        socket.shutdown().await.unwrap();
        let answer = mock::read_until_closed(&mut socket).await;
        assert_mentions(String::from_utf8_lossy(&answer), &["bound to ucx://"]);
    });
}
