//! When each message of a paced blast is due.

use std::time::Duration;

/// The lateness that is made up, as messages and as time: wake-ups and interrupts cause this much.
const CATCH_UP_MESSAGES: u64 = 16;
const CATCH_UP_TIME: Duration = Duration::from_micros(50);

/// A fixed schedule, so that errors do not add up over a run. A pause moves it back.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    messages_per_s: f64,
    /// Messages that fall due together.
    pub burst: u64,
    /// The lateness that is made up.
    pub catch_up: Duration,
    /// When the message `first` is due.
    start: Duration,
    first: u64,
}

impl Pacer {
    pub fn new(messages_per_s: f64, burst: u64) -> Self {
        let pacer = Self { messages_per_s, burst, catch_up: Duration::ZERO, start: Duration::ZERO, first: 0 };
        // Two bursts stay half a period apart.
        Self { catch_up: pacer.time_for(CATCH_UP_MESSAGES.max(burst / 2)).max(CATCH_UP_TIME), ..pacer }
    }

    pub fn start(&mut self, now: Duration, sequence: u64) {
        (self.start, self.first) = (now, sequence);
    }

    /// One past the last message that is due by `time`.
    #[inline]
    pub fn due_by(&self, time: Duration) -> u64 {
        let bursts = (time.saturating_sub(self.start).as_secs_f64() * self.messages_per_s / self.burst as f64) as u64;
        bursts.saturating_add(1).saturating_mul(self.burst).saturating_add(self.first)
    }

    #[inline]
    pub fn due_at(&self, sequence: u64) -> Duration {
        self.end_of(sequence - (sequence - self.first) % self.burst)
    }

    /// When the period of the message before `sequence` is over.
    #[inline]
    pub fn end_of(&self, sequence: u64) -> Duration {
        self.start.saturating_add(self.time_for(sequence - self.first))
    }

    /// The time that `count` messages take at this rate.
    #[inline]
    pub fn time_for(&self, count: u64) -> Duration {
        Duration::try_from_secs_f64(count as f64 / self.messages_per_s).unwrap_or(Duration::MAX)
    }

    /// Moves the schedule back by the lateness of `sequence` that only a burst could make up, and returns that.
    #[inline]
    pub fn give_up_lateness(&mut self, now: Duration, sequence: u64) -> Duration {
        let excess = now.saturating_sub(self.end_of(sequence)).saturating_sub(self.catch_up);
        self.start += excess;
        excess
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_whole_bursts_on_schedule() {
        let pacer = Pacer::new(1000.0, 10);
        let due = [0, 9, 11, 1001].map(|milliseconds| pacer.due_by(Duration::from_millis(milliseconds)));
        assert_eq!(due, [10, 10, 20, 1010]);
        assert_eq!(pacer.due_at(25), Duration::from_millis(20));
    }

    #[test]
    fn a_pause_releases_no_more_than_a_burst_and_the_catch_up() {
        for (burst, pause_ms) in [(1, 3), (1, 300), (100, 5000)] {
            let (mut pacer, now) = (Pacer::new(1000.0, burst), Duration::from_millis(pause_ms));
            assert_eq!(pacer.give_up_lateness(now, 0).as_millis() as u64, pause_ms.saturating_sub(16.max(burst / 2)));
            assert!(pacer.due_by(now) <= burst + CATCH_UP_MESSAGES);
        }
    }
}
