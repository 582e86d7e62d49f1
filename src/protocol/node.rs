//! One process's share of a run: `send` and `settle` lead and are the source, `recv` follows, and a rank of a mesh
//! follows, may be a source, and leads too if it is rank 0.
//!
//! The endpoint feeds a [`Node`] what it hears, calls [`Node::tick`], carries out [`Node::next_action`], and sleeps
//! until [`Node::deadline`]. Data never passes through here: the receive loops count it in the shared tallies.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use super::{
    action::{Action, Outbox},
    credit::SharedWindow,
    follower::{Exit, Follower},
    leader::{Leader, trials::Trials},
    message::{BlastState, Credit, Foreign, Message, Terms, Totals, Work},
    source::Source,
    wire::{Control, RunId},
};
use crate::model::{Incident, IncidentKind, Listing, Peer};

const MAX_INCIDENTS: usize = 256;

pub struct Node {
    pub leader: Option<Leader>,
    pub follower: Option<Follower>,
    source: Option<Source>,
    listing: Listing,
    incidents: VecDeque<Incident>,
    rng: Rng,
    out: Outbox,
}

impl Node {
    pub fn new(leader: Option<Leader>, follower: Option<Follower>, source: Option<Source>, rng: Rng) -> Self {
        let (listing, incidents, out) = Default::default();
        Self { leader, follower, source, listing, incidents, rng, out }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.out.pop_front()
    }

    pub fn deadline(&self) -> Duration {
        let leader = self.leader.as_ref().map(Leader::deadline);
        let others = [self.follower.as_ref().map(Follower::deadline), self.source.as_ref().map(Source::deadline)];
        others.into_iter().flatten().fold(leader.unwrap_or(Duration::MAX), Duration::min)
    }

    /// `lane` is the receiving QP that heard the packet on the group, or `None` for unicast.
    pub fn hear(&mut self, now: Duration, lane: Option<usize>, source: Peer, control: Control) {
        let from = Peer { qpn: control.reply_to, ..source };
        if let Message::Credit(credit) = control.message {
            let source = self.source.as_ref().filter(|source| source.run.nonce == credit.source);
            return source.into_iter().for_each(|source| source.window.lock().take(credit));
        }
        let mut peer_age = if let Message::Probe(probe) = control.message { Some(probe.age) } else { None };
        if let Some(leader) = &mut self.leader {
            let known = leader.roster.members().len();
            leader.hear(now, from, control.run, &control.message, &mut self.out);
            // Others are often started together with a new follower.
            peer_age = peer_age.or((leader.roster.members().len() > known).then_some(Duration::ZERO));
        }
        if let Some((source, age)) = self.source.as_mut().zip(peer_age) {
            source.prober.peer_joined(now, now.saturating_sub(age));
        }
        if let Some(follower) = &mut self.follower {
            follower.hear(now, lane, from, control.run, control.message, &mut self.out);
        }
    }

