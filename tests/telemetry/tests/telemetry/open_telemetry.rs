//! The spans that OpenTelemetry's SDK exports.

use std::sync::{Arc, Mutex};

use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use ringcall::Code;
use tracing::Instrument;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::relay::{SPAN, TRACE, in_own_process, serve, until};

#[derive(Clone, Debug, Default)]
struct Exported(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Exported {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

impl Exported {
    /// Installs a subscriber, if this is the process that is to run the test.
    fn install() -> Option<Self> {
        Self::install_at(LevelFilter::DEBUG)
    }

    fn install_at(level: LevelFilter) -> Option<Self> {
        in_own_process().then(|| {
            let spans = Self::default();
            let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone());
            let layer = tracing_opentelemetry::layer().with_tracer(provider.build().tracer("test"));
            let targets = Targets::new().with_default(LevelFilter::INFO);
            let targets = targets.with_target("ringcall::rpc", level);
            let subscriber = tracing_subscriber::registry().with(targets);
            subscriber.with(layer).init();
            spans
        })
    }

    /// The next `count` spans, in the order in which they began.
    async fn take(&self, count: usize) -> Vec<SpanData> {
        until(|| self.0.lock().unwrap().len() == count).await;
        let mut spans = std::mem::take(&mut *self.0.lock().unwrap());
        spans.sort_by_key(|span| span.start_time);
        spans
    }
}

#[tokio::test]
async fn nested_calls_make_one_chain_under_the_callers_span() {
    let Some(exported) = Exported::install() else {
        return;
    };
    for (first, second) in [("shm", "http"), ("http", "tcp")] {
        let ((_, client), (next, _)) = (serve(first).await, serve(second).await);
        let call = client.pass(next, false);
        call.instrument(tracing::info_span!("job")).await.unwrap();
        let spans = exported.take(5).await;
        let names: Vec<_> = spans.iter().map(|span| &*span.name).collect();
        assert_eq!(
            names,
            [
                "job",
                "Relay/pass",
                "Relay/pass",
                "Relay/look",
                "Relay/look"
            ]
        );
        let kinds = [SpanKind::Client, SpanKind::Server].into_iter().cycle();
        for ((parent, child), kind) in spans.iter().zip(&spans[1..]).zip(kinds) {
            assert_eq!(child.parent_span_id, parent.span_context.span_id());
            assert_eq!(
                child.span_context.trace_id(),
                parent.span_context.trace_id()
            );
            assert_eq!(child.span_kind, kind);
        }
    }
}

#[tokio::test]
async fn the_callers_span_is_the_parent_where_calls_have_none() {
    let Some(exported) = Exported::install_at(LevelFilter::INFO) else {
        return;
    };
    let (address, client) = serve("tcp").await;
    let call = client.pass(address, false);
    let (parent, _) = call.instrument(tracing::info_span!("job")).await.unwrap();
    let job = exported.take(1).await.remove(0).span_context;
    let expected = format!("00-{}-{}-01", job.trace_id(), job.span_id());
    assert_eq!(parent.unwrap(), expected);
}

#[tokio::test]
async fn a_given_parent_keeps_its_state_and_its_choice_not_to_sample() {
    let Some(exported) = Exported::install() else {
        return;
    };
    let (address, client) = serve("tcp").await;
    for flags in ["00", "01"] {
        let call = client
            .pass(address.clone(), true)
            .metadata("tracestate", "a=1");
        let call = call.metadata("traceparent", format!("00-{TRACE}-{SPAN}-{flags}"));
        let (parent, state) = call.await.unwrap();
        assert!(parent.is_some_and(|parent| parent.contains(TRACE) && parent.ends_with(flags)));
        assert_eq!(state.unwrap(), "a=1");
    }
    assert_eq!(exported.take(4).await[0].parent_span_id.to_string(), SPAN);
}

#[tokio::test]
async fn a_refusal_fails_the_clients_span_and_a_fault_fails_both() {
    let Some(exported) = Exported::install() else {
        return;
    };
    let (_, client) = serve("tcp").await;
    for (code, expected) in [
        (Code::NotFound, [true, false]),
        (Code::Internal, [true, true]),
    ] {
        client.fail(code.into(), "no".into()).await.unwrap_err();
        let spans = exported.take(2).await;
        let failed = spans
            .iter()
            .map(|span| matches!(span.status, Status::Error { .. }));
        assert_eq!(failed.collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn spans_name_their_protocol_and_a_clients_names_its_server() {
    let Some(exported) = Exported::install() else {
        return;
    };
    let value = |span: &SpanData, key: &str| {
        let found = span.attributes.iter().filter(|it| it.key.as_str() == key);
        found.map(|it| it.value.to_string()).collect::<String>()
    };
    for (scheme, system) in [("http", "grpc"), ("tcp", "ringcall")] {
        let (address, client) = serve(scheme).await;
        client.look().await.unwrap();
        let spans = exported.take(2).await;
        assert!(
            spans
                .iter()
                .all(|span| value(span, "rpc.system.name") == system)
        );
        let [host, port] = ["server.address", "server.port"].map(|key| value(&spans[0], key));
        assert_eq!(format!("{scheme}://{host}:{port}"), address);
    }
}
