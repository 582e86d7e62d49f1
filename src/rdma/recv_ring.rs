//! The receiving half of a queue pair: buffers polled and reposted in batches.

use std::{
    mem::MaybeUninit,
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd},
    ptr, slice,
    sync::Arc,
};

use rdma_sys::*;

use super::{GRH_BYTES, QueuePair, Result, Shape, check, completion::completion_space, queue_pair::RECV_OFFSET};
use crate::model::{Gid, Lid, Peer, Qpn};

/// Completions taken in one poll.
const BATCH: usize = 64;

pub struct RecvRing {
    pair: Arc<QueuePair>,
    /// Linked in a circle: a receive queue completes in the order of posting.
    requests: Box<[ibv_recv_wr]>,
    _entries: Box<[ibv_sge]>,
    completions: Box<[MaybeUninit<ibv_wc>]>,
    /// The buffers that the last poll lent out: where they start, and how many.
    lent: (usize, usize),
}

// SAFETY: the pointers lead to memory that the ring owns or keeps alive.
unsafe impl Send for RecvRing {}

/// A received message, valid until the next poll.
#[repr(transparent)]
pub struct Datagram(ibv_wc);

impl Datagram {
    #[inline]
    fn payload_bytes(&self) -> usize {
        (self.0.byte_len as usize).saturating_sub(GRH_BYTES)
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        let bytes = self.payload_bytes();
        // SAFETY: `wr_id` is the buffer's address, a successful receive fits its buffer, and the buffer is
        // reposted only by the next poll, which ends this borrow.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.0.wr_id as usize + GRH_BYTES), bytes) }
    }

    /// The sender, read by the form of the local GID, since the header's own first bytes may be garbage.
    /// RoCE v2 over IPv4 puts the IP header in bytes 20 to 39; everything else puts a GRH in all 40.
    pub fn source(&self, over_ipv4: bool) -> Peer {
        // SAFETY: as in `payload`; every buffer has room for the header.
        let header: &[u8; GRH_BYTES] = unsafe { &*ptr::with_exposed_provenance(self.0.wr_id as usize) };
        let gid = if over_ipv4 {
            Gid(Ipv4Addr::new(header[32], header[33], header[34], header[35]).to_ipv6_mapped())
        } else {
            std::array::from_fn(|index| header[8 + index]).into()
        };
        Peer { gid, lid: Lid(self.0.slid), qpn: Qpn(self.0.src_qp) }
    }
}

impl RecvRing {
    pub(super) fn new(pair: Arc<QueuePair>, shape: Shape, buffers: usize) -> Result<Self> {
        let depth = shape.recv_depth;
        let bytes = GRH_BYTES + shape.recv_bytes;
        let mut entries: Box<[_]> =
            (0..depth).map(|index| pair.recv_slots.entry(index % buffers, RECV_OFFSET, bytes)).collect();
        let request =
            |entry: &mut ibv_sge| ibv_recv_wr { wr_id: entry.addr, next: ptr::null_mut(), sg_list: entry, num_sge: 1 };
        let mut requests: Box<[_]> = entries.iter_mut().map(request).collect();
        let first = requests.as_mut_ptr();
        for (index, request) in requests.iter_mut().enumerate() {
            request.next = first.wrapping_add((index + 1) % depth);
        }
        let completions = completion_space(BATCH.min(depth.div_ceil(4)).max(1));
        let mut ring = Self { pair, requests, _entries: entries, completions, lent: (0, depth) };
        ring.repost()?;
        Ok(ring)
    }

    pub fn queue_pair(&self) -> &Arc<QueuePair> {
        &self.pair
    }

    pub fn depth(&self) -> usize {
        self.requests.len()
    }

    /// The most that one poll returns. A shorter batch means that the queue was emptied.
    pub fn batch(&self) -> usize {
        self.completions.len()
    }

    /// Reposts the previous batch and returns the next.
    #[inline]
    pub fn poll(&mut self) -> Result<&[Datagram]> {
        self.repost()?;
        let completions = self.pair.recv_queue.queue.poll("receive", &mut self.completions)?;
        self.lent.1 = completions.len();
        // SAFETY: `Datagram` is a transparent wrapper.
        Ok(unsafe { slice::from_raw_parts(completions.as_ptr().cast(), completions.len()) })
    }

    /// Makes the descriptor readable at the next message. Poll once more before waiting on it.
    pub fn arm(&self) -> Result<()> {
        self.pair.recv_queue.arm()
    }

    /// Gives the latest batch's buffers back now, and not at the next poll.
    #[inline]
    pub fn repost(&mut self) -> Result<()> {
        let (start, count) = self.lent;
        if count == 0 {
            return Ok(());
        }
        let depth = self.depth();
        self.lent = ((start + count) % depth, 0);
        let requests = self.requests.as_mut_ptr();
        // SAFETY: both indices lie within `requests`, the circle is cut for the call, and no borrow of these
        // buffers outlives `&mut self`.
        let status = unsafe {
            let last = requests.add((start + count - 1) % depth);
            let next = ptr::replace(&raw mut (*last).next, ptr::null_mut());
            let status = ibv_post_recv(self.pair.raw(), requests.add(start), &mut ptr::null_mut());
            (*last).next = next;
            status
        };
        check("post a receive", status)
    }
}

impl AsFd for RecvRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the queue pair keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.pair.recv_queue.descriptor()) }
    }
}

/// A ring whose receives overwrite one another, so that only their lengths can be read.
pub struct CountingRing(RecvRing);

impl CountingRing {
    pub(super) fn new(ring: RecvRing) -> Self {
        Self(ring)
    }

    /// For everything but polling.
    pub fn ring(&self) -> &RecvRing {
        &self.0
    }

    /// The payload lengths of the next batch.
    #[inline]
    pub fn poll(&mut self) -> Result<impl ExactSizeIterator<Item = usize>> {
        Ok(self.0.poll()?.iter().map(Datagram::payload_bytes))
    }
}
