//! The part of a process that leads a run: it gathers the followers, cues the stages, and collects the accounts.

mod collector;
mod relay;
pub mod roster;
mod start;
pub mod trials;
pub mod turns;

use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use collector::Collector;
use fastrand::Rng;
use roster::{Departure, Member, Roster, Wanted};
pub use start::Shortfall;
use start::{Decision, Start};
use trials::Trials;
use turns::Turns;

use super::{
    ANSWER_SLOT, MAX_RANKS, SILENCE,
    action::{Action, Event, Outbox},
    credit::SharedWindow,
    message::{BlastState, Credit, Cue, End, MemberId, MeshPlace, Message, Reply, Stage, Status, Terms, Totals, Turn},
    repeat::Repeat,
    source::Briefing,
    wire::RunId,
};
use crate::model::{Gid, Listing, Peer, Port, Ready, Standing};

/// Between the cues of a stage that waits for nobody. They find late followers, and tell a new address.
const BEACON_GAP: Duration = Duration::from_millis(250);
/// Between a mesh's first cues, since rank 0 may send no probes.
const GATHER_GAP: Duration = Duration::from_millis(10);
const SWEEP_GAP: Duration = Duration::from_millis(100);
/// Followers asked by unicast at once, few enough that their answers fit the control queue.
const POLLED: usize = 64;
/// How long a run that is stopping waits for accounts: the followers' quiet time, and some repeats.
const LAST_CALL: Duration = Duration::from_secs(1);
/// How long the end is repeated. A follower that misses it ends by itself.
const FAREWELL: Duration = Duration::from_millis(300);

pub struct Plan {
    pub run: RunId,
    pub terms: Terms,
    pub wanted: Wanted,
    /// The leader's own port, when followers on it do not count.
    pub local_port_key: Option<u64>,
    pub shortfall: Shortfall,
    pub share_group: bool,
    /// The other ports that the SA listed in the group before the join. Each must turn out to be a follower's.
    pub listed: Vec<Gid>,
    pub sa_required: bool,
    pub timeout: Duration,
    pub mtu_bytes: u16,
    /// When the last join event came.
    pub joined_at: Duration,
}

/// What fills the time between the proof and the accounts.
pub enum Schedule {
    /// The leader's own.
    Blast,
    Turns(Turns),
    Trials(Box<Trials>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Starting,
    Working,
    /// Looking for the followers that a blast did not wait for.
    Searching,
    Collecting,
    /// Every follower has given its account or is gone, so the report can be made.
    Collected,
    Ending,
    Done,
}

/// Why the run cannot go on as planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    NotHeard,
    NotProved,
    SaRequired,
    GroupInUse { receiver: Port, packets: u64 },
    OtherMembers(Vec<Gid>),
    TooFewGroups { receiver: Port, groups: u16 },
    RankClaimedTwice(u16),
    OtherFlags { rank: u16, port: Port },
    GoneInTrials(Port),
}

pub struct Leader {
    pub plan: Plan,
    pub schedule: Schedule,
    pub roster: Roster,
    pub phase: Phase,
    pub trouble: Option<Trouble>,
    /// When the first blast, or the trials, were cued.
    pub began: Option<Duration>,
    /// Of the leader's own blast.
    pub totals: Option<Totals>,
    cue: Cue,
    start: Start,
    collector: Collector,
    announce: Repeat,
    announced: bool,
    beacon_at: Duration,
    next_polled: usize,
    /// Members that were heard since the leader's own source was last told whom to wait for.
    heard_since_briefing: BTreeSet<usize>,
    /// When the stage is over, whoever has not done it.
    give_up_at: Duration,
    sweep_at: Duration,
    stopping: bool,
    end: Option<End>,
    rng: Rng,
}

