//! A follower's state for one run.

use std::{
    collections::{HashSet, VecDeque},
    ops::Range,
    time::Duration,
};

use fastrand::Rng;

use super::{Host, witness::Witness};
use crate::{
    model::{Incident, Listing, Peer, Standing},
    protocol::{
        ANSWER_SLOT, MAX_OPEN_STREAMS, SILENCE,
        account::Account,
        action::{Action, Outbox, Served},
        credit::depth_for,
        message::{BlastState, Cue, End, Message, Order, OrderKind, Probe, Reply, Stage, Status, Terms, Work},
        repeat::Repeat,
        source::Briefing,
        wire::RunId,
    },
};

/// The time that each member of a crowd gets for a heartbeat.
const HEARTBEAT_SLOT: Duration = Duration::from_micros(250);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A cue that came by unicast has not passed through the receive queues, which get this long to empty.
const FLUSH_GRACE: Duration = Duration::from_millis(50);
/// How long another run may take to hear of this receiver: a gap between its cues, and an exchange.
const INTRODUCTION: Duration = Duration::from_millis(400);
const MAX_SILENCES: usize = 256;

enum Count {
    Open,
    /// The totals are known; waiting for stragglers.
    Draining {
        received: u64,
        quiet_since: Duration,
    },
    Frozen(Account),
    Offered(Account, Vec<u8>),
}

pub(super) struct Run {
    pub id: RunId,
    pub leader: Peer,
    pub terms: Option<Terms>,
    pub prepared: bool,
    pub standing: Standing,
    cue: Cue,
    /// The serial of the latest stage that is done.
    done: u32,
    /// When to look again whether the stage is done.
    check_at: Duration,
    /// The latest cue whose proofs, or whose own copies, have come on the group: by lane, source and stream.
    arrived: (u32, HashSet<(usize, u32, u16)>),
    has_fitted_queues: bool,
    opened_at: Duration,
    /// As in its status.
    is_busy: bool,
    /// The proof is not confirmed yet, because another run may not be waiting for this receiver.
    is_held: bool,
    count: Count,
    witness: Option<Witness>,
    trials: u64,
    last_heard: Duration,
    last_reply: Duration,
    /// When replies were overdue.
    silences: VecDeque<Range<Duration>>,
    serial: u32,
    answered_serial: u32,
    /// Repeated until it is answered.
    heartbeat: Repeat,
    /// When to say that the stage is done. The leader asks again if that is lost.
    report_at: Duration,
}

impl Run {
    pub fn new(now: Duration, id: RunId, leader: Peer, crowd: u16, rng: &mut Rng) -> Self {
        let spread = answer_spread(crowd);
        Self {
            id,
            leader,
            terms: None,
            prepared: false,
            standing: Standing::Late,
            cue: Cue { crowd, ..Cue::default() },
            done: 0,
            check_at: Duration::MAX,
            arrived: Default::default(),
            has_fitted_queues: false,
            opened_at: now,
            is_busy: false,
            is_held: false,
            count: Count::Open,
            witness: None,
            trials: 0,
            last_heard: now,
            last_reply: now,
            silences: VecDeque::new(),
            serial: 0,
            answered_serial: 0,
            heartbeat: Repeat::starting(now + spread.mul_f64(rng.f64())).no_faster_than(spread * 2),
            report_at: Duration::MAX,
        }
    }

    /// A cue on the group may be meant for a job without this rank, until the leader has said otherwise.
    pub fn briefing<'a>(&'a self, until_admitted: Briefing<'a>) -> Option<Briefing<'a>> {
        match (&self.terms, &self.cue.stage) {
            (None, Stage::Gather | Stage::Prove { .. }) => Some(until_admitted),
            (Some(terms), _) if self.standing == Standing::Gated => {
                Some(Briefing { cue: &self.cue, leader: Some((self.leader, self.id, terms)) })
            }
            _ => None,
        }
    }

    pub fn is_gated(&self) -> bool {
        self.standing == Standing::Gated
    }

    pub fn is_proving(&self) -> bool {
        matches!(self.cue.stage, Stage::Prove { .. }) && self.done < self.cue.serial
    }

    pub fn note_other_runs(&mut self, now: Duration, is_busy: bool, is_crowded: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy && self.terms.is_some() {
            self.report_at = now;
        }
        self.is_held = is_crowded && now < self.opened_at + INTRODUCTION;
    }

    pub fn deadline(&self) -> Duration {
        self.heartbeat.at.min(self.report_at).min(self.check_at)
    }

