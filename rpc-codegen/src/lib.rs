//! The code generator of ringcall, for build scripts.
//!
//! It needs no `protoc`. In `build.rs`:
//!
//! ```no_run
//! fn main() -> Result<(), ringcall_codegen::Error> {
//!     ringcall_codegen::configure().compile_protos(&["proto/greeter.proto"], &["proto"])
//! }
//! ```
//!
//! Then `ringcall::include_proto!("greeter")` brings in the package's messages and services.
#![allow(clippy::needless_doctest_main)]

mod error;
mod generate;
mod model;
mod proto;
mod runtime;
mod traits;

pub use error::Error;
pub use prost_build;
pub use proto::builder::{Builder, compile_protos, configure, load_descriptor_set, load_protos};

/// The bodies of the macros in `ringcall-macros`.
#[doc(hidden)]
pub mod macros {
    pub use crate::proto::inline::expand as proto;
    pub use crate::proto::views::well_known as well_known_views;
    pub use crate::traits::{
        expand as service, fingerprint::expand as fingerprint, message::expand as message,
    };
}
