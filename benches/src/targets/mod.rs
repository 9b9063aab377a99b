//! What ringcall aims for, and whether a run met it.

mod list;
pub(crate) mod verdicts;
