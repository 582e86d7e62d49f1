//! Questions put to the fabric. Every call blocks, for a bounded time.

pub mod congestion;
pub mod membership;
pub mod refusal;
pub mod tree;

use crate::model::SecretKey;

/// The management keys. Each is 0 unless the fabric's administrator has set one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    pub sa: SecretKey,
    pub m: SecretKey,
    pub cc: SecretKey,
}

impl Keys {
    /// Whether there is an SA key, without which the SA does not list a group's members.
    pub fn has_sa(&self) -> bool {
        self.sa != SecretKey::default()
    }
}

#[cfg(test)]
fn test_port(link_layer: crate::model::LinkLayer, sysfs: &std::path::Path) -> crate::model::LocalPort {
    use crate::model::{LinkLayer, LocalPort, PKey, Port};

    let state = crate::mad::script::port_state();
    let infiniband = link_layer == LinkLayer::Infiniband;
    LocalPort {
        port: Port {
            host: "a".into(),
            device: state.device,
            port: state.number,
            link_layer,
            interface: "net0".into(),
            address: [10, 0, 0, 1].into(),
            gid: state.gid,
            lid: infiniband.then_some(state.lid),
        },
        sysfs: sysfs.into(),
        active: true,
        mtu_bytes: 2048,
        rate_bits_per_s: Some(10_000_000_000),
        pkey: PKey(0xffff),
        sm_lid: state.sm_lid.filter(|_| infiniband),
        grh_required: false,
    }
}
