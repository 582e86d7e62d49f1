//! The ranks of a mesh, each on a clock of its own.

use std::{collections::HashSet, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{Event, Faults, Network, identity, peer};
use crate::{
    model::Qpn,
    protocol::{
        mesh::{self, Action, Coordinator, Ending, Node, Plan, RankAccount, Stage},
        message::{Message, Total},
        receiver::{Lanes, SharedTally},
        tally::{Notice, Tally},
        wire::{self, Control, DATA_HEADER_BYTES, Packet, Session, Stamp},
    },
};

const SIZE: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    ranks: usize,
    all_at_once: bool,
    count: u64,
    faults: Faults,
    /// Ranks start within this time of one another.
    launch: Duration,
    /// This rank stops, without a word, when the first message leaves.
    dies: Option<usize>,
    /// The group delivers nothing to this rank.
    deaf: Option<usize>,
}

const CALM: Scenario = Scenario {
    ranks: 4,
    all_at_once: false,
    count: 20,
    faults: Faults { loss: 0.0, duplication: 0.0, jitter: Duration::ZERO },
    launch: Duration::from_millis(100),
    dies: None,
    deaf: None,
};

struct Host {
    node: Node,
    tally: SharedTally,
    starts_at: Duration,
    /// Its clock's lead over the network's.
    skew: Duration,
    /// The messages that the network gave it: the sender's nonce, and the sequence number.
    arrivals: HashSet<(u32, u64)>,
    probes: u64,
    control_packets: u64,
    ended_at: Option<Duration>,
}

struct World {
    scenario: Scenario,
    network: Network,
    hosts: Vec<Host>,
    blasted: bool,
}

impl World {
    /// Runs until nobody has anything left to do.
    fn play(scenario: Scenario, mut rng: Rng) -> Self {
        let mut network = Network::new(scenario.ranks, scenario.faults, rng.fork());
        let host = |rank: usize| {
            let (session, skew) = (Session::named(""), Duration::from_millis(rng.u64(..1 << 32)));
            let starts_at = scenario.launch.mul_f64(rng.f64());
            let plan = Plan {
                run: mesh::run_id(session, rank as u16, &mut rng),
                rank: rank as u16,
                ranks: scenario.ranks as u16,
                senders: (0..scenario.ranks as u16).collect(),
                all_at_once: scenario.all_at_once,
                count: scenario.count,
                flags: 0,
                identity: identity(rank),
                joined_at: starts_at + skew,
                timeout: Duration::from_secs(10),
                quiet_time: Duration::from_millis(250),
                share_group: false,
            };
            // As on a port with an MTU of 4096 and the default count, every turn needs a flush.
            let tally = SharedTally::new(Tally::new(session, 2 * scenario.count as usize));
            let mut node = Node::new(starts_at + skew, plan, Lanes::new(vec![tally.clone()]), rng.fork());
            node.prepared();
            network.wake(rank, starts_at);
            Host {
                node,
                tally,
                starts_at,
                skew,
                arrivals: HashSet::new(),
                probes: 0,
                control_packets: 0,
                ended_at: None,
            }
        };
        let hosts = (0..scenario.ranks).map(host).collect();
        let mut world = Self { scenario, network, hosts, blasted: false };
        while let Some((rank, event)) = world.network.next_event() {
            assert!(world.network.now < Duration::from_secs(120), "it hangs: {scenario:?}");
            let (host, dead) = (&world.hosts[rank], world.blasted && scenario.dies == Some(rank));
            if !dead && host.ended_at.is_none() && world.network.now >= host.starts_at {
                world.turn(rank, event);
            }
        }
        world
    }

    fn turn(&mut self, rank: usize, event: Event) {
        let host = &mut self.hosts[rank];
        let now = self.network.now + host.skew;
        if let Event::Packet { from, on_group, bytes } = event {
            let mut packets = Vec::new();
            match wire::decode(&bytes) {
                Packet::Data(data) if self.scenario.ranks < 100 => {
                    host.arrivals.extend([(data.run.nonce, data.sequence)])
                }
                packet if !on_group => packets.push(packet),
                _ => {}
            }
            if on_group {
                host.tally.lock().take(now, 0, [(&bytes[..], peer(from))], |notice| {
                    packets.extend(if let Notice::Packet { packet, .. } = notice { Some(packet) } else { None });
                });
            }
            for packet in packets {
                let Packet::Control(control) = packet else { panic!("{packet:?}") };
                host.node.hear(now, on_group, peer(from), control);
            }
        }
        while self.act(rank, now) {}
        let host = &mut self.hosts[rank];
        match host.node.ending() {
            Some(_) => host.ended_at = Some(self.network.now),
            None => self.network.wake(rank, host.node.deadline().saturating_sub(host.skew)),
        }
    }

    /// Returns whether the node was told something, and so must be ticked again.
    fn act(&mut self, rank: usize, now: Duration) -> bool {
        let node = &mut self.hosts[rank].node;
        node.tick(now);
        let mut again =
            node.coordinator().is_some_and(Coordinator::is_collected) && node.stage() != Stage::End { exit_code: 7 };
        if again {
            node.finish(now, 7);
        }
        while let Some(action) = self.hosts[rank].node.next_action() {
            again |= matches!(action, Action::Blast | Action::Frozen);
            match action {
                Action::Probe(probe) => {
                    self.hosts[rank].probes += 1;
                    let packet = self.packet(rank, Message::Probe(probe));
                    self.multicast(rank, &packet);
                }
                Action::Multicast(message) => {
                    self.hosts[rank].control_packets += 1;
                    let packet = self.packet(rank, message);
                    self.multicast(rank, &packet);
                }
                Action::Unicast(to, message) => {
                    self.hosts[rank].control_packets += 1;
                    let packet = self.packet(rank, message);
                    self.network.send(rank, to.lid.0.into(), false, &packet);
                }
                Action::Blast => self.blast(rank, now),
                Action::Frozen => self.hosts[rank].node.offer(now, String::new()),
                Action::Begin => {}
            }
        }
        again
    }

