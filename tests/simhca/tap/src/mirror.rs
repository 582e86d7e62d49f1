//! Reads ibsim's answers to SMPs, each of which shows a node's state at that moment.

use crate::backlog::{self, Backlog, Packet};
use simhca::link::Link;
use simhca::mad::{self, be16, be32, control, packet};
use simhca::mapping::Mapping;
use simhca::message::Request;
use simhca::paths::{Journal, Lab};
use simhca::subnet::{FIRST_MLID, MLIDS, Subnet};
use simhca::topology::{Node, Topology};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, thread};

const NODE_INFO: u16 = 0x11;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const MULTICAST_TABLE: u16 = 0x1b;
/// Entries in a block of either table.
const BLOCK: usize = 32;
/// In PortInfo's capability mask.
const CAN_REREGISTER: u32 = 1 << 25;

pub struct Mirror {
    subnet: Arc<Mapping<Subnet>>,
    topology: Topology,
    fabric: Link,
    journal: Journal,
    /// Where each of ibsim's clients is attached, which is where its directed routes start.
    clients: BTreeMap<u16, Node>,
    /// The request in hand is a PortInfo Set with ClientReregister.
    reregister: bool,
    /// The socket that the request in hand came from.
    pub source: i32,
    /// For each socket that has ever been full.
    pub backlogs: BTreeMap<i32, Backlog>,
}

impl Mirror {
    pub fn open(lab: &Lab) -> io::Result<Self> {
        let subnet = Arc::new(Subnet::open(lab)?);
        Ok(Self {
            topology: subnet.topology(),
            subnet,
            fabric: Link::connect(lab)?,
            journal: Journal::open(lab)?,
            clients: BTreeMap::new(),
            reregister: false,
            source: -1,
            backlogs: BTreeMap::new(),
        })
    }

    /// Follows the clients that come and go, by ibsim's answers (`struct sim_ctl`).
    pub fn control_answer(&mut self, message: &[u8]) {
        let word = |at: usize| u32::from_ne_bytes(be32(message, at).to_be_bytes());
        let name = CStr::from_bytes_until_nul(&message[28..]).ok().and_then(|name| name.to_str().ok());
        match (word(8), name.and_then(|name| self.topology.find(name))) {
            (control::CONNECT, Some(node)) => self.clients.insert(word(16) as u16, node),
            (control::DISCONNECT, _) => self.clients.remove(&(word(4) as u16)),
            _ => None,
        };
    }

    /// ibsim answers each request before it reads the next.
    pub fn request(&mut self, socket: i32, packet: &Packet) {
        self.source = socket;
        let mad = &packet[packet::MAD..];
        self.reregister = mad[3] == mad::SET && be16(mad, 16) == PORT_INFO && mad[mad::SMP_DATA + 51] & 0x80 != 0;
    }

    /// Looks at a packet that ibsim is about to write, and says whether it has been dealt with.
    pub fn take(&mut self, packet: &mut [u8; packet::SIZE]) -> bool {
        let undelivered = be32(packet, packet::STATUS) != 0;
        let length = (be32(packet, packet::LENGTH + 4) as usize).clamp(mad::SA_DATA, mad::SIZE);
        let (source, destination) = (be16(packet, packet::SLID), be16(packet, packet::DLID));
        let mad = &mut packet[packet::MAD..];
        // A Set has taken effect even if its answer is lost on the way back.
        if mad::is_smp(mad[1]) && mad::is_response(mad) && be16(mad, 4) & 0x7fff == 0 {
            self.observe(source, mad);
        }
        if mad::relayed_transaction(mad).is_none() {
            return false;
        }
        // ibsim also calls the SA's answer undelivered if the relay's seat has moved to another port.
        let seat_moved = || self.clients.get(&be16(mad, 8)).copied() != self.subnet.node_at(destination);
        if mad::is_response(mad) && (!undelivered || (mad[1] == mad::SA && seat_moved())) {
            self.tell(&Request::Answer(mad[..length].to_vec()));
        }
        mad::is_response(mad) || undelivered
    }

    /// While sweeps are held, keeps a NodeInfo answer from the SM until their release, and says so. OpenSM leaves
    /// timeouts to the kernel, and ibsim has none, so the sweep waits while the SA goes on answering.
    pub fn hold(&self, socket: i32, &packet: &Packet) -> bool {
        let mad = &packet[packet::MAD..];
        let held = mad::is_smp(mad[1]) && be16(mad, 16) == NODE_INFO && self.subnet.sweeps_held.load(SeqCst);
        if held {
            let subnet = Arc::clone(&self.subnet);
            thread::spawn(move || {
                while subnet.sweeps_held.load(SeqCst) {
                    thread::sleep(Duration::from_millis(1));
                }
                backlog::deliver(socket, &packet);
            });
        }
        held
    }

