//! Nodes of an InfiniBand subnet, and a group's path through them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Guid, Lid};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SubnetManager {
    pub lid: Lid,
    /// Its port's GUID. Null, like the description, when the SA does not tell.
    pub guid: Option<Guid>,
    pub description: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Switch {
    pub lid: Lid,
    pub guid: Guid,
    pub description: String,
}

impl fmt::Display for Switch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "switch \"{}\" (LID {})", self.description, self.lid)
    }
}

/// One switch on the way from a sender to a receiver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hop {
    pub switch: Switch,
    pub in_port: u8,
    pub out_port: u8,
    /// Whether the switch's own table sends the group out of `out_port`.
    pub forwards: bool,
}

/// A group's path to one receiver, as the switches themselves hold it.
///
/// From the first hop that does not forward, the group has no path of its own, so the hops follow the unicast route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MulticastPath {
    pub mlid: Lid,
    /// Empty when no switch lies between the two ports.
    pub hops: Vec<Hop>,
}

impl MulticastPath {
    /// The first switch that does not forward; `None` when the group reaches the receiver.
    pub fn first_gap(&self) -> Option<&Hop> {
        self.hops.iter().find(|hop| !hop.forwards)
    }
}
