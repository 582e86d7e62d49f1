//! librdmacm's joins and leaves.

use crate::cm::{self, Channel, Operation};
use crate::host::{HOST, SETTINGS};
use crate::verbs::device::PORT;
use crate::verbs::qp::Qp;
use crate::wire::ring::Group;
use crate::wire::route::MULTICAST_QPN;
use crate::{Errno, Plain, lock, require, set_errno, status, wait_for_acknowledgement};
use libc::{c_int, c_void, sockaddr};
use rdma_sys::rdma_cm_event_type::{RDMA_CM_EVENT_MULTICAST_ERROR, RDMA_CM_EVENT_MULTICAST_JOIN};
use rdma_sys::{ibv_ah_attr, ibv_global_route, rdma_cm_event, rdma_cm_id, rdma_cm_join_mc_attr_ex, rdma_ud_param};
use simhca::mad::{JOIN_FULL, JOIN_SEND_ONLY, MemberRecord, mapped_mgid};
use simhca::message::{Join, Notice, Request};
use std::net::IpAddr;

/// The length of `struct sockaddr_ib`.
const IB_ADDRESS_SIZE: usize = 48;

pub struct Membership {
    /// The socket address as given, since leaving must repeat it byte for byte.
    address: Vec<u8>,
    context: *mut c_void,
    send_only: bool,
    attached: Option<Group>,
}

/// # Safety
/// The address must be as long as its family demands.
pub unsafe fn address_bytes(address: *const sockaddr) -> Result<Vec<u8>, Errno> {
    // SAFETY: as the caller promises.
    unsafe {
        let length = match address.as_ref().map(|address| address.sa_family.into()) {
            Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
            Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
            Some(libc::AF_IB) => IB_ADDRESS_SIZE,
            _ => return Err(libc::EINVAL),
        };
        Ok(std::slice::from_raw_parts(address.cast(), length).to_vec())
    }
}

/// `None` for AF_IB.
pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    match u16::from_ne_bytes([bytes[0], bytes[1]]).into() {
        libc::AF_INET => bytes[4..].first_chunk::<4>().map(|&octets| octets.into()),
        libc::AF_INET6 => bytes[8..].first_chunk::<16>().map(|&octets| octets.into()),
        _ => None,
    }
}

/// As the kernel's cma_set_mgid.
fn mgid_for(bytes: &[u8], ipoib_port_space: bool) -> [u8; 16] {
    let space = if ipoib_port_space { 0x1b } else { 0x01 };
    match ip_address(bytes) {
        Some(any) if any.is_unspecified() || any.is_loopback() => [0; 16],
        Some(IpAddr::V4(address)) => {
            mapped_mgid(0x4000 | space, SETTINGS.pkey, (address.to_bits() & 0x0fff_ffff).into())
        }
        Some(IpAddr::V6(address)) if (address.to_bits() >> 96) & 0xfff0_ffff != 0xff10_a01b => {
            mapped_mgid(0x6000 | space, SETTINGS.pkey, address.to_bits() & ((1 << 80) - 1))
        }
        _ => bytes[8..].first_chunk().copied().unwrap_or_default(),
    }
}

fn qp_of(id: &rdma_cm_id) -> Option<&Qp> {
    // SAFETY: null, or a QP that this library made.
    unsafe { id.qp.cast::<Qp>().as_ref() }
}

