//! Every page is compiled, hides no Rust from the compiler, and has no dead link.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ringcall_tests_manual::PAGES;

/// What a block may be marked as. Any other mark could keep rustdoc from compiling Rust.
const LANGUAGES: &[&str] = &["rust", "rust,no_run", "proto", "sh", "text", "toml", "yaml"];

/// The pages that are not in docs/.
const OTHERS: &[&str] = &[
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "rpc-core/WIRE.md",
];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn docs() -> impl Iterator<Item = PathBuf> {
    let entries = root().join("docs").read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "md"))
}

fn pages() -> impl Iterator<Item = PathBuf> {
    docs().chain(OTHERS.iter().map(|name| root().join(name)))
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
            let fence = |fence| line.trim_start().strip_prefix(fence);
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
fn every_page_is_compiled() {
    let name = |path: PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    let mut missing: BTreeSet<_> = docs().map(name).collect();
    missing.retain(|page| page != "tutorial.md" && !PAGES.contains(&page.as_str()));
    assert!(missing.is_empty(), "add {missing:?} to src/lib.rs");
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
