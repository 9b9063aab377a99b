//! Microsecond RPC over RDMA, shared memory and TCP, from a trait or a `.proto` file.
//!
//! ```
//! use ringcall::{Server, Status};
//!
//! #[ringcall::service]
//! trait Greeter {
//!     async fn greet(&self, name: &str) -> Result<String, Status>;
//! }
//!
//! struct Friendly;
//!
//! impl Greeter for Friendly {
//!     async fn greet(&self, name: &str) -> Result<String, Status> {
//!         Ok(format!("Hello, {name}!"))
//!     }
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Status> {
//!     let service = GreeterServer::new(Friendly);
//!     let server = Server::builder().add_service(service).bind("127.0.0.1:0").await?;
//!     let address = server.local_addr();
//!     tokio::spawn(server.serve());
//!
//!     let greeter = GreeterClient::connect(address).await?;
//!     assert_eq!(greeter.greet("you").await?, "Hello, you!");
//!     Ok(())
//! }
//! ```
//!
//! Start from [`service`] or [`proto!`], then [`Server`] and [`Channel`]. [`Address`] lists the
//! transports.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

// The rooms, each of which imports only from those below it: see docs/architecture.md.
mod client;
mod server;

mod service;

mod connection;

mod transport;

mod protocol;

mod memory;

mod types;

mod sys;

pub use bytes::{self, Bytes};
pub use client::{Call, Channel, ChannelBuilder, inspect};
pub use connection::Spin;
pub use connection::region::{Operation, Region, RegionHandle, RemoteRegion};
pub use futures_core::Stream;
pub use http::Extensions;
pub use memory::*;
pub use protocol::Completion;
#[cfg(feature = "grpc")]
pub use server::Health;
pub use server::{Routes, Server, ServerBuilder, Service};
#[doc(hidden)]
pub use service::stub;
pub use service::stub::exports::*;
pub use service::{codec, middleware, telemetry};
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub use transport::fuzz;
pub use transport::rdma::exports::*;
#[cfg(feature = "tls")]
pub use transport::tls::{Certificate, CertificateDer, ClientTlsConfig, Identity, ServerTlsConfig};
pub use types::{
    Address, Code, Context, Counters, IntoRequest, IntoStreamingRequest, MetadataMap, Method, Peer,
    Process, Request, Response, Sender, Shape, Status, Streaming, Transport, metadata,
};
pub use {prost, prost_types, serde};
