//! The wire format and the state machines of both ends: bytes and a time in, decisions out.
//!
//! Times are durations since an origin of the caller's choosing. Nothing here does I/O or reads a clock.
//! docs/protocol.md describes the exchange.

pub mod account;
mod collector;
pub mod mesh;
pub mod message;
pub mod prober;
pub mod receiver;
pub mod repeat;
pub mod roster;
pub mod sender;
#[cfg(test)]
pub mod simulation;
pub mod tally;
pub mod trial;
pub mod wire;

use std::time::Duration;

/// A peer that has been silent for this long is gone, unless the run allows for longer outages.
pub const SILENCE: Duration = Duration::from_secs(5);

pub const MAX_QPS: u16 = 32;
pub const MAX_GROUPS: u16 = 1024;
/// QPs times groups.
pub const MAX_STREAMS: usize = 4096;
pub const MAX_RECEIVERS: usize = 4096;
