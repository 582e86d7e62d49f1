//! Counting, pacing and statistics. Nothing here does I/O or reads a clock.

pub mod latency;
pub mod ledger;
pub mod pacer;
pub mod rate_search;
pub mod series;
