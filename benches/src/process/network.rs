//! The addresses of a round, and the networks that some rows are given.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::job::load::Scenario;
use crate::job::{Job, Side, Transport};

/// The two ends of the veth pair that [`Scenario::Cut`] gives TCP, each in a namespace of its own.
const NEAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

fn cuts(job: &Job, transport: Transport) -> bool {
    job.load.scenario == Scenario::Cut && job.transport == transport
}

/// The command that starts `program`, with its arguments, as one side of `job`.
///
/// UCX gets a network namespace because `ucx_perftest` listens on every address.
pub(super) fn command(job: &Job, side: Side, program: &[OsString]) -> Result<Command> {
    let lanes = job.transport.ucx_lanes();
    let (namespaces, set_up) = match side {
        Side::Client if lanes.is_some() || cuts(job, Transport::Tcp) => {
            ("-rn", "ip link set lo up".to_owned())
        }
        Side::Server if cuts(job, Transport::Tcp) => {
            let pair = "ip link add far type veth peer name near netns $PPID";
            let up = format!("ip address add {FAR}/24 dev far; ip link set far up");
            ("-n", format!("{pair}; {up}"))
        }
        _ => {
            let mut command = Command::new(&program[0]);
            command.args(&program[1..]);
            return Ok(command);
        }
    };
    let mut command = Command::new("unshare");
    command.args([namespaces, "sh", "-ec"]);
    command.arg(format!("{SBIN}; {set_up}; exec \"$0\" \"$@\""));
    command.args(program);
    if let Some(lanes) = lanes {
        command.envs([("UCX_TLS", lanes), ("UCX_NET_DEVICES", "lo")]);
    }
    Ok(command)
}

/// What the server of `job` binds.
pub(crate) fn any_port(job: &Job) -> Result<SocketAddr> {
    let address = match job.rdma {
        _ if cuts(job, Transport::Tcp) => FAR.into(),
        _ if cuts(job, Transport::Rdma) => guest("RDMA_VM_ADDR_B")?.parse()?,
        Some(device) if job.transport == Transport::Rdma => device,
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    Ok((address, 0).into())
}

/// The same as one of ringcall's addresses, which names the transport.
pub(crate) fn address(job: &Job) -> Result<String> {
    Ok(format!("{}://{}", job.transport.scheme(), any_port(job)?))
}

/// The address of the client's RDMA device, where the route alone would not cross the guest's pair.
pub(crate) fn client_device(job: &Job) -> Result<Option<IpAddr>> {
    let address = cuts(job, Transport::Rdma).then(|| Ok(guest("RDMA_VM_ADDR_A")?.parse()?));
    address.transpose()
}

/// Brings up the link that [`Scenario::Cut`] takes down, once the server has started.
pub(crate) async fn join(job: &Job) -> Result<()> {
    if cuts(job, Transport::Tcp) {
        shell(format!(
            "ip address add {NEAR}/24 dev near; ip link set near up"
        ))
        .await?;
    } else if cuts(job, Transport::Rdma) {
        lose("0%").await?;
    }
    Ok(())
}

/// Takes the server's end of the link down, or has the guest's pair drop every packet: taking an
/// interface down under a busy Soft-RoCE device hangs the guest.
pub(crate) async fn cut(job: &Job, server: u32) -> Result<()> {
    match job.transport {
        Transport::Rdma => lose("100%").await,
        _ => {
            shell(format!(
                "nsenter --net --target {server} ip link set far down"
            ))
            .await
        }
    }
}

async fn lose(share: &str) -> Result<()> {
    let ends = [guest("RDMA_VM_LINK_A")?, guest("RDMA_VM_LINK_B")?];
    let lines = ends.map(|end| format!("tc qdisc replace dev {end} root netem loss {share}"));
    shell(lines.join("; ")).await
}

const SBIN: &str = "PATH=$PATH:/usr/sbin:/sbin";

async fn shell(line: String) -> Result<()> {
    let mut shell = tokio::process::Command::new("sh");
    let status = shell.arg("-ec").arg(format!("{SBIN}; {line}")).status();
    ensure!(status.await?.success(), "`{line}` failed");
    Ok(())
}

/// A variable that `scripts/rdma-vm -2` sets in its guest.
pub(crate) fn guest(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set: use scripts/bench --rdma"))
}

/// Whether this is the Soft-RoCE guest, whose timings mean something only as ratios.
pub(crate) fn emulated() -> bool {
    guest("RDMA_VM_ADDR").is_ok()
}
