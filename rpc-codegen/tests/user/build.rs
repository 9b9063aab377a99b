//! Runs the generator as a user's build script does.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ringcall_codegen::configure;

const AWKWARD: &str = "../../../proto/awkward";
const DEBIAN: &str = "/usr/share/grpc-proto";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    configure()
        .include_file("all.rs")
        .views("Bare")
        .compile_protos(&protos_under(AWKWARD.as_ref())?, &[AWKWARD])?;
    configure()
        .out_dir(out.join("options"))
        .build_server(false)
        .extern_path(".awkward.inner", "crate::awkward::awkward::inner")
        .type_attribute("Note.Line", "#[ringcall::message]")
        .field_attribute("Line.text", "#[serde(rename = \"renamed\")]")
        .bytes_as_vec(".awkward.calls")
        .bytes("Item.named")
        .compile_protos(&["outer.proto", "café au lait/calls.proto"], &[AWKWARD])?;
    configure()
        .out_dir(out.join("views"))
        .include_file("all.rs")
        .extern_path(".Bare", "crate::awkward::Bare")
        .views(".")
        .views(".awkward.viewed")
        .views("Record")
        .compile_protos(&protos_under(AWKWARD.as_ref())?, &[AWKWARD])?;
    if env::var_os("CARGO_FEATURE_GRPC_PROTO").is_some() {
        debian(&out.join("debian"))?;
    }
    Ok(())
}

fn debian(out: &Path) -> Result<(), Box<dyn Error>> {
    let mut files = protos_under(DEBIAN.as_ref())
        .map_err(|error| format!("{DEBIAN}: {error}; install grpc-proto"))?;
    // Some of the other files import what the package lacks.
    files.retain(|file| fs::read_to_string(file).is_ok_and(|text| text.contains("\nservice ")));
    let set = out.join("set.bin");
    configure()
        .out_dir(out)
        .include_file("all.rs")
        .views(".")
        .file_descriptor_set_path(&set)
        .compile_protos(&files, &[DEBIAN])?;

    let pool = prost_reflect::DescriptorPool::decode(&fs::read(set)?[..])?;
    let (services, methods) = (
        pool.services().len(),
        pool.services().map(|s| s.methods().len()).sum::<usize>(),
    );
    assert!(
        services >= 18 && methods >= 42,
        "found only {services} services and {methods} methods"
    );
    Ok(())
}

fn protos_under(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(protos_under(&path)?);
        } else if path
            .extension()
            .is_some_and(|extension| extension == "proto")
        {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
