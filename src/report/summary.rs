//! The report as a person reads it at a terminal.

mod mesh;
mod settle;

use std::fmt::Write;

use super::{
    Delivery, Finding, Report, SaStatus, Verdict,
    formats::{
        figures,
        setup::spelling,
        tables::{self, MAX_ROWS, Table},
    },
    units::{self, UNMEASURED, shown},
};
use crate::model::{Group, LimitedBy, LinkLayer, Port, Standing, congestion::ReadStatus, printable};

const MAX_FINDINGS: usize = 20;

pub fn full(report: &Report) -> String {
    if let Some(settle) = report.settle.as_ref().filter(|settle| !settle.trials.is_empty()) {
        return settle::full(report, settle);
    }
    if let Some(mesh) = &report.mesh {
        return mesh::full(report, mesh);
    }
    let mut text = format!("{}\n", verdict_line(report, headline(report)));
    let facts = setting(report).into_iter().chain(timeline(report)).chain(sent(report)).chain(paths(report));
    text += &labelled(facts);
    for table in [tables::search_steps(report).text(), deliveries(report), latencies(report)].into_iter().flatten() {
        text += &format!("\n{table}\n");
    }
    text + &findings(&report.findings)
}

/// What comes before the rows of a series of runs.
pub fn series_heading(report: &Report) -> String {
    let heading =
        row(["verdict", "size", "receivers", "lost", "ready in", "sent", "slowest receiver", "payload", "p99"]);
    format!("{}\n{heading}", labelled(setting(report)).trim_start_matches('\n'))
}

/// One run of a series, with its worst receiver's figures and what went wrong.
pub fn series_row(report: &Report) -> String {
    let (worst, size_bytes) =
        (figures::overall(&figures::by_port(report)), report.parameters.as_ref().map(|run| run.size_bytes));
    let [lost, _, ready, rate, p99] = tables::cells(&worst);
    let size = shown(size_bytes, |bytes| format!("{bytes} B"));
    let receivers = figures::gated_deliveries(report).count().to_string();
    let sent = shown(report.sent.as_ref().and_then(|sent| sent.messages_per_s), units::message_rate);
    let payload =
        shown(worst.messages_per_s.zip(size_bytes), |(rate, bytes)| units::bit_rate(rate * f64::from(bytes) * 8.0));
    let line = row([report.verdict.word(), &size, &receivers, &lost, &ready, &sent, &rate, &payload, &p99]);
    if report.verdict == Verdict::Pass { line } else { line + findings(&report.findings).trim_start_matches('\n') }
}

/// What closes a series. `last` stands for the runs in what was not checked and in the warnings.
pub fn series_verdict(verdict: Verdict, passed: u64, runs: u64, last: &Report) -> String {
    let warnings = if last.verdict == Verdict::Pass { findings(&last.findings) } else { String::new() };
    format!("{warnings}\n{}: {passed} of {} passed{}\n", verdict.word(), units::plural(runs, "run"), unchecked(last))
}

fn row(cells: [&str; 9]) -> String {
    let [verdict, size, receivers, lost, ready, sent, received, payload, p99] = cells;
    format!(
        "{verdict:<9} {size:>7} {receivers:>9} {lost:>10} {ready:>9} {sent:>12} {received:>16} {payload:>10} {p99:>8}\n"
    )
}

fn headline(report: &Report) -> String {
    let gated: Vec<_> = figures::gated_deliveries(report).collect();
    let total =
        |count: fn(&Delivery) -> u64| gated.iter().map(|rows| Delivery::sum(rows, count)).fold(0, u64::saturating_add);
    let found = report.rate_search.as_ref().and_then(|search| search.found_per_s);
    match (report.trials_served, found) {
        (Some(trials), _) => format!("took part in {} of settle", units::plural(trials, "trial")),
        (None, Some(rate)) => format!("every receiver takes {}", report.paced_rate(rate)),
        (None, None) if gated.is_empty() => "nothing here counts towards the sender's verdict".into(),
        (None, None) => format!(
            "{} got {}, {} lost",
            units::plural(gated.len() as u64, "receiver"),
            units::plural(total(|delivery| delivery.received), "message"),
            units::count(total(|delivery| delivery.lost.unwrap_or(0)))
        ),
    }
}

