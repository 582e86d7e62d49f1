//! NodeRecord: the SA's copy of a node's identity, which needs neither SMPs nor an M_Key.

use super::{
    Mad, MadError, Method,
    field::lid_at,
    sa::{self, Record},
    smp::{self, NodeInfo},
};
use crate::model::Lid;

const ID: u16 = 0x11;
const LID: u64 = 1 << 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRecord {
    pub lid: Lid,
    pub info: NodeInfo,
    pub description: String,
}

impl Record for NodeRecord {
    const LEN: usize = 108;

    fn decode(data: &[u8]) -> Result<Self, MadError> {
        Ok(Self {
            lid: lid_at(data, 0),
            info: NodeInfo::decode(&data[4..]),
            description: smp::description(&data[44..]),
        })
    }
}

pub fn by_lid(lid: Lid) -> Mad {
    sa::request(Method::Get, ID, LID, &lid.0.to_be_bytes())
}

/// A record for every port of the subnet that shares a partition with this one.
pub fn all() -> Mad {
    sa::request(Method::GetTable, ID, 0, &[])
}
