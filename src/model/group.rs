//! A multicast group.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gid, Lid, PKey, QKey};

/// RDMA-CM's port space. On InfiniBand it selects the MGID's signature and the Q_Key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PortSpace {
    Udp,
    Ipoib,
}

/// A group as its join resolved it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Group {
    /// Null when the group was named by its MGID.
    pub address: Option<IpAddr>,
    pub port_space: PortSpace,
    pub mgid: Gid,
    /// Null on Ethernet.
    pub mlid: Option<Lid>,
    /// The largest message. On InfiniBand only the SA knows it, so it is null when the SA was not read.
    pub mtu_bytes: Option<u32>,
    /// The rate that the group holds its senders to; null when it sets none.
    pub rate_bits_per_s: Option<u64>,
    /// The service level; null on Ethernet.
    pub sl: Option<u8>,
    pub pkey: PKey,
    pub qkey: QKey,
}
