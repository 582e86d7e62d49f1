//! An RDMA port.

use std::{fmt, net::IpAddr, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gid, Lid, PKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LinkLayer {
    Infiniband,
    Ethernet,
}

/// An RDMA port, as reports and peers name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    pub host: String,
    pub device: String,
    pub port: u8,
    pub link_layer: LinkLayer,
    pub interface: String,
    pub address: IpAddr,
    pub gid: Gid,
    /// Null on Ethernet.
    pub lid: Option<Lid>,
}

#[cfg(test)]
impl Port {
    /// Host `hN` at 10.0.0.N.
    pub fn example(host: u8) -> Self {
        let (address, link_layer) = (std::net::Ipv4Addr::new(10, 0, 0, host), LinkLayer::Ethernet);
        let (host, device, interface, gid) =
            (format!("h{host}"), "dev0".into(), "eth0".into(), Gid(address.to_ipv6_mapped()));
        Self { host, device, port: 1, link_layer, interface, address: address.into(), gid, lid: None }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}:{}", self.host, self.device, self.port)
    }
}

/// A port of this host, with what only this host knows of it.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalPort {
    pub port: Port,
    /// The device's sysfs folder, as libibverbs gives it.
    pub sysfs: PathBuf,
    pub active: bool,
    pub mtu_bytes: u32,
    pub rate_bits_per_s: Option<u64>,
    /// The partition of the bound interface.
    pub pkey: PKey,
    /// Null on Ethernet, and until a subnet manager has configured the port.
    pub sm_lid: Option<Lid>,
    /// Every packet from this port, management included, needs a global route header.
    pub grh_required: bool,
}
