//! Runs the generator as a user's build script does.

fn main() -> Result<(), ringcall_codegen::Error> {
    ringcall_codegen::compile_protos("../../../proto/catalogue.proto")
}
