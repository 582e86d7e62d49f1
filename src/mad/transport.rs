//! What a client needs from a management port.

use std::{io, time::Duration};

use super::Mad;
use crate::model::{Gid, Lid, PKey, QKey, Qpn};

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MadAddress {
    pub lid: Lid,
    pub qpn: Qpn,
    pub qkey: QKey,
    pub sl: u8,
    pub pkey_index: u16,
    /// Adds a global route header.
    pub gid: Option<Gid>,
}

impl MadAddress {
    /// A node's subnet management agent, on QP 0.
    pub fn smp(lid: Lid) -> Self {
        Self { lid, qpn: Qpn(0), qkey: QKey(0), sl: 0, pkey_index: 0, gid: None }
    }
}

/// A local port, as libibumad describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UmadState {
    pub device: String,
    pub number: u8,
    pub infiniband: bool,
    pub lid: Lid,
    pub gid: Gid,
    pub sm_lid: Option<Lid>,
    pub sm_sl: u8,
    pub pkeys: Vec<PKey>,
}

impl UmadState {
    /// Where the port's table holds a partition's key, as a full member or else as a limited one.
    pub fn pkey_index(&self, partition: PKey) -> Option<u16> {
        let position = |key| self.pkeys.iter().position(|held| held.0 == key);
        position(partition.0 | 0x8000).or_else(|| position(partition.0 & 0x7fff)).map(|index| index as u16)
    }

    /// A node's general services, on QP 1 in the default partition, which need not be first in the table.
    pub fn services_at(&self, lid: Lid) -> MadAddress {
        let pkey_index = self.pkey_index(PKey(0xffff)).unwrap_or(0);
        MadAddress { lid, qpn: Qpn(1), qkey: QKey(0x8001_0000), sl: 0, pkey_index, gid: None }
    }

    /// The GID that a GUID has in this port's subnet.
    pub fn gid_of(&self, guid: u64) -> Gid {
        (self.gid.0.to_bits() >> 64 << 64 | u128::from(guid)).to_be_bytes().into()
    }
}

pub enum Incoming {
    Reply(Vec<u8>),
    /// The kernel hands back the header of a request that went unanswered.
    Unanswered(Vec<u8>),
}

pub trait Transport: Send {
    /// The port's state now: the SM's address changes when another takes over.
    fn state(&self) -> io::Result<UmadState>;

    /// Sends once. A reply is accepted for `timeout`, and dropped after that.
    fn send(&mut self, to: &MadAddress, request: &Mad, timeout: Duration) -> io::Result<()>;

    /// The next whole message. `None` when there was none, which may be before `wait` has passed.
    fn receive(&mut self, wait: Duration) -> io::Result<Option<Incoming>>;
}
