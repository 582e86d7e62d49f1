//! `--require`: readings without which a run is an error.

use super::{Code, Finding};
use crate::{
    model::{Port, congestion::ReadStatus},
    report::{Report, SaStatus},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Required {
    pub sa: bool,
    pub congestion_control: bool,
}

impl Required {
    pub fn check_sa(self, status: SaStatus) -> Result<(), Finding> {
        let (need, advice) = match status {
            SaStatus::Confirmed => return Ok(()),
            _ if !self.sa => return Ok(()),
            SaStatus::NotApplicable => (", and RoCE has none", "On RoCE, use neither --require sa nor --ready sa."),
            SaStatus::Unavailable => (", which could not be asked", "See the SA's finding."),
            SaStatus::NotMember => (" to list every port, and it does not", "See the SA's finding."),
        };
        Err(Code::SaRequired.finding(format!("this run needs the SA{need}"), advice))
    }

    pub fn check_congestion<'a>(
        self,
        report: &Report,
        mut ports: impl Iterator<Item = &'a Port>,
    ) -> Result<(), Finding> {
        let is_read = |port| report.snapshot_of(port).is_some_and(|read| read.congestion_control == ReadStatus::Read);
        let Some(port) = ports.find(|port| self.congestion_control && !is_read(port)) else { return Ok(()) };
        let message = format!("--require cc was given, and the congestion control state of {port} could not be read");
        Err(Code::CcRequired.finding(message, "`congestion[].attributes` in the report gives each outcome."))
    }
}
