//! What the mckey mode finds, in terms of mckey's own flags.

use std::{net::IpAddr, time::Duration};

use super::{Code, Finding, host::RUN_DOCTOR};
use crate::report::{Severity, units};

/// `choices` are the flags that would name a port.
pub fn no_route(group: IpAddr, choices: &[String]) -> Finding {
    let advice = format!("Add a route, or name the port: {}.", choices.join(" or "));
    let message = format!("no route to {group} leads through an RDMA port");
    Code::NoRdmaPort.finding(message, if choices.is_empty() { RUN_DOCTOR } else { &advice })
}

pub fn size_above_mtu(mtu_bytes: usize) -> Finding {
    Code::SizeAboveMtu.finding("a message must fit one packet", format!("Use -S {mtu_bytes} or less."))
}

pub fn unicast_group(address: IpAddr) -> Finding {
    let advice = "Use a group in 224.0.0.0/4; the local address goes after -b.";
    Code::GroupNotSupported.finding(format!("{address} is a unicast address"), advice)
}

pub fn send_only_receiver() -> Finding {
    Code::SendOnlyReceiver.finding("a send-only member receives nothing", "Add -s, or leave out -o.")
}

pub fn other_size(messages: u64, bytes: usize) -> Finding {
    let advice = "Either the sender has another -S, or another program uses the group.";
    Code::OtherSize.finding(format!("{messages} of the messages counted were not {bytes} bytes long"), advice)
}

/// `qp` counts from 1.
pub fn missing(missing: u64, count: u64, qp: usize, qps: u16) -> Finding {
    let place = if qps > 1 { format!(" on QP {qp} of {qps}") } else { String::new() };
    let message = format!("received {} of {count} messages{place}", count - missing);
    Code::MessagesLost.finding(message, format!("Missing: {missing}.")).with_severity(Severity::Info)
}

pub fn silence(waited: Duration, after_data: bool) -> Finding {
    let (what, flag) = if after_data { ("nothing more", "--quiet-time") } else { ("nothing", "--timeout") };
    let advice = format!("`mcast-probe recv` and `mcast-probe send` can tell why; {flag} waits longer.");
    Code::MessagesLost.finding(format!("{what} came for {}", units::duration(waited)), advice)
}

pub fn cut_short(sent: u64, planned: u128) -> Finding {
    Code::BlastCutShort.finding(format!("sent {sent} of {planned} messages"), "The test did not finish.")
}
