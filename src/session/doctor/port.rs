//! The checks of one port, in the order in which a run needs them.

use super::{Check, PortCheckup, checkup::needed, host, management, trial};
use crate::{
    diagnosis::{
        doctor,
        host::{inactive_port, no_address},
    },
    model::{GroupName, LinkLayer, LocalPort},
    rdma::{Device, PortState},
    report::units,
    session::{
        listeners::ReceiveQueues,
        membership, queues,
        station::{Setup, Station},
        unblock,
    },
};

/// The checks that need no join, and so can be made of any port.
pub fn describe(device: &Device, number: u8, state: &PortState, local: Option<&LocalPort>) -> PortCheckup {
    let name = format!("{}:{number}", device.name);
    let rate = local.and_then(|local| local.rate_bits_per_s).map(|rate| format!(", {}", units::bit_rate(rate as f64)));
    let lid = state.lid.map(|lid| format!(", LID {lid}"));
    let mut checks = vec![match state.active {
        true => Check::ok("link", format!("active{}{}", rate.unwrap_or_default(), lid.unwrap_or_default())),
        false => Check::found("link", inactive_port(&name, state.link_layer, state.link_up)),
    }];
    if state.active {
        let address = local.map(|local| format!("{} on {}", local.port.address, local.port.interface));
        checks.push(Check::of("ip_address", address.ok_or_else(|| no_address(&name))));
        checks.push(Check::ok("mtu", mtu(state)));
    }
    checks.push(multicast_limits(device));
    PortCheckup {
        device: device.name.clone(),
        port: number,
        link_layer: state.link_layer,
        interface: local.map(|local| local.port.interface.clone()),
        address: local.map(|local| local.port.address),
        ready: false,
        checks,
    }
}

fn mtu(state: &PortState) -> String {
    let larger = match state.link_layer {
        LinkLayer::Ethernet if state.mtu_bytes < 4096 => "; 4096 needs an interface MTU of 4192",
        _ => "",
    };
    format!("messages of up to {} bytes{larger}", state.mtu_bytes)
}

fn multicast_limits(device: &Device) -> Check {
    let (groups, qps) = (device.limits.multicast_groups as u64, device.limits.qps_per_group as u64);
    let outcome = if groups == 0 || qps == 0 {
        Err(doctor::multicast_unsupported(&device.name))
    } else {
        Ok(format!("{}, {} in each", units::plural(groups, "group"), units::plural(qps, "QP")))
    };
    Check::of("multicast_limits", outcome)
}

/// Sets the port up as a run does, and tries it. `None` when a failure kept a check from being made.
pub async fn exercise(
    setup: &Setup,
    local: &LocalPort,
    has_carrier: bool,
    also: Option<GroupName>,
    checks: &mut Vec<Check>,
) -> Option<()> {
    let opened = Station::open(Setup { bind: Some(local.port.address.to_string()), ..setup.clone() });
    let station = needed(checks, "bind", opened)?;

    let mut shrunk = Vec::new();
    let fitted = queues::fit(&station, &mut shrunk, |share| ReceiveQueues::open(&station, None, share).map(drop));
    let fitted = needed(checks, "memlock", fitted);
    if fitted.is_some() {
        let whole = || Ok(format!("a receiver's queues fit, under {}", host::memlock_limit()));
        checks.push(Check::of("memlock", shrunk.pop().map_or_else(whole, Err)));
    }

    if local.port.link_layer == LinkLayer::Infiniband {
        let (asking, keys) = (local.clone(), setup.keys.clone());
        checks.extend(unblock(move || management::checks(&asking, &keys)).await);
        // IPoIB has a carrier once it has joined its broadcast group. Otherwise the join's diagnosis says why not.
        if !has_carrier {
            needed(checks, "ipoib", membership::Membership::join(&station, &setup.groups, false).await)?;
        }
        checks.push(Check::ok("ipoib", format!("in the broadcast group of partition {}", local.pkey)));
    }
    fitted?;
    trial::run(&station, checks).await?;
    if let Some(group) = also {
        trial::join(&station, "group", group, checks).await?;
    }
    Some(())
}
