//! Whether a sender kept the pace that was asked of it, and what held it up.

use std::time::Duration;

use super::{Code, Finding};
use crate::{
    model::{LimitedBy, Pauses, Port, SHORTFALL},
    protocol::message::{NextRun, Terms, Totals},
    report::{
        Sent,
        units::{count, duration, message_rate, plural},
    },
};

/// A run that sent less than this share of what `--rate` and `--duration` asked for has not tested that.
const TESTED: f64 = 0.9;

/// The findings on one source's blast, which both ends make alike.
pub fn judge(terms: &Terms, totals: &Totals) -> Vec<Finding> {
    let (pauses, unsent) = (totals.pace.pauses, totals.pace.unsent);
    let paused = (pauses.total >= Pauses::NOTABLE).then(|| {
        let [total, longest] = [pauses.total, pauses.longest].map(duration);
        let several = if pauses.count > 1 {
            format!(" in {}, the longest of {longest}", plural(pauses.count, "pause"))
        } else {
            String::new()
        };
        let advice = "Its host was busy or stopped it, or its port held it up. Give it a core of its own with --cpus.";
        Code::SenderPaused.finding(format!("the sender stood still for {total}{several}"), advice)
    });
    let unsent = (unsent > 0).then(|| {
        let message =
            format!("{} fell due during the sender's own outage, and count as lost", plural(unsent, "message"));
        Code::MessagesUnsent.finding(message, "The finding on the outage has its cause.")
    });
    [shortfall(terms, totals), paused, unsent].into_iter().flatten().collect()
}

fn shortfall(terms: &Terms, totals: &Totals) -> Option<Finding> {
    let (parameters, span, pace) = (&terms.parameters, totals.span(), totals.pace);
    let (sent, asked_per_s) =
        (Sent::new(parameters, totals, span), parameters.rate_per_s? * parameters.streams() as f64);
    let held_up = pace.unsent > 0 || pace.pauses.total > span.mul_f64(1.0 - SHORTFALL);
    let advice = match held_up {
        true => "It stood still for part of the time, as the findings below say. It makes no burst to catch up.",
        false => {
            "Its port, the group's rate or its CPU is the limit. Give it a core of its own, add --burst, or spread the rate over --qps."
        }
    };
    // A search claims only what it sent, and a blast that was stopped early has another finding.
    let planned =
        parameters.duration().filter(|time| terms.next_run != NextRun::Replacement && span >= time.mul_f64(TESTED));
    let asked = planned.map_or(0.0, |time| asked_per_s * time.as_secs_f64());
    if (sent.messages as f64) < asked * TESTED {
        let share = format!("{} of the {}", count(sent.messages), plural(asked.round() as u64, "message"));
        return Some(
            Code::RateNotReached
                .finding(format!("the sender sent only {share} that --rate and --duration ask for"), advice)
                .fatal(),
        );
    }
    let [reached, asked] = [sent.messages_per_s?, asked_per_s].map(message_rate);
    let message = format!("the sender reached {reached} of the {asked} that --rate asks");
    (pace.limited_by != LimitedBy::Rate).then(|| Code::RateNotReached.finding(message, advice))
}

/// For a blast that waited for credits although no receiver was slow and no message was lost.
pub fn credits_lost(waited: Duration) -> Finding {
    let message =
        format!("the blast waited {} for credits that were lost or late, so its rate is too low", duration(waited));
    Code::CreditsLost.finding(message, "They travel by unicast, from the receivers to the sender. Test that direction.")
}

pub fn slow_receiver(receiver: &Port, waited: Duration, span: Duration) -> Finding {
    let percent = (100.0 * waited.div_duration_f64(span)).min(100.0);
    let message = format!(
        "{receiver} set the pace: the blast waited for credits for {percent:.0}% of its time, and longest for this receiver's"
    );
    let advice =
        "The rate is that host's, and the fabric may carry more. Give the receiver a core of its own with --cpus.";
    Code::SlowReceiver.finding(message, advice)
}
