//! One local port, opened for use.

use std::{net::SocketAddr, path::PathBuf, ptr::NonNull, sync::Arc};

use rdma_sys::*;

use super::{CmId, EventChannel, Limits, PortState, Result, created, device};
use crate::model::{Gid, PKey, PortSpace};

/// The port that an IP address belongs to, and a protection domain on its device.
pub struct Adapter {
    domain: NonNull<ibv_pd>,
    id: CmId,
    channel: Arc<EventChannel>,
    address: SocketAddr,
    port_space: PortSpace,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Adapter {}
// SAFETY: as above.
unsafe impl Sync for Adapter {}

impl Adapter {
    /// Fails with ENODEV when the address belongs to no RDMA port.
    pub fn open(address: SocketAddr, port_space: PortSpace) -> Result<Arc<Self>> {
        let channel = EventChannel::open()?;
        let id = CmId::bind(&channel, port_space, address)?;
        // SAFETY: a bound identifier keeps its context open.
        let domain = created("allocate a protection domain", unsafe { ibv_alloc_pd(id.context()) })?;
        Ok(Arc::new(Self { domain, id, channel, address, port_space }))
    }

    /// Another identifier on this port, whose events go to `channel`.
    pub fn bind(&self, channel: &Arc<EventChannel>) -> Result<CmId> {
        CmId::bind(channel, self.port_space, self.address)
    }

    pub fn port_space(&self) -> PortSpace {
        self.port_space
    }

    pub fn port_number(&self) -> u8 {
        self.id.port_number()
    }

    pub fn gid_and_pkey(&self) -> (Gid, PKey) {
        self.id.gid_and_pkey()
    }

    pub fn name_and_sysfs(&self) -> (String, PathBuf) {
        // SAFETY: the identifier keeps the context open.
        unsafe { device::name_and_sysfs(self.context()) }
    }

    pub fn limits(&self) -> Result<Limits> {
        // SAFETY: the identifier keeps the context open.
        unsafe { device::limits(self.context()) }
    }

    pub fn port_state(&self) -> Result<PortState> {
        // SAFETY: the identifier keeps the context open.
        unsafe { device::port_state(self.context(), self.port_number()) }
    }

    /// An identifier that never joins, and so needs no channel of its own.
    pub(super) fn bind_silent(&self) -> Result<CmId> {
        self.bind(&self.channel)
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        self.id.context()
    }

    pub(super) fn domain(&self) -> *mut ibv_pd {
        self.domain.as_ptr()
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: whatever uses the domain holds the adapter, and the call refuses if something was leaked in it.
        unsafe { ibv_dealloc_pd(self.domain()) };
    }
}
