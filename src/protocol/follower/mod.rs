//! The part of a process that follows leaders: a receiver serves any number at once, and a rank of a mesh one.

mod invocations;
mod run;
mod witness;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::RangeInclusive,
    time::Duration,
};

use fastrand::Rng;
use invocations::Invocations;
use run::Run;

use super::{
    MAX_WAIT,
    action::{Action, Event, Outbox},
    message::{BlastState, Credit, Cue, End, Foreign, Identity, MemberId, MeshPlace, Message, Stage, Status, Terms},
    source::Briefing,
    tally::{Lanes, Survey},
    wire::{RunId, Session},
};
use crate::model::{GroupRange, Incident, Listing, Peer, Standing};

/// Runs served at once.
const MAX_RUNS: usize = 2048;
/// Ended runs whose stragglers are still recognised.
const REMEMBERED_RUNS: usize = 256;
const SWEEP_GAP: Duration = Duration::from_millis(200);
/// Data of a run whose probes never came is forgotten after this long.
const UNANNOUNCED_LIFE: Duration = Duration::from_secs(60);
/// How often a rank that has not heard rank 0 calls out on the group.
const CALL_GAP: Duration = Duration::from_secs(1);
/// Another run is under way if one of its packets came within this time.
const OTHER_RUN_MEMORY: Duration = Duration::from_millis(100);
static GATHER: Cue = Cue { serial: 0, stage: Stage::Gather, crowd: 0 };

pub struct Profile {
    pub id: MemberId,
    pub session: Session,
    pub identity: Identity,
    /// Whether this process is a source too.
    pub sends: bool,
    /// How long after the totals, or the last new message, an incomplete account closes.
    pub quiet_time: Duration,
    /// When each group's join event came.
    pub joined_at: Vec<Duration>,
    /// From the usual depth of a receive queue to the deepest.
    pub queue_depths: RangeInclusive<usize>,
    /// The groups that a trial may have it join; `None` allows any.
    pub trial_groups: Option<GroupRange>,
    /// Invocations to serve; `None` serves until stopped.
    pub invocations: Option<u64>,
    /// How long to wait for each; `None` waits for ever.
    pub timeout: Option<Duration>,
}

/// Why a follower's process may exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It has served its invocations, or was stopped.
    Finished,
    NobodyCame,
    /// Rank 0 gave the job's exit status.
    Told(u8),
    Rank0Silent,
    /// This rank heard so many packets of another program.
    GroupInUse(u64),
}

/// What the runs share.
struct Host {
    profile: Profile,
    lanes: Lanes,
    rng: Rng,
}

pub struct Follower {
    pub exit: Option<Exit>,
    pub idle_since: Duration,
    host: Host,
    runs: BTreeMap<RunId, Run>,
    ended: VecDeque<RunId>,
    invocations: Invocations,
    sweep_at: Duration,
    call_at: Duration,
}

impl Follower {
    pub fn new(now: Duration, profile: Profile, lanes: Lanes, mut rng: Rng) -> Self {
        let call_at = match profile.identity.place.map(MeshPlace::rank) {
            Some(0) => now,
            Some(_) => now + CALL_GAP.mul_f64(0.5 + rng.f64() / 2.0),
            None => Duration::MAX,
        };
        let (runs, ended, invocations) = Default::default();
        Self {
            exit: None,
            idle_since: now,
            host: Host { profile, lanes, rng },
            runs,
            ended,
            invocations,
            sweep_at: now,
            call_at,
        }
    }

    /// The runs whose leaders have answered.
    pub fn serving(&self) -> impl Iterator<Item = (RunId, &Terms)> {
        let own = self.runs.iter().filter(|(id, _)| id.session == self.host.profile.session);
        own.filter_map(|(&id, run)| Some((id, run.terms.as_ref()?)))
    }