impl Membership {
    /// Fills in the event, and attaches the identifier's QP as librdmacm does at this point.
    pub fn describe(&mut self, id: &rdma_cm_id, outcome: Result<MemberRecord, Errno>, event: &mut rdma_cm_event) {
        let private_data = self.context.cast_const();
        let mut ud = rdma_ud_param { private_data, private_data_len: 0, ah_attr: Plain::zeroed(), qp_num: 0, qkey: 0 };
        (event.event, event.status) = (RDMA_CM_EVENT_MULTICAST_ERROR, -outcome.err().unwrap_or(0));
        if let Ok(record) = outcome {
            let grh = ibv_global_route {
                dgid: rdma_sys::ibv_gid { raw: record.mgid },
                flow_label: record.sl_flow_hop >> 8 & 0xf_ffff,
                sgid_index: 0,
                hop_limit: record.sl_flow_hop as u8,
                traffic_class: record.traffic_class,
            };
            let (sl, static_rate) = ((record.sl_flow_hop >> 28) as u8, record.rate & 0x3f);
            ud.ah_attr =
                ibv_ah_attr { grh, dlid: record.mlid, sl, src_path_bits: 0, static_rate, is_global: 1, port_num: PORT };
            (ud.qp_num, ud.qkey) = (MULTICAST_QPN, record.qkey);
            let group = Group { mgid: record.mgid, mlid: record.mlid };
            match qp_of(id).filter(|_| !self.send_only).map(|qp| qp.attach(group)).transpose() {
                Ok(attached) => (event.event, self.attached) = (RDMA_CM_EVENT_MULTICAST_JOIN, attached.map(|()| group)),
                Err(errno) => {
                    set_errno(errno);
                    event.status = -1;
                }
            }
        }
        event.param.ud = ud;
    }
}

fn join(id: &mut rdma_cm_id, address: Vec<u8>, send_only: bool, context: *mut c_void) -> Result<(), Errno> {
    require(!id.verbs.is_null(), libc::EINVAL)?;
    HOST.port().broadcast_qkey(SETTINGS.pkey).ok_or(libc::EADDRNOTAVAIL)?;
    let ipoib_port_space = id.ps == rdma_sys::rdma_port_space::RDMA_PS_IPOIB;
    let (mgid, pkey, qkey) = (mgid_for(&address, ipoib_port_space), SETTINGS.pkey, cm::qkey(id)?);
    let join_state = if send_only { JOIN_SEND_ONLY } else { JOIN_FULL };
    let membership = Some(Membership { address, context, send_only, attached: None });
    Channel::of(id).start(Operation { id, membership }, |token| {
        if SETTINGS.no_sm_address {
            Request::Echo(Notice::Membership { token, outcome: Err(libc::EAGAIN) })
        } else {
            Request::Join(Join { token, mgid, pkey, qkey, join_state, ipoib_port_space })
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(id: &mut rdma_cm_id, address: *const sockaddr, context: *mut c_void) -> c_int {
    // SAFETY: the caller passes a socket address.
    status(unsafe { address_bytes(address) }.and_then(|address| join(id, address, false, context)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: &mut rdma_cm_id,
    request: &rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    /// RDMA_CM_JOIN_MC_ATTR_ADDRESS and RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS.
    const BOTH_FIELDS: u32 = 0b11;
    let valid = require(request.comp_mask == BOTH_FIELDS && request.join_flags <= 1, libc::EINVAL);
    // SAFETY: the request holds a socket address.
    let address = valid.and_then(|()| unsafe { address_bytes(request.addr) });
    status(address.and_then(|address| join(id, address, request.join_flags == 1, context)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: &rdma_cm_id, address: *const sockaddr) -> c_int {
    // SAFETY: the caller passes a socket address.
    status(unsafe { address_bytes(address) }.and_then(|address| {
        let channel = Channel::of(id);
        let mut operations = lock(&channel.operations);
        // librdmacm searches its newest joins first.
        let mut own = operations.live.iter().rev().filter(|(_, operation)| std::ptr::eq(operation.id, id));
        let found = own.find_map(|(&token, operation)| {
            operation
                .membership
                .as_ref()
                .filter(|joined| joined.address == address)
                .map(|joined| (token, joined.attached))
        });
        let (token, attached) = found.ok_or(libc::EADDRNOTAVAIL)?;
        operations.live.remove(&token);
        drop(operations);
        if let Some((qp, group)) = qp_of(id).zip(attached) {
            // librdmacm ignores the result too.
            let _ = qp.detach(group);
        }
        channel.send(&Request::Leave { token })?;
        wait_for_acknowledgement(|| lock(&channel.operations).unacknowledged.iter().all(|&(_, held)| held != token));
        Ok(())
    }))
}
