//! What a round asks of a contender: a scenario, and the ways in which it can be varied.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::handler::Handler;
use crate::figures::show;

/// How long a silent peer lives in [`Scenario::Stop`] and [`Scenario::Cut`]. The other scenarios
/// leave each contender's default.
pub(crate) const KEEPALIVE: Duration = Duration::from_millis(500);

/// The time from a reply to the next call in [`Scenario::InTurn`].
pub(crate) const GAP: Duration = Duration::from_micros(5);

/// How long the slow handler of [`Scenario::BesideBlocked`] keeps its thread.
pub(crate) const BLOCK: Duration = Duration::from_millis(20);

/// The timeout of the calls of [`Scenario::Overload`].
pub(crate) const PATIENCE: Duration = Duration::from_millis(50);

/// The load that every other is a variation of.
pub(crate) const BASE: Load = Load {
    scenario: Scenario::Echo,
    size: 32,
    in_flight: 1,
    connections: 1,
    rate: 0,
    stub: Stub::Proto,
    caller: CallerKind::Spawned,
    handler: Handler::Returns,
    placement: Placement::Pinned,
    extra: Extra::Nothing,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) scenario: Scenario,
    /// The bytes of payload in a request, and in its reply.
    pub(crate) size: usize,
    pub(crate) in_flight: usize,
    /// Each call in flight takes the next connection. Any that are left over stay idle.
    pub(crate) connections: usize,
    /// The calls that are due each second, in [`Scenario::OpenLoop`].
    pub(crate) rate: u32,
    pub(crate) stub: Stub,
    pub(crate) caller: CallerKind,
    pub(crate) handler: Handler,
    pub(crate) placement: Placement,
    pub(crate) extra: Extra,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Scenario {
    /// Each caller makes one call after another.
    Echo,
    /// This many echoes under callgrind, with spinning off.
    Counted(u32),
    /// One caller takes the connections in turn, and computes for [`GAP`] between calls.
    InTurn,
    /// Quick calls on the last connection, while a handler of the first keeps its thread.
    BesideBlocked(Blocking),
    /// Calls begin when they are due, whether or not earlier ones have ended.
    OpenLoop,
    /// An echo of a message with some 30 fields of mixed types.
    Nested,
    /// An echo of a message with 1,000 small entries.
    Repeated,
    /// One endless stream of replies.
    Download,
    /// One stream of requests.
    Upload,
    /// An echo of messages inside one call that streams both ways.
    Chat,
    /// The time from having an address to having the first reply.
    Connect,
    /// The CPU that a connection uses after its last call.
    Idle,
    /// How much later a timer and a socket are served on the runtime of a busy connection.
    Neighbours,
    /// Small calls while 8 MiB messages stream in on the same connection.
    BesideStream,
    /// A pooled buffer goes to a server that does not read it.
    HandOver,
    /// The client writes every byte of a pooled buffer, and the server reads every byte.
    WriteAndRead,
    /// Callers get blocks out of the server's pool, over RDMA.
    Blocks,
    /// One read after another of a region that the server exposes.
    RegionRead,
    /// Each caller appends one entry after another, and the replies are empty.
    Appends,
    /// The time that both sides spend on an echo, on a NIC that costs nothing.
    OwnTime,
    /// The time for pending calls to fail after the server gets SIGKILL.
    Kill,
    /// The same after SIGSTOP.
    Stop,
    /// The same after the link goes down.
    Cut,
    /// A server whose handler computes for `micros` is offered so many `times` what it can handle.
    Overload { times: u32, micros: u64 },
    /// Small calls while the same connection has reads of 4 MiB pending.
    BesideReads,
    /// Each caller has one write after another committed by a Raft store of three processes.
    Store,
}

/// Which of ringcall's stubs is called.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stub {
    /// From a `.proto` file, with prost.
    Proto,
    /// From a trait, with MessagePack.
    Trait,
    /// From a trait, with rkyv.
    Rkyv,
}

/// Where calls are made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CallerKind {
    /// A task for each call in flight.
    Spawned,
    /// The body of `main`, for one call in flight.
    Main,
    /// One `FuturesUnordered` in the body of `main`.
    Unordered,
}

