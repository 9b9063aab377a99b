//! Middleware, and gRPC in both directions.

mod balancing;
mod bare;
mod calls;
mod interop;
mod middleware;
mod parity;
mod probe;
mod reconnection;
mod tls;
