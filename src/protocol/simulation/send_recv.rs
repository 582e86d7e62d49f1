//! One sender and its receivers, each on a clock of its own. Host 0 sends.

use std::{collections::HashSet, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{Event, Faults, Network, identity, peer, port};
use crate::{
    model::{Gates, Parameters, Qpn, Ready, Standing},
    protocol::{
        SILENCE,
        account::Account,
        message::{End, Ending, Message, Sequel, SnapshotWish, Terms, Total, Totals},
        receiver::{self, Lanes, Outcome, Profile, Receiver, SharedTally},
        roster::{Departure, Wanted},
        sender::{self, Phase, Plan, Sender, Trouble},
        tally::{Notice, Tally},
        wire::{self, Control, DATA_HEADER_BYTES, Packet, RunId, Session, Stamp},
    },
};

#[derive(Clone, Copy, Debug)]
struct Scenario {
    receivers: usize,
    wanted: usize,
    count: u64,
    ready: Ready,
    faults: Faults,
    /// The switches forward the group to host N from N times this on.
    forwarding_step: Duration,
    /// This host stops, without a word, when the first message leaves.
    dies: Option<usize>,
}

const CALM: Scenario = Scenario {
    receivers: 2,
    wanted: 2,
    count: 100,
    ready: Ready::Handshake,
    faults: Faults { loss: 0.0, duplication: 0.0, jitter: Duration::ZERO },
    forwarding_step: Duration::ZERO,
    dies: None,
};

struct Host {
    machine: Receiver,
    tally: SharedTally,
    /// Its clock's lead over the network's.
    skew: Duration,
    /// Every sequence number that the network gave it, in order.
    arrivals: Vec<u64>,
    outcome: Option<Outcome>,
}

struct World {
    scenario: Scenario,
    network: Network,
    run: RunId,
    sender: Sender,
    hosts: Vec<Host>,
    blasted: bool,
    control_packets: u64,
}

impl World {
    fn new(scenario: Scenario, mut rng: Rng) -> Self {
        let session = Session::named("");
        let host = |number: usize| {
            let (tally, skew) =
                (SharedTally::new(Tally::new(session, 1024)), Duration::from_millis(rng.u64(..1 << 32)));
            let quiet_time = Duration::from_millis(250);
            let profile =
                Profile { id: number as u64, session, identity: identity(number), quiet_time, joined_at: vec![skew] };
            let machine = Receiver::new(profile, Lanes::new(vec![tally.clone()]), rng.fork());
            Host { machine, tally, skew, arrivals: Vec::new(), outcome: None }
        };
        let hosts = (1..=scenario.receivers).map(host).collect();
        let terms = Terms {
            sender: port(0),
            invocation: 1,
            sequel: Sequel::None,
            patience: SILENCE,
            max_silence: SILENCE,
            heartbeat: Duration::from_millis(250),
            parameters: Parameters { count: Some(scenario.count), ready: scenario.ready, ..Parameters::default() },
            gates: Gates::default(),
            snapshot: SnapshotWish { port: false, switch: false, log: false },
            settling: false,
        };
        let plan = Plan {
            terms,
            wanted: Wanted::Any(scenario.wanted),
            local_port_key: Some(0),
            allow_missing: false,
            share_group: false,
            timeout: Duration::from_secs(10),
            mtu_bytes: 1024,
            joined_at: vec![Duration::ZERO],
        };
        Self {
            scenario,
            run: RunId { session, nonce: rng.u32(..) },
            sender: Sender::new(Duration::ZERO, plan, rng.fork()),
            network: Network::new(scenario.receivers + 1, scenario.faults, rng),
            hosts,
            blasted: false,
            control_packets: 0,
        }
    }

    /// Runs until nobody has anything left to do, which must be within a minute.
    fn play(scenario: Scenario, rng: Rng) -> Self {
        let mut world = Self::new(scenario, rng);
        world.network.wake(0, Duration::ZERO);
        while let Some((host, event)) = world.network.next_event() {
            assert!(world.network.now < Duration::from_secs(60), "it hangs: {scenario:?}");
            match host {
                _ if world.blasted && scenario.dies == Some(host) => {}
                0 => world.turn_sender(event),
                _ => world.turn_receiver(host, event),
            }
        }
        world
    }

    fn packet(&mut self, message: Message) -> Arc<[u8]> {
        let mut bytes = Vec::new();
        Control { run: self.run, reply_to: Qpn(1), message }.encode(0, &mut bytes);
        assert!(bytes.len() <= wire::CONTROL_BYTES);
        self.control_packets += 1;
        bytes.into()
    }

    fn multicast(&mut self, bytes: &Arc<[u8]>) {
        for host in 1..=self.scenario.receivers {
            if self.network.now >= self.scenario.forwarding_step * host as u32 {
                self.network.send(0, host, true, bytes);
            }
        }
    }

    fn turn_sender(&mut self, event: Event) {
        let now = self.network.now;
        if self.sender.phase() == Phase::Done {
            return;
        }
        if let Event::Packet { from, bytes, .. } = event
            && let Packet::Control(control) = wire::decode(&bytes)
        {
            self.sender.hear(now, peer(from), control.message);
        }
        self.sender.tick(now);
        let ending = |ending| End { ending, sequel: Sequel::None };
        match (self.sender.phase(), self.sender.trouble()) {
            (Phase::Ending | Phase::Done, _) => {}
            (_, Some(Trouble::NotReady)) => self.sender.finish(now, ending(Ending::NotReady)),
            (Phase::Collected, _) => self.sender.finish(now, ending(Ending::Complete)),
            (phase, _) if !self.blasted && (phase == Phase::Proven || self.scenario.ready == Ready::None) => {
                self.blast()
            }
            _ => {}
        }
        while let Some(action) = self.sender.next_action() {
            let (to, message) = match action {
                sender::Action::Probe(probe) => (None, Message::Probe(probe)),
                sender::Action::Multicast(message) => (None, message),
                sender::Action::Unicast(to, message) => (Some(to), message),
                sender::Action::Heard(_) => continue,
            };
            let packet = self.packet(message);
            match to {
                Some(to) => self.network.send(0, to.lid.0.into(), false, &packet),
                None => self.multicast(&packet),
            }
        }
        self.network.wake(0, self.sender.deadline());
    }

    fn blast(&mut self) {
        self.blasted = true;
        self.sender.begin_blast(self.network.now);
        let stamp = Stamp::new(self.run, 0, 100);
        for sequence in 0..self.scenario.count {
            let mut message = stamp.message(100);
            message[..DATA_HEADER_BYTES].copy_from_slice(&stamp.header(sequence));
            self.multicast(&message.into());
        }
        self.sender
            .end_blast(self.network.now, Totals(vec![Total { messages: self.scenario.count, span: Duration::ZERO }]));
    }

    fn turn_receiver(&mut self, number: usize, event: Event) {
        let host = &mut self.hosts[number - 1];
        let (now, skew) = (self.network.now + host.skew, host.skew);
        if let Event::Packet { on_group, bytes, .. } = event {
            match wire::decode(&bytes) {
                Packet::Data(data) => host.arrivals.push(data.sequence),
                Packet::Control(control) if !on_group => host.machine.hear(now, None, peer(0), control),
                _ => {}
            }
            let mut notices = Vec::new();
            host.tally.lock().take(now, 1, on_group.then_some((&bytes[..], peer(0))), |notice| notices.push(notice));
            for notice in notices {
                if let Notice::Packet { from, packet: Packet::Control(control) } = notice {
                    host.machine.hear(now, Some(0), from, control);
                }
            }
        }
        host.machine.tick(now);
        let mut outbox = Vec::new();
        while let Some(action) = host.machine.next_action() {
            match action {
                receiver::Action::Unicast(_, _, message) => outbox.push(message),
                receiver::Action::Welcomed(run, ..) => host.machine.prepared(now, run),
                // As long as a real snapshot, so that the account takes several parts.
                receiver::Action::Frozen(run, frozen) => {
                    host.machine.offer(now, run, Account { details: "x".repeat(2500), ..frozen.account });
                }
                receiver::Action::Ended(_, outcome) => {
                    assert!(host.outcome.replace(*outcome).is_none(), "one run ended twice")
                }
                _ => {}
            }
        }
        if host.machine.has_runs() {
            self.network.wake(number, host.machine.deadline().saturating_sub(skew));
        }
        for message in outbox {
            let packet = self.packet(message);
            self.network.send(number, 0, false, &packet);
        }
    }

    fn account(&self, host: usize) -> Account {
        let member = self.sender.roster().members().iter().find(|member| member.id == host as u64).unwrap();
        assert_eq!(member.standing, Standing::Gated, "h{host} in {:?}", self.scenario);
        Account::decode(member.account.as_ref().unwrap_or_else(|| panic!("h{host} in {:?}", self.scenario))).unwrap()
    }

    /// The sender holds each receiver's own account, and that account is what the network did.
    fn assert_exact(&self) {
        for (host, number) in self.hosts.iter().zip(1..) {
            let (account, count) = (self.account(number), self.scenario.count);
            assert_eq!(account, host.outcome.as_ref().unwrap().frozen.account);
            let distinct: HashSet<_> = host.arrivals.iter().copied().collect();
            let counts = &account.streams[0].counts;
            let lost: Vec<_> = counts.lost_ranges.iter().flat_map(|&[first, last]| first..=last).collect();
            assert_eq!(lost, (0..count).filter(|sequence| !distinct.contains(sequence)).collect::<Vec<_>>());
            assert_eq!((counts.received, counts.lost), (distinct.len() as u64, lost.len() as u64));
            // A complete and clean account closes at once, so the copy of a last message may come too late for it.
            let copies = (host.arrivals.len() - distinct.len()) as u64;
            assert!(counts.duplicated == copies || counts.duplicated + counts.lost + counts.reordered == 0);
        }
    }
}

#[test]
fn counts_are_exact_whatever_is_lost_doubled_or_reordered() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let receivers = rng.usize(1..=8);
        let scenario = Scenario {
            receivers,
            wanted: receivers,
            count: [1, 2, 50, 300][rng.usize(..4)],
            ready: if rng.u8(..4) == 0 { Ready::None } else { Ready::Handshake },
            faults: Faults::random(&mut rng),
            forwarding_step: Duration::from_micros(rng.u64(..3000)),
            dies: None,
        };
        println!("seed {seed}");
        World::play(scenario, rng).assert_exact();
    }
}

