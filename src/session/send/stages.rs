//! The stages of a run between its join and its end.

use std::{collections::HashMap, time::Duration};

use super::{driver::Driver, results};
use crate::{
    datapath::{blast::Blast, now},
    diagnosis::{Required, tree},
    fabric::tree::{
        Tracer,
        unheard::{Unheard, trace_unheard},
    },
    measure::latency::Sampler,
    model::{Incident, IncidentKind, Ready},
    protocol::{
        message::{Progress, ReceiverId, Totals},
        sender::{Phase, Trouble},
    },
    report::{Congestion, Interval, IntervalReceiver, Path, Report, units},
    session::{
        Draft, Result, assess,
        membership::{Halt, Upset},
        snapshots::Snapshots,
        timer::Ticker,
        unblock,
    },
};

/// How long a run that is stopping waits for accounts: the receivers' quiet time, and some repeats.
const LAST_CALL: Duration = Duration::from_secs(1);
/// The gap between latency samples, and each receiver's share of it when there are many.
const SAMPLE_GAP: Duration = Duration::from_micros(100);
const SAMPLE_GAP_PER_RECEIVER: Duration = Duration::from_micros(20);

/// What the send loops did.
#[derive(Default)]
pub struct Blasted {
    pub blasts: Vec<Blast>,
    pub incidents: Vec<Incident>,
}

impl Blasted {
    pub fn began(&self) -> Option<Duration> {
        self.blasts.iter().filter_map(|blast| blast.began).min()
    }

    pub fn totals(&self) -> Totals {
        Totals(self.blasts.iter().map(Blast::total).collect())
    }
}

/// Fills the report with as much as can be measured. The first reason to stop is the one returned.
pub async fn measure(driver: &mut Driver<'_>, snapshots: &Snapshots, report: &mut Draft) -> Result<()> {
    let (asked_at, joined_at) = driver.join_times();
    let mut blasted = Blasted::default();
    let mut outcome = driver.await_readiness(joined_at, report).await;
    if outcome.is_ok() {
        let before = snapshots.before(now());
        outcome = driver.blast(&mut blasted).await;
        let snapshot = snapshots.close(before);
        driver.machine.end_blast(now(), blasted.totals());
        let collected = driver.collect(outcome.is_err(), report).await;
        outcome = outcome.and(collected);
        let port = driver.station.local.port.clone();
        report.congestion.extend(snapshot.await.map(|snapshot| Congestion { port, snapshot }));
    }
    if !outcome.as_ref().is_err_and(|stop| stop.is_interrupt()) {
        outcome = outcome.and(driver.ask_fabric(report).await);
    }
    results::record(driver, (asked_at, joined_at), &blasted, report);
    assess(report);
    outcome?;
    let required = driver.station.setup.required;
    required.check_sa(driver.sa.status())?;
    let receivers = report.deliveries.iter().map(|delivery| &delivery.receiver);
    Ok(required.check_congestion(report, report.port.iter().chain(receivers))?)
}

