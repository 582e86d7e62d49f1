//! The tables that the terminal, the HTML page and the Markdown share.

use std::{cmp::Reverse, time::Duration};

use comfy_table::CellAlignment;

use super::{
    figures::{self, Figures, Subject},
    setup::spelling,
};
use crate::{
    model::printable,
    report::{
        Finding, Report, Verdict,
        settle::{Phase, Settle},
        units::{self, shown},
    },
};

/// A longer table keeps its first rows, so the worst come first.
pub const MAX_ROWS: usize = 32;

/// Cells hold raw text, which each format escapes.
pub struct Table {
    pub heading: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    /// Rows that were left out.
    pub hidden: usize,
}

impl Table {
    pub fn new<const N: usize>(heading: [&'static str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self { heading: heading.into(), rows: rows.into_iter().map(Vec::from).collect(), hidden: 0 }
    }

    pub fn first(mut self, rows: usize) -> Self {
        self.hidden += self.rows.len().saturating_sub(rows);
        self.rows.truncate(rows);
        self
    }

    /// For a terminal, without borders: the first column to the left, numbers to the right. `None` without rows.
    pub fn text(&self) -> Option<String> {
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING).set_header(self.heading.clone());
        table.add_rows(self.rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            column.set_cell_alignment(if index == 0 { CellAlignment::Left } else { CellAlignment::Right });
        }
        (!self.rows.is_empty()).then(|| table.trim_fmt())
    }

    pub fn footnote(&self) -> Option<String> {
        (self.hidden > 0).then(|| format!("and {} more", units::count(self.hidden as u64)))
    }
}

/// The worst verdict, and how many runs passed.
pub fn headline(reports: &[Report]) -> (Verdict, String) {
    let worst = reports.iter().map(|report| report.verdict).max().unwrap_or(Verdict::Pass);
    let passed = reports.iter().filter(|report| report.verdict == Verdict::Pass).count() as u64;
    let runs = units::plural(reports.len() as u64, "run");
    (worst, format!("{}: {} of {runs} passed", worst.word(), units::count(passed)))
}

/// The runs with their numbers, from 1: those that did not pass first, then the latest first.
pub fn by_interest(reports: &[Report]) -> Vec<(usize, &Report)> {
    let mut runs: Vec<_> = (1..).zip(reports).collect();
    runs.sort_by_key(|&(number, report)| (report.verdict == Verdict::Pass, Reverse(number)));
    runs
}

