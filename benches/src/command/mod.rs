//! What the command line asks for.

pub(crate) mod options;
pub(crate) mod selection;
