//! Turns what a run left behind into its report.

use std::time::Duration;

use super::{driver::Driver, stages::Blasted};
use crate::{
    diagnosis::{Finding, peers, rate},
    measure::latency,
    model::Standing,
    protocol::{
        account::Account,
        roster::{Departure, Member},
        sender::{Phase, Trouble},
    },
    report::{Congestion, Delivery, Latency, Outage, Readiness, Receiver, ReceiverDetails, Report, Sent, micros},
    session::{Draft, Stop},
};

pub fn explain(driver: &Driver, trouble: &Trouble, report: &Report) -> Stop {
    Stop::from(match trouble {
        Trouble::GroupInUse { receiver, packets } => peers::group_in_use(receiver, *packets),
        Trouble::TooFewGroups { receiver, groups } => {
            peers::too_few_groups(receiver, *groups, driver.options.parameters.groups)
        }
        Trouble::NotReady | Trouble::AllReceiversGone => not_ready(driver, report),
    })
}

fn not_ready(driver: &Driver, report: &Report) -> Finding {
    let roster = driver.machine.roster();
    let present = roster.members().iter().filter(|member| member.is_present() && member.standing == Standing::Gated);
    if driver.machine.phase() == Phase::Proving {
        let unconfirmed = present.filter(|member| !member.confirmed).map(|member| &member.identity.port);
        return peers::proof_not_confirmed(&Vec::from_iter(unconfirmed), driver.options.parameters.size_bytes);
    }
    let heard = Vec::from_iter(present.map(|member| &member.identity.port));
    peers::receivers_not_heard(report, &heard, &roster.vacancies(), driver.options.timeout)
}

pub fn record(driver: &mut Driver, (asked_at, joined_at): (Duration, Duration), blasted: &Blasted, report: &mut Draft) {
    report.findings.append(&mut driver.findings);
    if let Some(group) = &mut report.group {
        let (sa, findings) = driver.sa.check(driver.station, joined_at, group);
        let waited_us = blasted.began().map(|began| micros(began.saturating_sub(joined_at)));
        report.readiness = Some(Readiness { join_us: micros(joined_at - asked_at), waited_us, sa });
        report.findings.extend(findings);
    }
    record_sent(driver, blasted, report);
    let roster = driver.machine.roster();
    for member in roster.members() {
        record_member(driver, member, joined_at, blasted, report);
    }
    let vacancies = roster.vacancies();
    if !vacancies.is_empty() && report.sent.is_some() && driver.options.allow_missing {
        report.findings.push(peers::receivers_missing(&report.report, &vacancies));
    }
    report.missing_receivers.extend(vacancies.into_iter().map(|name| name.unwrap_or("*").to_owned()));
}

fn record_sent(driver: &Driver, blasted: &Blasted, report: &mut Draft) {
    let Some(began) = blasted.began() else { return };
    let parameters = &driver.options.parameters;
    let ended = blasted.blasts.iter().filter_map(|blast| Some(blast.began?.saturating_add(blast.total().span))).max();
    let sent = Sent::new(parameters, &blasted.totals(), ended.unwrap_or(began) - began);
    report.findings.extend(rate::not_reached(parameters, &sent).filter(|_| blasted.incidents.is_empty()));
    report.sent = Some(sent);
}

fn record_member(driver: &Driver, member: &Member, joined_at: Duration, blasted: &Blasted, report: &mut Draft) {
    let (port, parameters) = (&member.identity.port, &driver.options.parameters);
    let streams = usize::from(member.identity.qps) * parameters.streams();
    let account =
        member.account.as_deref().and_then(Account::decode).filter(|account| account.streams.len() == streams);
    let details: ReceiverDetails =
        account.as_ref().and_then(|account| serde_json::from_str(&account.details).ok()).unwrap_or_default();
    let heard_us = Some(micros(member.first_heard.saturating_sub(joined_at)));
    report.receivers.push(Receiver {
        port: port.clone(),
        standing: member.standing,
        heard_us,
        environment: details.environment,
    });
    let Some(account) = account else {
        if member.standing == Standing::Gated && report.sent.is_some() {
            report.missing_receivers.push(port.host.clone());
            report.findings.push(departed(driver, member));
        }
        return;
    };
    let (ports, totals) = ((&driver.station.local.port, port), blasted.totals());
    report.deliveries.extend(
        account.streams.iter().map(|stream| Delivery::new(ports, member.standing, parameters, Some(&totals), stream)),
    );
    report.congestion.extend(details.snapshot.map(|snapshot| Congestion { port: port.clone(), snapshot }));
    let end = totals.0.iter().map(|total| total.span).max().unwrap_or_default();
    report.outages.extend(Outage::list(port, &account, &blasted.incidents, parameters.duration_us.is_some(), end));

    if parameters.latency {
        let (mut round_trips, mut samples, mut answered) = (latency::histogram(), 0, 0);
        for sampler in blasted.blasts.iter().filter_map(|blast| blast.sampler.as_ref()) {
            if let Some(echoes) = sampler.receivers.get(&member.id) {
                round_trips += &echoes.round_trips;
                (samples, answered) = (samples + sampler.sent, answered + echoes.answered);
            }
        }
        report.findings.extend(rate::echoes_missing(port, samples, answered));
        report.latency.push(Latency::new(port.clone(), samples, answered, &round_trips));
    }
}

fn departed(driver: &Driver, member: &Member) -> Finding {
    let (port, received) = (&member.identity.port, member.progress.received);
    match member.departure {
        Some(Departure::Silent) => peers::receiver_silent(port, driver.options.max_silence(), received),
        Some(Departure::Left) => peers::receiver_left(port, received),
        Some(Departure::NoAccount) | None => peers::account_missing(port, received),
    }
}
