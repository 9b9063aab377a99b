//! What a plain subscriber sees, and what travels with no OpenTelemetry layer.

use std::sync::{Arc, Mutex};

use ringcall::{Channel, Code, Server};
use tower::layer::util::Identity;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;

use crate::relay::{RelayClient, SCHEMES, SPAN, TRACE, in_own_process, serve, serve_with, until};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    /// Installs a subscriber, if this is the process that is to run the test.
    fn install() -> Option<Self> {
        Self::install_at(Level::DEBUG)
    }

    fn install_at(spans: Level) -> Option<Self> {
        in_own_process().then(|| {
            let log = Self::default();
            let writer = log.clone();
            let plain = tracing_subscriber::fmt::layer().with_ansi(false);
            let plain = plain.with_span_events(FmtSpan::CLOSE);
            let targets = Targets::new().with_default(Level::INFO);
            tracing_subscriber::registry()
                .with(targets.with_target("ringcall::rpc", spans))
                .with(plain.with_writer(move || writer.clone()))
                .init();
            log
        })
    }

    /// The number of lines that have all of `words`.
    fn count(&self, words: &[&str]) -> usize {
        let text = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        let has_all = |line: &&str| words.iter().all(|word| line.contains(word));
        text.lines().filter(has_all).count()
    }

    fn clear(&self) {
        self.0.lock().unwrap().clear();
    }
}

fn trace_of(parent: &Option<String>) -> &str {
    parent.as_ref().unwrap().split('-').nth(1).unwrap()
}

#[tokio::test]
async fn nothing_is_sent_while_nobody_listens() {
    for scheme in SCHEMES {
        assert_eq!(serve(scheme).await.1.look().await.unwrap(), (None, None));
    }
}

/// Makes nested calls under a parent with `flags`, which must reach the last handler as it is.
async fn passes_unchanged(flags: &str) {
    let given = format!("00-{TRACE}-{SPAN}-{flags}");
    for (first, second) in [("shm", "http"), ("http", "tcp")] {
        let ((_, client), (next, _)) = (serve(first).await, serve(second).await);
        for spawn in [false, true] {
            let call = client.pass(next.clone(), spawn);
            let call = (call.metadata("tracestate", "a=1")).metadata("traceparent", &given);
            let arrived = call.await.unwrap();
            assert_eq!(arrived, (Some(given.clone()), Some("a=1".into())));
        }
        assert_eq!(client.pass(next, false).await.unwrap(), (None, None));
    }
}

#[tokio::test]
async fn a_context_is_passed_on_with_no_subscriber() {
    passes_unchanged("01").await;
}

#[tokio::test]
async fn an_ordinary_logger_gets_no_spans() {
    let Some(log) = Log::install_at(Level::INFO) else {
        return;
    };
    passes_unchanged("01").await;
    assert_ne!(log.count(&["looking"]), 0);
    assert_eq!(log.count(&["rpc{"]), 0);
}

#[tokio::test]
async fn a_trace_that_is_not_sampled_has_no_spans() {
    let Some(log) = Log::install() else { return };
    let given = format!("00-{TRACE}-{SPAN}-00");
    for scheme in SCHEMES {
        let (address, client) = serve(scheme).await;
        let call = client.pass(address, false).metadata("traceparent", &given);
        assert_eq!(call.await.unwrap().0.unwrap(), given);
    }
    assert_eq!(log.count(&["looking"]), SCHEMES.len());
    assert_eq!(log.count(&["rpc{"]), 0);
}

#[tokio::test]
async fn each_call_begins_a_trace_that_its_handler_logs() {
    let Some(log) = Log::install() else { return };
    for scheme in SCHEMES {
        let (_, client) = serve(scheme).await;
        // Enough for the handler to earn running in place.
        for _ in 0..100 {
            log.clear();
            let (parent, state) = client.look().await.unwrap();
            let id = format!("trace_id={}", trace_of(&parent));
            assert_eq!(log.count(&[&id, "\"server\"", "Relay/look", "looking"]), 1);
            assert_eq!(log.count(&[&id, "\"client\"", "\"OK\"", "close"]), 1);
            assert_eq!(state, None);
        }
        assert_ne!(client.look().await.unwrap(), client.look().await.unwrap());
    }
}

