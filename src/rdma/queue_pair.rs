//! A UD queue pair with its completion queues and buffers.

use std::{
    mem::{self, zeroed},
    sync::{Arc, OnceLock},
};

use rdma_sys::*;

use super::{
    Adapter, AddressHandle, CmId, GRH_BYTES, Result, Route, check,
    completion::{CompletionQueue, WakingQueue},
    memory::{CACHE_LINE, Slots},
};
use crate::model::Qpn;

/// Above this size, copying a message into its work request costs more than the DMA read that it saves.
/// It is the most that fits four 64-byte blocks of an mlx5 UD request.
const INLINE_BYTES: usize = 188;

/// Puts a received payload, which follows the routing header, at the start of a cache line.
pub(super) const RECV_OFFSET: usize = CACHE_LINE - GRH_BYTES;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub send_depth: usize,
    /// The largest message to send.
    pub send_bytes: usize,
    /// The usual message, which is sent inline if it is small and alone, and the device allows.
    pub usual_bytes: usize,
    /// Zero for a queue pair that only sends.
    pub recv_depth: usize,
    /// The port's MTU: Soft-RoCE drops a packet that does not fit its buffer, without a trace.
    pub recv_bytes: usize,
    pub block_loopback: bool,
}

pub struct QueuePair {
    id: CmId,
    pub(super) send_queue: CompletionQueue,
    pub(super) recv_queue: WakingQueue,
    pub(super) send_slots: Slots,
    pub(super) recv_slots: Slots,
    pub(super) inline_bytes: usize,
    /// The handles of the sends that were in flight when the send ring was dropped.
    pub(super) handles_in_flight: OnceLock<Vec<Arc<AddressHandle>>>,
}

// SAFETY: verbs calls are thread-safe, and each ring alone touches its half of the buffers.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// It is ready to send, and attached to nothing.
    pub(super) fn create(adapter: &Arc<Adapter>, shape: Shape, recv_buffers: usize) -> Result<Arc<Self>> {
        let recv_depth = shape.recv_depth.max(1);
        let send_slots = Slots::register(adapter, shape.send_depth, shape.send_bytes)?;
        let recv_slots = Slots::register(adapter, recv_buffers, CACHE_LINE + shape.recv_bytes)?;
        let send_queue = CompletionQueue::new(adapter, shape.send_depth)?;
        let recv_queue = WakingQueue::new(adapter, recv_depth)?;
        let id = adapter.bind_silent()?;
        let create = |inline_bytes: usize| {
            // SAFETY: all zeroes is a valid request; the domain and the queues outlive the queue pair.
            unsafe {
                let mut request: ibv_qp_init_attr_ex = zeroed();
                request.qp_type = ibv_qp_type::IBV_QPT_UD;
                (request.send_cq, request.recv_cq, request.pd) =
                    (send_queue.raw(), recv_queue.queue.raw(), adapter.domain());
                request.cap = ibv_qp_cap {
                    max_send_wr: shape.send_depth as u32,
                    max_recv_wr: recv_depth as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes as u32,
                };
                request.comp_mask = ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0;
                if shape.block_loopback {
                    request.comp_mask |= ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_CREATE_FLAGS.0;
                    request.create_flags = ibv_qp_create_flags::IBV_QP_CREATE_BLOCK_SELF_MCAST_LB.0;
                }
                // librdmacm sets the P_Key index and Q_Key, and takes the queue pair to RTS.
                check("create a queue pair", rdma_create_qp_ex(id.raw(), &mut request)).map(|()| inline_bytes)
            }
        };
        // No verb tells a device's inline limit; asking for too much fails.
        let inline_bytes = match shape.usual_bytes {
            bytes @ 1..=INLINE_BYTES => create(bytes).or_else(|_| create(0)),
            _ => create(0),
        }?;
        let handles_in_flight = OnceLock::new();
        Ok(Arc::new(Self { id, send_queue, recv_queue, send_slots, recv_slots, inline_bytes, handles_in_flight }))
    }

    pub fn number(&self) -> Qpn {
        // SAFETY: the queue pair is live.
        Qpn(unsafe { (*self.raw()).qp_num })
    }

    /// Lets the queue pair receive the group's packets, until the attachment is dropped.
    pub fn attach(self: &Arc<Self>, group: Route) -> Result<Attachment> {
        let mgid = ibv_gid { raw: group.gid().octets() };
        // SAFETY: the queue pair is live, and the call only reads the MGID.
        check("attach to the group", unsafe { ibv_attach_mcast(self.raw(), &mgid, group.lid().0) })?;
        Ok(Attachment { pair: self.clone(), mgid, mlid: group.lid().0 })
    }

    pub(super) fn raw(&self) -> *mut ibv_qp {
        // SAFETY: the identifier is live.
        unsafe { (*self.id.raw()).qp }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: rings and attachments hold the queue pair, so none is left.
        // `rdma_destroy_qp` does the same for a queue pair with our own queues, but hides a failure.
        if unsafe { ibv_destroy_qp(mem::take(&mut (*self.id.raw()).qp)) } != 0 {
            mem::forget(self.handles_in_flight.take());
        }
    }
}

pub struct Attachment {
    pair: Arc<QueuePair>,
    mgid: ibv_gid,
    mlid: u16,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live.
        unsafe { ibv_detach_mcast(self.pair.raw(), &self.mgid, self.mlid) };
    }
}
