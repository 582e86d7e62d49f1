//! Leading a run, for `send`, `settle` and rank 0 of `mesh`: from the join to the report, and then the end.

use std::time::Duration;

use super::{
    Result,
    endpoint::{Endpoint, Needs},
    guard,
    process::Process,
    progress::LeaderProgress,
    sa_watch::SA_PATIENCE,
    unblock,
};
use crate::{
    datapath::now,
    diagnosis::{self, Draft, Required, peers, tree},
    fabric::{
        congestion::Scope,
        tree::{
            Tracer,
            unheard::{Unheard, trace_unheard},
        },
    },
    model::{Gates, Gid, Lid, Parameters, Ready, Standing},
    protocol::{
        SILENCE,
        action::Event,
        leader::{Leader, Phase, Plan, Schedule, Shortfall, roster::Wanted},
        message::{End, NextRun, SnapshotWish, Terms, Work},
        node::Node,
        source::{Source, SourceRole},
        wire::RunId,
    },
    report::{Congestion, Path, Report},
};

const HEARTBEAT: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Options {
    pub parameters: Parameters,
    pub gates: Gates,
    pub wanted: Wanted,
    pub shortfall: Shortfall,
    pub allow_local: bool,
    pub share_group: bool,
    pub block_loopback: bool,
    pub trace: bool,
    pub timeout: Duration,
    /// How long a timed run waits for a port or a peer to come back.
    pub max_outage: Duration,
    pub next_run: NextRun,
}

impl Options {
    pub fn new(wanted: Wanted, shortfall: Shortfall, timeout: Duration) -> Self {
        let (parameters, gates, allow_local, share_group, block_loopback, trace) = Default::default();
        let (max_outage, next_run) = (SILENCE, NextRun::None);
        Self {
            parameters,
            gates,
            wanted,
            shortfall,
            allow_local,
            share_group,
            block_loopback,
            trace,
            timeout,
            max_outage,
            next_run,
        }
    }

    /// Makes the next run wait for as many receivers as this one gated, so that none misses part of a series.
    pub fn keep_receivers_of(&mut self, report: &Report) {
        if let Wanted::Any(count) = &mut self.wanted {
            let gated = report.receivers.iter().filter(|receiver| receiver.standing == Standing::Gated);
            *count = gated.count().max(*count);
        }
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            parameters: Some(self.parameters.clone()),
            block_loopback: self.block_loopback,
            send_only: self.parameters.send_only,
            receivers: self.wanted.count(),
            peers: self.wanted.count(),
            sa_patience: if self.parameters.ready == Ready::Sa { self.timeout } else { SA_PATIENCE },
            ..Needs::default()
        }
    }

    /// Once in a process, since receivers keep watch between its runs. Returns the members that the SA shows.
    pub(super) async fn vet(&self, process: &mut Process<'_>) -> Result<Vec<Gid>> {
        if self.share_group || std::mem::replace(&mut process.has_vetted, true) {
            return Ok(Vec::new());
        }
        let others = self.wanted.count() - usize::from(matches!(self.wanted, Wanted::Ranks(_)));
        process.interrupt.guard(guard::vet(&process.station, others)).await
    }

    pub(super) fn source(&self, run: RunId, joined_at: &[Duration], mesh_sources: Option<usize>) -> Source {
        let (qps, max_ready) = (self.parameters.qps, self.gates.max_ready_us.map(Duration::from_micros));
        Source::new(now(), run, joined_at, SourceRole { qps, mesh_sources, max_ready, shares_group: self.share_group })
    }

    pub(super) fn leader(
        &self,
        process: &Process,
        run: RunId,
        joined_at: &[Duration],
        listed: Vec<Gid>,
        schedule: Schedule,
    ) -> Leader {
        let (station, setup) = (&process.station, &process.station.setup);
        let terms = Terms {
            leader: station.local.port.clone(),
            work: if let Schedule::Trials(_) = schedule { Work::Trials } else { Work::Blasts },
            invocation: process.invocation,
            next_run: self.next_run,
            patience: self.timeout.max(SILENCE),
            max_silence: if self.parameters.duration_us.is_some() { self.max_outage } else { SILENCE },
            heartbeat: setup.interval.map_or(HEARTBEAT, |interval| (interval / 4).min(HEARTBEAT)),
            parameters: self.parameters.clone(),
            gates: self.gates,
            snapshot: SnapshotWish {
                port: setup.snapshot != Scope::None,
                switch: setup.snapshot == Scope::Switch,
                log: setup.read_congestion_log,
            },
        };
        let plan = Plan {
            run,
            terms,
            wanted: self.wanted.clone(),
            local_port_key: (!self.allow_local).then_some(station.port_key),
            shortfall: self.shortfall,
            share_group: self.share_group,
            listed,
            sa_required: setup.required.sa,
            timeout: self.timeout,
            mtu_bytes: station.local.mtu_bytes as u16,
            joined_at: joined_at.iter().copied().max().unwrap_or_default(),
        };
        Leader::new(now(), plan, schedule, fastrand::Rng::new())
    }

    /// Opens the endpoint of a leader that is its run's only source.
    pub(super) async fn open<'a, 'p>(
        &self,
        process: &'a mut Process<'p>,
        schedule: impl FnOnce(RunId) -> Schedule,
    ) -> Result<Endpoint<'a, 'p>> {
        let run = RunId { session: process.station.session(), nonce: fastrand::u32(..) };
        let listed = self.vet(process).await?;
        Endpoint::open(process, self.needs(), |process, joined_at, _| {
            let source = self.source(run, &joined_at, None);
            let leader = self.leader(process, run, &joined_at, listed, schedule(run));
            Node::new(Some(leader), None, Some(source), fastrand::Rng::new())
        })
        .await
    }
}