#[tokio::test]
async fn a_given_context_passes_through_nested_calls_and_both_protocols() {
    let Some(_log) = Log::install() else { return };
    for (first, second) in [("shm", "http"), ("http", "tcp")] {
        let ((_, client), (next, _)) = (serve(first).await, serve(second).await);
        for spawn in [false, true] {
            let call = client
                .pass(next.clone(), spawn)
                .metadata("tracestate", "a=1,b=2");
            let call = call.metadata("traceparent", format!("00-{TRACE}-{SPAN}-01"));
            let (parent, state) = call.await.unwrap();
            assert_eq!(trace_of(&parent), TRACE);
            assert!(parent.is_some_and(|parent| parent.ends_with("-01") && !parent.contains(SPAN)));
            assert_eq!(state.unwrap(), "a=1,b=2");
        }
    }
}

#[tokio::test]
async fn a_server_begins_a_new_trace_after_a_malformed_parent() {
    let Some(_log) = Log::install() else { return };
    for scheme in SCHEMES {
        let (address, _) = serve(scheme).await;
        let channel = Channel::builder(&address).interceptor(|mut request| {
            let metadata = request.metadata_mut();
            metadata.insert("traceparent", format!("ff-{TRACE}-{SPAN}-01").parse()?);
            metadata.insert("tracestate", "a=1".parse()?);
            Ok(request)
        });
        let client = RelayClient::from(channel.lazy());
        let (parent, state) = client.pass(address, false).await.unwrap();
        assert_ne!(trace_of(&parent), TRACE);
        assert_eq!(state, None);
    }
}

#[tokio::test]
async fn spans_cover_a_stream_to_its_end() {
    let Some(log) = Log::install() else { return };
    for scheme in SCHEMES {
        log.clear();
        let mut numbers = serve(scheme).await.1.count(3).await.unwrap();
        numbers.message().await.unwrap();
        assert_eq!(log.count(&["\"client\"", "close"]), 0);
        assert_eq!(numbers.trailers().await.unwrap_err().code(), Code::DataLoss);
        assert_eq!(log.count(&["Relay/count", "trace_id", "counting"]), 4);
        until(|| log.count(&["DATA_LOSS", "close"]) == 2).await;
    }
}

#[tokio::test]
async fn a_call_through_layers_has_one_span_on_each_side() {
    let Some(log) = Log::install() else { return };
    for scheme in SCHEMES {
        log.clear();
        let address = serve_with(Server::builder().layer(Identity::new()), scheme).await;
        let channel = Channel::balanced([address]).layer(Identity::new()).lazy();
        RelayClient::from(channel).persist().await.unwrap();
        assert_eq!(log.count(&["\"server\"", "persisting"]), 1);
        until(|| log.count(&["\"server\"", "close"]) == 1).await;
        assert_eq!(log.count(&["\"client\"", "close"]), 1);
    }
}

#[tokio::test]
async fn a_peers_message_stays_text() {
    let Some(log) = Log::install() else { return };
    let (_, client) = serve("tcp").await;
    let call = client.fail(Code::Internal.into(), "first\n\u{1b}[2Jsecond".into());
    call.await.unwrap_err();
    assert_eq!(log.count(&["\"client\"", "first", "second"]), 1);
    assert_eq!(log.count(&["\u{1b}[2J"]), 0);
}

#[tokio::test]
async fn a_flood_of_bad_connections_makes_a_few_lines() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let Some(log) = Log::install() else { return };
    let server = Server::builder().bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr().socket_addr().unwrap();
    tokio::spawn(server.serve());
    for _ in 0..200 {
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        socket.write_all(b"?").await.unwrap();
        _ = socket.read_to_end(&mut Vec::new()).await;
    }
    let lines = log.count(&["turned a connection away"]);
    assert!((1..=30).contains(&lines), "{lines}");
}
