//! The few MAD layouts that the lab reads and writes. Offsets are in bytes; fields are big-endian.

use serde::{Deserialize, Serialize};

pub const SIZE: usize = 256;
pub const HEADER: usize = 24;
pub const SA_DATA: usize = 56;
pub const SMP_DATA: usize = 64;

pub const LID_ROUTED: u8 = 0x01;
pub const SA: u8 = 0x03;
pub const PERFORMANCE: u8 = 0x04;
pub const CONGESTION: u8 = 0x21;
pub const DIRECTED: u8 = 0x81;

pub const GET: u8 = 0x01;
pub const SET: u8 = 0x02;
pub const DELETE: u8 = 0x15;
pub const RESPONSE: u8 = 0x80;

pub const GSI_QKEY: u32 = 0x8001_0000;

/// Bytes 10 and 11 of the MADs that the fabric process relays. ibsim takes bytes 8 and 9.
pub const RELAY_MARK: [u8; 2] = [0x51, 0xca];

pub fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from(be16(bytes, at)) << 16 | u32::from(be16(bytes, at + 2))
}

pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}

pub fn is_smp(class: u8) -> bool {
    class == LID_ROUTED || class == DIRECTED
}

pub fn is_response(mad: &[u8]) -> bool {
    mad[3] & RESPONSE != 0
}

/// The fabric process's number for a MAD that it relayed, or for the reply to one.
pub fn relayed_transaction(mad: &[u8]) -> Option<u32> {
    (mad[10..12] == RELAY_MARK).then(|| be32(mad, 12))
}

/// How ibsim's sockets carry a MAD (`struct sim_request`).
pub mod packet {
    pub const DLID: usize = 0;
    pub const SLID: usize = 4;
    pub const DQP: usize = 8;
    pub const SQP: usize = 12;
    pub const STATUS: usize = 16;
    pub const LENGTH: usize = 24;
    pub const MAD: usize = 32;
    pub const SIZE: usize = MAD + super::SIZE;
}

/// ibsim's control messages (`struct sim_ctl`).
pub mod control {
    pub const SIZE: usize = 80;
    pub const CONNECT: u32 = 1;
    pub const DISCONNECT: u32 = 2;
}

/// MCMemberRecord's JoinState.
pub const JOIN_FULL: u8 = 1;
pub const JOIN_SEND_ONLY: u8 = 8;

/// MCMemberRecord's component mask.
pub mod component {
    /// MGID, PortGID and JoinState.
    pub const LEAVE: u64 = 1 | 1 << 1 | 1 << 16;
    /// Those and the P_Key.
    pub const JOIN: u64 = LEAVE | 1 << 7;
    /// Those and the Q_Key, traffic class, SL and flow label: enough to create a group.
    pub const CREATE: u64 = JOIN | 1 << 2 | 1 << 6 | 1 << 12 | 1 << 13;
    /// The MTU and rate with their selectors, and the hop limit.
    pub const IPOIB: u64 = 0b11 << 4 | 0b11 << 8 | 1 << 14;
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemberRecord {
    pub mgid: [u8; 16],
    pub port_gid: [u8; 16],
    pub qkey: u32,
    pub mlid: u16,
    /// With its selector, as are the rate and the lifetime.
    pub mtu: u8,
    pub traffic_class: u8,
    pub pkey: u16,
    pub rate: u8,
    pub lifetime: u8,
    /// SL:4, flow label:20, hop limit:8.
    pub sl_flow_hop: u32,
    pub scope: u8,
    pub join_state: u8,
}

impl MemberRecord {
    /// The record in a successful reply.
    pub fn from_reply(mad: &[u8]) -> Option<Self> {
        let data = mad.get(SA_DATA..SA_DATA + 52).filter(|_| be16(mad, 4) == 0)?;
        Some(Self {
            mgid: *data.first_chunk()?,
            port_gid: *data[16..].first_chunk()?,
            qkey: be32(data, 32),
            mlid: be16(data, 36),
            mtu: data[38],
            traffic_class: data[39],
            pkey: be16(data, 40),
            rate: data[42],
            lifetime: data[43],
            sl_flow_hop: be32(data, 44),
            scope: data[48] >> 4,
            join_state: data[48] & 0xf,
        })
    }

    pub fn request(&self, method: u8, components: u64) -> Vec<u8> {
        let mut mad = vec![0; SIZE];
        put(&mut mad, 0, [1, SA, 2, method]);
        put(&mut mad, 16, 0x38_u16.to_be_bytes());
        put(&mut mad, 48, components.to_be_bytes());
        let data = &mut mad[SA_DATA..];
        put(data, 0, self.mgid);
        put(data, 16, self.port_gid);
        put(data, 32, self.qkey.to_be_bytes());
        put(data, 36, self.mlid.to_be_bytes());
        put(data, 38, [self.mtu, self.traffic_class]);
        put(data, 40, self.pkey.to_be_bytes());
        put(data, 42, [self.rate, self.lifetime]);
        put(data, 44, self.sl_flow_hop.to_be_bytes());
        data[48] = self.scope << 4 | self.join_state;
        mad
    }
}

/// A link-local MGID made from an IP address, with the signature of its family and port space.
pub fn mapped_mgid(signature: u16, pkey: u16, low_bits: u128) -> [u8; 16] {
    (0xff12 << 112 | u128::from(signature) << 96 | u128::from(pkey) << 80 | low_bits).to_be_bytes()
}
