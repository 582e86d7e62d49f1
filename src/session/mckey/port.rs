//! Chooses the port as mckey does, and refuses what it cannot carry.

use std::net::IpAddr;

use super::{Console, Options};
use crate::{
    fabric::{Keys, congestion::Scope},
    model::{Finding, LinkLayer},
    rdma::CmId,
    session::{
        Required, Result, ports,
        station::{Setup, Station},
    },
};

pub fn open(options: &Options, console: &dyn Console) -> Result<Station> {
    let group = options.group.address().filter(|_| !options.group.is_wildcard());
    let bind = match (options.bind, group) {
        (None, Some(group)) => Some(routed_source(group, options, console)?),
        (bind, _) => bind,
    };
    let station = Station::open(Setup {
        bind: bind.map(|address| address.to_string()),
        port_space: options.port_space,
        groups: vec![options.group],
        qps: options.qps,
        session: None,
        cpus: Vec::new(),
        keys: Keys::default(),
        snapshot: Scope::None,
        read_congestion_log: false,
        required: Required::default(),
        interval: None,
    })?;

    let (bytes, mtu_bytes) = (options.bytes, station.local.mtu_bytes as usize);
    if bytes > mtu_bytes {
        console.line(&format!("mckey: message_size {bytes} is larger than active mtu {mtu_bytes}"));
        let advice = format!("Use -S {mtu_bytes} or less.");
        return Err(Finding::error("size_above_mtu", "a message must fit one packet", advice).into());
    }
    // InfiniBand makes an MGID of any address. RoCE would send to the host that has it.
    let on_ethernet = station.local.port.link_layer == LinkLayer::Ethernet;
    if let Some(address) = group.filter(|address| on_ethernet && !address.is_multicast()) {
        let advice = "Use a group in 224.0.0.0/4; the local address goes after -b.";
        return Err(Finding::error("group_not_supported", format!("{address} is a unicast address"), advice).into());
    }
    Ok(station)
}

fn routed_source(group: IpAddr, options: &Options, console: &dyn Console) -> Result<IpAddr> {
    if ports::devices()?.is_empty() {
        return Err(ports::no_device().into());
    }
    CmId::source_towards(group, options.port_space).or_else(|error| {
        let usable = ports::open_all(&ports::host_addresses()?, options.port_space)?;
        let errno = error.errno().unwrap_or_default();
        console.line(&format!("mckey: event: RDMA_CM_EVENT_ADDR_ERROR, error: -{errno}"));
        let choices: Vec<_> = usable.iter().map(|open| format!("-b {}", open.local.port.address)).collect();
        let advice = if choices.is_empty() {
            "Run `mcast-probe doctor`.".into()
        } else {
            format!("Add a route, or name the port: {}.", choices.join(" or "))
        };
        Err(Finding::error("no_rdma_port", format!("no route to {group} leads through an RDMA port"), advice).into())
    })
}
