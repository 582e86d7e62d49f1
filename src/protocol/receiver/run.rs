//! A receiver's state for one run.

use std::{
    collections::{HashSet, VecDeque},
    ops::Range,
    time::Duration,
};

use fastrand::Rng;

use super::{Action, Lanes, Profile};
use crate::{
    model::{Peer, Standing},
    protocol::{
        SILENCE,
        account::Account,
        message::{End, Message, Probe, Purpose, Reply, Status, Terms, Totals},
        repeat::Repeat,
        wire::RunId,
    },
};

/// The time that each member of a crowd gets for an answer, so that the sender's queue is not swamped.
const ANSWER_SLOT: Duration = Duration::from_micros(10);
/// The same for heartbeats, which go on for the whole run.
const HEARTBEAT_SLOT: Duration = Duration::from_micros(250);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
const MAX_SILENCES: usize = 256;

pub(super) struct Context<'a> {
    pub profile: &'a Profile,
    pub lanes: &'a mut Lanes,
    pub rng: &'a mut Rng,
    pub actions: &'a mut VecDeque<Action>,
}

#[derive(Clone, Debug)]
pub struct Frozen {
    pub account: Account,
    pub first_arrival: Option<Duration>,
}

#[derive(Debug)]
pub struct Outcome {
    pub terms: Terms,
    pub standing: Standing,
    /// `None` when the sender's totals never came, so that nobody knows how many were sent.
    pub totals: Option<Totals>,
    pub frozen: Frozen,
    /// Whether the driver completed the account.
    pub offered: bool,
    /// `None` when the sender fell silent or this end left.
    pub end: Option<End>,
}

enum Stage {
    Counting,
    /// The totals are known; waiting for stragglers.
    Draining {
        check_at: Duration,
        received: u64,
        quiet_since: Duration,
    },
    Frozen(Frozen),
    Offered(Frozen, Vec<u8>),
}

pub(super) struct Run {
    id: RunId,
    sender: Peer,
    qps: u16,
    groups: u16,
    crowd: u32,
    terms: Option<Terms>,
    standing: Standing,
    totals: Option<Totals>,
    stage: Stage,
    prepared: bool,
    /// The latest round of proof, and the lanes and streams on which it has come.
    proof: (u16, HashSet<(usize, u16)>),
    last_heard: Duration,
    last_reply: Duration,
    /// When replies were overdue.
    silences: VecDeque<Range<Duration>>,
    serial: u32,
    /// The first status that holds the present state.
    current_serial: u32,
    answered_serial: u32,
    status: Repeat,
}

impl Run {
    pub fn new(now: Duration, id: RunId, sender: Peer, probe: Probe, rng: &mut Rng) -> Self {
        let mut run = Self {
            id,
            sender,
            qps: probe.qps,
            groups: probe.groups,
            crowd: probe.crowd.into(),
            terms: None,
            standing: Standing::Late,
            totals: None,
            stage: Stage::Counting,
            prepared: false,
            proof: (0, HashSet::new()),
            last_heard: now,
            last_reply: now,
            silences: VecDeque::new(),
            serial: 0,
            current_serial: 0,
            answered_serial: 0,
            status: Repeat::starting(Duration::MAX),
        };
        run.changed(now, rng);
        run
    }

    pub fn sender(&self) -> Peer {
        self.sender
    }

    pub fn terms(&self) -> Option<&Terms> {
        self.terms.as_ref()
    }

    pub fn streams(&self) -> u16 {
        self.qps * self.groups
    }

    pub fn deadline(&self) -> Duration {
        match self.stage {
            Stage::Draining { check_at, .. } => check_at.min(self.status.at),
            _ => self.status.at,
        }
    }

    pub fn is_silent(&self, now: Duration, lanes: &Lanes) -> bool {
        let limit = self.terms.as_ref().filter(|_| self.totals.is_none()).map_or(SILENCE, |terms| terms.max_silence);
        now >= self.last_heard + limit && now >= lanes.survey(now, self.id, self.streams(), None).last_heard + limit
    }

