//! Middleware, and gRPC in both directions.

mod balancing;
mod bare;
mod calls;
mod cut_streams;
mod interop;
mod limits;
mod middleware;
mod outcomes;
mod parity;
mod probe;
mod reconnection;
mod tls;
mod versions;
mod views;
