//! Whether a receiver's deliveries keep to the gates.

use super::{Code, Finding, peers};
use crate::{
    model::{Gates, Parameters},
    report::{
        Delivery,
        units::{count, message_rate, plural, time},
    },
};

fn keeps_loss(delivery: &Delivery, gates: &Gates) -> bool {
    gates.max_loss.allows(delivery.lost.unwrap_or(0), delivery.expected.unwrap_or(0))
}

fn keeps_ready(delivery: &Delivery, gates: &Gates) -> bool {
    gates.max_ready_us.is_none_or(|limit| delivery.join_to_ready_us.is_some_and(|ready| ready <= limit))
}

fn keeps_rate(delivery: &Delivery, gates: &Gates) -> bool {
    let is_empty = delivery.expected.unwrap_or(0) == 0;
    gates.min_rate_per_s.is_none_or(|limit| is_empty || delivery.messages_per_s.unwrap_or(0.0) >= limit)
}

/// Whether one delivery passes.
pub fn admits(delivery: &Delivery, gates: &Gates) -> bool {
    delivery.corrupted == 0 && [keeps_loss, keeps_ready, keeps_rate].iter().all(|keeps| keeps(delivery, gates))
}

/// The findings on all deliveries to one receiving process.
pub fn judge(deliveries: &[Delivery], gates: &Gates) -> Vec<Finding> {
    let Some(Delivery { receiver, standing, .. }) = deliveries.first() else { return Vec::new() };
    let sum = |count: fn(&Delivery) -> u64| Delivery::sum(deliveries, count);
    let all = |keeps: fn(&Delivery, &Gates) -> bool| deliveries.iter().all(|delivery| keeps(delivery, gates));
    if let Some(finding) = peers::not_gated(receiver, *standing) {
        return vec![finding];
    }
    let mut findings = Vec::new();
    let (lost, expected) = (sum(|delivery| delivery.lost.unwrap_or(0)), sum(|delivery| delivery.expected.unwrap_or(0)));
    if lost > 0 {
        let at_start = sum(|delivery| delivery.lost_at_start);
        let place = if at_start == lost && lost < expected { ", all at the start" } else { "" };
        let message = format!("{receiver} lost {} of {}{place}", count(lost), plural(expected, "message"));
        let advice = "The other findings give the evidence. --max-loss allows some loss.";
        findings.push(match all(keeps_loss) {
            true => Code::LossAllowed.finding(format!("{message}, within --max-loss {}", gates.max_loss), "Nothing."),
            false => Code::MessagesLost.finding(message, advice),
        });
    }
    if let corrupted @ 1.. = sum(|delivery| delivery.corrupted) {
        findings.push(Code::MessagesCorrupted.finding(
            format!(
                "{receiver} got {} with a valid link checksum and the wrong contents",
                plural(corrupted, "message")
            ),
            "The damage was done inside a host or an adapter, not on a cable. Check memory, PCIe errors and firmware.",
        ));
    }
    let twice = sum(|delivery| delivery.duplicated);
    let reordered = sum(|delivery| delivery.reordered.saturating_add(delivery.too_late));
    if twice > 0 || reordered > 0 {
        findings.push(Code::MessagesDisordered.finding(
            format!("{receiver} got {} twice and {} out of order", plural(twice, "message"), count(reordered)),
            "UD allows both, but a healthy fabric does neither. Look for a loop, a changing tree or a bonded link.",
        ));
    }
    if let Some(foreign @ 1..) = deliveries.iter().map(|delivery| delivery.foreign).max() {
        let packets = plural(foreign, "packet");
        let message = format!("{receiver} heard {packets} of another program in the group; none was counted as data");
        findings.push(Code::ForeignTraffic.finding(message, "Choose a group of your own with -m."));
    }
    let ready = deliveries.iter().try_fold(0, |slowest, delivery| Some(delivery.join_to_ready_us?.max(slowest)));
    if ready.is_none() {
        let message = format!("no probe reached {receiver} ahead of the data, so join-to-ready is unknown");
        findings.push(Code::JoinToReadyUnmeasured.finding(message, "Use --ready handshake, the default."));
    }
    if let Some(limit) = gates.max_ready_us.filter(|_| !all(keeps_ready)) {
        let measured = ready.map_or("an unknown time".into(), |ready| time(ready as f64));
        let message = format!("{receiver} took {measured} to become ready; --max-ready is {}", time(limit as f64));
        findings.push(Code::ReadyTooSlow.finding(message, "`mcast-probe settle` shows which phase is slow."));
    }
    if let Some(limit) = gates.min_rate_per_s.filter(|_| !all(keeps_rate)) {
        let slowest = deliveries.iter().map(|delivery| delivery.messages_per_s.unwrap_or(0.0)).fold(limit, f64::min);
        findings.push(Code::RateTooLow.finding(
            format!("{receiver} took {}; --min-rate is {}", message_rate(slowest), message_rate(limit)),
            "Compare the sender's own rate and the group's rate. A short blast understates both: raise --count.",
        ));
    }
    findings
}

