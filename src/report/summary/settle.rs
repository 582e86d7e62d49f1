//! The report of `settle` at a terminal.

use super::{findings, labelled, paths, setting, verdict_line};
use crate::{
    model::{JoinOrder, Standing},
    report::{Report, formats::tables, settle::Settle, units},
};

const BAR_WIDTH: usize = 40;
/// The confidence of the bound on what the trials may have missed.
const CONFIDENCE: f64 = 0.95;

pub fn full(report: &Report, settle: &Settle) -> String {
    let trials = units::plural(settle.trials.len() as u64, "trial");
    let headline = match settle.covering_sleep_us {
        Some(0) => format!("no pause was needed in any of {trials}"),
        time => format!("a pause of {} would have covered {trials}", units::time(time.unwrap_or_default() as f64)),
    };
    let order = match settle.order {
        JoinOrder::SenderLast => "the sender joins last",
        JoinOrder::ReceiverLast => "the receivers join last",
        JoinOrder::Together => "all join at once",
        JoinOrder::Traffic => "a receiver joins a group that carries traffic",
    };
    let receivers = report.receivers.iter().filter(|receiver| receiver.standing == Standing::Gated).count();
    let trials = format!("{order}; {}", units::plural(receivers as u64, "receiver"));
    let facts = setting(report).into_iter().take(1).chain([("Trials", trials)]).chain(paths(report));
    let sections =
        [tables::phases(settle).text(), Some(histogram(settle)), tables::sleeps(settle).text(), confidence(settle)];
    let sections: String = sections.into_iter().flatten().map(|section| format!("\n{section}\n")).collect();
    format!("{}\n{}{sections}{}", verdict_line(report, headline), labelled(facts), findings(&report.findings))
}

/// First deliveries, in buckets that end at 1, 2 and 5 of each decade.
fn histogram(settle: &Settle) -> String {
    let times: Vec<_> = settle.trials.iter().filter_map(|trial| trial.first_delivery_us).collect();
    let edges: Vec<_> = (1..14).flat_map(|decade| [1, 2, 5].map(|step| step * 10u64.pow(decade))).collect();
    let buckets: Vec<_> =
        times.iter().map(|time| edges.partition_point(|edge| edge < time).min(edges.len() - 1)).collect();
    let used = buckets.iter().min().zip(buckets.iter().max()).into_iter().flat_map(|(&first, &last)| first..=last);
    let count_of = |bucket| buckets.iter().filter(|&&other| other == bucket).count();
    let mut rows: Vec<_> =
        used.map(|bucket| (format!("≤ {}", units::time(edges[bucket] as f64)), count_of(bucket))).collect();
    if let never @ 1.. = settle.trials.len() - times.len() {
        rows.push(("never".into(), never));
    }
    let most = rows.iter().map(|(_, count)| *count).max().unwrap_or(1);
    let bar = |(label, count): (String, usize)| {
        format!("\n{label:>10} {count:>5} {}", "█".repeat((count * BAR_WIDTH).div_ceil(most))).trim_end().to_owned()
    };
    format!("First delivery after the last join{}", rows.into_iter().map(bar).collect::<String>())
}

/// What the trials may have missed.
fn confidence(settle: &Settle) -> Option<String> {
    let trials = settle.trials.len() as f64;
    // If a share p of joins is slower than all that were seen, n trials miss them with probability (1 - p)^n.
    let share = 1.0 - (1.0 - CONFIDENCE).powf(1.0 / trials);
    let text = format!(
        "With {:.0}% confidence, under {:.2}% of joins are slower than all of these, while the fabric is as it was.\n\
         That promises nothing for a sweep or a failover that the trials did not meet: only a handshake covers those.",
        CONFIDENCE * 100.0,
        share * 100.0
    );
    settle.covering_sleep_us.map(|_| text)
}