/// How the slow handler of [`Scenario::BesideBlocked`] keeps its thread.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Blocking {
    Sleep,
    /// The same sleep, inside `block_in_place`.
    InPlace,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Placement {
    /// A core and a current-thread runtime for each process.
    Pinned,
    /// The same, but both processes have the same core.
    OneCore,
    /// What a plain `#[tokio::main]` gives when both processes have the same one core.
    OneCoreMain,
    /// This many worker threads in each process, and no pinning.
    Workers(usize),
    /// What a plain `#[tokio::main]` gives: a worker thread for each core, and no pinning.
    Unpinned,
    /// A current-thread runtime for each process, and no pinning: for more processes than cores.
    Floating,
}

/// One departure from a contender's usual settings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Extra {
    Nothing,
    NoSpin,
    Deadline,
    /// Two entries on each request, one of which the handler reads.
    Metadata,
    /// One that does nothing, on both sides.
    Interceptor,
    Tls,
    /// One channel to two servers, which share a process.
    Balanced,
    /// The same, after each server has stopped once and the channel has connected to it again.
    Reconnected,
    /// A client's interceptor sets a bearer token, and a server's checks it.
    Token,
    /// `tracing_subscriber::fmt()` at its default level, on both sides.
    Logger,
    /// A service's call: `Token`, `Deadline`, `Reconnected` and `Logger` together.
    Service,
    /// ringcall counts and times the calls on both sides. No recorder is installed, since it
    /// would hear of them only once a second. The peers have no such thing built in.
    Metrics,
    /// A `tracing` subscriber takes the program's own target at `INFO`, and not ringcall's.
    Subscriber,
    /// tonic's own sizes of HTTP/2 windows and frames.
    StockWindows,
    /// tonic sends the appends of [`Scenario::Store`] in one lasting call.
    StreamedAppends,
}

impl Extra {
    /// Whether it is `part`, or a service's call of which that is a part.
    pub(crate) fn has(self, part: Self) -> bool {
        use Extra::{Balanced, Deadline, Logger, Reconnected, Service, Token};
        match (self, part) {
            (Service, Token | Deadline | Logger | Balanced | Reconnected) => true,
            (Reconnected, Balanced) => true,
            _ => self == part,
        }
    }
}

impl Load {
    pub(crate) fn keepalive(self) -> Option<Duration> {
        matches!(self.scenario, Scenario::Stop | Scenario::Cut).then_some(KEEPALIVE)
    }

    /// Whether [`figure`](Self::figure) is a speed at which the frameworks compete.
    pub(crate) fn is_a_race(self) -> bool {
        use Scenario::{Chat, Connect, Download, Echo, Nested, OpenLoop, Repeated, Upload};
        matches!(
            self.scenario,
            Echo | OpenLoop | Nested | Repeated | Download | Upload | Chat | Connect
        )
    }

