//! Judges the current runs against the baseline.

use std::collections::{BTreeMap, HashMap};

use anyhow::{bail, ensure};
use serde::Serialize;

pub use super::changes::Change;
use super::{
    gross,
    runs::{Runs, SetupRuns},
    shift,
    tolerance::Tolerance,
};
use crate::{
    measure::median,
    report::{
        formats::{
            figures::{Metric, Subject, Unit},
            setup::{RunSetup, spelling},
        },
        units,
    },
};

/// The chance that noise alone makes any row a regression. It leaves room under 1 in 50 for runs that are not quite
/// independent, and still lets five runs a side decide for one receiver.
pub const FALSE_ALARM_RISK: f64 = 1.0 / 80.0;
/// The chance that a real change which lies within the tolerance is called a regression, in one row.
const TOLERANCE_RISK: f64 = 1.0 / 20.0;
/// Stands in for a rate of 0, which has no logarithm.
const LOWEST_RATE: f64 = 1e-3;

pub struct Rules<'a> {
    pub tolerances: &'a [Tolerance],
    /// An unclear row counts as too few runs.
    pub strict: bool,
    /// Runs may be missing from an invocation of `send`.
    pub partial: bool,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub verdict: Conclusion,
    pub baseline_runs: u64,
    pub current_runs: u64,
    /// On each side, for an interval in every row.
    pub runs_needed: usize,
    pub false_alarm_risk: f64,
    pub rows: Vec<Row>,
    /// Runs and receivers that are missing or failed.
    pub problems: Vec<String>,
    pub notes: Vec<String>,
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Pass,
    Fail,
    TooFewRuns,
}

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Judgement {
    /// The whole interval is worse than the baseline, and with 95% confidence by more than the tolerance. Or runs
    /// are grossly worse.
    Regressed,
    TooFewRuns,
    /// Part of the interval is worse than the tolerance.
    Unclear,
    /// The whole interval is better than the baseline, by more than the tolerance.
    Improved,
    /// No part of the interval is worse than the tolerance.
    Ok,
}

/// Changes and tolerances are in microseconds for times, in percent of the baseline for rates, and in percent of the
/// messages for loss.
#[derive(Debug, Serialize)]
pub struct Row {
    pub setup: String,
    pub subject: Subject,
    pub metric: Metric,
    pub unit: Unit,
    pub baseline_runs: usize,
    pub current_runs: usize,
    /// Medians.
    pub baseline: f64,
    pub current: Option<f64>,
    pub change: Option<f64>,
    pub interval: Option<[f64; 2]>,
    pub tolerance: f64,
    /// Set where current runs are so much worse that the row has regressed whatever its interval.
    pub gross_runs: Option<usize>,
    pub verdict: Judgement,
}

/// One metric's values on both sides.
struct Question<'a> {
    setup: &'a str,
    key: &'a (Subject, Metric),
    baseline: &'a [f64],
    current: &'a [f64],
    /// In the shortest current run.
    messages: u64,
}

