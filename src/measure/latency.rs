//! Round-trip times of sampled messages, corrected for coordinated omission.

use std::{collections::HashMap, num::NonZeroU16, time::Duration};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Receivers whose echoes are kept.
const MAX_RECEIVERS: usize = 4096;

/// Round trips in nanoseconds, to within 1%. Anything above an hour counts as an hour.
fn histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, 3_600_000_000_000, 2).expect("the bounds are valid")
}

#[derive(Clone, Copy, Default)]
struct Sample {
    sequence: u64,
    /// When the message should have left, which is where its round trip starts.
    due: Duration,
    /// Later samples that fell due while the sender was stalled, and that this one stands in for.
    omitted: u32,
}

struct Echoes {
    round_trips: Histogram<u64>,
    answered: u64,
    last: Option<(NonZeroU16, u64)>,
}

/// Samples in flight, and the round trips of each receiver, which is named by its `u64` identity.
pub struct Sampler {
    interval: Duration,
    /// Between two samples: more than `interval` where bursts are further apart.
    spacing: Duration,
    /// How far the schedule has moved back since the latest sample.
    delay: Duration,
    next_due: Duration,
    samples: Box<[Sample]>,
    sent: u64,
    expected_receivers: usize,
    receivers: HashMap<u64, Echoes>,
}

impl Sampler {
    pub fn new(interval: Duration, burst_gap: Duration, expected_receivers: usize) -> Self {
        Self {
            interval,
            spacing: interval.max(burst_gap),
            delay: Duration::ZERO,
            next_due: Duration::ZERO,
            samples: vec![Sample::default(); 1 << 16].into(),
            sent: 0,
            expected_receivers,
            receivers: HashMap::new(),
        }
    }

    /// A pause has moved the schedule back.
    pub fn delayed(&mut self, by: Duration) {
        self.delay += by;
    }

    /// A tag for the message that is about to leave, if a sample is due.
    ///
    /// A paced message is timed from its place in the schedule, and an unpaced one from the sampling tick. The samples
    /// that a pause swallowed are filled in.
    pub fn sample(&mut self, now: Duration, scheduled: Option<Duration>, sequence: u64) -> Option<NonZeroU16> {
        let moment = scheduled.unwrap_or(now);
        let behind = moment.checked_sub(self.next_due)?;
        let delay = match scheduled {
            Some(_) => std::mem::take(&mut self.delay),
            None if self.sent == 0 => Duration::ZERO,
            None => behind,
        };
        let (due, omitted) = (moment.saturating_sub(delay), (delay.as_nanos() / self.spacing.as_nanos()) as u32);
        self.next_due = due + self.spacing * omitted + self.interval;
        let tag = NonZeroU16::new((self.sent % u64::from(u16::MAX)) as u16 + 1)?;
        self.samples[usize::from(tag.get())] = Sample { sequence, due, omitted };
        self.sent += 1;
        Some(tag)
    }

    pub fn echo(&mut self, now: Duration, receiver: u64, tag: NonZeroU16, sequence: u64) {
        let sample = self.samples[usize::from(tag.get())];
        if self.receivers.len() >= MAX_RECEIVERS && !self.receivers.contains_key(&receiver) {
            return;
        }
        let echoes = self.receivers.entry(receiver).or_insert_with(|| Echoes {
            round_trips: histogram(),
            answered: 0,
            last: None,
        });
        if sample.sequence != sequence || echoes.last.replace((tag, sequence)) == Some((tag, sequence)) {
            return;
        }
        echoes.answered += 1;
        for tick in 0..=sample.omitted {
            let round_trip = now.saturating_sub(sample.due + self.spacing * tick);
            echoes.round_trips.saturating_record(round_trip.as_nanos() as u64);
        }
    }

    pub fn all_answered(&self) -> bool {
        self.receivers.values().filter(|echoes| echoes.answered >= self.sent).count() >= self.expected_receivers
    }
}

/// What the samplers of one source's QPs recorded together, in a form that can be sent to its leader.
#[derive(Default, Serialize, Deserialize)]
pub struct EchoRecord {
    pub samples: u64,
    /// Each receiver's echoes, and its histogram's values and counts.
    receivers: HashMap<u64, (u64, Vec<(u64, u64)>)>,
}

impl EchoRecord {
    pub fn of<'a>(samplers: impl Iterator<Item = &'a Sampler>) -> Self {
        let mut record = Self::default();
        for sampler in samplers {
            record.samples += sampler.sent;
            for (&receiver, echoes) in &sampler.receivers {
                let (answered, buckets) = record.receivers.entry(receiver).or_default();
                *answered += echoes.answered;
                buckets.extend(
                    echoes.round_trips.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value())),
                );
            }
        }
        record
    }

    /// How many samples a receiver echoed, and their round trips.
    pub fn from(&self, receiver: u64) -> (u64, Histogram<u64>) {
        let mut round_trips = histogram();
        let Some((answered, buckets)) = self.receivers.get(&receiver) else { return (0, round_trips) };
        buckets.iter().for_each(|&(value, count)| round_trips.saturating_record_n(value, count));
        (*answered, round_trips)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    fn recorded_ms(sampler: &Sampler) -> Vec<u64> {
        let values = sampler.receivers[&7].round_trips.iter_recorded();
        values.flat_map(|step| vec![step.value_iterated_to() / 1_000_000; step.count_at_value() as usize]).collect()
    }

    #[test]
    fn an_unpaced_stall_fills_in_the_samples_that_it_swallowed() {
        let mut sampler = Sampler::new(ms(10), ms(0), 1);
        let first = sampler.sample(ms(100), None, 0).unwrap();
        sampler.echo(ms(101), 7, first, 0);
        assert_eq!(sampler.sample(ms(105), None, 1), None);
        let after_stall = sampler.sample(ms(140), None, 2).unwrap();
        sampler.echo(ms(141), 7, after_stall, 2);
        sampler.echo(ms(190), 7, after_stall, 2);
        assert_eq!(recorded_ms(&sampler), [1, 1, 11, 21, 31]);
        assert_eq!((sampler.sent, sampler.receivers[&7].answered), (2, 2));
    }

    #[test]
    fn a_paced_message_is_timed_from_its_schedule() {
        let mut sampler = Sampler::new(ms(1), ms(10), 1);
        let late = sampler.sample(ms(150), Some(ms(100)), 0).unwrap();
        sampler.echo(ms(152), 7, late, 0);
        let prompt = sampler.sample(ms(200), Some(ms(200)), 1).unwrap();
        sampler.echo(ms(202), 7, prompt, 1);
        assert_eq!(recorded_ms(&sampler), [2, 52]);

        sampler.delayed(ms(30));
        let after_pause = sampler.sample(ms(240), Some(ms(240)), 2).unwrap();
        sampler.echo(ms(243), 7, after_pause, 2);
        assert_eq!(recorded_ms(&sampler), [2, 3, 13, 23, 33, 52]);
    }
}
