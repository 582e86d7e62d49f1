//! Counting, pacing and statistics. Nothing here does I/O or reads a clock.

pub mod latency;
pub mod ledger;
pub mod pacer;
pub mod rate_search;
pub mod series;

/// Sorts the values.
pub fn median(values: &mut [f64]) -> Option<f64> {
    values.sort_unstable_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}
