//! Where the snapshots say that lost messages went.

use super::{Code, Finding};
use crate::model::{
    LinkLayer, Port,
    congestion::{Irregularity, ReadStatus, Readings, SWITCH_PORT, Snapshot, SwitchPort},
    counters,
};

/// The four ports on a delivery's way whose counters can be read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Sender,
    SenderSwitch,
    ReceiverSwitch,
    Receiver,
}

use Position::{Receiver, ReceiverSwitch, Sender, SenderSwitch};

struct Rule {
    code: Code,
    /// The counters that count at each place. A switch port's "receive" side faces its host's "send" side.
    watch: &'static [(Position, &'static [&'static str])],
    /// Completes "loss at <receiver> points to".
    cause: &'static str,
    advice: &'static str,
}

const RULES: &[Rule] = &[
    Rule {
        code: Code::LossInReceiverQueue,
        watch: &[(Receiver, counters::OWN_DROPS)],
        cause: "the receiver's own queue",
        advice: "These drops are the receiving host's, not the fabric's. Lower --rate, give the receiver a core of its \
                 own, or raise its memlock limit so that its queue can be deeper.",
    },
    Rule {
        code: Code::LossAtSwitchPort,
        watch: &[(ReceiverSwitch, counters::SEND_DISCARDS), (SenderSwitch, &["port_rcv_switch_relay_errors"])],
        cause: "a switch port that dropped packets",
        advice: "A switch discards packets that wait too long behind a slow or stalled port, that exceed the next \
                 link's MTU, or that it cannot route. `perfquery -D LID PORT` splits the discards by reason. Try a \
                 lower --rate.",
    },
    Rule {
        code: Code::LossOnBadLink,
        watch: &[
            (Sender, counters::LINK_FAULTS),
            (SenderSwitch, counters::LINK_FAULTS),
            (SenderSwitch, counters::DAMAGE),
            (ReceiverSwitch, counters::LINK_FAULTS),
            (Receiver, counters::LINK_FAULTS),
            (Receiver, counters::DAMAGE),
        ],
        cause: "a bad link",
        advice: "Reseat or replace the cable and transceivers on that port.",
    },
    Rule {
        code: Code::LossOnBadLink,
        watch: &[(Receiver, counters::EARLIER_DAMAGE)],
        cause: "a bad link before the last switch",
        advice: "Find the link with `ibqueryerrors`.",
    },
    Rule {
        code: Code::LossByPartitionFilter,
        watch: &[
            (Sender, &["port_xmit_constraint_errors"]),
            (SenderSwitch, &["port_rcv_constraint_errors"]),
            (ReceiverSwitch, &["port_xmit_constraint_errors"]),
            (Receiver, &["port_rcv_constraint_errors"]),
        ],
        cause: "partition enforcement",
        advice: "Compare the ports' P_Key tables with `smpquery pkeys`. Two limited members cannot talk.",
    },
    Rule {
        code: Code::LossAtAdapter,
        watch: &[(Sender, counters::SEND_DISCARDS), (Receiver, counters::RECEIVE_DISCARDS)],
        cause: "an adapter that discarded packets",
        advice: "See that host's `dmesg` and `ethtool -S`, and check that every port on the way has the same MTU.",
    },
    Rule {
        code: Code::LossWithCongestion,
        watch: &[(Receiver, counters::MARKS_RECEIVED), (Sender, counters::NOTIFICATIONS)],
        cause: "congestion",
        advice: "A switch on the way was marking packets, and may have dropped others. Lower --rate, or check \
                 priority flow control for this traffic class.",
    },
];

struct Site<'a> {
    place: Position,
    name: String,
    readings: &'a Readings,
}

impl Site<'_> {
    /// The counters among `names` that rose, such as "port_xmit_discards +42 on port 3 of ...".
    fn rises(&self, names: &[&str]) -> Option<String> {
        let rise = |name: &&str| {
            let counter = self.readings.counters.get(*name).filter(|counter| counter.least_rise() > 0)?;
            let bound = if counter.delta.is_some() { "" } else { " or more" };
            Some(format!("{name} +{}{bound}", counter.least_rise()))
        };
        let rises: Vec<_> = names.iter().filter_map(rise).collect();
        (!rises.is_empty()).then(|| format!("{} on {}", rises.join(", "), self.name))
    }
}

/// One end of a delivery, with its snapshot if one was taken.
type PortSnapshot<'a> = (&'a Port, Option<&'a Snapshot>);

fn sites<'a>((port, snapshot): PortSnapshot<'a>, own: Position, facing: Position) -> Vec<Site<'a>> {
    let Some(snapshot) = snapshot else { return Vec::new() };
    let switch =
        |at: &'a SwitchPort| Site { place: facing, name: format!("{at}, which faces {port}"), readings: &at.readings };
    let host = Site { place: own, name: port.to_string(), readings: &snapshot.readings };
    [host].into_iter().chain(snapshot.switch_port.as_ref().map(switch)).collect()
}

fn rises(sites: &[Site], watch: &[(Position, &[&str])]) -> Option<String> {
    let at = |&(place, names): &(Position, &[&str])| sites.iter().find(|site| site.place == place)?.rises(names);
    let mut seen: Vec<_> = watch.iter().filter_map(at).collect();
    seen.dedup();
    (!seen.is_empty()).then(|| seen.join("; "))
}

