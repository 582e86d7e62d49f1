//! The sender's side of a run.
//!
//! The driver feeds it messages, calls [`Sender::tick`], sends what [`Sender::next_action`] gives, and sleeps until
//! [`Sender::deadline`]. The driver decides when the blast starts and ends, and how the run ends.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use super::{
    SILENCE,
    collector::Collector,
    message::{End, Message, Probe, Purpose, ReceiverId, Reply, Status, Terms, Totals},
    prober::Prober,
    repeat::Repeat,
    roster::{Departure, Roster, Wanted},
};
use crate::model::{Peer, Port, Ready, Standing};

/// How long receivers beyond the wanted ones may hold up the blast with their proof.
const GRACE: Duration = Duration::from_millis(50);
const BEACON_GAP: Duration = Duration::from_millis(250);
const SWEEP_GAP: Duration = Duration::from_millis(100);
/// How long the end is repeated. A receiver that misses it ends by itself, with the same result.
const FAREWELL: Duration = Duration::from_millis(300);

pub struct Plan {
    pub terms: Terms,
    pub wanted: Wanted,
    /// The sender's own port, when receivers on it do not count.
    pub local_port_key: Option<u64>,
    pub allow_missing: bool,
    pub share_group: bool,
    pub timeout: Duration,
    pub mtu_bytes: u16,
    /// When each group's join event came.
    pub joined_at: Vec<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Probing until the wanted receivers are heard: before the blast or, if it did not wait for them, after it.
    Searching,
    /// Probing at the data's size until each receiver has confirmed.
    Proving,
    /// The group delivers to every wanted receiver.
    Proven,
    Blasting,
    Collecting,
    /// Every receiver has given its account or is gone.
    Collected,
    Ending,
    Done,
}

/// Why the run cannot go on as planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    NotReady,
    GroupInUse { receiver: Port, packets: u64 },
    TooFewGroups { receiver: Port, groups: u16 },
    AllReceiversGone,
}

#[derive(Debug)]
pub enum Action {
    /// From the stream's own QP, padded to the data's size if it is a proof.
    Probe(Probe),
    /// From the control QP, to the first group.
    Multicast(Message),
    Unicast(Peer, Message),
    /// A new member, by its index in the roster.
    Heard(usize),
}

pub struct Sender {
    plan: Plan,
    rng: Rng,
    phase: Phase,
    roster: Roster,
    prober: Prober,
    collector: Collector,
    round: u16,
    /// When the wanted receivers had all answered.
    satisfied_at: Option<Duration>,
    /// `--allow-missing` has given up on those not heard.
    making_do: bool,
    give_up_at: Duration,
    announce: Repeat,
    sweep_at: Duration,
    totals: Option<Totals>,
    end: Option<End>,
    trouble: Option<Trouble>,
    actions: VecDeque<Action>,
}

