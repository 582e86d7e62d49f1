//! The schedule of a source's probes.

use std::time::Duration;

const FIRST_GAP: Duration = Duration::from_micros(100);
const LONGEST_GAP: Duration = Duration::from_millis(1);
/// Keeps a run with many streams from flooding the fabric with probes.
const SHORTEST_STEP: Duration = Duration::from_micros(20);
/// Each source's share of the time between a mesh's probes, which holds every rank to 4,000 probes a second.
const MESH_SLOT: Duration = Duration::from_micros(250);

/// The time between two probes of one stream in a mesh, and so how closely join-to-ready is known.
pub fn mesh_gap(sources: usize, streams: usize) -> Duration {
    MESH_SLOT * (sources * streams).max(2) as u32
}

/// Probes the streams in turn, one at a time, so that each probe's age is stamped just before it leaves.
pub struct Prober {
    pub at: Duration,
    fastest_at: Duration,
    /// The least and the most time between two probes of one stream.
    gaps: (Duration, Duration),
    next_stream: usize,
    ages: Vec<Duration>,
}

impl Prober {
    /// Its gaps grow with the wait.
    pub fn new(now: Duration, streams: usize) -> Self {
        let gaps = (FIRST_GAP, LONGEST_GAP);
        Self { at: now, fastest_at: now, gaps, next_stream: 0, ages: vec![Duration::ZERO; streams] }
    }

    pub fn in_mesh(now: Duration, sources: usize, streams: usize) -> Self {
        Self { gaps: (mesh_gap(sources, streams), mesh_gap(sources, streams)), ..Self::new(now, streams) }
    }

    /// Probes from `start` on, at the fastest pace.
    pub fn hurry(&mut self, start: Duration) {
        (self.at, self.fastest_at) = (start, start);
    }

    /// Keeps to the fastest pace, from which the gaps then grow afresh.
    pub fn stay_fastest(&mut self, now: Duration) {
        (self.at, self.fastest_at) = (self.at.min(now + self.gaps.0), now);
    }

    /// The stream to probe now, with its age and its previous probe's.
    pub fn due(&mut self, now: Duration, joined_at: impl Fn(usize) -> Duration) -> Option<(usize, Duration, Duration)> {
        if now < self.at {
            return None;
        }
        let stream = self.next_stream;
        self.next_stream = (stream + 1) % self.ages.len();
        // The gap, which is the error of the result, stays at 2% of the wait between its bounds.
        let gap = ((now - self.fastest_at) / 50).clamp(self.gaps.0, self.gaps.1);
        self.at = now + (gap / self.ages.len() as u32).max(SHORTEST_STEP);
        let age = now.saturating_sub(joined_at(stream));
        Some((stream, age, std::mem::replace(&mut self.ages[stream], age)))
    }
}