/// Fails when the two sides are not comparable.
pub fn compare(baseline: &Runs, current: &Runs, rules: &Rules) -> anyhow::Result<Comparison> {
    if let (0, Some(failure)) = (baseline.count(), baseline.failures.first()) {
        bail!("no run of the baseline was measured to its end: {}", crate::model::printable(failure));
    }
    ensure!(baseline.count() > 0, "no run of the baseline measured a receiver that counts towards its verdict");
    check_setups(baseline, current)?;
    let titles = RunSetup::titles(baseline.series.keys());
    let (mut problems, mut notes) = (current.failures.clone(), notes(baseline, current));
    problems.extend(missing_runs(baseline, current).filter(|_| !rules.partial));
    let mut questions = Vec::new();
    let mut setups: Vec<_> = baseline.series.iter().collect();
    setups.sort_by_key(|(setup, _)| setup.size_bytes());
    for (setup, before) in setups {
        let title = titles[setup].as_str();
        let Some(after) = current.series.get(setup) else {
            problems
                .push(format!("{title}: the baseline has {}, and none is current", units::plural(before.runs, "run")));
            continue;
        };
        check_attendance(title, before, after, &mut problems, &mut notes);
        for (key @ (subject, metric), values) in &before.samples {
            let is_present = *subject == Subject::Group || after.attendance.contains_key(subject);
            if is_present && !values.is_empty() && !Tolerance::of(*metric, rules.tolerances).is_off() {
                let current = after.samples.get(key).map_or(&[][..], Vec::as_slice);
                questions.push(Question {
                    setup: title,
                    key,
                    baseline: values,
                    current,
                    messages: after.fewest_messages.unwrap_or(u64::MAX),
                });
            }
        }
    }

    // Bonferroni's division holds however the rows depend on one another.
    let risk = FALSE_ALARM_RISK / questions.len().max(1) as f64;
    let mut trims = HashMap::new();
    let answer = |question: &Question| {
        let sizes = (question.baseline.len(), question.current.len());
        let for_sizes = || [risk, TOLERANCE_RISK].map(|risk| shift::trim(sizes.0, sizes.1, risk));
        question.answer(*trims.entry(sizes).or_insert_with(for_sizes), rules)
    };
    let rows: Vec<_> = questions.iter().map(answer).collect();
    notes.splice(0..0, rows.iter().filter_map(Row::on_gross_runs));
    let verdict = match rows.iter().map(|row| row.verdict).min() {
        _ if !problems.is_empty() => Conclusion::Fail,
        Some(Judgement::Regressed) => Conclusion::Fail,
        Some(Judgement::TooFewRuns) => Conclusion::TooFewRuns,
        Some(Judgement::Unclear) if rules.strict => Conclusion::TooFewRuns,
        _ => Conclusion::Pass,
    };
    Ok(Comparison {
        verdict,
        baseline_runs: baseline.count(),
        current_runs: current.count(),
        runs_needed: shift::runs_needed(risk),
        false_alarm_risk: FALSE_ALARM_RISK,
        rows,
        problems,
        notes,
        changes: baseline.facts.changes_to(&current.facts),
    })
}

impl Question<'_> {
    fn answer(&self, trims: [Option<u64>; 2], rules: &Rules) -> Row {
        let (subject, metric) = self.key.clone();
        let unit = metric.unit();
        let (mut before, mut after) = (self.baseline.to_vec(), self.current.to_vec());
        let (baseline, current) = (median(&mut before).unwrap_or_default(), median(&mut after));
        let tolerance = Tolerance::of(metric, rules.tolerances).allowed(baseline);
        let gross_runs = gross::runs(unit, &before, &after, tolerance, self.messages);
        let as_ratio = unit == Unit::MessagesPerS;
        if as_ratio {
            before.iter_mut().chain(&mut after).for_each(|rate| *rate = rate.max(LOWEST_RATE).ln());
        }
        let change = |shift: f64| if as_ratio { shift.exp_m1() * 100.0 } else { shift };
        let [interval, likely] = trims.map(|trim| Some(shift::interval(&before, &after, trim?).map(change)));
        let harm = |ends: [f64; 2]| if unit.worse() > 0.0 { ends } else { [-ends[1], -ends[0]] };
        let judged = interval.zip(likely).map(|(ends, likely)| judge(harm(ends), harm(likely)[0], tolerance));
        Row {
            setup: self.setup.into(),
            subject,
            metric,
            unit,
            baseline_runs: before.len(),
            current_runs: after.len(),
            baseline,
            current,
            change: current.map(|_| change(shift::estimate(&before, &after))),
            interval,
            tolerance,
            gross_runs,
            verdict: gross_runs.map(|_| Judgement::Regressed).or(judged).unwrap_or(Judgement::TooFewRuns),
        }
    }
}

impl Row {
    /// For a regression that the row's own figures do not show.
    fn on_gross_runs(&self) -> Option<String> {
        let is_plain =
            self.interval.is_some_and(|ends| ends.iter().all(|end| end * self.unit.worse() > self.tolerance));
        let (runs, all) = (self.gross_runs.filter(|_| !is_plain)?, units::plural(self.current_runs as u64, "run"));
        let (setup, subject, metric) = (&self.setup, &self.subject, spelling(&self.metric));
        Some(format!("{setup}: {metric} at {subject} is grossly worse than the baseline in {runs} of {all}"))
    }
}