    pub fn is_silent(&self, now: Duration, host: &Host) -> bool {
        let in_mesh = host.profile.identity.place.is_some();
        let limit = match (&self.terms, &self.count) {
            (Some(terms), Count::Open) => terms.max_silence,
            // Rank 0 is silent while it writes the report.
            (Some(terms), Count::Offered(..)) if in_mesh => terms.patience,
            _ => SILENCE,
        };
        let last_data = || host.lanes.survey(now, |source| source == self.id).last_heard;
        self.leader != Peer::OWN && now >= self.last_heard + limit && now >= last_data() + limit
    }

    pub fn hear_probe(&mut self, lane: usize, source: RunId, probe: &Probe, host: &Host) {
        if let Some(serial) = probe.proof.filter(|_| host.counts_for(self.id)(source)) {
            self.note_arrival(serial, (lane, source.nonce, probe.stream), host);
        }
    }

    fn note_arrival(&mut self, serial: u32, place: (usize, u32, u16), host: &Host) {
        if serial > self.arrived.0 {
            self.arrived = (serial, HashSet::new());
        }
        if serial == self.arrived.0 && self.arrived.1.len() < MAX_OPEN_STREAMS * host.lanes.count() {
            self.arrived.1.insert(place);
        }
    }

    /// Takes a message of the leader's.
    pub fn hear(
        &mut self,
        now: Duration,
        lane: Option<usize>,
        from: Peer,
        message: Message,
        host: &mut Host,
        out: &mut Outbox,
    ) {
        match (message, lane) {
            (Message::Probe(_), _) => {}
            (Message::Cue(cue), Some(lane)) => {
                if cue.stage == Stage::Flush {
                    self.note_arrival(cue.serial, (lane, 0, 0), host);
                }
                self.follow(now, cue);
            }
            (Message::Cue(cue), None) if self.done >= cue.serial => self.report_at = now,
            (Message::Cue(cue), None) => self.follow(now, cue),
            (Message::Reply(reply), None) if reply.serial <= self.serial => self.hear_reply(now, reply, &mut host.rng),
            (Message::Pull { offset, bytes, standing }, None) => {
                let Count::Offered(_, encoded) = &self.count else { return };
                let Some(part) = encoded.get(offset as usize..).and_then(|rest| rest.get(..bytes.into())) else {
                    return;
                };
                let part = Message::Part { member: host.profile.id, offset, bytes: part.to_vec() };
                out.push_back(Action::Unicast(from, self.id, part));
                // No reply that is still on its way has a later standing.
                (self.standing, self.answered_serial) = (standing, self.serial + 1);
            }
            (Message::Ask(ask), None) => {
                host.lanes.ask(now, RunId { nonce: ask.source, ..self.id }, ask);
                out.push_back(Action::WakeLanes);
            }
            (Message::Order(order), None) if self.id.session == host.profile.session => {
                self.obey(now, order, host, out)
            }
            (Message::TrialProbe(probe), Some(0)) => {
                if self.witness.as_mut().is_some_and(|witness| witness.hear(now, probe)) {
                    self.tell_trial_state(now, host, out);
                }
            }
            _ => return,
        }
        // A leader that has rebuilt its queues has a new address.
        if self.leader != Peer::OWN {
            (self.leader, self.last_heard) = (from, now);
        }
    }

    fn hear_reply(&mut self, now: Duration, reply: Reply, rng: &mut Rng) {
        if now > self.last_reply + self.heartbeat_gap() * 2 {
            self.silences.push_back(self.last_reply..now);
            self.silences.drain(..self.silences.len().saturating_sub(MAX_SILENCES));
        }
        self.last_reply = now;
        self.terms = self.terms.take().or(reply.terms.map(|terms| *terms));
        if reply.serial >= self.answered_serial {
            (self.answered_serial, self.standing) = (reply.serial, reply.standing);
        }
        self.follow(now, reply.cue);
        if self.terms.is_some() {
            let pause = self.heartbeat_gap().mul_f64(0.9 + 0.1 * rng.f64());
            self.heartbeat = Repeat::starting(now + pause).no_faster_than(self.heartbeat_gap() / 8);
        }
    }

    fn follow(&mut self, now: Duration, cue: Cue) {
        if cue.serial > self.cue.serial && matches!(self.count, Count::Open) {
            self.check_at = match cue.stage {
                Stage::Flush => now + FLUSH_GRACE,
                Stage::Close(_) => {
                    self.count = Count::Draining { received: 0, quiet_since: now };
                    now
                }
                _ => Duration::MAX,
            };
            self.cue = cue;
        }
    }

