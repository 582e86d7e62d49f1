//! Ranks of a mesh that are missing, or that disagree.

use std::time::Duration;

use super::{Code, Finding, peers::settings_to_compare};
use crate::{
    model::Port,
    report::{
        Report,
        units::{duration, names, plural},
    },
};

/// Receivers that get findings of their own, and findings that are taken from one rank. The matrices hold the rest.
pub const MOST_LISTED: usize = 32;

pub fn rank_0_not_heard(report: &Report, waited: Duration) -> Finding {
    let advice = format!("Read its messages, or raise --timeout. {}", settings_to_compare(report));
    Code::Rank0NotHeard.finding(format!("rank 0 was not heard in {}", duration(waited)), advice)
}

pub fn rank_0_silent() -> Finding {
    let advice = "Its process was killed, or a link between here and there went down. If it lives, it has the report.";
    Code::Rank0Silent.finding("rank 0 fell silent", advice)
}

pub fn rank_conflict(rank: u16) -> Finding {
    let advice = "If two jobs run at once under a launcher that names no job, give each its own --session.";
    Code::RankConflict.finding(format!("two processes claim to be rank {rank}"), advice)
}

pub fn ranks_disagree(rank: u16, port: &Port) -> Finding {
    let advice = "Give every rank the same --ranks, --senders, --all-at-once, and the same flags for the blast.";
    Code::RanksDisagree.finding(format!("rank {rank} ({port}) was started with other flags than rank 0"), advice)
}

/// For the report's `mesh.never_heard`.
pub fn ranks_not_heard(report: &Report, came_later: impl Fn(u16) -> bool, waited: Duration) -> Option<Finding> {
    let mesh = report.mesh.as_ref().filter(|mesh| !mesh.never_heard.is_empty())?;
    let name = |&rank: &u32| format!("{rank}{}", if came_later(rank as u16) { " (came later)" } else { "" });
    let share = format!("{} of {}", mesh.never_heard.len(), plural(mesh.ranks.len() as u64, "rank"));
    let message =
        format!("{share} did not answer in {}: {}", duration(waited), names(mesh.never_heard.iter().map(name)));
    let advice = format!("A rank that cannot join says why on its standard error. {}", settings_to_compare(report));
    Some(Code::RanksNotHeard.finding(message, advice))
}

pub fn ranks_silent(hosts: &[String]) -> Option<Finding> {
    let message = format!("{} gave no account: {}", plural(hosts.len() as u64, "rank"), names(hosts));
    let advice = "Each was killed, met an error or lost its link. Read the launcher's messages.";
    (!hosts.is_empty()).then(|| Code::RanksSilent.finding(message, advice))
}

pub fn ranks_unreachable(hosts: &[String]) -> Option<Finding> {
    let message = format!("{} answered, but unicast from rank 0 does not get there", names(hosts));
    let advice = "Look for a filter or a missing route on the way from rank 0's host, such as one for UDP port 4791.";
    (!hosts.is_empty()).then(|| Code::RanksUnreachable.finding(message, advice))
}

/// For the ranks that were heard, and their distinct physical ports.
pub fn shared_ports(ranks: usize, ports: usize, allow_local: bool) -> Option<Finding> {
    let shared = plural(ports as u64, "port");
    let message = format!("{ranks} ranks share {shared}, and a pair on one port proves nothing about the fabric");
    let advice = "Start one rank on each host: `srun --ntasks-per-node 1`, or `mpirun --map-by ppr:1:node`.";
    let finding = Code::RanksSharePorts.finding(message, advice);
    (ports < ranks).then(|| if ports == 1 && !allow_local { finding.fatal() } else { finding })
}

/// Adds another rank's findings to rank 0's, each code and severity once: what one host has to say, most others have
/// too.
pub fn merge(findings: &mut Vec<Finding>, host: &str, theirs: Vec<Finding>) {
    for finding in theirs.into_iter().take(MOST_LISTED) {
        if findings.iter().all(|known| (known.code, known.severity) != (finding.code, finding.severity)) {
            findings.push(Finding { message: format!("on {host}: {}", finding.message), ..finding });
        }
    }
}