/// Worse is positive. The interval rules out noise in all rows at once, which is what keeps false alarms rare. How
/// large a real change is needs less proof: `likely_least` is its lower bound at `TOLERANCE_RISK`.
fn judge([least, most]: [f64; 2], likely_least: f64, tolerance: f64) -> Judgement {
    // The margin keeps a change of exactly the tolerance inside it, whichever way it was rounded.
    let limit = tolerance * (1.0 + 1e-9);
    if least > 0.0 && likely_least > limit {
        Judgement::Regressed
    } else if most > limit {
        Judgement::Unclear
    } else if most < -limit {
        Judgement::Improved
    } else {
        Judgement::Ok
    }
}

/// Every current setup needs a baseline. One that only the baseline has is a missing run when it is another size or
/// another command, and otherwise a mistake.
fn check_setups(baseline: &Runs, current: &Runs) -> anyhow::Result<()> {
    fn nearest<'a>(setup: &RunSetup, side: &'a Runs) -> Option<&'a RunSetup> {
        side.series.keys().min_by_key(|other| (!other.is_same_command(setup), other.differences(setup).len()))
    }
    let mut new = current.series.keys().filter(|setup| !baseline.series.contains_key(setup));
    let gone = baseline.series.keys().filter(|setup| !current.series.contains_key(setup));
    let mismatch = new.find_map(|after| Some((nearest(after, baseline)?, after))).or_else(|| {
        gone.filter_map(|before| Some((before, nearest(before, current)?)))
            .find(|(before, after)| before.is_same_command(after) && !before.differs_only_in_size(after))
    });
    let Some((before, after)) = mismatch else { return Ok(()) };
    let differences = before.differences(after).into_iter().map(|name| {
        format!("{name} is {} in the baseline and {} in the current runs", before.get(name), after.get(name))
    });
    bail!(
        "the runs were made with different parameters: {}. Repeat them with the same flags, or make a new baseline",
        differences.collect::<Vec<_>>().join("; ")
    )
}

fn missing_runs<'a>(baseline: &'a Runs, current: &'a Runs) -> impl Iterator<Item = String> {
    current.invocations.iter().filter_map(|(id, (file, planned, seen))| {
        let found = baseline.invocations.get(id).map_or(seen.len(), |(_, _, others)| seen.union(others).count()) as u64;
        (found < *planned).then(|| {
            let missing = units::plural(planned - found, "run");
            format!("{file} is missing {missing} of the {planned} that send set out to make; --partial allows that")
        })
    })
}

fn check_attendance(
    title: &str,
    before: &SetupRuns,
    after: &SetupRuns,
    problems: &mut Vec<String>,
    notes: &mut Vec<String>,
) {
    for (subject, &attended) in &before.attendance {
        let found = after.attendance.get(subject).copied().unwrap_or(0);
        // A port that is in only some baseline runs, as with two senders in one folder, need not be in all now.
        if found == 0 || found < after.runs && attended >= before.runs {
            let (absent, runs) = (after.runs - found, units::plural(after.runs, "current run"));
            problems.push(format!("{title}: {subject} is missing from {absent} of {runs}"));
        }
    }
    let new = after.attendance.keys().filter(|subject| !before.attendance.contains_key(subject));
    notes.extend(new.map(|subject| format!("{title}: {subject} is new, and has no baseline")));
}

fn notes(baseline: &Runs, current: &Runs) -> Vec<String> {
    let counts = BTreeMap::from([
        ("of the baseline did not pass", baseline.failures.len() as u64),
        ("only repeated another, and counted once", baseline.copies + current.copies),
        ("stood on both sides, and left the baseline", baseline.left_out),
        ("stood on both sides, and the baseline has no others", baseline.ids.intersection(&current.ids).count() as u64),
    ]);
    let noted = counts.into_iter().filter(|&(_, count)| count > 0);
    noted.map(|(what, count)| format!("{} {what}", units::plural(count, "run"))).collect()
}

#[cfg(test)]
mod tests;
