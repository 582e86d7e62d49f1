//! `settle`: a run whose work is trials. This file chooses their groups, and watches the SA and the switches.

mod switch_watch;

use std::time::Duration;

use switch_watch::{Sighting, SwitchWatch, Watching};

use super::{
    Result, conclude,
    endpoint::Endpoint,
    guard,
    lead::{self, leader},
    process::Process,
    sa_watch::SaWatch,
};
use crate::{
    diagnosis::{Finding, settle, sharing},
    model::{GroupName, JoinOrder, Lid, LinkLayer, Port, Standing},
    protocol::{
        action::{Event, Refusal, TrialTimes},
        leader::{
            Schedule,
            trials::{TrialPlan, Trials},
        },
        message::{Foreign, NextRun},
    },
    report::{
        Report, Role, SaStatus, micros,
        settle::{Settle, SwitchTime, Trial, TrialOutcome},
    },
};

#[derive(Clone, Debug)]
pub struct Options {
    pub plan: TrialPlan,
    /// Taken in turn from a random one, so that two users of one range seldom meet.
    pub range: Vec<GroupName>,
    /// The user chose the range, so it may hold someone else's groups.
    pub is_named: bool,
    pub watch_switches: bool,
    pub run: lead::Options,
}

/// What the trials share, and the watches of the one under way.
#[derive(Default)]
struct Watches {
    finished: Vec<Trial>,
    findings: Vec<Finding>,
    /// Where in the range to look for the next groups; `None` before the first trial.
    next_group: Option<usize>,
    asks_sa: bool,
    switches: Option<SwitchWatch>,
    trial: Trial,
    sa: Option<SaWatch>,
    watching: Option<Watching>,
    sightings: Vec<Sighting>,
}

pub async fn run(process: &mut Process<'_>, options: &Options) -> anyhow::Result<Report> {
    let (mut draft, port) = (process.draft(Role::Settle), process.station.local.port.clone());
    draft.report.gates = Some(options.run.gates);
    let schedule = |run| Schedule::Trials(Box::new(Trials::new(run, port, options.plan)));
    let opened = async {
        if !options.run.share_group {
            guard::refuse_well_known(&process.station, &options.range)?;
        }
        options.run.open(process, schedule).await
    };
    let mut endpoint = match opened.await {
        Ok(endpoint) => endpoint,
        Err(stop) => return Ok(conclude(draft, Err(stop))?.report),
    };
    let mut watches = Watches::default();
    let on_event = async |endpoint: &mut Endpoint<'_, '_>, event| watches.take(endpoint, options, event).await;
    let outcome = lead::measure(&mut endpoint, &options.run, &mut draft, on_event).await;
    draft.findings.append(&mut watches.findings);
    if watches.next_group.is_some() {
        let study = Settle::new(options.plan.order, options.plan.timeout, watches.finished, watches.asks_sa);
        draft.findings.extend(settle::judge(&study, &options.run.gates));
        draft.report.settle = Some(study);
    }
    let draft = conclude(draft, outcome)?;
    lead::finish(endpoint, &draft, NextRun::None, 0).await;
    Ok(draft.report)
}

fn receivers(endpoint: &Endpoint) -> Vec<Port> {
    let gated = leader(endpoint).roster.members().iter().filter(|member| member.standing == Standing::Gated);
    gated.map(|member| member.identity.port.clone()).collect()
}

impl Watches {
    async fn take(&mut self, endpoint: &mut Endpoint<'_, '_>, options: &Options, event: Event) -> Result<()> {
        match event {
            Event::GroupsWanted => {
                if self.next_group.is_none() {
                    self.prepare(endpoint, options).await?;
                }
                let first = self.fresh_groups(endpoint, options).await?;
                let open_sa = || SaWatch::open(&endpoint.process.station, options.plan.timeout);
                self.sa = self.asks_sa.then(open_sa).transpose()?;
                endpoint.node.trials().into_iter().for_each(|trials| trials.use_groups(first));
            }
            Event::TrialJoined(last_ports) => {
                let Some(route) = endpoint.trial_route(leader(endpoint).plan.run) else { return Ok(()) };
                (self.trial.mgid, self.trial.mlid) = (Some(route.gid()), endpoint.group().mlid.map(|_| route.lid()));
                if let Some(sa) = &mut self.sa {
                    last_ports.iter().for_each(|port| sa.confirm(route.gid(), port));
                }
                self.watching = self.switches.as_ref().map(|switches| switches.start(route.lid(), receivers(endpoint)));
            }
            Event::TrialMeasured(patience) => {
                self.sightings = endpoint.during(self.finish_watches(patience)).await?;
                endpoint.node.trials().into_iter().for_each(|trials| trials.watched());
            }
            Event::TrialEnded(times) => self.record(times),
            _ => {}
        }
        Ok(())
    }

