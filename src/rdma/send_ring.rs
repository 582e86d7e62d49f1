//! The sending half of a queue pair: prebuilt requests, posted in chains with one completion each.

use std::{
    collections::VecDeque,
    mem::{MaybeUninit, zeroed},
    ptr, slice,
    sync::Arc,
};

use rdma_sys::*;

use super::{AddressHandle, Destination, QueuePair, Result, Shape, check};
use crate::model::{QKey, Qpn};

/// The most messages in one post.
pub const CHAIN: usize = 64;

/// A request and its one entry. Three cache lines, an odd number, so that the ring spreads over all cache sets.
#[repr(C, align(64))]
struct Request {
    work: ibv_send_wr,
    entry: ibv_sge,
}

pub struct SendRing {
    pair: Arc<QueuePair>,
    /// One for each slot, so that a blast changes nothing but its messages.
    requests: Box<[Request]>,
    /// Whatever a post or a poll writes lies in the ring itself: a small allocation may share a cache line with
    /// another thread's.
    completions: [MaybeUninit<ibv_wc>; 16],
    capacity_bytes: usize,
    next: usize,
    posted: u64,
    completed: u64,
    /// The latest target, length and flags, and how many requests, from the next on, do not have them yet.
    aim: (*mut ibv_ah, Qpn, QKey, usize, u32),
    unaimed: usize,
    handle: Option<Arc<AddressHandle>>,
    /// Earlier handles that are still in use, each with the value of `posted` after its last send.
    earlier_handles: VecDeque<(u64, Arc<AddressHandle>)>,
}

// SAFETY: the pointers lead to memory that the ring owns or keeps alive.
unsafe impl Send for SendRing {}

impl SendRing {
    pub(super) fn new(pair: Arc<QueuePair>, shape: Shape) -> Self {
        let depth = shape.send_depth;
        // SAFETY: all zeroes is a valid request.
        let blank = |index| Request { work: unsafe { zeroed() }, entry: pair.send_slots.entry(index, 0, 0) };
        let mut requests: Box<[_]> = (0..depth).map(blank).collect();
        let first = requests.as_mut_ptr();
        for (index, Request { work, entry }) in requests.iter_mut().enumerate() {
            work.next = first.wrapping_add(index + 1).cast();
            (work.sg_list, work.num_sge, work.opcode) = (entry, 1, ibv_wr_opcode::IBV_WR_SEND);
        }
        Self {
            pair,
            requests,
            completions: [const { MaybeUninit::zeroed() }; 16],
            capacity_bytes: shape.send_bytes,
            next: 0,
            posted: 0,
            completed: 0,
            aim: (ptr::null_mut(), Qpn(0), QKey(0), 0, 0),
            unaimed: depth,
            handle: None,
            earlier_handles: VecDeque::with_capacity(depth),
        }
    }

    pub fn queue_pair(&self) -> &Arc<QueuePair> {
        &self.pair
    }

    pub fn depth(&self) -> usize {
        self.requests.len()
    }

    pub fn in_flight(&self) -> usize {
        (self.posted - self.completed) as usize
    }

    /// The longest chain that can be posted now.
    pub fn room(&self) -> usize {
        (self.depth() - self.in_flight()).min(self.depth() - self.next).min(CHAIN)
    }

    /// Frees the slots of finished sends.
    #[inline]
    pub fn reap(&mut self) -> Result<()> {
        if let Some(last) = self.pair.send_queue.poll("send", &mut self.completions)?.last() {
            self.completed = last.wr_id;
            while self.earlier_handles.front().is_some_and(|(until, _)| *until <= self.completed) {
                self.earlier_handles.pop_front();
            }
        }
        Ok(())
    }

    /// Makes every later send carry this immediate value.
    pub fn set_immediate(&mut self, value: u32) {
        for Request { work, .. } in &mut self.requests {
            work.opcode = ibv_wr_opcode::IBV_WR_SEND_WITH_IMM;
            work.imm_data_invalidated_rkey_union.imm_data = value.to_be();
        }
    }

