//! JUnit XML: a suite for each run, with a case for its verdict and one for each receiver.

use maud::html;

use super::{figures, setup::RunSetup};
use crate::{
    model::printable,
    report::{Delivery, Finding, Report, Severity, Verdict},
};

pub struct Suite {
    pub name: String,
    pub properties: Vec<(String, String)>,
    pub cases: Vec<Case>,
}

pub struct Case {
    pub name: String,
    pub outcome: CaseResult,
    /// Why it did not pass, or what was measured.
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaseResult {
    Passed,
    Failed,
    /// It could not be measured.
    Error,
    Skipped,
}

/// XML 1.0 has no way to write most control characters, nor these two.
fn text(value: &str) -> String {
    printable(value).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

pub fn document(suites: &[Suite]) -> String {
    let count = |suite: &Suite, outcome| suite.cases.iter().filter(|case| case.outcome == outcome).count();
    let root = html! {
        testsuites name="mcast-probe" {
            @for suite in suites {
                "\n"
                testsuite name=(text(&suite.name)) tests=(suite.cases.len()) failures=(count(suite, CaseResult::Failed))
                    errors=(count(suite, CaseResult::Error)) skipped=(count(suite, CaseResult::Skipped)) {
                    properties { @for (name, value) in &suite.properties { property name=(text(name)) value=(text(value)) {} } }
                    @for case in &suite.cases {
                        @let message = text(&case.message);
                        "\n"
                        testcase classname=(text(&suite.name)) name=(text(&case.name)) {
                            @match case.outcome {
                                CaseResult::Passed => { @if !message.is_empty() { system-out { (message) } } }
                                CaseResult::Failed => { failure message=(message) { (message) } }
                                CaseResult::Error => { error message=(message) { (message) } }
                                CaseResult::Skipped => { skipped message=(message) {} }
                            }
                        }
                    }
                }
            }
        }
    };
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{}\n", root.into_string())
}

/// Gives the findings on one receiver's deliveries. A saved finding does not say which receiver it is about.
pub type Judge = fn(&Report, &[Delivery]) -> Vec<Finding>;

pub fn render(reports: &[Report], judge: Judge) -> String {
    let setups: Vec<_> = reports.iter().map(RunSetup::of).collect();
    let titles = RunSetup::titles(&setups);
    let suite = |(index, report): (usize, &Report)| {
        let labels = report.labels.iter().map(|(key, value)| (format!("label.{key}"), value.clone()));
        Suite {
            name: format!("{} run {}", titles[&setups[index]], index + 1),
            properties: [("started_at".into(), report.started_at.clone())].into_iter().chain(labels).collect(),
            cases: cases(report, judge),
        }
    };
    document(&reports.iter().enumerate().map(suite).collect::<Vec<_>>())
}

fn errors(findings: &[Finding]) -> String {
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error);
    errors
        .map(|finding| format!("{}: {}. {}", finding.code, finding.message, finding.advice))
        .collect::<Vec<_>>()
        .join(" ")
}

fn cases(report: &Report, judge: Judge) -> Vec<Case> {
    let outcome = match report.verdict {
        Verdict::Pass => CaseResult::Passed,
        Verdict::Fail => CaseResult::Failed,
        Verdict::NotReady | Verdict::Error | Verdict::Interrupted => CaseResult::Error,
    };
    let receivers = figures::gated_deliveries(report).map(|rows| {
        let message = errors(&judge(report, rows));
        let outcome = match (message.is_empty(), rows[0].lost) {
            (false, _) => CaseResult::Failed,
            (true, None) => CaseResult::Skipped,
            (true, Some(_)) => CaseResult::Passed,
        };
        Case { name: rows[0].receiver.to_string(), outcome, message }
    });
    let missing = report.missing_receivers.iter().map(|host| Case {
        name: host.clone(),
        outcome: CaseResult::Failed,
        message: "this receiver gave no account".into(),
    });
    let verdict = Case { name: "verdict".into(), outcome, message: errors(&report.findings) };
    [verdict].into_iter().chain(receivers).chain(missing).collect()
}