#[test]
fn a_thousand_receivers_finish_with_control_traffic_that_grows_linearly() {
    let faults = Faults { loss: 0.1, duplication: 0.05, jitter: Duration::from_micros(200) };
    let packets_each = |receivers| {
        let world =
            World::play(Scenario { receivers, wanted: receivers, count: 20, faults, ..CALM }, Rng::with_seed(1));
        world.assert_exact();
        world.control_packets / receivers as u64
    };
    let (hundred, thousand) = (packets_each(100), packets_each(1000));
    assert!(thousand <= hundred * 3 / 2 && thousand < 50, "{hundred} and {thousand} packets for each receiver");
}

#[test]
fn join_to_ready_brackets_the_moment_that_the_switch_began_to_forward() {
    for step in [150, 4000, 1_500_000].map(Duration::from_micros) {
        let world = World::play(Scenario { forwarding_step: step, ..CALM }, Rng::with_seed(2));
        for host in 1..=2 {
            let stream = &world.account(host).streams[0];
            let (ready, truth) = (stream.ready.unwrap(), step * host as u32);
            assert!(ready.min <= truth && truth <= ready.max, "{ready:?} around {truth:?}");
            assert!(ready.max - ready.min <= (truth / 50).clamp(Duration::from_micros(101), Duration::from_millis(1)));
            assert_eq!(stream.counts.lost, 0);
        }
    }
}

