//! A QP's arriving packets. Each posted receive grants one slot; senders fill slots under a lock
//! that the receiver never takes, and that the kernel frees if its holder is killed.

use rdma_sys::ibv_sge;
use simhca::mapping::{Mapping, Shared};
use simhca::subnet::MTU;
use std::cell::UnsafeCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

pub const GRH_SIZE: usize = 40;
pub const MAX_GROUPS: usize = 1024;
/// Payloads up to this size stay in the slot, so that small messages touch few pages.
const SHORT_PAYLOAD: usize = 192;

/// What a packet's headers tell the receiver.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Headers {
    pub grh: [u8; GRH_SIZE],
    pub source_qp: u32,
    pub immediate: u32,
    pub length: u16,
    pub source_lid: u16,
    pub sl: u8,
    /// As `ibv_wc_flags`.
    pub flags: u8,
}

#[repr(C, align(64))]
struct Slot {
    /// One more than the number of the packet that it holds.
    filled: AtomicU64,
    headers: UnsafeCell<Headers>,
    payload: UnsafeCell<[u8; SHORT_PAYLOAD]>,
}

#[repr(C, align(64))]
struct SenderSide {
    lock: UnsafeCell<libc::pthread_mutex_t>,
    next: AtomicU64,
    /// A copy of `granted`, to spare the receiver's cache line.
    limit: AtomicU64,
}

#[repr(C, align(64))]
struct Granted(AtomicU64);

/// An MGID in two halves, and an MLID.
type Attachment = [AtomicU64; 3];

#[repr(C)]
pub struct Head {
    senders: SenderSide,
    granted: Granted,
    slots: AtomicU32,
    /// The handle of the receive CQ if it has a channel, or else 0.
    pub bell: AtomicU32,
    pub receiving: AtomicBool,
    pub qkey: AtomicU32,
    pub pkey_index: AtomicU16,
    /// The entries of `attachments` that have ever been used.
    attachments_used: AtomicU32,
    attachments: [Attachment; MAX_GROUPS],
}

// SAFETY: atomic integers, and a mutex that is made for use between processes.
unsafe impl Shared for Head {}

/// A multicast group as a QP attaches to it.
#[derive(Clone, Copy, PartialEq)]
pub struct Group {
    pub mgid: [u8; 16],
    pub mlid: u16,
}

impl Group {
    fn words(self) -> [u64; 3] {
        let mgid = u128::from_be_bytes(self.mgid);
        [(mgid >> 64) as u64, mgid as u64, self.mlid.into()]
    }
}

pub struct Ring {
    pub head: Mapping<Head>,
    slots: u64,
}

pub fn path(folder: &Path, qpn: u32) -> PathBuf {
    folder.join(format!("qp-{qpn}"))
}

impl Ring {
    pub fn create(path: &Path, depth: u32) -> io::Result<Self> {
        let slots = depth.next_power_of_two();
        let head = Mapping::<Head>::create(path, slots as usize * (size_of::<Slot>() + MTU))?;
        head.slots.store(slots, Release);
        let mut attributes = std::mem::MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and nobody else has the new mutex yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(head.senders.lock.get(), attributes.as_ptr());
        }
        Ok(Self { head, slots: slots.into() })
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let head = Mapping::<Head>::open(path)?;
        Ok(Self { slots: head.slots.load(Acquire).into(), head })
    }

    fn place(&self, number: u64) -> usize {
        (number & (self.slots - 1)) as usize
    }

    fn slot(&self, number: u64) -> &Slot {
        // SAFETY: the slots follow the head, which is aligned as they are.
        unsafe { &*self.head.extra().cast::<Slot>().add(self.place(number)) }
    }

    fn payload(&self, number: u64, length: u16) -> *mut u8 {
        if usize::from(length) <= SHORT_PAYLOAD {
            return self.slot(number).payload.get().cast();
        }
        self.head.extra().wrapping_add(self.slots as usize * size_of::<Slot>() + self.place(number) * MTU)
    }

    /// Says how many receives have been posted in all.
    pub fn grant(&self, total: u64) {
        self.head.granted.0.store(total, Release);
    }

    /// The packet with this number, if it has arrived. It stays until its slot is granted again.
    pub fn packet(&self, number: u64) -> Option<(&Headers, &[u8])> {
        let slot = self.slot(number);
        (slot.filled.load(Acquire) == number + 1).then(|| {
            // SAFETY: its sender has finished, and no other may use the slot before a new grant.
            unsafe {
                let headers = &*slot.headers.get();
                (headers, std::slice::from_raw_parts(self.payload(number, headers.length), headers.length.into()))
            }
        })
    }

    /// Adds packets for as long as receives are posted, and returns how many.
    ///
    /// # Safety
    /// Each packet's pieces must be readable, and add up to its `length`, which is at most the MTU.
    pub unsafe fn push<'a>(&self, packets: impl Iterator<Item = (Headers, &'a [ibv_sge])>) -> u32 {
        let senders = &self.head.senders;
        // SAFETY: `create` made the mutex.
        let holder_died = unsafe { libc::pthread_mutex_lock(senders.lock.get()) } == libc::EOWNERDEAD;
        let mut number = senders.next.load(Relaxed);
        if holder_died {
            number += u64::from(self.packet(number).is_some());
            // SAFETY: this thread holds it.
            unsafe { libc::pthread_mutex_consistent(senders.lock.get()) };
        }
        let first = number;
        for (headers, pieces) in packets {
            if number >= senders.limit.load(Relaxed) {
                senders.limit.store(self.head.granted.0.load(Acquire), Relaxed);
                if number >= senders.limit.load(Relaxed) {
                    break;
                }
            }
            let slot = self.slot(number);
            let mut target = self.payload(number, headers.length);
            // SAFETY: the slot is granted and the lock is held. The caller vouches for the pieces.
            unsafe {
                slot.headers.get().write(headers);
                for piece in pieces {
                    target.copy_from_nonoverlapping(piece.addr as *const u8, piece.length as usize);
                    target = target.add(piece.length as usize);
                }
            }
            number += 1;
            slot.filled.store(number, Release);
            senders.next.store(number, Release);
        }
        senders.next.store(number, Release);
        // SAFETY: this thread holds it.
        unsafe { libc::pthread_mutex_unlock(senders.lock.get()) };
        (number - first) as u32
    }

    fn attachments(&self) -> &[Attachment] {
        &self.head.attachments[..self.head.attachments_used.load(Acquire) as usize]
    }

    fn find(&self, words: [u64; 3]) -> Option<&Attachment> {
        self.attachments().iter().find(|entry| entry.iter().map(|word| word.load(Acquire)).eq(words))
    }

    pub fn is_attached(&self, group: Group) -> bool {
        self.find(group.words()).is_some()
    }

    pub fn has_attachments(&self) -> bool {
        self.attachments().iter().any(|entry| entry[2].load(Acquire) != 0)
    }

    /// False if the table is full. The owner makes one change at a time.
    pub fn attach(&self, group: Group) -> bool {
        let entry = self.find(group.words()).or_else(|| self.find([0; 3])).or_else(|| {
            let fresh = self.head.attachments.get(self.attachments().len())?;
            self.head.attachments_used.fetch_add(1, Release);
            Some(fresh)
        });
        entry
            .inspect(|entry| entry.iter().zip(group.words()).for_each(|(word, value)| word.store(value, Release)))
            .is_some()
    }

    /// False if it was not attached.
    pub fn detach(&self, group: Group) -> bool {
        self.find(group.words()).inspect(|entry| entry.iter().for_each(|word| word.store(0, Release))).is_some()
    }
}
