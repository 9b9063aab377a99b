//! Asks each device what it can do.

use std::net::Ipv6Addr;
use std::{io, ptr};

use libc::c_int;

use super::card::memlock;
use super::channel::RawChannel;
use super::queue_pair::initial_attributes;
use super::sys::{self, Handle, created};
use super::{Shape, cannot, sysfs};
use crate::transport::rdma::survey::{RdmaAttributes, RdmaDevice, RdmaGid, RdmaPort, RdmaSurvey};
use crate::types::Status;

/// The bits of `ibv_qp_create_send_ops_flags`, from the lowest.
const SEND_OPERATIONS: [&str; 10] = [
    "write",
    "write with immediate",
    "send",
    "send with immediate",
    "read",
    "compare and swap",
    "fetch and add",
    "local invalidate",
    "bind window",
    "send with invalidate",
];

/// The bits of `ibv_odp_transport_cap_bits`, from the lowest.
const PAGED_OPERATIONS: [&str; 5] = ["send", "receive", "write", "read", "atomic"];

/// All that can be known without connecting.
pub(crate) fn survey() -> Result<RdmaSurvey, Status> {
    let problem = match RawChannel::open() {
        Ok(_) => None,
        Err(error) if sys::libraries_are_missing(&error) => return Err(RawChannel::explain(error)),
        Err(error) => Some(RawChannel::explain(error).message().to_owned()),
    };
    let devices = sysfs::devices().into_iter().map(|name| {
        let mut device = RdmaDevice {
            numa_node: sysfs::numa_node(&name),
            name,
            ..RdmaDevice::default()
        };
        device.problem = examine(&mut device).err().map(|e| e.message().to_owned());
        device
    });
    Ok(RdmaSurvey {
        problem,
        devices: devices.collect(),
        connection_pinned_bytes: 0,
        memlock_limit: memlock().limit().map(|limit| limit as u64),
    })
}

/// An object of the libraries, with the call that frees it. Locals are dropped last to first, so
/// each goes before those that it was made from.
struct Owned<T>(Handle<T>, unsafe extern "C" fn(*mut T) -> c_int);

impl<T> Owned<T> {
    fn new(made: *mut T, free: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self(created(made)?, free))
    }

    fn get(&self) -> *mut T {
        self.0.get()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its own destructor.
        unsafe { self.1(self.get()) };
    }
}

fn open(name: &str) -> Result<Owned<sys::ibv_context>, Status> {
    let mut count = 0;
    // SAFETY: the list is null or has `count` devices, and an open context outlives it.
    let opened = unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        let opened = (0..count as usize)
            .map(|index| *list.add(index))
            .find(|device| sys::text(sys::ibv_get_device_name(*device)) == name)
            .map(|device| Owned::new(sys::ibv_open_device(device), sys::ibv_close_device));
        if !list.is_null() {
            sys::ibv_free_device_list(list);
        }
        opened
    };
    let remedy = "/dev/infiniband/uverbs* must exist, and be open to this user";
    match opened {
        Some(Ok(context)) => Ok(context),
        Some(Err(error)) => Err(format!("cannot open {name}: {error}; {remedy}")),
        None => Err(format!(
            "libibverbs does not list {name}; install its driver (ibverbs-providers), and {remedy}"
        )),
    }
    .map_err(Status::unavailable)
}

/// Fills in all that it can before the first failure.
fn examine(device: &mut RdmaDevice) -> Result<(), Status> {
    let context = open(&device.name)?;
    // SAFETY: the context is open.
    let attributes = unsafe { sys::query_device(context.get()) };
    let attributes = attributes.map_err(cannot("query the device"))?;
    device.attributes = Some(describe(&attributes));
    for number in 1..=attributes.orig_attr.phys_port_cnt {
        device.ports.push(port(&context, &device.name, number)?);
    }

    let shape = Shape {
        sends: 4,
        receives: 4,
        sges: 1,
        inline: 0,
    };
    // SAFETY: the context is open.
    let domain = unsafe { sys::ibv_alloc_pd(context.get()) };
    let domain = Owned::new(domain, sys::ibv_dealloc_pd);
    let domain = domain.map_err(cannot("make a protection domain"))?;
    let (places, none) = (8, ptr::null_mut());
    // SAFETY: as above.
    let queue = unsafe { sys::ibv_create_cq(context.get(), places, none, none.cast(), 0) };
    let queue = Owned::new(queue, sys::ibv_destroy_cq);
    let queue = queue.map_err(|error| memlock().explain("create a completion queue", error))?;
    let create = |operations| {
        let mut wanted =
            initial_attributes(domain.get(), queue.get(), none.cast(), shape, operations);
        // SAFETY: the domain and the completion queue are live, and of this context.
        let made = unsafe { sys::create_queue_pair(context.get(), &mut wanted) };
        Owned::new(made, sys::ibv_destroy_qp)
    };
    device.send_operations = named(&SEND_OPERATIONS, |bit| create(Some(bit)).is_ok());
    create(None).map_err(|error| memlock().explain("create a queue pair", error))?;
    Ok(())
}

