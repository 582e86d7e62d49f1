//! A follower's data QPs and their threads.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::JoinHandle,
    time::Duration,
};

use nix::unistd::geteuid;
use tokio::sync::mpsc;

use crate::{
    datapath::{
        self,
        listen::{ANSWER_BYTES, Addresses, Listener, Signals},
        now,
    },
    diagnosis::{host, settle},
    model::{Gid, Lid},
    protocol::{
        credit::Grants,
        message::{MemberId, MeshPlace, credit_id},
        tally::{Lanes, Notice, SharedTally, Tally},
        wire::RunId,
    },
    rdma::{self, Attachment, GRH_BYTES, QueuePair, RecvRing, Route, SendRing, Shape},
    session::{
        Result,
        membership::{Joined, Membership},
        queues::{Share, memlock_bytes},
        station::Station,
    },
};

const DEPTH: usize = 4096;
/// A default run, 1,000 messages, fits whole with its probes, however late the receiver wakes.
const LEAST_DEPTH: usize = 1200;
/// All receive buffers together, which leaves room under an 8 MiB memlock limit for the rest.
const BUFFER_BYTES: usize = 6 << 20;
/// For runs that a deep queue helps.
const DEEPEST: usize = 16_384;
const DEEPEST_BYTES: usize = 48 << 20;
/// What the usual queues pin, which stay until the deep ones are made.
const USUAL_PINNED_BYTES: usize = 12 << 20;
const ANSWER_DEPTH: usize = 64;
/// Control packets on their way from the threads. More are dropped, and repeated by the protocol.
const FORWARDED: usize = 4096;
const NOTICES_AT_ONCE: usize = 64;

/// What the receive loops need to know of their process.
#[derive(Clone, Copy)]
pub struct Listening {
    pub id: MemberId,
    /// Set in a mesh.
    pub place: Option<MeshPlace>,
    pub queue_depth: Option<usize>,
}

impl Listening {
    /// From the depth that the lanes were made with to the deepest that memlock may allow.
    pub fn depths(&self, station: &Station, lanes: &Lanes) -> RangeInclusive<usize> {
        // The limit does not hold for root, unless it has lost CAP_IPC_LOCK.
        let limit = memlock_bytes().filter(|_| !geteuid().is_root()).map_or(usize::MAX, |bytes| bytes as usize);
        let deepest = depth_within(station, DEEPEST_BYTES.min(limit.saturating_sub(USUAL_PINNED_BYTES)));
        let deepest = deepest.min(DEEPEST).min(station.limits.queue_depth);
        lanes.queue_depth()..=lanes.queue_depth().max(if self.queue_depth.is_some() { 0 } else { deepest })
    }
}

fn depth_within(station: &Station, bytes: usize) -> usize {
    bytes / usize::from(station.setup.qps) / (station.local.mtu_bytes as usize + 4 * GRH_BYTES)
}

pub struct ReceiveQueues(Vec<(SendRing, RecvRing)>);

impl ReceiveQueues {
    pub fn open(station: &Station, depth: Option<usize>, share: Share) -> rdma::Result<Self> {
        let (qps, mtu_bytes) = (usize::from(station.setup.qps), station.local.mtu_bytes as usize);
        let depth = depth.unwrap_or(depth_within(station, BUFFER_BYTES).clamp(LEAST_DEPTH, DEPTH));
        let shape = Shape {
            send_depth: share.of(ANSWER_DEPTH),
            send_bytes: ANSWER_BYTES,
            usual_bytes: ANSWER_BYTES,
            recv_depth: share.of(depth.min(station.limits.queue_depth)),
            recv_bytes: mtu_bytes,
            block_loopback: false,
        };
        (0..qps).map(|_| QueuePair::open(&station.adapter, shape)).collect::<rdma::Result<_>>().map(Self)
    }
}

/// The receiving QPs, their threads and their groups. Dropping it stops the threads and waits for them.
pub struct Listeners {
    /// Each with the lane that it came from.
    notices: mpsc::Receiver<rdma::Result<(usize, Notice)>>,
    signals: Vec<Arc<Signals>>,
    addresses: Addresses,
    id: MemberId,
    tallies: Vec<SharedTally>,
    pairs: Vec<Arc<QueuePair>>,
    attached: HashMap<(Gid, Lid), Vec<Attachment>>,
    threads: Vec<JoinHandle<()>>,
    /// False once the host has refused other queues.
    can_resize: bool,
}

