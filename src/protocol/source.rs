//! The part of a process that probes and blasts, as the leader's cues tell it.

use std::time::Duration;

use fastrand::Rng;

use super::{
    ANSWER_SLOT,
    action::{Action, Outbox},
    message::{BlastState, Cue, MeshPlace, Probe, Stage},
    prober::Prober,
    wire::RunId,
};

pub struct Source {
    pub(super) blast: BlastState,
    run: RunId,
    in_mesh: bool,
    /// When the join event of each stream's group came.
    joined_at: Vec<Duration>,
    prober: Prober,
    probing: bool,
    serial: u32,
}

impl Source {
    /// `joined_at` has a time for each group. `mesh_sources` is `None` for the only source of a run.
    pub fn new(now: Duration, run: RunId, qps: u16, joined_at: &[Duration], mesh_sources: Option<usize>) -> Self {
        let joined_at: Vec<_> = joined_at.iter().flat_map(|&at| std::iter::repeat_n(at, qps.into())).collect();
        let prober = match mesh_sources {
            Some(sources) => Prober::in_mesh(now, sources, joined_at.len()),
            None => Prober::new(now, joined_at.len()),
        };
        let in_mesh = mesh_sources.is_some();
        Self { blast: BlastState::NotBegun, run, in_mesh, joined_at, prober, probing: true, serial: 0 }
    }

    pub(super) fn deadline(&self) -> Duration {
        if self.probing { self.prober.at } else { Duration::MAX }
    }

    /// Without a cue it sends nothing.
    pub(super) fn follow(&mut self, now: Duration, cue: Option<&Cue>, rng: &mut Rng, out: &mut Outbox) {
        let stage = cue.map(|cue| &cue.stage);
        let is_own_turn = |rank: &Option<u16>| rank.is_none_or(|rank| rank == MeshPlace::rank_of(self.run.nonce));
        let sending = matches!(stage, Some(Stage::Send { rank }) if is_own_turn(rank));
        if self.blast == BlastState::Running && !sending {
            out.push_back(Action::StopBlast);
        }
        self.probing = matches!(stage, Some(Stage::Gather | Stage::Prove { .. }));
        let Some(cue) = cue else { return };
        if sending && self.blast == BlastState::NotBegun {
            self.blast = BlastState::Running;
            let receivers = usize::from(cue.crowd).saturating_sub(self.in_mesh.into());
            out.push_back(Action::StartBlast { run: self.run, receivers });
        }
        let sources = if let Stage::Prove { sources } = cue.stage { Some(sources) } else { None };
        if std::mem::replace(&mut self.serial, cue.serial) != cue.serial {
            let others = sources.unwrap_or_default().saturating_sub(1);
            self.prober.hurry(now + (ANSWER_SLOT * others.into()).mul_f64(rng.f64()));
        }
        if self.probing
            && let Some((stream, age, previous_age)) = self.prober.due(now, |stream| self.joined_at[stream])
        {
            let proof = sources.map(|_| cue.serial);
            let probe = Probe { proof, stream: stream as u16, age, previous_age, crowd: cue.crowd };
            out.push_back(Action::Probe(self.run, probe));
        }
    }
}
