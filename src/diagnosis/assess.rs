//! The assessment of what was delivered, for `send`, `recv` and `mesh`. Put the snapshots and the outages in the
//! report first.

use super::{Code, Finding, evidence, gates, outages};
use crate::report::{Delivery, Report, Role};

/// The gates on all deliveries to one receiver, and then the evidence for its loss. They need not be in the report.
pub fn receiver(report: &Report, deliveries: &[Delivery]) -> Vec<Finding> {
    let mut findings = gates::judge(deliveries, &report.gates.unwrap_or_default());
    // A mesh shows that as an empty cell, and has no --ready to mend it with.
    findings.retain(|finding| report.role != Role::Mesh || finding.code != Code::JoinToReadyUnmeasured);
    findings.extend(outages::hidden_loss(report, deliveries));
    let has_loss = findings.iter().any(|finding| matches!(finding.code, Code::MessagesLost | Code::LossAllowed));
    let Some(worst) = deliveries.iter().max_by_key(|delivery| delivery.lost).filter(|_| has_loss) else {
        return findings;
    };
    let [sender, receiver] = [&worst.sender, &worst.receiver].map(|port| (port, report.snapshot_of(port)));
    let ran_low = deliveries.iter().any(|delivery| delivery.queue_low_water == 0 && delivery.lost > Some(0));
    let outages = report.outages.iter().filter(|outage| outage.receiver == worst.receiver);
    let in_outages = outages.map(|outage| outage.lost).reduce(u64::saturating_add) == Delivery::lost(deliveries);
    let evidence = evidence::of_loss(sender, receiver, ran_low).into_iter();
    findings.extend(evidence.filter(|finding| !in_outages || finding.code != Code::LossUnexplained));
    findings
}

/// The run as a whole: its outages, and what its snapshots lack.
pub fn run(report: &Report) -> Vec<Finding> {
    let unread = report.congestion.iter().filter_map(|entry| evidence::unread(&entry.port, &entry.snapshot));
    // What one rank may not read, most others may not either.
    let most = if report.role == Role::Mesh { 1 } else { usize::MAX };
    report.outages.iter().map(outages::outlived).chain(unread.take(most)).collect()
}

/// Each receiver in the report's deliveries, and then the run.
pub fn all(report: &Report) -> Vec<Finding> {
    Delivery::by_receiver(&report.deliveries).flat_map(|rows| receiver(report, rows)).chain(run(report)).collect()
}
