//! A receiver's frozen record of one run. Both ends build their reports from it, so they agree.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    measure::{ledger::Counts, series::Series},
    model::Incident,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub streams: Vec<StreamAccount>,
    pub incidents: Vec<Incident>,
    /// The receiver's congestion snapshot and environment as JSON, whose shape belongs to the report.
    pub details: String,
}

/// One sending QP's messages to one group, as one receiving QP saw them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamAccount {
    pub lane: u16,
    pub stream: u16,
    pub counts: Counts,
    pub corrupted: u64,
    pub foreign: u64,
    pub ready: Option<ReadyBounds>,
    /// From the first poll that held a message to the last.
    pub span: Duration,
    /// Messages by microseconds since the first.
    pub arrivals: Series,
    pub breaks: Vec<Break>,
    pub queue_depth: u32,
    /// A lower bound on the receives that stayed posted.
    pub queue_low_water: u32,
}

/// Join-to-ready lies between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadyBounds {
    pub min: Duration,
    pub max: Duration,
}

/// A pause in a stream during which messages were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Break {
    /// Since the first message.
    pub start: Duration,
    pub length: Duration,
    pub lost: u64,
    /// The longest that the sender's unicast was silent meanwhile, which tells a dead path from a dead group.
    pub unicast_silence: Duration,
}

impl Account {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a Vec takes any account")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