impl Listeners {
    pub fn start(
        station: &Station,
        listening: Listening,
        queues: ReceiveQueues,
        addresses: &Addresses,
    ) -> Result<(Self, Lanes)> {
        let (Listening { id, place, .. }, session, lanes) = (listening, station.session(), queues.0.len() as u16);
        let tally = |(lane, (_, ring)): (u16, &(_, RecvRing))| {
            let grants = Grants::new(credit_id(id, place), (lane, lanes), ring.depth());
            SharedTally::new(Tally::new(session, place.map(|place| RunId { session, nonce: place.nonce }), grants))
        };
        let mut listeners = Self {
            notices: mpsc::channel(1).1,
            signals: Vec::new(),
            addresses: addresses.clone(),
            id,
            tallies: (0..).zip(&queues.0).map(tally).collect(),
            pairs: Vec::new(),
            attached: HashMap::new(),
            threads: Vec::new(),
            can_resize: true,
        };
        listeners.spawn(station, queues)?;
        let lanes = Lanes::new(listeners.tallies.clone());
        Ok((listeners, lanes))
    }

    /// What the loops have passed on, or the fault that ended one.
    pub async fn next(&mut self) -> rdma::Result<Vec<(usize, Notice)>> {
        let mut notices = Vec::new();
        if self.notices.recv_many(&mut notices, NOTICES_AT_ONCE).await == 0 {
            // Every loop has ended, and has told its fault already.
            return std::future::pending().await;
        }
        notices.into_iter().collect()
    }

    /// Starts a loop on each QP. After an outage the counts go on.
    pub fn spawn(&mut self, station: &Station, queues: ReceiveQueues) -> Result<()> {
        let (outbox, notices) = mpsc::channel(FORWARDED);
        self.notices = notices;
        for (lane, ((answers, ring), tally)) in queues.0.into_iter().zip(self.tallies.clone()).enumerate() {
            tally.lock().grants.queue_depth = ring.depth();
            self.pairs.push(ring.queue_pair().clone());
            let (echoes_as, signals) = ((lane == 0).then_some(self.id), Signals::new()?);
            self.signals.push(signals.clone());
            let (addresses, outbox) = (self.addresses.clone(), outbox.clone());
            let listener = Listener { ring, answers, echoes_as, tally, signals, addresses };
            self.threads.push(datapath::spawn("recv", lane, &station.setup.cpus, move || {
                if let Err(error) = listener.run(|notice| drop(outbox.try_send(Ok((lane, notice))))) {
                    let _ = outbox.blocking_send(Err(error));
                }
            })?);
        }
        Ok(())
    }

    /// Attaches to every group, and returns when each was done: librdmacm attaches before it gives a join event, so
    /// that is when an application's join ends. An attachment that still fits is kept, so a rejoin drops nothing.
    pub fn follow(&mut self, station: &Station, membership: &Membership) -> Result<Vec<Duration>> {
        self.signals
            .iter()
            .for_each(|signals| signals.over_ipv4.store(membership.first_route().is_over_ipv4(), Relaxed));
        let mut previous = std::mem::take(&mut self.attached);
        let attach = |group: &Joined| {
            let key = (group.route.gid(), group.route.lid());
            let attached = previous.remove(&key).map_or_else(|| self.attach(station, group.route), Ok)?;
            self.attached.insert(key, attached);
            Ok(now())
        };
        membership.groups.iter().map(attach).collect()
    }

    /// What waits in the old queues is dropped.
    pub fn resize(&mut self, station: &Station, membership: &Membership, depth: usize) -> Result<()> {
        match self.can_resize.then(|| ReceiveQueues::open(station, Some(depth), Share::FULL)) {
            Some(Ok(queues)) => {
                self.stop();
                self.spawn(station, queues)?;
                self.follow(station, membership)?;
            }
            _ => self.can_resize = false,
        }
        Ok(())
    }

    pub fn wake(&self) {
        self.signals.iter().for_each(|signals| signals.wake());
    }

    /// Returns whether an outage broke a QP, so that all must be made again.
    pub fn stop_if_broken(&mut self) -> bool {
        let broken = self.threads.len() < self.tallies.len() || self.threads.iter().any(JoinHandle::is_finished);
        if broken {
            self.stop();
        }
        broken
    }

    /// Attaches to one more group, for as long as the result is kept.
    pub fn attach_extra(&self, station: &Station, group: Route) -> Result<Vec<Attachment>> {
        if self.attached.contains_key(&(group.gid(), group.lid())) {
            return Err(settle::own_group().into());
        }
        self.attach(station, group)
    }

    fn attach(&self, station: &Station, group: Route) -> Result<Vec<Attachment>> {
        self.pairs.iter().map(|pair| pair.attach(group)).collect::<rdma::Result<_>>().map_err(|error| {
            let (device, limits) = (&station.local.port.device, station.limits);
            host::attach_failed(error, device, limits.multicast_groups, limits.qps_per_group).into()
        })
    }

    fn stop(&mut self) {
        self.signals.drain(..).for_each(|signals| signals.stop());
        self.notices.close();
        for thread in self.threads.drain(..) {
            // A panic has been printed already.
            let _ = thread.join();
        }
        self.attached.clear();
        self.pairs.clear();
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        self.stop();
    }
}
