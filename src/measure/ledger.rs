//! Which sequence numbers arrived. Memory follows the number of gaps, up to a bound, never the number of messages.

use std::{collections::VecDeque, ops::Range};

use serde::{Deserialize, Serialize};

use super::series::Series;

/// A gap can still be filled until this many newer ones have opened.
const OPEN_GAPS: usize = 8192;
/// The most ranges that an account lists.
pub const LISTED_RANGES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// The highest number so far, with how many it skipped.
    Ahead {
        skipped: u64,
    },
    Reordered,
    Duplicate,
    /// Older than every gap that is remembered: a duplicate or a straggler, and no longer possible to tell which.
    TooLate,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub received: u64,
    pub lost: u64,
    pub lost_at_start: u64,
    pub lost_at_end: u64,
    /// Inclusive.
    pub lost_ranges: Vec<[u64; 2]>,
    pub lost_ranges_truncated: bool,
    pub lost_by_position: Series,
    pub duplicated: u64,
    pub reordered: u64,
    pub too_late: u64,
}

impl Counts {
    /// Counts what was sent after the highest number seen as lost, and returns how many that is. When nothing
    /// arrived, all of it is lost at the start.
    pub fn lose_tail(&mut self, total: u64) -> u64 {
        let next = self.received + self.lost;
        if total > next {
            self.lost_at_end = if next == 0 { 0 } else { total - next };
            self.lose(next..total);
        }
        total.saturating_sub(next)
    }

    fn lose(&mut self, gap: Range<u64>) {
        // A large mesh drops the series of most streams, and a part of one would mislead.
        if self.lost == 0 || !self.lost_by_position.counts().is_empty() {
            self.lost_by_position.add_range(gap.start, gap.end - 1);
        }
        self.lost += gap.end - gap.start;
        if gap.start == 0 {
            self.lost_at_start = gap.end;
        }
        self.lost_ranges_truncated |= self.lost_ranges.len() >= LISTED_RANGES;
        if !self.lost_ranges_truncated {
            self.lost_ranges.push([gap.start, gap.end - 1]);
        }
    }

    /// Whether a peer's counts are safe to add to.
    pub fn is_sane(&self) -> bool {
        self.received.max(self.lost) < 1 << 60 && self.lost_by_position.is_sane()
    }

    pub fn list_at_most(&mut self, ranges: usize) {
        self.lost_ranges_truncated |= self.lost_ranges.len() > ranges;
        self.lost_ranges.truncate(ranges);
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    next: u64,
    gaps: VecDeque<Range<u64>>,
    /// Below this, gaps have been written off.
    horizon: u64,
    counts: Counts,
}

impl Ledger {
    /// One past the highest number seen.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn received(&self) -> u64 {
        self.counts.received
    }

    /// Whether everything so far came once and in order.
    pub fn is_clean(&self) -> bool {
        self.counts.received == self.next && self.counts.duplicated == 0 && self.counts.reordered == 0
    }

    /// Records the next `count` numbers, in order.
    #[inline]
    pub fn advance(&mut self, count: u64) {
        self.next += count;
        self.counts.received += count;
    }

    pub fn record(&mut self, sequence: u64) -> Arrival {
        let arrival = if sequence >= self.next {
            let skipped = sequence - self.next;
            if skipped > 0 {
                self.gaps.push_back(self.next..sequence);
            }
            self.next = sequence;
            self.advance(1);
            Arrival::Ahead { skipped }
        } else if sequence < self.horizon {
            self.counts.too_late += 1;
            Arrival::TooLate
        } else {
            self.record_old(sequence)
        };
        if self.gaps.len() > OPEN_GAPS {
            self.write_off_oldest();
        }
        arrival
    }

    fn record_old(&mut self, sequence: u64) -> Arrival {
        let index = self.gaps.partition_point(|gap| gap.end <= sequence);
        let Some(gap) = self.gaps.get(index).filter(|gap| gap.contains(&sequence)).cloned() else {
            self.counts.duplicated += 1;
            return Arrival::Duplicate;
        };
        self.gaps.remove(index);
        for part in [sequence + 1..gap.end, gap.start..sequence].into_iter().filter(|part| !part.is_empty()) {
            self.gaps.insert(index, part);
        }
        self.counts.received += 1;
        self.counts.reordered += 1;
        Arrival::Reordered
    }

    fn write_off_oldest(&mut self) {
        if let Some(gap) = self.gaps.pop_front() {
            self.horizon = gap.end;
            self.counts.lose(gap);
        }
    }

    /// The counts up to the highest number seen.
    pub fn close(mut self) -> Counts {
        while !self.gaps.is_empty() {
            self.write_off_oldest();
        }
        self.counts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The same account from one flag per message.
    fn naive(total: u64, arrivals: &[u64]) -> Counts {
        let mut seen = vec![false; total as usize];
        let mut counts = Counts::default();
        for (index, &sequence) in arrivals.iter().enumerate() {
            if std::mem::replace(&mut seen[sequence as usize], true) {
                counts.duplicated += 1;
            } else {
                counts.received += 1;
                counts.reordered += u64::from(arrivals[..index].iter().any(|&earlier| earlier > sequence));
            }
        }
        for sequence in (0..total).filter(|&sequence| !seen[sequence as usize]) {
            counts.lost += 1;
            counts.lost_by_position.add(sequence, 1);
            match counts.lost_ranges.last_mut() {
                Some([_, last]) if *last + 1 == sequence => *last = sequence,
                _ => counts.lost_ranges.push([sequence, sequence]),
            }
        }
        counts.lost_at_start = seen.iter().take_while(|seen| !**seen).count() as u64;
        if counts.received > 0 {
            counts.lost_at_end = seen.iter().rev().take_while(|seen| !**seen).count() as u64;
        }
        counts
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn agrees_with_a_naive_model(
            (total, mut arrivals) in (1..300u64).prop_flat_map(|total| (Just(total), prop::collection::vec(0..total, 0..400))),
            sorted_prefix in 0..400usize,
        ) {
            let prefix = sorted_prefix.min(arrivals.len());
            arrivals[..prefix].sort_unstable();
            let mut ledger = Ledger::default();
            for &sequence in &arrivals {
                ledger.record(sequence);
            }
            let mut counts = ledger.close();
            counts.lose_tail(total);
            prop_assert_eq!(counts, naive(total, &arrivals));
        }
    }

    #[test]
    fn counts_stay_exact_and_memory_bounded_past_the_caps() {
        let mut ledger = Ledger::default();
        for sequence in (1..100_000).step_by(2) {
            ledger.record(sequence);
        }
        assert_eq!(ledger.gaps.len(), OPEN_GAPS);
        assert_eq!(ledger.record(0), Arrival::TooLate);
        assert_eq!(ledger.record(99_998), Arrival::Reordered);
        let mut counts = ledger.close();
        counts.lose_tail(100_010);
        assert_eq!((counts.received, counts.lost, counts.too_late), (50_001, 50_009, 1));
        assert_eq!((counts.lost_at_start, counts.lost_at_end), (1, 10));
        assert_eq!((counts.lost_ranges.len(), counts.lost_ranges_truncated), (LISTED_RANGES, true));
        assert_eq!(counts.lost_by_position.counts().iter().sum::<u64>(), counts.lost);
    }
}
