//! The part of a process that leads a run: it gathers the followers, cues the stages, and collects the accounts.

mod collector;
mod cues;
mod hearing;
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
    MAX_RANKS, SILENCE,
    action::{Action, Outbox},
    credit::SharedWindow,
    message::{Credit, Cue, End, Message, Stage, Terms, Totals, Turn},
    repeat::Repeat,
    source::Briefing,
    wire::RunId,
};
use crate::model::{Gid, Listing, Peer, Port, Ready, Standing};

const SWEEP_GAP: Duration = Duration::from_millis(100);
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
