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

    /// Whether hosts' own network stacks use it, so that a packet to it reaches programs that never asked for a test.
    pub fn is_well_known(self) -> bool {
        // RFC 5771's two control blocks, and the relative addresses of RFC 2365, such as SSDP's.
        let is_reserved = |address: Ipv4Addr| matches!(address.octets(), [224, 0, 0 | 1, _] | [239, 255, 255, _]);
        // RFC 4291: the link's permanent groups, such as all-nodes, and solicited-node.
        let is_permanent = |group_id: u128| group_id < 1 << 17 || group_id >> 24 == 0x1ff;
        let bits = match self {
            Self::Address(IpAddr::V4(address)) => return is_reserved(address),
            Self::Address(IpAddr::V6(address)) | Self::Mgid(Gid(address)) => address.to_bits(),
        };
        // RFC 4391 maps IP groups, and IPoIB's broadcast, to these signatures.
        let low_80 = bits & ((1 << 80) - 1);
        match (bits >> 96) as u16 {
            0x401b | 0x4001 => {
                low_80 >> 32 == 0 && is_reserved(Ipv4Addr::from_bits(bits as u32 & 0x0fff_ffff | 0xe000_0000))
            }
            0x601b => is_permanent(low_80),
            _ => matches!(bits >> 112, 0xff01 | 0xff02) && is_permanent(bits & ((1 << 112) - 1)),
        }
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

/// Consecutive groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRange {
    pub first: IpAddr,
    pub count: u32,
}

impl GroupRange {
    /// `None` when they run past the last multicast address.
    pub fn names(self) -> Option<Vec<GroupName>> {
        let first = Some(GroupName::Address(self.first)).filter(|first| !first.is_wildcard())?;
        (0..self.count).map(|step| first.offset(step)).collect()
    }

    pub fn covers(self, first: GroupName, count: u16) -> bool {
        let steps = match (first.address(), self.first) {
            (Some(IpAddr::V4(first)), IpAddr::V4(own)) => first.to_bits().checked_sub(own.to_bits()).map(u128::from),
            (Some(IpAddr::V6(first)), IpAddr::V6(own)) => first.to_bits().checked_sub(own.to_bits()),
            _ => None,
        };
        steps.is_some_and(|steps| steps.saturating_add(count.into()) <= self.count.into())
    }
}

impl fmt::Display for GroupRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} groups from {}", self.count, self.first)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_of_the_hosts_own_stacks_are_well_known() {
        let by_address = |text: &str| GroupName::Address(text.parse().unwrap()).is_well_known();
        let by_mgid = |text: &str| GroupName::Mgid(Gid(text.parse().unwrap())).is_well_known();
        assert!(
            ["224.0.0.1", "224.0.1.129", "239.255.255.250", "ff02::1", "ff02::1:2", "ff02::1:ff12:3456"]
                .map(by_address)
                == [true; 6]
        );
        assert!(["239.255.77.77", "224.0.2.1", "239.0.0.1", "ff15::1", "0.0.0.0", "::"].map(by_address) == [false; 6]);
        assert!(
            ["ff12:401b:8001::ffff:ffff", "ff12:401b:ffff::1", "ff12:601b:ffff::1:ff00:7"].map(by_mgid) == [true; 3]
        );
        assert!(["ff12:4001:ffff::fff:4d4d", "ff12:a01b:fe80::1", "ff12:1234::1"].map(by_mgid) == [false; 3]);
    }
}
