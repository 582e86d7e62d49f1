//! A receiver's view over the tallies of all its QPs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{
    measure::ledger::LISTED_RANGES,
    protocol::{
        account::StreamAccount,
        message::{Progress, Totals},
        tally::{Stream, Tally},
        wire::RunId,
    },
};

/// How long foreign traffic marks a group as in use.
const FOREIGN_MEMORY: Duration = Duration::from_secs(10);
/// Lost ranges listed in one account, shared between its streams.
const ACCOUNT_RANGES: usize = 16 * LISTED_RANGES;

/// Locked once for each poll by its receive loop, and a few times a second by the receiver.
#[derive(Clone)]
pub struct SharedTally(Arc<Mutex<Tally>>);

impl SharedTally {
    pub fn new(tally: Tally) -> Self {
        Self(Arc::new(Mutex::new(tally)))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Survey {
    pub progress: Progress,
    pub first_arrival: Option<Duration>,
    pub last_heard: Duration,
    /// Every message came, once and in order, so nothing more is likely to.
    pub complete: bool,
}

pub struct Lanes {
    tallies: Vec<SharedTally>,
    /// Each lane's foreign packets when the latest run ended.
    foreign_reported: Vec<u64>,
}

impl Lanes {
    pub fn new(tallies: Vec<SharedTally>) -> Self {
        Self { foreign_reported: vec![0; tallies.len()], tallies }
    }

    pub(crate) fn first(&self) -> MutexGuard<'_, Tally> {
        self.tallies[0].lock()
    }

    pub(super) fn count(&self) -> usize {
        self.tallies.len()
    }

    pub(super) fn survey(&self, now: Duration, run: RunId, streams: u16, totals: Option<&Totals>) -> Survey {
        let progress = Progress { at: now, ..Progress::default() };
        let mut survey = Survey { progress, first_arrival: None, last_heard: Duration::ZERO, complete: true };
        for tally in &self.tallies {
            let tally = tally.lock();
            for number in 0..streams {
                let stream = tally.stream(run, number);
                let (next, received) = stream.map_or((0, 0), |stream| (stream.ledger.next(), stream.ledger.received()));
                survey.progress.received += received;
                survey.progress.missing = survey.progress.missing.saturating_add(next - received);
                survey.last_heard = survey.last_heard.max(stream.map_or(Duration::ZERO, |stream| stream.last_heard));
                survey.first_arrival =
                    survey.first_arrival.into_iter().chain(stream.and_then(Stream::first_arrival)).min();
                let total = totals.and_then(|totals| totals.of_stream(number.into()));
                survey.complete &= total.is_some_and(|total| total.messages == received)
                    && stream.is_none_or(|stream| stream.ledger.is_clean());
            }
        }
        survey
    }

    /// Foreign packets since the latest run, unless the last of them is long past.
    pub(crate) fn recent_foreign(&self, now: Duration) -> u64 {
        let tally = self.first();
        let recent = tally.last_foreign.is_some_and(|last| now < last + FOREIGN_MEMORY);
        if recent { tally.foreign - self.foreign_reported[0] } else { 0 }
    }

    pub(super) fn forget(&self, mut unwanted: impl FnMut(&Stream) -> bool) {
        for tally in &self.tallies {
            tally.lock().remove(&mut unwanted);
        }
    }

    /// An account for every stream on every lane, heard or not, each with the time of its first message.
    pub(super) fn close(
        &mut self,
        run: RunId,
        streams: u16,
        totals: Option<&Totals>,
        joined_at: impl Fn(u16) -> Duration,
    ) -> Vec<(Option<Duration>, StreamAccount)> {
        let listed_ranges = (ACCOUNT_RANGES / (self.count() * usize::from(streams))).max(4);
        let mut accounts = Vec::new();
        for (lane, (tally, reported)) in self.tallies.iter().zip(&mut self.foreign_reported).enumerate() {
            let mut tally = tally.lock();
            let mut heard: HashMap<_, _> = tally.end(run).into_iter().map(|stream| (stream.number, stream)).collect();
            let (foreign, depth) = (tally.foreign - std::mem::replace(reported, tally.foreign), tally.queue_depth());
            drop(tally);
            for number in 0..streams {
                let stream = heard.remove(&number).unwrap_or_else(|| Stream::new(Duration::ZERO, run, number));
                let first_arrival = stream.first_arrival();
                let total = totals.and_then(|totals| totals.of_stream(number.into()));
                let mut account =
                    StreamAccount { lane: lane as u16, foreign, ..stream.close(total, joined_at(number), depth) };
                account.counts.list_at_most(listed_ranges);
                accounts.push((first_arrival, account));
            }
        }
        accounts
    }
}
