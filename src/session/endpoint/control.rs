//! The control QP. It has its own completion queue and is attached to no group, so no blast can crowd it out.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tokio::task::JoinSet;

use crate::{
    datapath::{listen::Addresses, wait},
    model::{Gid, Lid, LinkLayer, Peer, Qpn},
    protocol::{
        MAX_RECEIVERS,
        message::Message,
        wire::{self, CONTROL_BYTES, Control, Packet, RunId},
    },
    rdma::{self, Adapter, Destination, QueuePair, RecvRing, Route, SendRing, Shape},
    session::{Result, queues::Share, station::Station, wakeup::Wakeup},
};

/// Packets kept for a peer while its address is resolved. Older ones are dropped, and repeated by the protocol.
const WAITING_PACKETS: usize = 4;
const MAX_ADDRESSES: usize = 2 * MAX_RECEIVERS;

type Address = (Gid, Lid);

/// The queues, which are made before the join so that making them is no part of any measured time.
pub struct ControlQueues(SendRing, RecvRing);

impl ControlQueues {
    pub fn open(station: &Station, peers: usize, share: Share) -> rdma::Result<Self> {
        let depth = share.of((2 * peers).clamp(64, 512).min(station.limits.queue_depth));
        let shape = Shape {
            send_depth: depth,
            send_bytes: CONTROL_BYTES.min(station.local.mtu_bytes as usize),
            usual_bytes: 64,
            recv_depth: depth,
            recv_bytes: station.local.mtu_bytes as usize,
            block_loopback: false,
        };
        QueuePair::open(&station.adapter, shape).map(|(sends, receives)| Self(sends, receives))
    }
}

pub struct ControlPort {
    readiness: Wakeup,
    sends: SendRing,
    receives: RecvRing,
    armed: bool,
    adapter: Arc<Adapter>,
    /// Routes to peers are made from the group's.
    group: Route,
    resolving_blocks: bool,
    addresses: Addresses,
    /// Packets for the addresses that are being resolved.
    waiting: HashMap<Address, VecDeque<(Qpn, Vec<u8>)>>,
    resolving: JoinSet<(Address, rdma::Result<Destination>)>,
    packet: Vec<u8>,
}

impl ControlPort {
    pub fn new(
        station: &Station,
        ControlQueues(sends, receives): ControlQueues,
        group: Route,
        addresses: Addresses,
    ) -> Result<Self> {
        Ok(Self {
            readiness: Wakeup::new(&receives)?,
            sends,
            receives,
            armed: false,
            adapter: station.adapter.clone(),
            group,
            resolving_blocks: station.local.port.link_layer == LinkLayer::Ethernet,
            addresses,
            waiting: HashMap::new(),
            resolving: JoinSet::new(),
            packet: Vec::with_capacity(wire::MAX_MESSAGE_BYTES),
        })
    }

    /// A control packet that names this QP for its answers.
    pub fn encode(&mut self, run: RunId, message: Message, min_bytes: usize) -> &[u8] {
        Control { run, reply_to: self.sends.queue_pair().number(), message }.encode(min_bytes, &mut self.packet);
        &self.packet
    }

    /// A full queue drops the message, as the fabric might.
    pub fn multicast(&mut self, group: &Destination, run: RunId, message: Message) -> rdma::Result<()> {
        self.encode(run, message, 0);
        self.sends.send(group, &self.packet).map(drop)
    }

    pub fn unicast(&mut self, to: Peer, run: RunId, message: Message) -> rdma::Result<()> {
        self.encode(run, message, 0);
        self.send_packet(to)
    }

    pub fn tell_version(&mut self, to: Peer) -> rdma::Result<()> {
        self.packet.clear();
        self.packet.extend(wire::version_notice());
        self.send_packet(to)
    }

    fn send_packet(&mut self, to: Peer) -> rdma::Result<()> {
        self.resolve(to)?;
        if let Some(destination) = self.addresses.of(to) {
            self.sends.send(&destination, &self.packet)?;
        } else if let Some(waiting) = self.waiting.get_mut(&(to.gid, to.lid)) {
            waiting.push_back((to.qpn, self.packet.clone()));
            waiting.drain(..waiting.len().saturating_sub(WAITING_PACKETS));
        }
        Ok(())
    }

    /// Starts to find the way to a peer, unless that is known or under way. Returns whether it is known.
    pub fn resolve(&mut self, peer: Peer) -> rdma::Result<bool> {
        let (address, route, adapter) = ((peer.gid, peer.lid), self.group.to_member(peer), self.adapter.clone());
        let is_known = |addresses: &Addresses| addresses.lock().contains_key(&address);
        if !is_known(&self.addresses) && !self.waiting.contains_key(&address) && self.waiting.len() < MAX_RECEIVERS {
            self.waiting.insert(address, VecDeque::new());
            if self.resolving_blocks {
                self.resolving.spawn_blocking(move || (address, Destination::resolve(&adapter, route)));
            } else {
                self.resolved(address, Destination::new(&adapter, route))?;
            }
        }
        Ok(is_known(&self.addresses))
    }

    /// An address that fails, as when ARP is lost, is tried again with the next message to it.
    fn resolved(&mut self, address: Address, destination: rdma::Result<Destination>) -> rdma::Result<()> {
        let (Some(waiting), Ok(mut destination)) = (self.waiting.remove(&address), destination) else { return Ok(()) };
        for (qpn, packet) in waiting {
            destination.qpn = qpn;
            self.sends.send(&destination, &packet)?;
        }
        let mut addresses = self.addresses.lock();
        if addresses.len() >= MAX_ADDRESSES {
            addresses.clear();
        }
        addresses.insert(address, destination);
        Ok(())
    }

    /// Waits for packets, and sends those that were waiting for an address meanwhile. Cancelling it loses nothing.
    pub async fn receive(&mut self) -> rdma::Result<Vec<(Peer, Packet)>> {
        loop {
            let over_ipv4 = self.group.is_over_ipv4();
            let datagrams = self.receives.poll()?;
            if !datagrams.is_empty() {
                return Ok(datagrams
                    .iter()
                    .map(|datagram| (datagram.source(over_ipv4), wire::decode(datagram.payload())))
                    .collect());
            }
            if !self.armed {
                self.receives.arm()?;
                self.armed = true;
                continue;
            }
            tokio::select! {
                Ok(()) = self.readiness.next() => self.armed = false,
                Some(Ok((address, destination))) = self.resolving.join_next() => self.resolved(address, destination)?,
                else => return Ok(Vec::new()),
            }
        }
    }
}

impl Drop for ControlPort {
    /// Waits for the last sends, which Soft-RoCE and real adapters would drop with the QP.
    fn drop(&mut self) {
        // The run is over either way.
        let _ = wait::for_sends(&mut self.sends, 0, || Ok(()));
    }
}
