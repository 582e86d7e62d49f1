//! The line that `--interval` prints while a run goes on.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{micros, per_second, units};
use crate::{
    model::{Port, printable},
    protocol::message::Progress,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "role", rename = "interval")]
pub struct Interval {
    pub run_id: String,
    /// Since the blast began.
    pub elapsed_us: u64,
    /// So far; null at a receiver.
    pub sent: Option<u64>,
    pub receivers: Vec<IntervalReceiver>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IntervalReceiver {
    pub receiver: Port,
    /// So far.
    pub received: u64,
    /// So far. A loss shows once a later message has arrived.
    pub lost: u64,
    /// Since the previous line; null when the receiver has not been heard since.
    pub messages_per_s: Option<f64>,
}

impl Interval {
    pub fn new(
        run_id: String,
        elapsed: std::time::Duration,
        sent: Option<u64>,
        receivers: Vec<IntervalReceiver>,
    ) -> Self {
        Self { run_id, elapsed_us: micros(elapsed), sent, receivers }
    }
}

impl IntervalReceiver {
    pub fn new(receiver: Port, previous: Progress, latest: Progress) -> Self {
        let messages_per_s =
            per_second(latest.received.saturating_sub(previous.received), latest.at.saturating_sub(previous.at));
        Self { receiver, received: latest.received, lost: latest.missing, messages_per_s }
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:8.1} s", self.elapsed_us as f64 / 1e6)?;
        if let Some(sent) = self.sent {
            write!(formatter, "  sent {}", units::count(sent))?;
        }
        for entry in &self.receivers {
            let (host, received, lost) =
                (printable(&entry.receiver.host), units::count(entry.received), units::count(entry.lost));
            let rate = entry.messages_per_s.map_or("silent".into(), units::message_rate);
            write!(formatter, "  | {host}: received {received}, lost {lost}, {rate}")?;
        }
        Ok(())
    }
}
