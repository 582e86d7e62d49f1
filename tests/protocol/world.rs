//! The processes of one run, each on a clock of its own. This stands in for the endpoint, and decides nothing.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use mcast_probe::{
    diagnosis::{Draft, Required, accounts::BlastRecord, following, leading, mesh, peers},
    model::{Gates, GroupName, JoinOrder, LimitedBy, Listing, Pace, Parameters, Qpn, Ready},
    protocol::{
        SILENCE,
        action::{Action, Event, TrialTimes},
        credit::{Grant, Grants, SharedWindow},
        follower::{Exit, Follower, Profile},
        leader::{
            Leader, Phase, Plan, Schedule, Shortfall,
            roster::Wanted,
            trials::{TrialPlan, Trials},
            turns::Turns,
        },
        message::{
            End, Identity, MeshPlace, Message, NextRun, OrderKind, Stage, Terms, Total, Totals, Work, credit_id,
        },
        node::Node,
        source::{Source, SourceRole},
        tally::{Lanes, Notice, SharedTally, Tally},
        wire::{self, Control, Packet, RunId, Session, Stamp},
    },
    report::{Report, Role, Verdict},
};

use crate::network::{Arrival, Faults, Network, peer, port};

pub const TIMEOUT: Duration = Duration::from_secs(10);
const SIZE: usize = 32;
const BLAST_TIME: Duration = Duration::from_micros(1);
/// As a send loop that sleeps until a credit comes.
const LOOK_GAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// Host 0 sends, and wants this many of the others.
    Send {
        wanted: usize,
        ready: Ready,
    },
    Settle(JoinOrder),
    Mesh {
        all_at_once: bool,
    },
}

/// Whether a packet, which came on the group or not, is of a kind.
pub type Kind = fn(&Packet, bool) -> bool;

/// From a stage on, one host's packets of one kind are lost in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// Counts the leader's stages from 0.
    pub stage: usize,
    pub host: usize,
    pub inbound: bool,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub command: Command,
    pub hosts: usize,
    pub count: u64,
    pub queue_depth: usize,
    /// Host 1 empties its receive queue only this often. What does not fit meanwhile is dropped.
    pub poll_gap: Duration,
    pub open_loop: bool,
    pub faults: Faults,
    /// The switches forward a group to host N from N times this on, after the start or a trial's last join.
    pub forwarding_step: Duration,
    /// When the SA has listed every port.
    pub listed_at: Duration,
    /// This host stops, without a word, when the first message leaves.
    pub dies: Option<usize>,
    pub cut: Option<Cut>,
}

pub const CALM: Scenario = Scenario {
    command: Command::Send { wanted: 2, ready: Ready::Handshake },
    hosts: 3,
    count: 20,
    // As on a port with an MTU of 4096 and the default count, every turn of a mesh needs a flush.
    queue_depth: 40,
    poll_gap: Duration::ZERO,
    open_loop: false,
    faults: Faults { loss: 0.0, duplication: 0.0, jitter: Duration::ZERO },
    forwarding_step: Duration::ZERO,
    listed_at: Duration::ZERO,
    dies: None,
    cut: None,
};

pub struct Host {
    pub node: Node,
    pub run: RunId,
    /// The messages that the network gave it: the source's nonce, and the sequence number.
    pub arrivals: Vec<(u32, u64)>,
    pub probes: u64,
    pub control_packets: u64,
    pub credits: u64,
    /// A rank that was told the job's status has none.
    pub report: Option<Report>,
    pub ended_at: Option<Duration>,
    tally: SharedTally,
    starts_at: Duration,
    /// Its clock's lead over the network's.
    skew: Duration,
    queue: VecDeque<(usize, Arc<[u8]>)>,
    poll_at: Duration,
    sending: Option<Sending>,
    blast: Option<BlastRecord>,
    /// When it joined the present trial's group, unless it is out of it.
    in_trial_since: Option<Duration>,
}

struct Sending {
    window: Option<SharedWindow>,
    began: Duration,
    sent: u64,
}

pub struct World {
    pub scenario: Scenario,
    pub network: Network,
    pub hosts: Vec<Host>,
    /// Each that the leader has been in.
    pub stages: Vec<(Phase, Stage)>,
    pub trials: Vec<TrialTimes>,
    pub blasted_at: Option<Duration>,
}

