//! When each message of a paced blast is due.

use std::time::Duration;

/// The lateness that even a steady sender makes up, as messages and as time: wake-ups and interrupts cause this much.
const STEADY_BACKLOG: u64 = 16;
const STEADY_LATENESS: Duration = Duration::from_micros(20);

/// A fixed schedule: lateness is made up, so that errors do not add up over a run.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    pub messages_per_s: f64,
    /// Messages that fall due together.
    pub burst: u64,
}

impl Pacer {
    /// How many messages are due by `elapsed`, the first burst being due at zero.
    #[inline]
    pub fn due_by(&self, elapsed: Duration) -> u64 {
        let bursts = (elapsed.as_secs_f64() * self.messages_per_s / self.burst as f64) as u64;
        bursts.saturating_add(1).saturating_mul(self.burst)
    }

    pub fn due_at(&self, index: u64) -> Duration {
        self.time_for(index - index % self.burst)
    }

    /// The time that `count` messages take at this rate.
    pub fn time_for(&self, count: u64) -> Duration {
        Duration::try_from_secs_f64(count as f64 / self.messages_per_s).unwrap_or(Duration::MAX)
    }

    /// The part of `lateness` that could only be made up in a burst of the sender's own making.
    pub fn excess(&self, lateness: Duration) -> Duration {
        lateness.saturating_sub(self.time_for(self.burst.max(STEADY_BACKLOG)).max(STEADY_LATENESS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_whole_bursts_on_schedule() {
        let pacer = Pacer { messages_per_s: 1000.0, burst: 10 };
        let due = [0, 9, 11, 1001].map(|milliseconds| pacer.due_by(Duration::from_millis(milliseconds)));
        assert_eq!(due, [10, 10, 20, 1010]);
        assert_eq!(pacer.due_at(25), Duration::from_millis(20));
        assert_eq!([3, 50].map(|late| pacer.excess(Duration::from_millis(late)).as_millis()), [0, 34]);
    }
}
