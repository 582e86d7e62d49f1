//! OpenMetrics gauges of the latest run of each kind. They carry no timestamps, which node_exporter's textfile
//! collector refuses.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use super::{
    figures::{self, Subject},
    setup::{RunSetup, spelling},
};
use crate::{
    model::{Port, printable},
    report::{Report, Verdict},
};

/// A gauge's name after the prefix, and its help.
type Family = (&'static str, &'static str);

const PASSED: Family = ("passed", "1 when the latest run passed.");
const STARTED: Family = ("start_time_seconds", "When the latest run began, since 1970.");
const LABEL: Family = ("label", "1 for each --label of the latest run.");
const MISSING: Family = ("missing_receivers", "Wanted receivers and ranks that gave no account.");
const EXPECTED: Family = ("expected_messages", "Messages that should have arrived.");
const LOST: Family = ("lost_messages", "Messages that did not arrive intact.");
const READY: Family = ("join_to_ready_seconds", "From the later join to the first probe that got through.");
const RATE: Family = ("messages_per_second", "The rate at which messages arrived.");
const ROUND_TRIP: Family = ("round_trip_seconds", "Percentiles of the round trip under load.");
const HIGHEST_RATE: Family = ("highest_rate_messages_per_second", "What --find-rate found.");
const SETTLE: Family = ("settle_seconds", "Percentiles of each phase of a join.");
const COUNTER: Family = ("port_increase", "How far a port's counter rose during the run.");

/// The value of each family's label sets. A series may appear only once.
#[derive(Default)]
struct Gauges(BTreeMap<Family, BTreeMap<String, f64>>);

impl Gauges {
    fn set(&mut self, family: Family, labels: &[&str], value: Option<f64>) {
        if let Some(value) = value.filter(|value| value.is_finite()) {
            self.0.entry(family).or_default().insert(labels.join(","), value);
        }
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
}

fn port_labels(port: &figures::PortName) -> String {
    format!("{},{},port=\"{}\"", label("host", &port.host), label("device", &port.device), port.port)
}

/// `reports` are in order of time.
pub fn render(reports: &[Report]) -> String {
    let setups: Vec<_> = reports.iter().map(RunSetup::of).collect();
    let titles = RunSetup::titles(&setups);
    let mut latest = BTreeMap::new();
    for (report, setup) in reports.iter().zip(&setups) {
        let run = [
            label("role", &spelling(&report.role)),
            label("reporter", &report.port.as_ref().map_or(String::new(), Port::to_string)),
            label("session", report.session.as_deref().unwrap_or_default()),
            label("setup", &titles[setup]),
        ];
        latest.insert(run.join(","), report);
    }
    let mut gauges = Gauges::default();
    for (run, report) in latest {
        of_run(&mut gauges, &run, report);
        of_ports(&mut gauges, &run, report);
    }
    let mut text = String::new();
    for ((name, help), series) in gauges.0 {
        text += &format!("# HELP mcast_probe_{name} {help}\n# TYPE mcast_probe_{name} gauge\n");
        text.extend(series.iter().map(|(labels, value)| format!("mcast_probe_{name}{{{labels}}} {value}\n")));
    }
    text + "# EOF\n"
}

fn seconds(micros: Option<f64>) -> Option<f64> {
    micros.map(|micros| micros / 1e6)
}

fn of_run(gauges: &mut Gauges, run: &str, report: &Report) {
    let started =
        humantime::parse_rfc3339_weak(&report.started_at).ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    let missing = report.missing_receivers.len().max(report.mesh.as_ref().map_or(0, |mesh| mesh.never_heard.len()));
    gauges.set(PASSED, &[run], Some(f64::from(report.verdict == Verdict::Pass)));
    gauges.set(STARTED, &[run], started.map(|since| since.as_secs_f64()));
    gauges.set(MISSING, &[run], Some(missing as f64));
    gauges.set(HIGHEST_RATE, &[run], report.rate_search.as_ref().and_then(|search| search.found_per_s));
    for (key, value) in &report.labels {
        gauges.set(LABEL, &[run, &label("key", key), &label("value", value)], Some(1.0));
    }
    for times in report.settle.iter().flat_map(|settle| &settle.phases) {
        for (percentile, time) in
            [("50", times.p50_us), ("90", times.p90_us), ("99", times.p99_us), ("100", times.max_us)]
        {
            let labels = [run, &label("phase", &spelling(&times.phase)), &label("percentile", percentile)];
            gauges.set(SETTLE, &labels, seconds(time.map(|time| time as f64)));
        }
    }
}

fn of_ports(gauges: &mut Gauges, run: &str, report: &Report) {
    for (subject, figures) in figures::by_port(report) {
        let direction = label("direction", if matches!(subject, Subject::Sender(_)) { "out" } else { "in" });
        let port = subject.port().map(port_labels).unwrap_or_default();
        let labels = [run, &port, &direction];
        gauges.set(EXPECTED, &labels, figures.expected.map(|count| count as f64));
        gauges.set(LOST, &labels, figures.lost.map(|count| count as f64));
        gauges.set(READY, &labels, seconds(figures.ready_us));
        gauges.set(RATE, &labels, figures.messages_per_s);
        for (percentile, time) in [("50", figures.p50_us), ("99", figures.p99_us)] {
            gauges.set(ROUND_TRIP, &[run, &port, &label("percentile", percentile)], seconds(time));
        }
    }
    for entry in &report.congestion {
        let port = port_labels(&(&entry.port).into());
        for (name, counter) in &entry.snapshot.readings.counters {
            gauges.set(COUNTER, &[run, &port, &label("counter", name)], counter.delta.map(|delta| delta as f64));
        }
    }
}