    pub fn hear(&mut self, now: Duration, lane: Option<usize>, from: Peer, message: Message, context: &mut Context) {
        match message {
            Message::Probe(probe) => self.hear_probe(now, lane, probe, context),
            Message::Totals(totals) => self.hear_totals(now, totals),
            Message::Reply(reply) => self.hear_reply(now, reply, context),
            Message::Pull { offset, bytes, standing } => {
                let Stage::Offered(_, encoded) = &self.stage else { return };
                let Some(part) = Message::part_of(encoded, context.profile.id, offset, bytes) else { return };
                context.actions.push_back(Action::Unicast(from, self.id, part));
                (self.standing, self.answered_serial) = (standing, self.answered_serial.max(self.current_serial));
            }
            _ => return,
        }
        // A sender that has rebuilt its queues has a new address.
        (self.sender, self.last_heard) = (from, now);
    }

    fn hear_probe(&mut self, now: Duration, lane: Option<usize>, probe: Probe, context: &mut Context) {
        self.crowd = probe.crowd.into();
        let (Purpose::Proof { round }, Some(lane)) = (probe.purpose, lane) else { return };
        if round > self.proof.0 {
            self.proof = (round, HashSet::new());
        }
        if round == self.proof.0
            && probe.stream < self.streams()
            && self.proof.1.insert((lane, probe.stream))
            && self.confirmed(context.lanes).is_some()
        {
            self.changed(now, context.rng);
        }
    }

    fn hear_totals(&mut self, now: Duration, totals: Totals) {
        if self.totals.is_none() && totals.0.len() == usize::from(self.qps) {
            self.totals = Some(totals);
            self.stage = Stage::Draining { check_at: now, received: 0, quiet_since: now };
        }
    }

    fn hear_reply(&mut self, now: Duration, reply: Reply, context: &mut Context) {
        if reply.serial > self.serial {
            return;
        }
        if now > self.last_reply + self.heartbeat() * 2 {
            self.silences.push_back(self.last_reply..now);
            self.silences.drain(..self.silences.len().saturating_sub(MAX_SILENCES));
        }
        self.last_reply = now;
        if let Some(terms) = self.accept(reply.terms) {
            context.actions.push_back(Action::Welcomed(self.id, self.sender, terms));
        }
        if reply.serial >= self.answered_serial {
            (self.answered_serial, self.standing) = (reply.serial, reply.standing);
        }
        if reply.serial >= self.current_serial && self.terms.is_some() {
            let pause = self.heartbeat().mul_f64(0.9 + 0.1 * context.rng.f64());
            self.status = Repeat::starting(now + pause).no_faster_than(self.heartbeat() / 8);
        }
        if let Some(totals) = reply.totals {
            self.hear_totals(now, totals);
        }
    }

    /// Gives the terms back if they are new and fit the probes.
    pub fn accept(&mut self, terms: Option<Box<Terms>>) -> Option<Box<Terms>> {
        let fits = |terms: &Terms| (terms.parameters.qps, terms.parameters.groups) == (self.qps, self.groups);
        let terms = terms.filter(|terms| self.terms.is_none() && fits(terms))?;
        self.terms = Some((*terms).clone());
        Some(terms)
    }

    pub fn prepared(&mut self, now: Duration, context: &mut Context) {
        self.prepared = true;
        if self.confirmed(context.lanes).is_some() {
            self.changed(now, context.rng);
        }
    }

    pub fn offer(&mut self, now: Duration, account: Account, context: &mut Context) {
        if let Stage::Frozen(frozen) = &self.stage {
            let encoded = account.encode();
            self.stage = Stage::Offered(Frozen { account, first_arrival: frozen.first_arrival }, encoded);
            self.changed(now, context.rng);
        }
    }

