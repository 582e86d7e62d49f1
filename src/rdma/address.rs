//! Routes to groups and peers, and their address handles.

use std::{ptr::NonNull, sync::Arc, time::Duration};

use rdma_sys::*;

use super::{Adapter, EventChannel, Result, created};
use crate::model::{Gid, Lid, Peer, QKey, Qpn};

const ARP_HEAD_START: Duration = Duration::from_millis(2);

/// How to reach a group or a peer.
#[derive(Clone, Copy)]
pub struct Route {
    attributes: ibv_ah_attr,
    pub qkey: QKey,
    qpn: Qpn,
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

pub struct AddressHandle {
    raw: NonNull<ibv_ah>,
    _adapter: Arc<Adapter>,
}

// SAFETY: an address handle never changes after it is made.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    pub(super) fn raw(&self) -> *mut ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: no send in flight uses it. A send ring holds the handle until its sends have completed, or leaves it
        // to the queue pair, which holds it until it is destroyed.
        unsafe { ibv_destroy_ah(self.raw()) };
    }
}

/// All that a send needs to know of its target.
#[derive(Clone)]
pub struct Destination {
    pub handle: Arc<AddressHandle>,
    pub qpn: Qpn,
    pub qkey: QKey,
}

impl Destination {
    pub fn new(adapter: &Arc<Adapter>, mut route: Route) -> Result<Self> {
        // SAFETY: the domain is live, and the call only reads the attributes.
        let raw = unsafe { ibv_create_ah(adapter.domain(), &mut route.attributes) };
        let handle = AddressHandle { raw: created("create an address handle", raw)?, _adapter: adapter.clone() };
        Ok(Self { handle: Arc::new(handle), qpn: route.qpn, qkey: route.qkey })
    }

    /// The same for a peer on RoCE, which blocks while the kernel waits for ARP.
    pub fn resolve(adapter: &Arc<Adapter>, route: Route) -> Result<Self> {
        // The kernel misses an ARP reply that beats its own bookkeeping (core/addr.c), and then waits out its
        // timeout, which for an address handle is a second. So ARP is started by a look-up with a short one.
        if let Some(address) = route.gid().0.to_ipv4_mapped() {
            adapter.bind(&EventChannel::open()?)?.look_up(address.into(), ARP_HEAD_START);
        }
        Self::new(adapter, route)
    }
}