    /// Writes `message` into every slot, so that later sends need only change its header.
    pub fn fill(&mut self, message: &[u8]) {
        assert!(self.in_flight() == 0 && message.len() <= self.capacity_bytes);
        for address in self.pair.send_slots.addresses(0..self.depth()) {
            // SAFETY: no send is in flight, and the slot holds `capacity_bytes`.
            unsafe { slot(address, message.len()) }.copy_from_slice(message);
        }
    }

    /// Sends one message, unless the queue is full or the message does not fit a slot.
    pub fn send(&mut self, to: &Destination, message: &[u8]) -> Result<bool> {
        self.reap()?;
        let fits = self.room() > 0 && message.len() <= self.capacity_bytes;
        if fits {
            self.post(to, 1, message.len(), |slot| slot.copy_from_slice(message))?;
        }
        Ok(fits)
    }

    /// Posts `count` messages of `bytes` each as one chain. `write` gets each slot as the last send left it.
    #[inline]
    pub fn post(
        &mut self,
        to: &Destination,
        count: usize,
        bytes: usize,
        mut write: impl FnMut(&mut [u8]),
    ) -> Result<()> {
        assert!((1..=self.room()).contains(&count) && bytes <= self.capacity_bytes);
        self.aim(to, count, bytes);
        let first = self.next;
        for address in self.pair.send_slots.addresses(first..first + count) {
            // SAFETY: `room` shows that the slot is not in flight, and it holds `capacity_bytes`.
            write(unsafe { slot(address, bytes) });
        }
        if !self.handle.as_ref().is_some_and(|handle| Arc::ptr_eq(handle, &to.handle)) {
            self.earlier_handles.extend(self.handle.replace(to.handle.clone()).map(|earlier| (self.posted, earlier)));
        }
        self.posted += count as u64;
        self.next = if first + count == self.depth() { 0 } else { first + count };

        let requests = self.requests.as_mut_ptr().wrapping_add(first);
        // SAFETY: the chain lies within `requests`, is cut at its end for the call, and its buffers and handle
        // stay untouched until `reap` has seen its completion or the queue pair is destroyed.
        let status = unsafe {
            let last = requests.add(count - 1).cast::<ibv_send_wr>();
            let (next, flags) = ((*last).next, (*last).send_flags);
            (*last).next = ptr::null_mut();
            (*last).send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            (*last).wr_id = self.posted;
            let status = ibv_post_send(self.pair.raw(), requests.cast(), &mut ptr::null_mut());
            ((*last).next, (*last).send_flags) = (next, flags);
            status
        };
        check("post a send", status)
    }

    /// Points the next `count` requests at the target, unless they already are.
    #[inline]
    fn aim(&mut self, to: &Destination, count: usize, bytes: usize) {
        // Inline data saves a lone message a DMA read. In a chain the reads overlap, and the copy only costs CPU time:
        // perftest's bandwidth tests leave it off too, as does DPDK's mlx5 driver below eight queues.
        let inline = count == 1 && bytes <= self.pair.inline_bytes;
        let flags = if inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let aim = (to.handle.raw(), to.qpn, to.qkey, bytes, flags);
        if aim != self.aim {
            (self.aim, self.unaimed) = (aim, self.depth());
        }
        let stale = count.min(self.unaimed);
        for Request { work, entry } in &mut self.requests[self.next..][..stale] {
            work.wr.ud = ud_t { ah: aim.0, remote_qpn: to.qpn.0, remote_qkey: to.qkey.0 };
            (work.send_flags, entry.length) = (flags, bytes as u32);
        }
        self.unaimed -= stale;
    }
}

impl Drop for SendRing {
    /// The queue pair may outlive the ring, and go on sending.
    fn drop(&mut self) {
        if self.in_flight() > 0 {
            let earlier = self.earlier_handles.drain(..).map(|(_, handle)| handle);
            self.pair.handles_in_flight.get_or_init(|| earlier.chain(self.handle.take()).collect());
        }
    }
}

/// # Safety
/// The slot holds `bytes`, and neither the adapter nor another reference is using it.
#[inline]
unsafe fn slot<'a>(address: u64, bytes: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), bytes) }
}
