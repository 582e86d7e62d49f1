//! Counts along an axis of unknown length, in bounded memory.

use serde::{Deserialize, Serialize};

const MAX_BUCKETS: u64 = 64;

/// Buckets of equal width, which doubles whenever the axis outgrows them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    shift: u8,
    counts: Vec<u64>,
}

impl Series {
    pub fn width(&self) -> u64 {
        1u64.wrapping_shl(self.shift.into())
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub(super) fn is_sane(&self) -> bool {
        self.shift < 56 && self.counts.len() as u64 <= MAX_BUCKETS && self.counts.iter().all(|&count| count < 1 << 56)
    }

    #[inline]
    pub fn add(&mut self, position: u64, count: u64) {
        while position >> self.shift >= MAX_BUCKETS {
            self.counts = self.counts.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.shift += 1;
        }
        let bucket = (position >> self.shift) as usize;
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        self.counts[bucket] += count;
    }

    /// Adds one for each position from `first` to `last`, inclusive.
    pub fn add_range(&mut self, mut first: u64, last: u64) {
        self.add(last, 0);
        while first <= last {
            let bucket_last = last.min(first | (self.width() - 1));
            self.add(first, bucket_last - first + 1);
            let Some(next) = bucket_last.checked_add(1) else { break };
            first = next;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widens_and_keeps_every_count() {
        let mut series = Series::default();
        series.add(1, 5);
        series.add_range(2, 9);
        series.add(200, 1);
        assert_eq!(series.width(), 4);
        assert_eq!(series.counts()[..4], [7, 4, 2, 0]);
        assert_eq!((series.counts().len(), series.counts()[50]), (51, 1));
    }
}
