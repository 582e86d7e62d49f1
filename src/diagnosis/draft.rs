//! A report that is being filled, with its findings still typed.

use super::{Code, Finding, verdict};
use crate::{
    protocol::message::Ending,
    report::{Report, Verdict},
};

#[derive(Clone)]
pub struct Draft {
    pub report: Report,
    pub findings: Vec<Finding>,
}

impl Draft {
    pub fn new(report: Report) -> Self {
        Self { report, findings: Vec::new() }
    }

    /// Gives the report its findings and its verdict.
    pub fn conclude(mut self) -> Self {
        verdict::conclude(&mut self.report, &self.findings);
        self
    }

    /// What a leader tells its followers of a concluded run.
    pub fn ending(&self) -> Ending {
        match self.report.verdict {
            Verdict::Pass | Verdict::Fail => Ending::Complete,
            Verdict::NotReady => Ending::NotReady,
            Verdict::Interrupted => Ending::Interrupted,
            Verdict::Error if self.findings.iter().any(|finding| finding.code == Code::GroupInUse) => {
                Ending::GroupInUse
            }
            Verdict::Error => Ending::Failed,
        }
    }
}
