//! The peers and the floors that a row of ringcall is held against.

use crate::job::Transport;
use crate::job::load::{Extra, Load, Placement, Scenario, Stub};

/// The end of the name of ringcall's row for this stub.
pub(crate) fn variant(stub: Stub) -> &'static str {
    match stub {
        Stub::Proto => "",
        Stub::Trait => "-trait",
        Stub::Rkyv => "-rkyv",
    }
}

/// tonic, and tarpc if it can take the load, on the best socket that reaches as far as `transport`.
pub(crate) fn peers(load: Load, transport: Transport) -> &'static [&'static str] {
    use Scenario::{Chat, Download, Upload};
    let only_tonic = matches!(load.scenario, Download | Upload | Chat)
        || matches!(
            load.extra,
            Extra::Metadata | Extra::Interceptor | Extra::Tls
        );
    let both: &[_] = match transport.is_local() {
        // tonic balances only over TCP. tarpc has one connection, which spares it the choice.
        _ if load.extra == Extra::Balanced => &["tonic-tcp", "tarpc-tcp"],
        true => &["tonic-unix", "tarpc-unix"],
        false => &["tonic-tcp", "tarpc-tcp"],
    };
    if only_tonic { &both[..1] } else { both }
}

/// The measures of the one cost that no framework can avoid under this load. The lowest counts.
pub(crate) fn floors(load: Load, transport: Transport, stub: Stub) -> &'static [&'static str] {
    let sleeps = matches!(load.placement, Placement::OneCore | Placement::OneCoreMain)
        || load.extra == Extra::NoSpin
        || load.scenario == Scenario::Connect
        || load.scenario == Scenario::OpenLoop;
    let bare = load.scenario == Scenario::Echo && load.connections == 1;
    match (load.scenario, stub) {
        (Scenario::Nested | Scenario::Repeated, Stub::Proto) => &["floor-prost"],
        (Scenario::Nested | Scenario::Repeated, Stub::Rkyv) => &["floor-rkyv"],
        (Scenario::Nested | Scenario::Repeated, Stub::Trait) => {
            &["floor-rmp-serde", "floor-msgpack"]
        }
        // The floors of sleeping carry one call at a time, and could not keep up.
        (Scenario::OpenLoop, _) if load.rate > 1000 => &["floor-pacer"],
        _ if transport == Transport::Rdma || load.extra == Extra::Tls => &[],
        (Scenario::Connect, _) if transport.is_local() => &["floor-wake-unix"],
        _ if sleeps && transport.is_local() => &["floor-wake-pipe"],
        _ if sleeps => &["floor-wake-tcp"],
        _ if !bare || load.placement == Placement::Unpinned => &[],
        _ if !transport.is_local() => &["floor-tcp"],
        // From here up, shared memory can do with one copy, where the ring of `floor-shm` makes six.
        _ if load.size >= 64 << 10 => &["floor-copy"],
        _ => &["floor-shm"],
    }
}

/// The rows of the peer for RDMA. A target holds against the best of them.
pub(crate) const RUAPC: [&str; 3] = ["ruapc-rdma", "ruapc-rdma-stock", "ruapc-rdma-unpinned"];