/// The names of the bits that `has` accepts.
fn named(names: &[&'static str], has: impl Fn(u64) -> bool) -> Vec<&'static str> {
    let found = names.iter().zip(0..).filter(|(_, bit)| has(1 << bit));
    found.map(|(name, _)| *name).collect()
}

fn describe(extended: &sys::ibv_device_attr_ex) -> RdmaAttributes {
    let plain = &extended.orig_attr;
    let count = |most: c_int| most.max(0) as u32;
    let firmware = plain.fw_ver.iter().take_while(|letter| **letter != 0);
    let paged = u64::from(extended.odp_caps.per_transport_caps.rc_odp_caps);
    let type_2b = sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0;
    RdmaAttributes {
        firmware: firmware.map(|c| char::from(c.to_ne_bytes()[0])).collect(),
        vendor_id: plain.vendor_id,
        part_id: plain.vendor_part_id,
        max_queue_pairs: count(plain.max_qp),
        max_queue_depth: count(plain.max_qp_wr),
        max_completions: count(plain.max_cqe),
        max_region_bytes: plain.max_mr_size,
        max_windows: count(plain.max_mw),
        max_reads_outgoing: count(plain.max_qp_init_rd_atom),
        max_reads_incoming: count(plain.max_qp_rd_atom),
        atomics: plain.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
        windows: plain.device_cap_flags & type_2b != 0,
        on_demand_paging: named(&PAGED_OPERATIONS, |bit| paged & bit != 0),
        completion_timestamps: extended.completion_timestamp_mask != 0,
        device_memory_bytes: extended.max_dm_size,
    }
}

/// What an empty entry of a GID table may hold on Ethernet.
const DEFAULT_PREFIX: u128 = 0xfe80 << 112;

fn port(context: &Owned<sys::ibv_context>, device: &str, number: u8) -> Result<RdmaPort, Status> {
    // SAFETY: the context is open.
    let port = unsafe { sys::query_port(context.get(), number) };
    let port = port.map_err(cannot(&format!("query port {number} of {device}")))?;
    let folder = format!("{device}/ports/{number}");
    let gid = |index: u32| {
        let read = |table| sysfs::read(&format!("{folder}/{table}/{index}"));
        let address: Ipv6Addr = read("gids")?.parse().ok()?;
        // InfiniBand shows the subnet's prefix even in an empty entry. iWARP has a MAC address there.
        let is_used = match port.link_layer {
            sys::LINK_LAYER_ETHERNET => {
                !address.is_unspecified() && address.to_bits() != DEFAULT_PREFIX
            }
            _ => address.to_bits() as u64 != 0,
        };
        is_used.then(|| RdmaGid {
            index,
            address,
            kind: read("gid_attrs/types"),
            netdev: read("gid_attrs/ndevs"),
        })
    };
    let gids: Vec<_> = (0..port.gid_tbl_len as u32).filter_map(gid).collect();
    let mut netdevs = sysfs::interfaces(device, number);
    netdevs.extend(gids.iter().filter_map(|gid| gid.netdev.clone()));
    netdevs.sort();
    netdevs.dedup();
    Ok(RdmaPort {
        number,
        active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
        // SAFETY: the call returns a static string for any number.
        state: unsafe { sys::text(sys::ibv_port_state_str(port.state)) },
        link_layer: match port.link_layer {
            sys::LINK_LAYER_ETHERNET => "Ethernet",
            _ => "InfiniBand",
        },
        active_mtu: sys::mtu_bytes(port.active_mtu),
        max_mtu: sys::mtu_bytes(port.max_mtu),
        speed: sysfs::read(&format!("{folder}/rate")),
        lid: port.lid,
        netdevs,
        gids,
    })
}
