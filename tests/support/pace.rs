//! Checks a blast's pace by an outside clock. Include it with `#[path = "../support/pace.rs"] mod pace;`.

use std::time::Duration;

/// Checks that messages, each with its number and the time at which it was seen, left at `rate` to within 5%.
///
/// A busy machine makes messages late and never early, and the sender then catches up. So the promptest message of
/// each half shows the schedule, and a wrong rate makes those two drift apart.
#[track_caller]
pub fn assert_rate(messages: &[(u64, Duration)], rate: f64) {
    let start_by = |half: &[(u64, Duration)]| {
        half.iter().map(|&(number, time)| time.as_secs_f64() - number as f64 / rate).reduce(f64::min).unwrap()
    };
    let (first, second) = messages.split_at(messages.len() / 2);
    let (drift, half_span) = (start_by(second) - start_by(first), (second[0].0 - first[0].0) as f64 / rate);
    assert!(drift.abs() < 0.05 * half_span, "the pace drifted by {drift} s in {half_span} s");
}
