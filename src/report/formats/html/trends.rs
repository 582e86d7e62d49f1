//! Each metric from run to run, and across message sizes.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::chart::{self, Axis, Line};
use crate::{
    measure::median,
    model::printable,
    report::{
        Report, Verdict,
        formats::{
            figures::{self, Metric, Subject},
            setup::RunSetup,
        },
        units,
    },
};

const MAX_SETUPS: usize = 16;

/// For each metric and port, its value at each x.
type Points = BTreeMap<Metric, BTreeMap<Subject, Vec<(f64, f64)>>>;

pub fn render(reports: &[Report]) -> Markup {
    let mut setups = BTreeMap::<RunSetup, Vec<(usize, &Report)>>::new();
    for (number, report) in (1..).zip(reports).filter(|(_, report)| report.verdict <= Verdict::Fail) {
        setups.entry(RunSetup::of(report)).or_default().push((number, report));
    }
    let titles = RunSetup::titles(setups.keys());
    let mut repeated: Vec<_> = setups.iter().filter(|(_, runs)| runs.len() > 1).collect();
    repeated.sort_by_key(|(_, runs)| runs[0].0);
    html! {
        (by_size(&setups))
        @for (setup, runs) in repeated.iter().take(MAX_SETUPS) {
            h2 { "Trends: " (printable(&titles[setup])) }
            (over_runs(runs))
        }
        @if repeated.len() > MAX_SETUPS { p.note { "The first " (MAX_SETUPS) " of " (repeated.len()) " setups are drawn." } }
    }
}

fn points<'a>(runs: impl Iterator<Item = (f64, &'a Report)>) -> Points {
    let mut points = Points::new();
    for (x, report) in runs {
        for ((subject, metric), mut values) in figures::samples(report, &figures::by_port(report)) {
            let point = median(&mut values).map(|value| (x, value));
            points.entry(metric).or_default().entry(subject).or_default().extend(point);
        }
    }
    points
}

fn charts(points: Points, x_axis: impl Fn() -> Axis, note: &str) -> Markup {
    let chart = |(metric, subjects): (Metric, BTreeMap<Subject, Vec<(f64, f64)>>)| {
        let mut lines: Vec<_> =
            subjects.into_iter().map(|(subject, points)| Line { name: subject.to_string(), points }).collect();
        if lines.len() > chart::MAX_LINES {
            let worst =
                |line: &Line| line.points.iter().map(|at| at.1 * metric.unit().worse()).fold(f64::MIN, f64::max);
            lines.sort_by(|a, b| worst(b).total_cmp(&worst(a)));
        }
        let y_axis = Axis::linear(chart::ys(&lines), |value| metric.unit().show(value));
        chart::lines(metric.title(), "", (x_axis(), y_axis), &lines)
    };
    html! { p.note { (printable(note)) } div.figures { @for entry in points { (chart(entry)) } } }
}

fn over_runs(runs: &[(usize, &Report)]) -> Markup {
    let (first, last) = (runs[0], runs[runs.len() - 1]);
    let marked: BTreeSet<_> = (0..=3).map(|third| runs[(runs.len() - 1) * third / 3].0).collect();
    let axis = || Axis::with_ticks(marked.iter().map(|&run| (run as f64, format!("run {run}"))).collect());
    let count = units::plural(runs.len() as u64, "run");
    let note = format!("{count} from {} to {}.", first.1.started_at, last.1.started_at);
    charts(points(runs.iter().map(|&(number, report)| (number as f64, report))), axis, &note)
}

/// Drawn when the setups differ in size alone.
fn by_size(setups: &BTreeMap<RunSetup, Vec<(usize, &Report)>>) -> Markup {
    let Some(first) = setups.keys().next() else { return html! {} };
    if setups.len() < 2 || !setups.keys().all(|setup| setup.differs_only_in_size(first)) {
        return html! {};
    }
    let size = |report: &Report| report.parameters.as_ref().map_or(0, |parameters| parameters.size_bytes);
    let mut runs: Vec<_> = setups.values().flatten().map(|&(_, report)| report).collect();
    runs.sort_by_key(|report| size(report));
    let mut points = points(runs.iter().map(|&report| (f64::from(size(report)).log2(), report)));
    for line in points.values_mut().flat_map(BTreeMap::values_mut) {
        let middle =
            |same: &[(f64, f64)]| Some((same[0].0, median(&mut same.iter().map(|point| point.1).collect::<Vec<_>>())?));
        *line = line.chunk_by(|a, b| a.0 == b.0).filter_map(middle).collect();
    }
    let sizes: Vec<_> = runs.iter().map(|report| size(report)).collect::<BTreeSet<_>>().into_iter().collect();
    let marked: BTreeSet<_> = (0..=3).map(|third| sizes[(sizes.len() - 1) * third / 3]).collect();
    let axis = || Axis::with_ticks(marked.iter().map(|&size| (f64::from(size).log2(), format!("{size} B"))).collect());
    html! { h2 { "By message size" } (charts(points, axis, "The median over the runs of each size.")) }
}
