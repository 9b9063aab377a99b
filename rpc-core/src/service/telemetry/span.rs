//! The `tracing` span of a call, and its place in a trace.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;
use tracing::{Level, Span};
use tracing_core::Kind;
use tracing_core::callsite::DefaultCallsite;

#[cfg(feature = "opentelemetry")]
use super::open_telemetry::place;
use super::w3c::TraceContext;
use super::{CODES, method_name, side_name};
use crate::protocol::Side;
use crate::types::{Code, MetadataMap, Method, Peer, Status};

thread_local! {
    /// The call whose code this thread is running.
    static CURRENT: RefCell<Scope> = const { RefCell::new(Scope(None)) };
}

/// Stands for the spans of calls, so that subscribers can say once that they never want them.
/// `span_enabled!` would also ask them each time, and leave per-layer filters expecting a span.
static ANY_CALL: DefaultCallsite = DefaultCallsite::new(&tracing_core::metadata! {
    name: "rpc",
    target: "ringcall::rpc",
    level: Level::INFO,
    fields: &[],
    callsite: &ANY_CALL,
    kind: Kind::SPAN,
});

#[inline]
pub(super) fn may_be_on() -> bool {
    Level::INFO <= LevelFilter::current() && !ANY_CALL.interest().is_never()
}

/// Without OpenTelemetry, nothing else gives a span its place in a trace.
#[cfg(not(feature = "opentelemetry"))]
fn place(_: &Span, _: Option<&TraceContext>) -> Option<TraceContext> {
    None
}

/// Keeps `future` in the span and the trace of the handler that calls this. A task that a handler
/// spawns is otherwise outside both.
///
/// ```
/// # async fn handler() {
/// tokio::spawn(ringcall::telemetry::in_current_trace(async { /* more calls */ }));
/// # }
/// ```
pub fn in_current_trace<F: Future>(future: F) -> impl Future<Output = F::Output> {
    Scope::current().around(future)
}

/// A call's span, if a subscriber wants it.
#[derive(Clone, Default)]
pub(crate) struct Scope(Option<Arc<Traced>>);

struct Traced {
    span: Span,
    side: Side,
    context: TraceContext,
}

macro_rules! call_span {
    ($side:expr, $method:expr $(, $parent:expr)?) => {
        tracing::info_span!(
            target: "ringcall::rpc",
            $(parent: $parent,)?
            "rpc",
            otel.name = method_name($method),
            otel.kind = side_name($side),
            rpc.system.name = "ringcall",
            rpc.method = method_name($method),
            network.peer.address = Empty,
            network.peer.port = Empty,
            trace_id = Empty,
            span_id = Empty,
            rpc.response.status_code = Empty,
            "error.type" = Empty,
            otel.status_description = Empty,
        )
    };
}

impl Scope {
    #[inline(never)]
    pub(super) fn client(method: &Method, metadata: &mut MetadataMap) -> Self {
        let span = call_span!(Side::Client, method);
        let scope = Self::new(span, Side::Client, metadata);
        if let Some(traced) = &scope.0 {
            traced.context.write(metadata);
        }
        scope
    }

    #[inline(never)]
    pub(super) fn server(method: &Method, metadata: &MetadataMap, peer: &Peer) -> Self {
        let span = call_span!(Side::Server, method, None);
        if let Some(address) = peer.remote_addr().filter(|_| !span.is_disabled()) {
            span.record("network.peer.address", address.ip().to_string());
            span.record("network.peer.port", i64::from(address.port()));
        }
        Self::new(span, Side::Server, metadata)
    }

    /// Places `span` under the parent that `metadata` names, or a client's under its handler.
    fn new(span: Span, side: Side, metadata: &MetadataMap) -> Self {
        if span.is_disabled() {
            return Self(None);
        }
        let named = TraceContext::read(metadata);
        let context = place(&span, named.as_ref()).unwrap_or_else(|| {
            let handler = Self::current().0.filter(|_| side == Side::Client);
            let parent = named.or_else(|| Some(handler?.context.clone()));
            parent.map_or_else(TraceContext::root, TraceContext::child)
        });
        span.record("trace_id", format_args!("{:032x}", context.trace));
        span.record("span_id", format_args!("{:016x}", context.span));
        Self(Some(Arc::new(Traced {
            span,
            side,
            context,
        })))
    }

    fn current() -> Self {
        let current = CURRENT.try_with(|current| current.borrow().clone());
        current.unwrap_or_default()
    }

    /// Makes this the thread's current scope, and returns the one that was.
    fn install(self) -> Self {
        let outer = CURRENT.try_with(|current| current.replace(self));
        outer.unwrap_or_default()
    }

    #[inline]
    pub(super) fn is_traced(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<Entered> {
        self.0.as_ref().map(Entered::new)
    }

    /// Polls `future` inside the span.
    pub(crate) async fn around<F: Future>(self, future: F) -> F::Output {
        let mut future = pin!(future);
        poll_fn(|cx| {
            let _entered = self.enter();
            future.as_mut().poll(cx)
        })
        .await
    }

    #[inline(never)]
    pub(super) fn end(self, status: Option<&Status>) {
        let Some(traced) = self.0 else { return };
        let code = CODES[status.map_or(Code::Ok, Status::code) as usize];
        traced.span.record("rpc.response.status_code", code);
        if let Some(status) = status.filter(|status| is_fault(traced.side, status.code())) {
            traced.span.record("error.type", code);
            // `Display` escapes the message, which may be a peer's, and of any length.
            let description = format!("{:.500}", status.to_string());
            traced.span.record("otel.status_description", description);
        }
    }
}

/// Whether a span has failed. A server that turns a bad request down has not.
fn is_fault(side: Side, code: Code) -> bool {
    match code {
        Code::Ok => false,
        Code::Unknown
        | Code::DeadlineExceeded
        | Code::Unimplemented
        | Code::Internal
        | Code::Unavailable
        | Code::DataLoss => true,
        _ => side == Side::Client,
    }
}

/// Keeps this thread in a call's span, and makes that the parent of the calls that it begins.
pub(crate) struct Entered {
    _span: EnteredSpan,
    outer: Scope,
}

impl Entered {
    #[inline(never)]
    fn new(traced: &Arc<Traced>) -> Self {
        Self {
            _span: traced.span.clone().entered(),
            outer: Scope(Some(traced.clone())).install(),
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        std::mem::take(&mut self.outer).install();
    }
}
