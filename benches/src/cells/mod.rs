//! What is measured. A cell is a load that departs from [`BASE`] in one thing, the contenders that
//! take turns under it, and how long they get.

pub(crate) mod baselines;

use indexmap::IndexSet;

use crate::contenders::ringcall_name;
use crate::job::Transport::{self, Rdma, Shm, Tcp, UcxShm, UcxTcp};
use crate::job::handler::Handler;
use crate::job::load::Scenario::{
    Appends, BesideBlocked, BesideReads, BesideStream, Blocks, Chat, Connect, Cut, Download,
    HandOver, Idle, InTurn, Kill, Neighbours, Nested, OpenLoop, Overload, OwnTime, RegionRead,
    Repeated, Stop, Store, Upload, WriteAndRead,
};
use crate::job::load::{BASE, Blocking, CallerKind, Extra, Load, Placement, Stub};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The default limit on a message, less room for the codec's own bytes.
const LIMIT: usize = 64 * MIB - 64;

const MANY: Load = Load {
    in_flight: 64,
    ..BASE
};

#[derive(Clone)]
pub(crate) struct Cell {
    pub(crate) suite: &'static str,
    pub(crate) name: String,
    pub(crate) load: Load,
    pub(crate) rounds: usize,
    pub(crate) millis: u64,
    /// Whether instructions are counted too, in the rows that allow it.
    pub(crate) instructions: bool,
    /// Those that a target compares stand close together, and so take their turns close in time.
    pub(crate) contenders: IndexSet<String>,
}

