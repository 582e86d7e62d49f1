//! A multicast group.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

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

/// A group as the SA holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRecord {
    pub mgid: Gid,
    pub mlid: Lid,
    pub mtu_bytes: u32,
    /// `None` for a rate code newer than this program.
    pub rate_bits_per_s: Option<u64>,
    pub sl: u8,
    pub pkey: PKey,
    pub qkey: QKey,
}

/// A group as a user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupName {
    /// An IP multicast address, or the zero address to let the SA choose.
    Address(IpAddr),
    Mgid(Gid),
}

impl GroupName {
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(address),
            Self::Mgid(_) => None,
        }
    }

    pub fn is_wildcard(self) -> bool {
        self.address().is_some_and(|address| address.is_unspecified())
    }

    pub fn is_multicast(self) -> bool {
        match self {
            Self::Address(address) => address.is_multicast(),
            Self::Mgid(mgid) => mgid.0.is_multicast(),
        }
    }

    /// The MGID that an IPv4 group gets on the InfiniBand interface where another IPv4 group got `other`: they differ
    /// only in the low 28 bits (Linux, `ip_ib_mc_map`).
    pub fn mgid_beside(self, other: Gid) -> Option<Gid> {
        const ADDRESS_BITS: u128 = (1 << 28) - 1;
        let Self::Address(IpAddr::V4(address)) = self else { return None };
        let bits = other.0.to_bits() & !ADDRESS_BITS | u128::from(address.to_bits()) & ADDRESS_BITS;
        (other.octets()[2] == 0x40).then(|| Gid(Ipv6Addr::from_bits(bits)))
    }

    /// The group `steps` further on, if that is still a multicast group.
    pub fn offset(self, steps: u32) -> Option<Self> {
        let further = |address: Ipv6Addr| {
            address.to_bits().checked_add(steps.into()).map(Ipv6Addr::from_bits).filter(Ipv6Addr::is_multicast)
        };
        match self {
            _ if steps == 0 => Some(self),
            Self::Address(IpAddr::V4(address)) => {
                let address = address.to_bits().checked_add(steps).map(Ipv4Addr::from_bits);
                address.filter(Ipv4Addr::is_multicast).map(|address| Self::Address(address.into()))
            }
            Self::Address(IpAddr::V6(address)) => further(address).map(|address| Self::Address(address.into())),
            Self::Mgid(mgid) => further(mgid.0).map(|address| Self::Mgid(Gid(address))),
        }
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(formatter),
            Self::Mgid(mgid) => mgid.fmt(formatter),
        }
    }
}

impl fmt::Display for PortSpace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Udp => "udp",
            Self::Ipoib => "ipoib",
        })
    }
}

/// What the SA has said of the ports that it was asked about.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listing {
    /// It lists this end's own port.
    pub own_port: bool,
    /// It has listed every port, or never will.
    pub settled: bool,
    /// It does not list a port, cannot be asked, or does not exist.
    pub failed: bool,
}
