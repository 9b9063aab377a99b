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

mod address;
mod body;
mod buffer;
mod client;
pub mod codec;
mod connection;
mod counters;
mod deadline;
mod envelope;
mod fork;
#[cfg(feature = "grpc")]
mod grpc;
pub mod inspect;
pub mod metadata;
mod method;
pub mod middleware;
mod peer;
mod protocol;
mod region;
mod server;
mod settings;
mod status;
mod streaming;
#[doc(hidden)]
pub mod stub;
pub mod telemetry;
mod timer;
mod transport;

pub use address::Address;
pub use body::Body;
pub use buffer::*;
pub use bytes::{self, Bytes};
pub use client::{Call, Channel, ChannelBuilder};
pub use connection::Spin;
pub use counters::Counters;
pub use envelope::{Context, IntoRequest, IntoStreamingRequest, Request, Response};
pub use futures_core::Stream;
#[cfg(feature = "grpc")]
pub use grpc::Health;
pub use http::Extensions;
pub use metadata::MetadataMap;
pub use method::{Method, Shape};
pub use peer::{Peer, Process, Transport};
pub use region::{Completion, Operation, Region, RegionHandle, RemoteRegion};
pub use server::{Routes, Server, ServerBuilder, Service};
pub use status::{Code, Status};
pub use streaming::{Sender, Streaming};
pub use stub::exports::*;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub use transport::fuzz;
pub use transport::rdma::exports::*;
#[cfg(feature = "tls")]
pub use transport::tls::{Certificate, CertificateDer, ClientTlsConfig, Identity, ServerTlsConfig};
pub use {prost, prost_types, serde};
