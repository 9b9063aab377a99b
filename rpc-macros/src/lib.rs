//! The macros of ringcall. Use them through the `ringcall` crate.

use proc_macro::TokenStream;
use ringcall_codegen::macros;

/// Makes a trait of `async fn`s a service, and generates its client and its server.
///
/// For a trait `Store` they are `StoreClient` and `StoreServer`.
///
/// ```
/// use ringcall::{Bytes, Context, Status, Streaming};
///
/// #[ringcall::service]
/// pub trait Store {
///     async fn get(&self, key: &str) -> Result<Option<Bytes>, Status>;
///     #[rpc(run_to_completion)]
///     async fn put(&self, cx: &Context, key: &str, value: Bytes) -> Result<(), Status>;
///     async fn keys(&self, prefix: String) -> Result<Streaming<String>, Status>;
/// }
/// ```
///
/// | Option | Meaning |
/// |---|---|
/// | `#[service(name = "…")]`, `#[rpc(name = "…")]` | The name on the wire, if not the Rust name |
/// | `#[service(codec = …)]` | `MessagePack` (the default), `Prost`, `Rkyv` or your own codec |
/// | `#[service(local)]` | The state and the handlers need not be `Send`. Serve it on a current-thread runtime, on the thread that added it. |
/// | `#[rpc(ordered)]` | A connection's calls of the service's ordered methods run one at a time, in the order of their first polls |
/// | `#[rpc(one_way)]` | No reply is sent, and a call ends when the link has taken it. The server logs a failure. |
/// | `#[rpc(run_to_completion)]` | The handler finishes even if its call is dropped or times out |
/// | `#[rpc(always_spawn)]` | The handler never runs on a poller |
/// | `#[rpc(retired = ["…"])]` | The server drops these arguments, which old clients still send |
/// | `#[rpc(ignorable)]` on an argument | A server that lacks it drops it, and does not fail the call |
#[proc_macro_attribute]
pub fn service(options: TokenStream, item: TokenStream) -> TokenStream {
    macros::service(options.into(), item.into()).into()
}

/// Derives what a struct or an enum needs to be sent: serde's traits, or with `codec = Prost` or
/// `codec = Rkyv` those of that library. Its attributes, such as `#[serde(default)]`, apply.
///
/// ```
/// #[ringcall::message]
/// #[derive(Debug)]
/// pub struct Block {
///     pub offset: u64,
///     pub data: ringcall::Bytes,
/// }
/// ```
#[proc_macro_attribute]
pub fn message(options: TokenStream, item: TokenStream) -> TokenStream {
    macros::message(options.into(), item.into()).into()
}

/// Implements `Fingerprint` for the archived form of a type that derives `rkyv::Archive`.
/// `#[ringcall::message(codec = Rkyv)]` includes it.
///
/// `#[fingerprint(opaque = "uuid")]` on a field stands in for a type of another crate that has no
/// fingerprint. The field is then compared by that name and by its size.
#[proc_macro_derive(Fingerprint, attributes(fingerprint))]
pub fn fingerprint(item: TokenStream) -> TokenStream {
    macros::fingerprint(item.into()).into()
}

/// Generates the messages and services of `.proto` files, with no build script and no `protoc`.
///
/// Write `proto!("a.proto")`, or `proto!("a.proto", "b.proto", includes = ["proto"])`. Paths start
/// at the crate's `Cargo.toml`, and imports are looked up in `includes`, which default to each
/// file's folder. The result is a module for each package, with the first file's package also
/// re-exported at the top.
///
/// With `generate_default_stubs = true`, a handler that is left out fails with `Unimplemented`.
///
/// `run_to_completion`, `always_spawn`, `ordered` and `one_way` take a list such as
/// `["Service.Method", ".package.Service"]`, and do for those methods what `#[rpc(…)]` does in a
/// trait. `local = ["Service"]` does what `#[service(local)]` does.
///
/// `views = ["Service.Method"]` makes those methods take and return `View`s, which are read in
/// place. Naming a message gives it a view that a trait can use.
#[proc_macro]
pub fn proto(input: TokenStream) -> TokenStream {
    macros::proto(input.into()).into()
}

/// The views of the well-known types, for the runtime.
#[doc(hidden)]
#[proc_macro]
pub fn well_known_views(_: TokenStream) -> TokenStream {
    macros::well_known_views().into()
}

/// Does nothing. Handlers are plain `async fn`s; this lets code written for tonic keep its
/// attribute.
#[proc_macro_attribute]
pub fn async_trait(_options: TokenStream, item: TokenStream) -> TokenStream {
    item
}
