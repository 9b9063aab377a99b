//! Spans and metrics of calls. docs/telemetry.md is their manual.
//!
//! Spans need only a `tracing` subscriber that takes the target `ringcall::rpc` at `DEBUG`. Metrics
//! need a recorder of the `metrics` crate, and [`enable_metrics`].

mod call_counts;
mod connections;
#[cfg(feature = "opentelemetry")]
mod open_telemetry;
mod report;
mod span;
mod w3c;

use call_counts::Timing;
pub(crate) use connections::count_connection;
pub use report::{enable_metrics, flush_metrics};
pub use span::in_current_trace;
use span::{Entered, Scope};

use crate::protocol::Side;
use crate::types::{Address, Code, MetadataMap, Method, Peer, Shape, Status};

/// Stands for every method that a server does not have, so that no peer can make up labels.
pub(crate) static UNKNOWN: Method = Method::new("", "_OTHER", Shape::Unary, "");

/// Whether a server has anything to record or pass on, for a call whose metadata `has` some keys.
#[inline]
pub(crate) fn observes(has: impl FnOnce(&str) -> bool) -> bool {
    call_counts::is_on() || span::may_be_on() || has(w3c::PARENT)
}

/// Whom a client calls.
pub(crate) struct Target {
    pub(crate) is_grpc: bool,
    /// Unless the channel has several.
    pub(crate) address: Option<Address>,
}

/// One side's record of one call. If it is dropped before its end, the call was cancelled.
#[derive(Default)]
pub(crate) struct Observation {
    timing: Option<Timing>,
    scope: Scope,
}

impl Observation {
    /// Begins a client's call, and puts its trace context in `metadata`.
    #[inline]
    pub(crate) fn begin_client(
        &mut self,
        method: &'static Method,
        metadata: &mut MetadataMap,
        target: impl Fn() -> Target,
    ) {
        if span::may_be_on() || Scope::is_ambient() {
            self.scope = Scope::client(method, metadata, &target);
        }
        self.timing = Timing::begin(Side::Client, method);
    }

    /// Begins a server's call, to a method that it may not have.
    #[inline]
    pub(crate) fn begin_server(
        &mut self,
        method: Option<&'static Method>,
        metadata: &MetadataMap,
        peer: &Peer,
    ) {
        let method = method.unwrap_or(&UNKNOWN);
        if span::may_be_on() || metadata.contains_key(w3c::PARENT) {
            self.scope = Scope::server(method, metadata, peer);
        }
        self.timing = Timing::begin(Side::Server, method);
    }

    /// Whether it has begun, and has not ended.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.timing.is_some() || self.scope.is_traced()
    }

    /// Puts this thread inside the call's span.
    #[inline]
    pub(crate) fn enter(&self) -> Option<Entered> {
        self.scope.enter()
    }

    /// The call's span, for code that cannot borrow this.
    #[cfg(feature = "grpc")]
    pub(crate) fn scope(&self) -> Scope {
        self.scope.clone()
    }

    /// Ends the call with `status`, or else well. Only the first end counts.
    #[inline]
    pub(crate) fn end(&mut self, status: Option<&Status>) {
        if let Some(timing) = self.timing.take() {
            timing.end(status.map_or(Code::Ok, Status::code));
        }
        if self.scope.is_traced() {
            std::mem::take(&mut self.scope).end(status);
        }
    }

    #[cold]
    fn abandon(&mut self) {
        self.end(Some(&crate::service::middleware::abandoned(None)));
    }
}

impl Drop for Observation {
    #[inline]
    fn drop(&mut self) {
        if self.is_open() {
            self.abandon();
        }
    }
}

/// gRPC's names of the codes, by their numbers.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

fn method_name(method: &Method) -> String {
    match std::ptr::eq(method, &UNKNOWN) {
        true => method.name().into(),
        false => method.to_string(),
    }
}

fn side_name(side: Side) -> &'static str {
    match side {
        Side::Client => "client",
        Side::Server => "server",
    }
}