impl Sender {
    pub fn new(now: Duration, plan: Plan, rng: Rng) -> Self {
        Self {
            rng,
            phase: Phase::Searching,
            roster: Roster::new(&plan.wanted, plan.local_port_key),
            prober: Prober::new(now, plan.terms.parameters.streams()),
            collector: Collector::default(),
            round: 0,
            satisfied_at: None,
            making_do: false,
            give_up_at: now + plan.timeout,
            announce: Repeat::starting(now),
            sweep_at: now + SWEEP_GAP,
            totals: None,
            end: None,
            trouble: None,
            actions: VecDeque::new(),
            plan,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Duration {
        let next = match self.phase {
            Phase::Searching | Phase::Proving | Phase::Proven => self.prober.at,
            Phase::Blasting | Phase::Ending => self.announce.at,
            Phase::Collecting => self.collector.deadline().unwrap_or(Duration::MAX).min(self.announce.at),
            Phase::Collected | Phase::Done => Duration::MAX,
        };
        next.min(self.sweep_at)
    }

    pub fn begin_blast(&mut self, now: Duration) {
        if self.phase == Phase::Proven {
            self.roster.fix(true);
        } else if self.roster.all_heard() {
            self.roster.fix(false);
        }
        self.phase = Phase::Blasting;
        self.announce = Repeat::starting(now + BEACON_GAP);
    }

    /// The data queues have drained.
    pub fn end_blast(&mut self, now: Duration, totals: Totals) {
        self.totals = Some(totals);
        if self.roster.is_fixed() || self.trouble.is_some() {
            self.begin_collecting(now);
        } else {
            (self.phase, self.give_up_at, self.satisfied_at) = (Phase::Searching, now + self.plan.timeout, None);
            self.prober.hurry(now);
        }
    }

    /// Stops looking for receivers after a blast, and collects from those that were heard.
    pub fn begin_collecting(&mut self, now: Duration) {
        if !self.roster.is_fixed() {
            self.roster.fix(false);
        }
        (self.phase, self.announce) = (Phase::Collecting, Repeat::starting(now));
        self.give_up_at = now + self.collection_patience();
    }

    /// Tells every receiver that the run is over. It may be called in any phase.
    pub fn finish(&mut self, now: Duration, end: End) {
        (self.phase, self.end) = (Phase::Ending, Some(end));
        (self.announce, self.give_up_at) = (Repeat::starting(now), now + FAREWELL);
    }

    pub fn hear(&mut self, now: Duration, from: Peer, message: Message) {
        match message {
            Message::Status(status) => self.hear_status(now, from, status),
            Message::Part { receiver, offset, bytes } => self.hear_part(now, receiver, offset, &bytes),
            Message::Bye { receiver } => {
                let Some(index) = self.roster.find(receiver) else { return };
                let ending = self.end.is_some();
                self.roster.update(index, |member| {
                    member.said_bye = true;
                    if member.account.is_none() && !ending {
                        member.departure = Some(Departure::Left);
                    }
                });
                self.collector.abandon(index);
            }
            _ => {}
        }
    }

    fn hear_status(&mut self, now: Duration, from: Peer, status: Status) {
        if let Some(end) = self.end {
            let terms = self.roster.find(status.receiver).map(|_| Box::new(self.plan.terms.clone()));
            return self.actions.push_back(Action::Unicast(from, Message::End(end, terms)));
        }
        let Some(index) = self.roster.find(status.receiver).or_else(|| self.admit(now, from, &status)) else { return };
        let (round, roster_open) = (self.round, !self.roster.is_fixed());
        let (standing, present, to_collect) = self.roster.update(index, |member| {
            if member.departure == Some(Departure::Silent) && (roster_open || member.standing != Standing::Gated) {
                member.departure = None;
            }
            member.last_heard = now;
            member.confirmed |= roster_open && status.confirmed == Some(round);
            if status.serial >= member.serial {
                (member.serial, member.address, member.progress) = (status.serial, from, status.progress);
            }
            let account_bytes = status.account_bytes.filter(|_| member.is_present() && !member.collecting);
            member.collecting |= account_bytes.is_some();
            (member.standing, member.is_present(), account_bytes.map(|length| (length, member.identity.mtu_bytes)))
        });
        if let Some((length, mtu_bytes)) = to_collect
            && !self.collector.start(index, length, mtu_bytes.min(self.plan.mtu_bytes))
        {
            self.roster.update(index, |member| member.departure = Some(Departure::NoAccount));
        }
        if status.foreign > 0 && !self.plan.share_group && self.totals.is_none() {
            let receiver = self.roster.members()[index].identity.port.clone();
            self.trouble.get_or_insert(Trouble::GroupInUse { receiver, packets: status.foreign });
        }
        if present {
            let terms = status.identity.is_some().then(|| Box::new(self.plan.terms.clone()));
            // Totals close a receiver's account, so they wait until its standing is final.
            let totals = self.totals.clone().filter(|_| !roster_open);
            let reply = Reply { serial: status.serial, standing, terms, totals };
            self.actions.push_back(Action::Unicast(from, Message::Reply(reply)));
        }
    }

    fn admit(&mut self, now: Duration, from: Peer, status: &Status) -> Option<usize> {
        let identity = status.identity.as_deref().filter(|_| self.phase != Phase::Collected)?;
        let index = self.roster.admit(now, status.receiver, identity.clone(), from)?;
        let gated = self.roster.members()[index].standing == Standing::Gated;
        if gated && identity.groups < self.plan.terms.parameters.groups {
            let trouble = Trouble::TooFewGroups { receiver: identity.port.clone(), groups: identity.groups };
            self.trouble.get_or_insert(trouble);
        }
        self.actions.push_back(Action::Heard(index));
        Some(index)
    }

    fn hear_part(&mut self, now: Duration, receiver: ReceiverId, offset: u32, bytes: &[u8]) {
        let Some(index) = self.roster.find(receiver) else { return };
        let Some(account) = self.collector.take(index, offset, bytes) else { return };
        self.roster.update(index, |member| (member.last_heard, member.account) = (now, account));
        if self.phase == Phase::Collecting {
            self.give_up_at = now + self.collection_patience();
        }
    }

    pub fn tick(&mut self, now: Duration) {
        if now >= self.sweep_at {
            self.sweep(now);
        }
        if matches!(self.phase, Phase::Searching | Phase::Proving | Phase::Proven) {
            self.review_readiness(now);
        }
        match self.phase {
            Phase::Searching => self.probe(now, Purpose::Search),
            Phase::Proving | Phase::Proven => self.probe(now, Purpose::Proof { round: self.round }),
            Phase::Blasting => self.watch_blast(now),
            Phase::Collecting => self.collect(now),
            Phase::Ending => self.say_farewell(now),
            Phase::Collected | Phase::Done => {}
        }
    }

    fn sweep(&mut self, now: Duration) {
        self.sweep_at = now + SWEEP_GAP;
        let blast_begun = self.phase == Phase::Blasting || self.totals.is_some();
        let silence = if blast_begun { self.plan.terms.max_silence } else { SILENCE };
        let stuck = self.phase == Phase::Collecting && now >= self.give_up_at;
        let mut departed = Vec::new();
        for (index, member) in self.roster.members().iter().enumerate() {
            if member.is_present() && member.account.is_none() {
                let silent = now >= member.last_heard + silence;
                departed.extend(
                    silent.then_some((index, Departure::Silent)).or(stuck.then_some((index, Departure::NoAccount))),
                );
            }
        }
        for (index, departure) in departed {
            self.roster.update(index, |member| (member.departure, member.collecting) = (Some(departure), false));
            self.collector.abandon(index);
        }
    }

    fn review_readiness(&mut self, now: Duration) {
        let needs_proof = self.plan.terms.parameters.ready == Ready::Handshake;
        if !needs_proof && self.totals.is_none() {
            return;
        }
        let census = self.roster.census();
        let heard = if self.making_do { census.heard > 0 } else { self.roster.all_heard() };
        if !heard {
            (self.phase, self.satisfied_at) = (Phase::Searching, None);
        } else if !needs_proof {
            // The others heard the blast too, and deserve a moment to say so.
            if now >= *self.satisfied_at.get_or_insert(now) + GRACE {
                self.begin_collecting(now);
            }
            return;
        } else if self.phase == Phase::Searching {
            // The last join may have rebuilt the tree, so earlier proof is void.
            (self.phase, self.round) = (Phase::Proving, self.round.wrapping_add(1));
            self.roster.update_all(|member| member.confirmed = false);
            self.give_up_at = self.give_up_at.max(now + self.plan.timeout.min(SILENCE));
            self.prober.hurry(now);
        } else {
            let everyone = census.confirmed == census.heard;
            let enough =
                self.roster.all_confirmed() || self.making_do && census.confirmed > 0 && now >= self.give_up_at;
            let grace_over = enough && now >= *self.satisfied_at.get_or_insert(now) + GRACE;
            self.phase = if everyone || grace_over { Phase::Proven } else { Phase::Proving };
            if self.phase == Phase::Proven || enough {
                return;
            }
        }
        if now >= self.give_up_at {
            if self.plan.allow_missing && !self.making_do && census.heard > 0 {
                self.making_do = true;
            } else {
                self.trouble.get_or_insert(Trouble::NotReady);
            }
        }
    }

    fn probe(&mut self, now: Duration, purpose: Purpose) {
        let (qps, joined_at) = (usize::from(self.plan.terms.parameters.qps), &self.plan.joined_at);
        if let Some((stream, age, previous_age)) = self.prober.due(now, |stream| joined_at[stream / qps]) {
            self.actions.push_back(Action::Probe(Probe {
                stream: stream as u16,
                age,
                previous_age,
                ..self.blank_probe(purpose)
            }));
        }
    }

    fn blank_probe(&self, purpose: Purpose) -> Probe {
        let parameters = &self.plan.terms.parameters;
        let crowd = self.plan.wanted.count().max(self.roster.members().len()) as u16;
        let (age, previous_age) = (Duration::ZERO, Duration::ZERO);
        Probe { purpose, stream: 0, qps: parameters.qps, groups: parameters.groups, age, previous_age, crowd }
    }

    fn watch_blast(&mut self, now: Duration) {
        if now >= self.announce.at {
            self.announce = Repeat::starting(now + BEACON_GAP);
            self.actions.push_back(Action::Multicast(Message::Probe(self.blank_probe(Purpose::Beacon))));
        }
        if self.roster.is_fixed() && self.roster.census().heard == 0 {
            self.trouble.get_or_insert(Trouble::AllReceiversGone);
        }
    }

    fn collect(&mut self, now: Duration) {
        if self.roster.census().owing == 0 {
            self.phase = Phase::Collected;
            return;
        }
        if self.announce.is_due(now, &mut self.rng) {
            self.actions.extend(self.totals.clone().map(|totals| Action::Multicast(Message::Totals(totals))));
        }
        self.collector.tick(now, &mut self.rng, |pull| {
            let member = &self.roster.members()[pull.member];
            let message = Message::Pull { offset: pull.offset, bytes: pull.bytes, standing: member.standing };
            self.actions.push_back(Action::Unicast(member.address, message));
        });
    }

    fn say_farewell(&mut self, now: Duration) {
        let Some(end) = self.end else { return };
        if self.roster.census().lingering == 0 || now >= self.give_up_at {
            self.phase = Phase::Done;
        } else if self.announce.is_due(now, &mut self.rng) {
            // One packet to the group reaches most; unicast is for the few that it misses.
            self.actions.push_back(Action::Multicast(Message::End(end, None)));
            let lingering = self.roster.members().iter().filter(|member| member.is_present() && !member.said_bye);
            self.actions.extend(lingering.take(16).map(|member| {
                Action::Unicast(member.address, Message::End(end, Some(Box::new(self.plan.terms.clone()))))
            }));
        }
    }

    fn collection_patience(&self) -> Duration {
        self.plan.timeout.max(self.plan.terms.max_silence * 2)
    }
}