    fn blast(&mut self, rank: usize, now: Duration) {
        self.blasted = true;
        let stamp = Stamp::new(self.hosts[rank].node.plan.run, 0, SIZE);
        for sequence in 0..self.scenario.count {
            let mut message = stamp.message(SIZE);
            message[..DATA_HEADER_BYTES].copy_from_slice(&stamp.header(sequence));
            self.multicast(rank, &message.into());
        }
        self.hosts[rank].node.sent(now, Total { messages: self.scenario.count, span: Duration::from_micros(1) });
    }

    fn packet(&self, rank: usize, message: Message) -> Arc<[u8]> {
        let mut bytes = Vec::new();
        Control { run: self.hosts[rank].node.plan.run, reply_to: Qpn(1), message }.encode(0, &mut bytes);
        assert!(bytes.len() <= wire::CONTROL_BYTES);
        bytes.into()
    }

    fn multicast(&mut self, from: usize, bytes: &Arc<[u8]>) {
        for to in (0..self.scenario.ranks).filter(|&to| self.scenario.deaf != Some(to)) {
            self.network.send(from, to, true, bytes);
        }
    }

    fn account(&self, rank: usize) -> Option<RankAccount> {
        let seat = self.hosts[0].node.coordinator()?.seats[rank].as_ref()?;
        Some(postcard::from_bytes(seat.account.as_ref()?).unwrap())
    }

    fn endings(&self) -> Vec<Option<Ending>> {
        self.hosts.iter().map(|host| host.node.ending()).collect()
    }
}

#[test]
fn every_account_equals_what_the_network_delivered() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let scenario =
            Scenario { ranks: rng.usize(2..10), all_at_once: rng.bool(), faults: Faults::random(&mut rng), ..CALM };
        let world = World::play(scenario, rng);
        assert_eq!(world.endings(), vec![Some(Ending::Told(7)); scenario.ranks], "seed {seed}");
        for (rank, host) in world.hosts.iter().enumerate() {
            let account = world.account(rank).unwrap_or_else(|| panic!("seed {seed}: no account of {rank}"));
            assert_eq!(account.streams.len(), scenario.ranks - 1, "seed {seed}");
            for (nonce, stream) in account.streams {
                let received = host.arrivals.iter().filter(|arrival| arrival.0 == nonce).count() as u64;
                assert_eq!(
                    (stream.counts.received, stream.counts.lost),
                    (received, scenario.count - received),
                    "seed {seed}"
                );
                assert!(
                    stream.ready.is_some() && (scenario.faults.loss > 0.0 || received == scenario.count),
                    "seed {seed}"
                );
            }
        }
    }
}

#[test]
fn a_dead_rank_hangs_nobody() {
    let world = World::play(Scenario { dies: Some(2), ..CALM }, Rng::with_seed(1));
    assert_eq!(world.endings(), [Some(Ending::Told(7)), Some(Ending::Told(7)), None, Some(Ending::Told(7))]);
    assert!(world.account(2).is_none() && world.account(3).is_some() && world.network.now < Duration::from_secs(7));

    let world = World::play(Scenario { dies: Some(0), ..CALM }, Rng::with_seed(1));
    assert_eq!(world.endings()[1..], [Some(Ending::LeaderSilent); 3]);
    assert!(world.network.now < Duration::from_secs(7));
}

#[test]
fn a_rank_that_hears_nothing_on_the_group_still_sends_and_gives_its_account() {
    for deaf in [0, 2] {
        let world = World::play(Scenario { deaf: Some(deaf), ..CALM }, Rng::with_seed(1));
        assert_eq!(world.endings(), [Some(Ending::Told(7)); 4]);
        assert_eq!(world.account(deaf).unwrap().streams, []);
        let received: Vec<_> =
            world.account(1).unwrap().streams.iter().map(|stream| stream.1.counts.received).collect();
        assert_eq!(received, [CALM.count; 3]);
    }
}

/// docs/mesh.md quotes what `--nocapture` prints.
#[test]
fn a_thousand_ranks_finish_with_little_control_traffic() {
    for (ranks, all_at_once) in [(32, false), (1000, false), (1000, true)] {
        let world = World::play(Scenario { ranks, all_at_once, count: 1, ..CALM }, Rng::with_seed(1));
        assert_eq!(world.endings(), vec![Some(Ending::Told(7)); ranks]);
        for rank in 0..ranks {
            let streams = world.account(rank).unwrap().streams;
            assert!(streams.len() == ranks - 1 && streams.iter().all(|stream| stream.1.counts.received == 1));
        }
        let most = |count: fn(&Host) -> u64| world.hosts[1..].iter().map(count).max().unwrap();
        let (probes, control) = (most(|host| host.probes), most(|host| host.control_packets));
        let (of_rank_0, took) = (world.hosts[0].control_packets, world.hosts[0].ended_at.unwrap());
        println!(
            "{ranks} ranks, all at once {all_at_once}: {probes} probes, {control} control, rank 0 {of_rank_0}, {took:?}"
        );
        assert!(control < 2 * ranks as u64 && of_rank_0 < 100 * ranks as u64);
    }
}
