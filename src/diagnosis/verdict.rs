//! A run's verdict, which follows from its findings alone.

use std::collections::HashSet;

use super::{Code, Finding, Section};
use crate::report::{Report, Verdict, settle::TrialOutcome};

pub fn interrupted() -> Finding {
    Code::Interrupted.finding("stopped by a signal", "The report holds what had been measured.")
}

/// Sets the report's findings, and its verdict to the worst that their errors give. The first error that gives that
/// verdict goes to the front, and repeats are dropped.
pub fn conclude(report: &mut Report, findings: &[Finding]) {
    let mut trials = report.settle.iter().flat_map(|settle| &settle.trials);
    let has_refused_trial = trials.any(|trial| trial.outcome == TrialOutcome::Refused);
    let verdict_of = |finding: &Finding| match finding.code.entry() {
        _ if !finding.is_error() => Verdict::Pass,
        // A refused join fails only its own trial, and `settle` goes on.
        entry if has_refused_trial && matches!(entry.section, Section::Join | Section::Sa) => Verdict::Fail,
        entry => entry.verdict,
    };
    report.verdict = findings.iter().map(verdict_of).max().unwrap_or(Verdict::Pass);
    let cause = findings.iter().find(|finding| finding.is_error() && verdict_of(finding) == report.verdict);
    let mut seen = HashSet::new();
    let distinct = cause.into_iter().chain(findings).filter(|finding| seen.insert(&finding.message));
    report.findings = distinct.cloned().map(Into::into).collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::JoinOrder,
        report::{
            Role, Severity,
            settle::{Settle, Trial},
        },
    };

    fn concluded(mut report: Report, codes: &[Code]) -> (Verdict, Vec<String>) {
        conclude(&mut report, &Vec::from_iter(codes.iter().map(|code| code.finding(format!("{code:?}"), ""))));
        (report.verdict, report.findings.into_iter().map(|finding| finding.code).collect())
    }

    #[test]
    fn the_worst_error_gives_the_verdict_and_comes_first() {
        let codes = [Code::Outage, Code::MessagesLost, Code::Outage, Code::RanksNotHeard, Code::Rank0NotHeard];
        let (verdict, names) = concluded(Report::new(Role::Mesh), &codes);
        assert_eq!(verdict, Verdict::NotReady);
        assert_eq!(names, ["ranks_not_heard", "outage", "messages_lost", "rank_0_not_heard"]);
    }

    #[test]
    fn a_run_passes_exactly_when_it_holds_no_error() {
        for code in Code::ALL {
            for severity in [Severity::Info, Severity::Warning, Severity::Error] {
                let mut report = Report::new(Role::Send);
                conclude(&mut report, &[code.finding("", "").with_severity(severity)]);
                assert_eq!(report.verdict == Verdict::Pass, severity != Severity::Error, "{code:?}");
            }
        }
    }

    #[test]
    fn a_join_that_is_refused_in_a_trial_is_a_failure_and_no_error() {
        let mut report = Report::new(Role::Settle);
        assert_eq!(concluded(report.clone(), &[Code::NoMlidLeft]).0, Verdict::Error);
        let refused = Trial { outcome: TrialOutcome::Refused, ..Trial::default() };
        report.settle = Some(Settle::new(JoinOrder::SenderLast, Default::default(), vec![refused], false));
        assert_eq!(concluded(report.clone(), &[Code::NoMlidLeft]).0, Verdict::Fail);
        assert_eq!(concluded(report, &[Code::NoMlidLeft, Code::PortDown]).0, Verdict::Error);
    }
}
