//! A status that is too large for a peer keeps its code, and says what it has lost.

use ringcall::{Bytes, Code};
use tokio::net::TcpStream;

use crate::bare::{GRPC, open};
use crate::probe::{Rig, soon};

#[tokio::test]
async fn a_long_message_is_cut_before_the_details_are() {
    let rig = Rig::plain().await;
    let client = rig.client("http");
    for (message, details, is_cut, kept) in [
        (30_000, 20_000, false, 20_000),
        (90_000, 20_000, true, 20_000),
        (10, 55_000, true, 0),
    ] {
        let status = client.complain(message, details).await.unwrap_err();
        assert_eq!(status.code(), Code::Aborted);
        assert_eq!(status.message().contains("cut short"), is_cut);
        assert_eq!(status.details().len(), kept);
    }
}

#[tokio::test]
async fn a_status_is_cut_to_the_limit_that_its_client_announces() {
    let rig = Rig::plain().await;
    let arguments = b"\0\0\0\0\x15\x82\xa7message\xcd\x4e\x20\xa7details\x00";
    for limit in [700, 2000, 16 << 10] {
        let socket = TcpStream::connect(&rig.place).await.unwrap();
        let mut builder = h2::client::Builder::new();
        let handshake = builder
            .max_header_list_size(limit)
            .handshake::<_, Bytes>(socket);
        let (client, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let (response, mut stream) = open(&client, "/Probe/complain", &[GRPC]);
        stream.send_data(arguments[..].into(), true).unwrap();
        let response = soon(response).await.unwrap();
        assert_eq!(response.headers()["grpc-status"], "10");
        assert!(
            response.headers()["grpc-message"]
                .to_str()
                .unwrap()
                .contains("cut%20short")
        );
    }
}
