//! One run's section of the page.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::{
    chart::{self, Axis, Line, Mark, Strip},
    heat_map, table,
};
use crate::{
    model::{
        congestion::{ReadStatus, Snapshot},
        printable,
    },
    report::{
        Buckets, Delivery, Report, Verdict,
        formats::{figures, setup::spelling, tables},
        settle::Settle,
        summary,
        units::{self, shown},
    },
};

const MAX_STRIPS: usize = 32;
/// Twice what a report holds, so that merged series fit and a damaged file stays small.
const MAX_BUCKETS: u64 = 128;

pub fn render(number: usize, report: &Report, open: bool) -> Markup {
    let mut receivers: Vec<_> = figures::gated_deliveries(report).collect();
    receivers.sort_by_key(|rows| Reverse(Delivery::lost(rows)));
    let passed = report.verdict == Verdict::Pass;
    html! {
        details open[open] {
            summary {
                "Run " (number) ": " b.good[passed].bad[!passed] { (report.verdict.word()) }
                ", " (spelling(&report.role)) ", " (printable(&report.started_at))
            }
            dl { @for (name, text) in facts(report) { dt { (name) } dd { (printable(&text)) } } }
            div.figures {
                (readiness(report))
                (loss(&receivers))
                (throughput(&receivers, report.sent.as_ref().map_or(0, |sent| sent.duration_us)))
                (latency(report))
                @if let Some(settle) = &report.settle { (distributions(settle)) }
            }
            @if let Some(mesh) = &report.mesh { (heat_map::render(mesh)) }
            @for part in tables::of_run(report) { (table(&part)) }
            (congestion(report))
        }
    }
}

fn facts(report: &Report) -> Vec<(&'static str, String)> {
    let mut facts = summary::setting(report);
    if let Some(environment) = &report.environment {
        let [kernel, driver, firmware] = [&environment.kernel, &environment.driver, &environment.firmware]
            .map(|name| shown(name.clone(), |name| name));
        let link = shown(environment.link_rate_bits_per_s, |rate| units::bit_rate(rate as f64));
        facts.push(("Host", format!("kernel {kernel}, driver {driver}, firmware {firmware}, link {link}")));
    }
    facts.extend(summary::sent(report));
    facts.extend(report.session.clone().map(|session| ("Session", session)));
    facts.extend((!report.labels.is_empty()).then(|| ("Labels", tables::labels(report))));
    facts
}

fn readiness(report: &Report) -> Markup {
    let Some(readiness) = &report.readiness else { return html! {} };
    let mut heard: Vec<_> = report.receivers.iter().filter_map(|entry| Some((entry.heard_us?, &entry.port))).collect();
    heard.sort_by_key(|&(at, _)| Reverse(at));
    let mut events: Vec<_> = heard.iter().take(MAX_STRIPS).map(|(at, port)| (*at, format!("{port} heard"))).collect();
    events.extend(readiness.sa.visible_us.map(|at| (at, "listed by the SA".into())));
    events.extend(readiness.waited_us.map(|at| (at, "first message".into())));
    events.sort();
    let joined = readiness.join_us as f64;
    let end = (joined + events.last().map_or(0.0, |event| event.0 as f64)).max(1.0);
    let strip = |name, from: f64, length: f64, class, sign| {
        let value = format!("{sign}{}", units::time(length));
        let mark = Mark { from: from / end, to: (from + length) / end, class, tip: value.clone() };
        Strip { name, marks: vec![mark], value }
    };
    let after = events.into_iter().map(|(at, name)| strip(name, joined, at as f64, "c0", "+"));
    let strips: Vec<_> = [strip("join".into(), 0.0, joined, "c7", "")].into_iter().chain(after).collect();
    chart::strips("Readiness timeline", "From asking to join. Later times count from the join event.", &strips)
}

/// The sum of several series, at the widest of their widths. Widths are powers of two, so buckets nest.
fn merged<'a>(series: impl Iterator<Item = &'a Buckets> + Clone) -> Buckets {
    let width = series.clone().map(|buckets| buckets.width).fold(1, u64::max);
    let mut counts = Vec::new();
    for buckets in series {
        for (index, &count) in (0..MAX_BUCKETS).zip(&buckets.counts) {
            let at = (index.saturating_mul(buckets.width) / width) as usize;
            counts.resize(counts.len().max(at + 1), 0);
            counts[at] = count.saturating_add(counts[at]);
        }
    }
    Buckets { width, counts }
}

