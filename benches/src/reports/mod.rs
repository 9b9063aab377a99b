//! The results of a run, as JSON, tables and plots.

#[cfg(feature = "plots")]
pub(crate) mod plots;
pub(crate) mod report;
pub(crate) mod tables;
