//! Sleeps to the microsecond. tokio's own timers count milliseconds, and probes go out every 100 µs.

use std::{io, time::Duration};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::wakeup::Wakeup;
use crate::datapath::now;

pub struct Timer {
    readiness: Wakeup,
    timer: TimerFd,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { readiness: Wakeup::new(&timer)?, timer })
    }

    /// May return early, after a sleep that was cancelled.
    pub async fn until(&mut self, deadline: Duration) -> io::Result<()> {
        // Zero would disarm the timer. Setting it clears its count, so it is never read.
        let remaining = deadline.saturating_sub(now()).clamp(Duration::from_nanos(1), Duration::from_secs(3600));
        self.timer.set(Expiration::OneShot(remaining.into()), TimerSetTimeFlags::empty())?;
        self.readiness.next().await
    }
}

/// A check that falls due at a fixed interval.
pub struct Ticker {
    pub at: Duration,
    gap: Duration,
}

impl Ticker {
    pub fn after(start: Duration, gap: Duration) -> Self {
        Self { at: start + gap, gap }
    }

    /// Ticks that were missed are dropped.
    pub fn is_due(&mut self, now: Duration) -> bool {
        let due = now >= self.at;
        if due {
            self.at = now + self.gap - Duration::from_nanos(((now - self.at).as_nanos() % self.gap.as_nanos()) as u64);
        }
        due
    }
}
