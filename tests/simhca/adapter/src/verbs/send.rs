//! The send queue. As in a driver, posting writes work-queue entries and then rings a doorbell;
//! the doorbell does the adapter's work before it returns, or with late sends leaves it to the engine.

use super::cq::SendCompletion;
use super::engine;
use super::memory::{Ah, permits};
use super::qp::{MAX_SGES, Qp, pieces};
use crate::host::{HOST, SETTINGS};
use crate::wire::route::{BURST, Destination, Outgoing, Routes, Source};
use crate::{Errno, lock, require};
use libc::c_int;
use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RTS, IBV_QPS_SQE};
use rdma_sys::ibv_wc_status::*;
use rdma_sys::ibv_wr_opcode::{IBV_WR_SEND, IBV_WR_SEND_WITH_IMM};
use rdma_sys::{ibv_qp_cap, ibv_send_flags, ibv_send_wr, ibv_sge};
use simhca::settings::Discard;
use simhca::subnet::MTU;
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::ptr::null;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// mlx5 gives every UD QP this limit, whatever the port's MTU.
const LONGEST_MESSAGE: usize = 4096;
const NO_PIECE: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };

/// Aligned, as in a driver, so that two queues share no cache line.
#[repr(align(128))]
struct Entry {
    wr_id: u64,
    signalled: bool,
    inline: bool,
    immediate: Option<u32>,
    /// Null until the address is set.
    handle: *const Ah,
    destination: Destination,
    count: usize,
    pieces: [ibv_sge; MAX_SGES],
}

impl Entry {
    /// The program's memory that the adapter has yet to read.
    fn buffers(&self) -> &[ibv_sge] {
        if self.inline { &[] } else { &self.pieces[..self.count] }
    }

    /// A hash of the bytes in its buffers. Those that are not registered fail the send anyway.
    fn digest(&self, qp: &Qp) -> u64 {
        let mut hasher = DefaultHasher::new();
        for buffer in self.buffers().iter().filter(|buffer| permits(qp.pd, buffer, false)) {
            // SAFETY: registered memory is readable.
            hasher.write(unsafe { pieces(buffer.addr as *const u8, buffer.length as usize) });
        }
        hasher.finish()
    }
}

/// Something that a send refers to.
#[derive(Clone, Copy)]
pub enum Resource {
    AddressHandle(*const Ah),
    /// By its key.
    Region(u32),
}

pub struct SendQueue {
    pub source: Source,
    entries: Vec<Entry>,
    /// Room for each entry's inline data.
    inline: Vec<u8>,
    /// Entries written, announced by the doorbell, and taken by the adapter.
    written: u64,
    posted: u64,
    taken: u64,
    /// With late sends, the digest at the post of each entry that is not yet taken.
    digests: Option<VecDeque<u64>>,
    /// The first error since `ibv_wr_start`.
    pub builder_error: Option<Errno>,
    discard: Option<Discard>,
    cost_ns: Option<f64>,
    fail_after: u64,
    /// The first chain is noted in the journal, where it marks the start of a blast.
    has_chained: bool,
    notes_posts: bool,
    routes: Routes,
    /// The places and lengths of checked entries that have one destination, and leave together.
    burst: Vec<(usize, u16)>,
}

impl SendQueue {
    pub fn new(cap: &ibv_qp_cap, source: Source) -> Self {
        let places = cap.max_send_wr.next_power_of_two() as usize;
        let blank = || Entry {
            wr_id: 0,
            signalled: false,
            inline: false,
            immediate: None,
            handle: null(),
            destination: Destination::default(),
            count: 0,
            pieces: [NO_PIECE; MAX_SGES],
        };
        Self {
            source,
            entries: std::iter::repeat_with(blank).take(places).collect(),
            inline: vec![0; places * cap.max_inline_data as usize],
            written: 0,
            posted: 0,
            taken: 0,
            digests: SETTINGS.late_sends.then(VecDeque::new),
            builder_error: None,
            discard: SETTINGS.discard,
            cost_ns: SETTINGS.send_cost,
            fail_after: SETTINGS.fail_after.unwrap_or(u64::MAX),
            has_chained: false,
            notes_posts: SETTINGS.note_posts,
            routes: Routes::default(),
            burst: Vec::with_capacity(BURST),
        }
    }

    fn place(&self, number: u64) -> usize {
        number as usize & (self.entries.len() - 1)
    }

    fn newest(&mut self) -> &mut Entry {
        let place = self.place(self.written.wrapping_sub(1));
        &mut self.entries[place]
    }

