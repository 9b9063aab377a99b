//! Tries each transport, by a call from this process to itself.

use std::net::IpAddr;
use std::time::Duration;

use ringcall::{Channel, RdmaDevice, RdmaOptions, RdmaSurvey, Server, Status, Transport, inspect};

use super::{Check, host};

const HAS_RDMA: bool = cfg!(any(feature = "rdma", feature = "rdma-dlopen"));

const ADD_RDMA: &str = "\
to add it, on Debian: apt install cmake libclang-dev libibverbs1 librdmacm1 ibverbs-providers
then repeat your `cargo install` of ringcall-cli with `--features rdma-dlopen`";

const ADD_DEVICE: &str = "\
with a NIC, load its kernel driver; with none, Soft-RoCE makes a device of any Ethernet interface:
modprobe rdma_rxe && rdma link add rxe0 type rxe netdev INTERFACE";

const SHOW_DEVICE: &str = "\
`modprobe rdma_ucm`, and install ibverbs-providers; a container needs `--device /dev/infiniband`";

const ADD_UCX: &str = "\
to add it, on Debian: apt install libucx-dev libclang-dev pkg-config
then repeat your `cargo install` of ringcall-cli with `--features ucx`";

/// One check, or for RDMA one for each address that a device has.
pub(super) async fn check(transport: Transport, survey: &Result<RdmaSurvey, Status>) -> Vec<Check> {
    let name = transport.scheme();
    let check = match (transport, survey) {
        (Transport::Rdma, _) if !HAS_RDMA => {
            let devices = host::entries("/sys/class/infiniband").join(", ");
            let devices = if devices.is_empty() {
                "no RDMA device"
            } else {
                &devices
            };
            let finding = format!("this program was built without RDMA; the kernel has {devices}");
            Check::new(name, false, finding).fix(ADD_RDMA)
        }
        (Transport::Rdma, Ok(survey)) => return rdma(survey).await,
        (Transport::Rdma, Err(status)) => Check::new(name, false, status.message()),
        (Transport::Ucx, _) if !cfg!(feature = "ucx") => {
            Check::new(name, false, "this program was built without UCX").fix(ADD_UCX)
        }
        _ => match call_self(transport, RdmaOptions::new()).await {
            Ok(()) => Check::new(name, true, format!("{transport} works")),
            Err(status) => Check::new(name, false, status.message()),
        },
    };
    vec![check]
}

async fn rdma(survey: &RdmaSurvey) -> Vec<Check> {
    let failed = |finding| Check::new(Transport::Rdma.scheme(), false, finding);
    if let Some(problem) = &survey.problem {
        let remedy = if survey.devices.is_empty() {
            ADD_DEVICE
        } else {
            SHOW_DEVICE
        };
        return vec![failed(problem.clone()).fix(remedy)];
    }
    let mut checks = Vec::new();
    for device in &survey.devices {
        let (name, addresses) = (&device.name, addresses(device));
        if let Some(problem) = &device.problem {
            checks.push(failed(format!("{name}: {problem}")));
        } else if !device.ports.iter().any(|port| port.active) {
            let remedy = "check its cable and `ip link set INTERFACE up`; InfiniBand also needs a subnet manager";
            checks.push(failed(format!("{name} has no active port")).fix(remedy));
        } else if addresses.is_empty() {
            let remedy = "give its interface one with `ip address add`; on InfiniBand, first `modprobe ib_ipoib`";
            checks.push(failed(format!("{name} has no IP address")).fix(remedy));
        } else {
            for ip in addresses {
                let call = async {
                    call_self(Transport::Rdma, RdmaOptions::new().local_address(ip)?).await
                };
                checks.push(match call.await {
                    Ok(()) => Check::new(
                        Transport::Rdma.scheme(),
                        true,
                        format!("RDMA works on {name} at {ip}"),
                    ),
                    Err(status) => failed(format!("{name} at {ip}: {}", status.message())),
                });
            }
        }
    }
    checks
}

/// The IP addresses of the device's interfaces.
fn addresses(device: &RdmaDevice) -> Vec<IpAddr> {
    let belongs = |name: &String| device.ports.iter().any(|port| port.netdevs.contains(name));
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    // A link-local IPv6 address needs the hello on its own interface.
    let usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    interfaces
        .iter()
        .filter(|i| belongs(&i.name))
        .map(|i| i.ip())
        .filter(usable)
        .collect()
}

/// The hello is on loopback, so the server is closed to other hosts.
async fn call_self(transport: Transport, rdma: RdmaOptions) -> Result<(), Status> {
    let address = format!("{}://127.0.0.1:0", transport.scheme());
    let server = Server::builder().rdma(rdma.clone()).bind(address).await?;
    let channel = Channel::builder(server.local_addr()).rdma(rdma).lazy();
    let (ended, end) = tokio::sync::oneshot::channel::<()>();
    let call = async move {
        let _ended = ended;
        inspect::ping(&channel)
            .timeout(Duration::from_secs(15))
            .await
    };
    // The server ends in order, so that what it has pinned is free for the next trial.
    let (called, served) = tokio::join!(call, server.serve_with_shutdown(end));
    called.and(served)
}
