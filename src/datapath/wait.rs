//! Waiting that spins only while that is cheaper than sleeping.

use std::{hint, thread, time::Duration};

use super::now;
use crate::rdma::{self, SendRing};

/// A sleep may overrun by the wake-up, which takes this long from a deep idle state.
const SLEEP_OVERRUN: Duration = Duration::from_micros(100);
/// A long wait is cut up, so that a request to stop is seen.
const LONGEST_NAP: Duration = Duration::from_millis(20);
/// A send queue that completes nothing for this long is stuck: a dead link, or a switch that pauses it for ever.
const STALL: Duration = Duration::from_secs(3);

/// Waits for part or all of `remaining`.
pub fn towards(remaining: Duration) {
    match remaining.checked_sub(SLEEP_OVERRUN) {
        Some(nap) => thread::sleep(nap.min(LONGEST_NAP)),
        None => hint::spin_loop(),
    }
}

/// A thread that spins on a shared CPU gets half of it, in slices of milliseconds. One that sleeps runs when it wakes.
pub fn without_spinning(remaining: Duration) {
    thread::sleep(remaining.min(LONGEST_NAP));
}

/// Keeps the kernel from adding its usual 50 µs to this thread's sleeps.
pub fn wake_on_time() {
    // Without it, the pace is only less even.
    let _ = nix::sys::prctl::set_timerslack(1);
}

/// Waits until at most `in_flight` sends are outstanding, calling `meanwhile` between polls.
#[inline]
pub fn for_sends(
    ring: &mut SendRing,
    in_flight: usize,
    mut meanwhile: impl FnMut() -> rdma::Result<()>,
) -> rdma::Result<()> {
    let mut stalled_since = None;
    let mut polls = 0u32;
    while ring.in_flight() > in_flight {
        let before = ring.in_flight();
        ring.reap()?;
        if ring.in_flight() < before {
            (stalled_since, polls) = (None, 0);
            continue;
        }
        meanwhile()?;
        polls += 1;
        if polls > 64 {
            let time = now();
            let stalled = time - *stalled_since.get_or_insert(time);
            if stalled > STALL {
                return Err(rdma::Error::Call { operation: "finish sending", errno: libc::ETIMEDOUT });
            } else if stalled > SLEEP_OVERRUN * 4 {
                thread::sleep((stalled / 8).min(LONGEST_NAP));
            } else {
                // Soft-RoCE sends from a kernel thread, which may need this CPU.
                thread::yield_now();
            }
        }
    }
    Ok(())
}
