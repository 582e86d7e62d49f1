//! What `doctor` reports. docs/troubleshooting.md describes the fields.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::{
    diagnosis::{Finding, doctor},
    model::LinkLayer,
    report::{self, Verdict},
    session::{Result, Stop},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkup {
    pub schema_version: u32,
    /// Always `doctor`.
    pub role: String,
    /// `pass` when at least one port is ready.
    pub verdict: Verdict,
    pub started_at: String,
    pub tool_version: String,
    pub labels: BTreeMap<String, String>,
    pub host: String,
    /// Every check's finding, once each and the worst first.
    pub findings: Vec<report::Finding>,
    pub checks: Vec<Check>,
    /// A port with several interfaces, such as VLANs or partitions, has an entry for each.
    pub ports: Vec<PortCheckup>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortCheckup {
    pub device: String,
    pub port: u8,
    pub link_layer: LinkLayer,
    pub interface: Option<String>,
    pub address: Option<IpAddr>,
    /// Every check was made, and none failed.
    pub ready: bool,
    /// Those that a failure made impossible are absent.
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
    pub finding: Option<report::Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Ok,
    /// A run works, but with less.
    Warning,
    Failed,
}

impl Check {
    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status: CheckStatus::Ok, detail: detail.into(), finding: None }
    }

    pub fn found(name: &str, finding: Finding) -> Self {
        let status = if finding.is_error() { CheckStatus::Failed } else { CheckStatus::Warning };
        Self { name: name.into(), status, detail: finding.message.clone(), finding: Some(finding.into()) }
    }

    pub fn of(name: &str, outcome: std::result::Result<String, Finding>) -> Self {
        outcome.map_or_else(|finding| Self::found(name, finding), |detail| Self::ok(name, detail))
    }
}

/// The value of a step that later checks need. Without one, the step is recorded as a failed check.
pub fn needed<T>(checks: &mut Vec<Check>, name: &str, step: Result<T>) -> Option<T> {
    let finding = match step {
        Ok(value) => return Some(value),
        Err(Stop::Found(finding)) => finding,
        Err(Stop::Usage(message)) => doctor::wrong_usage(message),
    };
    checks.push(Check::found(name, finding));
    None
}