impl Leader {
    pub fn new(now: Duration, plan: Plan, schedule: Schedule, rng: Rng) -> Self {
        let mut leader = Self {
            schedule,
            roster: Roster::new(&plan.wanted, plan.local_port_key),
            phase: Phase::Starting,
            trouble: None,
            began: None,
            totals: None,
            cue: Cue::default(),
            start: Start::new(now, plan.joined_at, plan.timeout, plan.shortfall),
            collector: Collector::default(),
            announce: Repeat::starting(now),
            announced: false,
            beacon_at: now,
            next_polled: 0,
            heard_since_briefing: BTreeSet::new(),
            give_up_at: Duration::MAX,
            sweep_at: now + SWEEP_GAP,
            stopping: false,
            end: None,
            rng,
            plan,
        };
        leader.enter(now, Stage::Gather);
        leader
    }

    pub fn stage(&self) -> &Stage {
        &self.cue.stage
    }

    pub(super) fn trials(&mut self) -> Option<&mut Trials> {
        if let Schedule::Trials(trials) = &mut self.schedule { Some(trials) } else { None }
    }

    pub(super) fn is_measuring(&self) -> bool {
        self.phase < Phase::Collected && !self.stopping
    }

    /// For the leader's own source.
    pub(super) fn briefing(&self) -> Option<Briefing<'_>> {
        let leader = Some((Peer::OWN, self.plan.run, &self.plan.terms));
        self.is_measuring().then_some(Briefing { cue: &self.cue, leader })
    }

    /// Tells the leader's own blast whom to wait for. Without proof, or from other runs, they come during it.
    pub(super) fn update_window(&mut self, window: &SharedWindow) {
        while let Some(index) = (self.phase == Phase::Working).then(|| self.heard_since_briefing.pop_first()).flatten()
        {
            self.roster.update(index, |member| {
                let is_waited_for = member.is_waited_for();
                match (std::mem::replace(&mut member.is_in_window, is_waited_for), is_waited_for) {
                    (false, true) => window.lock().wait_for(member.id),
                    (true, false) => window.lock().take(Credit::unlimited(self.plan.run.nonce, member.id)),
                    _ => {}
                }
            });
        }
    }

    pub(super) fn deadline(&self) -> Duration {
        let next = match (self.phase, &self.schedule) {
            (Phase::Starting | Phase::Searching, _) => self.start.wake_at,
            (Phase::Working, Schedule::Trials(trials)) => trials.deadline(),
            (Phase::Collecting, _) => self.collector.deadline().unwrap_or(Duration::MAX),
            (Phase::Collected | Phase::Done, _) => return Duration::MAX,
            (Phase::Working | Phase::Ending, _) => Duration::MAX,
        };
        next.min(self.announce.at).min(self.sweep_at).min(self.give_up_at)
    }

    pub(super) fn blast_ended(&mut self, now: Duration, totals: Totals) {
        self.totals = Some(totals);
        if self.roster.is_fixed() || self.stopping {
            self.close(now);
        } else {
            (self.phase, self.start) = (Phase::Searching, Start::new(now, now, self.plan.timeout, self.plan.shortfall));
            self.enter(now, Stage::Gather);
        }
    }

    /// A new join may have rebuilt the tree, so proof that has not yet started the work is void.
    pub(super) fn rejoined(&mut self, now: Duration) {
        if self.phase == Phase::Starting {
            self.enter(now, Stage::Gather);
        }
        (self.announce.at, self.beacon_at) = (now, now);
    }

    pub(super) fn stop(&mut self, now: Duration) {
        self.stopping = true;
        self.give_up_at = self.give_up_at.min(now + LAST_CALL);
        match (self.phase, &self.schedule) {
            (Phase::Starting, _) => self.phase = Phase::Collected,
            // The source stops now, and its totals close the run.
            (Phase::Working, Schedule::Blast) => {}
            (Phase::Working | Phase::Searching, _) => self.close(now),
            _ => {}
        }
    }

    /// Tells every follower that the run is over. It may be called in any phase.
    pub fn finish(&mut self, now: Duration, end: End) {
        (self.phase, self.end, self.announced) = (Phase::Ending, Some(end), false);
        (self.announce, self.give_up_at) = (Repeat::starting(now), now + FAREWELL);
    }

    pub(super) fn hear_feed(&mut self, now: Duration, packets: u64) {
        self.fail(now, Trouble::GroupInUse { receiver: self.plan.terms.leader.clone(), packets });
    }

    pub(super) fn hold_start(&mut self, now: Duration, time: Duration) {
        if !time.is_zero() && !self.plan.share_group {
            self.start.hold(now + time);
        }
    }

    fn fail(&mut self, now: Duration, trouble: Trouble) {
        if self.is_measuring() {
            self.trouble = Some(trouble);
            self.stop(now);
        }
    }

    pub(super) fn hear(&mut self, now: Duration, from: Peer, run: RunId, message: &Message, out: &mut Outbox) {
        let in_this_mesh = matches!(self.schedule, Schedule::Turns(_)) && run.session == self.plan.run.session;
        match message {
            // A rank that hears nothing on the group calls out under an identifier of its own.
            Message::Status(status) if run == self.plan.run || in_this_mesh && status.serial == 0 => {
                self.hear_status(now, from, status, out)
            }
            Message::Cue(Cue { stage: Stage::Gather, .. })
                if run != self.plan.run && in_this_mesh && self.cue.stage == Stage::Gather =>
            {
                self.fail(now, Trouble::RankClaimedTwice(0));
            }
            _ if run != self.plan.run => {}
            Message::Part { member, offset, bytes } => self.hear_part(now, *member, *offset, bytes),
            Message::Bye { member } => self.hear_bye(*member),
            Message::TrialState(state) => self.trials().into_iter().for_each(|trials| trials.hear(now, state)),
            _ => relay::hear(run, &self.roster, from, message, out),
        }
    }

    fn hear_status(&mut self, now: Duration, from: Peer, status: &Status, out: &mut Outbox) {
        let known = self.roster.find(status.member);
        if let Some(end) = self.end {
            let terms = known.map(|index| self.terms_of(&self.roster.members()[index]));
            return out.push_back(Action::Unicast(from, self.plan.run, Message::End(end, terms)));
        }
        let Some(index) = known.or_else(|| self.admit(now, from, status, out)) else { return };
        self.roster.hear(now, index, from, status, &self.cue);
        self.heard_since_briefing.insert(index);
        self.hold_start(now, status.foreign.in_doubt_for);
        let member = &self.roster.members()[index];
        if status.progress.is_some() {
            let terms = status.identity.is_some().then(|| Box::new(self.plan.terms.clone()));
            let reply =
                Reply { serial: status.serial, standing: member.standing_to_tell(), terms, cue: self.cue.clone() };
            out.push_back(Action::Unicast(from, self.plan.run, Message::Reply(reply)));
        }
        if status.blast == BlastState::Running && !member.done && matches!(self.cue.stage, Stage::Send(_)) {
            self.give_up_at = now + self.plan.terms.max_silence;
        }
        let in_use = status.foreign.steady || self.phase == Phase::Starting && status.foreign.forbids_start();
        if in_use && !self.plan.share_group && self.phase <= Phase::Working {
            let receiver = member.identity.port.clone();
            return self.fail(now, Trouble::GroupInUse { receiver, packets: status.foreign.packets });
        }
        if let Some(length) = status.account_bytes.filter(|_| member.is_present() && !member.collecting) {
            let accepted = self.collector.start(index, length, member.identity.mtu_bytes.min(self.plan.mtu_bytes));
            self.roster.update(index, |member| {
                (member.collecting, member.departure) = (true, (!accepted).then_some(Departure::NoAccount));
            });
        }
    }

    fn admit(&mut self, now: Duration, from: Peer, status: &Status, out: &mut Outbox) -> Option<usize> {
        let identity = status.identity.as_deref().filter(|_| self.phase != Phase::Collected)?;
        let index = self.roster.admit(now, status.member, identity.clone(), from)?;
        self.cue.crowd = self.crowd();
        let (port, standing) = (identity.port.clone(), self.roster.members()[index].standing);
        if port.gid == self.plan.terms.leader.gid {
            out.push_back(Action::ShareMembership);
        }
        let trouble = match (&self.schedule, identity.place, standing) {
            (Schedule::Turns(turns), Some(place), _) if !self.roster.is_fixed() => {
                let rank = place.rank();
                if place.flags != turns.flags || standing != Standing::Gated {
                    Some(Trouble::OtherFlags { rank, port })
                } else {
                    (self.roster.heard_in_place(rank.into()) > 1).then_some(Trouble::RankClaimedTwice(rank))
                }
            }
            (_, None, Standing::Gated) => {
                out.push_back(Action::AskSa(port.clone()));
                let groups = identity.groups;
                (groups < self.plan.terms.parameters.groups).then_some(Trouble::TooFewGroups { receiver: port, groups })
            }
            (_, _, Standing::Local) => {
                out.push_back(Action::Tell(Event::LocalReceiver(port)));
                None
            }
            _ => None,
        };
        if let Some(trouble) = trouble {
            self.fail(now, trouble);
        }
        Some(index)
    }

    fn hear_part(&mut self, now: Duration, member: MemberId, offset: u32, bytes: &[u8]) {
        let Some(index) = self.roster.find(member) else { return };
        let Some(account) = self.collector.take(index, offset, bytes) else { return };
        self.roster.update(index, |member| (member.last_heard, member.account) = (now, account));
        if self.phase == Phase::Collecting {
            self.give_up_at = now + self.collection_patience();
        }
    }

    fn hear_bye(&mut self, member: MemberId) {
        let Some(index) = self.roster.find(member) else { return };
        self.roster.update(index, |member| member.said_bye = true);
        if self.roster.members()[index].account.is_none() && self.end.is_none() {
            self.give_up_on(Departure::Left, |other| other.id == member);
        }
    }

    pub(super) fn tick(&mut self, now: Duration, listing: Listing, out: &mut Outbox) {
        if now >= self.sweep_at && self.phase < Phase::Collected {
            self.sweep_at = now + SWEEP_GAP;
            let silence = if self.phase == Phase::Starting { SILENCE } else { self.plan.terms.max_silence };
            self.give_up_on(Departure::Silent, |member| {
                member.address != Peer::OWN && now >= member.last_heard + silence
            });
        }
        if matches!(self.phase, Phase::Starting | Phase::Searching) {
            self.await_start(now, listing);
        }
        if self.phase == Phase::Working {
            self.work(now, out);
        }
        if self.phase == Phase::Collecting {
            self.collect(now, out);
        }
        if self.phase == Phase::Ending && self.announced {
            self.sweep_at = Duration::MAX;
            if self.roster.census().lingering == 0 || now >= self.give_up_at {
                self.phase = Phase::Done;
            }
        }
        if !matches!(self.phase, Phase::Collected | Phase::Done) && self.announce.is_due(now, &mut self.rng) {
            self.announce(now, out);
        }
    }

    fn await_start(&mut self, now: Duration, listing: Listing) {
        let (ready, proving) = (self.plan.terms.parameters.ready, matches!(self.cue.stage, Stage::Prove { .. }));
        let decision = match self.phase {
            Phase::Searching => self.start.after_blast(now, &self.roster),
            _ => self.start.decide(now, ready, proving, &self.roster, listing, self.plan.sa_required),
        };
        let sources = match &self.schedule {
            Schedule::Turns(turns) if proving || decision == Decision::Prove => turns.sources(&self.roster),
            _ => 1,
        };
        match decision {
            // The others would wait for the proof of a source that has gone.
            Decision::Wait if proving && self.cue.stage != (Stage::Prove { sources }) => {
                self.enter(now, Stage::Prove { sources })
            }
            Decision::Wait => {}
            Decision::Gather => self.enter(now, Stage::Gather),
            Decision::Prove => {
                if self.plan.shortfall == Shortfall::MeasureAll {
                    self.roster.fix(false);
                }
                self.enter(now, Stage::Prove { sources });
            }
            Decision::Go if self.phase == Phase::Searching => self.close(now),
            Decision::Go => match self.strangers() {
                strangers if strangers.is_empty() => self.begin_work(now),
                strangers if self.start.has_waited_for_strangers(now) => {
                    self.fail(now, Trouble::OtherMembers(strangers))
                }
                _ => {}
            },
            Decision::NotReady => self.fail(now, if proving { Trouble::NotProved } else { Trouble::NotHeard }),
            Decision::NotListed => self.fail(now, Trouble::SaRequired),
        }
    }

    /// While a wanted follower is missing, a member that has not answered may be that one.
    fn strangers(&self) -> Vec<Gid> {
        if self.plan.listed.is_empty() || !self.roster.all_heard() {
            return Vec::new();
        }
        let heard: HashSet<_> = self.roster.members().iter().map(|member| member.identity.port.gid).collect();
        self.plan.listed.iter().copied().filter(|port| !heard.contains(port)).collect()
    }

    fn begin_work(&mut self, now: Duration) {
        let proved = self.plan.terms.parameters.ready == Ready::Handshake;
        if self.roster.is_fixed() {
            self.give_up_on_stuck(now, |member| !member.has_terms);
        } else if proved || self.roster.all_heard() {
            self.roster.fix(proved);
        }
        self.phase = Phase::Working;
        let stage = match &mut self.schedule {
            Schedule::Blast => {
                let credits = self.plan.terms.parameters.waits_for_receivers();
                Stage::Send(Turn { ranks: 0..MAX_RANKS, sources: 1, credits })
            }
            // The probes must leave the queues first.
            Schedule::Turns(_) => Stage::Flush,
            Schedule::Trials(trials) => {
                trials.begin(now, &self.roster);
                Stage::Trials
            }
        };
        self.enter(now, stage);
    }

    fn work(&mut self, now: Duration, out: &mut Outbox) {
        if now >= self.give_up_at && !self.stopping {
            self.give_up_on_stuck(now, |member| !member.done);
        }
        while self.phase == Phase::Working {
            let census = self.roster.census();
            match &mut self.schedule {
                Schedule::Blast if self.stopping && now >= self.give_up_at => self.phase = Phase::Collected,
                Schedule::Blast if self.roster.is_fixed() && census.heard == 0 && !self.stopping => self.stop(now),
                Schedule::Turns(turns) if census.done == census.heard => {
                    match turns.next(&self.cue.stage, &self.roster) {
                        Some(stage) => self.enter(now, stage),
                        None => self.close(now),
                    }
                }
                Schedule::Trials(trials) => match trials.gone(&self.roster) {
                    Some(port) => self.fail(now, Trouble::GoneInTrials(port)),
                    None if trials.tick(now, &self.roster, &mut self.rng, out) => self.close(now),
                    None => return,
                },
                _ => return,
            }
        }
    }

    fn close(&mut self, now: Duration) {
        if !self.roster.is_fixed() {
            self.roster.fix(false);
        }
        let of_ranks = self.roster.members().iter().filter_map(|member| member.totals.as_ref());
        let totals = Totals::sum(self.plan.terms.parameters.qps, self.totals.iter().chain(of_ranks));
        self.phase = Phase::Collecting;
        self.enter(now, Stage::Close(totals));
    }

    fn collect(&mut self, now: Duration, out: &mut Outbox) {
        if now >= self.give_up_at {
            self.give_up_on(Departure::NoAccount, |_| true);
        }
        if self.roster.census().owing == 0 {
            self.phase = Phase::Collected;
        }
        self.collector.tick(now, &mut self.rng, |pull| {
            let member = &self.roster.members()[pull.member];
            let message = Message::Pull { offset: pull.offset, bytes: pull.bytes, standing: member.standing_to_tell() };
            out.push_back(Action::Unicast(member.address, self.plan.run, message));
        });
    }

    fn enter(&mut self, now: Duration, stage: Stage) {
        let takes_part = |member: &Member| match (&stage, &self.schedule, member.identity.place.map(MeshPlace::rank)) {
            (Stage::Send(turn), Schedule::Turns(turns), Some(rank)) => turn.ranks.contains(&rank) && turns.sends(rank),
            (stage, ..) => matches!(stage, Stage::Prove { .. } | Stage::Flush),
        };
        self.roster.update_all(|member| member.done = !takes_part(member));
        self.give_up_at = match (&stage, &self.schedule) {
            (Stage::Close(_), _) => now + self.collection_patience(),
            (Stage::Flush | Stage::Send(_), Schedule::Turns(_)) => now + self.plan.terms.max_silence,
            // `Start` and `Trials` keep their own deadlines, and the send loops end when their queues stall.
            _ => Duration::MAX,
        };
        if matches!(stage, Stage::Send(_) | Stage::Trials) {
            self.began.get_or_insert(now);
        }
        self.cue = Cue { serial: self.cue.serial + 1, stage, crowd: self.crowd() };
        self.announce = Repeat::starting(now).no_faster_than(ANSWER_SLOT * 3 * self.cue.crowd.into());
        self.announced = false;
        // The leader's own probes and data come first.
        if !matches!(self.schedule, Schedule::Turns(_)) && matches!(self.cue.stage, Stage::Gather | Stage::Send(_)) {
            self.announce.at = now + BEACON_GAP;
        }
    }

    /// One packet to the group reaches most followers. Unicast is for the few that have not answered it.
    fn announce(&mut self, now: Duration, out: &mut Outbox) {
        let (run, first) = (self.plan.run, !std::mem::replace(&mut self.announced, true));
        let is_awaited = |member: &Member| match (self.end, &self.cue.stage) {
            (Some(_), _) => member.is_lingering(),
            (None, Stage::Close(_)) => member.is_present() && !member.collecting,
            (None, _) => member.is_gated() && !member.done,
        };
        let message = |member: Option<&Member>| match self.end {
            Some(end) => Message::End(end, member.map(|member| self.terms_of(member))),
            None => Message::Cue(self.cue.clone()),
        };
        let members = self.roster.members();
        let waits = members.iter().any(is_awaited);
        let to_one = self.end.is_none() && matches!(&self.cue.stage, Stage::Send(turn) if turn.ranks.len() == 1);
        let is_in_use = matches!(self.trouble, Some(Trouble::GroupInUse { .. } | Trouble::OtherMembers(_)));
        let on_group = !is_in_use && (!to_one || now >= self.beacon_at);
        if on_group {
            out.push_back(Action::Multicast(run, message(None)));
        }
        let in_turn = (self.next_polled..members.len()).chain(0..self.next_polled);
        let polled = in_turn.filter(|&index| is_awaited(&members[index]));
        let mut next_polled = self.next_polled;
        for index in
            polled.filter(|&index| to_one || is_in_use || !first || members[index].address == Peer::OWN).take(POLLED)
        {
            out.push_back(Action::Unicast(members[index].address, run, message(Some(&members[index]))));
            next_polled = index + 1;
        }
        self.next_polled = next_polled;
        if on_group {
            self.beacon_at = now + BEACON_GAP;
        }
        if !waits && self.end.is_none() {
            let waited = now.saturating_sub(self.plan.joined_at);
            self.announce.at = now
                + match (&self.cue.stage, &self.schedule) {
                    (Stage::Gather, Schedule::Turns(_)) => GATHER_GAP.max(waited / 100).min(BEACON_GAP),
                    // The probes do the same job.
                    (Stage::Gather, _) => BEACON_GAP.max(waited),
                    _ => BEACON_GAP,
                };
        }
    }

    /// A rank that follows no cue has died, unless its heartbeats still come.
    fn give_up_on_stuck(&mut self, now: Duration, is_stuck: impl Fn(&Member) -> bool) {
        self.give_up_on(Departure::NoUnicast, |member| is_stuck(member) && now < member.last_heard + SILENCE / 2);
        self.give_up_on(Departure::Silent, is_stuck);
    }

    /// Only those that are present and have given no account can be given up.
    fn give_up_on(&mut self, departure: Departure, is_gone: impl Fn(&Member) -> bool) {
        for index in 0..self.roster.members().len() {
            let member = &self.roster.members()[index];
            if member.is_present() && member.account.is_none() && is_gone(member) {
                self.roster.update(index, |member| (member.departure, member.collecting) = (Some(departure), false));
                self.collector.abandon(index);
            }
        }
    }

    fn terms_of(&self, member: &Member) -> (Box<Terms>, Standing) {
        (Box::new(self.plan.terms.clone()), member.standing_to_tell())
    }

    fn crowd(&self) -> u16 {
        self.plan.wanted.count().max(self.roster.members().len()) as u16
    }

    fn collection_patience(&self) -> Duration {
        if self.stopping { LAST_CALL } else { self.plan.timeout.max(self.plan.terms.max_silence * 2) }
    }
}