impl Scenario {
    fn parameters(&self) -> Parameters {
        let ready = if let Command::Send { ready, .. } = self.command { ready } else { Ready::Handshake };
        Parameters {
            size_bytes: SIZE as u32,
            count: Some(self.count),
            ready,
            open_loop: Some(self.open_loop),
            ..Parameters::default()
        }
    }

    pub fn terms(&self) -> Terms {
        Terms {
            leader: port(0),
            work: Work::Blasts,
            invocation: 1,
            next_run: NextRun::None,
            patience: TIMEOUT,
            max_silence: SILENCE,
            heartbeat: Duration::from_millis(250),
            parameters: self.parameters(),
            gates: Gates::default(),
            snapshot: Default::default(),
        }
    }

    /// A `recv --keep --timeout` by itself, on a clock that starts at zero.
    pub fn standing_receiver(&self) -> Node {
        let (tally, rng) =
            (SharedTally::new(Tally::new(Session::named(""), None, Grants::new(1, (0, 1), 64))), || Rng::with_seed(1));
        let profile = Profile { invocations: None, ..self.profile(1, Duration::ZERO, None) };
        Node::new(None, Some(Follower::new(Duration::ZERO, profile, Lanes::new(vec![tally]), rng())), None, rng())
    }

    fn profile(&self, number: usize, joined_at: Duration, place: Option<MeshPlace>) -> Profile {
        let (port, port_key) = (port(number), number as u64);
        Profile {
            id: number as u64,
            session: Session::named(""),
            identity: Identity { port, port_key, mtu_bytes: 1024, qps: 1, groups: 1, place, is_guest: false },
            sends: number == 0 || place.is_some(),
            quiet_time: Duration::from_millis(250),
            joined_at: vec![joined_at],
            queue_depths: self.queue_depth..=self.queue_depth,
            trial_groups: None,
            invocations: Some(1),
            timeout: Some(TIMEOUT),
        }
    }

    fn leader(&self, now: Duration, run: RunId, rng: Rng) -> Leader {
        let (work, wanted, shortfall, schedule) = match self.command {
            Command::Send { wanted, .. } => (Work::Blasts, Wanted::Any(wanted), Shortfall::GiveUp, Schedule::Blast),
            Command::Settle(order) => {
                let plan = TrialPlan {
                    trials: 2,
                    order,
                    groups: 1,
                    gap: Duration::ZERO,
                    timeout: TIMEOUT / 5,
                    max_ready: None,
                };
                let trials = Schedule::Trials(Box::new(Trials::new(run, port(0), plan)));
                (Work::Trials, Wanted::Any(self.hosts - 1), Shortfall::GiveUp, trials)
            }
            Command::Mesh { all_at_once } => {
                let turns = Turns::new((0..self.hosts as u16).collect(), all_at_once, 0, &self.parameters());
                (Work::Blasts, Wanted::Ranks(self.hosts), Shortfall::MeasureAll, Schedule::Turns(turns))
            }
        };
        let terms = Terms { work, ..self.terms() };
        let (local_port_key, share_group, sa_required, timeout, mtu_bytes) = (Some(0), false, false, TIMEOUT, 1024);
        let joined_at = now;
        let plan = Plan {
            run,
            terms,
            wanted,
            local_port_key,
            shortfall,
            share_group,
            listed: Vec::new(),
            sa_required,
            timeout,
            mtu_bytes,
            joined_at,
        };
        Leader::new(now, plan, schedule, rng)
    }

