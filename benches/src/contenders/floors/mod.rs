//! The floors: what a transport, a wake-up or a codec costs with no framework on it.

mod alone;
mod perftest;
mod shm;
mod tcp;
mod wake;

use super::contender::Contender;

pub(super) fn contenders() -> Vec<Contender> {
    let files = [
        alone::contenders(),
        perftest::contenders(),
        shm::contenders(),
        tcp::contenders(),
        wake::contenders(),
    ];
    files.into_iter().flatten().collect()
}
