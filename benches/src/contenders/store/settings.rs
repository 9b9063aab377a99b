//! openraft's settings, which are the same in every row.

use replicated_store::{HEARTBEAT, config};

pub(super) fn settings() -> openraft::Config {
    config(HEARTBEAT)
}
