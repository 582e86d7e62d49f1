//! A faulty network in virtual time.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc, time::Duration};

use fastrand::Rng;
use mcast_probe::model::{Gid, Lid, LinkLayer, Peer, Port, Qpn};

pub fn port(host: usize) -> Port {
    let address = Ipv4Addr::from_bits(0x0a00_0000 + host as u32);
    Port {
        host: format!("h{host}"),
        device: "dev0".into(),
        port: 1,
        link_layer: LinkLayer::Ethernet,
        interface: "eth0".into(),
        address: address.into(),
        gid: Gid(address.to_ipv6_mapped()),
        lid: None,
    }
}

/// The host's number is its LID.
pub fn peer(host: usize) -> Peer {
    Peer {
        gid: Gid(Ipv4Addr::from_bits(0x0a00_0000 + host as u32).to_ipv6_mapped()),
        lid: Lid(host as u16),
        qpn: Qpn(1),
    }
}

/// What befalls every packet, of whatever kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// Each copy is delayed by up to this much, which reorders them.
    pub jitter: Duration,
}

impl Faults {
    pub fn random(rng: &mut Rng) -> Self {
        let jitter = Duration::from_micros([0, 50, 2000, 40_000][rng.usize(..4)]);
        Self { loss: [0.0, 0.01, 0.1, 0.3][rng.usize(..4)], duplication: [0.0, 0.2][rng.usize(..2)], jitter }
    }
}

pub enum Arrival {
    Packet { from: usize, on_group: bool, bytes: Arc<[u8]> },
    Wake,
}

pub struct Network {
    pub now: Duration,
    pub rng: Rng,
    faults: Faults,
    events: BTreeMap<(Duration, u64), (usize, Arrival)>,
    serial: u64,
    wakes: Vec<Duration>,
}

impl Network {
    pub const LATENCY: Duration = Duration::from_micros(5);

    pub fn new(hosts: usize, faults: Faults, rng: Rng) -> Self {
        Self { now: Duration::ZERO, rng, faults, events: BTreeMap::new(), serial: 0, wakes: vec![Duration::MAX; hosts] }
    }

    pub fn send(&mut self, from: usize, to: usize, on_group: bool, bytes: &Arc<[u8]>) {
        let copies = if self.rng.f64() < self.faults.loss {
            0
        } else {
            1 + usize::from(self.rng.f64() < self.faults.duplication)
        };
        for _ in 0..copies {
            let at = self.now + Self::LATENCY + self.faults.jitter.mul_f64(self.rng.f64());
            self.schedule(at, to, Arrival::Packet { from, on_group, bytes: bytes.clone() });
        }
    }

    pub fn wake(&mut self, host: usize, at: Duration) {
        if at < self.wakes[host] {
            self.wakes[host] = at;
            self.schedule(at.max(self.now + Duration::from_nanos(1)), host, Arrival::Wake);
        }
    }

    /// Jumps to the next event, and says whose it is.
    pub fn next_event(&mut self) -> Option<(usize, Arrival)> {
        let ((at, _), (host, event)) = self.events.pop_first()?;
        self.now = at;
        if at >= self.wakes[host] {
            self.wakes[host] = Duration::MAX;
        }
        Some((host, event))
    }

    fn schedule(&mut self, at: Duration, host: usize, event: Arrival) {
        self.serial += 1;
        self.events.insert((at, self.serial), (host, event));
    }
}
