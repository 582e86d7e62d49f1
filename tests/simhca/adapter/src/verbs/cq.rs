//! Completion queues and their channels. Receives are completed when the program polls.

use super::device;
use super::qp::Qp;
use crate::host::HOST;
use crate::wire::bell::{self, Bell};
use crate::{Errno, Plain, errno_of, lock, object, require, status, wait_for_acknowledgement};
use libc::{c_int, c_void};
use rdma_sys::{ibv_comp_channel, ibv_context, ibv_cq, ibv_wc};
use simhca::message::Notice;
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed, Ordering::Release};

pub const MAX_DEPTH: c_int = (1 << 22) - 1;

#[repr(C)]
struct Channel {
    raw: ibv_comp_channel,
    handle: u32,
    pipe: File,
    path: PathBuf,
    /// By handle. The pipe may still name queues that are gone.
    queues: Mutex<BTreeMap<u32, *const Cq>>,
}

/// Aligned, so that two threads' queues share no cache line.
#[repr(align(128))]
pub struct SendCompletion {
    pub qp: *const Qp,
    pub wr_id: u64,
    pub status: u32,
    /// How many of the QP's requests are finished once this is polled.
    pub retired: u64,
}

#[derive(Default)]
struct State {
    sends: VecDeque<SendCompletion>,
    /// The QPs that receive through this queue, the next to be served first.
    receivers: VecDeque<*const Qp>,
    users: usize,
    overrun: bool,
}

#[repr(C, align(128))]
pub struct Cq {
    pub raw: ibv_cq,
    pub bell: Option<Bell>,
    state: Mutex<State>,
    unacknowledged: AtomicU32,
}

impl Cq {
    pub fn add_user(&self, receiver: Option<&Qp>) {
        let mut state = lock(&self.state);
        state.users += 1;
        state.receivers.extend(receiver.map(std::ptr::from_ref));
    }

    pub fn remove_user(&self, qp: &Qp) {
        let mut state = lock(&self.state);
        state.users -= 1;
        state.receivers.retain(|&receiver| !std::ptr::eq(receiver, qp));
        state.sends.retain(|completion| !std::ptr::eq(completion.qp, qp));
    }

    pub fn notify(&self) {
        if let Some(bell) = &self.bell {
            bell.ring();
        }
    }

    pub fn complete_send(&self, completion: SendCompletion) {
        let mut state = lock(&self.state);
        if state.sends.len() < self.raw.cqe as usize {
            state.sends.push_back(completion);
        } else {
            self.overflow(&mut state);
        }
        drop(state);
        self.notify();
    }

    fn overflow(&self, state: &mut State) {
        if !std::mem::replace(&mut state.overrun, true) {
            // SAFETY: a context outlives its queues.
            unsafe { device::raise(self.raw.context, Notice::CqOverrun(&raw const *self as usize)) };
        }
    }
}

pub unsafe extern "C" fn poll(cq: &Cq, room: c_int, out: *mut MaybeUninit<ibv_wc>) -> c_int {
    // SAFETY: the caller offers this many entries.
    let out = unsafe { std::slice::from_raw_parts_mut(out, room.max(0) as usize) };
    let state = &mut *lock(&cq.state);
    if state.overrun {
        return -1;
    }
    let spare = cq.raw.cqe as u64 - state.sends.len() as u64;
    let mut count = state.sends.len().min(out.len());
    for (entry, SendCompletion { qp, wr_id, status, retired }) in out.iter_mut().zip(state.sends.drain(..count)) {
        // SAFETY: a QP takes its completions out before it is freed.
        let qp = unsafe { &*qp };
        qp.sends_retired.store(retired, Release);
        entry.write(ibv_wc { wr_id, status, qp_num: qp.number, ..Plain::zeroed() });
    }
    for _ in 0..state.receivers.len() {
        if count == out.len() {
            break;
        }
        // SAFETY: a QP leaves this list before it is freed.
        match unsafe { &*state.receivers[0] }.complete_receives(&mut out[count..], spare) {
            Some(more) => count += more,
            None => {
                cq.overflow(state);
                return -1;
            }
        }
        if state.receivers.len() > 1 {
            state.receivers.rotate_left(1);
        }
    }
    count as c_int
}

/// Only a completion that is added after this call raises an event.
pub extern "C" fn request_notification(cq: &Cq, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        return libc::EOPNOTSUPP;
    }
    cq.bell.iter().for_each(Bell::arm);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> Option<Box<Channel>> {
    object(HOST.client().and_then(|(_, folder)| {
        let handle = HOST.new_handle();
        let path = bell::channel_path(&folder, handle);
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).map_err(|errno| errno as Errno)?;
        let pipe = File::options().read(true).write(true).open(&path).map_err(errno_of)?;
        let raw = ibv_comp_channel { context, fd: pipe.as_raw_fd(), refcnt: 0 };
        Ok(Box::new(Channel { raw, handle, pipe, path, queues: Mutex::default() }))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Box<Channel>) -> c_int {
    if lock(&channel.queues).is_empty() {
        return fs::remove_file(&channel.path).map_or_else(errno_of, |()| 0);
    }
    Box::leak(channel);
    libc::EBUSY
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: c_int,
) -> Option<Box<Cq>> {
    object(require((1..=MAX_DEPTH).contains(&cqe) && vector == 0, libc::EINVAL))?;
    let handle = HOST.new_handle();
    let bell = channel.map(|channel| Bell::create(&HOST.client()?.1, handle, channel.handle).map_err(errno_of));
    let raw_channel = channel.map(|channel| std::ptr::from_ref(channel).cast_mut().cast()).unwrap_or_default();
    let raw = ibv_cq { context, channel: raw_channel, cq_context, handle, cqe, ..Plain::zeroed() };
    let cq = Box::new(Cq {
        raw,
        bell: object(bell.transpose())?,
        state: Mutex::default(),
        unacknowledged: AtomicU32::new(0),
    });
    if let Some(channel) = channel {
        lock(&channel.queues).insert(handle, &raw const *cq);
    }
    Some(cq)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(pointer: *mut Cq) -> c_int {
    // SAFETY: the caller passes a live queue, and its channel outlives it.
    let (cq, channel) = unsafe { (&*pointer, (*pointer).raw.channel.cast::<Channel>().as_ref()) };
    if lock(&cq.state).users > 0 {
        return libc::EBUSY;
    }
    if let Some((channel, (_, folder))) = channel.zip(HOST.client().ok()) {
        lock(&channel.queues).remove(&cq.raw.handle);
        let _ = fs::remove_file(bell::path(&folder, cq.raw.handle));
    }
    wait_for_acknowledgement(|| cq.unacknowledged.load(Relaxed) == 0);
    // SAFETY: nothing refers to it any more.
    drop(unsafe { Box::from_raw(pointer) });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(channel: &Channel, cq: &mut *const Cq, cq_context: &mut *mut c_void) -> c_int {
    loop {
        let mut handle = [0; 4];
        if let Err(error) = (&channel.pipe).read(&mut handle) {
            return status(Err(errno_of(error)));
        }
        if let Some(&found) = lock(&channel.queues).get(&u32::from_ne_bytes(handle)) {
            // SAFETY: a queue leaves this table before it is freed.
            let queue = unsafe { &*found };
            queue.unacknowledged.fetch_add(1, Relaxed);
            (*cq, *cq_context) = (found, queue.raw.cq_context);
            return 0;
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &Cq, count: u32) {
    cq.unacknowledged.fetch_sub(count, Relaxed);
}