    /// The runs that count towards its invocations.
    fn wanted(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.terms.is_some() && !self.is_bystander_of(run))
    }

    fn is_bystander_of(&self, run: &Run) -> bool {
        let is_unwanted = run.standing == Standing::Unexpected && !self.is_standing();
        run.id.session != self.host.profile.session || is_unwanted && self.host.profile.identity.place.is_none()
    }

    pub(super) fn foreign(&self, now: Duration) -> Foreign {
        self.host.lanes.foreign(now)
    }

    pub fn survey(&self, now: Duration, run: RunId) -> Survey {
        self.host.lanes.survey(now, self.host.counts_for(run))
    }

    pub(super) fn is_standing(&self) -> bool {
        self.host.profile.invocations.is_none()
    }

    pub(super) fn timeout(&self) -> Duration {
        self.host.profile.timeout.unwrap_or(MAX_WAIT)
    }

    /// For a rank's source, which probes from its join on.
    pub(super) fn briefing(&self) -> Option<Briefing<'_>> {
        let gather = Briefing { cue: &GATHER, leader: None };
        self.runs.values().next().map_or(Some(gather), |run| run.briefing(gather)).filter(|_| self.exit.is_none())
    }

    pub(super) fn relay(&self, source: RunId, credit: Credit) -> Option<Action> {
        let in_mesh = self.host.profile.identity.place.is_some();
        let run = if in_mesh { self.runs.values().next() } else { self.runs.get(&source) }?;
        Some(Action::Unicast(run.leader, run.id, Message::CreditToRelay(credit)))
    }

    pub(super) fn deadline(&self) -> Duration {
        let next = self.runs.values().map(Run::deadline).fold(self.sweep_at.min(self.call_at), Duration::min);
        if self.exit.is_some() { Duration::MAX } else { next }
    }

    pub(super) fn hear(
        &mut self,
        now: Duration,
        lane: Option<usize>,
        from: Peer,
        id: RunId,
        message: Message,
        out: &mut Outbox,
    ) {
        let is_guest = id.session != self.host.profile.session;
        if is_guest {
            out.extend(matches!(message, Message::Probe(_)).then_some(Action::Tell(Event::OtherSession)));
            // While it has a run of its own, it must be waited for by the others in the group too.
            let is_busy = self.host.profile.identity.place.is_none() && self.runs.values().any(Run::is_gated);
            if !is_busy && !self.runs.contains_key(&id) {
                return;
            }
        }
        if let Some(crowd) = self.invitation(lane, from, id, &message) {
            self.runs.insert(id, Run::new(now, id, from, crowd, &mut self.host.rng));
            self.call_at = Duration::MAX;
            out.push_back(Action::Opened(id));
        }
        if let Message::End(end, terms) = message {
            return self.hear_end(now, lane.is_some(), from, id, (end, terms), out);
        }
        // In a mesh, every rank's probes belong to rank 0's run.
        let in_mesh = self.host.profile.identity.place.is_some();
        let Some(run) = (if in_mesh { self.runs.values_mut().next() } else { self.runs.get_mut(&id) }) else { return };
        if let (Message::Probe(probe), Some(lane)) = (&message, lane) {
            run.hear_probe(lane, id, probe, &self.host);
        }
        if id == run.id {
            let had_terms = run.terms.is_some();
            run.hear(now, lane, from, message, &mut self.host, out);
            if let Some(terms) = run.terms.as_ref().filter(|_| !had_terms && !is_guest) {
                self.invocations.run_began(terms.invocation, out);
                out.push_back(Action::Welcomed(id, Box::new(terms.clone())));
            }
        }
    }

    /// If the message opens a run, how many others may be answering it.
    fn invitation(&self, lane: Option<usize>, from: Peer, id: RunId, message: &Message) -> Option<u16> {
        if self.runs.contains_key(&id) || self.ended.contains(&id) || !self.is_accepting() {
            return None;
        }
        match (message, self.host.profile.identity.place.map(MeshPlace::rank)) {
            (_, Some(rank)) if !self.runs.is_empty() || rank == 0 && from != Peer::OWN => None,
            // The last cues of the job before may still be about.
            (Message::Cue(Cue { stage: Stage::Gather, crowd, .. }), Some(_)) => Some(*crowd),
            (Message::Reply(_) | Message::End(..), Some(_)) if lane.is_none() => Some(1),
            (Message::Probe(probe), None) => Some(probe.crowd),
            (Message::Cue(cue), None) if !matches!(cue.stage, Stage::Close(_)) => Some(cue.crowd),
            _ => None,
        }
    }

    fn is_accepting(&self) -> bool {
        let wanted = self.host.profile.invocations;
        self.exit.is_none() && self.runs.len() < MAX_RUNS && wanted.is_none_or(|wanted| self.invocations.ended < wanted)
    }

    fn hear_end(
        &mut self,
        now: Duration,
        on_group: bool,
        from: Peer,
        id: RunId,
        (end, terms): (End, Option<(Box<Terms>, Standing)>),
        out: &mut Outbox,
    ) {
        let leader = match self.runs.get_mut(&id) {
            Some(run) => {
                if let Some((terms, standing)) = terms {
                    run.terms.get_or_insert(*terms);
                    run.standing = standing;
                }
                // The terms may be on their way, and without them a receiver has no report.
                if on_group && run.terms.is_none() && self.host.profile.identity.place.is_none() {
                    return;
                }
                if run.leader == Peer::OWN { Peer::OWN } else { from }
            }
            // The goodbye is repeated only for unicast, so that one deaf peer does not make the whole group answer.
            None if !on_group && self.ended.contains(&id) => from,
            None => return,
        };
        out.push_back(Action::Unicast(leader, id, Message::Bye { member: self.host.profile.id }));
        self.end(now, id, Some(end), out);
    }

    pub(super) fn prepared(&mut self, id: RunId) {
        self.runs.entry(id).and_modify(|run| run.prepared = true);
    }

    pub(super) fn offer(&mut self, now: Duration, id: RunId, details: String, incidents: Vec<Incident>) {
        if let Some(run) = self.runs.get_mut(&id) {
            run.offer(now, details, incidents, &mut self.host.rng);
        }
    }

    pub(super) fn trial_joined(
        &mut self,
        now: Duration,
        id: RunId,
        join: Result<(Duration, Duration), String>,
        out: &mut Outbox,
    ) {
        if let Some(run) = self.runs.get_mut(&id) {
            run.trial_joined(now, join, &self.host, out);
        }
    }

    /// Ends every run with what has been counted, and tells the leaders.
    pub(super) fn leave(&mut self, now: Duration, exit: Exit, out: &mut Outbox) {
        for (id, leader) in self.runs.iter().map(|(&id, run)| (id, run.leader)).collect::<Vec<_>>() {
            let goodbye = || Action::Unicast(leader, id, Message::Bye { member: self.host.profile.id });
            // Nobody stays to repeat it.
            out.extend(std::iter::repeat_with(goodbye).take(3));
            self.end(now, id, None, out);
        }
        self.exit = Some(exit);
    }

    pub(super) fn tick(&mut self, now: Duration, listing: Listing, blast: &BlastState, out: &mut Outbox) {
        if self.exit.is_some() {
            return;
        }
        if now >= self.sweep_at {
            self.sweep(now, out);
        }
        if let Some(place) = self.host.profile.identity.place.filter(|_| now >= self.call_at) {
            self.call_at = now + CALL_GAP.mul_f64(0.5 + self.host.rng.f64() / 2.0);
            let id = RunId { session: self.host.profile.session, nonce: place.nonce };
            let call = Message::Status(self.host.introduction(now));
            out.push_back(match place.rank() {
                0 => Action::Unicast(Peer::OWN, id, call),
                // A rank that hears nothing on the group can still be heard, and is then cued by unicast.
                _ => Action::Multicast(id, call),
            });
        }
        let is_alone = self.runs.len() == 1;
        self.look_at_other_runs(now);
        for run in self.runs.values_mut() {
            if is_alone {
                run.fit_queues(now, listing, &self.host, out);
            }
            run.tick(now, listing, blast, &mut self.host, out);
        }
        if self.exit.is_none() && !self.is_accepting() && self.wanted().next().is_none() && self.runs.len() < MAX_RUNS {
            self.leave(now, Exit::Finished, out);
        }
    }

    /// Runs that do not gate this receiver share its queue too. They are told to wait for it, and are given time to.
    fn look_at_other_runs(&mut self, now: Duration) {
        if self.host.profile.identity.place.is_some() {
            return;
        }
        let gated = self.runs.values().filter(|run| run.is_gated()).count();
        let is_other = |id| !self.runs.get(&id).is_some_and(Run::is_gated);
        let last_other = self.runs.values().any(Run::is_proving).then(|| self.host.lanes.last_other_run(is_other));
        let is_crowded = last_other.flatten().is_some_and(|last| now < last + OTHER_RUN_MEMORY);
        self.runs.values_mut().for_each(|run| run.note_other_runs(now, gated > 0 && !run.is_gated(), is_crowded));
    }

    fn sweep(&mut self, now: Duration, out: &mut Outbox) {
        self.sweep_at = now + SWEEP_GAP;
        let silent = self.runs.values().filter(|run| run.is_silent(now, &self.host));
        for id in silent.map(|run| run.id).collect::<Vec<_>>() {
            self.end(now, id, None, out);
        }
        let in_mesh = self.host.profile.identity.place.is_some();
        if !in_mesh {
            let lanes = &self.host.lanes;
            lanes.forget(|stream| now >= stream.last_heard + UNANNOUNCED_LIFE && !self.runs.contains_key(&stream.run));
        }
        if self.wanted().next().is_some() || in_mesh && !self.runs.is_empty() {
            self.idle_since = now;
        }
        let timed_out = self.host.profile.timeout.is_some_and(|timeout| now >= self.idle_since + timeout);
        self.invocations.lapse(if timed_out { Duration::MAX } else { now }, out);
        if timed_out && self.is_accepting() {
            self.exit = Some(Exit::NobodyCame);
        }
    }

    fn end(&mut self, now: Duration, id: RunId, end: Option<End>, out: &mut Outbox) {
        let Some(run) = self.runs.remove(&id) else { return };
        // A leader that never answered may yet get through.
        if run.terms.is_some() || end.is_some() {
            self.ended.push_back(id);
            self.ended.drain(..self.ended.len().saturating_sub(REMEMBERED_RUNS));
        }
        if self.host.profile.identity.place.is_some() {
            self.exit = Some(end.map_or(Exit::Rank0Silent, |end| Exit::Told(end.exit_status)));
        } else if self.is_bystander_of(&run) {
            let sender = run
                .into_served(now, end, &mut self.host)
                .map(|served| served.terms.leader)
                .filter(|_| id.session == self.host.profile.session);
            out.extend([Action::Forget(id)].into_iter().chain(sender.map(Event::NotWanted).map(Action::Tell)));
        } else if let Some(served) = run.into_served(now, end, &mut self.host) {
            let next_begun = self.serving().any(|(_, terms)| terms.invocation == served.terms.invocation);
            self.invocations.run_ended(now, Box::new(served), next_begun, out);
            self.idle_since = now;
        } else {
            out.extend([Action::Forget(id), Action::Tell(Event::Unanswered)]);
        }
    }
}

impl Host {
    /// Picks the sources that a run's account covers: its leader, or in a mesh every other rank.
    fn counts_for(&self, run: RunId) -> impl Fn(RunId) -> bool + use<> {
        let place = self.profile.identity.place;
        move |source| place.map_or(source == run, |own| source.nonce != own.nonce)
    }

    /// The status of a follower that has done nothing yet.
    fn introduction(&self, now: Duration) -> Status {
        Status {
            member: self.profile.id,
            serial: 0,
            identity: Some(Box::new(self.profile.identity.clone())),
            done: 0,
            foreign: self.lanes.foreign(now),
            is_busy: false,
            queue_depth: self.lanes.queue_depth() as u32,
            progress: Some(Default::default()),
            blast: BlastState::NotBegun,
            account_bytes: None,
        }
    }
}