/// A late receiver's own verdict, on what was sent after it began to hear.
pub fn judge_late(deliveries: &[Delivery], gates: &Gates, parameters: &Parameters) -> Option<Finding> {
    let counts = |delivery: &Delivery| {
        // A probe that came ahead of the data shows that it heard the group from the start.
        let before = if delivery.join_to_ready_us.is_some() { 0 } else { delivery.lost_at_start };
        // The blast did not wait for this receiver, so what overflowed its queue says nothing of the fabric.
        let own = delivery.lost_in_receiver.filter(|_| parameters.waits_for_receivers()).unwrap_or(0);
        Some((delivery.lost?.saturating_sub(before).saturating_sub(own), delivery.expected?.saturating_sub(before)))
    };
    let failed =
        deliveries.iter().filter_map(counts).filter(|&(lost, expected)| !gates.max_loss.allows(lost, expected));
    let (lost, expected) = failed.max()?;
    let share = format!("{} of {}", count(lost), plural(expected, "message"));
    let message = format!("{} lost {share} after it began to hear", deliveries[0].receiver);
    Some(Code::MessagesLost.finding(
        message,
        "The blast did not wait for it, so its own queue may have overflowed. Gate it with --receivers or --expect.",
    ))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        measure::ledger::Counts,
        model::{LossLimit, Port, Standing},
        protocol::{
            account::{Account, StreamAccount},
            message::{ReadyBounds, Total, Totals},
        },
    };

    /// 1,000 messages in a second, ready after 5 ms.
    fn errors(lost: &[u64], standing: Standing, gates: Gates) -> Vec<Code> {
        let totals = Totals { qps: vec![Total { messages: 1000, span: Duration::from_secs(1) }], ..Totals::default() };
        let whole = Account { lanes: vec![Default::default()], ..Account::default() };
        let delivery = |&lost: &u64| {
            let account = StreamAccount {
                counts: Counts { received: 1000 - lost, lost, ..Counts::default() },
                ready: Some(ReadyBounds { min: Duration::ZERO, max: Duration::from_millis(5) }),
                ..StreamAccount::default()
            };
            Delivery::new(
                (&Port::example(0), &Port::example(1)),
                standing,
                &Default::default(),
                Some(&totals),
                (&whole, &account),
            )
        };
        let findings = judge(&lost.iter().map(delivery).collect::<Vec<_>>(), &gates);
        findings.into_iter().filter(Finding::is_error).map(|finding| finding.code).collect()
    }

    #[test]
    fn each_gate_holds_at_its_limit_and_fails_past_it() {
        let at_limit =
            Gates { max_loss: LossLimit::Percent(1.0), max_ready_us: Some(5000), min_rate_per_s: Some(990.0) };
        assert_eq!(errors(&[10, 10], Standing::Gated, at_limit), []);
        let tighter = Gates { max_ready_us: Some(4999), ..at_limit };
        let each = [Code::MessagesLost, Code::ReadyTooSlow, Code::RateTooLow];
        assert_eq!(errors(&[0, 11], Standing::Gated, tighter), each);
        assert_eq!(errors(&[1], Standing::Gated, Gates::default()), [Code::MessagesLost]);
        assert_eq!(errors(&[1000], Standing::Late, tighter), []);
    }
}
