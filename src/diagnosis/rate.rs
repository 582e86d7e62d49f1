//! What `--find-rate` found.

use super::{Code, Finding};
use crate::{
    model::SHORTFALL,
    report::{RateSearch, Report},
};

/// Whether a lower rate might cure every error. It cures only loss.
pub fn lower_may_pass(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| !finding.is_error() || finding.code == Code::MessagesLost)
}

pub fn none_passes() -> Finding {
    let advice = "The loss does not depend on the rate. Look for a bad link, or allow some with --max-loss.";
    Code::NoRatePasses.finding("no rate stayed within --max-loss", advice)
}

/// For a search in which no step failed.
pub fn limit_not_reached(report: &Report, search: &RateSearch) -> Option<Finding> {
    let found = search.found_per_s.filter(|_| search.steps.iter().all(|step| step.passed))?;
    let is_short = found < search.max_per_s * SHORTFALL;
    let limit = if is_short { "the sender could go no faster" } else { "--find-rate allows no more" };
    let message = format!("nothing was lost up to {}, and {limit}", report.paced_rate(found));
    Some(Code::LimitNotReached.finding(message, "The receivers may take more."))
}
