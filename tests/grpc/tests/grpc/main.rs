//! Middleware, and gRPC in both directions.

mod balancing;
mod bare;
mod calls;
mod cluster;
mod compression;
mod cut_streams;
mod discovery;
mod flow_control;
mod http_port;
mod in_memory;
mod interop;
mod journal;
mod limits;
mod listening;
mod middleware;
mod options;
mod outcomes;
mod parity;
mod probe;
mod reconnection;
mod statuses;
mod tls;
mod tonic_names;
mod versions;
mod views;
