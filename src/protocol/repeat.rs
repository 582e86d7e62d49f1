//! When to send a message again.

use std::time::Duration;

use fastrand::Rng;

/// Exponential back-off, jittered so that many peers do not repeat in step.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    pub at: Duration,
    gap: Duration,
}

impl Repeat {
    const FIRST_GAP: Duration = Duration::from_millis(2);
    pub const LONGEST_GAP: Duration = Duration::from_millis(100);

    pub fn starting(at: Duration) -> Self {
        Self { at, gap: Self::FIRST_GAP }
    }

    /// For an answer that cannot come sooner than `gap`.
    pub fn no_faster_than(self, gap: Duration) -> Self {
        Self { gap: self.gap.max(gap), ..self }
    }

    /// Whether to send now. If so, the next attempt is scheduled.
    pub fn is_due(&mut self, now: Duration, rng: &mut Rng) -> bool {
        let due = now >= self.at;
        if due {
            self.at = now + self.gap.mul_f64(0.5 + rng.f64());
            self.gap = (self.gap * 2).min(Self::LONGEST_GAP).max(self.gap);
        }
        due
    }
}
