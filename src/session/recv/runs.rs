//! What a receiver does for each run besides the protocol: snapshots, interval lines and the report.

use std::{sync::Arc, time::Duration};

use super::{driver::Driver, results, trials::Trial};
use crate::{
    datapath::now,
    diagnosis::settle,
    fabric::congestion::{Reading, Scope},
    model::{Incident, Peer, congestion::Snapshot},
    protocol::{
        message::{Progress, Sequel, Terms},
        receiver::{Frozen, Outcome},
        trial::Order,
        wire::RunId,
    },
    report::{Interval, IntervalReceiver, Readiness, ReceiverDetails, Report, micros, timestamp},
    session::{
        Draft, Result, Stop, conclude,
        membership::{Halt, Membership},
        snapshots::Snapshots,
    },
};

/// What the driver keeps of a run besides the state machine's part.
pub struct Served {
    started_at: String,
    before: Option<Arc<Reading>>,
    /// Set once data has come, and `before` is final.
    pub first_arrival: Option<Duration>,
    wants_snapshot: bool,
    shown: Progress,
    pub trial: Option<Trial>,
}

pub enum Chore {
    Prepared(RunId),
    TrialJoined(RunId, Order, Result<Box<Membership>>),
    Closed(RunId, Frozen, Option<Box<Snapshot>>),
    /// A run that ended before its account was complete.
    Ended(RunId, Box<Outcome>, Option<Box<Snapshot>>),
}

impl Served {
    pub fn new(snapshots: &Snapshots) -> Self {
        let (before, shown) = (snapshots.before(now()), Progress { at: now(), ..Progress::default() });
        Self { started_at: timestamp(), before, first_arrival: None, wants_snapshot: true, shown, trial: None }
    }

    /// Moves "before" to the last reading that precedes the data.
    pub fn pin_before(&mut self, snapshots: &Snapshots, first_arrival: Option<Duration>) {
        if self.first_arrival.is_none() && first_arrival.is_some() {
            self.first_arrival = first_arrival;
            self.before = first_arrival.and_then(|time| snapshots.before(time)).or(self.before.take());
        }
    }
}

impl Driver<'_> {
    pub(super) fn welcomed(&mut self, run: RunId, sender: Peer, terms: &Terms) -> std::result::Result<(), Halt> {
        self.invocations.run_began(terms);
        let echo_route = self.control()?.destination(sender).filter(|_| terms.parameters.latency);
        self.listeners.switchboard.set_echo_route(run, echo_route);
        self.runs.entry(run).and_modify(|served| served.wants_snapshot = terms.snapshot.port);
        let mut wanted = self.station.congestion_options();
        if wanted.scope == Scope::Port && terms.snapshot.switch {
            wanted.scope = Scope::Switch;
        }
        wanted.read_log |= terms.snapshot.log;
        if (wanted.scope, wanted.read_log) == (self.snapshot_options.scope, self.snapshot_options.read_log) {
            self.machine.prepared(now(), run);
        } else {
            let first_reading = self.snapshots.watch(&self.station.local, wanted.clone());
            self.snapshot_options = wanted;
            self.chores.spawn(async move {
                first_reading.await;
                Chore::Prepared(run)
            });
        }
        Ok(())
    }

    pub(super) fn finish_chore(&mut self, chore: Chore) -> std::result::Result<(), Halt> {
        match chore {
            Chore::Prepared(run) => self.machine.prepared(now(), run),
            Chore::TrialJoined(run, order, joined) => self.trial_joined(run, order, joined)?,
            Chore::Closed(run, mut frozen, snapshot) => {
                self.complete(&mut frozen, snapshot.map(|snapshot| *snapshot));
                self.machine.offer(now(), run, frozen.account);
            }
            Chore::Ended(run, mut outcome, snapshot) => {
                self.complete(&mut outcome.frozen, snapshot.map(|snapshot| *snapshot));
                self.ended(run, *outcome)?;
            }
        }
        Ok(())
    }

    pub(super) fn close_snapshot(
        &mut self,
        run: RunId,
        frozen: &Frozen,
    ) -> impl Future<Output = Option<Snapshot>> + use<> {
        let served = self.runs.get_mut(&run).filter(|served| served.wants_snapshot);
        let before = served.and_then(|served| {
            served.pin_before(&self.snapshots, frozen.first_arrival);
            served.before.clone()
        });
        self.snapshots.close(before)
    }

    /// Adds to an account what only the driver knows.
    pub(super) fn complete(&self, frozen: &mut Frozen, snapshot: Option<Snapshot>) {
        let details = ReceiverDetails { environment: self.template.environment.clone(), snapshot };
        frozen.account.details = serde_json::to_string(&details).unwrap_or_default();
        let since_first = |incident: &Incident| {
            Some(Incident { start: incident.start.checked_sub(frozen.first_arrival?)?, ..*incident })
        };
        frozen.account.incidents = self.incidents.iter().filter_map(since_first).collect();
    }

    pub(super) fn ended(&mut self, run: RunId, outcome: Outcome) -> Result<()> {
        let report = self.report_run(run, &outcome, None).map_err(|error| Stop::Usage(error.to_string()))?;
        let terms = &outcome.terms;
        // A sender that vanished in mid-blast will not be back.
        let planned = if outcome.totals.is_some() { terms.sequel } else { Sequel::None };
        let sequel = outcome.end.map_or(planned, |end| end.sequel);
        let next_begun = self.machine.serving().any(|(_, other)| other.invocation == terms.invocation);
        self.reports.extend(self.invocations.run_ended(now(), terms, sequel, next_begun, report));
        self.idle_since = now();
        self.notes.clear();
        Ok(())
    }

    pub(super) fn blank_report(&self) -> Draft {
        let mut report = self.template.clone();
        report.port = Some(self.station.local.port.clone());
        if let Some(group) = &mut report.group {
            let (sa, findings) = self.sa.check(self.station, self.join.1, group);
            report.readiness = Some(Readiness { join_us: micros(self.join.1 - self.join.0), waited_us: None, sa });
            report.findings.extend(findings);
        }
        report
    }

    pub(super) fn report_run(
        &mut self,
        run: RunId,
        outcome: &Outcome,
        own_stop: Option<&Stop>,
    ) -> anyhow::Result<Report> {
        let mut report = self.blank_report();
        let served = self.runs.remove(&run);
        if outcome.terms.settling {
            let trials = served.as_ref().and_then(|served| served.trial.as_ref()).map_or(0, |trial| trial.count);
            report.trials_served = Some(trials);
            report.findings.push(settle::trials_served(trials, &outcome.terms.sender));
        }
        report.started_at = served.map_or_else(timestamp, |served| served.started_at);
        self.listeners.switchboard.set_echo_route(run, None);
        let recorded = results::record(self.station, run, outcome, own_stop.is_some(), &mut report);
        conclude(&mut report, own_stop.map_or(recorded, |stop| Err(stop.clone())))?;
        Ok(report.report)
    }

    pub(super) fn show_intervals(&mut self) {
        let time = now();
        if !self.interval.as_mut().is_some_and(|ticker| ticker.is_due(time)) {
            return;
        }
        for (&run, served) in &mut self.runs {
            let Some((first, progress)) = self.machine.first_arrival(run).zip(self.machine.progress(time, run)) else {
                continue;
            };
            let previous = std::mem::replace(&mut served.shown, progress);
            let previous = Progress { at: previous.at.max(first), ..previous };
            let line = IntervalReceiver::new(self.station.local.port.clone(), previous, progress);
            self.observer.interval(&Interval::new(run.to_string(), time.saturating_sub(first), None, vec![line]));
        }
    }
}
