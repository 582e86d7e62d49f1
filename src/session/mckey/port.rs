//! Chooses the port as mckey does, and refuses what it cannot carry.

use std::net::IpAddr;

use super::{Console, Options};
use crate::{
    diagnosis::{Required, host, mckey},
    fabric::{Keys, congestion::Scope},
    model::LinkLayer,
    rdma::CmId,
    session::{
        Result, ports,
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
        is_named: true,
        qps: options.qps,
        session: None,
        cpus: Vec::new(),
        keys: Keys::default(),
        snapshot: Scope::None,
        read_congestion_log: false,
        required: Required::default(),
        interval: None,
    })?;

    station.move_near_adapter();
    let (bytes, mtu_bytes) = (options.bytes, station.local.mtu_bytes as usize);
    if bytes > mtu_bytes {
        console.line(&format!("mckey: message_size {bytes} is larger than active mtu {mtu_bytes}"));
        return Err(mckey::size_above_mtu(mtu_bytes).into());
    }
    // InfiniBand makes an MGID of any address. RoCE would send to the host that has it.
    let on_ethernet = station.local.port.link_layer == LinkLayer::Ethernet;
    if let Some(address) = group.filter(|address| on_ethernet && !address.is_multicast()) {
        return Err(mckey::unicast_group(address).into());
    }
    Ok(station)
}

fn routed_source(group: IpAddr, options: &Options, console: &dyn Console) -> Result<IpAddr> {
    if ports::devices()?.is_empty() {
        return Err(host::no_device().into());
    }
    CmId::source_towards(group, options.port_space).or_else(|error| {
        let usable = ports::open_all(&ports::host_addresses()?, options.port_space)?;
        let errno = error.errno().unwrap_or_default();
        console.line(&format!("mckey: event: RDMA_CM_EVENT_ADDR_ERROR, error: -{errno}"));
        let choices: Vec<_> = usable.iter().map(|open| format!("-b {}", open.local.port.address)).collect();
        Err(mckey::no_route(group, &choices).into())
    })
}