    /// Starts an entry. Its place is free again only once it, or a later one, has been polled.
    pub fn begin(&mut self, qp: &Qp, wr_id: u64, flags: u32, immediate: Option<u32>) -> Result<(), Errno> {
        require(qp.state.load(Relaxed) >= IBV_QPS_RTS, libc::EINVAL)?;
        require(self.written - qp.sends_retired.load(Acquire) < qp.cap.max_send_wr.into(), libc::ENOMEM)?;
        self.written += 1;
        let entry = self.newest();
        (entry.wr_id, entry.immediate, entry.handle, entry.count) = (wr_id, immediate, null(), 0);
        entry.signalled = qp.signal_all || flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0;
        Ok(())
    }

    pub fn set_address(&mut self, handle: Option<&Ah>, qpn: u32, qkey: u32) -> Result<(), Errno> {
        let (handle, entry) = (handle.ok_or(libc::EINVAL)?, self.newest());
        (entry.handle, entry.destination) = (handle, Destination { address: handle.address, qpn, qkey });
        Ok(())
    }

    pub fn set_pieces(&mut self, qp: &Qp, pieces: &[ibv_sge]) -> Result<(), Errno> {
        require(pieces.len() <= qp.cap.max_send_sge as usize, libc::ENOMEM)?;
        let entry = self.newest();
        (entry.inline, entry.count) = (false, pieces.len());
        entry.pieces.iter_mut().zip(pieces).for_each(|(kept, piece)| *kept = ibv_sge { ..*piece });
        Ok(())
    }

    /// # Safety
    /// Each start must have its length of readable bytes.
    pub unsafe fn set_inline(&mut self, qp: &Qp, parts: impl Iterator<Item = (*const u8, usize)>) -> Result<(), Errno> {
        let (place, limit) = (self.place(self.written.wrapping_sub(1)), qp.cap.max_inline_data as usize);
        let room = &mut self.inline[place * limit..][..limit];
        let mut length = 0;
        for (start, size) in parts {
            // SAFETY: as the caller promises.
            room[length..].get_mut(..size).ok_or(libc::ENOMEM)?.copy_from_slice(unsafe { pieces(start, size) });
            length += size;
        }
        let piece = ibv_sge { addr: room.as_ptr() as u64, length: length as u32, lkey: 0 };
        let entry = self.newest();
        (entry.inline, entry.count, entry.pieces[0]) = (true, 1, piece);
        Ok(())
    }

    pub fn abandon(&mut self) {
        self.written = self.posted;
    }

    /// Whether an entry that the adapter has not yet taken refers to this.
    pub fn needs(&self, resource: Resource) -> bool {
        (self.taken..self.posted).map(|number| &self.entries[self.place(number)]).any(|entry| match resource {
            Resource::AddressHandle(handle) => entry.handle == handle,
            Resource::Region(key) => entry.buffers().iter().any(|buffer| buffer.lkey == key),
        })
    }

    pub fn ring_doorbell(&mut self, qp: &Qp) {
        let first = std::mem::replace(&mut self.posted, self.written);
        if self.posted - first > 1 && !std::mem::replace(&mut self.has_chained, true) {
            HOST.journal.note(format_args!("chained {}", SETTINGS.host));
        }
        if self.notes_posts {
            HOST.journal.note(format_args!("posted {} {} {}", SETTINGS.host, qp.number, self.posted));
        }
        if let Some(cost_ns) = self.cost_ns {
            let end = simhca::monotonic_ns() + (cost_ns * (self.posted - first) as f64) as u64;
            while simhca::monotonic_ns() < end {}
        }
        let Some(mut digests) = self.digests.take() else { return self.process(qp, self.posted) };
        digests.extend((first..self.posted).map(|number| self.entries[self.place(number)].digest(qp)));
        self.digests = Some(digests);
        engine::schedule(qp, self.posted);
    }

