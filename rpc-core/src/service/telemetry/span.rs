//! The `tracing` span of a call, and its place in a trace.

use std::cell::{Cell, RefCell};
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
use super::open_telemetry::{self, place};
use super::w3c::TraceContext;
use super::{CODES, Target, method_name, side_name};
use crate::protocol::Side;
use crate::types::{Code, MetadataMap, Method, Peer, Place, Status};

thread_local! {
    /// The call whose code this thread is running.
    static CURRENT: RefCell<Scope> = const { RefCell::new(Scope(None)) };
    /// The scopes that it is in. With no destructor, this is quicker to ask.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Stands for the spans of calls, so that subscribers can say once that they never want them.
/// `span_enabled!` would also ask them each time, and leave per-layer filters expecting a span.
static ANY_CALL: DefaultCallsite = DefaultCallsite::new(&tracing_core::metadata! {
    name: "rpc",
    target: "ringcall::rpc",
    level: Level::DEBUG,
    fields: &[],
    callsite: &ANY_CALL,
    kind: Kind::SPAN,
});

#[inline]
pub(super) fn may_be_on() -> bool {
    Level::DEBUG <= LevelFilter::current() && !ANY_CALL.interest().is_never()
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

/// A call's place in a trace, if it has one, with its span if a subscriber wants that.
#[derive(Clone, Default)]
pub(crate) struct Scope(Option<Arc<Traced>>);

struct Traced {
    span: Span,
    side: Side,
    context: TraceContext,
}

macro_rules! call_span {
    ($side:expr, $method:expr $(, $parent:expr)?) => {
        tracing::debug_span!(
            target: "ringcall::rpc",
            $(parent: $parent,)?
            "rpc",
            otel.name = method_name($method),
            otel.kind = side_name($side),
            rpc.system.name = Empty,
            rpc.method = method_name($method),
            server.address = Empty,
            server.port = Empty,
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
    /// Whether this thread's code may be in a trace.
    #[inline]
    pub(super) fn is_ambient() -> bool {
        #[cfg(feature = "opentelemetry")]
        if open_telemetry::is_in_span() {
            return true;
        }
        DEPTH.get() > 0
    }

    /// Puts the trace context of a new call in `metadata`.
    #[inline(never)]
    pub(super) fn client(
        method: &Method,
        metadata: &mut MetadataMap,
        target: &dyn Fn() -> Target,
    ) -> Self {
        let parent = TraceContext::read(metadata).or_else(Self::ambient);
        let scope = Self::new(Side::Client, parent, || {
            let span = call_span!(Side::Client, method);
            if !span.is_disabled() {
                note_target(&span, target());
            }
            span
        });
        if let Some(traced) = &scope.0 {
            traced.context.write(metadata);
        }
        scope
    }

    #[inline(never)]
    pub(super) fn server(method: &Method, metadata: &MetadataMap, peer: &Peer) -> Self {
        Self::new(Side::Server, TraceContext::read(metadata), || {
            let span = call_span!(Side::Server, method, None);
            note_system(&span, peer.is_grpc());
            if let Some(address) = peer.remote_addr().filter(|_| !span.is_disabled()) {
                span.record("network.peer.address", address.ip().to_string());
                span.record("network.peer.port", i64::from(address.port()));
            }
            span
        })
    }

    /// Makes a span under `parent`. A call that gets none stands where its parent does.
    fn new(side: Side, parent: Option<TraceContext>, span: impl FnOnce() -> Span) -> Self {
        let span = match parent.as_ref().is_none_or(TraceContext::is_sampled) {
            true => span(),
            false => Span::none(),
        };
        let context = match span.is_disabled() {
            true => parent,
            false => {
                let context = place(&span, parent.as_ref())
                    .unwrap_or_else(|| parent.map_or_else(TraceContext::root, TraceContext::child));
                span.record("trace_id", format_args!("{:032x}", context.trace));
                span.record("span_id", format_args!("{:016x}", context.span));
                Some(context)
            }
        };
        Self(context.map(|context| {
            Arc::new(Traced {
                span,
                side,
                context,
            })
        }))
    }

    /// The trace that this thread's code is in.
    fn ambient() -> Option<TraceContext> {
        #[cfg(feature = "opentelemetry")]
        if let Some(context) = open_telemetry::current() {
            return Some(context);
        }
        Some(Self::current().0?.context.clone())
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

fn note_system(span: &Span, is_grpc: bool) {
    span.record("rpc.system.name", if is_grpc { "grpc" } else { "ringcall" });
}

fn note_target(span: &Span, Target { is_grpc, address }: Target) {
    note_system(span, is_grpc);
    match address.map(|address| address.place) {
        Some(Place::Network(place)) => {
            let (host, port) = place.rsplit_once(':').unwrap_or_default();
            span.record("server.address", host.trim_matches(['[', ']']));
            span.record("server.port", port.parse::<i64>().ok());
        }
        Some(Place::File(path)) => _ = span.record("server.address", path.to_str()),
        None => {}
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
    /// Where the call has no span, the parent of those that its handler makes.
    #[cfg(feature = "opentelemetry")]
    _parent: Option<opentelemetry::ContextGuard>,
    outer: Scope,
}

impl Entered {
    #[inline(never)]
    fn new(traced: &Arc<Traced>) -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self {
            _span: traced.span.clone().entered(),
            #[cfg(feature = "opentelemetry")]
            _parent: (traced.span.is_disabled())
                .then(|| open_telemetry::remote(&traced.context).attach()),
            outer: Scope(Some(traced.clone())).install(),
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        std::mem::take(&mut self.outer).install();
    }
}
