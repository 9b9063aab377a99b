//! Imports go only downward, in the runtime and in the benchmark.

use std::path::{Path, PathBuf};

/// From the top down. Modules of one row do not import each other.
const ROOMS: &[&[&str]] = &[
    &["client", "server"],
    &["service"],
    &["connection"],
    &["transport"],
    &["protocol"],
    &["memory"],
    &["types"],
    &["sys"],
];

const BENCHMARK: &[&[&str]] = &[
    &["command"],
    &["reports"],
    &["targets"],
    &["rounds"],
    &["cells"],
    &["contenders"],
    &["scenarios"],
    &["process"],
    &["job"],
    &["figures", "pb"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else {
        return vec![path.into()];
    };
    (entries.flat_map(|entry| sources(&entry.unwrap().path()))).collect()
}

/// The first segment of each path that starts at the crate's root, outside comments. `depth` is the
/// number of `super::` that lead there from this file.
fn roots(source: &str, depth: usize) -> Vec<String> {
    // A `super` in a module of tests has one more step to go.
    let (product, tests) = source.split_once("mod tests {").unwrap_or((source, ""));
    let mut found = Vec::new();
    for (code, depth) in [(product, depth), (tests, depth + 1)] {
        let code = code.lines().map(|line| line.split("//").next().unwrap());
        // `$crate` is the root as users see it.
        let code = code.collect::<Vec<_>>().join("\n").replace("$crate", "");
        for start in ["crate::".into(), "super::".repeat(depth)] {
            for rest in code.split(&start).skip(1) {
                let paths = match rest.strip_prefix('{') {
                    Some(group) => group.split('}').next().unwrap().split(',').collect(),
                    None => vec![rest],
                };
                let in_name = |c: &char| c.is_alphanumeric() || *c == '_';
                let first = |path: &str| path.trim().chars().take_while(in_name).collect();
                found.extend(paths.into_iter().map(first));
            }
        }
    }
    found.retain(|name: &String| !name.is_empty());
    found
}

fn assert_layered(folder: &str, layers: &[&[&str]]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(folder);
    let row = |name: &str| layers.iter().position(|row| row.contains(&name));
    let (mut imports, mut wrong) = (0, Vec::new());
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let segments: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).collect();
        let (own, depth) = match segments[..] {
            ["lib" | "main"] => continue,
            [.., "mod"] => (segments[0], segments.len() - 1),
            _ => (segments[0], segments.len()),
        };
        let own_row = row(own).unwrap_or_else(|| panic!("{} is in no layer", file.display()));
        for name in roots(&std::fs::read_to_string(&file).unwrap(), depth) {
            imports += 1;
            if name != own && row(&name).is_none_or(|row| row <= own_row) {
                wrong.push(format!("{} imports {name}", path.display()));
            }
        }
    }
    assert!(imports > 0 && wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn each_room_of_the_runtime_imports_only_from_those_below_it() {
    assert_layered("rpc-core/src", ROOMS);
}

#[test]
fn each_layer_of_the_benchmark_imports_only_from_those_below_it() {
    assert_layered("benches/src", BENCHMARK);
}

#[test]
fn every_form_of_import_is_found() {
    let source =
        "use crate::a::X; // crate::no\nuse crate::{b, c::Y};\nsuper::super::d::f(super::no)";
    assert_eq!(roots(source, 2), ["a", "b", "c", "d"]);
}
