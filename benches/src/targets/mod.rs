//! What ringcall aims for, and whether a run met it.

mod list;
mod target;
mod verdicts;

pub(crate) use self::target::Verdict;
pub(crate) use self::verdicts::judge;
