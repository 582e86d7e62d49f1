//! Unreliable-datagram queue pairs: their life, states and multicast attachments.

use super::cq::Cq;
use super::device::PORT;
use super::engine;
use super::memory::{self, Pd};
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::send_builder;
use crate::host::HOST;
use crate::wire::ring::{self, Group, Ring};
use crate::wire::route::Source;
use crate::{Errno, Plain, errno_of, lock, object, require};
use libc::c_int;
use rdma_sys::ibv_qp_state::*;
use rdma_sys::{
    ibv_context, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_cap, ibv_qp_ex, ibv_qp_init_attr, ibv_qp_init_attr_ex,
};
use rdma_sys::{ibv_qp_create_flags, ibv_qp_init_attr_mask};
use simhca::subnet::{FIRST_MLID, PKEYS};
use std::cell::UnsafeCell;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

pub const MAX_DEPTH: u32 = 32768;
pub const MAX_SGES: usize = 4;
const MAX_INLINE: u32 = 956;
/// Every host counts from here, so a QPN alone names no QP.
const FIRST_QPN: u32 = 0x48;

#[repr(C, align(128))]
pub struct Qp {
    /// The program writes `wr_id` and `wr_flags` here.
    pub raw: UnsafeCell<ibv_qp_ex>,
    pub number: u32,
    pub pd: u32,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    pub state: AtomicU32,
    pub send_cq: &'static Cq,
    pub recv_cq: &'static Cq,
    pub sends: Mutex<SendQueue>,
    /// How many sends no longer hold a place in the queue.
    pub sends_retired: AtomicU64,
    pub builder: send_builder::Builder,
    pub receives: Mutex<ReceiveQueue>,
    pub ring: Ring,
    ring_path: PathBuf,
    /// Its entry in the host's table, by which senders find it.
    entry: &'static AtomicU64,
    /// Orders changes to the attachments.
    attaching: Mutex<()>,
}

pub fn extend(attributes: &ibv_qp_init_attr, pd: *mut rdma_sys::ibv_pd) -> ibv_qp_init_attr_ex {
    let &ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, sq_sig_all, .. } = attributes;
    let comp_mask = if pd.is_null() { 0 } else { ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0 };
    let cap = ibv_qp_cap { ..attributes.cap };
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..Plain::zeroed()
    }
}

pub fn create(attributes: &ibv_qp_init_attr_ex) -> Result<Box<Qp>, Errno> {
    let has = |field: ibv_qp_init_attr_mask| attributes.comp_mask & field.0 != 0;
    let flags = if has(ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_CREATE_FLAGS) { attributes.create_flags } else { 0 };
    let block_loopback = ibv_qp_create_flags::IBV_QP_CREATE_BLOCK_SELF_MCAST_LB.0;
    let is_ud = attributes.qp_type == rdma_sys::ibv_qp_type::IBV_QPT_UD;
    require(is_ud && attributes.srq.is_null() && flags & !block_loopback == 0, libc::EOPNOTSUPP)?;
    require(has(ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD), libc::EINVAL)?;
    let cap = ibv_qp_cap { ..attributes.cap };
    let sges = cap.max_send_sge.max(cap.max_recv_sge) as usize;
    require(
        cap.max_send_wr.max(cap.max_recv_wr) <= MAX_DEPTH && sges <= MAX_SGES && cap.max_inline_data <= MAX_INLINE,
        libc::EINVAL,
    )?;
    // SAFETY: these are this library's objects, and refuse to be freed while a QP uses them.
    let parts = unsafe {
        (
            attributes.pd.cast::<Pd>().as_ref(),
            attributes.send_cq.cast::<Cq>().as_ref(),
            attributes.recv_cq.cast::<Cq>().as_ref(),
        )
    };
    let (Some(pd), Some(send_cq), Some(recv_cq)) = parts else { return Err(libc::EINVAL) };

    let (client, folder) = HOST.client()?;
    let number = FIRST_QPN + HOST.port().qps_created.fetch_add(1, SeqCst);
    let ring_path = ring::path(&folder, number);
    let ring = Ring::create(&ring_path, cap.max_recv_wr).map_err(errno_of)?;
    ring.head.bell.store(recv_cq.bell.as_ref().map_or(0, |_| recv_cq.raw.handle), SeqCst);
    let claim = |entry: &&AtomicU64| {
        entry.compare_exchange(0, u64::from(client) << 32 | u64::from(number), SeqCst, SeqCst).is_ok()
    };
    let entry = HOST.port().qps.iter().find(claim).ok_or(libc::ENOMEM)?;

    let mut raw = ibv_qp_ex::zeroed();
    let base = &mut raw.qp_base;
    (base.context, base.qp_context, base.pd) = (pd.raw.context, attributes.qp_context, attributes.pd);
    (base.send_cq, base.recv_cq, base.qp_num, base.qp_type) =
        (attributes.send_cq, attributes.recv_cq, number, attributes.qp_type);
    if has(ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        send_builder::install(&mut raw);
    }
    let source = Source { qpn: number, hears_itself: flags == 0, ..Source::default() };
    let qp = Box::new(Qp {
        raw: UnsafeCell::new(raw),
        number,
        pd: pd.raw.handle,
        signal_all: attributes.sq_sig_all != 0,
        state: AtomicU32::new(IBV_QPS_RESET),
        send_cq,
        recv_cq,
        sends: Mutex::new(SendQueue::new(&cap, source)),
        sends_retired: AtomicU64::new(0),
        builder: send_builder::Builder::default(),
        receives: Mutex::new(ReceiveQueue::new(&cap)),
        cap,
        ring,
        ring_path,
        entry,
        attaching: Mutex::default(),
    });
    pd.users.fetch_add(1, Relaxed);
    send_cq.add_user(None);
    recv_cq.add_user(Some(&qp));
    Ok(qp)
}

