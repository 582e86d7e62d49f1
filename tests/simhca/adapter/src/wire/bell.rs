//! Wakes a process that sleeps on a completion channel.

use simhca::mapping::{Mapping, Shared};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};

#[repr(C)]
struct State {
    armed: AtomicBool,
    channel: AtomicU32,
}

// SAFETY: nothing but atomic integers.
unsafe impl Shared for State {}

/// One completion queue's request for notification.
pub struct Bell {
    cq: u32,
    state: Mapping<State>,
    channel: File,
}

/// A completion channel is a named pipe that carries the handles of completion queues.
pub fn channel_path(folder: &Path, channel: u32) -> PathBuf {
    folder.join(format!("channel-{channel}"))
}

pub fn path(folder: &Path, cq: u32) -> PathBuf {
    folder.join(format!("bell-{cq}"))
}

impl Bell {
    pub fn create(folder: &Path, cq: u32, channel: u32) -> io::Result<Self> {
        Mapping::<State>::create(&path(folder, cq), 0)?.channel.store(channel, SeqCst);
        Self::open(folder, cq)
    }

    pub fn open(folder: &Path, cq: u32) -> io::Result<Self> {
        let state = Mapping::<State>::open(&path(folder, cq))?;
        // Opened for reading too, so that a write after the owner's death raises no SIGPIPE.
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        Ok(Self { cq, channel: options.open(channel_path(folder, state.channel.load(SeqCst)))?, state })
    }

    pub fn arm(&self) {
        self.state.armed.store(true, Relaxed);
        fence(SeqCst);
    }

    /// Call after adding a completion. With the fence in `arm`, either this sees the request or
    /// the owner's next poll sees the completion.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.state.armed.load(Relaxed) && self.state.armed.swap(false, SeqCst) {
            // The pipe is full only if thousands of events lie unread, which will wake its owner.
            let _ = (&self.channel).write(&self.cq.to_ne_bytes());
        }
    }
}
