//! Where a datagram came from.

use std::net::Ipv6Addr;

use super::{Gid, Lid, Qpn};

/// A queue pair somewhere on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub gid: Gid,
    /// Zero on Ethernet.
    pub lid: Lid,
    pub qpn: Qpn,
}

impl Peer {
    /// Stands for another part of this very process.
    pub const OWN: Self = Self { gid: Gid(Ipv6Addr::UNSPECIFIED), lid: Lid(0), qpn: Qpn(0) };
}
