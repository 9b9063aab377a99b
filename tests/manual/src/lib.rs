//! The Rust blocks in docs/, as doc tests. The build script finds the pages.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