/// For a receiver that lost messages: where the evidence points, or that there is none. Never empty.
pub fn of_loss(sender: PortSnapshot, receiver: PortSnapshot, queue_ran_low: bool) -> Vec<Finding> {
    let mut all = sites(sender, Sender, SenderSwitch);
    all.extend(sites(receiver, Receiver, ReceiverSwitch));
    let by_rule = |rule: &Rule| {
        let message = format!("loss at {} points to {}: {}", receiver.0, rule.cause, rises(&all, rule.watch)?);
        Some(rule.code.finding(message, rule.advice))
    };
    let mut findings: Vec<_> = RULES.iter().filter_map(by_rule).collect();
    let unexplained = findings.is_empty().then(|| no_evidence(&all, receiver.0));
    let is_counted = findings.first().is_some_and(|finding| finding.code == Code::LossInReceiverQueue);
    findings.extend(possible_overflow(receiver).filter(|_| queue_ran_low && !is_counted));
    findings.extend(unexplained);
    findings.extend(all.iter().filter_map(logged_congestion));
    findings.extend(rises(&all, &[(Sender, &["port_xmit_wait"]), (ReceiverSwitch, &["port_xmit_wait"])]).map(|seen| {
        Code::BackPressure.finding(
            format!("packets for {} waited for the next port to take them: {seen}", receiver.0),
            "Waiting loses nothing by itself, but a switch discards a packet that waits too long.",
        )
    }));
    findings
}

/// The queue's low-water mark is only a bound, and reaches 0 without an overflow too. So it is no cause, and a driver
/// that counts overflows overrules it.
fn possible_overflow((receiver, snapshot): PortSnapshot) -> Option<Finding> {
    let unknown = match snapshot {
        Some(snapshot) if snapshot.own_drops().is_some() => return None,
        Some(snapshot) if snapshot.status == ReadStatus::Read => "this driver has no counter to tell",
        _ => "no counter was read that could tell",
    };
    let message = format!("the receiver's own queue at {receiver} ran low and may have overflowed, but {unknown}");
    let advice = "To rule it out, lower --rate, give the receiver a core of its own, or deepen its queue with \
        --queue-depth and a higher memlock limit.";
    Some(Code::LossInReceiverQueue.finding(message, advice))
}

fn logged_congestion(site: &Site) -> Option<Finding> {
    let log = site.readings.log.as_ref().filter(|log| log.events > 0)?;
    let ports = log.ports.as_ref().map(|ports| format!(", on ports {ports:?}")).unwrap_or_default();
    Some(Code::CongestionLogged.finding(
        format!("the congestion log read for {} holds {} events{ports}", site.name, log.events),
        "The log covers the time since it was last read, so the events may be older than this run.",
    ))
}

fn no_evidence(sites: &[Site], receiver: &Port) -> Finding {
    let read: Vec<_> = sites.iter().filter(|site| !site.readings.counters.is_empty()).collect();
    let mut message = format!("there is no evidence of where the messages for {receiver} were lost: ");
    if read.is_empty() {
        message += "no counters were read";
    } else {
        let names: Vec<_> = read.iter().map(|site| site.name.as_str()).collect();
        message += &format!("no drop, error or congestion counter rose on {}", names.join("; "));
    }
    let mut stuck = false;
    for site in &read {
        for (name, counter) in &site.readings.counters {
            if counter.irregularity == Some(Irregularity::Saturated) {
                message += &format!(". {name} on {} is stuck at its maximum, so it shows nothing", site.name);
                stuck = true;
            }
        }
    }
    let advice = match receiver.link_layer {
        LinkLayer::Ethernet => {
            "Look at the switches' drop counters and IGMP snooping tables, and at `ethtool -S` on both hosts."
        }
        LinkLayer::Infiniband if read.iter().any(|site| site.place == ReceiverSwitch) => {
            "Links between switches were not read: run `ibqueryerrors`. A switch that is not yet programmed for the \
             group may count nothing: --trace shows that."
        }
        LinkLayer::Infiniband => "Run both sides with --snapshot switch to read the switch ports too.",
    };
    let clear = if stuck { " Clear stuck counters with `perfquery -R`." } else { "" };
    Code::LossUnexplained.finding(message, format!("{advice}{clear}"))
}

/// What a snapshot lacks that its user could do something about. What a port does not support is no finding.
pub fn unread(port: &Port, snapshot: &Snapshot) -> Option<Finding> {
    let sites = sites((port, Some(snapshot)), Receiver, ReceiverSwitch);
    let mut gaps = Vec::new();
    for site in &sites {
        for outcome in [ReadStatus::Denied, ReadStatus::TimedOut, ReadStatus::Failed] {
            let attributes = site.readings.attributes.iter().filter(|(_, found)| **found == outcome);
            let names: Vec<_> =
                attributes.map(|(name, _)| if name == SWITCH_PORT { "the switch port" } else { name }).collect();
            if !names.is_empty() {
                gaps.push(format!("{} on {} ({outcome})", names.join(", "), site.name));
            }
        }
    }
    let advice = match port.link_layer {
        LinkLayer::Ethernet => "DCQCN settings are in debugfs, which only root can read.",
        LinkLayer::Infiniband => {
            "These need access to umad (see `mcast-probe doctor`). A node ignores congestion queries when congestion \
             control is off, which is usual, or when --cckey is missing or wrong; it was not asked a second time."
        }
    };
    (!gaps.is_empty()).then(|| Code::CongestionUnread.finding(format!("not read: {}", gaps.join("; ")), advice))
}
