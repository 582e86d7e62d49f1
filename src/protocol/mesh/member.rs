//! What every rank does: it probes, follows rank 0's cues, and accounts for each sender.

use std::{collections::HashSet, time::Duration};

use fastrand::Rng;

use super::{
    Action, Address, Application, Cue, DETAILED_PAIRS, HEARTBEAT, Outbox, Plan, RankAccount, RankState, Stage,
};
use crate::protocol::{
    SILENCE,
    account::StreamAccount,
    message::{Message, Probe, Purpose, Total},
    receiver::Lanes,
    repeat::Repeat,
    tally::Stream,
    wire::RunId,
};

/// A cue that came by unicast has not passed through the receive queue, which gets this long to empty.
const FLUSH_GRACE: Duration = Duration::from_millis(50);
const DRAIN_CHECK_GAP: Duration = Duration::from_millis(5);
/// In a large mesh, the faulty streams of each rank that keep their details.
const DETAILED_FAULTS: usize = 4;
const LISTED_RANGES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The job's exit status.
    Told(u8),
    LeaderNeverHeard,
    LeaderSilent,
}

enum Books {
    Open,
    Draining { received: u64, quiet_since: Duration },
    Frozen(RankAccount),
    Offered(Vec<u8>),
}

pub(super) struct Member {
    pub cue: Cue,
    pub prepared: bool,
    pub ending: Option<Ending>,
    plan: Plan,
    lanes: Lanes,
    rng: Rng,
    leader: Option<(RunId, Address)>,
    /// Rank 0 has answered by unicast. Until then a cue on the group may be meant for a job without this rank.
    admitted: bool,
    last_heard: Duration,
    done: u32,
    state_at: Duration,
    /// When to look again whether the stage is done.
    check_at: Duration,
    probe_at: Duration,
    previous_age: Duration,
    /// The latest round of proof, and the other senders from which it has come.
    proof: (u16, HashSet<u32>),
    total: Option<Total>,
    books: Books,
}

impl Member {
    pub fn new(now: Duration, plan: Plan, lanes: Lanes, rng: Rng) -> Self {
        let leads = plan.rank == 0;
        Self {
            cue: Cue { serial: 0, stage: Stage::Gather, poll: false },
            prepared: false,
            ending: None,
            lanes,
            rng,
            leader: leads.then_some((plan.run, Address::Own)),
            admitted: false,
            last_heard: now,
            done: 0,
            state_at: if leads { now } else { now + HEARTBEAT },
            check_at: Duration::MAX,
            probe_at: if plan.sends(plan.rank) { now } else { Duration::MAX },
            previous_age: Duration::ZERO,
            proof: (0, HashSet::new()),
            total: None,
            books: Books::Open,
            plan,
        }
    }

    pub fn deadline(&self) -> Duration {
        if self.ending.is_some() { Duration::MAX } else { self.state_at.min(self.check_at).min(self.probe_at) }
    }

    pub fn hear(
        &mut self,
        now: Duration,
        on_group: bool,
        from: Address,
        run: RunId,
        message: Message,
        out: &mut Outbox,
    ) {
        match message {
            Message::Probe(Probe { purpose: Purpose::Proof { round }, .. }) if run != self.plan.run => {
                if round > self.proof.0 {
                    self.proof = (round, HashSet::new());
                }
                if round == self.proof.0 && self.proof.1.len() < self.plan.senders.len() {
                    self.proof.1.insert(run.nonce);
                }
            }
            Message::Cue(cue) => self.hear_cue(now, on_group, from, run, cue, out),
            Message::Pull { offset, bytes, .. } if self.leader.is_some_and(|(leader, _)| leader == run) => {
                let Books::Offered(account) = &self.books else { return };
                let Some(part) = Message::part_of(account, self.plan.rank.into(), offset, bytes) else { return };
                out.send(from, part);
            }
            _ => {}
        }
    }

