//! A run reduced to one figure for each port and metric. `compare` and every format read a run through this.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{
    measure::median,
    model::{Port, Standing},
    report::{
        Delivery, Report,
        mesh::{Matrix, Mesh},
        settle::{Phase, Settle},
        units,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    Loss,
    Ready,
    Throughput,
    Latency,
    TailLatency,
    MaxRate,
    Join,
    SaVisible,
    Programmed,
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Percent,
    Us,
    MessagesPerS,
}

impl Metric {
    pub fn unit(self) -> Unit {
        match self {
            Self::Loss => Unit::Percent,
            Self::Throughput | Self::MaxRate => Unit::MessagesPerS,
            _ => Unit::Us,
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Ready => "join-to-ready",
            Self::Throughput => "throughput",
            Self::Latency => "latency p50",
            Self::TailLatency => "latency p99",
            Self::MaxRate => "highest rate",
            Self::Join => Phase::Join.title(),
            Self::SaVisible => Phase::SaVisible.title(),
            Self::Programmed => Phase::Programmed.title(),
            Self::Leave => Phase::Leave.title(),
        }
    }

    fn of_phase(phase: Phase) -> Self {
        match phase {
            Phase::Join => Self::Join,
            Phase::SaVisible => Self::SaVisible,
            Phase::Programmed => Self::Programmed,
            Phase::FirstDelivery => Self::Ready,
            Phase::Leave => Self::Leave,
        }
    }
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Percent => percent(value),
            Self::Us => units::time(value),
            Self::MessagesPerS => units::message_rate(value),
        }
    }

    /// 1 when more is worse, and -1 when less is.
    pub fn worse(self) -> f64 {
        if self == Self::MessagesPerS { -1.0 } else { 1.0 }
    }
}

/// Three significant digits, so that one message in a billion does not read as 0.
pub fn percent(value: f64) -> String {
    let decimals = if value == 0.0 { 0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 15.0) as usize };
    let digits = format!("{value:.decimals$}");
    format!("{}%", if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits })
}

/// What identifies a port from one night to the next. Its LID and addresses may change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PortName {
    pub host: String,
    pub device: String,
    pub port: u8,
}

impl From<&Port> for PortName {
    fn from(port: &Port) -> Self {
        Self { host: port.host.clone(), device: port.device.clone(), port: port.port }
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}:{}", self.host, self.device, self.port)
    }
}

/// Whom a figure describes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Subject {
    /// All receivers together, in `settle` and `--find-rate`.
    Group,
    Receiver(PortName),
    /// In a mesh, everything that one port sent.
    Sender(PortName),
}

impl Subject {
    pub fn port(&self) -> Option<&PortName> {
        match self {
            Self::Group => None,
            Self::Receiver(port) | Self::Sender(port) => Some(port),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group => formatter.write_str("all receivers"),
            Self::Receiver(port) => port.fmt(formatter),
            Self::Sender(port) => write!(formatter, "from {port}"),
        }
    }
}

/// One port's part in one run. Processes that share the port count as one, with the worst of their times and rates.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub expected: Option<u64>,
    pub lost: Option<u64>,
    pub ready_us: Option<f64>,
    pub messages_per_s: Option<f64>,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
}

fn combine<T>(first: Option<T>, second: Option<T>, both: fn(T, T) -> T) -> Option<T> {
    first.into_iter().chain(second).reduce(both)
}

impl Figures {
    fn absorb(&mut self, other: &Self) {
        self.expected = combine(self.expected, other.expected, u64::saturating_add);
        self.lost = combine(self.lost, other.lost, u64::saturating_add);
        self.ready_us = combine(self.ready_us, other.ready_us, f64::max);
        self.messages_per_s = combine(self.messages_per_s, other.messages_per_s, f64::min);
        self.p50_us = combine(self.p50_us, other.p50_us, f64::max);
        self.p99_us = combine(self.p99_us, other.p99_us, f64::max);
    }

    pub fn loss_percent(&self) -> Option<f64> {
        Some(self.lost? as f64 * 100.0 / self.expected.filter(|&expected| expected > 0)? as f64)
    }

    fn metrics(&self) -> impl Iterator<Item = (Metric, f64)> + use<> {
        [
            (Metric::Loss, self.loss_percent()),
            (Metric::Ready, self.ready_us),
            (Metric::Throughput, self.messages_per_s),
            (Metric::Latency, self.p50_us),
            (Metric::TailLatency, self.p99_us),
        ]
        .into_iter()
        .filter_map(|(metric, value)| Some((metric, value?)))
    }
}

/// The deliveries of each receiving process that counts towards the verdict. A mesh has its matrices instead.
pub fn gated_deliveries(report: &Report) -> impl Iterator<Item = &[Delivery]> {
    Delivery::by_receiver(&report.deliveries)
        .filter(|rows| report.mesh.is_none() && rows[0].standing == Standing::Gated)
}

