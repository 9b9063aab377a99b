//! Describes the path that rdma_cm chose for a connection.

use std::net::Ipv6Addr;

use super::card::Card;
use super::cm::Id;
use super::sys;

/// The values of `ibv_rate` from 2 on, in Gb/s. rdma-mummy-sys lacks `ibv_rate_to_mbps`.
const RATES: [&str; 23] = [
    "2.5", "10", "30", "5", "20", "40", "60", "80", "120", "14", "56", "112", "168", "25", "100",
    "200", "300", "28", "50", "400", "600", "800", "1200",
];

/// The port and its address, and then the path record. iWARP has no record, so the port's MTU stands in.
pub(crate) fn describe(card: &Card, id: &Id) -> Vec<(&'static str, String)> {
    // SAFETY: the id is live. Its route is null or a record that lives as long as it does, and
    // changes only while one of its events is read.
    let path = unsafe { (*id.raw()).route.path_rec.as_ref() };
    let port = id.device_port();
    // SAFETY: the context is open.
    let attributes = unsafe { sys::query_port(card.context.raw(), port) };
    let address = id.source().map(|it| ("local address", it.ip().to_string()));
    let mut rows = Vec::from_iter([("port", port.to_string())].into_iter().chain(address));
    let Some(path) = path else {
        rows.push(("protocol", "iWARP".into()));
        rows.extend(attributes.map(|port| ("MTU", sys::mtu_bytes(port.active_mtu).to_string())));
        return rows;
    };
    // SAFETY: any GID is sixteen bytes.
    let gid = |gid: &sys::ibv_gid| Ipv6Addr::from(unsafe { gid.raw }).to_string();
    let rate = RATES.get(usize::from(path.rate).wrapping_sub(2));
    let rate = rate.map_or("unknown".into(), |rate| format!("{rate} Gb/s"));
    let lifetime = std::time::Duration::from_nanos(4096 << path.packet_life_time.min(31));
    rows.extend([
        ("local GID", gid(&path.sgid)),
        ("remote GID", gid(&path.dgid)),
    ]);
    // On Ethernet the kernel leaves rubbish in the LIDs.
    if attributes.is_ok_and(|port| port.link_layer != sys::LINK_LAYER_ETHERNET) {
        rows.push(("local LID", u16::from_be(path.slid).to_string()));
        rows.push(("remote LID", u16::from_be(path.dlid).to_string()));
    }
    rows.extend([
        ("MTU", sys::mtu_bytes(path.mtu.into()).to_string()),
        ("rate", rate),
        ("service level", path.sl.to_string()),
        ("traffic class", path.traffic_class.to_string()),
        ("flow label", u32::from_be(path.flow_label).to_string()),
        ("hop limit", path.hop_limit.to_string()),
        ("partition key", format!("{:#06x}", u16::from_be(path.pkey))),
        ("packet lifetime", format!("{lifetime:.0?}")),
    ]);
    rows
}
