//! No page hides Rust from the compiler, or has a dead link.

use std::fs;
use std::path::{Path, PathBuf};

/// What a block may be marked as. Any other mark could keep rustdoc from compiling Rust.
const LANGUAGES: &[&str] = &["rust", "rust,no_run", "proto", "sh", "text", "toml", "yaml"];

const PLACES: &[&str] = &[
    "docs",
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "rpc-core/WIRE.md",
];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pages_in(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => (entries.flat_map(|entry| pages_in(entry.unwrap().path()))).collect(),
        Err(_) if path.extension().is_some_and(|end| end == "md") => vec![path],
        Err(_) => Vec::new(),
    }
}

fn pages() -> impl Iterator<Item = PathBuf> {
    PLACES.iter().flat_map(|place| pages_in(root().join(place)))
}

#[derive(Default)]
struct Page {
    /// The text outside the blocks.
    prose: String,
    /// How each block is marked.
    languages: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (mut page, mut in_block) = (Self::default(), false);
        for line in fs::read_to_string(path).unwrap().lines() {
            let fence = |fence| line.trim_start_matches([' ', '>']).strip_prefix(fence);
            if let Some(language) = fence("```").or(fence("~~~")) {
                in_block = !in_block;
                page.languages.extend(in_block.then(|| language.into()));
            } else if !in_block {
                page.prose.extend([line, "\n"]);
            }
        }
        page
    }

    /// The targets of its links and images.
    fn links(&self) -> impl Iterator<Item = &str> {
        let starts = self.prose.split("](").skip(1);
        starts.filter_map(|rest| Some(rest.split_once(')')?.0))
    }

    /// Whether GitHub gives one of its headings this anchor.
    fn has_anchor(&self, anchor: &str) -> bool {
        let mut headings = self.prose.lines().filter(|line| line.starts_with('#'));
        headings.any(|heading| {
            let title = heading.trim_start_matches('#').trim().to_lowercase();
            let is_kept = |c: &char| c.is_alphanumeric() || matches!(c, '-' | '_');
            (title.replace(' ', "-").chars().filter(is_kept)).eq(anchor.chars())
        })
    }
}

/// Whether a link on the page at `from` leads to a file, and to a heading if it names one.
fn resolves(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => from.to_owned(),
        _ => from.parent().unwrap().join(file),
    };
    target.exists() && (anchor.is_empty() || Page::read(&target).has_anchor(anchor))
}

#[test]
fn no_rust_block_is_ignored() {
    for path in pages() {
        for language in Page::read(&path).languages {
            assert!(
                LANGUAGES.contains(&language.as_str()),
                "{path:?} has a block marked {language:?}; use one of {LANGUAGES:?}"
            );
        }
    }
}

#[test]
fn every_relative_link_resolves() {
    let mut dead = Vec::new();
    for path in pages() {
        for link in Page::read(&path).links() {
            if !link.contains("://") && !resolves(&path, link) {
                dead.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(dead.is_empty(), "dead links: {dead:#?}");
}

#[test]
fn the_architecture_names_files_that_exist() {
    let page = Page::read(&root().join("docs/architecture.md"));
    let code = page.prose.split('`').skip(1).step_by(2);
    for file in code.filter(|code| code.contains('/')) {
        let exists = |folder| root().join(folder).join(file).exists();
        assert!(exists("rpc-core/src") || exists("."), "there is no {file}");
    }
}