    fn host(&self, number: usize, rng: &mut Rng) -> Host {
        let (session, skew) = (Session::named(""), Duration::from_millis(rng.u64(..1 << 32)));
        let place = matches!(self.command, Command::Mesh { .. }).then(|| MeshPlace::new(number as u16, 0, rng.u32(..)));
        let starts_at = place.map_or(Duration::ZERO, |_| Duration::from_millis(100).mul_f64(rng.f64()));
        let (now, run) = (starts_at + skew, RunId { session, nonce: place.map_or(rng.u32(..), |place| place.nonce) });
        let profile = self.profile(number, now, place);
        let (sends, grants) = (profile.sends, Grants::new(credit_id(profile.id, place), (0, 1), self.queue_depth));
        let tally = SharedTally::new(Tally::new(session, Some(run), grants));
        let follows = number > 0 || place.is_some();
        let node = Node::new(
            (number == 0).then(|| self.leader(now, run, rng.fork())),
            follows.then(|| Follower::new(now, profile, Lanes::new(vec![tally.clone()]), rng.fork())),
            sends.then(|| {
                Source::new(
                    now,
                    run,
                    &[now],
                    SourceRole { qps: 1, mesh_sources: place.map(|_| self.hosts), ..SourceRole::default() },
                )
            }),
            rng.fork(),
        );
        let (arrivals, probes, control_packets, report, ended_at, blast, in_trial_since) = Default::default();
        let (credits, queue, poll_at, sending) = Default::default();
        Host {
            credits,
            queue,
            poll_at,
            sending,
            node,
            run,
            arrivals,
            probes,
            control_packets,
            report,
            ended_at,
            tally,
            starts_at,
            skew,
            blast,
            in_trial_since,
        }
    }

    /// Runs until nobody has anything left to do.
    pub fn play(self, seed: u64) -> World {
        let mut rng = Rng::with_seed(seed);
        let hosts: Vec<_> = (0..self.hosts).map(|number| self.host(number, &mut rng)).collect();
        let mut network = Network::new(self.hosts, self.faults, rng);
        hosts.iter().enumerate().for_each(|(number, host)| network.wake(number, host.starts_at));
        let mut world =
            World { scenario: self, network, hosts, stages: Vec::new(), trials: Vec::new(), blasted_at: None };
        while let Some((number, arrival)) = world.network.next_event() {
            assert!(world.network.now < Duration::from_secs(90), "host {number} hangs: {self:?} {:?}", world.stages);
            let (host, dead) = (&world.hosts[number], world.blasted_at.is_some() && self.dies == Some(number));
            if !dead && host.ended_at.is_none() && world.network.now >= host.starts_at {
                world.hear(number, arrival);
                world.turn(number);
            }
        }
        world
    }
}

impl World {
    pub fn report(&self, host: usize) -> &Report {
        self.hosts[host].report.as_ref().unwrap_or_else(|| panic!("h{host} has no report: {:?}", self.scenario))
    }

    pub fn codes(&self, host: usize) -> Vec<&str> {
        self.report(host).errors().map(|finding| finding.code.as_str()).collect()
    }

    pub fn exit(&self, host: usize) -> Option<Exit> {
        self.hosts[host].node.follower.as_ref()?.exit
    }

    /// The distinct messages of one host that the network gave another.
    pub fn delivered(&self, from: usize, to: usize) -> HashSet<u64> {
        let arrivals = self.hosts[to].arrivals.iter().filter(|(nonce, _)| *nonce == self.hosts[from].run.nonce);
        arrivals.map(|&(_, sequence)| sequence).collect()
    }

    fn hear(&mut self, number: usize, arrival: Arrival) {
        let Arrival::Packet { from, on_group, bytes } = arrival else { return };
        let host = &mut self.hosts[number];
        let is_slow = number == 1 && !self.scenario.poll_gap.is_zero();
        match wire::decode(&bytes) {
            Packet::Control(control) if !on_group => {
                return host.node.hear(self.network.now + host.skew, None, peer(from), control);
            }
            _ if is_slow && host.queue.len() >= self.scenario.queue_depth => return,
            Packet::Data(data) => host.arrivals.push((data.run.nonce, data.sequence)),
            _ => {}
        }
        host.queue.push_back((from, bytes));
    }

    /// The receive loop.
    fn poll(&mut self, number: usize, now: Duration) {
        let (host, mut notices) = (&mut self.hosts[number], Vec::new());
        if now < host.poll_at {
            return;
        }
        host.poll_at = if number == 1 { now + self.scenario.poll_gap } else { now };
        let (mut tally, packets) = (host.tally.lock(), std::mem::take(&mut host.queue));
        let arrived = packets.iter().map(|(from, bytes)| (&bytes[..], peer(*from)));
        tally.take(now, packets.len(), arrived, |notice| notices.push(notice));
        for taken in [packets.len(), 0] {
            notices.extend(tally.grants.polled(taken, true).map(Notice::Grant));
        }
        drop(tally);
        for notice in notices {
            match notice {
                Notice::Packet { from, packet: Packet::Control(control) } => {
                    self.hosts[number].node.hear(now, Some(0), from, control)
                }
                Notice::Grant(Grant { run, to: Some(to), credit }) => {
                    self.send(number, Some(to.lid.0.into()), run, Message::Credit(credit))
                }
                Notice::Grant(Grant { run, to: None, credit }) => self.hosts[number].node.relay(run, credit),
                _ => {}
            }
        }
    }

