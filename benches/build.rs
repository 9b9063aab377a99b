//! Generates the messages, which every framework and codec shares, ringcall's and tonic's stubs,
//! and 199 method names.

const DERIVES: &str = "#[derive(serde::Serialize, serde::Deserialize)]
    #[derive(ringcall::rkyv::Archive, ringcall::rkyv::Serialize, ringcall::rkyv::Deserialize)]
    #[derive(ringcall::codec::Fingerprint)]
    #[rkyv(crate = ringcall::rkyv)]";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    ringcall_codegen::configure()
        .message_attribute(".", DERIVES)
        .views("bench.Document")
        .views("bench.Payload")
        .compile_protos(&["../proto/bench.proto"], &["../proto"])?;
    #[cfg(feature = "peers")]
    {
        let folder = std::path::Path::new(&std::env::var("OUT_DIR")?).join("peers");
        std::fs::create_dir_all(&folder)?;
        tonic_prost_build::configure()
            .out_dir(&folder)
            .extern_path(".bench", "crate::pb")
            .compile_fds(protox::compile(["bench.proto"], ["../proto"])?)?;
        tonic_prost_build::configure()
            .out_dir(&folder)
            .compile_fds(protox::compile(["store.proto"], ["."])?)?;
        println!("cargo::rerun-if-changed=store.proto");
        let others: String = (1..200).map(|n| format!(" echo_{n}")).collect();
        let wide = format!("echoes!(Wide WideClient{others});");
        std::fs::write(folder.join("wide.rs"), wide)?;
    }
    Ok(())
}
