//! Where a server listens, and what it tells before it stops.

use ringcall::{Channel, Code, Server, Status, Transport};
use tokio::net::TcpListener;

use crate::bare::{GRPC, NO_ARGUMENTS, connect, open, status};
use crate::probe::{ProbeClient, Rig, SCHEMES, soon};

#[tokio::test]
async fn a_socket_file_takes_grpc_and_shared_memory() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.sock").display().to_string();
    let rig = Rig::at(Server::builder(), &format!("unix:{path}")).await;
    for (address, is_grpc) in [(rig.place.clone(), true), (format!("shm://{path}"), false)] {
        let channel = Channel::connect(address).await.unwrap();
        ProbeClient::from(channel.clone()).tags().await.unwrap();
        let peer = channel.peer().unwrap();
        assert_eq!(peer.is_grpc(), is_grpc);
        assert_eq!(peer.process().unwrap().pid, Some(std::process::id() as i32));
    }
}

#[tokio::test]
async fn an_existing_listener_offers_every_transport() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Server::builder().listen(listener).unwrap();
    let channel = Channel::lazy(server.local_addr());
    tokio::spawn(server.serve());
    ringcall::inspect::ping(&channel).await.unwrap();
    assert_eq!(channel.peer().unwrap().transport(), Transport::SharedMemory);
}

#[tokio::test]
async fn servers_share_a_port_only_if_they_ask_to() {
    let sharing = || Server::builder().reuse_port(true);
    let first = sharing().bind("127.0.0.1:0").await.unwrap();
    let _second = sharing().bind(first.local_addr()).await.unwrap();
    assert!(Server::builder().bind(first.local_addr()).await.is_err());
}

#[tokio::test]
async fn handlers_hear_the_signal_to_shut_down() {
    for scheme in SCHEMES {
        let mut rig = Rig::new(Server::builder().shutdown_grace(std::time::Duration::MAX)).await;
        let mut stream = rig.client(scheme).until_shutdown().await.unwrap();
        rig.stop = None;
        assert_eq!(soon(stream.message()).await.unwrap(), Some(()));
        assert_eq!(soon(stream.message()).await.unwrap(), None);
        soon(rig.served).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn the_error_of_a_lost_connection_names_the_peer() {
    for scheme in SCHEMES {
        let mut rig = Rig::plain().await;
        let client = rig.client(scheme);
        let mut call = client.wait();
        rig.begin(&mut call).await;
        rig.served.abort();
        let error = soon(call).await.unwrap_err();
        assert!(error.message().contains(&rig.place), "{error}");
    }
}

#[tokio::test]
async fn with_listing_off_no_body_tells_a_refused_caller_which_methods_there_are() {
    let refuse = || Status::unauthenticated("who?");
    let layer = tower::layer::layer_fn(move |_| {
        tower::service_fn(move |_| async move { Err::<ringcall::Response<_>, _>(refuse()) })
    });
    let hidden = || Server::builder().listing(false);
    for builder in [
        hidden().interceptor(move |_| Err(refuse())),
        hidden().layer(layer),
    ] {
        let rig = Rig::new(builder).await;
        let client = connect(&rig).await;
        for path in ["/Probe/tags", "/Probe/count", "/Probe/absent"] {
            for body in [
                &b""[..],
                &NO_ARGUMENTS.repeat(2),
                b"\0\xff\xff\xff\xff",
                b"\0\0",
            ] {
                let (response, mut stream) = open(&client, path, &[GRPC]);
                stream.send_data(body.to_vec().into(), true).unwrap();
                let code = status(soon(response).await.unwrap()).await;
                assert_eq!(code, Code::Unauthenticated, "{path} {body:?}");
            }
        }
    }
}
