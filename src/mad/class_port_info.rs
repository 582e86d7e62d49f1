//! ClassPortInfo, which every class but the SMPs' has: capabilities, and where to send requests instead.

use super::field::{bits, gid_at, lid_at, u16_at, u32_at};
use crate::model::{Gid, Lid, PKey, QKey, Qpn};

pub const ID: u16 = 0x01;
pub const LEN: usize = 72;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub mask: u16,
    pub mask2: u32,
}

pub fn capabilities(data: &[u8]) -> Capabilities {
    Capabilities { mask: u16_at(data, 2), mask2: bits(data, 32, 27) as u32 }
}

pub struct Redirect {
    pub gid: Option<Gid>,
    pub sl: u8,
    pub lid: Lid,
    pub pkey: Option<PKey>,
    pub qpn: Qpn,
    pub qkey: QKey,
}

/// `None` for a redirect by GID alone, which would need a path lookup.
pub fn redirect(data: &[u8]) -> Option<Redirect> {
    Some(Redirect {
        gid: Some(gid_at(data, 8)).filter(|gid| !gid.0.is_unspecified()),
        sl: bits(data, 200, 4) as u8,
        lid: Some(lid_at(data, 28)).filter(|lid| lid.0 != 0)?,
        pkey: Some(PKey(u16_at(data, 30))).filter(|pkey| pkey.0 & 0x7fff != 0),
        qpn: Qpn(bits(data, 264, 24) as u32),
        qkey: QKey(u32_at(data, 36)),
    })
}
