//! Clients and servers that are joined by streams in memory, under paused time.

use std::time::Duration;

use futures_util::future::join_all;
use ringcall::{Bytes, Channel, ChannelBuilder, Code, Server, ServerBuilder, Status, Streaming};
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};
use tower::service_fn;

use crate::probe::{Event, ProbeClient, Rig, SCHEMES, code};
use crate::tls::Keys;

const HOUR: Duration = Duration::from_secs(3600);

/// A network that has one server.
#[derive(Clone)]
struct Network {
    accepted: mpsc::UnboundedSender<DuplexStream>,
    /// While it is false, no byte moves and no connection is made.
    is_up: watch::Sender<bool>,
}

impl Network {
    fn new(builder: ServerBuilder) -> (Self, Rig) {
        let (accepted, mut incoming) = mpsc::unbounded_channel();
        let incoming = futures_util::stream::poll_fn(move |cx| incoming.poll_recv(cx));
        let is_up = watch::Sender::new(true);
        (Self { accepted, is_up }, Rig::on(builder, incoming))
    }

    fn client(&self, builder: ChannelBuilder) -> ProbeClient {
        let network = self.clone();
        let connector = service_fn(move |_| std::future::ready(network.connect()));
        builder.connect_with_connector_lazy(connector).into()
    }

    fn connect(&self) -> Result<DuplexStream, &'static str> {
        if !*self.is_up.borrow() {
            return Err("the network is down");
        }
        let ((client, mut near), (mut far, server)) = (duplex(1000), duplex(1000));
        self.accepted.send(server).map_err(|_| "refused")?;
        let mut is_up = self.is_up.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = async { drop(is_up.wait_for(|up| !up).await) } => sleep(HOUR).await,
                _ = copy_bidirectional(&mut near, &mut far) => {}
            }
        });
        Ok(client)
    }
}

fn to(scheme: &str) -> ChannelBuilder {
    Channel::builder(format!("{scheme}://nowhere.test:1"))
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_call_crosses_a_stream_with_or_without_tls_and_takes_no_time() {
    let keys = Keys::new();
    for (scheme, has_tls) in [
        ("tcp", false),
        ("http", false),
        ("tcp", true),
        ("https", true),
    ] {
        let (mut server, mut channel) = (Server::builder(), to(scheme));
        if has_tls {
            server = server.tls_config(keys.server()).unwrap();
            channel = channel
                .tls_config(keys.client().domain_name("127.0.0.1"))
                .unwrap();
        }
        let ((network, _rig), began) = (Network::new(server), Instant::now());
        let client = network.client(channel);
        let echo = async |len| {
            let data = Bytes::from_iter((0..len).map(|at: usize| (at % 251) as u8));
            assert!(client.echo(data.clone()).await.unwrap() == data);
        };
        join_all([0, 100, 20_000, 600_000].map(echo)).await;
        assert_eq!(client.count(Streaming::iter(0..5000)).await.unwrap(), 5000);
        let trailers = client.end_with(0).await.unwrap().trailers().await;
        assert!(trailers.unwrap().unwrap().contains_key("tag"));
        assert_eq!(began.elapsed(), Duration::ZERO, "{scheme}");
    }
}

#[tokio::test(start_paused = true)]
async fn deadlines_follow_paused_time() {
    for scheme in SCHEMES {
        let (network, mut rig) = Network::new(Server::builder());
        let client = network.client(to(scheme));
        // Tokio's clock is now far ahead of the system's.
        sleep(HOUR).await;
        let began = Instant::now();
        assert_eq!(
            code(client.wait().timeout(HOUR).await),
            Code::DeadlineExceeded
        );
        assert_eq!(began.elapsed().as_secs(), HOUR.as_secs(), "{scheme}");
        rig.expect(Event::Began).await;
        rig.expect(Event::Dropped).await;

        let client = network.client(to(scheme).timeout(HOUR));
        let mut call = client.wait();
        rig.begin(&mut call).await;
        sleep(HOUR - Duration::from_secs(1)).await;
        rig.open_gate();
        call.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn keepalives_and_reconnection_follow_paused_time() {
    for scheme in SCHEMES {
        let (network, mut rig) = Network::new(Server::builder());
        let client = network.client(to(scheme).grpc_ping_interval(Duration::from_secs(5)));
        let mut call = client.wait();
        rig.begin(&mut call).await;
        network.is_up.send_replace(false);
        let began = Instant::now();
        let error = call.await.unwrap_err();
        assert!(error.message().contains("nowhere.test"), "{error}");
        assert!((5..=15).contains(&began.elapsed().as_secs()), "{scheme}");
        for _ in 0..20 {
            let error = client.tags().await.unwrap_err();
            assert!(error.message().contains("the network is down"), "{error}");
        }
        network.is_up.send_replace(true);
        sleep(HOUR).await;
        client.tags().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_with_an_open_stream_is_gone_within_25_s_by_default() {
    for scheme in SCHEMES {
        let (network, mut rig) = Network::new(Server::builder());
        let client = network.client(to(scheme));
        let mut call = client.count(crate::probe::silent());
        rig.begin(&mut call).await;
        let began = Instant::now();
        rig.stop = None;
        rig.served.await.unwrap().unwrap();
        assert!((10..25).contains(&began.elapsed().as_secs()), "{scheme}");
        assert_eq!(code(call.await), Code::Unavailable);
    }
}

#[tokio::test(start_paused = true)]
async fn the_hello_timeout_covers_all_that_comes_before_http2() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let (network, _rig) = Network::new(Server::builder());
    let (mut stream, began) = (network.connect().unwrap(), Instant::now());
    sleep(Duration::from_secs(9)).await;
    let greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    stream.write_all(greeting).await.unwrap();
    stream.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_server_ends_with_its_last_stream() -> Result<(), Status> {
    let (near, far) = duplex(4096);
    let incoming = futures_util::stream::iter([Err("passing trouble"), Ok(far)]);
    let served = tokio::spawn(Server::builder().serve_with_incoming(incoming));
    let mut near = Some(near);
    let connector = service_fn(move |_| std::future::ready(near.take().ok_or("used")));
    let channel = to("tcp").connect_with_connector(connector).await?;
    sleep(HOUR).await;
    ringcall::inspect::ping(&channel).await?;
    drop(channel);
    served.await.unwrap()
}

#[tokio::test]
async fn a_connector_reaches_a_port_and_a_socket_file_in_both_protocols() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.sock");
    let _file = Rig::at(Server::builder(), &format!("unix:{}", path.display())).await;
    let port = Rig::plain().await;
    for scheme in SCHEMES {
        let path = path.clone();
        let to_file = service_fn(move |_| tokio::net::UnixStream::connect(path.clone()));
        let to_port = service_fn(|uri: http::Uri| {
            tokio::net::TcpStream::connect(uri.authority().unwrap().to_string())
        });
        for channel in [
            to(scheme).connect_with_connector_lazy(to_file),
            port.channel(scheme).connect_with_connector_lazy(to_port),
        ] {
            let data = Bytes::from(vec![9; 1 << 20]);
            assert!(ProbeClient::from(channel).echo(data.clone()).await.unwrap() == data);
        }
    }
}
