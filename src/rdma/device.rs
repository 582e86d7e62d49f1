//! What libibverbs says of devices and their ports.

use std::{
    ffi::{CStr, c_char},
    mem::zeroed,
    path::PathBuf,
};

use rdma_sys::*;

use super::{Result, check, created};
use crate::model::{Lid, LinkLayer};

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub sysfs: PathBuf,
    pub limits: Limits,
    /// Port 1 first.
    pub ports: Vec<PortState>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub ports: u8,
    pub queue_depth: usize,
    pub multicast_groups: usize,
    pub qps_per_group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortState {
    pub active: bool,
    /// The cable is in and trained, although no subnet manager may have configured the port yet.
    pub link_up: bool,
    pub link_layer: LinkLayer,
    pub mtu_bytes: u32,
    pub lid: Option<Lid>,
    pub sm_lid: Option<Lid>,
    pub grh_required: bool,
}

/// Every device that libibverbs has a driver for. A kernel without RDMA support has none.
pub fn devices() -> Result<Vec<Device>> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = match created("list RDMA devices", unsafe { ibv_get_device_list(&mut count) }) {
        Err(error) if error.errno() == Some(libc::ENOSYS) => return Ok(Vec::new()),
        list => list?.as_ptr(),
    };
    // SAFETY: the list holds `count` devices until it is freed, and each context is closed after its last use.
    unsafe {
        let devices = (0..count as usize)
            .map(|index| {
                let context = created("open an RDMA device", ibv_open_device(*list.add(index)))?.as_ptr();
                let device = describe(context);
                ibv_close_device(context);
                device
            })
            .collect();
        ibv_free_device_list(list);
        devices
    }
}

/// # Safety
/// `context` is an open device.
unsafe fn describe(context: *mut ibv_context) -> Result<Device> {
    // SAFETY: the caller's promise.
    unsafe {
        let (name, sysfs) = name_and_sysfs(context);
        let limits = limits(context)?;
        let ports = (1..=limits.ports).map(|port| port_state(context, port)).collect::<Result<_>>()?;
        Ok(Device { name, sysfs, limits, ports })
    }
}

/// # Safety
/// `context` is an open device.
pub(super) unsafe fn name_and_sysfs(context: *mut ibv_context) -> (String, PathBuf) {
    // SAFETY: libibverbs terminates both strings.
    let text = |field: &[c_char]| unsafe { CStr::from_ptr(field.as_ptr()) }.to_string_lossy().into_owned();
    // SAFETY: an open context keeps its device.
    let device = unsafe { &*(*context).device };
    (text(&device.name), text(&device.ibdev_path).into())
}

/// # Safety
/// `context` is an open device.
pub(super) unsafe fn limits(context: *mut ibv_context) -> Result<Limits> {
    // SAFETY: the struct is plain integers, and the caller promises the context.
    unsafe {
        let mut device: ibv_device_attr = zeroed();
        check("query the device", ibv_query_device(context, &mut device))?;
        Ok(Limits {
            ports: device.phys_port_cnt,
            queue_depth: device.max_qp_wr.min(device.max_cqe) as usize,
            multicast_groups: device.max_mcast_grp as usize,
            qps_per_group: device.max_mcast_qp_attach as usize,
        })
    }
}

/// # Safety
/// `context` is an open device.
pub(super) unsafe fn port_state(context: *mut ibv_context, port: u8) -> Result<PortState> {
    const LINK_LAYER_ETHERNET: u8 = 2;
    const PHYSICAL_LINK_UP: u8 = 5;
    const GRH_REQUIRED: u8 = 1;
    // SAFETY: the struct is plain integers, and the exported call fills a prefix of it that ends with `flags`.
    let attributes = unsafe {
        let mut attributes: ibv_port_attr = zeroed();
        check("query the port", ibv_query_port(context, port, (&raw mut attributes).cast()))?;
        attributes
    };
    let ethernet = attributes.link_layer == LINK_LAYER_ETHERNET;
    let assigned = |lid| (!ethernet && lid != 0 && lid != u16::MAX).then_some(Lid(lid));
    Ok(PortState {
        active: attributes.state == ibv_port_state::IBV_PORT_ACTIVE,
        link_up: attributes.phys_state == PHYSICAL_LINK_UP,
        link_layer: if ethernet { LinkLayer::Ethernet } else { LinkLayer::Infiniband },
        mtu_bytes: 128 << attributes.active_mtu.clamp(1, 5),
        lid: assigned(attributes.lid),
        sm_lid: assigned(attributes.sm_lid),
        grh_required: attributes.flags & GRH_REQUIRED != 0,
    })
}
