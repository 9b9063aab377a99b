//! What rustls buffers must cost the TCP link no wake-up, and the control socket no false end.

use std::future::poll_fn;
use std::task::{Context, Waker};

use bytes::Bytes;
use ringcall_test_support::Issued;
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::protocol::Lend;
use crate::transport::handshake::{ControlSocket, Peek, Stream};
use crate::transport::{Link, LinkEvent, tcp};

/// A client's and a server's stream. The server has sent session tickets, which are still unread.
async fn pair() -> [TlsStream<TcpStream>; 2] {
    let own = Issued::self_signed("127.0.0.1");
    let identity = Identity::from_pem(own.cert.pem(), own.key);
    let server = ServerTlsConfig::new().identity(identity).check().unwrap();
    let mut server = server.server_config(&Options::default());
    server.send_tls13_tickets = 2;
    server.session_storage = rustls::server::ServerSessionMemoryCache::new(4);
    let server = TlsAcceptor::from(Arc::new(server));
    let client = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(own.cert.pem()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let near = TcpStream::connect(address).await.unwrap();
    let (far, _) = listener.accept().await.unwrap();
    let (client, place) = (client.check().unwrap(), Place::Network(address.to_string()));
    let greeted = client.greet(near, &place, false).await.unwrap();
    let (client, server) = tokio::join!(greeted.finish(), server.accept(far));
    [client.unwrap(), server.unwrap().into()]
}

fn link(stream: TlsStream<TcpStream>) -> Box<dyn Link> {
    tcp::link(Stream::Tls(stream.into())).unwrap()
}

/// Sleeps until the link's descriptor fires, as a poller does.
async fn woken(link: &mut dyn Link) {
    link.arm().unwrap();
    let wake = poll_fn(|cx| link.poll_wake(cx));
    let wake = crate::sys::timer::timeout(std::time::Duration::from_secs(60), wake).await;
    wake.expect("a wake-up was lost");
}

/// The next packet. It sleeps whenever the link says that it is idle.
async fn packet(link: &mut dyn Link) -> Result<Vec<u8>, Status> {
    loop {
        match link.receive()? {
            LinkEvent::Packet(packet) => return Ok(packet.into()),
            LinkEvent::Idle => woken(link).await,
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_session_ticket_is_not_the_end_of_a_control_socket() {
    let [mut client, server] = pair().await;
    assert!(client.get_mut().0.next_byte().await.unwrap().is_some());
    let mut control_socket = ControlSocket(Stream::Tls(client.into()));
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(control_socket.poll_end(cx).is_pending());
    drop(server);
    poll_fn(|cx| control_socket.poll_end(cx)).await;
}

#[tokio::test]
async fn what_was_decrypted_during_the_hello_reaches_the_link() {
    let [mut client, mut server] = pair().await;
    server.write_all(b"h\x02\0\0\0ok").await.unwrap();
    tokio::io::AsyncReadExt::read_u8(&mut client).await.unwrap();
    assert_eq!(packet(&mut *link(client)).await.unwrap(), b"ok");
}

#[tokio::test]
async fn packets_that_came_before_the_end_are_delivered_first() {
    let [client, mut server] = pair().await;
    server.write_all(b"\x02\0\0\0ok").await.unwrap();
    server.shutdown().await.unwrap();
    let mut client = link(client);
    assert_eq!(packet(&mut *client).await.unwrap(), b"ok");
    let end = packet(&mut *client).await.unwrap_err();
    assert_eq!(end.message(), "the peer closed the connection");
}

#[tokio::test]
async fn a_forged_record_ends_the_link() {
    let [client, mut server] = pair().await;
    let record = [&[0x17, 3, 3, 0, 32][..], &[7; 32]].concat();
    server.get_mut().0.write_all(&record).await.unwrap();
    let end = packet(&mut *link(client)).await.unwrap_err();
    assert!(end.message().contains("cannot decrypt"), "{end}");
}

#[tokio::test]
async fn buffers_larger_than_the_socket_arrive_whole_between_sleeping_ends() {
    let [mut sender, mut receiver] = pair().await.map(link);
    let mut bytes = vec![0; 12 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let bytes = Bytes::from(bytes);
    for len in [bytes.len(), 1, 16_377, 65_536, 65_537, 300_000] {
        let Lend::Lent(ticket) = sender.lend(&bytes.slice(..len)) else {
            panic!("an idle link takes no loan");
        };
        receiver.fetch(ticket, len, Some(1)).unwrap();
        let send = async {
            sender.flush().unwrap();
            while sender.is_behind() {
                woken(&mut *sender).await;
                sender.flush().unwrap();
            }
        };
        let receive = async {
            loop {
                match receiver.receive().unwrap() {
                    LinkEvent::Fetched(_, buffer) => return buffer,
                    LinkEvent::Idle => woken(&mut *receiver).await,
                    _ => {}
                }
            }
        };
        assert!(tokio::join!(send, receive).1 == bytes[..len]);
    }
}