/// The verdict with its cause, or with `good_news` when it has none.
fn verdict_line(report: &Report, good_news: String) -> String {
    let headline = report.errors().next().map_or(good_news, |finding| finding.message.clone());
    format!("{}: {}{}", report.verdict.word(), printable(&headline), unchecked(report))
}

fn unchecked(report: &Report) -> String {
    let sa = report.readiness.as_ref().is_some_and(|readiness| readiness.sa.status == SaStatus::Unavailable);
    let read = |entry: &super::Congestion| entry.snapshot.congestion_control == ReadStatus::Read;
    let congestion = report.sent.is_some() && (report.congestion.is_empty() || !report.congestion.iter().all(read));
    match (sa, congestion) {
        (true, true) => " (the SA was not checked, nor was congestion control)",
        (true, false) => " (the SA was not checked)",
        (false, true) => " (congestion control was not checked)",
        (false, false) => "",
    }
    .into()
}

/// Lines of a label and its text, after a blank line.
fn labelled(lines: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let lines: String = lines.into_iter().map(|(label, text)| format!("{label:<6} {}\n", printable(&text))).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

pub fn setting(report: &Report) -> Vec<(&'static str, String)> {
    let groups = report.parameters.as_ref().map_or(1, |parameters| parameters.groups);
    let more = if groups > 1 { format!(", and the next {}", groups - 1) } else { String::new() };
    let group = report.group.as_ref().map(|group| ("Group", describe_group(group) + &more));
    report.port.iter().map(|port| ("Port", describe_port(port))).chain(group).collect()
}

fn describe_port(port: &Port) -> String {
    let link = match (port.link_layer, port.lid) {
        (LinkLayer::Ethernet, _) => "RoCE".into(),
        (LinkLayer::Infiniband, lid) => format!("InfiniBand, LID {}", shown(lid, |lid| lid.to_string())),
    };
    format!("{port} ({link}), {} on {}", port.address, port.interface)
}

pub fn describe_group(group: &Group) -> String {
    let parts = [
        group.address.map(|address| address.to_string()),
        Some(format!("MGID {}", group.mgid)),
        group.mlid.map(|mlid| format!("MLID {:#06x}", mlid.0)),
        group.mtu_bytes.map(|bytes| format!("MTU {bytes}")),
        group.rate_bits_per_s.map(|rate| units::bit_rate(rate as f64)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn timeline(report: &Report) -> Option<(&'static str, String)> {
    let readiness = report.readiness.as_ref()?;
    let gated = report.receivers.iter().filter(|receiver| receiver.standing == Standing::Gated);
    let mut events: Vec<_> = [
        (readiness.sa.visible_us, "listed by the SA"),
        (gated.filter_map(|receiver| receiver.heard_us).max(), "receivers heard"),
        (readiness.waited_us, "first message"),
    ]
    .into_iter()
    .filter_map(|(at, event)| Some((at?, event)))
    .collect();
    events.sort_unstable();
    let joined = format!("joined in {}", units::time(readiness.join_us as f64));
    let step = |line, (at, event): (u64, &str)| format!("{line} → {event} +{}", units::time(at as f64));
    Some(("Ready", events.into_iter().fold(joined, step)))
}

pub fn sent(report: &Report) -> Option<(&'static str, String)> {
    let (sent, parameters) = (report.sent.as_ref()?, report.parameters.as_ref()?);
    let (messages, time) = (units::plural(sent.messages, "message"), units::time(sent.duration_us as f64));
    let (rate, payload) =
        (shown(sent.messages_per_s, units::message_rate), shown(sent.payload_bits_per_s, units::bit_rate));
    Some((
        "Sent",
        format!("{messages} of {} bytes in {time}: {rate}, {payload}{}", parameters.size_bytes, limit(report)),
    ))
}

fn limit(report: &Report) -> &'static str {
    match report.sent.as_ref().and_then(|sent| sent.limited_by) {
        Some(LimitedBy::Rate) => ", limited by --rate",
        Some(LimitedBy::Sender) => ", limited by the sender",
        Some(LimitedBy::Receiver) => ", limited by a receiver",
        None => "",
    }
}

fn paths(report: &Report) -> impl Iterator<Item = (&'static str, String)> {
    report.paths.iter().map(|entry| {
        let hops = entry.path.hops.iter().map(|hop| {
            let gap = if hop.forwards { "" } else { " DOES NOT FORWARD" };
            format!("[{}] {} (LID {}) [{}]{gap} → ", hop.in_port, hop.switch.description, hop.switch.lid, hop.out_port)
        });
        ("Path", format!("{}{}", hops.collect::<String>(), entry.receiver))
    })
}

fn deliveries(report: &Report) -> Option<String> {
    let mut receivers: Vec<_> = Delivery::by_receiver(&report.deliveries).collect();
    let hidden = receivers.len().saturating_sub(MAX_ROWS);
    if hidden > 0 {
        receivers.sort_by_key(|rows| std::cmp::Reverse((Delivery::lost(rows), Delivery::slowest_ready(rows))));
    }
    let rows = receivers.into_iter().take(MAX_ROWS).map(|rows| {
        let sum = |count: fn(&Delivery) -> u64| units::count(Delivery::sum(rows, count));
        let standing = rows[0].standing;
        let standing = if standing == Standing::Gated { String::new() } else { format!(" ({})", spelling(&standing)) };
        [
            format!("{}{standing}", rows[0].receiver),
            shown(Delivery::slowest_ready(rows), |ready| at_most(rows, ready).to_owned() + &units::time(ready as f64)),
            sum(|delivery| delivery.received),
            shown(Delivery::lost(rows), units::count),
            sum(|delivery| delivery.duplicated),
            sum(|delivery| delivery.reordered),
            sum(|delivery| delivery.corrupted),
            shown(Delivery::rate_per_qp(rows, |delivery| delivery.messages_per_s), units::message_rate),
        ]
    });
    let missing = report.missing_receivers.iter().take(MAX_ROWS).map(|name| {
        let name = format!("{} (missing)", if name == "*" { "any" } else { name });
        std::array::from_fn(|column| if column == 0 { name.clone() } else { UNMEASURED.into() })
    });
    let heading = ["Receiver", "ready in", "received", "lost", "dup", "reorder", "corrupt", "rate"];
    let table = Table::new(heading, rows.chain(missing)).text()?;
    Some(if hidden > 0 { format!("{table}\nand {hidden} more that did no worse") } else { table })
}

/// A receiver that joins long after its sender meets probes that are far apart.
fn at_most(rows: &[Delivery], ready_us: u64) -> &'static str {
    let least_us = rows.iter().filter_map(|row| row.join_to_ready_min_us).max().unwrap_or(0);
    if ready_us > least_us.saturating_mul(2).saturating_add(1000) { "≤ " } else { "" }
}

fn latencies(report: &Report) -> Option<String> {
    let rows = report.latency.iter().map(|at| {
        let times = [at.min_us, at.p50_us, at.p99_us, at.p999_us, at.p9999_us, at.max_us];
        let [min, p50, p99, p999, p9999, max] = times.map(|time| shown(time, units::time));
        [at.name(), units::count(at.answered), min, p50, p99, p999, p9999, max]
    });
    let table = Table::new(["Round trip", "echoes", "min", "p50", "p99", "p99.9", "p99.99", "max"], rows).text()?;
    let clock = printable(&report.latency[0].clock);
    Some(format!("{table}\nby the sender's {clock}, corrected for coordinated omission"))
}

/// The worst first, after a blank line.
pub fn findings(findings: &[Finding]) -> String {
    let table = tables::findings(findings).first(MAX_FINDINGS);
    let mut text = String::from(if findings.is_empty() { "" } else { "\n" });
    for row in &table.rows {
        let _ = writeln!(text, "{}: {}\n  {}", printable(&row[0]), printable(&row[1]), printable(&row[2]));
    }
    text + &table.footnote().map_or(String::new(), |note| note + " in the JSON report\n")
}
