//! The schedule of a source's probes.

use std::time::Duration;

const FIRST_GAP: Duration = Duration::from_micros(100);
/// Gaps grow by 2% of the wait up to this, and then by 1%.
const USUAL_GAP: Duration = Duration::from_millis(1);
/// However long the wait. Followers take a longer silence for the end of a run.
const LONGEST_GAP: Duration = Duration::from_secs(3);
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
    /// The least and the usual time between two probes of one stream.
    gaps: (Duration, Duration),
    longest_gap: Duration,
    next_stream: usize,
    ages: Vec<Duration>,
}

impl Prober {
    /// Its gaps grow with the wait.
    pub fn new(now: Duration, streams: usize) -> Self {
        let gaps = (FIRST_GAP, USUAL_GAP);
        Self {
            at: now,
            fastest_at: now,
            gaps,
            longest_gap: LONGEST_GAP,
            next_stream: 0,
            ages: vec![Duration::ZERO; streams],
        }
    }

    pub fn in_mesh(now: Duration, sources: usize, streams: usize) -> Self {
        Self { gaps: (mesh_gap(sources, streams), mesh_gap(sources, streams)), ..Self::new(now, streams) }
    }

    /// Join-to-ready may be too long by one gap, which must not be what fails `--max-ready`.
    pub fn for_gate(self, max_ready: Option<Duration>) -> Self {
        Self { longest_gap: max_ready.map_or(LONGEST_GAP, |limit| LONGEST_GAP.min(limit / 20)), ..self }
    }

    /// Probes from `start` on, at the fastest pace.
    pub fn hurry(&mut self, start: Duration) {
        (self.at, self.fastest_at) = (start, start);
    }

    /// A peer joined then, so the gaps grow afresh from that time.
    pub fn peer_joined(&mut self, now: Duration, joined_at: Duration) {
        self.fastest_at = self.fastest_at.max(joined_at);
        self.at = self.at.min(now + self.gap(now));
    }

    fn gap(&self, now: Duration) -> Duration {
        let waited = now.saturating_sub(self.fastest_at);
        (waited / 50).clamp(self.gaps.0, self.gaps.1).max((waited / 100).min(self.longest_gap))
    }

    /// The stream to probe now, with its age and its previous probe's.
    pub fn due(&mut self, now: Duration, joined_at: impl Fn(usize) -> Duration) -> Option<(usize, Duration, Duration)> {
        if now < self.at {
            return None;
        }
        let stream = self.next_stream;
        self.next_stream = (stream + 1) % self.ages.len();
        self.at = now + (self.gap(now) / self.ages.len() as u32).max(SHORTEST_STEP);
        let age = now.saturating_sub(joined_at(stream));
        Some((stream, age, std::mem::replace(&mut self.ages[stream], age)))
    }
}
