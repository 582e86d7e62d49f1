//! The receive queue.

use super::memory::permits;
use super::qp::{Qp, pieces};
use crate::host::SETTINGS;
use crate::wire::ring::{GRH_SIZE, Headers};
use crate::{Errno, Plain, lock, require};
use libc::c_int;
use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RESET};
use rdma_sys::ibv_wc_status::*;
use rdma_sys::{ibv_qp_cap, ibv_recv_wr, ibv_sge, ibv_wc, ibv_wc_flags};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

/// With late sends, this overwrites the start of a buffer as it is posted. A packet is copied in only at the poll,
/// but on an adapter it may land at any time, so a program must not read on in a buffer that it has posted again.
const POISON: [u8; 128] = [0xdb; 128];

pub struct ReceiveQueue {
    /// Each request's id and number of pieces.
    requests: Vec<(u64, usize)>,
    /// `width` entries for each request.
    buffers: Vec<ibv_sge>,
    width: usize,
    posted: u64,
    completed: u64,
    /// A receive has failed, so the rest are flushed even if their packets had come.
    failed: bool,
    poisons: bool,
}

impl ReceiveQueue {
    pub fn new(cap: &ibv_qp_cap) -> Self {
        let (places, width) = (cap.max_recv_wr.next_power_of_two() as usize, cap.max_recv_sge as usize);
        let buffers = (0..places * width).map(|_| ibv_sge { addr: 0, length: 0, lkey: 0 }).collect();
        Self {
            requests: vec![(0, 0); places],
            buffers,
            width,
            posted: 0,
            completed: 0,
            failed: false,
            poisons: SETTINGS.late_sends,
        }
    }

    pub fn has_posted(&self) -> bool {
        self.posted > self.completed
    }

    fn place(&self, number: u64) -> usize {
        number as usize & (self.requests.len() - 1)
    }

    fn add(&mut self, qp: &Qp, request: &ibv_recv_wr) -> Result<(), Errno> {
        let count = request.num_sge as usize;
        require(self.posted - self.completed < qp.cap.max_recv_wr.into(), libc::ENOMEM)?;
        require(count <= self.width, libc::EINVAL)?;
        let place = self.place(self.posted);
        self.requests[place] = (request.wr_id, count);
        // SAFETY: a request's list has `num_sge` entries.
        let list = unsafe { pieces(request.sg_list, count) };
        for (kept, piece) in self.buffers[place * self.width..].iter_mut().zip(list) {
            *kept = ibv_sge { ..*piece };
        }
        if self.poisons && list.iter().all(|buffer| permits(qp.pd, buffer, true)) {
            // SAFETY: the program registered these buffers for writing, and has just handed them over.
            unsafe { scatter(list, 0, &POISON) };
        }
        self.posted += 1;
        Ok(())
    }
}

pub unsafe extern "C" fn post(qp: &Qp, mut next: *const ibv_recv_wr, refused: *mut *const ibv_recv_wr) -> c_int {
    let mut queue = lock(&qp.receives);
    let state = qp.state.load(Relaxed);
    let mut outcome = require(state != IBV_QPS_RESET, libc::EINVAL);
    // SAFETY: the caller passes a list of requests.
    while let (Ok(()), Some(request)) = (outcome, unsafe { next.as_ref() }) {
        outcome = queue.add(qp, request).inspect(|()| next = request.next);
    }
    qp.ring.grant(queue.posted);
    if state == IBV_QPS_ERR {
        qp.recv_cq.notify();
    }
    // SAFETY: the caller offers a place for the first refused request.
    outcome.inspect_err(|_| unsafe { refused.write(next) }).err().unwrap_or(0)
}

/// Copies bytes to an offset in a list of buffers.
///
/// # Safety
/// The buffers must be writable.
unsafe fn scatter(buffers: &[ibv_sge], mut offset: usize, mut bytes: &[u8]) {
    for buffer in buffers {
        let skipped = offset.min(buffer.length as usize);
        let (part, rest) = bytes.split_at(bytes.len().min(buffer.length as usize - skipped));
        if !part.is_empty() {
            // SAFETY: the part ends inside this buffer.
            unsafe { (buffer.addr as *mut u8).add(skipped).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
        (offset, bytes) = (offset - skipped, rest);
    }
}

impl Qp {
    fn deliver(&self, buffers: &[ibv_sge], headers: &Headers, payload: &[u8], completion: &mut ibv_wc) -> u32 {
        if buffers.iter().map(|buffer| buffer.length as usize).sum::<usize>() < GRH_SIZE + payload.len() {
            return IBV_WC_LOC_LEN_ERR;
        }
        if !buffers.iter().all(|buffer| permits(self.pd, buffer, true)) {
            return IBV_WC_LOC_PROT_ERR;
        }
        // SAFETY: the program registered these buffers for writing.
        unsafe {
            if u32::from(headers.flags) & ibv_wc_flags::IBV_WC_GRH.0 != 0 {
                scatter(buffers, 0, &headers.grh);
            }
            scatter(buffers, GRH_SIZE, payload);
        }
        completion.opcode = rdma_sys::ibv_wc_opcode::IBV_WC_RECV;
        completion.byte_len = (GRH_SIZE + payload.len()) as u32;
        completion.imm_data_invalidated_rkey_union.imm_data = headers.immediate;
        (completion.src_qp, completion.slid, completion.sl) = (headers.source_qp, headers.source_lid, headers.sl);
        completion.wc_flags = headers.flags.into();
        IBV_WC_SUCCESS
    }

    /// Returns how many completions it wrote, or `None` if more than `spare` are waiting.
    pub fn complete_receives(&self, out: &mut [MaybeUninit<ibv_wc>], spare: u64) -> Option<usize> {
        let queue = &mut *lock(&self.receives);
        if queue.posted - queue.completed > spare && self.ring.packet(queue.completed + spare).is_some() {
            return None;
        }
        let mut count = 0;
        while count < out.len() && queue.has_posted() {
            let packet = self.ring.packet(queue.completed).filter(|_| !queue.failed);
            if packet.is_none() && self.state.load(Relaxed) != IBV_QPS_ERR {
                break;
            }
            let place = queue.place(queue.completed);
            let (wr_id, pieces) = queue.requests[place];
            let buffers = &queue.buffers[place * queue.width..][..pieces];
            let completion = out[count].write(ibv_wc { wr_id, qp_num: self.number, ..Plain::zeroed() });
            completion.status = packet
                .map_or(IBV_WC_WR_FLUSH_ERR, |(headers, payload)| self.deliver(buffers, headers, payload, completion));
            if completion.status != IBV_WC_SUCCESS && !std::mem::replace(&mut queue.failed, true) {
                self.enter(IBV_QPS_ERR);
            }
            queue.completed += 1;
            count += 1;
        }
        Some(count)
    }
}
