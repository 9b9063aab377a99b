//! The other frameworks.

mod iceoryx2;
#[cfg(feature = "ruapc")]
mod ruapc;
mod tarpc;
pub(super) mod tonic;

use super::contender::Contender;

pub(super) fn contenders() -> Vec<Contender> {
    let files = [
        iceoryx2::contenders(),
        #[cfg(feature = "ruapc")]
        ruapc::contenders(),
        tarpc::contenders(),
        tonic::contenders(),
    ];
    files.into_iter().flatten().collect()
}
