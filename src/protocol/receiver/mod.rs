//! The receiver's side of any number of runs at once.
//!
//! The driver feeds it messages, calls [`Receiver::tick`], carries out [`Receiver::next_action`], and sleeps until
//! [`Receiver::deadline`]. Data never passes through here: the receive loops count it in the shared tallies.

mod lanes;
mod run;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
pub use lanes::{Lanes, SharedTally};
use run::Run;
pub use run::{Frozen, Outcome};

use super::{
    account::Account,
    message::{End, Identity, Message, Progress, ReceiverId, Terms},
    wire::{Control, RunId, Session},
};
use crate::model::Peer;

/// Runs served at once.
const MAX_RUNS: usize = 2048;
/// Ended runs whose stragglers are still recognised.
const REMEMBERED_RUNS: usize = 256;
const SWEEP_GAP: Duration = Duration::from_millis(200);
/// Data of a run whose probes never came is forgotten after this long.
const UNANNOUNCED_LIFE: Duration = Duration::from_secs(60);

pub struct Profile {
    pub id: ReceiverId,
    pub session: Session,
    pub identity: Identity,
    /// How long after the totals, or the last new message, an incomplete account closes.
    pub quiet_time: Duration,
    /// When each group's join event came.
    pub joined_at: Vec<Duration>,
}

#[derive(Debug)]
pub enum Action {
    Unicast(Peer, RunId, Message),
    /// A run's first probe was heard.
    Opened(RunId),
    /// The terms arrived. Proof is confirmed only after [`Receiver::prepared`].
    Welcomed(RunId, Peer, Box<Terms>),
    /// The counts are final. Complete the account and pass it to [`Receiver::offer`].
    Frozen(RunId, Frozen),
    Ended(RunId, Box<Outcome>),
    /// A sender was heard, but it never answered.
    Unanswered(RunId),
    OtherSession,
}

pub struct Receiver {
    profile: Profile,
    lanes: Lanes,
    rng: Rng,
    runs: BTreeMap<RunId, Run>,
    ended: VecDeque<RunId>,
    accepting: bool,
    sweep_at: Duration,
    /// No run has anything to do before this.
    runs_due_at: Duration,
    actions: VecDeque<Action>,
}

impl Receiver {
    pub fn new(profile: Profile, lanes: Lanes, rng: Rng) -> Self {
        Self {
            profile,
            lanes,
            rng,
            runs: BTreeMap::new(),
            ended: VecDeque::new(),
            accepting: true,
            sweep_at: Duration::ZERO,
            runs_due_at: Duration::MAX,
            actions: VecDeque::new(),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Duration {
        self.runs_due_at.min(self.sweep_at)
    }

    #[cfg(test)]
    pub fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    /// The runs whose senders have answered.
    pub fn serving(&self) -> impl Iterator<Item = (RunId, &Terms)> {
        self.runs.iter().filter_map(|(&id, run)| Some((id, run.terms()?)))
    }

    pub fn progress(&self, now: Duration, id: RunId) -> Option<Progress> {
        self.runs.get(&id).map(|run| self.lanes.survey(now, id, run.streams(), None).progress)
    }

    pub fn first_arrival(&self, id: RunId) -> Option<Duration> {
        self.lanes.survey(Duration::ZERO, id, self.runs.get(&id)?.streams(), None).first_arrival
    }

    pub fn stop_accepting(&mut self) {
        self.accepting = false;
    }

    /// `lane` is the receiving QP that heard the packet on the group, or `None` for unicast.
    pub fn hear(&mut self, now: Duration, lane: Option<usize>, source: Peer, control: Control) {
        let (id, from) = (control.run, Peer { qpn: control.reply_to, ..source });
        if let Message::Probe(probe) = control.message {
            if id.session != self.profile.session {
                return self.actions.push_back(Action::OtherSession);
            }
            let room = self.accepting && self.runs.len() < MAX_RUNS;
            if room && !self.runs.contains_key(&id) && !self.ended.contains(&id) {
                self.runs.insert(id, Run::new(now, id, from, probe, &mut self.rng));
                self.actions.push_back(Action::Opened(id));
            }
        }
        if let Message::End(end, terms) = control.message {
            match self.runs.get_mut(&id) {
                Some(run) if terms.is_some() => drop(run.accept(terms)),
                // The terms may be on their way, and without them there is no report.
                Some(run) if lane.is_some() && run.terms().is_none() => return,
                _ => {}
            }
            // The goodbye is repeated only for unicast, so that one deaf peer does not make the whole group answer.
            if self.runs.contains_key(&id) || lane.is_none() && self.ended.contains(&id) {
                self.actions.push_back(Action::Unicast(from, id, Message::Bye { receiver: self.profile.id }));
            }
            return self.end(now, id, Some(end));
        }
        self.with_run(id, |run, context| run.hear(now, lane, from, control.message, context));
    }

    pub fn prepared(&mut self, now: Duration, id: RunId) {
        self.with_run(id, |run, context| run.prepared(now, context));
    }

    pub fn offer(&mut self, now: Duration, id: RunId, account: Account) {
        self.with_run(id, |run, context| run.offer(now, account, context));
    }

    /// Ends every run with what has been counted, and tells the senders.
    pub fn leave(&mut self, now: Duration) {
        self.accepting = false;
        for (id, sender) in self.runs.iter().map(|(&id, run)| (id, run.sender())).collect::<Vec<_>>() {
            let goodbye = || Action::Unicast(sender, id, Message::Bye { receiver: self.profile.id });
            // Nobody stays to repeat it.
            self.actions.extend(std::iter::repeat_with(goodbye).take(3));
            self.end(now, id, None);
        }
    }

    pub fn tick(&mut self, now: Duration) {
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_GAP;
            let is_silent = |(&id, run): (&RunId, &Run)| run.is_silent(now, &self.lanes).then_some(id);
            for id in self.runs.iter().filter_map(is_silent).collect::<Vec<_>>() {
                self.end(now, id, None);
            }
            self.lanes
                .forget(|stream| now >= stream.last_heard + UNANNOUNCED_LIFE && !self.runs.contains_key(&stream.run));
        }
        if now >= self.runs_due_at {
            let Self { profile, lanes, rng, actions, .. } = self;
            let mut context = run::Context { profile, lanes, rng, actions };
            self.runs.values_mut().for_each(|run| run.tick(now, &mut context));
            self.runs_due_at = self.runs.values().map(Run::deadline).min().unwrap_or(Duration::MAX);
        }
    }

    fn with_run(&mut self, id: RunId, act: impl FnOnce(&mut Run, &mut run::Context)) {
        let Self { profile, lanes, rng, actions, .. } = self;
        if let Some(run) = self.runs.get_mut(&id) {
            act(run, &mut run::Context { profile, lanes, rng, actions });
            self.runs_due_at = self.runs_due_at.min(run.deadline());
        }
    }

    fn end(&mut self, now: Duration, id: RunId, end: Option<End>) {
        let Some(run) = self.runs.remove(&id) else { return };
        let outcome = run.into_outcome(now, end, &self.profile, &mut self.lanes);
        // A sender that never answered may yet get through.
        if outcome.is_some() || end.is_some() {
            if self.ended.len() == REMEMBERED_RUNS {
                self.ended.pop_front();
            }
            self.ended.push_back(id);
        }
        self.actions.push_back(outcome.map_or(Action::Unanswered(id), |outcome| Action::Ended(id, outcome.into())));
    }
}
