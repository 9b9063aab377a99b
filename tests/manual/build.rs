//! Makes doc tests of every page in docs/, joins the tutorial's Rust blocks into one program, and
//! generates what `include_proto!` reads in the manual.

use std::error::Error;
use std::path::Path;
use std::{env, fs, io};

const DOCS: &str = "../../docs";

/// Its blocks build on each other, so they cannot be doc tests.
const TUTORIAL: &str = "../../docs/tutorial.md";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={DOCS}");
    let out = env::var("OUT_DIR")?;
    fs::write(Path::new(&out).join("pages.rs"), modules(DOCS.as_ref())?)?;
    fs::write(Path::new(&out).join("tutorial.rs"), program(TUTORIAL)?)?;
    ringcall_codegen::configure().compile_protos(&["proto/thermometer.proto"], &["proto"])?;
    Ok(())
}

/// A module for each page in `folder` and below it, which has the page as its documentation.
fn modules(folder: &Path) -> io::Result<String> {
    let mut code = String::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let name = stem.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        if path.is_dir() {
            code += &format!("mod folder_{name} {{ {} }}\n", modules(&path)?);
        } else if path.extension().is_some_and(|end| end == "md") && path != Path::new(TUTORIAL) {
            let file = path.canonicalize()?;
            code += &format!("#[doc = include_str!({file:?})] mod page_{name} {{}}\n");
        }
    }
    Ok(code)
}

/// The page's Rust. Other lines stay as blank ones, so an error's line number is that of the page.
fn program(page: &str) -> io::Result<String> {
    let (mut program, mut is_rust) = (String::new(), false);
    for line in fs::read_to_string(page)?.lines() {
        match line.trim_start().strip_prefix("```") {
            Some(language) => is_rust = language.starts_with("rust"),
            None if is_rust => program += line,
            None => {}
        }
        program.push('\n');
    }
    Ok(program)
}