pub(super) fn leader<'e>(endpoint: &'e Endpoint) -> &'e Leader {
    endpoint.node.leader.as_ref().expect("this endpoint leads")
}

/// Fills the draft with as much as can be measured. The first reason to stop is the one returned.
pub async fn measure<'a, 'p>(
    endpoint: &mut Endpoint<'a, 'p>,
    options: &Options,
    draft: &mut Draft,
    mut on_event: impl AsyncFnMut(&mut Endpoint<'a, 'p>, Event) -> Result<()>,
) -> Result<()> {
    let (mut progress, mut outcome) = (LeaderProgress::default(), Ok(()));
    loop {
        let is_over = |endpoint: &mut Endpoint| {
            progress.show(endpoint);
            leader(endpoint).phase == Phase::Collected
        };
        let turned = match endpoint.next(is_over).await {
            Ok(None) => break,
            Ok(Some(Event::LocalReceiver(port))) => {
                let finding = peers::not_gated(&port, Standing::Local);
                let text = finding.iter().map(|finding| format!("{}. {}", finding.message, finding.advice));
                text.for_each(|text| endpoint.process.observer.note(&text));
                draft.findings.extend(finding);
                Ok(())
            }
            Ok(Some(event)) => on_event(endpoint, event).await,
            Err(stop) => Err(stop),
        };
        if turned.is_err() {
            // The first stop still collects what was measured. A second does not wait for that.
            endpoint.stop();
            if outcome.is_err() {
                break;
            }
            outcome = turned;
        }
    }
    if let Some(snapshot) = endpoint.own_snapshot.take() {
        let port = endpoint.process.station.local.port.clone();
        draft.report.congestion.extend(snapshot.await.map(|snapshot| Congestion { port, snapshot }));
    }
    if !outcome.as_ref().is_err_and(super::Stop::is_interrupt) {
        // The counts are in, and a port that fails now does not change them.
        outcome =
            outcome.and(ask_fabric(endpoint, options.trace, draft).await.or_else(|stop| match stop.is_interrupt() {
                true => Err(stop),
                false => Ok(()),
            }));
    }
    endpoint.describe_in(draft);
    draft.findings.append(&mut endpoint.notes);
    let required = endpoint.process.station.setup.required;
    let required = Required { sa: required.sa || options.parameters.ready == Ready::Sa, ..required };
    diagnosis::leading::record(draft, leader(endpoint), endpoint.blast_record(), required);
    outcome
}

/// Asks what must be asked while the followers are still members, and must not be part of a measured time.
async fn ask_fabric(endpoint: &mut Endpoint<'_, '_>, trace: bool, draft: &mut Draft) -> Result<()> {
    let (mgid, mlid) = (endpoint.group().mgid, endpoint.group().mlid.unwrap_or(Lid(0)));
    let (station, roster) = (endpoint.process.station.clone(), &leader(endpoint).roster);
    let ports = roster.followers().filter(|member| member.identity.place.is_none_or(|place| place.rank() > 0));
    let receivers: Vec<_> = ports.map(|member| member.identity.port.clone()).collect();
    let vacancies = roster.vacancies();
    let unheard = (!vacancies.is_empty()).then(|| Unheard {
        mgid,
        mlid,
        heard: receivers.iter().map(|port| port.gid).collect(),
        missing: vacancies.into_iter().flatten().map(String::from).collect(),
    });
    let trace_all = move || {
        let (local, keys) = (&station.local, &station.setup.keys);
        let mut tracer = Tracer::open(local, keys)?;
        let paths =
            receivers.into_iter().map(|receiver| tracer.trace(mlid, &receiver).map(|path| Path { receiver, path }));
        Ok(paths.chain(unheard.iter().flat_map(|unheard| trace_unheard(local, keys, unheard)).map(Err)).collect())
    };
    let traced = async {
        if trace { unblock(trace_all).await.unwrap_or_else(|finding| vec![Err(finding)]) } else { Vec::new() }
    };
    let described = endpoint.sa.describe(mgid);
    let (subnet_manager, paths) = endpoint.during(async { tokio::join!(described, traced) }).await?;
    if let Some(environment) = &mut draft.report.environment {
        environment.subnet_manager = subnet_manager;
    }
    for traced in paths {
        match traced {
            Ok(path) => {
                draft.findings.extend(tree::gap(&path.path, &path.receiver));
                draft.report.paths.push(path);
            }
            Err(finding) => draft.findings.push(finding),
        }
    }
    Ok(())
}

/// Tells the followers how the run ended, and leaves the groups.
pub async fn finish(mut endpoint: Endpoint<'_, '_>, draft: &Draft, next_run: NextRun, exit_status: u8) {
    if let Some(leader) = &mut endpoint.node.leader {
        leader.finish(now(), End { ending: draft.ending(), next_run, exit_status });
    }
    // The report is final. A follower that is not told ends by itself.
    loop {
        match endpoint.next(|endpoint| leader(endpoint).phase == Phase::Done).await {
            Ok(Some(_)) => {}
            Err(stop) if stop.is_interrupt() => return endpoint.process.interrupt.rearm(),
            Ok(None) | Err(_) => return,
        }
    }
}
