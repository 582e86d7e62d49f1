//! What `settle` measured: every trial, and what the trials say together.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Gid, JoinOrder, Lid, Port, path::Switch};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Settle {
    pub order: JoinOrder,
    /// How long each trial waited for its first delivery.
    pub trial_timeout_us: u64,
    pub trials: Vec<Trial>,
    /// Only the phases that some trial measured.
    pub phases: Vec<PhaseTimes>,
    /// What a fixed pause after the join would have done.
    pub sleeps: Vec<Sleep>,
    /// Trials that would have lost messages after waiting for the SA alone. Null when the SA was not asked.
    pub lossy_after_sa: Option<u64>,
    /// The shortest pause that loses nothing in any trial. Null when a trial never delivered.
    pub covering_sleep_us: Option<u64>,
}

/// One fresh group. Times but the first and the last run from the last join event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trial {
    pub outcome: TrialOutcome,
    pub mgid: Option<Gid>,
    pub mlid: Option<Lid>,
    /// From asking to join to the join event, at the port that joined last.
    pub join_us: Option<u64>,
    pub sa_visible_us: Option<u64>,
    /// Each switch between the sender and a receiver.
    pub switches: Vec<SwitchTime>,
    /// The last of those switches.
    pub programmed_us: Option<u64>,
    /// The first probe that reached the slowest receiver.
    pub first_delivery_us: Option<u64>,
    /// The last probe that did not; 0 when none was lost.
    pub first_delivery_min_us: Option<u64>,
    /// Probes that receivers lost after their first, as when a later join disturbs the tree.
    pub probes_lost_later: u64,
    /// Receivers that no probe reached.
    pub unreached: Vec<Port>,
    /// From a receiver's leave to the last probe that reached it. Null when probes still came at the timeout.
    pub leave_us: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrialOutcome {
    Delivered,
    #[default]
    TimedOut,
    /// A join was refused.
    Refused,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SwitchTime {
    pub switch: Switch,
    /// When it was first seen to forward, and last seen not to. The first is null when it never did.
    pub programmed_us: Option<u64>,
    pub programmed_min_us: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Join,
    SaVisible,
    Programmed,
    FirstDelivery,
    Leave,
}

/// Percentiles to three digits. An unfinished trial ranks above every other, and makes null those that fall on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PhaseTimes {
    pub phase: Phase,
    pub finished: u64,
    pub unfinished: u64,
    pub min_us: Option<u64>,
    pub p50_us: Option<u64>,
    pub p90_us: Option<u64>,
    pub p99_us: Option<u64>,
    pub max_us: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sleep {
    pub sleep_us: u64,
    /// Trials that would have lost messages, those that never delivered included.
    pub lossy_trials: u64,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Join, Self::SaVisible, Self::Programmed, Self::FirstDelivery, Self::Leave];

    pub fn title(self) -> &'static str {
        match self {
            Self::Join => "join event",
            Self::SaVisible => "listed by the SA",
            Self::Programmed => "switches programmed",
            Self::FirstDelivery => "first delivery",
            Self::Leave => "flow after a leave",
        }
    }
}

impl Trial {
    pub fn time_us(&self, phase: Phase) -> Option<u64> {
        match phase {
            Phase::Join => self.join_us,
            Phase::SaVisible => self.sa_visible_us,
            Phase::Programmed => self.programmed_us,
            Phase::FirstDelivery => self.first_delivery_us,
            Phase::Leave => self.leave_us,
        }
    }
}
