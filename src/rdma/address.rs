//! Address handles.

use std::{ptr::NonNull, sync::Arc, time::Duration};

use rdma_sys::*;

use super::{Adapter, EventChannel, Result, Route, created};
use crate::model::{QKey, Qpn};

const ARP_HEAD_START: Duration = Duration::from_millis(2);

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
