//! What `mesh` measured between every pair of ranks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Lid, Port};

/// A row for each of `senders`, and in it a cell for each rank. A cell is null where nothing was measured: from a
/// rank to itself, and from or to a rank that is missing.
pub type Matrix = Vec<Vec<Option<u64>>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Mesh {
    pub all_at_once: bool,
    /// Every rank, in order.
    pub ranks: Vec<Rank>,
    pub senders: Vec<u32>,
    pub never_heard: Vec<u32>,
    /// For each of `senders`, the messages that each rank should have counted, over all QPs and groups. Where it is
    /// empty, they are `parameters.count`.
    #[serde(default)]
    pub expected: Vec<Option<u64>>,
    pub lost: Matrix,
    /// Also null where no probe got through.
    pub join_to_ready_us: Matrix,
    /// The longest time between one sender's probes. Join-to-ready may be up to this much too long.
    pub probe_gap_us: u64,
    /// Rounded to whole messages.
    pub messages_per_s: Matrix,
    /// Past 4,096 pairs, `deliveries` holds only that many faulty ones. The matrices are always whole.
    pub deliveries_truncated: bool,
    /// What the faults point at. Several fit them equally well; none means that they are scattered, or absent.
    pub suspects: Vec<Suspect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Suspect {
    Sender {
        rank: u32,
    },
    Receiver {
        rank: u32,
    },
    /// Both to and from this rank.
    Link {
        rank: u32,
    },
    /// Its link is slower than most, by its port's rate or by measurement.
    SlowLink {
        rank: u32,
    },
    Leaf {
        lid: Lid,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rank {
    pub rank: u32,
    /// Null, like the rest, for a rank that was never heard.
    pub port: Option<Port>,
    pub link_rate_bits_per_s: Option<u64>,
    /// The switch that the port is plugged into. Null on Ethernet, and when the SA was not read.
    pub leaf_lid: Option<Lid>,
}

impl Mesh {
    pub fn rank_name(&self, rank: u32) -> String {
        let port = self.ranks.get(rank as usize).and_then(|rank| rank.port.as_ref());
        format!("rank {rank} ({})", port.map_or("never heard", |port| &port.host))
    }
}
