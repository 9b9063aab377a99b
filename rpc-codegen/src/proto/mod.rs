//! The front end for `.proto` files: protox-parse parses, and prost-build writes the messages.

pub(crate) mod builder;
mod docs;
pub(crate) mod inline;
mod load;
mod names;
mod packages;
mod repair;
mod schema;
mod service;
mod tree;
pub(crate) mod views;

/// Generated code is not the user's to fix, so their lints do not apply to it.
const ALLOW: &str = "#[allow(dead_code, deprecated, missing_docs, non_camel_case_types, \
    unreachable_patterns, unreachable_pub, unused_qualifications, \
    clippy::all, clippy::nursery, clippy::pedantic)]";

/// Whether a path given to an option selects the item with this full name. As in prost-build,
/// `.a.b` selects what is under it, `b.C` whatever ends in it, and `.` everything.
fn selects(path: &str, full_name: &str) -> bool {
    match path.strip_prefix('.') {
        Some("") => true,
        Some(prefix) => format!("{full_name}.").starts_with(&format!("{prefix}.")),
        None => format!(".{full_name}").ends_with(&format!(".{path}")),
    }
}
