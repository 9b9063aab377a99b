//! Lets tracing-opentelemetry's layer name the spans, where the subscriber has one.

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::w3c::TraceContext;

/// Puts a new span under `parent`, if that is given, and returns the ids that the layer chose.
pub(super) fn place(span: &Span, parent: Option<&TraceContext>) -> Option<TraceContext> {
    if let Some(parent) = parent {
        span.set_parent(remote(parent)).ok()?;
    }
    ids(&span.context())
}

#[inline]
pub(super) fn is_in_span() -> bool {
    Context::map_current(Context::has_active_span)
}

/// The span that this thread is in.
pub(super) fn current() -> Option<TraceContext> {
    Context::map_current(ids)
}

pub(super) fn remote(parent: &TraceContext) -> Context {
    Context::new().with_remote_span_context(SpanContext::new(
        parent.trace.into(),
        parent.span.into(),
        TraceFlags::new(parent.flags),
        true,
        parent.state.parse().unwrap_or_default(),
    ))
}

fn ids(context: &Context) -> Option<TraceContext> {
    let span = context.span();
    let ids = span.span_context();
    ids.is_valid().then(|| TraceContext {
        trace: u128::from_be_bytes(ids.trace_id().to_bytes()),
        span: u64::from_be_bytes(ids.span_id().to_bytes()),
        flags: ids.trace_flags().to_u8(),
        state: ids.trace_state().header(),
    })
}
