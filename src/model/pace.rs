//! What set a blast's pace, and what held it up.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A sender that falls this far short of a rate did not reach it.
pub const SHORTFALL: f64 = 0.98;

/// Where the sources of a mesh differ, the latest of these stands for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitedBy {
    /// `--rate`.
    #[default]
    Rate,
    /// Its CPU, its port or the group's rate.
    Sender,
    /// It waited for a receiver's credits for a tenth of its time or more.
    Receiver,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub limited_by: LimitedBy,
    /// For credits.
    pub waited: Duration,
    pub pauses: Pauses,
    /// Messages that fell due during the source's own outages, over all QPs and groups.
    pub unsent: u64,
}

/// Times for which a send loop stood still, although it had messages to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pauses {
    pub count: u64,
    pub total: Duration,
    pub longest: Duration,
}

impl Pauses {
    /// While a loop is posting, anything shorter may be a slow post.
    pub const NOTABLE: Duration = Duration::from_millis(10);

    #[inline]
    pub fn note(&mut self, length: Duration) {
        if length >= Self::NOTABLE {
            self.add(length);
        }
    }

    pub fn add(&mut self, length: Duration) {
        *self = self.with(Self { count: 1, total: length, longest: length });
    }

    pub fn with(self, other: Self) -> Self {
        let (count, total) = (self.count.saturating_add(other.count), self.total.saturating_add(other.total));
        Self { count, total, longest: self.longest.max(other.longest) }
    }
}

impl Pace {
    /// Together with another source's.
    pub fn with(self, other: Self) -> Self {
        Self {
            limited_by: self.limited_by.max(other.limited_by),
            waited: self.waited.saturating_add(other.waited),
            pauses: self.pauses.with(other.pauses),
            unsent: self.unsent.saturating_add(other.unsent),
        }
    }
}

impl LimitedBy {
    /// `on_schedule` is how long the messages would have taken at `--rate`.
    pub fn of(span: Duration, waited: Duration, on_schedule: Option<Duration>) -> Self {
        match on_schedule {
            Some(time) if time >= span.mul_f64(SHORTFALL) => Self::Rate,
            None if !waited.is_zero() && waited >= span / 10 => Self::Receiver,
            _ => Self::Sender,
        }
    }
}
