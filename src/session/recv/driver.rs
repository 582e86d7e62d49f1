//! The event loop of a receiver: it feeds the state machine and carries out what that decides.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use tokio::task::JoinSet;

use super::{
    Options,
    invocations::{Invocations, Lapsed},
    listeners::{DataQueues, Heard, Listeners},
    runs::{Chore, Served},
};
use crate::{
    datapath::now,
    diagnosis::{Finding, peers},
    fabric::congestion,
    model::{Incident, IncidentKind, Peer},
    protocol::{
        message::{MAX_WAIT, Message},
        receiver::{Action, Profile, Receiver},
        wire::{Packet, RunId},
    },
    report::{Report, units},
    session::{
        Draft, Observer, Result, Stop, conclude,
        control::{ControlPort, ControlQueues},
        interrupt::Interrupt,
        membership::{self, Halt, Membership, PORT_CHECK_GAP, Upset},
        queues,
        sa_watch::{SA_PATIENCE, SaWatch},
        snapshots::Snapshots,
        station::Station,
        timer::{Ticker, Timer},
    },
};

/// Senders whose packets the control queue is sized for.
const SENDERS_AT_ONCE: usize = 64;
const MAX_INCIDENTS: usize = 256;
const MAX_NOTES: usize = 16;

pub struct Driver<'a> {
    pub(super) station: &'a mut Station,
    options: Options,
    interrupt: &'a mut Interrupt,
    pub(super) observer: &'a dyn Observer,
    /// What every report of this process starts from.
    pub(super) template: Draft,
    pub(super) machine: Receiver,
    pub(super) listeners: Listeners,
    /// `None` after an outage that did not end.
    joined: Option<(ControlPort, Membership)>,
    /// When the first join was asked for, and answered.
    pub(super) join: (Duration, Duration),
    pub(super) sa: SaWatch,
    pub(super) snapshots: Snapshots,
    pub(super) snapshot_options: congestion::Options,
    pub(super) chores: JoinSet<Chore>,
    pub(super) runs: HashMap<RunId, Served>,
    pub(super) invocations: Invocations,
    /// Each with its start on this process's clock.
    pub(super) incidents: VecDeque<Incident>,
    /// What was heard while waiting, for the report that says why nobody came.
    pub(super) notes: Vec<Finding>,
    pub(super) reports: Vec<Report>,
    pub(super) idle_since: Duration,
    timer: Timer,
    port_check: Ticker,
    pub(super) interval: Option<Ticker>,
}

impl<'a> Driver<'a> {
    pub async fn open(
        station: &'a mut Station,
        options: Options,
        interrupt: &'a mut Interrupt,
        observer: &'a dyn Observer,
        report: &mut Draft,
    ) -> Result<Self> {
        let (snapshots, snapshot_options) = (Snapshots::start()?, station.congestion_options());
        let first_reading = snapshots.watch(&station.local, snapshot_options.clone());
        let (control, data) = queues::fit(station, &mut report.findings, |share| {
            Ok((
                ControlQueues::open(station, SENDERS_AT_ONCE, share)?,
                DataQueues::open(station, options.queue_depth, share)?,
            ))
        })?;
        let (mut sa, timer, name) = (SaWatch::open(station, SA_PATIENCE)?, Timer::new()?, station.setup.groups[0]);
        let identity = station.identity();
        let id = fastrand::u64(..);
        let (mut listeners, lanes) = Listeners::start(station, data, id)?;
        first_reading.await;

        let membership = interrupt.guard(membership::join_station(station, false, |text| observer.note(text))).await?;
        let joined_at = listeners.follow(station, &membership)?;
        let route = membership.first_route();
        let control = ControlPort::new(station, control, route)?;
        sa.confirm(route.gid(), station.local.port.gid, station.local.port.to_string());
        report.group = Some(membership.describe(station, name));
        observer.note(&format!("{} has joined {}; waiting for a sender", station.local.port, station.setup.groups[0]));

        let profile = Profile { id, session: station.session(), identity, quiet_time: options.quiet_time, joined_at };
        Ok(Self {
            interval: station.setup.interval.map(|interval| Ticker::after(now(), interval)),
            station,
            options,
            interrupt,
            observer,
            template: report.clone(),
            machine: Receiver::new(profile, lanes, fastrand::Rng::new()),
            listeners,
            join: (membership.asked_at, membership.joined_at()),
            joined: Some((control, membership)),
            sa,
            snapshots,
            snapshot_options,
            chores: JoinSet::new(),
            runs: HashMap::new(),
            invocations: Invocations::default(),
            incidents: VecDeque::new(),
            notes: Vec::new(),
            reports: Vec::new(),
            idle_since: now(),
            timer,
            port_check: Ticker::after(now(), PORT_CHECK_GAP),
        })
    }

