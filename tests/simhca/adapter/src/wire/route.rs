//! Works out which QPs a packet reaches, and keeps the answer until the subnet changes.

use super::bell::Bell;
use super::ring::{self, GRH_SIZE, Group, Headers, Ring};
use crate::host::HOST;
use crate::lock;
use rdma_sys::{ibv_sge, ibv_wc_flags};
use simhca::mad::put;
use simhca::subnet::{FIRST_MLID, FULL_MEMBER, Faults, Host, MLIDS, Subnet};
use simhca::topology::{Node, port_gid};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// How many packets a capped port takes at once.
const CAP_BURST: u64 = 64;
const MAX_ROUTES: usize = 4096;

/// What an address handle holds.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub lid: u16,
    pub sl: u8,
    pub global: bool,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub gid: [u8; 16],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub address: Address,
    pub qpn: u32,
    pub qkey: u32,
}

/// The sending QP.
#[derive(Clone, Copy, Default)]
pub struct Source {
    pub qpn: u32,
    pub pkey_index: u16,
    pub qkey: u32,
    pub hears_itself: bool,
}

/// A QP of any process, mapped into this one.
struct Peer {
    ring: Ring,
    bell: Option<Bell>,
}

impl Peer {
    /// `entry` is from a host's table of QPs. `None` if the QP has just gone.
    fn open(entry: u64) -> Option<Arc<Self>> {
        static MAPPED: Mutex<BTreeMap<u64, Weak<Peer>>> = Mutex::new(BTreeMap::new());
        let mut mapped = lock(&MAPPED);
        mapped.get(&entry).and_then(Weak::upgrade).or_else(|| {
            let folder = HOST.lab.client((entry >> 32) as u32);
            let opened = Ring::open(&ring::path(&folder, entry as u32)).and_then(|ring| {
                let cq = ring.head.bell.load(SeqCst);
                Ok(Self { bell: (cq != 0).then(|| Bell::open(&folder, cq)).transpose()?, ring })
            });
            let peer = match opened {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
                // Anything else would pass for loss in the fabric.
                opened => Arc::new(opened.expect("the simulated adapter can map a peer's queue")),
            };
            mapped.retain(|_, peer| peer.strong_count() > 0);
            mapped.insert(entry, Arc::downgrade(&peer));
            Some(peer)
        })
    }
}

/// One port that the packet reaches.
struct Arrival {
    port: &'static Host,
    faulty: bool,
    wrong_qkey: bool,
    qps: Vec<Arc<Peer>>,
}

pub struct Route {
    /// `None` for a route that holds for this moment only.
    epochs: Option<(u64, u64)>,
    headers: Headers,
    arrivals: Vec<Arrival>,
    /// Keeps the QPs that were passed over mapped, since the next change looks at them again.
    _others: Vec<Arc<Peer>>,
}

fn epochs(subnet: &Subnet, lid: u16) -> (u64, u64) {
    let table = subnet.mlid_epochs.get(usize::from(lid.wrapping_sub(FIRST_MLID)));
    (subnet.epoch.load(SeqCst), table.map_or(0, |epoch| epoch.load(SeqCst)))
}

fn admits(faults: &Faults) -> bool {
    let loss = faults.loss.load(Relaxed);
    if loss != 0
        && fastrand::Rng::with_seed(faults.loss_state.fetch_add(0x9e37_79b9_7f4a_7c15, Relaxed)).u64(..) >> 32 < loss
    {
        return false;
    }
    let gap = faults.gap_ns.load(Relaxed);
    gap == 0 || {
        let now = simhca::monotonic_ns();
        let take_turn = |due: u64| (due < now + CAP_BURST * gap).then(|| due.max(now) + gap);
        faults.next_due_ns.fetch_update(Relaxed, Relaxed, take_turn).is_ok()
    }
}

