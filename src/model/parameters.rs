//! What a run was asked to do, and what it must achieve.

use std::{fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The sender's settings. Two runs are comparable when these are equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Parameters {
    pub size_bytes: u32,
    /// Messages from each QP to each group; null when the run was timed.
    pub count: Option<u64>,
    pub duration_us: Option<u64>,
    /// From each QP to each group; null when unpaced.
    pub rate_per_s: Option<f64>,
    /// Messages that a paced sender posts together.
    pub burst: u32,
    pub qps: u16,
    pub groups: u16,
    pub ready: Ready,
    pub send_only: bool,
    pub tos: Option<u8>,
    /// Whether receivers echoed sampled messages.
    pub latency: bool,
    /// Whether `--open-loop` was given. Null in reports from before that flag, when no blast waited for its receivers.
    #[serde(default)]
    pub open_loop: Option<bool>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            size_bytes: 100,
            count: Some(1000),
            duration_us: None,
            rate_per_s: None,
            burst: 1,
            qps: 1,
            groups: 1,
            ready: Ready::Handshake,
            send_only: false,
            tos: None,
            latency: false,
            open_loop: Some(false),
        }
    }
}

impl Parameters {
    /// One sequence for each QP and group. Stream `s` goes from QP `s % qps` to group `s / qps`.
    pub fn streams(&self) -> usize {
        usize::from(self.qps) * usize::from(self.groups)
    }

    pub fn waits_for_receivers(&self) -> bool {
        self.rate_per_s.is_none() && self.open_loop == Some(false)
    }

    pub fn duration(&self) -> Option<Duration> {
        self.duration_us.map(Duration::from_micros)
    }
}

/// What the sender waits for between its join and its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ready {
    Handshake,
    Sa,
    None,
    SleepUs(u64),
}

impl fmt::Display for Ready {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Handshake => formatter.write_str("handshake"),
            Self::Sa => formatter.write_str("sa"),
            Self::None => formatter.write_str("none"),
            Self::SleepUs(micros) => write!(formatter, "sleep:{:?}", Duration::from_micros(*micros)),
        }
    }
}

/// Who joins a trial's group last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JoinOrder {
    /// The sender joins a group that its receivers are in, as with mckey
    SenderLast,
    /// The receivers join a group that the sender is sending to
    ReceiverLast,
    /// All join at once
    Together,
    /// One receiver joins a group that already carries traffic to the others
    Traffic,
}

/// What each delivery must achieve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gates {
    pub max_loss: LossLimit,
    pub max_ready_us: Option<u64>,
    pub min_rate_per_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossLimit {
    Messages(u64),
    Percent(f64),
}

impl Default for LossLimit {
    fn default() -> Self {
        Self::Messages(0)
    }
}

impl LossLimit {
    pub fn allows(self, lost: u64, expected: u64) -> bool {
        match self {
            Self::Messages(limit) => lost <= limit,
            // The margin keeps a loss of exactly the limit inside it, whichever way the product rounds.
            Self::Percent(limit) => lost as f64 * 100.0 <= limit * expected as f64 * (1.0 + 1e-12),
        }
    }
}

impl fmt::Display for LossLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Messages(limit) => write!(formatter, "{limit}"),
            Self::Percent(limit) => write!(formatter, "{limit}%"),
        }
    }
}

/// Whether a receiver counts towards the verdict, and why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// On the roster: its deliveries must pass the gates.
    Gated,
    /// Heard only after the roster was fixed.
    Late,
    /// Not named by `--expect`.
    Unexpected,
    /// On the sender's own port.
    Local,
}

/// Something that took a port or its membership away during a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    pub kind: IncidentKind,
    pub start: Duration,
    /// Until the group was joined again; `None` if it never was.
    pub length: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IncidentKind {
    PortDown,
    MembershipReset,
    QueueError,
}

impl fmt::Display for IncidentKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::PortDown => "the port went down",
            Self::MembershipReset => "the membership was reset",
            Self::QueueError => "a queue pair failed",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::LossLimit;

    #[test]
    fn a_loss_of_exactly_the_limit_is_allowed() {
        assert!(LossLimit::Percent(0.57).allows(57, 10_000) && !LossLimit::Percent(0.57).allows(58, 10_000));
        assert!(LossLimit::Messages(2).allows(2, 10) && !LossLimit::Percent(0.0).allows(1, u64::MAX));
    }
}
