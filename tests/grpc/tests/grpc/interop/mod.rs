//! gRPC's published interoperability cases, both ways against Python's grpcio.

mod client;
mod editions;
mod server;

use std::path::Path;
use std::process::Stdio;

use ringcall::{Channel, Server};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::probe::soon;
use crate::tls::Keys;

mod pb {
    ringcall::proto!(
        "grpc/testing/test.proto",
        includes = ["/usr/share/grpc-proto"]
    );
}

const INITIAL: &str = "x-grpc-test-echo-initial";
const TRAILING: &str = "x-grpc-test-echo-trailing-bin";
/// A response has this header, in seconds, if its call has a deadline.
const TIME_LEFT: &str = "x-time-left";

fn zeros(len: i32) -> Option<pb::Payload> {
    Some(pb::Payload {
        body: vec![0; len as usize].into(),
        ..Default::default()
    })
}

fn python(script: &str, keys: Option<&Keys>) -> Command {
    let python = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("grpcio/bin/python");
    assert!(python.exists(), "no grpcio: run `scripts/test grpcio`");
    let mut command = Command::new(python);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
    command.args(["-B", script]).env_clear().kill_on_drop(true);
    if let Some(keys) = keys {
        command.env("CA", &keys.ca).env("KEY", &keys.key);
        command.env("CERTIFICATE", &keys.certificate);
    }
    command
}

async fn grpcio_calls_ringcall(keys: Option<&Keys>) {
    let service = pb::test_service_server::TestServiceServer::new(server::Handlers);
    let mut builder = Server::builder().add_service(service).accept_grpc(true);
    if let Some(keys) = keys {
        builder = builder.tls_config(keys.server()).unwrap();
    }
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let port = server.local_addr().socket_addr().unwrap().port();
    tokio::spawn(server.serve());

    let cases = [client::CASES, &["large_status", "health", "reflection"]].concat();
    let mut client = python("client.py", keys);
    let output = soon(client.arg(port.to_string()).args(&cases).output()).await;
    let output = output.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let passed = String::from_utf8(output.stdout).unwrap();
    assert_eq!(passed.lines().collect::<Vec<_>>(), cases);
}

async fn ringcall_calls_grpcio(keys: Option<&Keys>) {
    let mut server = python("server.py", keys);
    let server = server.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut line = async || soon(lines.next_line()).await.unwrap().unwrap();
    let place = format!("127.0.0.1:{}", line().await);
    let builder = match keys {
        Some(keys) => Channel::builder(format!("https://{place}")).tls_config(keys.client()),
        None => Ok(Channel::builder(format!("http://{place}"))),
    };
    let client = builder.unwrap().connect().await.unwrap().into();
    soon(client::run_all(&client)).await;
    assert_eq!(line().await, "ended", "the server saw a cancellation");
}

#[tokio::test]
async fn grpcio_calls_ringcall_in_plain_text() {
    grpcio_calls_ringcall(None).await;
}

#[tokio::test]
async fn grpcio_calls_ringcall_under_mutual_tls() {
    grpcio_calls_ringcall(Some(&Keys::new())).await;
}

#[tokio::test]
async fn ringcall_calls_grpcio_in_plain_text() {
    ringcall_calls_grpcio(None).await;
}

#[tokio::test]
async fn ringcall_calls_grpcio_under_mutual_tls() {
    ringcall_calls_grpcio(Some(&Keys::new())).await;
}
