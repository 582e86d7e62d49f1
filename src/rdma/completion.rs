//! Completion queues, and the descriptor that wakes their reader.

use std::{
    ffi::CStr,
    mem::MaybeUninit,
    os::fd::RawFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use rdma_sys::*;

use super::{Adapter, Error, Result, check, created, set_nonblocking};

const CREATE: &str = "create a completion queue";

struct Channel(NonNull<ibv_comp_channel>);

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel is live, and the call refuses if its queue could not be destroyed.
        unsafe { ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

/// A queue that can only be polled.
pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    _adapter: Arc<Adapter>,
}

/// A queue whose reader can sleep.
pub(super) struct WakingQueue {
    /// Declared first, so that it goes before its channel.
    pub queue: CompletionQueue,
    channel: Channel,
}

impl WakingQueue {
    pub fn new(adapter: &Arc<Adapter>, depth: usize) -> Result<Self> {
        // SAFETY: the adapter keeps the context open.
        let channel = Channel(created(CREATE, unsafe { ibv_create_comp_channel(adapter.context()) })?);
        let waking = Self { queue: CompletionQueue::with_channel(adapter, depth, Some(&channel))?, channel };
        set_nonblocking(waking.descriptor())?;
        Ok(waking)
    }

    pub fn descriptor(&self) -> RawFd {
        // SAFETY: the channel is live.
        unsafe { self.channel.0.as_ref().fd }
    }

    /// Makes the descriptor readable at the next completion. Poll once more before waiting on it.
    pub fn arm(&self) -> Result<()> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and the queue are live, and each event is acknowledged at once.
        unsafe {
            while ibv_get_cq_event(self.channel.0.as_ptr(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
            check("ask for a completion event", ibv_req_notify_cq(self.queue.raw(), 0))
        }
    }
}

impl CompletionQueue {
    pub fn new(adapter: &Arc<Adapter>, depth: usize) -> Result<Self> {
        Self::with_channel(adapter, depth, None)
    }

    fn with_channel(adapter: &Arc<Adapter>, depth: usize, channel: Option<&Channel>) -> Result<Self> {
        let channel = channel.map_or(ptr::null_mut(), |channel| channel.0.as_ptr());
        // SAFETY: the adapter keeps the context open, and `WakingQueue` keeps the channel.
        let raw = unsafe { ibv_create_cq(adapter.context(), depth as i32, ptr::null_mut(), channel, 0) };
        Ok(Self { raw: created(CREATE, raw)?, _adapter: adapter.clone() })
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    /// The completions that are ready, or the error of the first that failed.
    #[inline]
    pub fn poll<'a>(&self, operation: &'static str, space: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        // SAFETY: `space` has room for as many entries as the call is told of.
        let count = unsafe { ibv_poll_cq(self.raw(), space.len() as i32, space.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| Error::Call { operation: "poll", errno: libc::EIO })?;
        // SAFETY: the call filled `count` entries; callers zero `space` once, which covers fields that a driver skips.
        let completions: &[ibv_wc] = unsafe { std::slice::from_raw_parts(space.as_ptr().cast(), count) };
        match completions.iter().find(|completion| completion.status != ibv_wc_status::IBV_WC_SUCCESS) {
            None => Ok(completions),
            Some(failed) => Err(completion_error(operation, failed)),
        }
    }
}

#[cold]
fn completion_error(operation: &'static str, failed: &ibv_wc) -> Error {
    // SAFETY: the call returns a static string for any value.
    let status = unsafe { CStr::from_ptr(ibv_wc_status_str(failed.status)) };
    Error::Completion { operation, status: status.to_string_lossy().into_owned() }
}

pub(super) fn completion_space(count: usize) -> Box<[MaybeUninit<ibv_wc>]> {
    std::iter::repeat_with(MaybeUninit::zeroed).take(count).collect()
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: no event is unacknowledged, and the call refuses if its queue pair could not be destroyed.
        unsafe { ibv_destroy_cq(self.raw()) };
    }
}
