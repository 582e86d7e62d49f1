//! The send and receive loops, each on a thread of its own.
//!
//! Work is done by the batch: one clock read, one lock and one call into the adapter serve up to 64 messages.

pub mod blast;
pub mod credits;
pub mod listen;
pub mod wait;

use std::{
    sync::LazyLock,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

/// CLOCK_MONOTONIC, from this process's first reading.
#[inline]
pub fn now() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// Starts the loop for one QP, on the QP's turn among `cpus` if there are any.
pub fn spawn<T: Send + 'static>(
    name: &str,
    index: usize,
    cpus: &[usize],
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let cpu = index.checked_rem(cpus.len()).map(|turn| cpus[turn]);
    thread::Builder::new().name(format!("{name}-{index}")).spawn(move || {
        let mut set = CpuSet::new();
        if let Some(cpu) = cpu {
            // The list was checked at start; a CPU that has gone since only costs the pinning.
            let _ = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
        }
        work()
    })
}