pub extern "C" fn create_extended(_context: *mut ibv_context, attributes: &ibv_qp_init_attr_ex) -> Option<Box<Qp>> {
    object(create(attributes))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: &Pd, attributes: &ibv_qp_init_attr) -> Option<Box<Qp>> {
    object(create(&extend(attributes, pd.as_raw())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(pointer: *mut Qp) -> c_int {
    // SAFETY: the caller passes a live QP.
    let qp = unsafe { &*pointer };
    if qp.ring.has_attachments() {
        return libc::EBUSY;
    }
    engine::forget(qp);
    qp.entry.store(0, SeqCst);
    HOST.subnet.changed();
    let _ = std::fs::remove_file(&qp.ring_path);
    qp.send_cq.remove_user(qp);
    qp.recv_cq.remove_user(qp);
    // SAFETY: `create` counted it in its domain, and its queues have let go of it.
    unsafe { memory::release(Box::from_raw(pointer).raw.get_mut().qp_base.pd) };
    0
}

impl Qp {
    pub fn enter(&self, state: u32) {
        self.state.store(state, SeqCst);
        self.ring.head.receiving.store(matches!(state, IBV_QPS_RTR | IBV_QPS_RTS | IBV_QPS_SQE), SeqCst);
        HOST.subnet.changed();
    }

    pub fn set_keys(&self, pkey_index: Option<u16>, qkey: Option<u32>) {
        let source = &mut lock(&self.sends).source;
        source.pkey_index = pkey_index.unwrap_or(source.pkey_index);
        source.qkey = qkey.unwrap_or(source.qkey);
        self.ring.head.pkey_index.store(source.pkey_index, SeqCst);
        self.ring.head.qkey.store(source.qkey, SeqCst);
    }

    /// Enters a state at the program's request, which also shows in the C struct.
    pub fn move_to(&self, state: u32) {
        // SAFETY: only this call writes the field, as in libibverbs.
        unsafe { (*self.raw.get()).qp_base.state = state };
        self.enter(state);
        if state == IBV_QPS_ERR && lock(&self.receives).has_posted() {
            self.recv_cq.notify();
        }
    }

    pub fn attach(&self, group: Group) -> Result<(), Errno> {
        require(group.mgid[0] == 0xff && (FIRST_MLID..0xffff).contains(&group.mlid), libc::EINVAL)?;
        let _turn = lock(&self.attaching);
        require(self.ring.attach(group), libc::ENOMEM).inspect(|()| HOST.subnet.changed())
    }

    pub fn detach(&self, group: Group) -> Result<(), Errno> {
        let _turn = lock(&self.attaching);
        require(self.ring.detach(group), libc::EINVAL).inspect(|()| HOST.subnet.changed())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, attributes: &ibv_qp_attr, mask: u32) -> c_int {
    use ibv_qp_attr_mask as Mask;
    let (pkey, port, qkey, psn) =
        (Mask::IBV_QP_PKEY_INDEX.0, Mask::IBV_QP_PORT.0, Mask::IBV_QP_QKEY.0, Mask::IBV_QP_SQ_PSN.0);
    let from = qp.state.load(SeqCst);
    let to = if mask & Mask::IBV_QP_STATE.0 == 0 { from } else { attributes.qp_state };
    // The UD rows of the kernel's table of transitions (core/verbs.c).
    let (required, optional) = match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (pkey | port | qkey, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, pkey | port | qkey),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (0, pkey | qkey),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (psn, qkey),
        (IBV_QPS_RTS | IBV_QPS_SQE, IBV_QPS_RTS) => (0, qkey),
        (_, IBV_QPS_ERR) => (0, 0),
        (_, IBV_QPS_RESET | IBV_QPS_SQD) => return libc::EOPNOTSUPP,
        _ => return libc::EINVAL,
    };
    let pkey_index = (mask & pkey != 0).then_some(attributes.pkey_index);
    if mask & required != required
        || mask & !(required | optional | Mask::IBV_QP_STATE.0 | Mask::IBV_QP_CUR_STATE.0) != 0
        || (mask & port != 0 && attributes.port_num != PORT)
        || pkey_index.is_some_and(|index| usize::from(index) >= PKEYS)
    {
        return libc::EINVAL;
    }
    qp.set_keys(pkey_index, (mask & qkey != 0).then_some(attributes.qkey));
    qp.move_to(to);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: &Qp,
    attributes: &mut ibv_qp_attr,
    _mask: c_int,
    initial: &mut ibv_qp_init_attr,
) -> c_int {
    let Source { pkey_index, qkey, .. } = lock(&qp.sends).source;
    let (qp_state, cap) = (qp.state.load(SeqCst), || ibv_qp_cap { ..qp.cap });
    *attributes = ibv_qp_attr {
        qp_state,
        cur_qp_state: qp_state,
        qkey,
        pkey_index,
        port_num: PORT,
        cap: cap(),
        ..Plain::zeroed()
    };
    // SAFETY: these fields never change.
    let rdma_sys::ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { &*qp.raw.get() }.qp_base;
    *initial =
        ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap: cap(), qp_type, sq_sig_all: qp.signal_all.into() };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, mgid: &[u8; 16], mlid: u16) -> c_int {
    qp.attach(Group { mgid: *mgid, mlid }).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, mgid: &[u8; 16], mlid: u16) -> c_int {
    qp.detach(Group { mgid: *mgid, mlid }).err().unwrap_or(0)
}

/// A work request's scatter or gather list.
///
/// # Safety
/// The list must have `count` entries, and outlive the result.
pub unsafe fn pieces<'a, T>(list: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises. An empty list may be null.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(list, count) } }
}
