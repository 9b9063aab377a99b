//! What is compared. Each contender has a server and a client, and lists its variants.

mod contender;
mod floors;
#[cfg(feature = "peers")]
mod peers;
mod ringcall;
mod sockets;
#[cfg(feature = "peers")]
mod store;
mod tls;

use std::sync::LazyLock;

use anyhow::{Context, Result};

use self::contender::Contender;
pub(crate) use self::ringcall::name as ringcall_name;

static ALL: LazyLock<Vec<Contender>> = LazyLock::new(|| {
    let folders = [
        ringcall::contenders(),
        floors::contenders(),
        #[cfg(feature = "peers")]
        peers::contenders(),
        #[cfg(feature = "peers")]
        store::contenders(),
    ];
    folders.into_iter().flatten().collect()
});

pub(crate) fn find(name: &str) -> Result<&'static Contender> {
    let found = ALL.iter().find(|contender| contender.name == name);
    found.with_context(|| format!("this build has no contender named {name}"))
}