    pub fn tick(&mut self, now: Duration, context: &mut Context) {
        self.drain(now, context);
        if self.status.is_due(now, context.rng) {
            self.serial += 1;
            let status = Status {
                receiver: context.profile.id,
                serial: self.serial,
                identity: self.terms.is_none().then(|| Box::new(context.profile.identity.clone())),
                confirmed: self.confirmed(context.lanes),
                foreign: context.lanes.recent_foreign(now),
                progress: context.lanes.survey(now, self.id, self.streams(), None).progress,
                account_bytes: match &self.stage {
                    Stage::Offered(_, encoded) => Some(encoded.len() as u32),
                    _ => None,
                },
            };
            context.actions.push_back(Action::Unicast(self.sender, self.id, Message::Status(status)));
        }
    }

    fn drain(&mut self, now: Duration, context: &mut Context) {
        let streams = self.streams();
        let Stage::Draining { check_at, received, quiet_since } = &mut self.stage else { return };
        if now < *check_at {
            return;
        }
        let survey = context.lanes.survey(now, self.id, streams, self.totals.as_ref());
        if std::mem::replace(received, survey.progress.received) != survey.progress.received {
            *quiet_since = now;
        }
        let quiet = now - *quiet_since;
        if self.terms.is_some() && (survey.complete || quiet >= context.profile.quiet_time) {
            let frozen = self.freeze(now, context.profile, context.lanes);
            context.actions.push_back(Action::Frozen(self.id, frozen.clone()));
            self.stage = Stage::Frozen(frozen);
        } else {
            *check_at = now + (quiet / 2).clamp(Duration::from_micros(200), Duration::from_millis(20));
        }
    }

    fn freeze(&mut self, now: Duration, profile: &Profile, lanes: &mut Lanes) -> Frozen {
        let joined_at =
            |stream: u16| profile.joined_at.get(usize::from(stream / self.qps)).copied().unwrap_or_default();
        let closed = lanes.close(self.id, self.streams(), self.totals.as_ref(), joined_at);
        self.silences.push_back(self.last_reply..now);
        let first_arrival = closed.iter().filter_map(|(first, _)| *first).min();
        let streams = closed.into_iter().map(|(first, mut stream)| {
            for pause in &mut stream.breaks {
                let start = first.unwrap_or_default() + pause.start;
                let end = start.saturating_add(pause.length);
                let overlap = |silence: &Range<Duration>| silence.end.min(end).saturating_sub(silence.start.max(start));
                pause.unicast_silence = self.silences.iter().map(overlap).max().unwrap_or_default();
                pause.start = start - first_arrival.unwrap_or_default();
            }
            stream
        });
        Frozen { account: Account { streams: streams.collect(), ..Account::default() }, first_arrival }
    }

    /// `None` if the sender never answered.
    pub fn into_outcome(
        mut self,
        now: Duration,
        end: Option<End>,
        profile: &Profile,
        lanes: &mut Lanes,
    ) -> Option<Outcome> {
        let terms = self.terms.take()?;
        let (frozen, offered) = match std::mem::replace(&mut self.stage, Stage::Counting) {
            Stage::Offered(frozen, _) => (frozen, true),
            Stage::Frozen(frozen) => (frozen, false),
            Stage::Counting | Stage::Draining { .. } => (self.freeze(now, profile, lanes), false),
        };
        Some(Outcome { terms, standing: self.standing, totals: self.totals, frozen, offered, end })
    }

    fn confirmed(&self, lanes: &Lanes) -> Option<u16> {
        (self.prepared && self.proof.1.len() == lanes.count() * usize::from(self.streams())).then_some(self.proof.0)
    }

    fn heartbeat(&self) -> Duration {
        let asked = self.terms.as_ref().map_or(Repeat::LONGEST_GAP, |terms| terms.heartbeat);
        asked.max(SHORTEST_HEARTBEAT).max(HEARTBEAT_SLOT * self.crowd)
    }

    /// Schedules a status, to be repeated until one that holds the new state is answered.
    fn changed(&mut self, now: Duration, rng: &mut Rng) {
        let spread = ANSWER_SLOT * self.crowd.saturating_sub(1);
        self.current_serial = self.serial + 1;
        self.status = Repeat::starting(now + spread.mul_f64(rng.f64())).no_faster_than(spread * 2);
    }
}
