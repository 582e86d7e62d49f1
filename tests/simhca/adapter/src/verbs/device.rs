//! The device, its contexts, its one port and its asynchronous events.

use super::{cq, memory, qp, receive, send};
use crate::host::{HOST, SETTINGS};
use crate::wire::ring::MAX_GROUPS;
use crate::{Errno, Plain, c_text, errno_of, object, require, status};
use libc::c_int;
use rdma_sys::{
    ibv_async_event, ibv_context, ibv_device, ibv_device_attr, ibv_event_type, ibv_gid_entry, ibv_port_attr,
    verbs_context,
};
use simhca::link::Link;
use simhca::message::{Notice, PortEvent, Request};
use simhca::subnet::{MAX_QPS, PKEYS};
use simhca::sysfs;
use simhca::topology::{node_guid, port_gid};
use std::mem::{offset_of, transmute};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

pub const PORT: u8 = 1;
const LINK_LAYER_INFINIBAND: u8 = 1;

#[repr(C)]
struct Context {
    verbs: verbs_context,
    events: Link,
}

fn owner_of(context: *mut ibv_context) -> *mut Context {
    context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
}

fn device() -> *mut ibv_device {
    static DEVICE: LazyLock<ibv_device> = LazyLock::new(|| ibv_device {
        node_type: rdma_sys::ibv_node_type::IBV_NODE_CA,
        transport_type: rdma_sys::ibv_transport_type::IBV_TRANSPORT_IB,
        name: c_text(sysfs::DEVICE),
        dev_name: c_text("uverbs0"),
        ibdev_path: c_text(&HOST.lab.sysfs(&SETTINGS.host).to_string_lossy()),
        ..Plain::zeroed()
    });
    (&raw const *DEVICE).cast_mut()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> Box<[*mut ibv_device; 2]> {
    if let Some(count) = count {
        *count = (!SETTINGS.no_device).into();
    }
    Box::new([if SETTINGS.no_device { std::ptr::null_mut() } else { device() }, std::ptr::null_mut()])
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: Option<Box<[*mut ibv_device; 2]>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const libc::c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_device: &ibv_device) -> u64 {
    node_guid(HOST.index).to_be()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_device: &ibv_device) -> c_int {
    0
}

#[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
pub fn open() -> Result<*mut ibv_context, Errno> {
    let mut verbs = verbs_context { sz: size_of::<verbs_context>(), ..Plain::zeroed() };
    let events = HOST.connect(true)?;
    let context = &mut verbs.context;
    (context.device, context.cmd_fd, context.async_fd, context.num_comp_vectors) = (device(), -1, events.fd(), 1);
    // All ones marks an extended context.
    context.abi_compat = usize::MAX as *mut libc::c_void;
    // SAFETY: each function differs from its field only in taking the whole object for its C head.
    unsafe {
        context.ops.poll_cq = transmute(cq::poll as *const ());
        context.ops.req_notify_cq = transmute(cq::request_notification as *const ());
        context.ops.post_send = transmute(send::post as *const ());
        context.ops.post_recv = transmute(receive::post as *const ());
        verbs.create_qp_ex = transmute(qp::create_extended as *const ());
    }
    Ok(&raw mut Box::leak(Box::new(Context { verbs, events })).verbs.context)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(_device: &ibv_device) -> *mut ibv_context {
    object(open()).unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: `open` made it, and the caller is done with it.
    drop(unsafe { Box::from_raw(owner_of(context)) });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(_context: *mut ibv_context, attributes: &mut ibv_device_attr) -> c_int {
    let guid = node_guid(HOST.index).to_be();
    *attributes = ibv_device_attr {
        fw_ver: c_text(sysfs::FIRMWARE),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        // A ConnectX-5's, since perftest picks its posting calls by these.
        vendor_id: 0x02c9,
        vendor_part_id: 4119,
        max_qp: MAX_QPS as c_int,
        max_qp_wr: qp::MAX_DEPTH as c_int,
        max_sge: qp::MAX_SGES as c_int,
        max_cq: c_int::MAX,
        max_cqe: cq::MAX_DEPTH,
        max_mr: memory::MAX_REGIONS as c_int,
        max_pd: c_int::MAX,
        max_ah: c_int::MAX,
        max_mcast_grp: MAX_GROUPS as c_int,
        max_mcast_qp_attach: MAX_QPS as c_int,
        max_total_mcast_qp_attach: (MAX_GROUPS * MAX_QPS) as c_int,
        max_pkeys: PKEYS as u16,
        phys_port_cnt: 1,
        ..Plain::zeroed()
    };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(_context: *mut ibv_context, number: u8, out: *mut u8) -> c_int {
    if number != PORT {
        return libc::EINVAL;
    }
    let port = HOST.port();
    let attributes = ibv_port_attr {
        state: port.state.load(Relaxed).into(),
        max_mtu: rdma_sys::ibv_mtu::IBV_MTU_2048,
        active_mtu: rdma_sys::ibv_mtu::IBV_MTU_2048,
        gid_tbl_len: 1,
        port_cap_flags: port.capabilities.load(Relaxed),
        max_msg_sz: 1 << 30,
        qkey_viol_cntr: port.qkey_violations.load(Relaxed),
        pkey_tbl_len: PKEYS as u16,
        lid: port.lid.load(Relaxed),
        sm_lid: port.sm_lid.load(Relaxed),
        max_vl_num: 4,
        sm_sl: port.sm_sl.load(Relaxed),
        subnet_timeout: 18,
        active_width: port.width.load(Relaxed),
        active_speed: port.speed.load(Relaxed),
        phys_state: port.physical_state(),
        link_layer: LINK_LAYER_INFINIBAND,
        ..Plain::zeroed()
    };
    // SAFETY: the caller offers the old form of the struct, which ends before this field.
    unsafe { out.copy_from((&raw const attributes).cast(), offset_of!(ibv_port_attr, port_cap_flags2)) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(_context: *mut ibv_context, port: u8, index: c_int, gid: &mut [u8; 16]) -> c_int {
    *gid = port_gid(HOST.index);
    status(require((port, index) == (PORT, 0), libc::EINVAL))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(_context: *mut ibv_context, port: u32, index: u32, entry: &mut ibv_gid_entry) -> c_int {
    let gid = rdma_sys::ibv_gid { raw: port_gid(HOST.index) };
    *entry = ibv_gid_entry { gid, gid_index: index, port_num: port, gid_type: 0, ndev_ifindex: 0 };
    if (port, index) == (PORT.into(), 0) { 0 } else { libc::EINVAL }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(_context: *mut ibv_context, port: u8, index: c_int, pkey: &mut u16) -> c_int {
    let entry = HOST.port().pkeys.get(index as usize).filter(|_| port == PORT);
    status(entry.map(|entry| *pkey = entry.load(Relaxed).to_be()).ok_or(libc::EINVAL))
}

/// # Safety
/// The context must be open.
pub unsafe fn raise(context: *mut ibv_context, notice: Notice) {
    // SAFETY: as the caller promises. Sending fails only when the lab is ending.
    let _ = unsafe { &*owner_of(context) }.events.send(&Request::Echo(notice));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    use ibv_event_type::*;
    use rdma_sys::ibv_async_event_element_t as Element;
    // SAFETY: the caller passes an open context.
    let notice = unsafe { &*owner_of(context) }.events.next_event().map_err(errno_of);
    status(notice.and_then(|notice| {
        let port = Element { port_num: PORT.into() };
        let (event_type, element) = match notice {
            Notice::CqOverrun(cq) => (IBV_EVENT_CQ_ERR, Element { cq: cq as *mut _ }),
            Notice::Port(PortEvent::Active) => (IBV_EVENT_PORT_ACTIVE, port),
            Notice::Port(PortEvent::Down) => (IBV_EVENT_PORT_ERR, port),
            Notice::Port(PortEvent::LidChange) => (IBV_EVENT_LID_CHANGE, port),
            Notice::Port(PortEvent::PkeyChange) => (IBV_EVENT_PKEY_CHANGE, port),
            Notice::Port(PortEvent::SmChange) => (IBV_EVENT_SM_CHANGE, port),
            Notice::Port(PortEvent::Reregister) => (IBV_EVENT_CLIENT_REREGISTER, port),
            _ => return Err(libc::EIO),
        };
        // SAFETY: the caller offers room for an event.
        unsafe { event.write(ibv_async_event { element, event_type }) };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(_event: *mut ibv_async_event) {}
