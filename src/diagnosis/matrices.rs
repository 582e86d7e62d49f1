//! Fills a mesh's matrices one receiving rank at a time, so that only one account is decoded at once.

use std::{collections::HashSet, time::Duration};

use super::{
    Draft, Finding,
    accounts::{self, BlastRecord, HostDetails, Origin},
    assess, gates, mesh, mesh_faults, pace,
};
use crate::{
    model::{LimitedBy, Standing},
    protocol::{
        DETAILED_PAIRS,
        account::Account,
        leader::{
            Leader,
            roster::{Departure, Member},
            turns::Turns,
        },
        message::{Terms, Totals},
        prober,
    },
    report::{
        Cause, Delivery, SaStatus, Sent,
        mesh::{Mesh, Rank},
        micros,
    },
};

pub fn record(draft: &mut Draft, leader: &Leader, turns: &Turns) {
    let (plan, parameters) = (&leader.plan, &leader.plan.terms.parameters);
    let mut members = vec![None; plan.wanted.count()];
    for member in leader.roster.members().iter().filter(|member| member.standing == Standing::Gated) {
        members[member.identity.place.map_or(0, |place| place.rank().into())] = Some(member);
    }
    let details_of =
        |member: &Option<&Member>| Some(HostDetails::parse(Account::decode_details((*member)?.account.as_ref()?)?));
    let mut details: Vec<_> = members.iter().map(details_of).collect();
    let ranks = (0..).zip(members.iter().zip(&mut details)).map(|(rank, (member, details))| {
        member
            .zip(details.as_mut())
            .into_iter()
            .for_each(|(member, details)| add_details(draft, &plan.terms, rank, member, details));
        Rank {
            rank,
            port: member.map(|member| member.identity.port.clone()),
            link_rate_bits_per_s: details
                .as_ref()
                .and_then(|details| details.environment.as_ref()?.link_rate_bits_per_s),
            leaf_lid: details.as_ref().and_then(|details| details.leaf_lid),
        }
    });
    let ranks = ranks.collect();
    let origin = |(row, &rank): (usize, &u16)| {
        let member = members[usize::from(rank)]?;
        let blast = details[usize::from(rank)].as_ref().and_then(|details| details.blast.as_ref());
        // A blast that a signal ended has its totals only in the account.
        let totals = Some(member.totals.as_ref().or(blast.map(|blast| &blast.totals))?);
        let (port, nonce) = (&member.identity.port, member.identity.place?.nonce);
        Some((row, Origin { port, nonce, totals, blast, leads: rank == 0 }))
    };
    let origins: Vec<_> = turns.senders.iter().enumerate().filter_map(origin).collect();
    let mut matrices = blank(turns, ranks, prober::mesh_gap(turns.senders.len(), parameters.streams()));

    let (mut faulty, mut judged, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    for (rank, member) in members.iter().enumerate().filter_map(|(rank, member)| Some((rank, (*member)?))) {
        let Some((account, details)) = member.decode_account().zip(details[rank].as_ref()) else {
            draft.report.missing_receivers.push(member.identity.port.host.clone());
            absent.push(member);
            continue;
        };
        let others = || origins.iter().filter(|(row, _)| usize::from(turns.senders[*row]) != rank);
        let to = details.recipient(member.id, &member.identity.port, Standing::Gated);
        let earlier_outages = draft.report.outages.len();
        let column = accounts::read(draft, parameters, others().map(|(_, origin)| origin), to, account);
        // An outage that a rank saw has its own cause, and hits whichever sender has its turn.
        let seen = draft.report.outages[earlier_outages..].iter().filter(|outage| outage.cause <= Cause::QueueError);
        let lost = column.iter().filter_map(|pair| Delivery::lost(pair)).reduce(u64::saturating_add);
        let is_explained = lost > Some(0) && seen.map(|outage| outage.lost).reduce(u64::saturating_add) >= lost;
        let admits = |delivery: &Delivery| gates::admits(delivery, &plan.terms.gates);
        for (&(row, _), pair) in others().zip(&column) {
            matrices.expected[row] = Some(Delivery::sum(pair, |delivery| delivery.expected.unwrap_or(0)));
            matrices.lost[row][rank] = Delivery::lost(pair);
            matrices.join_to_ready_us[row][rank] = Delivery::slowest_ready(pair);
            let rate = Delivery::rate_per_qp(pair, |delivery| delivery.messages_per_s);
            matrices.messages_per_s[row][rank] = rate.map(|rate| rate.round() as u64);
            faulty.extend((!pair.iter().all(admits) && !is_explained).then_some((matrices.senders[row], rank as u32)));
        }
        let column = column.concat();
        let bracket = |row: &Delivery| Some(row.join_to_ready_us?.saturating_sub(row.join_to_ready_min_us?));
        matrices.probe_gap_us = column.iter().filter_map(bracket).fold(matrices.probe_gap_us, u64::max);
        keep_if_telling(&mut judged, assess::receiver(&draft.report, &column));
        let room = DETAILED_PAIRS - draft.report.deliveries.len();
        let wanted = |delivery: &Delivery| !matrices.deliveries_truncated || !admits(delivery);
        draft.report.deliveries.extend(column.into_iter().filter(wanted).take(room));
    }

    let totals = origins.iter().filter_map(|(_, origin)| origin.totals);
    let spans = totals.clone().map(|totals| totals.span());
    let span = if turns.all_at_once { spans.max() } else { spans.reduce(Duration::saturating_add) };
    draft.report.sent = span.map(|span| Sent::new(parameters, &Totals::sum(parameters.qps, totals), span));
    draft.findings.extend(slowest_rank(&matrices, &origins));
    let located = mesh_faults::locate(&mut matrices, &faulty, span.unwrap_or_default());
    draft.report.mesh = Some(matrices);
    let leading = absences(draft, leader, &members, &absent).chain(located).collect::<Vec<_>>();
    draft.findings.splice(0..0, leading);
    draft.findings.extend(judged.into_iter().flatten().chain(assess::run(&draft.report)));
}

fn blank(turns: &Turns, ranks: Vec<Rank>, probe_gap: Duration) -> Mesh {
    let matrix = vec![vec![None; ranks.len()]; turns.senders.len()];
    Mesh {
        all_at_once: turns.all_at_once,
        senders: turns.senders.iter().map(|&rank| rank.into()).collect(),
        never_heard: ranks.iter().filter(|rank| rank.port.is_none()).map(|rank| rank.rank).collect(),
        expected: vec![None; turns.senders.len()],
        lost: matrix.clone(),
        join_to_ready_us: matrix.clone(),
        probe_gap_us: micros(probe_gap),
        messages_per_s: matrix,
        deliveries_truncated: turns.senders.len() * ranks.len() * turns.deliveries_per_pair > DETAILED_PAIRS,
        suspects: Vec::new(),
        ranks,
    }
}

fn add_details(draft: &mut Draft, terms: &Terms, rank: u32, member: &Member, details: &mut HostDetails) {
    let port = &member.identity.port;
    details.add_to(draft, details.recipient(member.id, port, Standing::Gated), None);
    if let Some(readiness) = draft.report.readiness.as_mut().filter(|_| rank > 0) {
        match details.sa.unwrap_or(SaStatus::Unavailable) {
            SaStatus::Confirmed => readiness.sa.confirmed_ports.push(port.gid),
            status => readiness.sa.status = status,
        }
    }
    details.findings.extend(details.blast.iter().flat_map(|blast| pace::judge(terms, &blast.totals)));
    mesh::merge(&mut draft.findings, &port.host, std::mem::take(&mut details.findings));
}

/// The rank that held up the senders longest.
fn slowest_rank(mesh: &Mesh, origins: &[(usize, Origin)]) -> Option<Finding> {
    let blasts = || origins.iter().filter_map(|(_, origin)| origin.blast);
    let mut waits = vec![Duration::ZERO; mesh.ranks.len()];
    for blast in blasts().filter(|blast| blast.totals.pace.limited_by == LimitedBy::Receiver) {
        let wait = waits.get_mut(blast.slowest? as usize)?;
        *wait = wait.saturating_add(blast.totals.pace.waited);
    }
    let rank = (0..waits.len()).max_by_key(|&rank| waits[rank]).filter(|&rank| !waits[rank].is_zero())?;
    let port = mesh.ranks[rank].port.as_ref()?;
    let sum = |time: fn(&BlastRecord) -> Duration| blasts().map(time).fold(Duration::ZERO, Duration::saturating_add);
    Some(pace::slow_receiver(port, sum(|blast| blast.totals.pace.waited), sum(|blast| blast.span)))
}

/// Only a few receivers get findings of their own, but one that fails is always among them.
fn keep_if_telling(judged: &mut Vec<Vec<Finding>>, findings: Vec<Finding>) {
    let fails = |findings: &Vec<Finding>| findings.iter().any(Finding::is_error);
    if !findings.is_empty() && (judged.len() < mesh::MOST_LISTED || fails(&findings) && !judged.iter().any(fails)) {
        judged.push(findings);
    }
}

/// Ranks that never came, that went away, or that share a port.
fn absences(
    draft: &Draft,
    leader: &Leader,
    members: &[Option<&Member>],
    absent: &[&Member],
) -> impl Iterator<Item = Finding> + use<> {
    let is_rank = |member: &Member, rank| member.identity.place.is_some_and(|place| place.rank() == rank);
    let came_later = |rank| leader.roster.members().iter().any(|member| is_rank(member, rank));
    let heard = || members.iter().flatten();
    let hosts = |unreachable: bool| {
        let chosen = absent.iter().filter(|member| (member.departure == Some(Departure::NoUnicast)) == unreachable);
        Vec::from_iter(chosen.map(|member| member.identity.port.host.clone()))
    };
    let ports: HashSet<_> = heard().map(|member| member.identity.port_key).collect();
    let findings = [
        mesh::ranks_not_heard(&draft.report, came_later, leader.plan.timeout),
        mesh::ranks_unreachable(&hosts(true)),
        mesh::ranks_silent(&hosts(false)),
        mesh::shared_ports(heard().count(), ports.len(), leader.plan.local_port_key.is_none()),
    ];
    findings.into_iter().flatten()
}
