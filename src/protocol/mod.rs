//! The wire format and the state machines of every command: bytes and a time in, decisions out.
//!
//! A run has one leader, which cues its stages; sources, which probe and blast; and followers, which count what
//! arrives. A [`node::Node`] is one process's share of those parts. Times are durations since an origin of the
//! caller's choosing. Nothing here does I/O or reads a clock. docs/protocol.md describes the exchange.

pub mod account;
pub mod action;
pub mod credit;
pub mod follower;
pub mod leader;
pub mod message;
pub mod node;
pub mod prober;
mod repeat;
pub mod source;
pub mod tally;
pub mod wire;

use std::time::Duration;

/// A peer that has been silent for this long is gone, unless the run allows for longer outages.
pub const SILENCE: Duration = Duration::from_secs(5);
/// No wait that a peer asks for is longer.
pub const MAX_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);
/// The time that each member of a crowd gets for an answer, so that the leader's queue is not swamped.
const ANSWER_SLOT: Duration = Duration::from_micros(10);

pub const MAX_QPS: u16 = 32;
pub const MAX_GROUPS: u16 = 1024;
/// QPs times groups.
pub const MAX_STREAMS: usize = 4096;
/// Streams that one receiving QP counts at once, over all sources.
pub const MAX_OPEN_STREAMS: usize = 4 * MAX_STREAMS;
pub const MAX_SEQUENCE: u64 = (1 << 48) - 1;
pub const MAX_RECEIVERS: usize = 4096;
/// Their accounts together, a record for each pair, stay within what the collector takes.
pub const MAX_RANKS: u16 = 2048;
/// Past this many pairs, a rank gives the details of only a few faulty ones.
pub const DETAILED_PAIRS: usize = 4096;
