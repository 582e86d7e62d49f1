//! How deep a receive queue should be for a run. A deep one outlasts a pause of its thread, but its buffers do not fit
//! the cache, which can halve the rate of large messages.

use std::ops::RangeInclusive;

use crate::model::Parameters;

/// The pause of a receive loop that a paced blast should outlast, in seconds.
const PAUSE_S: f64 = 0.1;
/// Buffers for each source that waits for credits.
const FOR_EACH_SOURCE: u64 = 16;

/// `allowed` runs from the usual depth to the deepest.
pub fn depth_for(parameters: &Parameters, sources: u16, allowed: &RangeInclusive<usize>) -> usize {
    let (streams, deepest) = (parameters.streams() as u64 * u64::from(sources), *allowed.end() as u64);
    let whole = parameters.count.unwrap_or(u64::MAX).saturating_mul(streams);
    let messages = match parameters.rate_per_s {
        _ if parameters.waits_for_receivers() => FOR_EACH_SOURCE * u64::from(sources),
        Some(rate) => whole.min(((rate * PAUSE_S) as u64).max(parameters.burst.into()).saturating_mul(streams)),
        // No queue saves a receiver that is slower than a long blast.
        None if whole > deepest => 0,
        None => whole,
    };
    let wanted = (messages.min(deepest) * 4 / 3) as usize;
    // In steps, so that a series of runs keeps its queue.
    if wanted <= *allowed.start() { *allowed.start() } else { wanted.next_power_of_two().min(*allowed.end()) }
}
