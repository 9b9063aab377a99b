//! A service that shows the trace context that it gets, and calls itself.

use std::time::Duration;

use ringcall::telemetry::in_current_trace;
use ringcall::{Channel, Context, Server, ServerBuilder, Status, Streaming};

pub(crate) const SCHEMES: [&str; 3] = ["shm", "tcp", "http"];
pub(crate) const TRACE: &str = "0123456789abcdef0123456789abcdef";
pub(crate) const SPAN: &str = "00000000000000aa";

/// The `traceparent` and the `tracestate` of a request.
type Seen = (Option<String>, Option<String>);

#[ringcall::service]
pub(crate) trait Relay {
    async fn look(&self, cx: &Context) -> Result<Seen, Status>;
    /// Calls `look` at `address`, from the handler or from a task.
    async fn pass(&self, address: String, spawn: bool) -> Result<Seen, Status>;
    #[rpc(run_to_completion)]
    async fn persist(&self) -> Result<(), Status>;
    async fn fail(&self, code: i32, message: String) -> Result<(), Status>;
    /// Streams the numbers below `end`, and then fails with `DataLoss`.
    async fn count(&self, end: u64) -> Result<Streaming<u64>, Status>;
    async fn hang(&self) -> Result<(), Status>;
}

struct Station;

impl Relay for Station {
    async fn look(&self, cx: &Context) -> Result<Seen, Status> {
        tracing::info!("looking");
        let text = |key| Some(cx.metadata().get(key)?.to_str().ok()?.to_owned());
        Ok((text("traceparent"), text("tracestate")))
    }

    async fn pass(&self, address: String, spawn: bool) -> Result<Seen, Status> {
        tokio::task::yield_now().await;
        let call = async { RelayClient::from(Channel::lazy(address)).look().await };
        match spawn {
            true => tokio::spawn(in_current_trace(call)).await.unwrap(),
            false => call.await,
        }
    }

    async fn persist(&self) -> Result<(), Status> {
        tracing::info!("persisting");
        Ok(())
    }

    async fn fail(&self, code: i32, message: String) -> Result<(), Status> {
        Err(Status::new(code.into(), message))
    }

    async fn count(&self, end: u64) -> Result<Streaming<u64>, Status> {
        Ok(Streaming::iter(0..=end).convert(move |number| {
            tracing::info!("counting");
            (number < end)
                .then_some(number)
                .ok_or_else(|| Status::data_loss("no more"))
        }))
    }

    async fn hang(&self) -> Result<(), Status> {
        std::future::pending().await
    }
}

/// Serves on the caller's runtime, and returns an address with `scheme`.
pub(crate) async fn serve_with(builder: ServerBuilder, scheme: &str) -> String {
    let builder = builder
        .accept_grpc(true)
        .add_service(RelayServer::new(Station));
    let server = builder.bind("127.0.0.1:0").await.unwrap();
    let address = format!("{scheme}://{}", server.local_addr());
    tokio::spawn(server.serve());
    address
}

pub(crate) async fn serve(scheme: &str) -> (String, RelayClient) {
    let address = serve_with(Server::builder(), scheme).await;
    let client = RelayClient::connect(&address).await.unwrap();
    (address, client)
}

/// Waits for something that gives no event.
pub(crate) async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(30), wait).await;
    waited.expect("the condition never came true");
}

/// Runs the calling test again in a process of its own, since subscribers and recorders are
/// global. The copy gets true and goes on. The original gets false once the copy has passed.
pub(crate) fn in_own_process() -> bool {
    ringcall_test_support::in_own_process(&[])
}