    fn hear_cue(&mut self, now: Duration, on_group: bool, from: Address, run: RunId, cue: Cue, out: &mut Outbox) {
        // The last cues of the job before may still be about.
        if self.leader.is_none() && (!on_group || cue.stage == Stage::Gather) {
            self.leader = Some((run, from));
            self.report_soon(now, true);
        }
        if self.leader.is_none_or(|(leader, _)| leader != run) {
            return;
        }
        self.last_heard = now;
        if !on_group && !self.admitted {
            (self.admitted, self.state_at) = (true, now + HEARTBEAT.mul_f64(self.rng.f64()));
        }
        if let Stage::End { exit_code } = cue.stage {
            (self.done, self.ending) = (cue.serial, Some(Ending::Told(exit_code)));
            return self.report(out);
        }
        if cue.serial > self.cue.serial && self.admitted {
            self.enter(now, cue, out);
        }
        if cue.serial == self.cue.serial && cue.stage == Stage::Flush && on_group && self.done < cue.serial {
            self.finish_stage(now, true);
        } else if cue.poll && !on_group && self.done >= cue.serial {
            self.report_soon(now, false);
        }
    }

    fn enter(&mut self, now: Duration, cue: Cue, out: &mut Outbox) {
        let was_probing = matches!(self.cue.stage, Stage::Gather | Stage::Prove { .. });
        (self.cue, self.check_at, self.probe_at) = (cue, Duration::MAX, Duration::MAX);
        let sends = self.plan.sends(self.plan.rank);
        if was_probing && !matches!(cue.stage, Stage::Prove { .. }) {
            out.actions.push_back(Action::Begin);
        }
        match cue.stage {
            Stage::Prove { .. } if sends => self.probe_at = now + self.plan.answer_spread().mul_f64(self.rng.f64()),
            Stage::Flush => self.check_at = now + FLUSH_GRACE,
            Stage::Send { rank } if sends && rank.is_none_or(|rank| rank == self.plan.rank) => {
                out.actions.push_back(Action::Blast);
            }
            Stage::Close { .. } => {
                (self.books, self.check_at) = (Books::Draining { received: 0, quiet_since: now }, now)
            }
            _ => {}
        }
    }

    pub fn sent(&mut self, now: Duration, total: Total) {
        self.total = Some(total);
        if let Stage::Send { rank } = self.cue.stage {
            self.finish_stage(now, rank.is_none());
        }
    }

    pub fn offer(&mut self, now: Duration, details: String) {
        if let Books::Frozen(account) = &mut self.books {
            account.details = details;
            self.books = Books::Offered(postcard::to_stdvec(account).expect("a Vec takes any account"));
            self.finish_stage(now, true);
        }
    }

    pub fn tick(&mut self, now: Duration, out: &mut Outbox) {
        if self.ending.is_some() {
            return;
        }
        if now >= self.probe_at {
            self.probe(now, out);
        }
        match self.cue.stage {
            _ if self.done >= self.cue.serial => {}
            Stage::Prove { senders } => {
                let heard = if self.proof.0 == self.cue.serial as u16 { self.proof.1.len() } else { 0 };
                if self.prepared && heard >= self.others(senders) {
                    self.finish_stage(now, true);
                }
            }
            Stage::Flush if now >= self.check_at => self.finish_stage(now, true),
            Stage::Close { senders } if now >= self.check_at => self.drain(now, senders, out),
            _ => {}
        }
        if now >= self.state_at {
            let gap = if self.admitted || self.leader.is_none() { HEARTBEAT } else { Repeat::LONGEST_GAP };
            self.state_at = now + gap.mul_f64(0.5 + self.rng.f64() / 2.0);
            self.report(out);
            self.check_leader(now);
        }
    }

    fn check_leader(&mut self, now: Duration) {
        let (patience, ending) = match (self.leader, &self.books) {
            (Some((_, Address::Own)), _) => return,
            (None, _) => (self.plan.timeout, Ending::LeaderNeverHeard),
            // Rank 0 is silent while it writes the report.
            (Some(_), Books::Offered(_)) => (self.plan.timeout.max(SILENCE), Ending::LeaderSilent),
            (Some(_), _) => (SILENCE, Ending::LeaderSilent),
        };
        self.ending = (now >= self.last_heard + patience).then_some(ending);
    }

