//! Makes doc tests of the Rust blocks in docs/.

/// Gives each page a module, which names its tests.
macro_rules! pages {
    ($($module:ident: $file:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../docs/", $file))]
            mod $module {}
        )*

        /// The pages whose blocks are doc tests.
        pub const PAGES: &[&str] = &[$($file),*];
    };
}

// The tutorial is not here, since its blocks build on each other: see tests/tutorial.rs.
pages! {
    architecture: "architecture.md",
    balancing: "balancing.md",
    cli: "cli.md",
    codecs: "codecs.md",
    failure: "failure.md",
    grpc: "grpc.md",
    kubernetes: "kubernetes.md",
    middleware: "middleware.md",
    migrating: "migrating.md",
    performance: "performance.md",
    protobuf: "protobuf.md",
    rdma: "rdma.md",
    regions: "regions.md",
    security: "security.md",
    services: "services.md",
    telemetry: "telemetry.md",
    testing: "testing.md",
    transports: "transports.md",
    tuning: "tuning.md",
    ucx: "ucx.md",
    views: "views.md",
    zero_copy: "zero-copy.md",
}