/// Every cell, for this host's transports or for RDMA. Some name contenders that a build lacks.
#[rustfmt::skip]
pub(crate) fn all(rdma: bool) -> Vec<Cell> {
    let every: &[Transport] = if rdma { &[Rdma] } else { &[Shm, UcxShm, Tcp, UcxTcp] };
    let plain: &[Transport] = if rdma { &[Rdma] } else { &[Shm, Tcp] };
    let [shm, tcp] = [&[Shm], &[Tcp]].map(|native: &[_; 1]| if rdma { &[][..] } else { native });
    let (proto, both) = (&[Stub::Proto], &[Stub::Proto, Stub::Trait]);
    let codecs = &[Stub::Proto, Stub::Trait, Stub::Rkyv];
    // Rows that stand beside the usual ones natively, and over RDMA.
    let or = |native: &'static [&str], device: &'static [&str]| if rdma { device } else { native };
    let sized = |size| Load { size, ..BASE };
    let of = |scenario, load| Load { scenario, ..load };
    let with = |extra| Load { extra, ..BASE };
    let at = |rate| Load { scenario: OpenLoop, rate, ..BASE };
    let unpinned = Load { placement: Placement::Unpinned, ..BASE };
    let grpc = or(&["tonic-into-ringcall", "tonic-tcp-stock", "ringcall-into-tonic"], &[]);
    let pooled = or(&["ringcall-shm-bare", "ringcall-shm-pooled"], &[]);
    let views = or(&["ringcall-shm-bare", "ringcall-shm-view", "ringcall-shm-view-encoded", "floor-bincode"], &[]);
    let tonic = or(&["tonic-tcp"], &[]);
    let ruapc = or(&[], &baselines::RUAPC);
    let floating = Load { placement: Placement::Floating, ..BASE };
    let workers = |workers, load| Load { placement: Placement::Workers(workers), ..load };
    let in_turn = Load { scenario: InTurn, connections: 128, ..BASE };
    let blocked = |how, connections| workers(4, Load { scenario: BesideBlocked(how), connections, ..BASE });
    let overload = |times, micros| Load { scenario: Overload { times, micros }, size: 64, in_flight: 16, ..BASE };
    let stores = or(&[
        "ringcall-shm-store", "tonic-unix-store-streamed", "tonic-unix-store",
        "ringcall-tcp-store", "tonic-tcp-store-streamed", "tonic-tcp-store",
    ], &[]);

    let suites = [
        ("small", vec![
            cell("service", with(Extra::Service), 11, 40).beside(or(&["floor-shm", "iceoryx2-shm"], &["ib_send_lat"]))
                .beside_bare(plain).beside(or(&["floor-tcp"], &[])),
            cell("lone", BASE, 11, 40).beside(or(&["iceoryx2-shm"], &["ib_send_lat"])).compare(plain, codecs).compare(every, proto)
                .beside(or(&["ucp_am_lat-shm", "ucp_am_lat-tcp"], &[])).beside(ruapc),
            cell("many", MANY, 7, 40).beside(or(&["iceoryx2-shm"], &["ib_send_bw"])).compare(plain, both).compare(every, proto).beside(ruapc),
            cell("4k", sized(4 * KIB), 7, 30).beside(or(&["iceoryx2-shm"], &[])).compare(every, proto).beside(ruapc),
            cell("rdma-model", of(OwnTime, BASE), 5, 40).beside(or(&["floor-rdma-model", "ringcall-rdma-model"], &[])),
            cell("idle", of(Idle, BASE), 1, 700).rows(every, ""),
        ]),
        ("messages", vec![
            cell("empty", sized(0), 3, 30).compare(every, proto),
            cell("512", sized(512), 3, 30).compare(every, proto),
            cell("64k", sized(64 * KIB), 3, 30).compare(every, proto),
            cell("1m", sized(MIB), 5, 50).beside(or(&["iceoryx2-shm"], &[])).compare(plain, codecs).compare(every, proto)
                .beside(or(&["ucp_am_lat-shm", "ucp_am_lat-tcp"], &[])),
            cell("8m", sized(8 * MIB), 3, 50).compare(every, proto),
            cell("limit", sized(LIMIT), 1, 300).compare(every, proto),
            cell("nested", of(Nested, BASE), 3, 30).beside(views).compare(plain, codecs).compare(every, proto),
            cell("repeated", of(Repeated, BASE), 3, 30).beside(views).compare(plain, codecs).compare(every, proto),
            cell("relay", of(Repeated, BASE), 5, 30)
                .beside(or(&["ringcall-shm-relay-view", "ringcall-shm-relay-bytes", "ringcall-shm-relay-bytes-view"], &[])),
        ]),
        ("streams", vec![
            cell("download", of(Download, BASE), 5, 40).beside(or(&["ucp_am_bw-shm"], &[])).compare(plain, both).compare(every, proto),
            cell("upload", of(Upload, BASE), 5, 40).beside(or(&["ucp_am_bw-shm"], &[])).compare(plain, both).compare(every, proto),
            cell("chat", of(Chat, BASE), 3, 30).compare(plain, both).compare(every, proto),
            cell("chat-many", of(Chat, MANY), 3, 30).compare(plain, both).compare(every, proto),
        ]),
        ("runtimes", vec![
            cell("plain-main", Load { caller: CallerKind::Main, ..unpinned }, 5, 60)
                .rows(plain, "-trait-pinned").compare(every, &[Stub::Trait]).beside(or(&[], &["ib_send_lat"])),
            cell("unpinned", unpinned, 3, 40).compare(every, proto),
            cell("unpinned-many", Load { in_flight: 64, ..unpinned }, 3, 40).compare(every, proto),
            cell("main", Load { caller: CallerKind::Main, ..BASE }, 3, 30).compare(every, proto),
            cell("unordered", Load { caller: CallerKind::Unordered, ..MANY }, 3, 30).compare(every, proto),
            cell("one-core", Load { placement: Placement::OneCore, ..BASE }, 3, 60).compare(every, proto),
            cell("one-core-main", Load { placement: Placement::OneCoreMain, caller: CallerKind::Main, ..BASE }, 5, 60).compare(plain, proto),
            cell("no-spin", with(Extra::NoSpin), 5, 30).compare(every, proto),
            cell("awaits", Load { handler: Handler::Awaits, ..BASE }, 3, 30).compare(every, proto),
            cell("awaits-many", Load { handler: Handler::Awaits, ..MANY }, 3, 30).compare(every, proto),
            cell("actor", Load { handler: Handler::AsksActor, ..BASE }, 11, 30).beside_bare(plain),
            cell("parallel", workers(2, Load { handler: Handler::Overlaps, ..MANY }), 3, 100).rows(plain, ""),
            cell("blocked", blocked(Blocking::Sleep, 1), 3, 200).rows(plain, ""),
            cell("blocked-other", blocked(Blocking::Sleep, 2), 3, 200).rows(plain, ""),
            cell("block-in-place", blocked(Blocking::InPlace, 1), 3, 200).rows(plain, ""),
            cell("block-in-place-other", blocked(Blocking::InPlace, 2), 3, 200).rows(plain, ""),
            cell("computes", Load { handler: Handler::Computes, ..BASE }, 3, 40).compare(every, proto),
            cell("neighbours", of(Neighbours, BASE), 5, 400).rows(every, ""),
        ]),
        ("load", vec![
            cell("rate-1k", at(1_000), 3, 200).beside(&["floor-pacer"]).compare(every, proto),
            cell("rate-10k", at(10_000), 3, 60).beside(&["floor-pacer"]).compare(every, proto),
            cell("rate-100k", at(100_000), 3, 40).beside(&["floor-pacer"]).compare(every, proto),
            cell("rate-1m", at(1_000_000), 3, 40).beside(&["floor-pacer"]).compare(every, proto),
        ]),
        ("connections", vec![
            cell("connect", of(Connect, BASE), 3, 30).compare(every, proto),
            cell("connect-tls", of(Connect, with(Extra::Tls)), 3, 30).compare(tcp, proto),
            cell("busy-64", Load { connections: 64, ..MANY }, 3, 40).rows(every, "-one-connection").compare(every, proto),
            cell("in-turn", in_turn, 5, 60).beside_bare(plain),
            cell("in-turn-workers", workers(4, in_turn), 5, 60).beside_bare(plain),
            cell("busy-1000", Load { connections: 1000, in_flight: 1000, ..BASE }, 1, 300).compare(plain, proto),
            cell("idle-1000", Load { connections: 1001, ..BASE }, 5, 40).rows(plain, "-one-connection").rows(plain, ""),
        ]),
        ("services", vec![
            cell("ingredients", BASE, 11, 20).rows(shm, "-token").rows(shm, "-deadline").rows(shm, "").rows(shm, "-logger")
                .rows(shm, "-balanced").rows(shm, "-reconnected"),
            cell("metadata", with(Extra::Metadata), 3, 30).compare(every, proto),
            cell("interceptor", with(Extra::Interceptor), 3, 30).compare(every, proto),
            cell("metrics", with(Extra::Metrics), 3, 30).compare(every, proto),
            cell("balanced", with(Extra::Balanced), 3, 30).compare(every, proto),
            cell("balanced-many", Load { in_flight: 64, ..with(Extra::Balanced) }, 3, 30).compare(every, proto),
            cell("tls", with(Extra::Tls), 3, 30).compare(tcp, proto),
            cell("tls-1m", Load { size: MIB, ..with(Extra::Tls) }, 3, 50).compare(tcp, proto),
            cell("surcharges", BASE, 21, 20).rows(shm, "-deadline").rows(shm, "").rows(shm, "-interceptors"),
            cell("telemetry", BASE, 21, 20).rows(shm, "-metrics").rows(shm, "").rows(shm, "-subscriber"),
            cell("methods", BASE, 21, 20).beside(or(&["ringcall-shm-1-method", "ringcall-shm-200-methods"], &[])),
            cell("grpc", BASE, 11, 40).beside(grpc),
            cell("grpc-many", MANY, 5, 50).beside(grpc),
            cell("grpc-1m", sized(MIB), 5, 50).beside(grpc),
        ]),
        ("large", vec![
            cell("hand-over", of(HandOver, sized(MIB)), 11, 20).beside(pooled),
            cell("hand-over-32m", of(HandOver, sized(32 * MIB)), 11, 20).beside(pooled),
            cell("write-and-read", of(WriteAndRead, sized(MIB)), 11, 40).beside(or(&["iceoryx2-shm-loaned", "ringcall-shm-pooled"], &[])),
            cell("blocks", of(Blocks, Load { in_flight: 8, ..sized(MIB) }), 5, 100).beside(or(&[], &["ringcall-rdma-blocks", "ib_read_bw"])),
            cell("region", of(RegionRead, sized(8)), 5, 40).rows(plain, "-region").rows(shm, "-region-into").beside(or(&[], &["ib_read_lat"])),
            cell("beside-stream", of(BesideStream, BASE), 3, 400).rows(every, "")
                .beside(or(&["tonic-unix", "tonic-unix-stock", "tonic-tcp", "tonic-tcp-stock"], &[])),
        ]),
        ("store", vec![
            cell("appends", of(Appends, BASE), 5, 40).rows(plain, "-ordered").rows(plain, "-append").rows(plain, "-one-way"),
            cell("appends-many", of(Appends, MANY), 5, 40).rows(plain, "-ordered").rows(plain, "-append").rows(plain, "-one-way"),
            cell("writes", of(Store, floating), 7, 200).beside(stores),
            cell("writes-many", of(Store, Load { in_flight: 64, ..floating }), 5, 200).beside(stores),
        ]),
        ("failure", vec![
            cell("kill", of(Kill, MANY), 5, 20).rows(every, "").beside(tonic),
            cell("stop", of(Stop, MANY), 2, 20).rows(every, "").beside(tonic),
            cell("cut", of(Cut, MANY), 2, 20).beside(or(&["ringcall-tcp"], &["ringcall-rdma"])).beside(tonic),
        ]),
        ("overload", vec![
            cell("overload-100us", overload(10, 100), 1, 800).rows(plain, "").beside(tonic).beside(or(&["tonic-into-ringcall"], &[])),
            cell("overload-10us", overload(10, 10), 1, 800).rows(plain, ""),
            cell("overload-1ms", overload(10, 1000), 1, 800).rows(plain, "").beside(tonic).beside(or(&["tonic-into-ringcall"], &[])),
            cell("overload-100x", overload(100, 100), 1, 800).rows(plain, ""),
            cell("overload-100x-1ms", overload(100, 1000), 1, 800).rows(plain, ""),
            cell("overload-clients", Load { connections: 200, ..overload(10, 1000) }, 1, 800).rows(plain, ""),
            cell("beside-reads", of(BesideReads, Load { in_flight: if rdma { 50 } else { 1000 }, ..BASE }), 1, 20).rows(plain, "").beside(tonic),
        ]),
    ];
    let cells = suites.into_iter().flat_map(|(suite, cells)| cells.into_iter().map(move |cell| Cell { suite, ..cell }));
    cells.filter(|cell| !cell.contenders.is_empty()).collect()
}