#[test]
fn a_blast_that_does_not_wait_is_lost_and_counted() {
    let world = World::play(
        Scenario { ready: Ready::None, forwarding_step: Duration::from_secs(1), ..CALM },
        Rng::with_seed(3),
    );
    let counts = &world.account(2).streams[0].counts;
    assert_eq!((counts.received, counts.lost, counts.lost_at_start), (0, 100, 100));
}

#[test]
fn too_few_receivers_end_both_sides_without_a_blast() {
    let world = World::play(Scenario { wanted: 3, ..CALM }, Rng::with_seed(4));
    assert_eq!((world.sender.trouble(), world.blasted), (Some(&Trouble::NotReady), false));
    assert_eq!(world.hosts[0].outcome.as_ref().unwrap().end.unwrap().ending, Ending::NotReady);
}

#[test]
fn nobody_waits_for_ever_for_a_dead_peer() {
    let world = World::play(Scenario { dies: Some(1), ..CALM }, Rng::with_seed(5));
    let dead = world.sender.roster().members().iter().find(|member| member.id == 1).unwrap();
    assert_eq!((dead.departure, world.account(2).streams[0].counts.received), (Some(Departure::Silent), 100));

    let world = World::play(Scenario { dies: Some(0), ..CALM }, Rng::with_seed(6));
    let outcome = world.hosts[0].outcome.as_ref().unwrap();
    assert!(outcome.end.is_none() && outcome.totals.is_none());
    assert_eq!(outcome.frozen.account.streams[0].counts.received, 100);
}
