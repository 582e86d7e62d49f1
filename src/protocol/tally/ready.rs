//! Join-to-ready from two clocks that share no origin.

use std::time::Duration;

use crate::protocol::message::ReadyBounds;

/// Later probes would let the two clocks' drift in.
const PROBES_USED: u8 = 16;

/// Times the first probe that got through, from the later of the two joins.
#[derive(Clone, Copy, Debug)]
pub struct ReadyTimer {
    /// The sender's age at the first probe heard, and at the probe before it.
    first: ReadyBounds,
    /// The sender's join on our clock, in nanoseconds. A delay in transit or in polling makes it later, so the
    /// earliest estimate is the best.
    sender_joined_ns: i128,
    probes: u8,
}

impl ReadyTimer {
    pub fn new(now: Duration, age: Duration, previous_age: Duration) -> Self {
        let first = ReadyBounds { min: previous_age, max: age };
        let mut timer = Self { first, sender_joined_ns: i128::MAX, probes: 0 };
        timer.refine(now, age);
        timer
    }

    pub fn refine(&mut self, now: Duration, age: Duration) {
        if self.probes < PROBES_USED {
            self.probes += 1;
            self.sender_joined_ns = self.sender_joined_ns.min(now.as_nanos() as i128 - age.as_nanos() as i128);
        }
    }

    /// How long after the sender this end joined; zero if it joined first.
    pub fn lag(&self, joined_at: Duration) -> Duration {
        Duration::from_nanos((joined_at.as_nanos() as i128 - self.sender_joined_ns).clamp(0, u64::MAX.into()) as u64)
    }

    pub fn bounds(&self, joined_at: Duration) -> ReadyBounds {
        let lag = self.lag(joined_at);
        ReadyBounds { min: self.first.min.saturating_sub(lag), max: self.first.max.saturating_sub(lag) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    #[test]
    fn a_receiver_started_an_hour_early_uses_the_senders_age() {
        let timer = ReadyTimer::new(ms(3_600_000), ms(20), ms(19));
        assert_eq!(timer.bounds(ms(5)), ReadyBounds { min: ms(19), max: ms(20) });
    }

    #[test]
    fn a_late_wake_up_is_corrected_by_a_later_probe() {
        // Joined at 100; the probe of age 9000 came at 103 but was polled at 110.
        let mut timer = ReadyTimer::new(ms(110), ms(9000), ms(8999));
        timer.refine(ms(111), ms(9008));
        assert_eq!(timer.bounds(ms(100)), ReadyBounds { min: ms(2), max: ms(3) });
    }
}