impl Driver<'_> {
    pub async fn await_readiness(&mut self, joined_at: Duration, report: &Report) -> Result<()> {
        let (ready, size_bytes) = (self.options.parameters.ready, self.options.parameters.size_bytes);
        let required = Required { sa: self.station.setup.required.sa || ready == Ready::Sa, ..Required::default() };
        let waited = self.turn_until(|driver, until| {
            if let Err(stop) = driver.sa.check_size(size_bytes) {
                return Some(Err(stop));
            }
            let settled = driver.sa.is_settled();
            if let (true, Err(finding)) = (settled, required.check_sa(driver.sa.status())) {
                return Some(Err(finding.into()));
            }
            if let Some(trouble) = driver.machine.trouble() {
                return Some(Err(results::explain(driver, trouble, report)));
            }
            driver.show_waiting(joined_at);
            let go = match ready {
                Ready::Handshake => settled && driver.machine.phase() == Phase::Proven,
                Ready::Sa => driver.sa.record().is_some(),
                Ready::None => true,
                Ready::SleepUs(micros) => {
                    *until = joined_at + Duration::from_micros(micros);
                    now() >= *until
                }
            };
            go.then_some(Ok(()))
        });
        waited.await.map_err(|halt| self.stop_for(halt))?
    }

    fn show_waiting(&self, since: Duration) {
        self.observer.progress(&|| {
            let (heard, wanted) = (self.machine.roster().census().heard, self.options.wanted.count());
            format!(
                "waiting: {heard} of {} heard after {}",
                units::plural(wanted as u64, "receiver"),
                units::duration(now() - since)
            )
        });
    }

    async fn blast(&mut self, blasted: &mut Blasted) -> Result<()> {
        self.machine.begin_blast(now());
        let (parameters, members) = (&self.options.parameters, self.machine.roster().members());
        let sample_gap = SAMPLE_GAP.max(SAMPLE_GAP_PER_RECEIVER * members.len() as u32) * parameters.qps.into();
        let sampler = || parameters.latency.then(|| Sampler::new(sample_gap, members.iter().map(|member| member.id)));
        let blast = |qp| Blast::new(self.run, parameters, qp, sampler()).steady(self.options.steady);
        blasted.blasts = (0..parameters.qps).map(blast).collect();
        let mut lines = IntervalLines::new(self);
        loop {
            let Some((link, _)) = &mut self.joined else { return Ok(()) };
            self.crew.start(
                std::mem::take(&mut blasted.blasts),
                std::mem::take(&mut link.data),
                &link.groups,
                &self.station.setup.cpus,
            )?;
            let watched = self.turn_until(|driver, until| {
                lines.show(driver, until);
                (driver.crew.is_done() || driver.machine.trouble().is_some()).then_some(())
            });
            let (watched, noticed_at) = (watched.await, now());
            let (blasts, qps, failure) = self.crew.stop();
            blasted.blasts = blasts;
            self.joined.iter_mut().zip([qps]).for_each(|((link, _), qps)| link.data = qps);
            match watched.and(failure.map_or(Ok(()), |error| Err(error.into()))) {
                Ok(()) => return Ok(()),
                Err(Halt::Stop(stop)) => return Err(stop),
                Err(Halt::Upset(mut upset)) => {
                    let began = blasted.began().unwrap_or(noticed_at);
                    let kind = upset.kind(self.station);
                    let recovered = self.recover(upset).await;
                    let length = recovered.is_ok().then(|| now() - noticed_at);
                    blasted.incidents.push(Incident { kind, start: noticed_at.saturating_sub(began), length });
                    recovered?;
                }
            }
        }
    }

    /// A timed run outlives any outage that ends in time; a counted one only a reset of its membership.
    async fn recover(&mut self, mut upset: Upset) -> Result<()> {
        let kind = upset.kind(self.station);
        if self.options.parameters.duration_us.is_none() && kind != IncidentKind::MembershipReset {
            return Err(self.stop_for(Halt::Upset(upset)));
        }
        self.observer.note(&format!("{kind}; joining again"));
        self.rejoin(self.options.max_silence()).await
    }

    /// `stopping` makes it brief: the run has already failed, and only what was measured is wanted.
    pub async fn collect(&mut self, stopping: bool, report: &Report) -> Result<()> {
        let started = now();
        let mut outcome = Ok(());
        let mut give_up_at = stopping.then_some(started + LAST_CALL);
        loop {
            let collected = self.turn_until(|driver, until| {
                let searching = driver.machine.phase() == Phase::Searching;
                if let Some(trouble) =
                    driver.machine.trouble().filter(|trouble| **trouble != Trouble::AllReceiversGone && outcome.is_ok())
                {
                    outcome = Err(results::explain(driver, trouble, report));
                }
                if searching && (outcome.is_err() || give_up_at.is_some()) {
                    driver.machine.begin_collecting(now());
                } else if searching {
                    driver.show_waiting(started);
                } else {
                    driver.observer.progress(&|| {
                        format!(
                            "collecting: {} to come",
                            units::plural(driver.machine.roster().census().owing as u64, "account")
                        )
                    });
                }
                *until = give_up_at.unwrap_or(Duration::MAX);
                (driver.machine.phase() == Phase::Collected || now() >= *until).then_some(())
            });
            let stop = match collected.await {
                Ok(()) => return outcome,
                Err(Halt::Upset(upset)) if give_up_at.is_none() => match self.recover(upset).await {
                    Ok(()) => continue,
                    Err(stop) => return outcome.and(Err(stop)),
                },
                Err(halt) => self.stop_for(halt),
            };
            outcome = outcome.and(Err(stop));
            if give_up_at.replace(now() + LAST_CALL).is_some() {
                return outcome;
            }
        }
    }

    /// Asks what must be asked while the receivers are still members, and must not be part of a measured time.
    pub async fn ask_fabric(&mut self, report: &mut Draft) -> Result<()> {
        let Some(route) = self.joined.as_ref().map(|(_, membership)| membership.first_route()) else { return Ok(()) };
        let described = self.sa.describe(route.gid());
        let (local, keys, trace) = (self.station.local.clone(), self.station.setup.keys.clone(), self.options.trace);
        let receivers: Vec<_> =
            self.machine.roster().members().iter().map(|member| member.identity.port.clone()).collect();
        let vacancies = self.machine.roster().vacancies();
        let unheard = (!vacancies.is_empty()).then(|| Unheard {
            mgid: route.gid(),
            mlid: route.lid(),
            heard: receivers.iter().map(|port| port.gid).collect(),
            missing: vacancies.into_iter().flatten().map(String::from).collect(),
        });
        let traced = async move {
            let trace_all = move || {
                let mut tracer = Tracer::open(&local, &keys)?;
                Ok(receivers
                    .into_iter()
                    .map(|receiver| tracer.trace(route.lid(), &receiver).map(|path| Path { receiver, path }))
                    .chain(unheard.iter().flat_map(|unheard| trace_unheard(&local, &keys, unheard)).map(Err))
                    .collect())
            };
            if trace { unblock(trace_all).await.unwrap_or_else(|finding| vec![Err(finding)]) } else { Vec::new() }
        };
        let (subnet_manager, paths) = match self.meanwhile(async { tokio::join!(described, traced) }).await {
            Ok(answers) => answers,
            Err(Halt::Stop(stop)) => return Err(stop),
            // The counts are in, and a port that fails now does not change them.
            Err(Halt::Upset(_)) => return Ok(()),
        };
        report.environment.iter_mut().for_each(|environment| environment.subnet_manager = subnet_manager.clone());
        for traced in paths {
            match traced {
                Ok(path) => {
                    report.findings.extend(tree::gap(&path.path, &path.receiver));
                    report.paths.push(path);
                }
                Err(finding) => report.findings.push(finding),
            }
        }
        Ok(())
    }
}

