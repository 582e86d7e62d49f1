//! Turns a report's deliveries into findings. A finding of severity `error` fails the run.

use super::{Delivery, units};
use crate::model::{Finding, Gates, Standing};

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
    let mut findings = Vec::new();
    let reason = match standing {
        Standing::Gated => None,
        Standing::Late => {
            Some(("late_receiver", "was heard after the blast had begun", "Wait for it with --receivers or --expect."))
        }
        Standing::Unexpected => {
            Some(("unexpected_receiver", "is not named by --expect", "Name it, or give each test its own --session."))
        }
        Standing::Local => return vec![local_receiver(&receiver.to_string())],
    };
    if let Some((code, reason, advice)) = reason {
        return vec![Finding::warning(
            code,
            format!("{receiver} {reason}, so it does not count towards the verdict"),
            advice,
        )];
    }

    let (lost, expected) = (sum(|delivery| delivery.lost.unwrap_or(0)), sum(|delivery| delivery.expected.unwrap_or(0)));
    if lost > 0 {
        let at_start = sum(|delivery| delivery.lost_at_start);
        let place = if at_start == lost && lost < expected { ", all at the start" } else { "" };
        let message =
            format!("{receiver} lost {} of {}{place}", units::count(lost), units::plural(expected, "message"));
        findings.push(if all(keeps_loss) {
            Finding::info("loss_allowed", format!("{message}, within --max-loss {}", gates.max_loss), "Nothing.")
        } else {
            Finding::error(
                "messages_lost",
                message,
                "The findings below give the evidence. --rate paces the blast; --max-loss allows some loss.",
            )
        });
    }
    if let corrupted @ 1.. = sum(|delivery| delivery.corrupted) {
        findings.push(Finding::error(
            "messages_corrupted",
            format!(
                "{receiver} got {} with a valid link checksum and the wrong contents",
                units::plural(corrupted, "message")
            ),
            "The damage was done inside a host or an adapter, not on a cable. Check memory, PCIe errors and firmware.",
        ));
    }
    let (duplicated, reordered) =
        (sum(|delivery| delivery.duplicated), sum(|delivery| delivery.reordered.saturating_add(delivery.too_late)));
    if duplicated > 0 || reordered > 0 {
        findings.push(Finding::warning(
            "messages_disordered",
            format!(
                "{receiver} got {} twice and {} out of order",
                units::plural(duplicated, "message"),
                units::count(reordered)
            ),
            "UD allows both, but a healthy fabric does neither. Look for a loop, a changing tree or a bonded link.",
        ));
    }
    if let foreign @ 1.. = deliveries.iter().map(|delivery| delivery.foreign).max().unwrap_or(0) {
        findings.push(Finding::warning(
            "foreign_traffic",
            format!(
                "{receiver} heard {} of another program in the group; none was counted as data",
                units::plural(foreign, "packet")
            ),
            "Choose a group of your own with -m.",
        ));
    }
    let slowest_ready = deliveries
        .iter()
        .map(|delivery| delivery.join_to_ready_us)
        .try_fold(0, |slowest, ready| Some(ready?.max(slowest)));
    if slowest_ready.is_none() {
        findings.push(Finding::info(
            "join_to_ready_unmeasured",
            format!("no probe reached {receiver} ahead of the data, so join-to-ready is unknown"),
            "Use --ready handshake, the default.",
        ));
    }
    if let Some(limit) = gates.max_ready_us.filter(|_| !all(keeps_ready)) {
        let measured = slowest_ready.map_or("an unknown time".into(), |ready| units::time(ready as f64));
        findings.push(Finding::error(
            "ready_too_slow",
            format!("{receiver} took {measured} to become ready; --max-ready is {}", units::time(limit as f64)),
            "`mcast-probe settle` shows which phase is slow.",
        ));
    }
    let slowest_rate =
        deliveries.iter().map(|delivery| delivery.messages_per_s.unwrap_or(0.0)).fold(f64::INFINITY, f64::min);
    if let Some(limit) = gates.min_rate_per_s.filter(|_| !all(keeps_rate)) {
        findings.push(Finding::error(
            "rate_too_low",
            format!(
                "{receiver} took {}; --min-rate is {}",
                units::message_rate(slowest_rate),
                units::message_rate(limit)
            ),
            "Compare the sender's own rate and the group's rate. A short blast understates both: raise --count.",
        ));
    }
    findings
}

pub fn local_receiver(receiver: &str) -> Finding {
    Finding::warning(
        "local_receiver",
        format!("{receiver} is on the sender's own port, which proves nothing about the fabric, so it does not count"),
        "Run recv on another host or port, or count it with --allow-local.",
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        measure::ledger::Counts,
        model::{LossLimit, Severity},
        protocol::{
            account::{ReadyBounds, StreamAccount},
            message::{Total, Totals},
            simulation::port,
        },
    };

    /// 1,000 messages in a second, ready after 5 ms.
    fn errors(lost: &[u64], standing: Standing, gates: Gates) -> Vec<String> {
        let totals = Totals(vec![Total { messages: 1000, span: Duration::from_secs(1) }]);
        let delivery = |&lost: &u64| {
            let account = StreamAccount {
                counts: Counts { received: 1000 - lost, lost, ..Counts::default() },
                ready: Some(ReadyBounds { min: Duration::ZERO, max: Duration::from_millis(5) }),
                ..StreamAccount::default()
            };
            Delivery::new((&port(0), &port(1)), standing, &Default::default(), Some(&totals), &account)
        };
        let findings = judge(&lost.iter().map(delivery).collect::<Vec<_>>(), &gates);
        findings.into_iter().filter(|finding| finding.severity == Severity::Error).map(|finding| finding.code).collect()
    }

    #[test]
    fn each_gate_holds_at_its_limit_and_fails_past_it() {
        let at_limit =
            Gates { max_loss: LossLimit::Percent(1.0), max_ready_us: Some(5000), min_rate_per_s: Some(990.0) };
        assert_eq!(errors(&[10, 10], Standing::Gated, at_limit), [""; 0]);
        let tighter = Gates { max_ready_us: Some(4999), ..at_limit };
        assert_eq!(errors(&[0, 11], Standing::Gated, tighter), ["messages_lost", "ready_too_slow", "rate_too_low"]);
        assert_eq!(errors(&[1], Standing::Gated, Gates::default()), ["messages_lost"]);
        assert_eq!(errors(&[1000], Standing::Late, tighter), [""; 0]);
    }
}
