//! A leader's report, from the accounts that it has collected.

use super::{
    Draft, Finding, Required,
    accounts::{self, BlastRecord, HostDetails, Origin},
    assess, matrices, mesh, pace, peers, settle, sharing,
};
use crate::{
    model::{LimitedBy, Standing},
    protocol::{
        account::Account,
        leader::{
            Leader, Schedule, Shortfall, Trouble,
            roster::{Departure, Member},
        },
    },
    report::{Delivery, SaStatus, Sent, micros},
};

/// The draft has the leader's port, group and join. `own` is its blast, if it made one.
pub fn record(draft: &mut Draft, leader: &Leader, own: Option<BlastRecord>, required: Required) {
    draft.report.run_id = Some(leader.plan.run.to_string());
    let began = match &leader.schedule {
        Schedule::Turns(turns) => {
            if leader.began.is_some() {
                matrices::record(draft, leader, turns);
            }
            leader.began
        }
        Schedule::Blast | Schedule::Trials(_) => {
            record_receivers(draft, leader, own.as_ref());
            own.map(|own| own.began)
        }
    };
    let mut sa = SaStatus::Unavailable;
    if let Some(readiness) = &mut draft.report.readiness {
        readiness.waited_us = began.map(|began| micros(began.saturating_sub(leader.plan.joined_at)));
        sa = readiness.sa.status;
    }
    if let Some(trouble) = &leader.trouble {
        let cause = explain(draft, leader, trouble, sa);
        draft.findings.splice(0..0, cause);
    } else if began.is_some() {
        let report = &draft.report;
        let measured = report.receivers.iter().map(|receiver| &receiver.port);
        let ports = report.port.iter().chain(measured.filter(|port| !report.missing_receivers.contains(&port.host)));
        let unmet = required.check_sa(sa).and(required.check_congestion(report, ports));
        draft.findings.extend(unmet.err());
    }
}

fn explain(draft: &Draft, leader: &Leader, trouble: &Trouble, sa: SaStatus) -> Option<Finding> {
    let gated = leader.roster.members().iter().filter(|member| member.is_gated());
    let (plan, parameters) = (&leader.plan, &leader.plan.terms.parameters);
    Some(match trouble {
        Trouble::NotHeard => {
            let heard = Vec::from_iter(gated.map(|member| &member.identity.port));
            peers::receivers_not_heard(&draft.report, &heard, &leader.roster.vacancies(), plan.timeout)
        }
        Trouble::NotProved => {
            let unproved = Vec::from_iter(gated.filter(|member| !member.done).map(|member| &member.identity.port));
            peers::proof_not_confirmed(&unproved, parameters.size_bytes)
        }
        Trouble::SaRequired => {
            // It may have listed the ports after the leader gave up.
            let sa = if sa == SaStatus::Confirmed { SaStatus::Unavailable } else { sa };
            Required { sa: true, ..Required::default() }.check_sa(sa).err()?
        }
        Trouble::GroupInUse { receiver, packets } => sharing::group_in_use(receiver, *packets),
        Trouble::OtherMembers(members) => sharing::other_members(members),
        Trouble::TooFewGroups { receiver, groups } => peers::too_few_groups(receiver, *groups, parameters.groups),
        Trouble::RankClaimedTwice(rank) => mesh::rank_conflict(*rank),
        Trouble::OtherFlags { rank, port } => mesh::ranks_disagree(*rank, port),
        Trouble::GoneInTrials(port) => settle::receiver_gone(port),
    })
}

fn record_receivers(draft: &mut Draft, leader: &Leader, own: Option<&BlastRecord>) {
    let (plan, parameters) = (&leader.plan, &leader.plan.terms.parameters);
    let port = draft.report.port.clone().unwrap_or_else(|| plan.terms.leader.clone());
    let origin = own.map(|own| Origin {
        port: &port,
        nonce: plan.run.nonce,
        totals: Some(&own.totals),
        blast: Some(own),
        leads: true,
    });
    if let Some(own) = own {
        draft.findings.extend(pace::judge(&plan.terms, &own.totals));
        draft.report.sent = Some(Sent::new(parameters, &own.totals, own.span));
    }
    for member in leader.roster.followers() {
        let (account, heard_us) = (member.decode_account(), micros(member.first_heard.saturating_sub(plan.joined_at)));
        let details = HostDetails::parse(account.as_ref().map_or("", |account: &Account| &account.details));
        let to = details.recipient(member.id, &member.identity.port, member.standing);
        details.add_to(draft, to, Some(heard_us));
        if let Some(account) = account {
            let deliveries = accounts::read(draft, parameters, origin.iter(), to, account).concat();
            let held_up =
                own.filter(|own| own.totals.pace.limited_by == LimitedBy::Receiver && own.slowest == Some(to.id));
            draft.findings.extend(held_up.map(|own| pace::slow_receiver(to.port, own.totals.pace.waited, own.span)));
            draft.report.deliveries.extend(deliveries);
        } else if member.standing == Standing::Gated && leader.began.is_some() {
            draft.report.missing_receivers.push(to.port.host.clone());
            draft.findings.push(departed(leader, member));
        }
    }
    let is_clean = Delivery::lost(&draft.report.deliveries) == Some(0) && draft.report.missing_receivers.is_empty();
    let unexplained =
        own.filter(|own| own.totals.pace.limited_by == LimitedBy::Receiver && own.slowest.is_none() && is_clean);
    draft.findings.extend(unexplained.map(|own| pace::credits_lost(own.totals.pace.waited)));
    let vacancies = leader.roster.vacancies();
    if !vacancies.is_empty() && leader.began.is_some() && plan.shortfall != Shortfall::GiveUp {
        draft.findings.push(peers::receivers_missing(&draft.report, &vacancies));
    }
    draft.report.missing_receivers.extend(vacancies.into_iter().map(|name| name.unwrap_or("*").to_owned()));
    draft.findings.extend(assess::all(&draft.report));
}

fn departed(leader: &Leader, member: &Member) -> Finding {
    let (port, received) = (&member.identity.port, member.progress.received);
    match member.departure {
        Some(Departure::Silent) => peers::receiver_silent(port, leader.plan.terms.max_silence, received),
        Some(Departure::Left) => peers::receiver_left(port, received),
        Some(Departure::NoAccount | Departure::NoUnicast) | None => peers::account_missing(port, received),
    }
}
