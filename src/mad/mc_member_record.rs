//! MCMemberRecord: a multicast group, and one port's membership of it.

use super::{
    Mad, MadError, Method,
    field::{gid_at, lid_at, put, u16_at, u32_at},
    sa::{self, Record},
};
use crate::model::{Gid, GroupRecord, PKey, QKey};

const ID: u16 = 0x38;

const MGID: u64 = 1 << 0;
const PORT_GID: u64 = 1 << 1;
const QKEY: u64 = 1 << 2;
const TRAFFIC_CLASS: u64 = 1 << 6;
const PKEY: u64 = 1 << 7;
const SL: u64 = 1 << 12;
const FLOW_LABEL: u64 = 1 << 13;
const JOIN_STATE: u64 = 1 << 16;

const FULL_MEMBER: u8 = 1;

/// Rates in Gb/s by code, from code 2. These are the nominal rates that `ibstat` shows, without line coding.
const RATES: [f64; 23] = [
    2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300., 28., 50., 400., 600.,
    800., 1200.,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberRecord {
    pub group: GroupRecord,
    /// OpenSM blanks this unless the request carried its key.
    pub port_gid: Option<Gid>,
}

impl Record for MemberRecord {
    const LEN: usize = 52;

    fn decode(data: &[u8]) -> Result<Self, MadError> {
        // The top two bits of the MTU and rate bytes are selectors.
        let (mtu, rate) = (data[38] & 0x3f, usize::from(data[42] & 0x3f));
        if !(1..=5).contains(&mtu) {
            return Err(MadError::Malformed("its MTU code is undefined"));
        }
        let group = GroupRecord {
            mgid: gid_at(data, 0),
            mlid: lid_at(data, 36),
            mtu_bytes: 128 << mtu,
            rate_bits_per_s: RATES.get(rate.wrapping_sub(2)).map(|gigabits| (gigabits * 1e9) as u64),
            sl: data[44] >> 4,
            pkey: PKey(u16_at(data, 40)),
            qkey: QKey(u32_at(data, 32)),
        };
        Ok(Self { group, port_gid: Some(gid_at(data, 16)).filter(|gid| !gid.0.is_unspecified()) })
    }
}

fn template(mgid: Gid, port_gid: Gid) -> [u8; MemberRecord::LEN] {
    let mut record = [0; MemberRecord::LEN];
    put(&mut record, 0, &mgid.octets());
    put(&mut record, 16, &port_gid.octets());
    record
}

/// Asks for a group: with `Method::GetTable` and the SA's key, for each of its members.
pub fn by_group(method: Method, mgid: Gid) -> Mad {
    sa::request(method, ID, MGID, &mgid.octets())
}

/// Asks whether a port is a member, which needs no key.
pub fn by_member(mgid: Gid, port_gid: Gid) -> Mad {
    sa::request(Method::Get, ID, MGID | PORT_GID, &template(mgid, port_gid))
}

/// Creates a group with one full member, leaving the MTU and the rate to the SA.
pub fn create(mgid: Gid, port_gid: Gid, pkey: PKey, qkey: QKey) -> Mad {
    let mut record = template(mgid, port_gid);
    put(&mut record, 32, &qkey.0.to_be_bytes());
    put(&mut record, 40, &pkey.0.to_be_bytes());
    record[48] = FULL_MEMBER;
    sa::request(Method::Set, ID, MGID | PORT_GID | QKEY | TRAFFIC_CLASS | PKEY | SL | FLOW_LABEL | JOIN_STATE, &record)
}

pub fn leave(mgid: Gid, port_gid: Gid) -> Mad {
    let mut record = template(mgid, port_gid);
    record[48] = FULL_MEMBER;
    sa::request(Method::Delete, ID, MGID | PORT_GID | JOIN_STATE, &record)
}