    pub async fn serve(mut self, publish: &mut dyn FnMut(Report) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let mut published = false;
        let stop = loop {
            let mut turned = self.act();
            for report in self.reports.drain(..) {
                published = true;
                publish(report)?;
            }
            if self.options.senders.is_some_and(|senders| self.invocations.ended >= senders) {
                self.machine.stop_accepting();
                if self.machine.serving().next().is_none() && self.chores.is_empty() {
                    break None;
                }
            }
            if turned.is_ok() {
                turned = self.wait().await;
            }
            let result = match turned {
                Ok(()) => Ok(()),
                Err(Halt::Upset(upset)) => self.recover(upset).await,
                Err(Halt::Stop(stop)) => Err(stop),
            };
            if let Err(stop) = result {
                break Some(stop);
            }
        };
        if let Some(stop) = stop {
            self.leave(stop, published).await?;
        }
        self.joined.iter_mut().for_each(|(control, _)| control.drain());
        self.reports.into_iter().try_for_each(publish)
    }

    /// Reports every open run with what it has counted. Stopping a `--keep` that has served and is idle is no run.
    async fn leave(&mut self, stop: Stop, published: bool) -> anyhow::Result<()> {
        while let Some(Ok(chore)) = self.chores.join_next().await {
            let _ = self.finish_chore(chore);
        }
        self.machine.leave(now());
        while let Some(action) = self.machine.next_action() {
            match (action, &mut self.joined) {
                // The port may be what failed.
                (Action::Unicast(peer, run, message), Some((control, _))) => drop(control.unicast(peer, run, message)),
                (Action::Ended(run, mut outcome), _) => {
                    if !outcome.offered {
                        let snapshot = self.close_snapshot(run, &outcome.frozen).await;
                        self.complete(&mut outcome.frozen, snapshot);
                    }
                    let report = self.report_run(run, &outcome, Some(&stop))?;
                    self.reports.push(report);
                }
                _ => {}
            }
        }
        let routine = stop.is_interrupt() && self.options.senders.is_none() && published;
        if self.reports.is_empty() && !routine {
            let mut report = self.blank_report();
            report.findings.append(&mut self.notes);
            conclude(&mut report, Err(stop))?;
            self.reports.push(report.report);
        }
        Ok(())
    }

    fn act(&mut self) -> std::result::Result<(), Halt> {
        if self.port_check.is_due(now()) {
            if !self.station.adapter.port_state()?.active {
                return Err(Upset::of(IncidentKind::PortDown));
            }
            self.review()?;
        }
        self.machine.tick(now());
        while let Some(action) = self.machine.next_action() {
            match action {
                Action::Unicast(peer, run, message) => self.control()?.unicast(peer, run, message)?,
                Action::Opened(run) => drop(self.runs.insert(run, Served::new(&self.snapshots))),
                Action::Welcomed(run, sender, terms) => self.welcomed(run, sender, &terms)?,
                Action::Frozen(run, frozen) => {
                    let snapshot = self.close_snapshot(run, &frozen);
                    self.chores.spawn(async move { Chore::Closed(run, frozen, snapshot.await.map(Box::new)) });
                }
                Action::Ended(run, outcome) if outcome.offered => self.ended(run, *outcome)?,
                Action::Ended(run, outcome) => {
                    let snapshot = self.close_snapshot(run, &outcome.frozen);
                    self.chores.spawn(async move { Chore::Ended(run, outcome, snapshot.await.map(Box::new)) });
                }
                Action::Unanswered(run) => {
                    self.runs.remove(&run);
                    self.note(peers::sender_unanswered());
                }
                Action::OtherSession => self.note(peers::other_session()),
            }
        }
        self.show_intervals();
        Ok(())
    }

    pub(super) fn control(&mut self) -> std::result::Result<&mut ControlPort, Halt> {
        self.joined.as_mut().map(|(control, _)| control).ok_or(Upset::of(IncidentKind::PortDown))
    }

