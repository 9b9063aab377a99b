//! Generated code as the public API of a crate, where clippy, rustdoc and doctests see all of it.

/// Every awkward file, from the build script.
pub mod awkward {
    ringcall::include_proto!("all");
}

/// One package by its protobuf name, which has keywords.
pub mod keywords {
    ringcall::include_proto!("awkward.type.async");
}

/// Awkward files from the macro, beside names that hide the prelude's.
#[allow(dead_code)]
pub mod inline {
    struct Box;
    struct Option;
    struct Send;
    struct Vec;
    type Result = ();

    ringcall::proto!(
        "outer.proto",
        "comments.proto",
        "names.proto",
        "proto2.proto",
        includes = ["../../../proto/awkward"],
        run_to_completion = ["Twin.Name"],
    );
}

/// What the build script's options give.
pub mod options {
    include!(concat!(env!("OUT_DIR"), "/options/awkward.rs"));
    include!(concat!(env!("OUT_DIR"), "/options/awkward.calls.rs"));
}

/// Every awkward file again, with views.
pub mod viewed {
    ringcall::include_proto!("views/all");
}

/// The services of Debian's grpc-proto package.
#[cfg(feature = "grpc-proto")]
pub mod debian {
    ringcall::include_proto!("debian/all");
}

pub mod traits;
