//! The part of a process that probes and blasts, as the leader's cues tell it.

use std::time::Duration;

use fastrand::Rng;

use super::{
    ANSWER_SLOT,
    action::{Action, Outbox},
    credit::SharedWindow,
    message::{Ask, BlastState, Credit, Cue, MeshPlace, Message, Probe, Stage, Terms, Turn},
    prober::Prober,
    wire::RunId,
};
use crate::model::Peer;

/// How long a blast waits for credits before it asks through the leader, for each source that may do the same.
pub const CREDIT_WAIT: Duration = Duration::from_millis(1);
/// Receivers asked at once, few enough that their answers fit the leader's control queue.
const ASKED: usize = 64;

/// What a source is told by its leader.
#[derive(Clone, Copy)]
pub(super) struct Briefing<'a> {
    pub cue: &'a Cue,
    /// The leader's address, run and terms; `None` until it has admitted this process.
    pub leader: Option<(Peer, RunId, &'a Terms)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SourceRole {
    pub qps: u16,
    /// `None` for the only source of a run.
    pub mesh_sources: Option<usize>,
    pub max_ready: Option<Duration>,
    pub shares_group: bool,
}

pub struct Source {
    pub(super) blast: BlastState,
    pub(super) window: SharedWindow,
    pub(super) run: RunId,
    pub(super) prober: Prober,
    pub(super) probing: bool,
    pub(super) shares_group: bool,
    pub(super) muted_until: Duration,
    in_mesh: bool,
    /// When the join event of each stream's group came.
    joined_at: Vec<Duration>,
    serial: u32,
    /// While the blast waits for credits.
    held_up: Option<HeldUp>,
}

#[derive(Clone, Copy)]
struct HeldUp {
    since: Duration,
    ask_at: Duration,
}

impl Source {
    /// `joined_at` has a time for each group.
    pub fn new(now: Duration, run: RunId, joined_at: &[Duration], role: SourceRole) -> Self {
        let SourceRole { qps, mesh_sources, max_ready, shares_group } = role;
        let joined_at: Vec<_> = joined_at.iter().flat_map(|&at| std::iter::repeat_n(at, qps.into())).collect();
        let prober = match mesh_sources {
            Some(sources) => Prober::in_mesh(now, sources, joined_at.len()),
            None => Prober::new(now, joined_at.len()),
        };
        let (prober, in_mesh, (blast, window, held_up)) =
            (prober.for_gate(max_ready), mesh_sources.is_some(), Default::default());
        Self {
            blast,
            window,
            run,
            prober,
            probing: true,
            shares_group,
            muted_until: now,
            in_mesh,
            joined_at,
            serial: 0,
            held_up,
        }
    }

    pub(super) fn deadline(&self) -> Duration {
        let ask_at = self.held_up.map_or(Duration::MAX, |held_up| held_up.ask_at);
        if self.probing { self.prober.at.max(self.muted_until) } else { ask_at }
    }

    /// Without a briefing it sends nothing.
    pub(super) fn follow(&mut self, now: Duration, briefing: Option<Briefing>, rng: &mut Rng, out: &mut Outbox) {
        let stage = briefing.map(|briefing| &briefing.cue.stage);
        let turn = match stage {
            Some(Stage::Send(turn)) if turn.ranks.contains(&MeshPlace::rank_of(self.run.nonce)) => Some(turn),
            _ => None,
        };
        if self.blast == BlastState::Running && turn.is_none() {
            out.push_back(Action::StopBlast);
        }
        self.probing = matches!(stage, Some(Stage::Gather | Stage::Prove { .. }));
        let held_up = self.held_up.take();
        let Some(Briefing { cue, leader }) = briefing else { return };
        match (turn, &self.blast, leader) {
            (Some(turn), BlastState::NotBegun, _) => self.start(turn, cue.crowd, out),
            (Some(turn), BlastState::Running, Some(leader)) => {
                self.held_up = self.chase(now, turn, leader, held_up, rng, out)
            }
            _ => {}
        }
        let sources = if let Stage::Prove { sources } = cue.stage { Some(sources) } else { None };
        if std::mem::replace(&mut self.serial, cue.serial) != cue.serial {
            let others = sources.unwrap_or_default().saturating_sub(1);
            self.prober.hurry(now + (ANSWER_SLOT * others.into()).mul_f64(rng.f64()));
        }
        if self.probing
            && now >= self.muted_until
            && let Some((stream, age, previous_age)) = self.prober.due(now, |stream| self.joined_at[stream])
        {
            let proof = sources.map(|_| cue.serial);
            let probe = Probe { proof, stream: stream as u16, age, previous_age, crowd: cue.crowd };
            out.push_back(Action::Probe(self.run, probe));
        }
    }

    fn start(&mut self, turn: &Turn, crowd: u16, out: &mut Outbox) {
        self.blast = BlastState::Running;
        if turn.credits {
            // A rank's own messages come back to its queue too. The leader releases the ranks that are missing.
            (0..crowd).filter(|_| self.in_mesh).for_each(|rank| self.window.lock().wait_for(rank.into()));
            out.push_back(Action::Multicast(self.run, Message::Ask(self.ask(turn))));
        }
        let (receivers, window) =
            (crowd.saturating_sub(self.in_mesh.into()).into(), turn.credits.then(|| self.window.clone()));
        out.push_back(Action::StartBlast { run: self.run, receivers, window });
    }

    /// Asks for credits that are overdue. Returns the new `held_up`.
    fn chase(
        &self,
        now: Duration,
        turn: &Turn,
        (leader, run, terms): (Peer, RunId, &Terms),
        held_up: Option<HeldUp>,
        rng: &mut Rng,
        out: &mut Outbox,
    ) -> Option<HeldUp> {
        let (since, wait) = (self.window.lock().waiting_since?, CREDIT_WAIT * turn.sources.into());
        let held_up =
            held_up.filter(|held_up| held_up.since == since).unwrap_or(HeldUp { since, ask_at: since + wait });
        if now < held_up.ask_at {
            return Some(held_up);
        }
        let mut receivers = self.window.lock().holding_up();
        // Their heartbeats may still come, in which case the leader would never release them.
        if now >= since + terms.max_silence {
            receivers.drain(..).for_each(|id| self.window.lock().take(Credit::unlimited(self.run.nonce, id)));
        }
        rng.shuffle(&mut receivers);
        receivers.truncate(ASKED);
        if !receivers.is_empty() {
            out.push_back(Action::Unicast(leader, run, Message::HeldUp(self.ask(turn), receivers)));
        }
        Some(HeldUp { since, ask_at: now + wait.max((now - since) / 16) })
    }

    fn ask(&self, turn: &Turn) -> Ask {
        let window = self.window.lock();
        Ask { source: self.run.nonce, credit_qpn: window.credit_qpn, sent: window.sent, sources: turn.sources }
    }
}
