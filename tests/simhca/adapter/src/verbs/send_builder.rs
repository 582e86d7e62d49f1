//! The `ibv_wr_*` calls. The queue stays locked from `ibv_wr_start` to `ibv_wr_complete`.

use super::memory::Ah;
use super::qp::{Qp, pieces};
use super::send::SendQueue;
use crate::{Errno, lock};
use libc::c_int;
use rdma_sys::{ibv_data_buf, ibv_qp_ex, ibv_sge};
use std::cell::UnsafeCell;
use std::mem::transmute;
use std::sync::MutexGuard;

/// The lock on the send queue, while a thread is building requests.
#[derive(Default)]
pub struct Builder(UnsafeCell<Option<MutexGuard<'static, SendQueue>>>);

#[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
pub fn install(qp: &mut ibv_qp_ex) {
    // SAFETY: each function differs from its field only in taking the whole object for its C head.
    unsafe {
        qp.wr_start = transmute(start as *const ());
        qp.wr_complete = transmute(complete as *const ());
        qp.wr_abort = transmute(abort as *const ());
        qp.wr_send = transmute(send as *const ());
        qp.wr_send_imm = transmute(send_with_immediate as *const ());
        qp.wr_set_ud_addr = transmute(set_address as *const ());
        qp.wr_set_sge = transmute(set_piece as *const ());
        qp.wr_set_sge_list = transmute(set_pieces as *const ());
        qp.wr_set_inline_data = transmute(set_inline as *const ());
        qp.wr_set_inline_data_list = transmute(set_inline_list as *const ());
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    // SAFETY: this field never changes.
    unsafe { (*qp.raw.get()).wr_start }.map(|_| qp)
}

extern "C" fn start(qp: &'static Qp) {
    let queue = lock(&qp.sends);
    // SAFETY: only the holder of that lock touches the cell.
    unsafe { *qp.builder.0.get() = Some(queue) };
}

fn finish(qp: &Qp, keep: bool) -> c_int {
    // SAFETY: the program calls this after `start`, so it holds the lock.
    let Some(mut queue) = unsafe { &mut *qp.builder.0.get() }.take() else { return libc::EINVAL };
    let error = queue.builder_error.take();
    if keep && error.is_none() {
        queue.ring_doorbell(qp)
    } else {
        queue.abandon()
    }
    error.unwrap_or(0)
}

extern "C" fn complete(qp: &Qp) -> c_int {
    finish(qp, true)
}

extern "C" fn abort(qp: &Qp) {
    finish(qp, false);
}

fn step(qp: &Qp, act: impl FnOnce(&mut SendQueue) -> Result<(), Errno>) {
    // SAFETY: the program calls this after `start`, so it holds the lock.
    let queue = unsafe { &mut *qp.builder.0.get() }.as_mut().expect("ibv_wr_start comes first");
    if queue.builder_error.is_none() {
        queue.builder_error = act(queue).err();
    }
}

fn begin(qp: &Qp, immediate: Option<u32>) {
    // SAFETY: the calling thread has just set these.
    let (wr_id, flags) = unsafe { ((*qp.raw.get()).wr_id, (*qp.raw.get()).wr_flags) };
    step(qp, |queue| queue.begin(qp, wr_id, flags, immediate));
}

extern "C" fn send(qp: &Qp) {
    begin(qp, None);
}

extern "C" fn send_with_immediate(qp: &Qp, immediate: u32) {
    begin(qp, Some(immediate));
}

extern "C" fn set_address(qp: &Qp, handle: Option<&Ah>, qpn: u32, qkey: u32) {
    step(qp, |queue| queue.set_address(handle, qpn, qkey));
}

extern "C" fn set_piece(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    step(qp, |queue| queue.set_pieces(qp, &[ibv_sge { addr, length, lkey }]));
}

unsafe extern "C" fn set_pieces(qp: &Qp, count: usize, list: *const ibv_sge) {
    // SAFETY: the caller passes a list of this length.
    step(qp, |queue| queue.set_pieces(qp, unsafe { pieces(list, count) }));
}

unsafe extern "C" fn set_inline(qp: &Qp, start: *const u8, length: usize) {
    // SAFETY: the caller passes this many bytes.
    step(qp, |queue| unsafe { queue.set_inline(qp, [(start, length)].into_iter()) });
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the caller passes a list of this many buffers.
    step(qp, |queue| unsafe {
        queue.set_inline(qp, pieces(list, count).iter().map(|part| (part.addr.cast_const().cast(), part.length)))
    });
}