    async fn prepare(&mut self, endpoint: &mut Endpoint<'_, '_>, options: &Options) -> Result<()> {
        let (station, ports) = (endpoint.process.station.clone(), receivers(endpoint));
        self.next_group = Some(fastrand::usize(..options.range.len()));
        self.asks_sa = endpoint.sa.status() == SaStatus::Confirmed;
        let is_alone = options.plan.order == JoinOrder::Traffic && ports.len() == 1;
        self.findings.extend(is_alone.then(settle::traffic_without_tree));
        self.findings.extend((station.local.port.link_layer == LinkLayer::Ethernet).then(settle::no_sa_phase));
        let switches = match options.watch_switches {
            true => endpoint.during(SwitchWatch::open(station, endpoint.group().mlid.unwrap_or(Lid(0)), ports)).await?,
            false => Err(settle::switches_not_watched()),
        };
        self.switches = switches.map_err(|finding| self.findings.push(finding)).ok();
        Ok(())
    }

    /// The first of the next groups that the SA does not know. Where it cannot tell, those in which nothing is heard.
    async fn fresh_groups(&mut self, endpoint: &mut Endpoint<'_, '_>, options: &Options) -> Result<GroupName> {
        let (blocks, station): (Vec<_>, _) =
            (options.range.chunks_exact(options.plan.groups.into()).collect(), endpoint.process.station.clone());
        for index in (self.next_group.unwrap_or_default()..).take(blocks.len()) {
            let block = blocks[index % blocks.len()];
            let exists = if self.asks_sa { endpoint.during(guard::exist(&station, block)).await? } else { None };
            let is_taken = match exists {
                Some(exists) => exists,
                None if !options.is_named || options.run.share_group => false,
                // A join that is refused is the trial's to report.
                None => endpoint.during(guard::listen(&station, block)).await?.is_ok_and(Foreign::forbids_start),
            };
            if !is_taken {
                self.next_group = Some(index + 1);
                return Ok(block[0]);
            }
        }
        Err(sharing::no_fresh_group().into())
    }

    async fn finish_watches(&mut self, patience: Duration) -> Vec<Sighting> {
        let listed = async {
            while let Some(sa) = self.sa.as_mut().filter(|sa| !sa.is_settled()) {
                sa.changed().await;
            }
        };
        let seen = async { Some(self.watching.take()?.finish(patience).await) };
        tokio::join!(tokio::time::timeout(patience, listed), seen).1.unwrap_or_default()
    }

    fn record(&mut self, times: TrialTimes) {
        let (mut trial, listed_at) =
            (std::mem::take(&mut self.trial), self.sa.take().and_then(|sa| sa.all_confirmed_at()));
        if let Some((zero, took)) = times.last_join {
            let since = |time: Duration| micros(time.saturating_sub(zero));
            let timed = |seen: Sighting| SwitchTime {
                switch: seen.switch,
                programmed_us: seen.open_at.map(since),
                programmed_min_us: since(seen.closed_at),
            };
            (trial.join_us, trial.sa_visible_us) = (Some(micros(took)), listed_at.map(since));
            trial.switches = self.sightings.drain(..).map(timed).collect();
            let programmed = trial.switches.iter().map(|switch| switch.programmed_us);
            trial.programmed_us = programmed.reduce(|one, other| Some(one?.max(other?))).flatten();
        }
        (trial.first_delivery_min_us, trial.first_delivery_us) =
            times.first_delivery.map(|first| (micros(first.min), micros(first.max))).unzip();
        (trial.probes_lost_later, trial.unreached) = (times.probes_lost_later, times.unreached);
        trial.leave_us = times.flow_after_leave.map(micros);
        trial.outcome = match (&times.refusal, times.first_delivery) {
            (Some(_), _) => TrialOutcome::Refused,
            (None, Some(_)) => TrialOutcome::Delivered,
            (None, None) => TrialOutcome::TimedOut,
        };
        if let Some(Refusal::Follower(port, reason)) = times.refusal {
            self.findings.push(settle::receiver_refused(&port, &reason));
        }
        self.finished.push(trial);
    }
}