    /// Whether this process sends probes, and must stop if another program is in the group.
    pub fn must_keep_watch(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.probing && !source.shares_group)
    }

    /// What this very process has heard of other programs. A follower's tallies are looked at without this call.
    pub fn hear_others(&mut self, now: Duration, foreign: Foreign) {
        self.source.iter_mut().for_each(|source| source.muted_until = now + foreign.in_doubt_for);
        self.leader.iter_mut().for_each(|leader| leader.hold_start(now, foreign.in_doubt_for));
        match (&mut self.leader, &mut self.follower) {
            _ if !foreign.forbids_start() => {}
            (Some(leader), _) => leader.hear_feed(now, foreign.packets),
            (None, Some(follower)) if follower.exit.is_none() => {
                follower.leave(now, Exit::GroupInUse(foreign.packets), &mut self.out)
            }
            (None, _) => {}
        }
    }

    pub fn tick(&mut self, now: Duration) {
        if let Some(follower) = self.follower.as_ref().filter(|_| self.must_keep_watch()) {
            self.hear_others(now, follower.foreign(now));
        }
        loop {
            if let Some(leader) = &mut self.leader {
                leader.tick(now, self.listing, &mut self.out);
            }
            if let Some(source) = &mut self.source {
                let briefing = match (&self.follower, &mut self.leader) {
                    (Some(follower), _) => follower.briefing(),
                    (None, Some(leader)) => {
                        leader.update_window(&source.window);
                        leader.briefing()
                    }
                    (None, None) => None,
                };
                source.follow(now, briefing, &mut self.rng, &mut self.out);
            }
            if let Some(follower) = &mut self.follower {
                let blast = self.source.as_ref().map_or(&BlastState::NotBegun, |source| &source.blast);
                follower.tick(now, self.listing, blast, &mut self.out);
            }
            // Rank 0's two halves talk without the fabric.
            let is_own = |action: &Action| matches!(action, Action::Unicast(Peer::OWN, ..));
            let own = self.out.iter().position(is_own).and_then(|index| self.out.remove(index));
            let Some(Action::Unicast(_, run, message)) = own else { return };
            self.hear(now, None, Peer::OWN, Control { run, reply_to: Peer::OWN.qpn, message });
        }
    }

    pub fn trials(&mut self) -> Option<&mut Trials> {
        self.leader.as_mut()?.trials()
    }

    /// Set in a source.
    pub fn window(&self) -> Option<&SharedWindow> {
        self.source.as_ref().map(|source| &source.window)
    }

    /// A receive loop has answered a question that came through the leader.
    pub fn relay(&mut self, source: RunId, credit: Credit) {
        self.out.extend(self.follower.as_ref().and_then(|follower| follower.relay(source, credit)));
    }

    pub fn set_listing(&mut self, listing: Listing) {
        self.listing = listing;
    }

    /// The data queues have drained.
    pub fn blast_ended(&mut self, now: Duration, totals: Totals) {
        if let (Some(leader), None) = (&mut self.leader, &self.follower) {
            leader.blast_ended(now, totals.clone());
        }
        if let Some(source) = &mut self.source {
            source.blast = BlastState::Ended(totals);
        }
    }

    /// The host is ready to measure the run.
    pub fn prepared(&mut self, run: RunId) {
        if let Some(follower) = &mut self.follower {
            follower.prepared(run);
        }
    }

    pub fn offer(&mut self, now: Duration, run: RunId, details: String) {
        if let Some(follower) = &mut self.follower {
            follower.offer(now, run, details, self.incidents.iter().copied().collect());
        }
    }

    /// When a trial's join was asked for and answered, or why it was refused.
    pub fn trial_joined(&mut self, now: Duration, run: RunId, join: Result<(Duration, Duration), String>) {
        match (&mut self.leader, &mut self.follower) {
            (Some(leader), _) => leader.trials().into_iter().for_each(|trials| trials.joined(now, join.clone())),
            (None, Some(follower)) => follower.trial_joined(now, run, join, &mut self.out),
            (None, None) => {}
        }
    }

    /// Ends this process's part early. A leader still collects what was measured, briefly.
    pub fn stop(&mut self, now: Duration) {
        match (&mut self.leader, &mut self.follower) {
            (Some(leader), _) => leader.stop(now),
            (None, Some(follower)) => follower.leave(now, Exit::Finished, &mut self.out),
            (None, None) => {}
        }
    }

    pub fn incidents(&self) -> impl Iterator<Item = Incident> {
        self.incidents.iter().copied()
    }

    /// Notes an outage, and says how long to try to join again; `None` if this process does not outlive it.
    ///
    /// `--keep` and timed runs outlive any outage that ends in time. A counted run, and a wait for a sender, outlive
    /// only a reset of the membership. Trials outlive nothing, since they would time the outage.
    pub fn outage_began(&mut self, now: Duration, kind: IncidentKind) -> Option<Duration> {
        self.incidents.push_back(Incident { kind, start: now, length: None });
        self.incidents.drain(..self.incidents.len().saturating_sub(MAX_INCIDENTS));
        let is_reset = kind == IncidentKind::MembershipReset;
        let outlives = |terms: &&Terms| terms.parameters.duration_us.is_some() || is_reset;
        match (&self.leader, &self.follower) {
            (Some(leader), _) => {
                let terms =
                    Some(&leader.plan.terms).filter(|terms| terms.work == Work::Blasts && leader.is_measuring());
                terms.filter(outlives).map(|terms| terms.max_silence)
            }
            (None, Some(follower)) if follower.is_standing() => Some(super::MAX_WAIT),
            (None, Some(follower)) => {
                let runs = follower.serving().map(|(_, terms)| terms);
                runs.filter(outlives).map(|terms| terms.max_silence).max().or(is_reset.then(|| follower.timeout()))
            }
            (None, None) => None,
        }
    }

    pub fn outage_ended(&mut self, now: Duration) {
        if let Some(incident) = self.incidents.back_mut() {
            incident.length = Some(now - incident.start);
        }
        if let Some(leader) = &mut self.leader {
            leader.rejoined(now);
        }
    }
}