    fn note(&mut self, finding: Finding) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&finding) {
            self.observer.note(&finding.message);
            self.notes.push(finding);
        }
    }

    async fn wait(&mut self) -> std::result::Result<(), Halt> {
        let Some((control, membership)) = &mut self.joined else { return Err(Upset::of(IncidentKind::PortDown)) };
        let interval_at = self.interval.as_ref().map_or(Duration::MAX, |ticker| ticker.at);
        let deadline = self.machine.deadline().min(self.port_check.at).min(interval_at);
        tokio::select! {
            stop = self.interrupt.next() => return Err(stop.into()),
            reset = membership.reset() => return Err(reset),
            packets = control.receive() => packets?.into_iter().try_for_each(|(from, packet)| self.hear(None, from, packet))?,
            heard = self.listeners.next() => {
                let Heard { lane, from, packet } = heard?;
                self.hear(Some(lane), from, packet)?;
            }
            Some(Ok(chore)) = self.chores.join_next() => self.finish_chore(chore)?,
            slept = self.timer.until(deadline) => slept.map_err(Stop::from)?,
        }
        // A flood of packets must not keep signals from being seen.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    fn hear(&mut self, lane: Option<usize>, from: Peer, packet: Packet) -> std::result::Result<(), Halt> {
        match packet {
            Packet::Control(control) => match (&control.message, lane) {
                (&Message::Order(order), None) => {
                    self.obey(control.run, Peer { qpn: control.reply_to, ..from }, order)?
                }
                (&Message::TrialProbe(probe), Some(0)) => self.hear_trial_probe(control.run, probe)?,
                _ => self.machine.hear(now(), lane, from, control),
            },
            Packet::OtherVersion { version, reply_to } => {
                self.note(peers::version_mismatch(version));
                // A few answers are enough, and a peer probes a thousand times a second.
                if let Some(qpn) = reply_to.filter(|_| lane == Some(0) && fastrand::u8(..16) == 0) {
                    self.control()?.tell_version(Peer { qpn, ..from })?;
                }
            }
            Packet::Data(_) | Packet::Foreign => {}
        }
        Ok(())
    }

    /// What needs doing a few times a second.
    fn review(&mut self) -> Result<()> {
        let time = now();
        for (&run, served) in self.runs.iter_mut().filter(|(_, served)| served.first_arrival.is_none()) {
            served.pin_before(&self.snapshots, self.machine.first_arrival(run));
        }
        for lapsed in self.invocations.lapsed(time) {
            let report = match lapsed {
                Lapsed::Final(report) => *report,
                Lapsed::CutShort(last) => {
                    let mut report = self.blank_report();
                    report.parameters = last.parameters;
                    report.findings.push(peers::next_run_never_began());
                    conclude(&mut report, Ok(())).map_err(|error| Stop::Usage(error.to_string()))?;
                    report.report
                }
            };
            self.reports.push(report);
        }
        if self.sa.is_settled() {
            self.station.setup.required.check_sa(self.sa.status())?;
        }
        if self.machine.serving().next().is_some() || self.invocations.any_paused() || !self.reports.is_empty() {
            self.idle_since = time;
        }
        let idle = time - self.idle_since;
        self.observer.progress(&|| match self.machine.serving().next() {
            Some((run, terms)) => {
                let received = self.machine.progress(time, run).unwrap_or_default().received;
                format!("receiving from {}: {}", terms.sender, units::plural(received, "message"))
            }
            None => format!("waiting for a sender: {}", units::duration(idle)),
        });
        match self.options.timeout.filter(|&timeout| idle >= timeout) {
            Some(timeout) => Err(peers::sender_not_heard(&self.blank_report(), timeout).into()),
            None => Ok(()),
        }
    }

    /// `--keep` and timed runs outlive an outage. Anything outlives a reset of its membership.
    async fn recover(&mut self, mut upset: Upset) -> Result<()> {
        let (start, kind) = (now(), upset.kind(self.station));
        let serving = || self.machine.serving().map(|(_, terms)| terms);
        let timed = serving().any(|terms| terms.parameters.duration_us.is_some());
        let patience = match self.options.senders {
            None => MAX_WAIT,
            Some(_) if !timed && kind != IncidentKind::MembershipReset => {
                return Err(membership::fatal(self.station, upset));
            }
            Some(_) => serving().map(|terms| terms.max_silence).max().or(self.options.timeout).unwrap_or(MAX_WAIT),
        };
        self.observer.note(&format!("{kind}; joining again"));
        self.joined = None;
        let (listeners, depth) = (&mut self.listeners, self.options.queue_depth);
        let rebuild = |station: &Station, membership: &Membership| {
            listeners.resume(station, membership, depth)?;
            let control =
                queues::fit(station, &mut Vec::new(), |share| ControlQueues::open(station, SENDERS_AT_ONCE, share))?;
            ControlPort::new(station, control, membership.first_route())
        };
        let rejoined = self.interrupt.guard(membership::rejoin(self.station, false, patience, rebuild)).await;
        self.incidents.push_back(Incident { kind, start, length: rejoined.is_ok().then(|| now() - start) });
        self.incidents.drain(..self.incidents.len().saturating_sub(MAX_INCIDENTS));
        let (membership, control) = rejoined?;
        self.template.group = self
            .template
            .group
            .take()
            .map(|group| crate::model::Group { mlid: group.mlid.and(Some(membership.first_route().lid())), ..group });
        self.joined = Some((control, membership));
        Ok(())
    }
}
