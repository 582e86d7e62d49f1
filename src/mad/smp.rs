//! Subnet management packets: questions that a node answers itself. This program only ever sends Gets.

use super::{
    Class, Client, Mad, MadAddress, MadError, Method, Patience,
    field::{array, lid_at, u16_at, u32_at, u64_at},
};
use crate::model::{Guid, Lid, SecretKey};

pub const NODE_DESCRIPTION: u16 = 0x10;
pub const NODE_INFO: u16 = 0x11;
pub const SWITCH_INFO: u16 = 0x12;
pub const PORT_INFO: u16 = 0x15;
pub const LINEAR_FORWARDING_TABLE: u16 = 0x19;
pub const MULTICAST_FORWARDING_TABLE: u16 = 0x1b;

pub const FIRST_MULTICAST_LID: u16 = 0xc000;
/// A directed route has room for this many hops.
pub const MOST_HOPS: usize = 63;
const PERMISSIVE_LID: Lid = Lid(0xffff);

pub type SmpData = [u8; 64];

#[derive(Clone, Copy)]
pub enum SmpRoute<'a> {
    Lid(Lid),
    /// The port to leave by at each node, starting with the local one.
    Directed(&'a [u8]),
}

pub fn get(
    client: &mut Client,
    route: SmpRoute,
    (attribute, modifier): (u16, u32),
    m_key: SecretKey,
    patience: Patience,
) -> Result<SmpData, MadError> {
    let (lid, request) = match route {
        SmpRoute::Lid(lid) => (lid, Mad::new(Class::LidRoutedSmp, Method::Get, attribute, modifier)),
        SmpRoute::Directed(ports) if ports.len() > MOST_HOPS => {
            return Err(MadError::Malformed("the route is too long"));
        }
        SmpRoute::Directed(ports) => (
            PERMISSIVE_LID,
            Mad::new(Class::DirectedSmp, Method::Get, attribute, modifier)
                .with(7, &[ports.len() as u8])
                .with(32, &[0xff; 4])
                .with(129, ports),
        ),
    };
    let reply = client.ask(&mut MadAddress::smp(lid), &request.with(24, &m_key.expose().to_be_bytes()), patience)?;
    Ok(array(&reply, Mad::DATA))
}

/// NodeDescription: up to 64 bytes of text.
pub fn description(data: &[u8]) -> String {
    let text = data[..64].split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeInfo {
    pub is_switch: bool,
    pub ports: u8,
    pub node_guid: Guid,
    pub port_guid: Guid,
    /// The port that the request came in by.
    pub arrival_port: u8,
}

impl NodeInfo {
    pub fn decode(data: &[u8]) -> Self {
        Self {
            is_switch: data[2] == 2,
            ports: data[3],
            node_guid: Guid(u64_at(data, 12)),
            port_guid: Guid(u64_at(data, 20)),
            arrival_port: data[36],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortInfo {
    pub lid: Lid,
    pub is_down: bool,
    /// A subnet manager has this port open.
    pub has_sm: bool,
}

impl PortInfo {
    pub fn decode(data: &SmpData) -> Self {
        Self { lid: lid_at(data, 16), is_down: data[32] & 0x0f <= 1, has_sm: u32_at(data, 20) & 1 << 1 != 0 }
    }
}

/// SwitchInfo's MulticastFDBTop, above which a switch drops whatever its table says. `None` if it has no such limit.
pub fn multicast_top(switch_info: &SmpData) -> Option<Lid> {
    Some(lid_at(switch_info, 18)).filter(|top| top.0 != 0)
}

/// The query for the block of a switch's unicast table that holds `lid`.
pub fn unicast_block(lid: Lid) -> (u16, u32) {
    (LINEAR_FORWARDING_TABLE, u32::from(lid.0 / 64))
}

/// The port by which a switch sends to `lid`. `None` if it has no route, or if the LID is the switch's own.
pub fn unicast_port(block: &SmpData, lid: Lid) -> Option<u8> {
    Some(block[usize::from(lid.0 % 64)]).filter(|port| !matches!(port, 0 | 255))
}

/// The query for the part of a switch's multicast table that holds `port`'s bit for `mlid`: 32 groups by 16 ports.
pub fn multicast_block(mlid: Lid, port: u8) -> (u16, u32) {
    (MULTICAST_FORWARDING_TABLE, u32::from(port / 16) << 28 | u32::from(mlid.0 % FIRST_MULTICAST_LID / 32))
}

pub fn multicast_forwards(block: &SmpData, mlid: Lid, port: u8) -> bool {
    u16_at(block, usize::from(mlid.0 % 32) * 2) >> (port % 16) & 1 == 1
}
