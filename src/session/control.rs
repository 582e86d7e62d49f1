//! The control QP. It has its own completion queue and is attached to no group, so no blast can crowd it out.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tokio::task::JoinSet;

use super::{Result, queues::Share, station::Station};
use crate::{
    model::{Gid, Lid, LinkLayer, Peer, Qpn},
    protocol::{
        MAX_RECEIVERS,
        message::Message,
        wire::{self, CONTROL_BYTES, Control, Packet, RunId},
    },
    rdma::{self, Adapter, Destination, QueuePair, RecvRing, Route, SendRing, Shape},
};

/// Packets kept for a peer while its address is resolved. Older ones are dropped, and repeated by the protocol.
const WAITING_PACKETS: usize = 4;
const MAX_ADDRESSES: usize = 2 * MAX_RECEIVERS;

type Address = (Gid, Lid);

enum Resolution {
    Pending(VecDeque<(Qpn, Vec<u8>)>),
    Ready(Destination),
}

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
    readiness: rdma::Wakeup,
    sends: SendRing,
    receives: RecvRing,
    armed: bool,
    adapter: Arc<Adapter>,
    /// Routes to peers are made from the group's.
    group: Route,
    resolving_blocks: bool,
    addresses: HashMap<Address, Resolution>,
    resolving: JoinSet<(Address, rdma::Result<Destination>)>,
    packet: Vec<u8>,
}

impl ControlPort {
    pub fn new(station: &Station, ControlQueues(sends, receives): ControlQueues, group: Route) -> Result<Self> {
        Ok(Self {
            readiness: rdma::wakeup(&receives)?,
            sends,
            receives,
            armed: false,
            adapter: station.adapter.clone(),
            group,
            resolving_blocks: station.local.port.link_layer == LinkLayer::Ethernet,
            addresses: HashMap::new(),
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
        let address = (to.gid, to.lid);
        if !self.addresses.contains_key(&address) {
            self.resolve(address, self.group.to_member(to))?;
        }
        match self.addresses.get_mut(&address) {
            Some(Resolution::Ready(destination)) => {
                destination.qpn = to.qpn;
                self.sends.send(destination, &self.packet)?;
            }
            Some(Resolution::Pending(waiting)) => {
                waiting.push_back((to.qpn, self.packet.clone()));
                waiting.drain(..waiting.len().saturating_sub(WAITING_PACKETS));
            }
            None => {}
        }
        Ok(())
    }

    fn resolve(&mut self, address: Address, route: Route) -> rdma::Result<()> {
        if self.addresses.len() >= MAX_ADDRESSES {
            self.forget_addresses();
        }
        if self.resolving.len() >= MAX_RECEIVERS {
            return Ok(());
        }
        self.addresses.insert(address, Resolution::Pending(VecDeque::new()));
        let adapter = self.adapter.clone();
        if self.resolving_blocks {
            self.resolving.spawn_blocking(move || (address, Destination::resolve(&adapter, route)));
            Ok(())
        } else {
            self.resolved(address, Destination::new(&adapter, route))
        }
    }

    /// An address that fails, as when ARP is lost, is tried again with the next message to it.
    fn resolved(&mut self, address: Address, destination: rdma::Result<Destination>) -> rdma::Result<()> {
        if let (Some(Resolution::Pending(waiting)), Ok(mut destination)) =
            (self.addresses.remove(&address), destination)
        {
            for (qpn, packet) in waiting {
                destination.qpn = qpn;
                self.sends.send(&destination, &packet)?;
            }
            self.addresses.insert(address, Resolution::Ready(destination));
        }
        Ok(())
    }

    /// The way to a peer that has been sent to.
    pub fn destination(&self, peer: Peer) -> Option<Destination> {
        match self.addresses.get(&(peer.gid, peer.lid))? {
            Resolution::Ready(destination) => Some(destination.clone()),
            Resolution::Pending(_) => None,
        }
    }

    /// A handle holds a MAC address, which may be another by the next run.
    pub fn forget_addresses(&mut self) {
        self.addresses.retain(|_, resolution| matches!(resolution, Resolution::Pending(_)));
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
                Ok(mut ready) = self.readiness.readable() => {
                    ready.clear_ready();
                    self.armed = false;
                }
                Some(Ok((address, destination))) = self.resolving.join_next() => self.resolved(address, destination)?,
                else => return Ok(Vec::new()),
            }
        }
    }

    /// Waits for the last sends, which Soft-RoCE and real adapters would drop with the QP.
    pub fn drain(&mut self) {
        // The run is over either way.
        let _ = crate::datapath::wait::for_sends(&mut self.sends, 0, || Ok(()));
    }
}
