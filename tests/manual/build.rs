//! Joins the tutorial's Rust blocks into one program, and generates what `include_proto!` reads in
//! the manual.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const TUTORIAL: &str = "../../docs/tutorial.md";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={TUTORIAL}");
    let (mut program, mut is_rust) = (String::new(), false);
    for line in fs::read_to_string(TUTORIAL)?.lines() {
        match line.trim_start().strip_prefix("```") {
            Some(language) => is_rust = language.starts_with("rust"),
            None if is_rust => program += line,
            None => {}
        }
        // Other lines stay as blank ones, so an error's line number is that of the page.
        program.push('\n');
    }
    let folder = env::var("OUT_DIR")?;
    fs::write(Path::new(&folder).join("tutorial.rs"), program)?;

    ringcall_codegen::configure().compile_protos(&["proto/thermometer.proto"], &["proto"])?;
    Ok(())
}
