//! Routes to groups and peers.

use rdma_sys::*;

use crate::model::{Gid, Lid, Peer, QKey, Qpn};

/// How to reach a group or a peer.
#[derive(Clone, Copy)]
pub struct Route {
    pub(super) attributes: ibv_ah_attr,
    pub qkey: QKey,
    pub(super) qpn: Qpn,
}

impl Route {
    const MULTICAST_QPN: Qpn = Qpn(0xff_ffff);

    pub(super) fn new(attributes: ibv_ah_attr, qkey: QKey) -> Self {
        Self { attributes, qkey, qpn: Self::MULTICAST_QPN }
    }

    pub fn gid(&self) -> Gid {
        // SAFETY: both forms of the union are 16 plain bytes.
        unsafe { self.attributes.grh.dgid.raw }.into()
    }

    pub fn lid(&self) -> Lid {
        Lid(self.attributes.dlid)
    }

    pub fn service_level(&self) -> u8 {
        self.attributes.sl
    }

    /// Whether packets carry an IPv4 header in place of a GRH. Only RoCE v2 maps a group to `::ffff:a.b.c.d`.
    pub fn is_over_ipv4(&self) -> bool {
        self.gid().0.to_ipv4_mapped().is_some()
    }

    /// The rate that the adapter holds sends to; `None` means the port's own.
    pub fn rate_bits_per_s(&self) -> Option<u64> {
        // SAFETY: a table look-up, which gives -1 for a code that it lacks.
        let megabits = unsafe { ibv_rate_to_mbps(self.attributes.static_rate.into()) };
        u64::try_from(megabits).ok().map(|megabits| megabits * 1_000_000)
    }

    /// Joins ignore RDMA-CM's type-of-service option, so it is set here.
    pub fn with_traffic_class(mut self, traffic_class: u8) -> Self {
        self.attributes.grh.traffic_class = traffic_class;
        self
    }

    /// The way to a member of this group. `ibv_create_ah_from_wc` would refuse its multicast packets.
    pub fn to_member(mut self, peer: Peer) -> Self {
        self.attributes.grh.dgid = ibv_gid { raw: peer.gid.octets() };
        self.attributes.dlid = peer.lid.0;
        self.qpn = peer.qpn;
        self
    }
}
