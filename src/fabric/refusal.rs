//! Asks the port and the SA what it takes to explain a failed join.

use super::{Keys, membership::Sa};
use crate::{
    diagnosis::{
        Finding,
        join::{FailedJoin, outside_partition},
        sa::{SaError, manager_gone},
    },
    mad::{
        Patience,
        smp::{self, PortInfo, SmpRoute},
        umad,
    },
    model::{Lid, LinkLayer, LocalPort, PKey},
};

pub fn explain(join: &FailedJoin, keys: &Keys) -> Finding {
    let local = join.local;
    if local.port.link_layer == LinkLayer::Ethernet {
        return join.on_roce();
    }
    let state = umad::describe(Some(&local.port.device), local.port.port).ok();
    let finding = if state.map_or(local.sm_lid, |state| state.sm_lid).is_none() {
        SaError::NoSubnetManager.finding()
    } else if let Some(finding) = join.partitions().find_map(|pkey| missing_partition(local, pkey)) {
        finding
    } else {
        let asked = Sa::open(local, keys).and_then(|mut sa| match join.explain(&mut sa) {
            Err(SaError::Silent(lid)) => Ok(silent_sa(&mut sa, keys, lid)),
            explained => explained,
        });
        asked.unwrap_or_else(|error| join.guess(&error))
    };
    finding.fatal()
}

/// The finding for an InfiniBand port that is known not to hold `pkey`.
pub fn missing_partition(local: &LocalPort, pkey: PKey) -> Option<Finding> {
    let state = local.port.lid.and_then(|_| umad::describe(Some(&local.port.device), local.port.port).ok())?;
    state.pkey_index(pkey).is_none().then(|| outside_partition(local, pkey, &state.pkeys))
}

/// Tells an SA that does not answer from one that has gone. A port keeps the LID of an SM that has gone, but that
/// SM's own port stops advertising it.
pub fn silent_sa(sa: &mut Sa, keys: &Keys, lid: Lid) -> Finding {
    let port_info = smp::get(sa.client(), SmpRoute::Lid(lid), (smp::PORT_INFO, 0), keys.m, Patience::new(1, 300));
    let is_gone = port_info.is_ok_and(|data| !PortInfo::decode(&data).has_sm);
    if is_gone { manager_gone(lid) } else { SaError::Silent(lid).finding() }
}