    /// The figure that says most about this load.
    pub(crate) fn figure(self) -> &'static str {
        match self.scenario {
            Scenario::Download | Scenario::Upload => "messages_per_s",
            Scenario::Idle => "cpu_of_both_percent",
            Scenario::Neighbours => "socket_p99_ns",
            Scenario::BesideStream => "p99_ns",
            Scenario::Kill | Scenario::Stop | Scenario::Cut => "max_time_to_fail_ns",
            Scenario::OwnTime => "own_time_ns",
            Scenario::Overload { .. } => "rate_kept_percent",
            Scenario::BesideReads => "max_reads_waited_for",
            Scenario::Store | Scenario::Appends => "calls_per_s",
            _ if self.in_flight > 1 => "calls_per_s",
            _ => "p50_ns",
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, calls) = (show("bytes", self.size as f64), self.in_flight);
        let rate = show("per_s", self.rate.into());
        match self.scenario {
            Scenario::Echo => write!(f, "{size} echo, {calls} in flight"),
            Scenario::Counted(calls) => write!(f, "{calls} echoes of {size} under callgrind"),
            Scenario::InTurn => write!(f, "{size} echo on each connection in turn, {GAP:?} apart"),
            Scenario::BesideBlocked(how) => {
                let how = match how {
                    Blocking::Sleep => "blocks",
                    Blocking::InPlace => "is in block_in_place",
                };
                write!(
                    f,
                    "the slowest {size} echo while a handler {how} for {BLOCK:?}"
                )
            }
            Scenario::OpenLoop => write!(f, "{size} echo, {rate} calls due each second"),
            Scenario::Nested => write!(f, "echo of 32 nested fields"),
            Scenario::Repeated => write!(f, "echo of 1,000 small entries"),
            Scenario::Download => write!(f, "a stream of {size} replies"),
            Scenario::Upload => write!(f, "a stream of {size} requests"),
            Scenario::Chat => write!(f, "{size} echo inside a two-way stream, {calls} in flight"),
            Scenario::Connect => write!(f, "connecting, and the first call"),
            Scenario::Idle => write!(f, "idle connection"),
            Scenario::Neighbours => write!(f, "a timer and a socket, later than with no calls by"),
            Scenario::BesideStream => write!(f, "{size} echo beside 8 MiB messages"),
            Scenario::HandOver => write!(f, "{size} pooled, handed over unread"),
            Scenario::WriteAndRead => write!(f, "{size} pooled, written and read"),
            Scenario::Blocks => write!(f, "{size} pooled blocks, {calls} in flight"),
            Scenario::RegionRead => write!(f, "{size} region read"),
            Scenario::Appends => write!(f, "{size} appends from {calls} tasks"),
            Scenario::OwnTime => write!(f, "{size} echo on a NIC that costs nothing"),
            Scenario::Kill => write!(f, "SIGKILL, {calls} pending"),
            Scenario::Stop => write!(f, "SIGSTOP, {calls} pending, keepalive {KEEPALIVE:?}"),
            Scenario::Cut => write!(f, "dead link, {calls} pending, keepalive {KEEPALIVE:?}"),
            Scenario::Store => write!(f, "{size} writes to three Raft nodes, {calls} in flight"),
            Scenario::Overload { times, micros } => write!(
                f,
                "{times} times the peak rate of {micros} us handlers, timeouts of {PATIENCE:?}"
            ),
            Scenario::BesideReads => write!(f, "{size} echo beside {calls} reads of 4 MiB"),
        }?;
        if self.connections > 1 {
            write!(f, ", {} connections", self.connections)?;
        }
        if let Placement::Workers(workers) = self.placement {
            write!(f, ", {workers} unpinned workers")?;
        }
        let departures = [
            match self.caller {
                CallerKind::Spawned => None,
                CallerKind::Main => Some("from the body of main"),
                CallerKind::Unordered => Some("in FuturesUnordered"),
            },
            match self.handler {
                Handler::Returns => None,
                Handler::Awaits => Some("a handler that awaits"),
                Handler::AsksActor => Some("a handler that asks an actor task"),
                Handler::Overlaps => Some("a handler that computes for 10 us"),
                Handler::Computes => Some("a handler that computes for 1 ms"),
            },
            match self.placement {
                Placement::Pinned | Placement::Workers(_) => None,
                Placement::OneCoreMain => Some("multi-thread runtimes, both on one core"),
                Placement::OneCore => Some("both processes on one core"),
                Placement::Unpinned => Some("unpinned multi-thread runtimes"),
                Placement::Floating => Some("unpinned current-thread runtimes"),
            },
            match self.extra {
                Extra::Nothing | Extra::StockWindows | Extra::StreamedAppends => None,
                Extra::NoSpin => Some("spinning off"),
                Extra::Deadline => Some("with a deadline"),
                Extra::Metadata => Some("with metadata"),
                Extra::Interceptor => Some("with interceptors"),
                Extra::Tls => Some("inside TLS"),
                Extra::Balanced => Some("balanced over two servers"),
                Extra::Reconnected => Some("balanced over two servers, after reconnecting"),
                Extra::Token => Some("with a token"),
                Extra::Logger => Some("with a logger"),
                Extra::Service => {
                    Some("with a token, a deadline, a logger and a reconnected balanced channel")
                }
                Extra::Metrics => Some("with ringcall's metrics on"),
                Extra::Subscriber => Some("with a subscriber to other spans"),
            },
        ];
        let mut departures = departures.into_iter().flatten();
        departures.try_for_each(|text| write!(f, ", {text}"))
    }
}
