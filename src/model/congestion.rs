//! A port's congestion state around a run.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{counters::OWN_DROPS, path::Switch};

/// The name under which a snapshot gives the outcome of looking for the switch.
pub const SWITCH_PORT: &str = "switch_port";

/// What came of trying to read something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Outcome")]
pub enum ReadStatus {
    Read,
    /// This user may not ask, or the node ignored the key that was given.
    Denied,
    TimedOut,
    /// The reply was an error, or made no sense.
    Failed,
    /// The node or its driver does not have it.
    Unsupported,
    /// It was not asked for.
    Skipped,
}

impl fmt::Display for ReadStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Denied => "denied",
            Self::TimedOut => "timed out",
            Self::Failed => "failed",
            Self::Unsupported => "unsupported",
            Self::Skipped => "skipped",
        })
    }
}

/// Why a counter's delta is not simply its second reading less its first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Irregularity {
    /// It is stuck at its maximum, so the delta is unknown.
    Saturated,
    /// It passed its maximum and began again; the delta allows for that.
    Wrapped,
    /// Something cleared it, so the delta is unknown.
    Reset,
}

/// A counter before and after a run. It counts for every user of the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counter {
    pub before: u64,
    pub after: u64,
    /// Null when the counter is saturated or was reset.
    pub delta: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub irregularity: Option<Irregularity>,
}

impl Counter {
    /// The least that the counter rose by.
    pub fn least_rise(&self) -> u64 {
        self.delta.unwrap_or(self.after.checked_sub(self.before).unwrap_or(self.after))
    }
}

/// A node's congestion log. It covers the time since anyone last read it, which may be longer than the run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Log {
    pub events: u16,
    /// The ports that had events; null on an adapter.
    pub ports: Option<Vec<u8>>,
    /// The attribute's bytes in hexadecimal, since implementations disagree on the layout of its entries.
    pub raw: String,
}

/// What was read from one port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Readings {
    /// Only those that the port has, under their sysfs names.
    pub counters: BTreeMap<String, Counter>,
    /// The congestion control settings after the run.
    pub settings: BTreeMap<String, u64>,
    /// The earlier value of each setting that changed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub settings_before: BTreeMap<String, u64>,
    /// The outcome for each management attribute and each folder of the driver's.
    pub attributes: BTreeMap<String, ReadStatus>,
    /// Null unless it was asked for and read.
    pub log: Option<Log>,
}

/// The switch port at the other end of a port's cable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SwitchPort {
    pub switch: Switch,
    pub port: u8,
    #[serde(flatten)]
    pub readings: Readings,
}

impl fmt::Display for SwitchPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "port {} of {}", self.port, self.switch)
    }
}

/// A port's counters and congestion control settings around a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    /// `read` when any counter or setting of the port was read.
    pub status: ReadStatus,
    /// `read` when that includes congestion control's own state, and not only drop and error counters.
    pub congestion_control: ReadStatus,
    /// The time between the two readings of the counters; null when there are none.
    pub interval_us: Option<u64>,
    #[serde(flatten)]
    pub readings: Readings,
    /// Null unless it was asked for and found. The `switch_port` attribute gives the outcome.
    pub switch_port: Option<SwitchPort>,
}

impl Snapshot {
    /// Packets that the port dropped for want of a posted receive. `None` where the driver does not count them.
    pub fn own_drops(&self) -> Option<u64> {
        OWN_DROPS.iter().find_map(|name| self.readings.counters.get(*name))?.delta
    }
}