fn headers(source: Source, address: Address) -> Headers {
    const NEXT_HEADER: u8 = 0x1b;
    let mut grh = [0; GRH_SIZE];
    put(&mut grh, 0, (6 << 28 | u32::from(address.traffic_class) << 20 | address.flow_label & 0xf_ffff).to_be_bytes());
    put(&mut grh, 6, [NEXT_HEADER, address.hop_limit]);
    put(&mut grh, 8, port_gid(HOST.index));
    put(&mut grh, 24, address.gid);
    let flags = if address.global { ibv_wc_flags::IBV_WC_GRH.0 as u8 } else { 0 };
    let source_lid = HOST.port().lid.load(SeqCst);
    Headers { grh, source_qp: source.qpn, immediate: 0, length: 0, source_lid, sl: address.sl, flags }
}

/// The hosts whose ports accept the packet's LID and GID.
fn hosts_reached(Destination { address, qpn, .. }: Destination) -> Vec<usize> {
    let (subnet, own) = (&*HOST.subnet, HOST.index);
    let mut hosts = match address.lid.checked_sub(FIRST_MLID).map(usize::from) {
        Some(entry) if entry < MLIDS && address.global && qpn == MULTICAST_QPN => {
            // The adapter loops a copy back by itself, whatever the switches do.
            subnet.multicast_receivers(own, entry).into_iter().chain([own]).collect()
        }
        Some(_) => Vec::new(),
        None => match subnet.node_at(address.lid) {
            Some(node @ Node::Host(host))
                if subnet.reaches(own, node) && (!address.global || address.gid == port_gid(host)) =>
            {
                vec![host]
            }
            _ => Vec::new(),
        },
    };
    let cut = |host: usize| HOST.port().faults.cut_out.load(SeqCst) || subnet.hosts[host].faults.cut_in.load(SeqCst);
    hosts.retain(|&host| HOST.port().is_active() && (host == own || !cut(host)));
    hosts
}

impl Route {
    fn find(source: Source, destination: Destination) -> Self {
        let (subnet, address) = (&*HOST.subnet, destination.address);
        // Read first, so that a change during the search shows at the next packet.
        let epochs = epochs(subnet, address.lid);
        let pkey_at = |port: &Host, index: u16| port.pkeys[usize::from(index)].load(SeqCst);
        let pkey = pkey_at(HOST.port(), source.pkey_index);
        let qkey = if destination.qkey >> 31 == 1 { source.qkey } else { destination.qkey };
        let multicast = address.lid >= FIRST_MLID;
        let (mut arrivals, mut others) = (Vec::new(), Vec::new());
        let mut hosts = hosts_reached(destination);
        let settled_ns = subnet.mlid_settled_ns.get(usize::from(address.lid.wrapping_sub(FIRST_MLID)));
        let settled = settled_ns.is_none_or(|time| time.load(SeqCst) <= simhca::monotonic_ns());
        hosts.retain(|&host| settled || host == HOST.index);
        for host in hosts {
            let port = &subnet.hosts[host];
            let local = host == HOST.index;
            let wanted = |qpn: u32| {
                if multicast { !local || qpn != source.qpn || source.hears_itself } else { qpn == destination.qpn }
            };
            let entries = port.used_qps().iter().map(|entry| entry.load(SeqCst));
            let (addressed, mut passed_over): (Vec<_>, Vec<_>) =
                entries.filter(|&entry| entry != 0 && wanted(entry as u32)).filter_map(Peer::open).partition(|peer| {
                    let theirs = pkey_at(port, peer.ring.head.pkey_index.load(SeqCst));
                    let same_partition = (pkey ^ theirs) & !FULL_MEMBER == 0 && pkey & !FULL_MEMBER != 0;
                    peer.ring.head.receiving.load(SeqCst)
                        && same_partition
                        && (pkey | theirs) & FULL_MEMBER != 0
                        && (!multicast || peer.ring.is_attached(Group { mgid: address.gid, mlid: address.lid }))
                });
            others.append(&mut passed_over);
            let count = addressed.len();
            let qps: Vec<_> = addressed.into_iter().filter(|peer| peer.ring.head.qkey.load(SeqCst) == qkey).collect();
            let faulty = !local && (port.faults.loss.load(SeqCst) != 0 || port.faults.gap_ns.load(SeqCst) != 0);
            if count > 0 {
                arrivals.push(Arrival { port, faulty, wrong_qkey: qps.len() < count, qps });
            }
        }
        Self { epochs: settled.then_some(epochs), headers: headers(source, address), arrivals, _others: others }
    }