    fn tell(&self, request: &Request) {
        // It fails only when the lab is ending.
        let _ = self.fabric.send(request);
    }

    fn responder(&self, source: u16, mad: &[u8]) -> Option<Node> {
        if mad[1] == mad::LID_ROUTED {
            return self.subnet.node_at(source);
        }
        let origin = *self.clients.get(&be16(mad, 8))?;
        let path = mad.get(129..129 + usize::from(mad[7]))?;
        path.iter().try_fold(origin, |node, &port| Some(self.topology.peer(node, port.into())?.0))
    }

    fn observe(&self, source: u16, mad: &mut [u8]) {
        let (attribute, modifier) = (be16(mad, 16), be32(mad, 20) as usize);
        let Some(node) = self.responder(source, mad) else { return };
        let data = &mut mad[mad::SMP_DATA..];
        match (attribute, node) {
            (NODE_INFO, _) => drop(self.subnet.nodes_discovered.fetch_add(1, SeqCst)),
            (PORT_INFO, Node::Host(host)) => self.host_port(host, data),
            (PORT_INFO, _) if modifier as u8 == 0 => self.subnet.assign_lid(be16(data, 16), node),
            (PORT_INFO, _) => {
                let state = data[32] & 0xf;
                if self.subnet.port_state(node, modifier & 0xff).swap(state, SeqCst) != state {
                    self.subnet.changed();
                }
            }
            (PKEY_TABLE, Node::Host(host)) => {
                let entries = self.subnet.hosts[host].pkeys.iter().skip((modifier & 0xffff) * BLOCK).take(BLOCK);
                let changes = entries
                    .enumerate()
                    .filter(|(at, pkey)| pkey.swap(be16(data, at * 2), SeqCst) != be16(data, at * 2));
                if changes.count() > 0 {
                    self.host_changed(host);
                }
            }
            (MULTICAST_TABLE, Node::Switch(switch)) => self.multicast_block(switch, modifier, data),
            _ => {}
        }
    }

    fn host_port(&self, host: usize, info: &mut [u8]) {
        // Real adapters have this capability, without which OpenSM never asks hosts to rejoin.
        let capabilities = be32(info, 20) | CAN_REREGISTER;
        mad::put(info, 20, capabilities.to_be_bytes());
        let port = &self.subnet.hosts[host];
        port.capabilities.store(capabilities, SeqCst);
        port.width.store(info[31], SeqCst);
        port.speed.store((info[35] >> 4).max(1), SeqCst);
        port.sm_sl.store(info[36] & 0xf, SeqCst);
        let (lid, sm_lid, state) = (be16(info, 16), be16(info, 18), info[32] & 0xf);
        self.subnet.assign_lid(lid, Node::Host(host));
        let before = (port.lid.swap(lid, SeqCst), port.sm_lid.swap(sm_lid, SeqCst), port.state.swap(state, SeqCst));
        if before != (lid, sm_lid, state) || self.reregister {
            self.host_changed(host);
        }
    }

    fn host_changed(&self, host: usize) {
        self.subnet.changed();
        if self.subnet.hosts[host].watched.load(SeqCst) {
            self.tell(&Request::PortChanged { host, reregister: self.reregister });
        }
    }

    fn multicast_block(&self, index: usize, modifier: usize, masks: &[u8]) {
        let switch = &self.subnet.switches[index];
        let (position, first) = (modifier >> 28, (modifier & 0x1ff) * BLOCK);
        for entry in first..MLIDS.min(first + BLOCK) {
            let mask = be16(masks, (entry - first) * 2);
            if switch.mft[entry][position].load(SeqCst) != mask {
                if let delay @ 1.. = self.subnet.table_delay_ns.load(SeqCst) {
                    self.subnet.mlid_settled_ns[entry].store(simhca::monotonic_ns() + delay, SeqCst);
                }
                switch.mft[entry][position].store(mask, SeqCst);
                self.subnet.mlid_epochs[entry].fetch_add(1, SeqCst);
                let (name, mlid) = (self.topology.name(Node::Switch(index)), usize::from(FIRST_MLID) + entry);
                self.journal.note(format_args!("programmed {name} {mlid:#x} {}", switch.port_list(entry)));
            }
        }
    }
}