    fn turn(&mut self, number: usize) {
        let (skew, listed) = (self.hosts[number].skew, self.network.now >= self.scenario.listed_at);
        let now = self.network.now + skew;
        loop {
            self.poll(number, now);
            self.blast(number, now);
            let node = &mut self.hosts[number].node;
            node.set_listing(Listing { own_port: listed, settled: listed, failed: false });
            node.tick(now);
            let stage = node.leader.as_ref().map(|leader| (leader.phase, leader.stage().clone()));
            self.stages.extend(stage.filter(|stage| self.stages.last() != Some(stage)));
            let actions: Vec<_> = std::iter::from_fn(|| self.hosts[number].node.next_action()).collect();
            let is_idle = actions.is_empty();
            actions.into_iter().for_each(|action| self.carry_out(number, now, action));
            if !self.conclude(number, now) && is_idle {
                break;
            }
        }
        let host = &self.hosts[number];
        let next_poll = if host.poll_at > now { host.poll_at } else { Duration::MAX };
        let next_look = if host.sending.is_some() { now + LOOK_GAP } else { Duration::MAX };
        let deadline = host.node.deadline().min(next_poll).min(next_look);
        if self.hosts[number].ended_at.is_none() && deadline < Duration::MAX {
            self.network.wake(number, deadline.saturating_sub(skew));
        }
    }

    /// Makes the report of a process that is over. Returns whether its node has more to do at once.
    fn conclude(&mut self, number: usize, now: Duration) -> bool {
        let (exit, is_mesh) = (self.exit(number), matches!(self.scenario.command, Command::Mesh { .. }));
        let (host, mut draft) = (&mut self.hosts[number], draft(number, if is_mesh { Role::Mesh } else { Role::Send }));
        match (&mut host.node.leader, exit) {
            (Some(leader), _) if leader.phase == Phase::Collected => {
                (draft.report.parameters, draft.report.gates) =
                    (Some(self.scenario.parameters()), Some(Gates::default()));
                leading::record(&mut draft, leader, host.blast.take(), Required::default());
                let draft = draft.conclude();
                let exit_status = (draft.report.verdict != Verdict::Pass).into();
                leader.finish(now, End { ending: draft.ending(), next_run: NextRun::None, exit_status });
                host.report = Some(draft.report);
                return true;
            }
            (Some(leader), _) if leader.phase != Phase::Done => return false,
            (None, None) => return false,
            (None, Some(Exit::NobodyCame)) => draft.findings.push(peers::sender_not_heard(&draft.report, TIMEOUT)),
            (None, Some(Exit::Rank0Silent)) => draft.findings.push(mesh::rank_0_silent()),
            _ => {}
        }
        if !draft.findings.is_empty() {
            host.report = Some(draft.conclude().report);
        }
        host.ended_at.get_or_insert(self.network.now);
        false
    }

    fn carry_out(&mut self, number: usize, now: Duration, action: Action) {
        let host = &mut self.hosts[number];
        match action {
            Action::Probe(run, probe) => self.send(number, None, run, Message::Probe(probe)),
            Action::TrialProbe(run, probe) => self.send(number, None, run, Message::TrialProbe(probe)),
            Action::Multicast(run, message) => self.send(number, None, run, message),
            Action::Unicast(to, run, message) => self.send(number, Some(to.lid.0.into()), run, message),
            Action::StartBlast { window, .. } => host.sending = Some(Sending { window, began: now, sent: 0 }),
            Action::StopBlast => self.end_blast(number, now),
            Action::Welcomed(run, _) => host.node.prepared(run),
            // As long as a real snapshot, so that the account takes several parts.
            Action::Frozen(run, _) => host.node.offer(now, run, format!("{{{}}}", " ".repeat(2500))),
            Action::Obey(run, order) => {
                host.in_trial_since = (order.kind == OrderKind::Join).then_some(self.network.now);
                if order.kind == OrderKind::Join {
                    host.node.trial_joined(now, run, Ok((now, now)));
                }
            }
            Action::Tell(Event::GroupsWanted) => {
                host.node.trials().unwrap().use_groups(GroupName::Address([239, 0, 0, 1].into()))
            }
            Action::Tell(Event::TrialMeasured(_)) => host.node.trials().unwrap().watched(),
            Action::Tell(Event::TrialEnded(times)) => self.trials.push(times),
            Action::Tell(Event::Served(served)) => {
                let mut draft = draft(number, Role::Recv);
                following::record(&mut draft, *served, false, Required::default());
                assert!(host.report.replace(draft.conclude().report).is_none(), "one run ended twice");
            }
            Action::AskSa(_)
            | Action::ShareMembership
            | Action::WakeLanes
            | Action::Resize(_)
            | Action::Opened(_)
            | Action::Forget(_)
            | Action::Tell(_) => {}
        }
    }

