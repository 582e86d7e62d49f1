//! What a trace of the group through the switches shows, or why none could be made.

use std::{fmt::Display, io};

use super::{Code, Finding, sa::SaError};
use crate::model::{Gid, path::MulticastPath};

/// Names the first switch that does not forward to a receiver, if there is one.
pub fn gap(path: &MulticastPath, receiver: impl Display) -> Option<Finding> {
    let (gap, mlid) = (path.first_gap()?, path.mlid.0);
    let message =
        format!("{} does not forward MLID {mlid:#06x} from port {} towards {receiver}", gap.switch, gap.in_port);
    let advice = "The subnet manager has not programmed it: it may be in a sweep, or the receiver is no member. \
        See its log, and the switch's table with";
    Some(Code::SwitchNotForwarding.finding(message, format!("{advice} `ibroute -M {}`.", gap.switch.lid)))
}

/// The path to a member that did not answer.
pub fn to_unheard(path: &MulticastPath, member: &str) -> Finding {
    let message = format!("every switch forwards the group to {member}, which is a member and did not answer");
    let advice = "Check that it runs `mcast-probe recv` with the same --session, and that unicast from there arrives.";
    gap(path, member).unwrap_or(Code::GroupForwarded.finding(message, advice))
}

pub fn target_unknown(who: &str) -> Finding {
    let advice = "Name the host with --expect as its node description has it (`ibhosts`), or give --sa-key.";
    Code::TraceTargetUnknown.finding(format!("the path to {who} cannot be traced, since its port is not known"), advice)
}

pub fn not_member(who: &str, mgid: Gid) -> Finding {
    let advice = "Start `mcast-probe recv` there, and compare the MGID that it joins with this one.";
    Code::ReceiverNotMember.finding(format!("the SA does not list {who} in {mgid}"), advice)
}

pub fn not_infiniband() -> Finding {
    let message = "Ethernet switches cannot be asked for their multicast tables from here";
    Code::TraceNotApplicable.finding(message, "Look at the IGMP snooping table on each switch.")
}

pub fn no_umad(error: io::Error) -> Finding {
    let message = format!("the switches cannot be asked, since the port's umad device does not open: {error}");
    Code::SmpUnavailable.finding(message, SaError::from_io(error).finding().advice)
}

pub fn no_route(reason: &str) -> Finding {
    let advice = "Check the links with `iblinkinfo`, and that the subnet manager has finished its sweep.";
    Code::TraceNoRoute.finding(format!("the path cannot be traced: {reason}"), advice)
}

pub fn smp_forbidden() -> Finding {
    let message = "this port may not send subnet management packets (SMPs), so the switches cannot be asked";
    let advice = "Virtual functions and the data ports of multi-plane adapters cannot. Trace from a physical port.";
    Code::SmpUnavailable.finding(message, advice)
}

pub fn smp_unanswered(route: &[u8], error: impl Display) -> Finding {
    let route = Vec::from_iter(route.iter().map(u8::to_string)).join(",");
    let message = format!("the node at directed route 0,{route} could not be read by SMP: {error}");
    let advice = "If the fabric has an M_Key, give it with --key-file or --m-key: a node ignores a wrong one. An SMP \
        firewall or a link that is down looks the same.";
    Code::SmpUnanswered.finding(message, advice)
}