fn loss(receivers: &[&[Delivery]]) -> Markup {
    let length = |delivery: &Delivery| delivery.expected.unwrap_or(delivery.received);
    let longest = receivers.iter().copied().flatten().map(length).fold(1, u64::max) as f64;
    let strip = |rows: &&[Delivery]| {
        let lost = merged(rows.iter().map(|delivery| &delivery.lost_by_sequence));
        let marks = lost.counts.iter().enumerate().filter(|&(_, &count)| count > 0).map(|(index, &count)| {
            let from = index as f64 * lost.width as f64;
            let to = (from + lost.width as f64).min(longest).max(from + 1.0);
            let class = match count as f64 / (to - from) / rows.len() as f64 {
                ..0.01 => "h1",
                ..0.1 => "h2",
                ..1.0 => "h3",
                _ => "h4",
            };
            let tip = format!("{} lost among numbers {from} to {}", units::count(count), to - 1.0);
            Mark { from: from / longest, to: to / longest, class, tip }
        });
        let value = Delivery::lost(rows).map_or("unknown".into(), |lost| format!("{} lost", units::count(lost)));
        Strip { name: rows[0].receiver.to_string(), marks: marks.collect(), value }
    };
    let mut note = format!(
        "Sequence numbers 0 to {}. Yellow is under 1% lost, orange under 10%, red more, dark red all.",
        units::count(longest as u64 - 1)
    );
    if receivers.len() > MAX_STRIPS {
        note += &format!(" The worst {MAX_STRIPS} of {}.", receivers.len());
    }
    chart::strips("Loss along the sequence", &note, &receivers.iter().take(MAX_STRIPS).map(strip).collect::<Vec<_>>())
}

fn throughput(receivers: &[&[Delivery]], blast_us: u64) -> Markup {
    // The buckets of a shorter blast would show single polls, as peaks far above any real rate.
    const SHORTEST_BLAST_US: u64 = 10_000;
    if blast_us < SHORTEST_BLAST_US {
        return html! { figure { figcaption { "Throughput over time" } p.note { "A blast under 10 ms is too short to draw." } } };
    }
    let line = |rows: &&[Delivery]| {
        let first_qp = rows.iter().filter(|delivery| delivery.receiver_qp == rows[0].receiver_qp);
        let Buckets { width, mut counts } = merged(first_qp.clone().map(|delivery| &delivery.received_by_us));
        let whole_buckets = (blast_us / width).min(MAX_BUCKETS) as usize;
        if whole_buckets > counts.len() && first_qp.clone().all(|delivery| delivery.lost_at_end > Some(0)) {
            counts.resize(whole_buckets, 0);
        } else if counts.len() > 1 {
            // The run ended inside the last bucket, which would read as a drop.
            counts.pop();
        }
        let point =
            |(index, &count): (usize, &u64)| ((index as f64 + 0.5) * width as f64, count as f64 * 1e6 / width as f64);
        Line { name: rows[0].receiver.to_string(), points: counts.iter().enumerate().map(point).collect() }
    };
    let lines: Vec<_> = receivers.iter().map(line).collect();
    let axes = (Axis::linear(chart::xs(&lines), units::time), Axis::linear(chart::ys(&lines), units::message_rate));
    chart::lines(
        "Throughput over time",
        "Since each receiver's first message, as its first QP polled them.",
        axes,
        &lines,
    )
}

fn latency(report: &Report) -> Markup {
    let mut latencies: Vec<_> = report.latency.iter().collect();
    latencies.sort_by_key(|latency| Reverse(latency.p99_us.map(|time| time as u64)));
    let lines = latencies.into_iter().map(|at| {
        let times = [at.min_us, at.p50_us, at.p90_us, at.p99_us, at.p999_us, at.p9999_us, at.max_us];
        let points = (0..).zip(times).filter_map(|(step, time)| Some((f64::from(step), time?)));
        Line { name: at.name(), points: points.collect() }
    });
    let lines: Vec<_> = lines.collect();
    let steps = (0..).zip(["min", "50", "90", "99", "99.9", "99.99", "max"]);
    let x = Axis::with_ticks(steps.map(|(step, name)| (f64::from(step), name.into())).collect());
    let axes = (x, Axis::logarithmic(chart::ys(&lines), units::time));
    chart::lines("Latency percentiles", "Round trips under the blast's load.", axes, &lines)
}

fn distributions(settle: &Settle) -> Markup {
    let lines = settle.phases.iter().map(|times| {
        let mut finished: Vec<_> = settle.trials.iter().filter_map(|trial| trial.time_us(times.phase)).collect();
        finished.sort_unstable();
        let share = |done: usize| done as f64 * 100.0 / (finished.len() as f64 + times.unfinished as f64);
        let points = finished.iter().enumerate().map(|(index, &time)| (time as f64, share(index + 1)));
        Line { name: times.phase.title().into(), points: points.collect() }
    });
    let lines: Vec<_> = lines.collect();
    let y = Axis::with_ticks([0.0, 25.0, 50.0, 75.0, 100.0].map(|share| (share, figures::percent(share))).into());
    let axes = (Axis::logarithmic(chart::xs(&lines), units::time), y);
    chart::lines("Settle distributions", "The share of trials that had finished each phase by then.", axes, &lines)
}

fn congestion(report: &Report) -> Markup {
    let deltas = tables::congestion(report);
    let read = |outcome: fn(&Snapshot) -> ReadStatus| {
        report.congestion.iter().filter(|entry| outcome(&entry.snapshot) == ReadStatus::Read).count()
    };
    html! {
        @if !report.congestion.is_empty() {
            h3 { "Congestion deltas" }
            p.note {
                "Of " (units::plural(report.congestion.len() as u64, "port")) ", counters were read on "
                (read(|snapshot| snapshot.status)) " and congestion control on "
                (read(|snapshot| snapshot.congestion_control)) ". "
                @if deltas.rows.is_empty() { "Nothing that was read moved." } @else { "These moved:" }
            }
            (table(&deltas))
        }
    }
}