    fn headers_of(&self, &Outgoing { length, immediate, .. }: &Outgoing) -> Headers {
        /// BTH, DETH and ICRC, which the GRH's payload length counts.
        const TRANSPORT_BYTES: u16 = 12 + 8 + 4;
        let mut headers = Headers { length, immediate: immediate.unwrap_or(0), ..self.headers };
        headers.flags |= immediate.map_or(0, |_| ibv_wc_flags::IBV_WC_WITH_IMM.0 as u8);
        let carried = length.next_multiple_of(4) + TRANSPORT_BYTES + immediate.map_or(0, |_| 4);
        put(&mut headers.grh, 4, carried.to_be_bytes());
        headers
    }

    /// Carries up to [`BURST`] packets with one lock and one fence for each receiver. Taking those for each packet
    /// would wait for another core each time, which an adapter does not.
    ///
    /// # Safety
    /// Each packet's pieces must be readable, and add up to its `length`, which is at most the MTU.
    pub unsafe fn carry<'a>(&self, packets: impl Iterator<Item = Outgoing<'a>> + Clone) {
        for arrival in &self.arrivals {
            let admit = |mask: u64, (bit, _)| mask | u64::from(!arrival.faulty || admits(&arrival.port.faults)) << bit;
            let admitted = packets.clone().enumerate().fold(0, admit);
            if arrival.wrong_qkey {
                arrival.port.qkey_violations.fetch_add(admitted.count_ones(), Relaxed);
            }
            for peer in &arrival.qps {
                let arriving = packets.clone().enumerate().filter(|(bit, _)| admitted >> bit & 1 == 1);
                // SAFETY: as the caller promises.
                let taken =
                    unsafe { peer.ring.push(arriving.map(|(_, packet)| (self.headers_of(&packet), packet.pieces))) };
                if let dropped @ 1.. = admitted.count_ones() - taken {
                    arrival.port.out_of_buffer.fetch_add(dropped.into(), Relaxed);
                }
                peer.bell.iter().filter(|_| taken > 0).for_each(Bell::ring);
            }
        }
    }
}

pub const BURST: usize = u64::BITS as usize;

pub struct Outgoing<'a> {
    pub pieces: &'a [ibv_sge],
    pub length: u16,
    pub immediate: Option<u32>,
}

/// One QP's routes.
#[derive(Default)]
pub struct Routes {
    latest: Option<(Destination, Route)>,
    earlier: BTreeMap<Destination, Route>,
}

impl Routes {
    pub fn to(&mut self, source: Source, destination: &Destination) -> &Route {
        if let Some((previous, route)) = self.latest.take_if(|(latest, _)| latest != destination) {
            if self.earlier.len() >= MAX_ROUTES {
                self.earlier.clear();
            }
            self.earlier.insert(previous, route);
            self.latest = self.earlier.remove_entry(destination);
        }
        let now = epochs(&HOST.subnet, destination.address.lid);
        if self.latest.as_ref().is_none_or(|(_, route)| route.epochs != Some(now)) {
            // The old route lives until the new one is found, and so do its mappings.
            self.latest = Some((*destination, Route::find(source, *destination)));
            // A route to a QP that has gone would keep its memory mapped.
            self.earlier.retain(|destination, route| {
                destination.address.lid >= FIRST_MLID
                    || route.epochs == Some(epochs(&HOST.subnet, destination.address.lid))
            });
        }
        &self.latest.as_ref().expect("set above").1
    }
}
