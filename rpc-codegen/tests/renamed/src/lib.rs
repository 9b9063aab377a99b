//! Every macro and the build script, where `::ringcall` means nothing.
#![allow(dead_code)]

mod built {
    fast_rpc::include_proto!("shop.v1");
}

mod inline {
    fast_rpc::proto!("../../../proto/catalogue.proto", views = ["Catalogue.Echo"]);
}

/// A module of the user's keeps its name.
mod ringcall {
    #[fast_rpc::message]
    pub(crate) struct Plain(u8);
}

#[fast_rpc::message(codec = Prost)]
struct Protobuf {
    #[prost(uint32, tag = 1)]
    number: u32,
}

#[fast_rpc::message(codec = Rkyv)]
struct Archive(u8);

#[fast_rpc::service]
trait Named<T> {
    #[cfg_attr(true, rpc(always_spawn))]
    async fn send(&self, a: crate::ringcall::Plain, b: T) -> Result<T, fast_rpc::Status>;
}

#[fast_rpc::service(codec = Rkyv)]
trait Bare {
    async fn send(&self, archive: Archive) -> Result<(), fast_rpc::Status>;
}
