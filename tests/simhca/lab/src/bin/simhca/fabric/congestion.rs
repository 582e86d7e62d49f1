//! Answers the management classes that ibsim lacks: congestion control from a fixed model if that
//! is turned on, and otherwise "unsupported". The model shapes no traffic, so its logs are empty.

use simhca::mad::{self, be16, be32, put};
use simhca::topology::{Node, Topology};
use std::collections::HashMap;

const UNSUPPORTED: u16 = 0x0c;
const BAD_FIELD: u16 = 0x1c;
const CLASS_VERSION: u8 = 2;
const KEY: usize = 24;
const LOG_DATA: usize = 32;
const DATA: usize = 64;

const TABLE_BLOCKS: usize = 2;
const TABLE_BLOCK_ENTRIES: usize = 64;
const PORTS_PER_BLOCK: usize = 48;
const THRESHOLD: u8 = 8;
const PACKET_SIZE: u8 = 1;
const MARKING_RATE: u16 = 10;

pub struct Model {
    key: Option<u64>,
    violations: HashMap<Node, u16>,
}

impl Model {
    pub fn new(key: Option<u64>) -> Self {
        Self { key, violations: HashMap::new() }
    }

    /// `None` is silence, the answer to a wrong key.
    pub fn answer(&mut self, topology: Topology, node: Node, request: &[u8]) -> Option<Vec<u8>> {
        let mut reply = request[..mad::HEADER].to_vec();
        reply.resize(mad::SIZE, 0);
        reply[3] = mad::GET | mad::RESPONSE;
        let outcome = match self.key.filter(|_| request[1..4] == [mad::CONGESTION, CLASS_VERSION, mad::GET]) {
            None => Err(UNSUPPORTED),
            Some(key) if key != 0 && request[KEY..KEY + 8] != key.to_be_bytes() => {
                let violations = self.violations.entry(node).or_default();
                *violations = violations.saturating_add(1);
                return None;
            }
            Some(key) => self.fill(topology, node, key, &mut reply),
        };
        put(&mut reply, 4, outcome.err().unwrap_or(0).to_be_bytes());
        Some(reply)
    }

    fn fill(&self, topology: Topology, node: Node, key: u64, reply: &mut [u8]) -> Result<(), u16> {
        let (attribute, block) = (be16(reply, 16), be32(reply, 20) as usize);
        let is_switch = matches!(node, Node::Switch(_));
        let ticks = ((simhca::monotonic_ns() / 1024) as u32).to_be_bytes();
        let data = &mut reply[if attribute == 0x13 { LOG_DATA } else { DATA }..];
        match (attribute, is_switch) {
            // ClassPortInfo, with a response time of 4.096 us << 18.
            (0x01, _) => put(data, 0, [1, CLASS_VERSION, 0, 0, 0, 0, 0, 18]),
            // CongestionInfo
            (0x11, _) => data[2] = if is_switch { 0 } else { TABLE_BLOCKS as u8 },
            // CongestionKeyInfo
            (0x12, _) => {
                put(data, 0, key.to_be_bytes());
                data[8] = u8::from(key != 0) << 7;
                put(data, 12, self.violations.get(&node).unwrap_or(&0).to_be_bytes());
            }
            // CongestionLog
            (0x13, _) => {
                data[0] = if is_switch { 1 } else { 2 };
                put(data, if is_switch { 4 } else { 8 }, ticks);
            }
            // SwitchCongestionSetting, with the ports that face hosts as victims.
            (0x14, true) => {
                data[3] = 0x1f;
                for port in (1..=topology.ports(node))
                    .filter(|&port| matches!(topology.peer(node, port), Some((Node::Host(_), _))))
                {
                    data[4 + 31 - port / 8] |= 1 << (port % 8);
                }
                put(data, 68, [THRESHOLD << 4, PACKET_SIZE]);
                put(data, 74, MARKING_RATE.to_be_bytes());
            }
            // SwitchPortCongestionSetting
            (0x15, true) if block <= topology.ports(node) / PORTS_PER_BLOCK => {
                for port in (1..=topology.ports(node)).filter(|port| port / PORTS_PER_BLOCK == block) {
                    let element = &mut data[port % PORTS_PER_BLOCK * 4..];
                    put(element, 0, [0x80 | THRESHOLD, PACKET_SIZE]);
                    put(element, 2, MARKING_RATE.to_be_bytes());
                }
            }
            // CACongestionSetting: by SL, each with timer 150, increase 1 and trigger threshold 2.
            (0x16, false) => {
                put(data, 0, [0, 1, 0xff, 0xff]);
                (0..16).for_each(|sl| put(data, 4 + sl * 8, [0, 150, 1, 2]));
            }
            // CongestionControlTable: entry n has the multiplier 8n.
            (0x17, false) if block < TABLE_BLOCKS => {
                put(data, 0, ((TABLE_BLOCKS * TABLE_BLOCK_ENTRIES - 1) as u16).to_be_bytes());
                for entry in 0..TABLE_BLOCK_ENTRIES {
                    put(data, 4 + entry * 2, (8 * (block * TABLE_BLOCK_ENTRIES + entry) as u16).to_be_bytes());
                }
            }
            (0x15, true) | (0x17, false) => return Err(BAD_FIELD),
            // Timestamp
            (0x18, _) => put(data, 0, ticks),
            _ => return Err(UNSUPPORTED),
        }
        Ok(())
    }
}
