//! The subnet's state in shared memory. The tap copies it from ibsim; senders route by it.

use crate::mapping::{Mapping, Shared};
use crate::paths::Lab;
use crate::topology::{Node, Topology};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

pub const MAX_HOSTS: usize = 16384;
pub const MAX_QPS: usize = 512;
pub const FIRST_MLID: u16 = 0xc000;
/// The size of ibsim's multicast tables.
pub const MLIDS: usize = 1024;
/// The size of ibsim's P_Key tables.
pub const PKEYS: usize = 64;
/// ibsim's ports all have this MTU.
pub const MTU: usize = 2048;
pub const FULL_MEMBER: u16 = 0x8000;

/// PortInfo's PortState.
pub const DOWN: u8 = 1;
pub const INIT: u8 = 2;
pub const ACTIVE: u8 = 4;

#[repr(C)]
pub struct Subnet {
    shape: [AtomicU32; 3],
    /// Rises after any change that can alter a route, except one to a multicast table.
    pub epoch: AtomicU64,
    /// Rises after a change to that MLID's entry in any switch.
    pub mlid_epochs: [AtomicU64; MLIDS],
    /// NodeInfo replies so far. Only a heavy sweep asks for them unprompted.
    pub nodes_discovered: AtomicU64,
    /// Heavy sweeps stop at their next node.
    pub sweeps_held: AtomicBool,
    /// How long the switches take to forward an MLID again after a change to its entries, and when each will.
    pub table_delay_ns: AtomicU64,
    pub mlid_settled_ns: [AtomicU64; MLIDS],
    /// 0 for none, or else 1 + the place in `Topology::nodes`.
    lid_owners: [AtomicU32; FIRST_MLID as usize],
    pub hosts: [Host; MAX_HOSTS],
    pub switches: [Switch; 512],
}

// SAFETY: nothing but atomic integers.
unsafe impl Shared for Subnet {}

#[repr(C, align(64))]
pub struct Host {
    pub state: AtomicU8,
    pub width: AtomicU8,
    pub speed: AtomicU8,
    pub sm_sl: AtomicU8,
    pub lid: AtomicU16,
    pub sm_lid: AtomicU16,
    pub capabilities: AtomicU32,
    pub pkeys: [AtomicU16; PKEYS],
    /// The fabric process wants to hear of changes to this port.
    pub watched: AtomicBool,
    /// For each IPoIB broadcast group that is joined, its P_Key << 32 | its Q_Key.
    pub broadcasts: [AtomicU64; 8],
    pub faults: Faults,
    pub out_of_buffer: AtomicU64,
    pub qkey_violations: AtomicU32,
    pub qps_created: AtomicU32,
    /// For each live QP, its owner's client number << 32 | its QPN.
    pub qps: [AtomicU64; MAX_QPS],
}

/// What `labctl` has been told to do to a host's data packets.
#[repr(C)]
pub struct Faults {
    pub cut_in: AtomicBool,
    pub cut_out: AtomicBool,
    /// Late sends stay in their queues.
    pub sends_held: AtomicBool,
    /// The share of arriving packets to drop, out of 2^32.
    pub loss: AtomicU64,
    pub loss_state: AtomicU64,
    /// The least mean gap between arriving packets; 0 for no cap.
    pub gap_ns: AtomicU64,
    pub next_due_ns: AtomicU64,
}

#[repr(C)]
pub struct Switch {
    pub port_states: [AtomicU8; 256],
    /// For each MLID, a mask for each 16 ports.
    pub mft: [[AtomicU16; 16]; MLIDS],
}

impl Switch {
    fn multicast_ports(&self, entry: usize) -> impl Iterator<Item = usize> {
        self.mft[entry].iter().enumerate().flat_map(|(position, mask)| {
            let mask = mask.load(SeqCst);
            (0..16).filter(move |bit| mask >> bit & 1 == 1).map(move |bit| position * 16 + bit)
        })
    }

    /// An entry's ports as "1,2,5", or "-" for none.
    pub fn port_list(&self, entry: usize) -> String {
        let ports: Vec<_> = self.multicast_ports(entry).map(|port| port.to_string()).collect();
        if ports.is_empty() { "-".to_owned() } else { ports.join(",") }
    }
}

impl Host {
    pub fn is_active(&self) -> bool {
        self.state.load(SeqCst) == ACTIVE
    }

    /// PortInfo's PortPhysicalState: polling or link up.
    pub fn physical_state(&self) -> u8 {
        if self.state.load(Relaxed) == DOWN { 2 } else { 5 }
    }

    /// The signalling rate in Mb/s.
    pub fn rate_mbps(&self) -> u32 {
        let lanes = match self.width.load(Relaxed) {
            1 => 1,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 4,
        };
        lanes * 2500 * u32::from(self.speed.load(Relaxed))
    }

    /// The place of a partition in the P_Key table, preferring full membership as the kernel does.
    pub fn pkey_index(&self, pkey: u16) -> Option<usize> {
        let find = |wanted: u16| self.pkeys.iter().position(|entry| entry.load(Relaxed) == wanted);
        find(pkey | FULL_MEMBER).or_else(|| find(pkey & !FULL_MEMBER))
    }

