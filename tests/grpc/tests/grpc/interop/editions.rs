//! Messages of editions, against the bytes that grpcio writes for them.

use ringcall::{Request, Response, Server, Status};

use self::pb::awkward::edition2024::Batch;
use self::pb::awkward::edition2024::batches_server::{Batches, BatchesServer};
use self::pb::awkward::editions::Sample;
use self::pb::awkward::editions::samples_server::{Samples, SamplesServer};
use crate::probe::soon;

mod pb {
    ringcall::proto!("../../proto/awkward/edition2024.proto");
}

impl Samples for () {
    async fn echo(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(request.into_inner().into())
    }
}

impl Batches for () {
    async fn echo(&self, request: Request<Batch>) -> Result<Response<Batch>, Status> {
        Ok(request.into_inner().into())
    }
}

#[tokio::test]
async fn editions_have_grpcios_bytes_in_calls_and_by_reflection() {
    let builder = Server::builder()
        .accept_grpc(true)
        .add_service(SamplesServer::new(()));
    let server = builder
        .add_service(BatchesServer::new(()))
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let port = server.local_addr().socket_addr().unwrap().port();
    tokio::spawn(server.serve());

    let mut client = super::python("editions.py", None);
    let output = soon(client.arg(port.to_string()).output()).await.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
