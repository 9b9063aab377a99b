//! Spans, trace context and metrics, over ringcall's own protocol and over gRPC.

mod logs;
mod metrics;
mod open_telemetry;
mod relay;