    /// Does the adapter's work for one doorbell, which announced the entries up to `end`.
    pub fn process(&mut self, qp: &Qp, end: u64) {
        for number in self.taken..end {
            let Some(at_post) = self.digests.as_mut().and_then(VecDeque::pop_front) else { break };
            if self.entries[self.place(number)].digest(qp) != at_post {
                engine::abort("a buffer was overwritten");
            }
        }
        if self.taken >= self.fail_after {
            qp.enter(IBV_QPS_ERR);
        }
        let discard_from = match self.discard {
            Some(Discard::After(count)) => count,
            Some(Discard::Chained) if end - self.taken > 1 => 0,
            _ => u64::MAX,
        };
        for number in self.taken..end {
            let place = self.place(number);
            let status = match qp.state.load(Relaxed) {
                IBV_QPS_RTS if number >= discard_from => IBV_WC_SUCCESS,
                IBV_QPS_RTS => self.transmit(qp, place),
                _ => IBV_WC_WR_FLUSH_ERR,
            };
            if status != IBV_WC_SUCCESS && status != IBV_WC_WR_FLUSH_ERR {
                qp.enter(IBV_QPS_SQE);
            }
            let entry = &self.entries[place];
            if entry.signalled || status != IBV_WC_SUCCESS {
                let completion = SendCompletion { qp, wr_id: entry.wr_id, status, retired: number + 1 };
                self.flush();
                qp.send_cq.complete_send(completion);
            }
        }
        self.flush();
        self.taken = end;
    }

    fn transmit(&mut self, qp: &Qp, place: usize) -> u32 {
        let entry = &self.entries[place];
        let pieces = &entry.pieces[..entry.count];
        let length = pieces.iter().map(|piece| piece.length as usize).sum();
        // SAFETY: a program that destroys a queued send's handle is aborted, and the QP's field never changes.
        if unsafe { entry.handle.as_ref().is_none_or(|handle| handle.raw.pd != (*qp.raw.get()).qp_base.pd) } {
            return IBV_WC_LOC_QP_OP_ERR;
        }
        if !entry.inline && !pieces.iter().all(|piece| permits(qp.pd, piece, false)) {
            return IBV_WC_LOC_PROT_ERR;
        }
        match length {
            0..=MTU => {
                let turns = |&(last, _): &(usize, u16)| self.entries[last].destination != entry.destination;
                if self.burst.len() == BURST || self.burst.last().is_some_and(turns) {
                    self.flush();
                }
                self.burst.push((place, length as u16));
            }
            // Too long for the link: nothing is sent, and nothing says so.
            _ if length <= LONGEST_MESSAGE => {}
            _ => return IBV_WC_LOC_LEN_ERR,
        }
        IBV_WC_SUCCESS
    }

    fn flush(&mut self) {
        let Some(&(first, _)) = self.burst.first() else { return };
        let packets = self.burst.iter().map(|&(place, length)| {
            let entry = &self.entries[place];
            Outgoing { pieces: &entry.pieces[..entry.count], length, immediate: entry.immediate }
        });
        // SAFETY: `transmit` found the pieces registered or inline, and this is their length.
        unsafe { self.routes.to(self.source, &self.entries[first].destination).carry(packets) };
        self.burst.clear();
    }

    /// # Safety
    /// The request must be valid for a UD QP.
    unsafe fn write(&mut self, qp: &Qp, request: &ibv_send_wr) -> Result<(), Errno> {
        // SAFETY: as the caller promises.
        unsafe {
            let immediate = match request.opcode {
                IBV_WR_SEND => None,
                IBV_WR_SEND_WITH_IMM => Some(request.imm_data_invalidated_rkey_union.imm_data),
                _ => return Err(libc::EINVAL),
            };
            require(request.num_sge as u32 <= qp.cap.max_send_sge, libc::ENOMEM)?;
            self.begin(qp, request.wr_id, request.send_flags, immediate)?;
            let (list, ud) = (pieces(request.sg_list, request.num_sge as usize), request.wr.ud);
            let data = if request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 == 0 {
                self.set_pieces(qp, list)
            } else {
                self.set_inline(qp, list.iter().map(|piece| (piece.addr as *const u8, piece.length as usize)))
            };
            data.and(self.set_address(ud.ah.cast::<Ah>().as_ref(), ud.remote_qpn, ud.remote_qkey))
                .inspect_err(|_| self.written -= 1)
        }
    }
}

pub unsafe extern "C" fn post(qp: &Qp, mut next: *const ibv_send_wr, refused: *mut *const ibv_send_wr) -> c_int {
    let mut queue = lock(&qp.sends);
    let mut errno = 0;
    // SAFETY: the caller passes a list of requests, and a place for the first refused one.
    unsafe {
        while let Some(request) = next.as_ref() {
            if let Err(error) = queue.write(qp, request) {
                errno = error;
                refused.write(next);
                break;
            }
            next = request.next;
        }
    }
    queue.ring_doorbell(qp);
    errno
}
