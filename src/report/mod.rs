//! The versioned report and its writers. docs/report.md describes the fields.

mod delivery;
mod finding;
pub mod formats;
mod interval;
mod latency;
pub mod mesh;
mod outage;
pub mod settle;
mod settle_study;
pub mod summary;
pub mod units;

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

pub use delivery::{Buckets, Delivery, Sent};
pub use finding::{Finding, Severity};
pub use interval::{Interval, IntervalReceiver};
pub use latency::Latency;
pub use outage::{Cause, Outage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{
    Gates, Gid, Group, Parameters, Port, Standing,
    congestion::Snapshot,
    path::{MulticastPath, SubnetManager},
};

pub const SCHEMA_VERSION: u32 = 1;

/// One run. A field that was not measured is null, with the reason in `findings`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema_version: u32,
    pub role: Role,
    pub verdict: Verdict,
    /// RFC 3339, in UTC.
    pub started_at: String,
    pub tool_version: String,
    /// The same in the sender's report and in its receivers'.
    pub run_id: Option<String>,
    /// Set by `send` only.
    pub series: Option<SeriesPlace>,
    pub session: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub findings: Vec<Finding>,
    pub port: Option<Port>,
    pub environment: Option<Environment>,
    /// The first group, when there are several.
    pub group: Option<Group>,
    pub parameters: Option<Parameters>,
    pub gates: Option<Gates>,
    pub readiness: Option<Readiness>,
    pub sent: Option<Sent>,
    /// Every receiver that was heard.
    pub receivers: Vec<Receiver>,
    /// One for each sending QP, receiving QP and group.
    pub deliveries: Vec<Delivery>,
    /// Wanted receivers that gave no account: a host's name, or `*` for one that had not been named.
    pub missing_receivers: Vec<String>,
    pub latency: Vec<Latency>,
    pub outages: Vec<Outage>,
    pub paths: Vec<Path>,
    pub rate_search: Option<RateSearch>,
    pub settle: Option<settle::Settle>,
    /// In a receiver's report on `settle`: how many trials it took part in.
    #[serde(default)]
    pub trials_served: Option<u64>,
    pub mesh: Option<mesh::Mesh>,
    pub congestion: Vec<Congestion>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Send,
    Recv,
    Settle,
    Mesh,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    NotReady,
    #[default]
    Error,
    Interrupted,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Fail => "FAIL",
            Self::NotReady => "NOT READY",
            Self::Error => "ERROR",
            Self::Interrupted => "INTERRUPTED",
        }
    }
}

/// Where a run stands among those that one invocation of `send` set out to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SeriesPlace {
    /// The same in each of them.
    pub id: String,
    /// From 1.
    pub number: u64,
    pub planned: u64,
}

/// What may explain a change between two runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Environment {
    pub tool_version: String,
    pub kernel: Option<String>,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub link_rate_bits_per_s: Option<u64>,
    pub port_mtu_bytes: u32,
    /// Asked by the sender only.
    pub subnet_manager: Option<SubnetManager>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Readiness {
    /// From asking to join to the join event, of the last group.
    pub join_us: u64,
    /// From the join event to the first data message. Null in a receiver's report.
    pub waited_us: Option<u64>,
    pub sa: SaCheck,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SaCheck {
    pub status: SaStatus,
    /// From the join event to the SA's answer that lists this port.
    pub visible_us: Option<u64>,
    /// The ports that were asked about and are listed, this one first.
    pub confirmed_ports: Vec<Gid>,
    /// Every member of the group; only with the SA's key.
    pub members: Option<Vec<Gid>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SaStatus {
    Confirmed,
    NotApplicable,
    Unavailable,
    NotMember,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Receiver {
    pub port: Port,
    pub standing: Standing,
    /// From the sender's join event to this receiver's first answer. Null in a receiver's report.
    pub heard_us: Option<u64>,
    pub environment: Option<Environment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Congestion {
    pub port: Port,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

/// The switches between the sender and a receiver, as their own tables had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Path {
    pub receiver: Port,
    #[serde(flatten)]
    pub path: MulticastPath,
}

/// The steps that led to this run, which is the last of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RateSearch {
    pub max_per_s: f64,
    /// How long each step but the confirmations lasted. Null in reports whose confirmation always lasted three.
    #[serde(default)]
    pub step_us: Option<u64>,
    /// Null when no rate passed.
    pub found_per_s: Option<f64>,
    pub steps: Vec<RateStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RateStep {
    pub asked_per_s: f64,
    pub sent_per_s: f64,
    /// In the worst delivery.
    pub lost: u64,
    pub passed: bool,
    pub confirmation: bool,
}

impl Report {
    /// A run that starts now, and has measured nothing yet.
    pub fn new(role: Role) -> Self {
        let tool_version = env!("CARGO_PKG_VERSION").into();
        Self { schema_version: SCHEMA_VERSION, role, started_at: timestamp(), tool_version, ..Self::default() }
    }

    /// The messages that each rank of a mesh should have counted from the sender in this row.
    pub fn expected_in_row(&self, row: usize) -> Option<u64> {
        self.mesh.as_ref()?.expected.get(row).copied().unwrap_or(self.parameters.as_ref()?.count)
    }

    pub fn snapshot_of(&self, port: &Port) -> Option<&Snapshot> {
        self.congestion.iter().find(|entry| entry.port == *port).map(|entry| &entry.snapshot)
    }

    /// A rate as `--rate` and `--find-rate` count it.
    pub fn paced_rate(&self, per_s: f64) -> String {
        let has_several = self.parameters.as_ref().is_some_and(|parameters| parameters.streams() > 1);
        units::message_rate(per_s) + if has_several { " from each QP to each group" } else { "" }
    }

    /// The findings that keep the run from passing.
    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity == Severity::Error)
    }
}

pub fn timestamp() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Rounded up, so that a time that was measured is never 0.
pub fn micros(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX)
}

fn per_second(count: u64, span: Duration) -> Option<f64> {
    (!span.is_zero()).then(|| count as f64 / span.as_secs_f64())
}
