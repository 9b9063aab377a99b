//! One service and its callers, built against tonic and against ringcall from the same text.

mod on_tonic {
    use tonic::transport::Channel;
    use tonic::transport::server::{Server, TcpIncoming};
    use tonic::{Code, Request, Response, Status, Streaming, async_trait, metadata};

    #[allow(unreachable_pub)]
    mod pb {
        tonic::include_proto!("tally");
    }

    include!("tally.rs");

    pub(super) fn serve() -> std::net::SocketAddr {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        let service = TallyServer::from_arc(Arc::new(Total::default()));
        let incoming = incoming.with_nodelay(Some(true));
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        address
    }
}

// tonic's stubs need `mut`, and ringcall's do not.
#[allow(unused_mut)]
mod on_ringcall {
    use ringcall::{Channel, Server};
    use ringcall::{Code, Request, Response, Status, Streaming, async_trait, metadata};

    mod pb {
        ringcall::proto!("../../proto/tally.proto");
    }

    include!("tally.rs");

    pub(super) async fn serve() -> ringcall::Address {
        let service = TallyServer::from_arc(Arc::new(Total::default()));
        let builder = Server::builder().add_service(service).accept_grpc(true);
        let server = builder.bind("127.0.0.1:0").await.unwrap();
        let address = server.local_addr();
        tokio::spawn(server.serve());
        address
    }
}

#[tokio::test]
async fn tonic_calls_tonic() {
    on_tonic::exercise(format!("http://{}", on_tonic::serve())).await;
}

#[tokio::test]
async fn ringcall_calls_tonic() {
    on_ringcall::exercise(format!("http://{}", on_tonic::serve())).await;
}

#[tokio::test]
async fn tonic_calls_ringcall() {
    on_tonic::exercise(format!("http://{}", on_ringcall::serve().await)).await;
}

#[tokio::test]
async fn ringcall_calls_ringcall() {
    on_ringcall::exercise(on_ringcall::serve().await.to_string()).await;
}

#[tokio::test]
async fn a_bare_address_reaches_a_server_that_has_only_grpc() {
    on_ringcall::exercise(on_tonic::serve().to_string()).await;
}
