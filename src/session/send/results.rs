//! Turns what a run left behind into its report.

use std::time::Duration;

use super::{driver::Driver, stages::Blasted};
use crate::{
    measure::{latency, rate_search::SHORTFALL},
    model::{Finding, Port, Standing},
    protocol::{
        account::Account,
        roster::{Departure, Member},
        sender::{Phase, Trouble},
    },
    report::{
        Congestion, Delivery, Latency, Outage, Readiness, Receiver, ReceiverDetails, Report, Sent, micros,
        units::{self, names},
    },
    session::{Stop, comparison, seconds},
};

pub const GROUP_IN_USE: &str = "group_in_use";

pub fn group_in_use(receiver: &Port, packets: u64) -> Stop {
    Finding::error(
        GROUP_IN_USE,
        format!("{receiver} is hearing another program in this group ({})", units::plural(packets, "packet")),
        "It may be someone's live feed. Choose another group with -m, or blast regardless with --share-group.",
    )
    .into()
}

pub fn explain(driver: &Driver, trouble: &Trouble, report: &Report) -> Stop {
    match trouble {
        Trouble::GroupInUse { receiver, packets } => group_in_use(receiver, *packets),
        Trouble::TooFewGroups { receiver, groups } => Finding::error(
            "too_few_groups",
            format!(
                "{receiver} has joined {}, and this run uses {}",
                units::plural((*groups).into(), "group"),
                driver.options.parameters.groups
            ),
            "Give recv the same --groups.",
        )
        .into(),
        Trouble::NotReady | Trouble::AllReceiversGone => Stop::NotReady(not_ready(driver, report)),
    }
}

fn not_ready(driver: &Driver, report: &Report) -> Finding {
    let (roster, waited) = (driver.machine.roster(), seconds(driver.options.timeout));
    let present = || roster.members().iter().filter(|member| member.is_present() && member.standing == Standing::Gated);
    if driver.machine.phase() == Phase::Proving {
        let deaf = names(
            present().filter(|member| !member.confirmed).map(|member| member.identity.port.to_string()).collect(),
        );
        return Finding::error(
            "proof_not_confirmed",
            format!(
                "{deaf} answered, but never confirmed a probe of {} bytes from every QP to every group",
                driver.options.parameters.size_bytes
            ),
            "If a smaller --size works, a port on the way has a smaller MTU. Otherwise unicast from here to there is blocked.",
        );
    }
    let heard = names(present().map(|member| member.identity.port.to_string()).collect());
    let unheard = names(roster.vacancies().into_iter().flatten().map(String::from).collect());
    let wanted = units::plural(driver.options.wanted.count() as u64, "receiver");
    let mut message = match present().count() {
        0 => format!("no receiver answered in {waited}"),
        count => format!("only {count} of {wanted} answered in {waited}: {heard}"),
    };
    if !unheard.is_empty() {
        message += &format!("; not heard: {unheard}");
    }
    let advice = format!("Start `mcast-probe recv` on each other host, or raise --timeout. {}", comparison(report));
    Finding::error("receivers_not_heard", message, advice)
}

pub fn record(
    driver: &mut Driver,
    (asked_at, joined_at): (Duration, Duration),
    blasted: &Blasted,
    report: &mut Report,
) {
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
        let named = names(vacancies.iter().flatten().map(|name| name.to_string()).collect());
        let count = units::plural(vacancies.len() as u64, "wanted receiver");
        let message = format!("{count} never became ready{}{named}", if named.is_empty() { "" } else { ": " });
        report.findings.push(Finding::error("receivers_missing", message, comparison(report)));
    }
    report.missing_receivers.extend(vacancies.into_iter().map(|name| name.unwrap_or("*").to_owned()));
}

fn record_sent(driver: &Driver, blasted: &Blasted, report: &mut Report) {
    let Some(began) = blasted.began() else { return };
    let parameters = &driver.options.parameters;
    let ended = blasted.blasts.iter().filter_map(|blast| Some(blast.began?.saturating_add(blast.total().span))).max();
    let sent = Sent::new(parameters, &blasted.totals(), ended.unwrap_or(began) - began);
    if let (Some(asked), Some(reached)) =
        (parameters.rate_per_s.map(|rate| rate * parameters.streams() as f64), sent.messages_per_s)
        && reached < asked * SHORTFALL
        && blasted.incidents.is_empty()
    {
        let message = format!(
            "the sender reached {} of the {} that --rate asks",
            units::message_rate(reached),
            units::message_rate(asked)
        );
        let advice = "Its port, the group's rate or its CPU is the limit. --qps spreads the work over more threads.";
        report.findings.push(Finding::warning("rate_not_reached", message, advice));
    }
    report.sent = Some(sent);
}

fn record_member(driver: &Driver, member: &Member, joined_at: Duration, blasted: &Blasted, report: &mut Report) {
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
        if answered < samples || samples == 0 {
            let message = format!(
                "{port} echoed {} of {}; the percentiles cover only those",
                units::count(answered),
                units::plural(samples, "sample")
            );
            report.findings.push(Finding::warning("echoes_missing", message, "Lower --rate until nothing is lost."));
        }
        report.latency.push(Latency::new(port.clone(), samples, answered, &round_trips));
    }
}

fn departed(driver: &Driver, member: &Member) -> Finding {
    let (port, received) = (&member.identity.port, units::plural(member.progress.received, "message"));
    let (code, what, advice) = match member.departure {
        Some(Departure::Silent) => (
            "receiver_silent",
            format!("was silent for {}", seconds(driver.options.max_silence())),
            "Its process was killed, or its link went down. Read its own report. A --duration run waits for --max-outage.",
        ),
        Some(Departure::Left) => {
            ("receiver_left", "left the run".into(), "It was stopped or met an error. Read its own report.")
        }
        Some(Departure::NoAccount) | None => (
            "account_missing",
            "did not give its account in time".into(),
            "Its own report has the counts. If this recurs, check that packets of 1 KiB pass from there to here.",
        ),
    };
    Finding::error(code, format!("{port} {what}; it had last reported {received}"), advice)
}
