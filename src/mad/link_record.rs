//! LinkRecord: the far end of a cable.

use super::{
    Mad, MadError, Method,
    field::lid_at,
    sa::{self, Record},
};
use crate::model::Lid;

const ID: u16 = 0x20;
const FROM_LID: u64 = 1 << 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRecord {
    pub to_lid: Lid,
    pub to_port: u8,
}

impl Record for LinkRecord {
    const LEN: usize = 6;

    fn decode(data: &[u8]) -> Result<Self, MadError> {
        Ok(Self { to_lid: lid_at(data, 4), to_port: data[3] })
    }
}

/// Asks for the link of an adapter's port.
pub fn from_lid(lid: Lid) -> Mad {
    sa::request(Method::Get, ID, FROM_LID, &lid.0.to_be_bytes())
}
