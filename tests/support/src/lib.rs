//! What the tests of every crate share: certificates, and running a test in a process of its own.

mod certificates;
mod rerun;

pub use certificates::{Authority, Issued};
pub use rerun::{assert_passed, in_own_process, rerun};
