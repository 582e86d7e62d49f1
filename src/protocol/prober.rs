//! The schedule of a sender's probes.

use std::time::Duration;

const FIRST_GAP: Duration = Duration::from_micros(100);
const LONGEST_GAP: Duration = Duration::from_millis(1);
/// Keeps a run with many streams from flooding the fabric with probes.
const SHORTEST_STEP: Duration = Duration::from_micros(20);

/// Probes the streams in turn, one at a time, so that each probe's age is stamped just before it leaves.
pub struct Prober {
    pub at: Duration,
    fastest_at: Duration,
    next_stream: usize,
    ages: Vec<Duration>,
}

impl Prober {
    pub fn new(now: Duration, streams: usize) -> Self {
        Self { at: now, fastest_at: now, next_stream: 0, ages: vec![Duration::ZERO; streams] }
    }

    /// Probes at once and at the fastest pace.
    pub fn hurry(&mut self, now: Duration) {
        (self.at, self.fastest_at) = (now, now);
    }

    /// Keeps to the fastest pace, from which the gaps then grow afresh.
    pub fn stay_fastest(&mut self, now: Duration) {
        (self.at, self.fastest_at) = (self.at.min(now + FIRST_GAP), now);
    }

    /// The stream to probe now, with its age and its previous probe's.
    pub fn due(&mut self, now: Duration, joined_at: impl Fn(usize) -> Duration) -> Option<(usize, Duration, Duration)> {
        if now < self.at {
            return None;
        }
        let stream = self.next_stream;
        self.next_stream = (stream + 1) % self.ages.len();
        // The gap, which is the error of the result, stays at 2% of the wait between its bounds.
        let gap = ((now - self.fastest_at) / 50).clamp(FIRST_GAP, LONGEST_GAP);
        self.at = now + (gap / self.ages.len() as u32).max(SHORTEST_STEP);
        let age = now.saturating_sub(joined_at(stream));
        Some((stream, age, std::mem::replace(&mut self.ages[stream], age)))
    }
}
