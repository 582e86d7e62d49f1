//! Numbers as people read them.

use std::{fmt::Display, time::Duration};

pub const UNMEASURED: &str = "-";

pub fn shown<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNMEASURED.into(), show)
}

/// With thousands separators.
pub fn count(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Three significant digits, in the largest of `units` that keeps the number at 1 or more.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = if value >= 99.95 || unit == 0 && value.fract() == 0.0 { 0 } else { 1 + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn time(micros: f64) -> String {
    scaled(micros, &[" µs", " ms", " s"])
}

pub fn duration(duration: Duration) -> String {
    time(duration.as_secs_f64() * 1e6)
}

pub fn message_rate(per_s: f64) -> String {
    scaled(per_s, &[" msg/s", "k msg/s", "M msg/s", "G msg/s"])
}

pub fn bit_rate(bits_per_s: f64) -> String {
    scaled(bits_per_s, &[" b/s", " kb/s", " Mb/s", " Gb/s", " Tb/s"])
}

/// `count` and a noun that takes an s.
pub fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// The first few, and how many more.
pub fn names(all: impl IntoIterator<Item = impl Display>) -> String {
    const LISTED: usize = 8;
    let mut all = Vec::from_iter(all.into_iter().map(|name| name.to_string()));
    if let more @ 1.. = all.len().saturating_sub(LISTED) {
        all.splice(LISTED.., [format!("and {more} more")]);
    }
    all.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_across_the_edges_of_units() {
        assert_eq!([0, 999, 1000, 12_345_678].map(count), ["0", "999", "1,000", "12,345,678"]);
        assert_eq!([7.0, 7.25, 999.6, 15_040.0, 3.6e9].map(time), ["7 µs", "7.25 µs", "1.00 ms", "15.0 ms", "3600 s"]);
        assert_eq!((message_rate(1.234e6), bit_rate(1e11)), ("1.23M msg/s".into(), "100 Gb/s".into()));
    }
}