    /// How many of `senders` are other ranks.
    fn others(&self, senders: u16) -> usize {
        usize::from(senders).saturating_sub(self.plan.sends(self.plan.rank).into())
    }

    fn probe(&mut self, now: Duration, out: &mut Outbox) {
        let purpose = match self.cue.stage {
            Stage::Gather => Purpose::Search,
            _ => Purpose::Proof { round: self.cue.serial as u16 },
        };
        let age = now.saturating_sub(self.plan.joined_at);
        let previous_age = std::mem::replace(&mut self.previous_age, age);
        self.probe_at = now + self.plan.probe_gap();
        let probe = Probe { purpose, stream: 0, qps: 1, groups: 1, age, previous_age, crowd: self.plan.ranks };
        out.actions.push_back(Action::Probe(probe));
    }

    fn finish_stage(&mut self, now: Duration, in_a_crowd: bool) {
        (self.done, self.check_at) = (self.cue.serial, Duration::MAX);
        self.report_soon(now, in_a_crowd);
    }

    fn report_soon(&mut self, now: Duration, in_a_crowd: bool) {
        let delay = if in_a_crowd { self.plan.answer_spread().mul_f64(self.rng.f64()) } else { Duration::ZERO };
        self.state_at = self.state_at.min(now + delay);
    }

    fn report(&mut self, out: &mut Outbox) {
        let application = || Application {
            identity: self.plan.identity.clone(),
            flags: self.plan.flags,
            queue_depth: self.lanes.first().queue_depth() as u32,
        };
        let state = Message::RankState(RankState {
            application: (!self.admitted).then(|| Box::new(application())),
            done: self.done,
            foreign: self.lanes.recent_foreign(self.last_heard),
            total: self.total,
            account_bytes: if let Books::Offered(account) = &self.books { Some(account.len() as u32) } else { None },
        });
        match self.leader {
            Some((_, address)) => out.send(address, state),
            // A rank that hears nothing on the group can still be heard, and is then cued by unicast.
            None => out.actions.push_back(Action::Multicast(state)),
        }
    }

    fn drain(&mut self, now: Duration, senders: u16, out: &mut Outbox) {
        let (mut so_far, mut complete) = (0, 0);
        for stream in self.lanes.first().streams().iter().filter(|stream| stream.run != self.plan.run) {
            so_far += stream.ledger.received();
            complete += usize::from(stream.ledger.received() == self.plan.count && stream.ledger.is_clean());
        }
        let Books::Draining { received, quiet_since } = &mut self.books else { return };
        if std::mem::replace(received, so_far) != so_far {
            *quiet_since = now;
        }
        if now < *quiet_since + self.plan.quiet_time && complete < self.others(senders) {
            self.check_at = now + DRAIN_CHECK_GAP;
        } else {
            (self.books, self.check_at) = (Books::Frozen(self.freeze()), Duration::MAX);
            out.actions.push_back(Action::Frozen);
        }
    }

    fn freeze(&self) -> RankAccount {
        let (plan, mut tally) = (&self.plan, self.lanes.first());
        let (queue_depth, foreign) = (tally.queue_depth(), tally.foreign);
        let is_large = plan.senders.len() * usize::from(plan.ranks) > DETAILED_PAIRS;
        let mut faults = 0;
        let close = |stream: Stream| {
            let (nonce, total) = (stream.run.nonce, Total { messages: plan.count, span: Duration::ZERO });
            let mut account =
                StreamAccount { foreign, breaks: Vec::new(), ..stream.close(Some(total), plan.joined_at, queue_depth) };
            faults += usize::from(account.counts.lost > 0);
            let detailed = !is_large || account.counts.lost > 0 && faults <= DETAILED_FAULTS;
            account.counts.list_at_most(if detailed { LISTED_RANGES } else { 0 });
            if !detailed {
                (account.arrivals, account.counts.lost_by_position) = Default::default();
            }
            (nonce, account)
        };
        let streams = tally.remove(|stream| stream.run != plan.run).into_iter().map(close).collect();
        RankAccount { streams, queue_depth: queue_depth as u32, details: String::new() }
    }
}
