//! Outages that a run outlived, and those that ended it.

use std::{collections::HashSet, time::Duration};

use super::{Code, Finding};
use crate::{
    model::{LinkLayer, Standing},
    report::{Cause, Delivery, Outage, Report, units},
};

const CHECK_CABLE: &str = "Check its cable, and its switch port's log.";
const READ_SM_LOG: &str =
    "Read the subnet manager's log: a restart, a failover or a change of LID or partition does this.";

pub fn outlived(outage: &Outage) -> Finding {
    let (what, advice) = match outage.cause {
        Cause::SenderPortDown => ("the sender's port went down", CHECK_CABLE),
        Cause::ReceiverPortDown => ("the receiver's port went down", CHECK_CABLE),
        Cause::MembershipReset => ("the membership was reset and had to be joined again", READ_SM_LOG),
        Cause::QueueError => ("a queue pair failed and was made again", "Read the kernel's log with `dmesg`."),
        Cause::GroupNotForwarded if outage.receiver.link_layer == LinkLayer::Ethernet => (
            "the group stopped while unicast went on, most likely because a snooping switch let the membership expire \
             for want of an IGMP querier",
            "Enable an IGMP querier on this VLAN. Without one, hosts report a group only when they join it.",
        ),
        Cause::GroupNotForwarded => (
            "the group stopped while unicast went on",
            "Run with --trace to find the switch that does not forward, and read the subnet manager's log.",
        ),
        Cause::PathDown => ("unicast stopped too", "Look for a link or a switch that went down between the two hosts."),
        Cause::Unknown => ("neither end saw a cause", "Compare the time with the switches' logs."),
    };
    let [length, start] = [outage.length_us, outage.start_us].map(|micros| units::time(micros as f64));
    let (receiver, lost) = (&outage.receiver, units::count(outage.lost));
    let code = if outage.cause == Cause::GroupNotForwarded { Code::GroupNotForwarded } else { Code::Outage };
    code.finding(format!("{receiver} had an outage of {length}, {start} in, and lost {lost}: {what}"), advice)
}

/// An unpaced blast stands still during its sender's outage, and during a receiver's if it waits for credits. So few
/// messages are lost however long that takes, and the time counts against `--max-loss` in their place.
pub fn hidden_loss(report: &Report, deliveries: &[Delivery]) -> Option<Finding> {
    let (parameters, limit) =
        (report.parameters.as_ref().filter(|run| run.rate_per_s.is_none())?, report.gates?.max_loss);
    let receiver = &deliveries.first().filter(|first| first.standing == Standing::Gated)?.receiver;
    let stood_still = |outage: &&Outage| {
        outage.receiver == *receiver && (parameters.waits_for_receivers() || outage.cause == Cause::SenderPortDown)
    };
    let out_us =
        report.outages.iter().filter(stood_still).map(|outage| outage.length_us).reduce(u64::saturating_add)?;
    let senders = deliveries.iter().map(|delivery| delivery.sender.gid).collect::<HashSet<_>>().len();
    let share = (out_us as f64 / (parameters.duration_us? as f64 * senders as f64)).min(0.999);
    let (lost, expected) = (Delivery::lost(deliveries)?, Delivery::sum(deliveries, |row| row.expected.unwrap_or(0)));
    let unsent = (expected as f64 * share / (1.0 - share)) as u64;
    let message = format!("the blast to {receiver} stood still in outages for {:.1}% of --duration", 100.0 * share);
    let advice =
        "What it would have sent meanwhile counts against --max-loss. The finding on each outage has its cause.";
    (!limit.allows(lost.saturating_add(unsent), expected.saturating_add(unsent)))
        .then(|| Code::MessagesUnsent.finding(message, advice).fatal())
}

pub fn membership_lost() -> Finding {
    Code::MembershipLost.finding("the subnet manager reset the membership", READ_SM_LOG)
}

/// `failure` is why the last try to join again failed.
pub fn too_long(patience: Duration, failure: Finding) -> Finding {
    let message = format!("an outage lasted longer than {}: {}", units::duration(patience), failure.message);
    let advice = format!("{} --max-outage on the sender allows longer outages.", failure.advice);
    Finding { message, advice, ..failure }
}
