//! Reads what `doctor --json` prints.

use mcast_probe::session::doctor::{Check, CheckStatus, Checkup};

use crate::probe::Finished;

#[track_caller]
pub fn checkup(run: Finished, code: i32) -> Checkup {
    serde_json::from_str(&run.expect(code).stdout).unwrap()
}

/// The names of the checks, with the finding's code after each that did not pass: "link join:join_refused".
pub fn outline(checks: &[Check]) -> String {
    let word = |check: &Check| match &check.finding {
        Some(finding) => {
            assert!(check.status != CheckStatus::Ok && !finding.advice.is_empty());
            format!("{}:{}", check.name, finding.code)
        }
        None => check.name.clone(),
    };
    Vec::from_iter(checks.iter().map(word)).join(" ")
}
