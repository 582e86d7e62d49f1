//! Where a datagram came from.

use super::{Gid, Lid, Qpn};

/// A queue pair somewhere on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub gid: Gid,
    /// Zero on Ethernet.
    pub lid: Lid,
    pub qpn: Qpn,
}