/// Every port that counts towards the verdict and took part.
pub fn by_port(report: &Report) -> BTreeMap<Subject, Figures> {
    let mut ports = BTreeMap::<Subject, Figures>::new();
    let receiver = |port: &Port| Subject::Receiver(port.into());
    for rows in gated_deliveries(report) {
        ports.entry(receiver(&rows[0].receiver)).or_default().absorb(&Figures {
            expected: rows.iter().try_fold(0, |sum: u64, delivery| Some(sum.saturating_add(delivery.expected?))),
            lost: Delivery::lost(rows),
            ready_us: Delivery::slowest_ready(rows).map(|ready| ready as f64),
            messages_per_s: Delivery::rate_per_qp(rows, |delivery| delivery.messages_per_s),
            ..Figures::default()
        });
    }
    for entry in report.receivers.iter().filter(|entry| report.settle.is_some() && entry.standing == Standing::Gated) {
        ports.entry(receiver(&entry.port)).or_default();
    }
    if let Some(mesh) = &report.mesh {
        for (column, port) in mesh.ranks.iter().enumerate().filter_map(|(at, rank)| Some((at, rank.port.as_ref()?))) {
            let cells = (0..mesh.senders.len()).map(|row| (row, column));
            ports.entry(receiver(port)).or_default().absorb(&of_cells(report, mesh, cells));
        }
        for (row, port) in (0..mesh.senders.len()).filter_map(|row| Some((row, sender_of(mesh, row)?))) {
            let cells = (0..mesh.ranks.len()).map(|column| (row, column));
            ports.entry(Subject::Sender(port.into())).or_default().absorb(&of_cells(report, mesh, cells));
        }
    }
    for latency in &report.latency {
        if let Some(figures) = ports.get_mut(&receiver(&latency.receiver)) {
            figures.absorb(&Figures { p50_us: latency.p50_us, p99_us: latency.p99_us, ..Figures::default() });
        }
    }
    ports
}

pub fn sender_of(mesh: &Mesh, row: usize) -> Option<&Port> {
    mesh.ranks.get(*mesh.senders.get(row)? as usize)?.port.as_ref()
}

pub fn cell(matrix: &Matrix, row: usize, column: usize) -> Option<u64> {
    *matrix.get(row)?.get(column)?
}

/// Times and rates are medians, so that one slow sender does not accuse every receiver.
fn of_cells(report: &Report, mesh: &Mesh, cells: impl Iterator<Item = (usize, usize)> + Clone) -> Figures {
    let values = |matrix| cells.clone().filter_map(move |(row, column)| cell(matrix, row, column));
    let middle = |matrix| median(&mut values(matrix).map(|value| value as f64).collect::<Vec<_>>());
    let expected = |(row, column)| cell(&mesh.lost, row, column).and(report.expected_in_row(row));
    Figures {
        expected: cells.clone().filter_map(expected).reduce(u64::saturating_add),
        lost: values(&mesh.lost).reduce(u64::saturating_add),
        ready_us: middle(&mesh.join_to_ready_us),
        messages_per_s: middle(&mesh.messages_per_s),
        ..Figures::default()
    }
}

/// The losses of all receivers together, and the worst of their times and rates.
pub fn overall(ports: &BTreeMap<Subject, Figures>) -> Figures {
    let mut all = Figures::default();
    ports.iter().filter(|(subject, _)| matches!(subject, Subject::Receiver(_))).for_each(|(_, one)| all.absorb(one));
    all
}

/// A run's independent values: one for each port and metric, or in `settle` one for each trial.
pub type Samples = BTreeMap<(Subject, Metric), Vec<f64>>;

pub fn samples(report: &Report, ports: &BTreeMap<Subject, Figures>) -> Samples {
    // Searches end at different rates, so their loss and latency cannot be compared.
    let is_comparable = |(metric, _): &(Metric, f64)| {
        report.rate_search.is_none() || matches!(metric, Metric::Ready | Metric::Throughput)
    };
    let of_ports = ports.iter().flat_map(|(subject, figures)| {
        figures.metrics().filter(is_comparable).map(|(metric, value)| ((subject.clone(), metric), vec![value]))
    });
    let found = report.rate_search.as_ref().and_then(|search| search.found_per_s);
    let of_search = found.map(|rate| ((Subject::Group, Metric::MaxRate), vec![rate]));
    of_ports.chain(of_search).chain(report.settle.iter().flat_map(of_trials)).collect()
}

/// An unfinished trial counts as the timeout, which it took at least.
fn of_trials(settle: &Settle) -> impl Iterator<Item = ((Subject, Metric), Vec<f64>)> {
    settle.phases.iter().map(|times| {
        let finished = settle.trials.iter().filter_map(|trial| trial.time_us(times.phase));
        let unfinished = settle.trials.iter().take(times.unfinished as usize).map(|_| settle.trial_timeout_us);
        ((Subject::Group, Metric::of_phase(times.phase)), finished.chain(unfinished).map(|time| time as f64).collect())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_share_keeps_its_digits() {
        assert_eq!([0.0, 1e-7, 0.25, 20.04, 100.0].map(super::percent), ["0%", "0.0000001%", "0.25%", "20%", "100%"]);
    }
}