    /// The Q_Key of the partition's broadcast group, if IPoIB has joined it.
    pub fn broadcast_qkey(&self, pkey: u16) -> Option<u32> {
        let mut entries = self.broadcasts.iter().map(|entry| entry.load(SeqCst));
        entries.find(|entry| entry >> 32 == u64::from(pkey)).map(|entry| entry as u32)
    }

    /// The entries of `qps` that have ever been used.
    pub fn used_qps(&self) -> &[AtomicU64] {
        &self.qps[..MAX_QPS.min(self.qps_created.load(SeqCst) as usize)]
    }
}

impl Subnet {
    /// A subnet as ibsim starts it: every link up at 4x SDR, and no SM yet.
    pub fn create(lab: &Lab, topology: Topology) -> io::Result<Mapping<Self>> {
        let subnet = Mapping::<Self>::create(&lab.subnet(), 0)?;
        for (field, value) in subnet.shape.iter().zip([topology.leaves, topology.hosts_per_leaf, topology.spines]) {
            field.store(value as u32, Relaxed);
        }
        for node in topology.nodes() {
            (1..=topology.ports(node)).for_each(|port| subnet.port_state(node, port).store(INIT, Relaxed));
        }
        for host in &subnet.hosts[..topology.hosts()] {
            host.width.store(2, Relaxed);
            host.speed.store(1, Relaxed);
            host.pkeys[0].store(0xffff, Relaxed);
        }
        Ok(subnet)
    }

    pub fn open(lab: &Lab) -> io::Result<Mapping<Self>> {
        Mapping::open(&lab.subnet())
    }

    pub fn topology(&self) -> Topology {
        let [leaves, hosts_per_leaf, spines] = self.shape.each_ref().map(|field| field.load(Relaxed) as usize);
        Topology { leaves, hosts_per_leaf, spines }
    }

    /// Makes senders work out their routes again.
    pub fn changed(&self) {
        self.epoch.fetch_add(1, SeqCst);
    }

    pub fn port_state(&self, node: Node, port: usize) -> &AtomicU8 {
        match node {
            Node::Host(host) => &self.hosts[host].state,
            Node::Switch(switch) => &self.switches[switch].port_states[port],
        }
    }

    pub fn assign_lid(&self, lid: u16, node: Node) {
        let place = match node {
            Node::Host(host) => host,
            Node::Switch(switch) => self.topology().hosts() + switch,
        };
        if let Some(owner) = self.lid_owners.get(usize::from(lid)).filter(|_| lid != 0) {
            owner.store(place as u32 + 1, SeqCst);
        }
    }

    pub fn node_at(&self, lid: u16) -> Option<Node> {
        let place = (self.lid_owners.get(usize::from(lid))?.load(SeqCst) as usize).checked_sub(1)?;
        match place.checked_sub(self.topology().hosts()) {
            Some(switch) => Some(Node::Switch(switch)),
            None => (self.hosts[place].lid.load(SeqCst) == lid).then_some(Node::Host(place)),
        }
    }

    /// Where a data packet that leaves by this port arrives, if both ends are active.
    fn cross(&self, node: Node, port: usize) -> Option<(Node, usize)> {
        let active = |node, port| self.port_state(node, port).load(SeqCst) == ACTIVE;
        self.topology().peer(node, port).filter(|&(peer, peer_port)| active(node, port) && active(peer, peer_port))
    }

    /// The hosts to which the switches' tables carry a multicast packet now.
    pub fn multicast_receivers(&self, sender: usize, entry: usize) -> Vec<usize> {
        let mut hosts = Vec::new();
        // Half-written tables can hold a loop. A packet crosses each switch once here.
        let mut crossed = vec![false; self.topology().switches()];
        let mut arrivals = Vec::from_iter(self.cross(Node::Host(sender), 1));
        while let Some((node, entered_by)) = arrivals.pop() {
            match node {
                Node::Host(host) => hosts.push(host),
                Node::Switch(switch) if !std::mem::replace(&mut crossed[switch], true) => {
                    let exits = self.switches[switch].multicast_ports(entry).filter(|&port| port != entered_by);
                    arrivals.extend(exits.filter_map(|port| self.cross(node, port)));
                }
                Node::Switch(_) => {}
            }
        }
        hosts
    }

    /// Whether active links lead from a host to a node, by at most one spine.
    pub fn reaches(&self, host: usize, target: Node) -> bool {
        let topology = self.topology();
        let Some((leaf, _)) = self.cross(Node::Host(host), 1) else { return false };
        let last_switch = match target {
            Node::Host(_) => self.cross(target, 1).map(|(leaf, _)| leaf),
            Node::Switch(_) => Some(target),
        };
        let uplinks = topology.hosts_per_leaf + 1..=topology.ports(leaf);
        let mut spines = uplinks.filter_map(|port| self.cross(leaf, port)).map(|(spine, _)| spine);
        match last_switch {
            Some(last) if last == leaf => true,
            Some(last @ Node::Switch(index)) => {
                spines.any(|spine| spine == last || self.cross(spine, index + 1).is_some())
            }
            _ => false,
        }
    }
}