    /// The send loop: all that the window allows leaves at once.
    fn blast(&mut self, number: usize, now: Duration) {
        while let Some(Sending { window, sent, .. }) = &mut self.hosts[number].sending {
            let wanted = self.scenario.count - *sent;
            if wanted == 0 {
                return self.end_blast(number, now);
            }
            let Some(count) = window.as_ref().map_or(Some(wanted), |window| window.lock().claim(now, wanted)) else {
                return;
            };
            window.iter().for_each(|window| window.lock().completed(count));
            *sent += count;
            self.blasted_at.get_or_insert(self.network.now);
            let (sequences, stamp) = (*sent - count..*sent, Stamp::new(self.hosts[number].run, 0, SIZE));
            for sequence in sequences {
                self.transmit(number, None, &stamp.header(sequence).into());
            }
        }
    }

    fn end_blast(&mut self, number: usize, now: Duration) {
        let host = &mut self.hosts[number];
        let Some(Sending { window, began, sent }) = host.sending.take() else { return };
        let (span, (waited, slowest)) =
            (now - began + BLAST_TIME, window.map(|window| window.lock().close(now)).unwrap_or_default());
        let pace = Pace { limited_by: LimitedBy::of(span, waited, None), waited, ..Pace::default() };
        let totals = Totals { qps: vec![Total { messages: sent, span }], pace };
        host.node.blast_ended(now, totals.clone());
        let (incidents, echoes) = Default::default();
        host.blast = Some(BlastRecord { totals, began, span, incidents, echoes, slowest });
    }

    fn send(&mut self, from: usize, to: Option<usize>, run: RunId, message: Message) {
        let host = &mut self.hosts[from];
        *match message {
            Message::Probe(_) => &mut host.probes,
            Message::Credit(_) => &mut host.credits,
            _ => &mut host.control_packets,
        } += 1;
        let mut bytes = Vec::new();
        Control { run, reply_to: Qpn(1), message }.encode(0, &mut bytes);
        assert!(bytes.len() <= wire::CONTROL_BYTES);
        self.transmit(from, to, &bytes.into());
    }

    /// To the group, without `to`.
    fn transmit(&mut self, from: usize, to: Option<usize>, bytes: &Arc<[u8]>) {
        let packet = wire::decode(bytes);
        let is_trial = matches!(&packet, Packet::Control(Control { message: Message::TrialProbe(_), .. }));
        let cut = self.scenario.cut.filter(|cut| self.stages.len() > cut.stage && (cut.kind)(&packet, to.is_none()));
        for number in to.map_or(0..self.hosts.len(), |to| to..to + 1) {
            let joined = match is_trial {
                true => {
                    self.hosts[number].in_trial_since.zip(self.hosts[0].in_trial_since).map(|(own, its)| own.max(its))
                }
                false => Some(Duration::ZERO),
            };
            let forwards =
                joined.is_some_and(|at| self.network.now >= at + self.scenario.forwarding_step * number as u32);
            let listens = self.hosts[number].node.follower.is_some();
            let is_cut = cut.is_some_and(|cut| cut.host == if cut.inbound { number } else { from });
            if (to.is_some() || forwards && listens) && !is_cut {
                self.network.send(from, number, to.is_none(), bytes);
            }
        }
    }
}

fn draft(host: usize, role: Role) -> Draft {
    Draft::new(Report { port: Some(port(host)), ..Report::new(role) })
}