    /// Only once the proof has come, so that join-to-ready is measured already. The new queues need a proof too.
    pub fn fit_queues(&mut self, now: Duration, listing: Listing, host: &Host, out: &mut Outbox) {
        let (Stage::Prove { sources }, Some(terms)) = (&self.cue.stage, &self.terms) else { return };
        if self.has_fitted_queues || !self.is_stage_done(now, listing, &BlastState::NotBegun, host) {
            return;
        }
        self.has_fitted_queues = true;
        let depth = depth_for(&terms.parameters, *sources, &host.profile.queue_depths);
        // A receiver that the leader does not wait for would lose the start of the blast.
        if depth != host.lanes.queue_depth() && self.standing == Standing::Gated && self.done < self.cue.serial {
            self.arrived.1.clear();
            out.push_back(Action::Resize(depth));
        }
    }

    pub fn tick(&mut self, now: Duration, listing: Listing, blast: &BlastState, host: &mut Host, out: &mut Outbox) {
        if self.done < self.cue.serial && self.is_stage_done(now, listing, blast, host) {
            if self.cue.stage == Stage::Flush {
                host.lanes.end_grants();
            }
            self.finish_stage(now, &mut host.rng);
        }
        if now >= self.check_at {
            self.drain(now, blast, host, out);
        }
        let is_heartbeat = self.heartbeat.is_due(now, &mut host.rng);
        if is_heartbeat || now >= self.report_at {
            (self.serial, self.report_at) = (self.serial + 1, Duration::MAX);
            let mut introduction = host.introduction(now);
            introduction
                .identity
                .iter_mut()
                .for_each(|identity| identity.is_guest = self.id.session != host.profile.session);
            let status = Status {
                serial: self.serial,
                identity: introduction.identity.filter(|_| self.terms.is_none()),
                done: self.done,
                is_busy: self.is_busy,
                progress: is_heartbeat.then(|| host.lanes.survey(now, host.counts_for(self.id)).progress),
                blast: blast.clone(),
                account_bytes: if let Count::Offered(_, encoded) = &self.count {
                    Some(encoded.len() as u32)
                } else {
                    None
                },
                ..introduction
            };
            out.push_back(Action::Unicast(self.leader, self.id, Message::Status(status)));
        }
    }

    fn is_stage_done(&self, now: Duration, listing: Listing, blast: &BlastState, host: &Host) -> bool {
        let Some(terms) = &self.terms else { return false };
        let place = host.profile.identity.place;
        let arrived = if self.arrived.0 == self.cue.serial { self.arrived.1.len() } else { 0 };
        match &self.cue.stage {
            Stage::Prove { sources } => {
                let others = usize::from(*sources).saturating_sub(host.profile.sends.into());
                // Each rank asks the SA about its own port only, so that the queries grow linearly with the ranks.
                self.prepared
                    && !self.is_held
                    && (listing.settled || place.is_none())
                    && arrived >= others * terms.parameters.streams() * host.lanes.count()
            }
            Stage::Flush => arrived == host.lanes.count() || now >= self.check_at,
            Stage::Send(turn) => {
                matches!(blast, BlastState::Ended(_)) && place.is_some_and(|own| turn.ranks.contains(&own.rank()))
            }
            Stage::Gather | Stage::Trials | Stage::Close(_) => false,
        }
    }

    fn finish_stage(&mut self, now: Duration, rng: &mut Rng) {
        let crowd = if let Stage::Send(turn) = &self.cue.stage { turn.sources } else { self.cue.crowd };
        (self.done, self.check_at) = (self.cue.serial, Duration::MAX);
        self.report_at = self.report_at.min(now + answer_spread(crowd).mul_f64(rng.f64()));
    }

