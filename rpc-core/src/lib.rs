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
//! # Defining a service
//!
//! | To | Use |
//! |---|---|
//! | Start from a Rust trait | [`service`], and [`message`] for its types |
//! | Start from a `.proto` file | [`proto!`], or [`include_proto!`] with a build script |
//! | Choose how messages are encoded | [`codec`] |
//! | Read protobuf messages in place | [`View`] |
//! | Stream requests or replies | [`Streaming`], [`Sender`] |
//! | Fail a call | [`Status`] and its [`Code`], or a type of your own and [`CallError`] |
//!
//! # Serving and calling
//!
//! | To | Use |
//! |---|---|
//! | Listen | [`Server`], [`ServerBuilder`] |
//! | Connect to one server or several | [`Channel`], [`ChannelBuilder`] |
//! | Choose a transport | [`Address`], [`Transport`], [`RdmaOptions`] |
//! | Give a call a timeout or metadata | [`Call`], [`Request`], [`Response`], [`MetadataMap`] |
//! | Learn, in a handler, who calls and until when | [`Context`], [`Peer`] |
//! | Keep state for each client, and free it when that has gone | [`Connection`] |
//! | Run code around every call | [`middleware`] |
//! | Take a replica out of service | [`Health`] |
//! | Compress over gRPC | [`CompressionEncoding`], [`Compression`], [`Compressed`] |
//! | Trade CPU time for latency | [`Spin`] |
//!
//! # Moving large data
//!
//! | To | Use |
//! |---|---|
//! | Send bytes with no copy | [`Pool`], [`Buffer`], [`Bytes`] |
//! | Let the peer read or write memory with no handler | [`Region`], [`Access`], [`RegionHandle`] |
//! | Open the same memory to many peers | [`SharedBuffer`] |
//! | Read or write the peer's memory | [`RemoteRegion`], [`Operation`], [`PendingOperation`], [`Completion`] |
//!
//! # Watching it run
//!
//! | To | Use |
//! |---|---|
//! | Get spans and metrics | [`telemetry`] |
//! | Ask a server what it serves | [`inspect`] |
//! | See what a connection has done | [`Counters`] |
//! | List this host's RDMA devices | [`RdmaSurvey`] |
//!
//! # Working without generated code
//!
//! A proxy or a tool names a [`Method`], and handles each [`Body`] as encoded [`Payload`]s. It
//! calls with [`Channel::call`], and serves by implementing [`Service`].
//!
//! # Settings
//!
//! A value outside a setting's range is refused with [`Code::InvalidArgument`], and a message that
//! names the setting and the range. The error comes from the first step that can return one: the
//! setter if it returns a `Result`, and otherwise `bind`, `connect` or a lazy channel's calls.
//!
//! # Features
//!
//! None is on by default. Shared memory and TCP need none.
//!
//! | Feature | Adds |
//! |---|---|
//! | `rdma` | RDMA, linked to libibverbs and librdmacm |
//! | `rdma-dlopen` | The same, with the libraries loaded at run time |
//! | `ucx` | UCX, linked to libucp |
//! | `tls` | TLS and mutual TLS: `ServerTlsConfig`, `ClientTlsConfig` |
//! | `tls-native-roots` | The same, and `ClientTlsConfig::with_native_roots` |
//! | `grpc` | gRPC clients and servers as peers: `ServerBuilder::accept_grpc`, and conversions to and from tonic's `Status` |
//! | `http` | The same, and other HTTP requests on that port: `ServerBuilder::http_service`, `grpc_web` |
//! | `rkyv` | The codec `Rkyv`, whose messages are read in place |
//! | `opentelemetry` | Spans that join the traces of tracing-opentelemetry |
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

// For the generated views of the well-known types.
extern crate self as ringcall;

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

// Defining a service.
pub use ringcall_macros::{async_trait, message, proto, service};
pub use service::codec;
pub use service::codec::view::{View, public as view};
#[doc(inline)]
pub use service::stub::{CallError, RequestStream};
pub use types::{Code, Result, Sender, Status, Streaming};

// Serving and calling.
pub use client::{Call, Channel, ChannelBuilder};
pub use connection::Spin;
#[cfg(feature = "http")]
pub use server::{GrpcService, HttpBody, HttpService};
pub use server::{Health, Server, ServerBuilder};
pub use service::middleware;
#[doc(no_inline)]
pub use service::middleware::GrpcMethod;
pub use transport::rdma::RdmaOptions;
#[cfg(feature = "tls")]
pub use transport::tls::{Certificate, CertificateDer, ClientTlsConfig, Identity, ServerTlsConfig};
pub use types::{
    Address, Compressed, Compression, CompressionEncoding, Connection, Context, IntoRequest,
    IntoStreamingRequest, MetadataMap, Peer, Process, Request, Response, Transport, metadata,
};

// Moving large data.
pub use connection::region::{
    Exposable, Operation, PendingOperation, Region, RegionHandle, RemoteRegion,
};
pub use memory::{Access, Buffer, Pool, SharedBuffer};
pub use protocol::Completion;

// Watching it run.
pub use client::inspect;
pub use service::telemetry;
pub use transport::rdma::{RdmaAttributes, RdmaDevice, RdmaGid, RdmaPort, RdmaSurvey};
pub use types::Counters;

// Working without generated code.
pub use memory::{Body, Payload, PayloadReader, PayloadWriter};
pub use server::{Routes, Service};
pub use types::{Method, Shape};

// Other crates, at the versions that the signatures and generated code use.
#[doc(no_inline)]
pub use bytes::{self, Bytes};
#[doc(no_inline)]
pub use futures_core::Stream;
#[doc(no_inline)]
pub use http::Extensions;
#[cfg(feature = "rkyv")]
pub use rkyv;
pub use {prost, prost_types, serde};

// For generated code, the fuzzers and the benchmark. None of it is stable.
#[doc(hidden)]
pub use service::stub;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub use transport::fuzz;
#[cfg(feature = "rdma-model")]
#[doc(hidden)]
pub use transport::rdma::RdmaModel;
