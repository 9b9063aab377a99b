//! The other frameworks.

mod iceoryx2;
mod tarpc;
pub(super) mod tonic;

use super::contender::Contender;

pub(super) fn contenders() -> Vec<Contender> {
    let files = [
        iceoryx2::contenders(),
        tarpc::contenders(),
        tonic::contenders(),
    ];
    files.into_iter().flatten().collect()
}