    /// Freezes the account once everything has come, or nothing more has for the quiet time.
    fn drain(&mut self, now: Duration, blast: &BlastState, host: &mut Host, out: &mut Outbox) {
        self.check_at = Duration::MAX;
        let (Count::Draining { received, quiet_since }, Stage::Close(totals)) = (&mut self.count, &self.cue.stage)
        else {
            return;
        };
        let survey = host.lanes.survey(now, host.counts_for(self.id));
        if std::mem::replace(received, survey.progress.received) != survey.progress.received {
            *quiet_since = now;
        }
        let (quiet, own) = (now - *quiet_since, if let BlastState::Ended(own) = blast { own.messages() } else { 0 });
        let is_over = self.terms.as_ref().is_some_and(|terms| {
            let copies = u64::from(terms.parameters.groups) * host.lanes.count() as u64;
            let expected = totals.messages().saturating_sub(own).saturating_mul(copies);
            survey.clean && survey.progress.received == expected || quiet >= host.profile.quiet_time
        });
        if is_over {
            self.count = Count::Frozen(self.freeze(now, host));
            out.push_back(Action::Frozen(self.id, survey.first_arrival));
        } else {
            self.check_at = now + (quiet / 2).clamp(Duration::from_micros(200), Duration::from_millis(20));
        }
    }

    fn freeze(&mut self, now: Duration, host: &mut Host) -> Account {
        let qps = self.terms.as_ref().map_or(1, |terms| terms.parameters.qps);
        let joined_at =
            |stream: u16| host.profile.joined_at.get(usize::from(stream / qps)).copied().unwrap_or_default();
        let (counted, crowd) = (host.counts_for(self.id), host.profile.identity.place.map(|_| self.cue.crowd));
        let (lanes, streams) = host.lanes.close(counted, joined_at, crowd);
        let silences = self.silences.drain(..).chain([self.last_reply..now]).collect();
        Account { lanes, streams, silences, ..Account::default() }
    }

    pub fn offer(&mut self, now: Duration, details: String, incidents: Vec<Incident>, rng: &mut Rng) {
        if let Count::Frozen(frozen) = &mut self.count {
            let account = Account { details, incidents, ..std::mem::take(frozen) };
            let encoded = account.encode();
            self.count = Count::Offered(account, encoded);
            self.finish_stage(now, rng);
        }
    }

    fn obey(&mut self, now: Duration, order: Order, host: &Host, out: &mut Outbox) {
        let is_new = match &mut self.witness {
            _ if self.terms.as_ref().is_none_or(|terms| terms.work != Work::Trials) => return,
            Some(witness) if witness.order.trial > order.trial => return,
            Some(witness) if witness.order.trial == order.trial => witness.advance(now, order.kind),
            earlier => {
                *earlier = Some(Witness::new(order));
                true
            }
        };
        let forbidding = host.profile.trial_groups.filter(|range| !range.covers(order.first_group, order.groups));
        if let Some(range) = forbidding.filter(|_| is_new && order.kind == OrderKind::Join) {
            let reason = format!("its --first-group and --group-count allow only {range}");
            return self.trial_joined(now, Err(reason), host, out);
        }
        out.extend(is_new.then_some(Action::Obey(self.id, order)));
        if !is_new || order.kind != OrderKind::Join {
            self.tell_trial_state(now, host, out);
        }
    }

    pub fn trial_joined(
        &mut self,
        now: Duration,
        join: Result<(Duration, Duration), String>,
        host: &Host,
        out: &mut Outbox,
    ) {
        let Some(witness) = &mut self.witness else { return };
        self.trials += u64::from(join.is_ok());
        witness.join = Some(join);
        self.tell_trial_state(now, host, out);
    }

    fn tell_trial_state(&mut self, now: Duration, host: &Host, out: &mut Outbox) {
        let state = self.witness.as_mut().map(|witness| witness.state(now, host.profile.id));
        out.extend(state.map(|state| Action::Unicast(self.leader, self.id, Message::TrialState(state))));
    }

    /// `None` if the leader never answered.
    pub fn into_served(mut self, now: Duration, end: Option<End>, host: &mut Host) -> Option<Served> {
        self.terms.as_ref()?;
        let account = match std::mem::replace(&mut self.count, Count::Open) {
            Count::Offered(account, _) | Count::Frozen(account) => account,
            Count::Open | Count::Draining { .. } => self.freeze(now, host),
        };
        let totals = if let Stage::Close(totals) = self.cue.stage { Some(totals) } else { None };
        let (run, terms, standing, trials) = (self.id, self.terms?, self.standing, self.trials);
        Some(Served { run, terms, standing, totals, account, trials, end })
    }

    fn heartbeat_gap(&self) -> Duration {
        let asked = self.terms.as_ref().map_or(Repeat::LONGEST_GAP, |terms| terms.heartbeat);
        asked.max(SHORTEST_HEARTBEAT).max(HEARTBEAT_SLOT * self.cue.crowd.into())
    }
}

fn answer_spread(crowd: u16) -> Duration {
    ANSWER_SLOT * crowd.saturating_sub(1).into()
}
