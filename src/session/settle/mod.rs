//! `settle`: an ordinary run finds the receivers, and in place of a blast makes trial after trial with them.

mod switch_watch;
mod trial;

use std::time::Duration;

use switch_watch::SwitchWatch;
use trial::Bench;

use super::{
    Draft, Observer, Result, conclude,
    interrupt::Interrupt,
    send::{self, driver::Driver, results},
    station::Station,
    unblock,
};
use crate::{
    datapath::now,
    diagnosis::settle,
    fabric::membership::Sa,
    model::{GroupName, JoinOrder, Lid, LinkLayer, Standing},
    protocol::{
        message::{Sequel, Total, Totals},
        sender::Trouble,
    },
    report::{
        Report, Role, SaStatus,
        settle::{Settle, Trial},
        units,
    },
};

#[derive(Clone, Debug)]
pub struct Options {
    pub trials: u32,
    pub order: JoinOrder,
    /// The pause between trials.
    pub gap: Duration,
    pub trial_timeout: Duration,
    /// Taken in turn from a random one, so that two users of one range seldom meet.
    pub groups: Vec<GroupName>,
    pub send_only: bool,
    pub watch_switches: bool,
}

/// `meeting` is the run in which the sender finds its receivers.
pub async fn run(
    mut station: Station,
    meeting: &send::Options,
    options: &Options,
    mut interrupt: Interrupt,
    observer: &dyn Observer,
) -> anyhow::Result<Report> {
    let mut report = Draft::new(Role::Settle);
    station.describe_in(&mut report);
    report.gates = Some(meeting.gates);
    let mut driver =
        match send::open(&mut station, &mut interrupt, observer, fastrand::u32(..), meeting, &mut report).await {
            Ok(driver) => driver,
            Err(stop) => return conclude(&mut report, Err(stop)).map(|()| report.report),
        };
    let join = driver.join_times();
    let mut outcome = driver.await_readiness(join.1, &report).await;
    if outcome.is_ok() {
        driver.machine.begin_blast(now());
        outcome = make_trials(&mut driver, options, &mut report).await;
    }
    if outcome.is_ok() {
        // The receivers' accounts are empty, but closing them ends their runs in good order.
        driver.machine.end_blast(now(), Totals(vec![Total::default()]));
        outcome = driver.collect(false, &report).await.and(driver.ask_fabric(&mut report).await);
    }
    results::record(&mut driver, join, &Default::default(), &mut report);
    report.deliveries.clear();
    report.findings.extend(report.report.settle.iter().flat_map(|trials| settle::judge(trials, &meeting.gates)));
    conclude(&mut report, outcome)?;
    driver.finish(&report, Sequel::None).await;
    Ok(report.report)
}

async fn make_trials(driver: &mut Driver<'_>, options: &Options, report: &mut Report) -> Result<()> {
    let bench = prepare(driver, options).await?;
    let mut groups = options.groups.iter().copied().cycle().skip(fastrand::usize(..options.groups.len()));
    let mut trials = Vec::<Trial>::new();
    let mut make_all = async || {
        for number in 0..options.trials {
            let resume_at = now() + if number == 0 { Duration::ZERO } else { options.gap };
            let rested = driver.turn_until(|driver, until| {
                let last = trials
                    .last()
                    .map(|trial| trial.first_delivery_us.map_or("never".into(), |time| units::time(time as f64)));
                driver.observer.progress(&|| {
                    format!(
                        "trial {} of {}; the last delivered after: {}",
                        number + 1,
                        options.trials,
                        last.as_deref().unwrap_or("-")
                    )
                });
                *until = resume_at;
                (now() >= resume_at).then_some(())
            });
            rested.await.map_err(|halt| driver.stop_for(halt))?;
            let group = fresh_group(driver, &bench, groups.by_ref().take(options.groups.len())).await?;
            trials.push(trial::run(driver, &bench, number, group).await?);
        }
        Ok(())
    };
    let outcome = make_all().await;
    report.settle = Some(Settle::new(options.order, options.trial_timeout, trials, bench.asks_sa));
    outcome
}

async fn prepare<'a>(driver: &mut Driver<'_>, options: &'a Options) -> Result<Bench<'a>> {
    let gated = driver.machine.roster().members().iter().filter(|member| member.standing == Standing::Gated);
    let receivers: Vec<_> = gated.map(|member| (member.id, member.identity.port.clone())).collect();
    if options.order == JoinOrder::Traffic && receivers.len() == 1 {
        driver.findings.push(settle::traffic_without_tree());
    }
    if driver.station.local.port.link_layer == LinkLayer::Ethernet {
        driver.findings.push(settle::no_sa_phase());
    }
    let mlid = driver.joined.as_ref().map_or(Lid(0), |(_, membership)| membership.first_route().lid());
    let switches = if options.watch_switches {
        let ports = receivers.iter().map(|(_, port)| port.clone()).collect();
        let opened = SwitchWatch::open(driver.station.clone(), mlid, ports);
        driver.meanwhile(opened).await.map_err(|halt| driver.stop_for(halt))?
    } else {
        Err(settle::switches_not_watched())
    };
    let switches = switches.map_err(|finding| driver.findings.push(finding)).ok();
    Ok(Bench { options, receivers, asks_sa: driver.sa.status() == SaStatus::Confirmed, switches })
}

/// The first candidate that the SA does not know. One that exists is not fresh, and may be someone's live feed.
async fn fresh_group(
    driver: &mut Driver<'_>,
    bench: &Bench<'_>,
    candidates: impl Iterator<Item = GroupName>,
) -> Result<GroupName> {
    for group in candidates {
        let meeting = driver.joined.as_ref().map(|(_, membership)| membership.first_route().gid());
        let mgid = meeting.and_then(|meeting| group.mgid_beside(meeting)).filter(|_| bench.asks_sa);
        let Some(mgid) = mgid else { return Ok(group) };
        let station = driver.station.clone();
        let known = unblock(move || Sa::open(&station.local, &station.setup.keys)?.group(mgid));
        if !matches!(driver.meanwhile(known).await.map_err(|halt| driver.stop_for(halt))?, Ok(Some(_))) {
            return Ok(group);
        }
    }
    Err(settle::no_fresh_group().into())
}

/// Stops the trials when a receiver has gone, or hears another program.
fn check_receivers(driver: &Driver, count: usize) -> Result<()> {
    if let Some(trouble @ Trouble::GroupInUse { .. }) = driver.machine.trouble() {
        return Err(results::explain(driver, trouble, &Report::new(Role::Settle)));
    }
    if driver.machine.roster().census().heard == count {
        return Ok(());
    }
    let gone = driver
        .machine
        .roster()
        .members()
        .iter()
        .find(|member| member.standing == Standing::Gated && !member.is_present());
    Err(settle::receiver_gone(gone.map(|member| &member.identity.port)).into())
}
