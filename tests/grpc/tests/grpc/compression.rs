//! Compression, beyond gRPC's interoperability cases.

use std::io::Write;

use ringcall::{Bytes, Code, CompressionEncoding as Encoding, Server};

use crate::bare::{GRPC, NO_ARGUMENTS, answering, connect, open, status};
use crate::probe::{ProbeClient, Rig, code, soon};

#[tokio::test]
async fn every_encoding_is_accepted_both_ways_and_only_grpc_compresses() {
    for encoding in [Encoding::Gzip, Encoding::Deflate, Encoding::Zstd] {
        let rig = Rig::new(Server::builder().send_compressed(encoding)).await;
        for (scheme, compresses) in [("http", true), ("tcp", false)] {
            let client = ProbeClient::from(rig.channel(scheme).send_compressed(encoding).lazy());
            for len in [0, 100, 3 << 20] {
                let data = Bytes::from(vec![5; len]);
                assert_eq!(client.unpacked(data.clone()).await.unwrap(), compresses);
                assert!(client.echo(data.clone()).await.unwrap() == data);
            }
        }
    }
}

#[tokio::test]
async fn a_server_compresses_only_in_a_way_that_its_client_accepts() {
    let rig = Rig::new(Server::builder().send_compressed(Encoding::Zstd)).await;
    let client = connect(&rig).await;
    for (accepted, flag) in [("identity", 0), ("gzip", 0), ("gzip, zstd", 1)] {
        let headers = [GRPC, ("grpc-accept-encoding", accepted)];
        let (response, mut stream) = open(&client, "/Probe/tags", &headers);
        stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
        let mut response = soon(response).await.unwrap();
        assert_eq!(response.headers().contains_key("grpc-encoding"), flag == 1);
        assert_eq!(response.body_mut().data().await.unwrap().unwrap()[0], flag);
    }
}

/// A message of about 1 MB that holds a thousand times as much.
fn bomb() -> Vec<u8> {
    let mut member = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    member.write_all(&vec![0; 1 << 20]).unwrap();
    let packed = member.finish().unwrap().repeat(1000);
    [&[1][..], &(packed.len() as u32).to_be_bytes(), &packed].concat()
}

#[tokio::test]
async fn the_size_limit_holds_while_a_message_is_decompressed() {
    let (gzip, bomb) = (("grpc-encoding", "gzip"), bomb());
    let rig = Rig::new(Server::builder().max_message_size(2 << 20)).await;
    let client = connect(&rig).await;
    let (response, mut stream) = open(&client, "/Probe/echo", &[GRPC, gzip]);
    stream.send_data(bomb.clone().into(), true).unwrap();
    assert_eq!(
        status(soon(response).await.unwrap()).await,
        Code::ResourceExhausted
    );

    let client = answering(200, &[GRPC, gzip], &bomb, &[("grpc-status", "0")]).await;
    assert_eq!(code(soon(client.wait()).await), Code::ResourceExhausted);
}
