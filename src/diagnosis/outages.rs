//! Outages that a run outlived, and those that ended it.

use std::time::Duration;

use super::{Code, Finding};
use crate::{
    model::LinkLayer,
    report::{Cause, Outage, units},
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

pub fn membership_lost() -> Finding {
    Code::MembershipLost.finding("the subnet manager reset the membership", READ_SM_LOG)
}

/// `failure` is why the last try to join again failed.
pub fn too_long(patience: Duration, failure: Finding) -> Finding {
    let message = format!("an outage lasted longer than {}: {}", units::duration(patience), failure.message);
    let advice = format!("{} --max-outage on the sender allows longer outages.", failure.advice);
    Finding { message, advice, ..failure }
}