pub fn labels(report: &Report) -> String {
    report.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

pub fn cells(figures: &Figures) -> [String; 5] {
    [
        shown(figures.lost, units::count),
        shown(figures.loss_percent(), figures::percent),
        shown(figures.ready_us, units::time),
        shown(figures.messages_per_s, units::message_rate),
        shown(figures.p99_us, units::time),
    ]
}

/// A row for each run, with its worst receiver's times and rate. Past `limit`, the runs of most interest.
pub fn runs(reports: &[Report], limit: usize) -> Table {
    let mut chosen = by_interest(reports);
    chosen.truncate(limit);
    chosen.sort_by_key(|&(number, _)| number);
    let row = |&(number, report): &(usize, &Report)| {
        let mut overall = figures::overall(&figures::by_port(report));
        let mut phases = report.settle.iter().flat_map(|settle| &settle.phases);
        let slowest_trial = phases.find(|times| times.phase == Phase::FirstDelivery).and_then(|times| times.max_us);
        overall.ready_us = overall.ready_us.or(slowest_trial.map(|time| time as f64));
        let [lost, _, ready, rate, p99] = cells(&overall);
        let size = shown(report.parameters.as_ref(), |parameters| format!("{} B", parameters.size_bytes));
        let (verdict, started) = (report.verdict.word().into(), report.started_at.clone());
        [number.to_string(), verdict, started, spelling(&report.role), size, lost, ready, rate, p99, labels(report)]
    };
    let heading = ["Run", "Verdict", "Started", "Role", "Size", "Lost", "Ready in", "Rate", "p99", "Labels"];
    Table { hidden: reports.len() - chosen.len(), ..Table::new(heading, chosen.iter().map(row)) }
}

/// Everything that one run has a table for.
pub fn of_run(report: &Report) -> impl Iterator<Item = Table> {
    let settle = report.settle.iter().filter(|settle| !settle.trials.is_empty());
    let settle = settle.flat_map(|settle| [phases(settle), sleeps(settle)]);
    let rest = [search(report), search_steps(report), findings(&report.findings)];
    [ports(report)].into_iter().chain(settle).chain(rest).map(|table| table.first(MAX_ROWS))
}

fn ports(report: &Report) -> Table {
    let mut ports: Vec<_> = figures::by_port(report).into_iter().filter(|_| report.settle.is_none()).collect();
    if ports.len() > MAX_ROWS {
        ports.sort_by_key(|(_, figures)| Reverse((figures.lost, figures.ready_us.map(|ready| ready as u64))));
    }
    let row = |name: String, figures: &Figures| {
        let [lost, share, ready, rate, p99] = cells(figures);
        [name, lost, share, ready, rate, p99]
    };
    let unheard = report.mesh.iter().flat_map(|mesh| &mesh.never_heard).map(|rank| format!("rank {rank}"));
    let missing = report.missing_receivers.iter().cloned().chain(unheard);
    let missing = missing.map(|name| row(format!("{name} (missing)"), &Figures::default()));
    let present = ports.iter().map(|(subject, figures): &(Subject, Figures)| row(subject.to_string(), figures));
    Table::new(["Port", "Lost", "Loss", "Ready in", "Rate", "p99"], missing.chain(present))
}

pub fn phases(settle: &Settle) -> Table {
    let rows = settle.phases.iter().map(|times| {
        let [min, p50, p90, p99, max] = [times.min_us, times.p50_us, times.p90_us, times.p99_us, times.max_us]
            .map(|time| time.map_or("never".into(), |time| units::time(time as f64)));
        [times.phase.title().into(), min, p50, p90, p99, max, units::count(times.unfinished)]
    });
    Table::new(["Phase", "min", "p50", "p90", "p99", "max", "unfinished"], rows)
}

pub fn sleeps(settle: &Settle) -> Table {
    let row = |wait: String, lossy: u64| {
        [wait, units::count(lossy), format!("{:.1}%", lossy as f64 * 100.0 / settle.trials.len() as f64)]
    };
    let fixed = settle.sleeps.iter().map(|sleep| match sleep.sleep_us {
        0 => row("not at all".into(), sleep.lossy_trials),
        time => row(format!("sleeping {:?}", Duration::from_micros(time)), sleep.lossy_trials),
    });
    let for_sa = settle.lossy_after_sa.map(|lossy| row("for the SA alone".into(), lossy));
    Table::new(["Waiting", "trials with loss", "share"], fixed.chain(for_sa))
}

fn search(report: &Report) -> Table {
    let found = report.rate_search.iter().map(|search| [search.found_per_s, Some(search.max_per_s)]);
    Table::new(
        ["Highest rate", "Searched up to"],
        found.map(|rates| rates.map(|rate| shown(rate, units::message_rate))),
    )
}

pub fn search_steps(report: &Report) -> Table {
    let rows = report.rate_search.iter().flat_map(|search| &search.steps).map(|step| {
        let kind = if step.confirmation { "confirm" } else { "try" };
        let [asked, sent] = [step.asked_per_s, step.sent_per_s].map(units::message_rate);
        [kind.into(), asked, sent, units::count(step.lost), if step.passed { "pass" } else { "fail" }.into()]
    });
    Table::new(["Search", "asked", "sent", "lost", "result"], rows)
}

/// The worst first.
pub fn findings(findings: &[Finding]) -> Table {
    let mut findings: Vec<_> = findings.iter().collect();
    findings.sort_by_key(|finding| Reverse(finding.severity));
    let rows = findings.into_iter().map(|finding| {
        [format!("{} {}", spelling(&finding.severity), finding.code), finding.message.clone(), finding.advice.clone()]
    });
    Table::new(["Finding", "What was seen", "What to do"], rows)
}

/// The counters that moved during the run, and the settings that changed.
pub fn congestion(report: &Report) -> Table {
    let mut rows = Vec::new();
    for entry in &report.congestion {
        let switch = entry.snapshot.switch_port.iter().map(|port| (port.to_string(), &port.readings));
        for (place, readings) in [(entry.port.to_string(), &entry.snapshot.readings)].into_iter().chain(switch) {
            for (name, counter) in readings.counters.iter().filter(|(_, counter)| counter.delta != Some(0)) {
                let delta = counter.delta.map(|delta| format!("+{}", units::count(delta)));
                let change = delta.into_iter().chain(counter.irregularity.iter().map(spelling)).collect::<Vec<_>>();
                let [before, after] = [counter.before, counter.after].map(units::count);
                rows.push([place.clone(), name.clone(), before, after, change.join(", ")]);
            }
            for (name, before) in &readings.settings_before {
                let after = shown(readings.settings.get(name), u64::to_string);
                rows.push([place.clone(), name.clone(), before.to_string(), after, "setting".into()]);
            }
        }
    }
    Table::new(["Port", "Counter", "Before", "After", "Change"], rows).first(2 * MAX_ROWS)
}
