//! PathRecord: the LID and service level that reach a GID.

use super::{
    Mad, MadError, Method,
    field::{bits, lid_at, put},
    sa::{self, Record},
};
use crate::model::{Gid, Lid};

const ID: u16 = 0x35;
const DGID: u64 = 1 << 2;
const SGID: u64 = 1 << 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathRecord {
    pub dlid: Lid,
    pub sl: u8,
}

impl Record for PathRecord {
    const LEN: usize = 64;

    fn decode(data: &[u8]) -> Result<Self, MadError> {
        Ok(Self { dlid: lid_at(data, 40), sl: bits(data, 428, 4) as u8 })
    }
}

pub fn between(source: Gid, destination: Gid) -> Mad {
    let mut record = [0; PathRecord::LEN];
    put(&mut record, 8, &destination.octets());
    put(&mut record, 24, &source.octets());
    sa::request(Method::Get, ID, DGID | SGID, &record)
}
