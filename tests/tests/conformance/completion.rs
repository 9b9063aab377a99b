//! Handlers that are marked `run_to_completion`.

use std::time::Duration;

use ringcall::{Channel, Code, Context, ServerBuilder, Status};
use ringcall_tests::journal::Journal;
use ringcall_tests::probe::ProbeClient;
use tower::timeout::TimeoutLayer;

use crate::harness::{Client, HOUR, Local, Route, assert_mentions, connect, failure};

on_any_transport!(
    a_handler_that_must_finish_can_call_after_its_callers_deadline,
    serve_fails_if_the_grace_period_ends_before_a_handler_that_must_finish,
    a_handler_that_a_layer_gave_up_on_still_counts_and_holds_up_shutdown,
);

const SOON: Duration = Duration::from_millis(20);

#[ringcall::service]
trait Teller {
    /// Waits for its deadline, and then has the probe record `credited`.
    #[rpc(run_to_completion)]
    async fn transfer(&self, cx: &Context) -> Result<(), Status>;
}

struct Clerk(Journal, Channel);

impl Teller for Clerk {
    async fn transfer(&self, cx: &Context) -> Result<(), Status> {
        let _tracked = self.0.track("transfer");
        tokio::time::sleep_until(cx.deadline().unwrap().into()).await;
        ProbeClient::from(self.1.clone()).record("credited").await
    }
}

async fn a_handler_that_must_finish_can_call_after_its_callers_deadline(route: Route) {
    let middleware: [fn(ServerBuilder) -> ServerBuilder; 3] = [
        |server| server,
        |server| server.interceptor(Ok),
        |server| server.layer(TimeoutLayer::new(HOUR)),
    ];
    let ledger = route.local(|server| server).await;
    let to_ledger = connect(&ledger.address).await.unwrap();
    for middleware in middleware {
        let (journal, before) = (Journal::default(), ledger.journal.count("credited"));
        let service = TellerServer::new(Clerk(journal.clone(), to_ledger.clone()));
        let bank = route.local(|server| middleware(server).add_service(service));
        let bank = bank.await;
        let teller = TellerClient::from(connect(&bank.address).await.unwrap());
        // A call that is late when it arrives never starts.
        for attempt in 1.. {
            _ = teller.transfer().timeout(SOON * attempt).await;
            if journal.count("transfer started") > 0 {
                break;
            }
        }
        journal.wait_for("transfer dropped", 1).await;
        assert!(ledger.journal.count("credited") > before);
    }
}

/// Starts a `hold_to_completion`, and drops the call.
async fn start(server: &Local, client: &Client) {
    tokio::select! {
        outcome = client.probe.hold_to_completion("sure") => drop(outcome),
        () = server.journal.wait_for("sure started", 1) => {}
    }
    server.journal.wait_for("sure started", 1).await;
}

async fn serve_fails_if_the_grace_period_ends_before_a_handler_that_must_finish(route: Route) {
    let server = route.local(|server| server.shutdown_grace(SOON)).await;
    start(&server, &Client::connect(&server.address).await).await;
    drop(server.shutdown);
    let status = failure(server.serving.await.unwrap(), Code::DeadlineExceeded);
    assert_mentions(status, &["run_to_completion", "shutdown_grace"]);
    server.journal.record("sure released");
    server.journal.wait_for("sure finished", 1).await;
}

async fn a_handler_that_a_layer_gave_up_on_still_counts_and_holds_up_shutdown(route: Route) {
    let impatient = |server: ServerBuilder| server.layer(TimeoutLayer::new(SOON)).max_calls(1);
    let server = route.local(|server| impatient(server).shutdown_grace(SOON));
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let call = client.probe.hold_to_completion("sure");
    failure(call.await, Code::DeadlineExceeded);
    failure(client.echo(0, 0).await, Code::ResourceExhausted);
    drop(server.shutdown);
    failure(server.serving.await.unwrap(), Code::DeadlineExceeded);
}