fn cell(name: &str, load: Load, rounds: usize, millis: u64) -> Cell {
    Cell {
        suite: "",
        name: name.to_owned(),
        load,
        rounds,
        millis,
        instructions: false,
        contenders: IndexSet::new(),
    }
}

impl Cell {
    fn beside(mut self, names: &[&str]) -> Self {
        let names = names.iter().map(ToString::to_string);
        self.contenders.extend(names);
        self
    }

    /// Adds one variant of ringcall on each of these transports.
    fn rows(mut self, transports: &[Transport], variant: &str) -> Self {
        let names = transports
            .iter()
            .map(|&transport| ringcall_name(transport, variant));
        self.contenders.extend(names);
        self
    }

    /// Adds ringcall on each of these transports, and then its bare call there.
    fn beside_bare(self, transports: &[Transport]) -> Self {
        let pair = |cell: Self, &one| cell.rows(&[one], "").rows(&[one], "-bare");
        transports.iter().fold(self, pair)
    }

    /// Adds these stubs of ringcall on each of these transports, with their floors and peers.
    fn compare(mut self, transports: &[Transport], stubs: &[Stub]) -> Self {
        let load = self.load;
        for &transport in transports {
            for &stub in stubs {
                self = self.beside(baselines::floors(load, transport, stub));
                self = self.rows(&[transport], baselines::variant(stub));
            }
            self = self.beside(baselines::peers(load, transport));
        }
        self
    }
}
