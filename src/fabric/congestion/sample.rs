//! Readings at one moment, and the difference between two.

use std::collections::BTreeMap;

use crate::model::congestion::{Counter, Irregularity, Log, ReadStatus, Readings};

pub type ReadStatuses = BTreeMap<&'static str, ReadStatus>;

/// What a counter of so many bits does at its maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Sticks(u32),
    Wraps(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct CounterValue {
    pub value: u64,
    pub overflow: Overflow,
}

impl CounterValue {
    /// `None` when the two come from counters of different widths, whose values are unrelated.
    fn since(self, earlier: Self) -> Option<Counter> {
        let (before, after) = (earlier.value, self.value);
        let maximum = |bits: u32| u64::MAX >> (64 - bits);
        let (delta, irregularity) = match self.overflow {
            _ if self.overflow != earlier.overflow => return None,
            Overflow::Sticks(bits) if after == maximum(bits) => (None, Some(Irregularity::Saturated)),
            _ if after >= before => (Some(after - before), None),
            // A fall is a wrap only from the top quarter to the bottom one. Any other is likelier a reset.
            Overflow::Wraps(bits) if before >> (bits - 2) == 3 && after >> (bits - 2) == 0 => {
                (Some(after.wrapping_sub(before) & maximum(bits)), Some(Irregularity::Wrapped))
            }
            _ => (None, Some(Irregularity::Reset)),
        };
        Some(Counter { before, after, delta, irregularity })
    }
}

#[derive(Clone, Debug, Default)]
pub struct PortReading {
    pub counters: BTreeMap<&'static str, CounterValue>,
    pub settings: BTreeMap<String, u64>,
    pub outcomes: ReadStatuses,
    pub log: Option<Log>,
}

impl PortReading {
    pub fn since(&self, before: &Self) -> Readings {
        let counter =
            |(&name, after): (&&str, &CounterValue)| Some((name.into(), after.since(*before.counters.get(name)?)?));
        let changed = |(name, old): &(&String, &u64)| self.settings.get(*name).is_some_and(|new| new != *old);
        // A delta needs both readings, so a failure of either is the outcome.
        let outcome = |(&name, &after): (&&str, &ReadStatus)| {
            (name.into(), before.outcomes.get(name).copied().filter(|_| after == ReadStatus::Read).unwrap_or(after))
        };
        Readings {
            counters: self.counters.iter().filter_map(counter).collect(),
            settings: self.settings.clone(),
            settings_before: before.settings.iter().filter(changed).map(|(name, &old)| (name.clone(), old)).collect(),
            attributes: self.outcomes.iter().map(outcome).collect(),
            log: self.log.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Irregularity::*, Overflow::*, *};

    #[test]
    fn deltas_allow_for_saturation_wraps_and_resets() {
        for (overflow, before, after, delta, irregularity, least_rise) in [
            (Sticks(16), 5, 47, Some(42), None, 42),
            (Sticks(16), 65_535, 65_535, None, Some(Saturated), 0),
            (Sticks(16), 65_000, 65_535, None, Some(Saturated), 535),
            (Sticks(4), 3, 15, None, Some(Saturated), 12),
            (Sticks(64), 0, 65_535, Some(65_535), None, 65_535),
            (Sticks(16), 65_535, 2, None, Some(Reset), 2),
            (Wraps(32), 0xffff_fffe, 3, Some(5), Some(Wrapped), 5),
            (Wraps(32), 0, 0xffff_ffff, Some(0xffff_ffff), None, 0xffff_ffff),
            (Wraps(32), 1000, 3, None, Some(Reset), 3),
            (Wraps(64), 0xffff_fffe, 3, None, Some(Reset), 3),
        ] {
            let counter =
                CounterValue { value: after, overflow }.since(CounterValue { value: before, overflow }).unwrap();
            assert_eq!(counter, Counter { before, after, delta, irregularity });
            assert_eq!(counter.least_rise(), least_rise);
        }
    }

    #[test]
    fn counters_of_different_widths_are_not_compared() {
        let narrow = CounterValue { value: 65_535, overflow: Sticks(16) };
        assert_eq!(CounterValue { value: 900_000, overflow: Sticks(64) }.since(narrow), None);
    }
}
