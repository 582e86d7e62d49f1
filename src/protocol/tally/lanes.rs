//! A follower's view over the tallies of all its QPs.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use super::{Stream, Tally};
use crate::{
    measure::ledger::LISTED_RANGES,
    protocol::{
        DETAILED_PAIRS,
        account::{LaneAccount, StreamAccount},
        message::{Ask, Foreign, Progress},
        wire::RunId,
    },
};

/// Lost ranges listed in one account, shared between its streams.
const ACCOUNT_RANGES: usize = 16 * LISTED_RANGES;
/// The same for each stream of a mesh.
const MESH_RANGES: usize = 64;
/// In a large mesh, the faulty streams of each rank that keep their details.
const DETAILED_FAULTS: usize = 4;

/// Locked once for each poll by its receive loop, and a few times a second by the follower.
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
    /// Every message so far came once and in order.
    pub clean: bool,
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

    pub fn queue_depth(&self) -> usize {
        self.tallies[0].lock().grants.queue_depth
    }

    pub(crate) fn count(&self) -> usize {
        self.tallies.len()
    }

    pub(crate) fn survey(&self, now: Duration, counted: impl Fn(RunId) -> bool) -> Survey {
        let progress = Progress { at: now, ..Progress::default() };
        let mut survey = Survey { progress, first_arrival: None, last_heard: Duration::ZERO, clean: true };
        for tally in &self.tallies {
            for stream in tally.lock().streams().iter().filter(|stream| counted(stream.run)) {
                let (next, received) = (stream.ledger.next(), stream.ledger.received());
                survey.progress.received += received;
                survey.progress.missing = survey.progress.missing.saturating_add(next - received);
                survey.last_heard = survey.last_heard.max(stream.last_heard);
                survey.first_arrival = survey.first_arrival.into_iter().chain(stream.first_arrival()).min();
                survey.clean &= stream.ledger.is_clean();
            }
        }
        survey
    }

    pub fn foreign(&self, now: Duration) -> Foreign {
        self.tallies[0].lock().foreign.recent(now, self.foreign_reported[0])
    }

    /// When a packet last came of another session, or of a run that `is_other` picks.
    pub(crate) fn last_other_run(&self, is_other: impl Fn(RunId) -> bool) -> Option<Duration> {
        let tally = self.tallies[0].lock();
        let others = tally.streams().iter().filter(|stream| is_other(stream.run));
        others.map(|stream| stream.last_heard).chain(tally.last_other_session).max()
    }

    /// Each lane answers once its queue has turned over.
    pub(crate) fn ask(&self, now: Duration, source: RunId, ask: Ask) {
        for mut tally in self.tallies.iter().map(SharedTally::lock) {
            tally.grants.hear_from_leader(source, ask);
            if tally.open(now, source, 0).is_none() {
                tally.grants.end(|run| run == source);
            }
        }
    }

    /// For when no source is sending.
    pub(crate) fn end_grants(&self) {
        self.tallies.iter().for_each(|tally| tally.lock().grants.end(|_| true));
    }

    pub(crate) fn forget(&self, mut unwanted: impl FnMut(&Stream) -> bool) {
        for tally in &self.tallies {
            tally.lock().remove(&mut unwanted);
        }
    }

    /// Stops counting these sources, for good. `ranks` is the size of the mesh that they belong to, if any.
    pub(crate) fn close(
        &mut self,
        counted: impl Fn(RunId) -> bool,
        joined_at: impl Fn(u16) -> Duration,
        ranks: Option<u16>,
    ) -> (Vec<LaneAccount>, Vec<StreamAccount>) {
        let (mut lanes, mut streams) = (Vec::new(), Vec::new());
        for (lane, (tally, reported)) in (0..).zip(self.tallies.iter().zip(&mut self.foreign_reported)) {
            let mut tally = tally.lock();
            let foreign = tally.foreign.packets - std::mem::replace(reported, tally.foreign.packets);
            lanes.push(LaneAccount { foreign, queue_depth: tally.grants.queue_depth as u32 });
            let heard = tally.end(&counted);
            drop(tally);
            streams.extend(
                heard
                    .into_iter()
                    .map(|stream| (joined_at(stream.number), stream))
                    .map(|(joined_at, stream)| StreamAccount { lane, ..stream.close(joined_at) }),
            );
        }
        trim(&mut streams, ranks);
        (lanes, streams)
    }
}

/// Bounds the size of an account, and of all of a mesh's together. The counts stay exact.
fn trim(streams: &mut [StreamAccount], ranks: Option<u16>) {
    let ranges = (ACCOUNT_RANGES / streams.len().max(1)).clamp(4, ranks.map_or(LISTED_RANGES, |_| MESH_RANGES));
    let is_large = streams.len() * usize::from(ranks.unwrap_or(0)) > DETAILED_PAIRS;
    let mut faults = 0;
    for stream in streams {
        faults += usize::from(stream.counts.lost > 0);
        if is_large && (stream.counts.lost == 0 || faults > DETAILED_FAULTS) {
            stream.counts.list_at_most(0);
            (stream.arrivals, stream.counts.lost_by_position, stream.breaks) = Default::default();
        }
        stream.counts.list_at_most(ranges);
    }
}