/// Progress and `--interval` during the blast.
struct IntervalLines {
    began: Duration,
    ticker: Option<Ticker>,
    previous: HashMap<ReceiverId, Progress>,
}

impl IntervalLines {
    fn new(driver: &Driver) -> Self {
        let began = now();
        let ticker = driver.station.setup.interval.map(|interval| Ticker::after(began, interval));
        let members = driver.machine.roster().members().iter();
        Self { began, ticker, previous: members.map(|member| (member.id, member.progress)).collect() }
    }

    fn show(&mut self, driver: &Driver, until: &mut Duration) {
        let sent = || driver.crew.sent() * u64::from(driver.options.parameters.groups);
        driver.observer.progress(&|| {
            format!("sending: {} in {}", units::plural(sent(), "message"), units::duration(now() - self.began))
        });
        let Some(ticker) = &mut self.ticker else { return };
        if ticker.is_due(now()) {
            let receivers = driver.machine.roster().members().iter().map(|member| {
                let previous = self.previous.insert(member.id, member.progress).unwrap_or(member.progress);
                IntervalReceiver::new(member.identity.port.clone(), previous, member.progress)
            });
            driver.observer.interval(&Interval::new(
                driver.run.to_string(),
                now() - self.began,
                Some(sent()),
                receivers.collect(),
            ));
        }
        *until = ticker.at;
    }
}
