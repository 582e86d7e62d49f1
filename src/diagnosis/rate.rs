//! What `--find-rate` found.

use super::{Code, Finding};
use crate::{
    measure::rate_search::FEWEST_MESSAGES,
    model::SHORTFALL,
    report::{RateSearch, RateStep, Report, units::plural},
};

/// Whether a lower rate might cure every error. It cures only loss.
pub fn lower_may_pass(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| !finding.is_error() || finding.code == Code::MessagesLost)
}

pub fn none_passes(steps: &[RateStep]) -> Finding {
    let message = match steps.iter().any(|step| step.passed) {
        true => "no rate stayed within --max-loss on enough messages to show that it loses less than the higher ones",
        false => "no rate stayed within --max-loss",
    };
    Code::NoRatePasses
        .finding(message, "The loss does not depend on the rate. Look for a bad link, or allow some with --max-loss.")
}

pub fn too_few_messages(report: &Report, per_s: f64) -> Finding {
    let message = format!(
        "{} passed, but is too slow to confirm on {}",
        report.paced_rate(per_s),
        plural(FEWEST_MESSAGES, "message")
    );
    Code::TooFewMessages.finding(message, "Raise --duration: a confirmation may last 15 times as long.")
}

/// For a search in which no step failed.
pub fn limit_not_reached(report: &Report, search: &RateSearch) -> Option<Finding> {
    let found = search.found_per_s.filter(|_| search.steps.iter().all(|step| step.passed))?;
    let is_short = found < search.max_per_s * SHORTFALL;
    let limit = if is_short { "the sender could go no faster" } else { "--find-rate allows no more" };
    let message = format!("nothing was lost up to {}, and {limit}", report.paced_rate(found));
    Some(Code::LimitNotReached.finding(message, "The receivers may take more."))
}
