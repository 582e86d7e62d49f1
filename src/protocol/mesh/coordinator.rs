//! What only rank 0 does: it decides the stages, and waits for each rank that is alive to finish them.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use fastrand::Rng;

use super::{Action, Address, Application, Cue, Outbox, Plan, RankState, Stage, rank_of};
use crate::{
    model::{Port, Standing},
    protocol::{
        SILENCE,
        collector::Collector,
        message::{Message, Total},
        repeat::Repeat,
        wire::RunId,
    },
};

const GATHER_GAP: Duration = Duration::from_millis(10);
const SWEEP_GAP: Duration = Duration::from_millis(100);
/// Ranks polled at once, few enough that their answers fit the control queue.
const POLLED: usize = 64;
/// How long the end is repeated for ranks that have not answered it.
const FAREWELL: Duration = Duration::from_secs(1);
const END_SERIAL: u32 = u32::MAX;
const IDLE: Cue = Cue { serial: END_SERIAL - 1, stage: Stage::Idle, poll: false };

/// A rank that was heard in time.
pub struct Seat {
    pub run: RunId,
    pub application: Application,
    /// It fell silent, or its account never arrived whole.
    pub gone: bool,
    pub total: Option<Total>,
    pub account: Option<Vec<u8>>,
    address: Address,
    last_heard: Duration,
    collecting: bool,
}

/// Why the job cannot be measured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Two processes claim this rank.
    Conflict {
        rank: u16,
    },
    OtherFlags {
        rank: u16,
        port: Port,
    },
    GroupInUse {
        receiver: Port,
        packets: u64,
    },
}

pub struct Coordinator {
    /// By rank.
    pub seats: Vec<Option<Seat>>,
    /// Ranks that were first heard after the others had begun.
    pub late: BTreeSet<u16>,
    pub trouble: Option<Trouble>,
    /// When the first blast was cued.
    pub began: Option<Duration>,
    plan: Plan,
    rng: Rng,
    cue: Cue,
    /// The ranks that the stage is waiting for.
    pending: BTreeSet<u16>,
    next_polled: u16,
    announce: Repeat,
    announced: bool,
    give_up_at: Duration,
    sweep_at: Duration,
    turns: VecDeque<u16>,
    /// Messages sent since every receive queue was last known to be empty.
    unflushed: u64,
    collector: Collector,
}

impl Coordinator {
    pub(super) fn new(now: Duration, plan: Plan, rng: Rng) -> Self {
        Self {
            seats: (0..plan.ranks).map(|_| None).collect(),
            late: BTreeSet::new(),
            trouble: None,
            began: None,
            rng,
            cue: Cue { serial: 0, stage: Stage::Gather, poll: false },
            pending: (0..plan.ranks).collect(),
            next_polled: 0,
            announce: Repeat::starting(now),
            announced: false,
            give_up_at: now + plan.timeout,
            sweep_at: now + SWEEP_GAP,
            turns: plan.senders.iter().copied().collect(),
            unflushed: 0,
            collector: Collector::default(),
            plan,
        }
    }

    pub fn stage(&self) -> Stage {
        self.cue.stage
    }

    pub fn waiting_for(&self) -> usize {
        self.pending.len()
    }

    /// Whether the report can be made: every rank has given its account or is gone, or there is trouble.
    pub fn is_collected(&self) -> bool {
        self.trouble.is_some() || matches!(self.cue.stage, Stage::Close { .. }) && self.pending.is_empty()
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.cue.stage, Stage::End { .. }) && self.pending.is_empty()
    }

    pub(super) fn deadline(&self) -> Duration {
        let announce_at = if self.pending.is_empty() { Duration::MAX } else { self.announce.at };
        announce_at.min(self.sweep_at).min(self.collector.deadline().unwrap_or(Duration::MAX))
    }

    pub(super) fn finish(&mut self, now: Duration, exit_code: u8) {
        self.collector = Collector::default();
        self.enter(now, Stage::End { exit_code });
        (self.cue.serial, self.give_up_at) = (END_SERIAL, now + FAREWELL);
    }

    pub(super) fn hear(&mut self, now: Duration, from: Address, run: RunId, message: &Message, out: &mut Outbox) {
        let rank = rank_of(run.nonce);
        match message {
            Message::RankState(state) => self.hear_state(now, from, run, state, out),
            Message::Part { offset, bytes, .. } if self.seat(rank).is_some_and(|seat| seat.run == run) => {
                let Some(account) = self.collector.take(rank.into(), *offset, bytes) else { return };
                self.give_up_at = now + self.collection_patience();
                if let (Some(seat), Some(_)) = (&mut self.seats[usize::from(rank)], &account) {
                    seat.account = account;
                    self.pending.remove(&rank);
                }
            }
            Message::Cue(Cue { stage: Stage::End { .. }, .. }) => {}
            Message::Cue(_) if run != self.plan.run && self.cue.stage == Stage::Gather => {
                self.trouble.get_or_insert(Trouble::Conflict { rank: 0 });
            }
            _ => {}
        }
    }

    fn hear_state(&mut self, now: Duration, from: Address, run: RunId, state: &RankState, out: &mut Outbox) {
        let rank = rank_of(run.nonce);
        if let Some(application) =
            state.application.as_deref().filter(|_| self.seat(rank).is_none_or(|seat| seat.run != run))
        {
            self.admit(now, from, run, application);
        }
        let seat = self.seats.get_mut(usize::from(rank)).and_then(Option::as_mut);
        let Some(seat) = seat.filter(|seat| seat.run == run && !seat.gone) else {
            if state.done != END_SERIAL {
                out.send(from, Message::Cue(if self.cue.serial == END_SERIAL { self.cue } else { IDLE }));
            }
            return;
        };
        (seat.last_heard, seat.total) = (now, seat.total.or(state.total));
        let port = &seat.application.identity.port;
        if state.foreign > 0 && !self.plan.share_group && self.began.is_none() {
            self.trouble.get_or_insert(Trouble::GroupInUse { receiver: port.clone(), packets: state.foreign });
        }
        let done = state.done >= self.cue.serial;
        match (self.cue.stage, state.account_bytes) {
            (Stage::Close { .. }, Some(length)) if !seat.collecting => {
                let mtu_bytes = seat.application.identity.mtu_bytes.min(self.plan.identity.mtu_bytes);
                seat.collecting = true;
                if !self.collector.start(rank.into(), length, mtu_bytes) {
                    self.give_up(rank);
                }
            }
            (Stage::Close { .. }, _) => {}
            (stage, _) if done => {
                // An answer to a cue needs no reply, which halves what a barrier costs.
                let is_answer = self.pending.remove(&rank) && stage != Stage::Gather;
                if is_answer || state.done == END_SERIAL {
                    return;
                }
            }
            _ => {}
        }
        out.send(from, Message::Cue(self.cue));
    }

    fn admit(&mut self, now: Duration, address: Address, run: RunId, application: &Application) {
        let rank = rank_of(run.nonce);
        if self.cue.stage != Stage::Gather {
            self.late.extend((rank < self.plan.ranks && self.seat(rank).is_none()).then_some(rank));
        } else if application.flags != self.plan.flags || rank >= self.plan.ranks {
            self.trouble.get_or_insert(Trouble::OtherFlags { rank, port: application.identity.port.clone() });
        } else if self.seat(rank).is_some() {
            self.trouble.get_or_insert(Trouble::Conflict { rank });
        } else {
            self.seats[usize::from(rank)] = Some(Seat {
                run,
                application: application.clone(),
                gone: false,
                total: None,
                account: None,
                address,
                last_heard: now,
                collecting: false,
            });
        }
    }

    pub(super) fn tick(&mut self, now: Duration, out: &mut Outbox) {
        if now >= self.sweep_at {
            self.sweep(now);
        }
        while self.pending.is_empty() && self.trouble.is_none() {
            let Some(stage) = self.next_stage() else { break };
            self.enter(now, stage);
        }
        if !self.pending.is_empty() && self.announce.is_due(now, &mut self.rng) {
            self.announce(now, out);
        }
        self.collector.tick(now, &mut self.rng, |pull| {
            let message = Message::Pull { offset: pull.offset, bytes: pull.bytes, standing: Standing::Gated };
            self.seats[pull.member].iter().for_each(|seat| out.send(seat.address, message.clone()));
        });
    }

    fn sweep(&mut self, now: Duration) {
        self.sweep_at = now + SWEEP_GAP;
        let is_silent = |seat: &Seat| seat.address != Address::Own && now >= seat.last_heard + SILENCE;
        let silent = self.present().filter(|(_, seat)| seat.account.is_none() && is_silent(seat));
        let silent: Vec<_> = silent.map(|(rank, _)| rank).collect();
        silent.iter().for_each(|&rank| self.give_up(rank));
        match self.cue.stage {
            Stage::Close { .. } if now >= self.give_up_at => {
                std::mem::take(&mut self.pending).into_iter().for_each(|rank| self.give_up(rank));
            }
            Stage::Gather | Stage::Prove { .. } | Stage::End { .. } if now >= self.give_up_at => self.pending.clear(),
            // The others would wait for a dead sender's proof.
            Stage::Prove { .. } if silent.iter().any(|&rank| self.plan.sends(rank)) => self.enter(now, self.proof()),
            _ => {}
        }
    }

    fn give_up(&mut self, rank: u16) {
        self.seats[usize::from(rank)].iter_mut().for_each(|seat| seat.gone = true);
        self.pending.remove(&rank);
        self.collector.abandon(rank.into());
    }

    fn next_stage(&mut self) -> Option<Stage> {
        match self.cue.stage {
            Stage::Gather => return Some(self.proof()),
            Stage::Prove { .. } => return Some(Stage::Flush),
            Stage::Flush => self.unflushed = 0,
            Stage::Send { .. } => self.unflushed = self.unflushed.saturating_add(self.plan.count),
            Stage::Close { .. } | Stage::Idle | Stage::End { .. } => return None,
        }
        let Some(&rank) = self.turns.front() else {
            let senders = self.present().filter(|(_, seat)| seat.total.is_some()).count() as u16;
            return Some(Stage::Close { senders });
        };
        // So that a slow receiver does not lose one sender's messages for those of the sender before.
        let shallowest = self.present().map(|(_, seat)| u64::from(seat.application.queue_depth)).min();
        if self.unflushed > 0 && self.unflushed + self.plan.count > shallowest.unwrap_or(0) * 3 / 4 {
            return Some(Stage::Flush);
        }
        self.turns.drain(..if self.plan.all_at_once { self.turns.len() } else { 1 });
        Some(Stage::Send { rank: (!self.plan.all_at_once).then_some(rank) })
    }

    fn proof(&self) -> Stage {
        Stage::Prove { senders: self.present().filter(|&(rank, _)| self.plan.sends(rank)).count() as u16 }
    }

    fn enter(&mut self, now: Duration, stage: Stage) {
        let takes_part = |&rank: &u16| match stage {
            Stage::Send { rank: turn } => turn.map_or(self.plan.sends(rank), |turn| turn == rank),
            _ => true,
        };
        self.pending = self.present().map(|(rank, _)| rank).filter(takes_part).collect();
        self.cue = Cue { serial: self.cue.serial.saturating_add(1), stage, poll: false };
        self.announce = Repeat::starting(now).no_faster_than(self.plan.answer_spread() * 3);
        self.announced = false;
        self.give_up_at = now + self.collection_patience();
        match stage {
            Stage::Prove { .. } => self.give_up_at = now + self.plan.timeout,
            Stage::Send { .. } => drop(self.began.get_or_insert(now)),
            _ => {}
        }
    }

    fn announce(&mut self, now: Duration, out: &mut Outbox) {
        let to_one = matches!(self.cue.stage, Stage::Send { rank: Some(_) });
        let first = !std::mem::replace(&mut self.announced, true);
        if !to_one {
            out.actions.push_back(Action::Multicast(Message::Cue(self.cue)));
        }
        if self.cue.stage == Stage::Gather {
            self.announce = Repeat::starting(now + GATHER_GAP);
        } else if to_one || !first {
            let in_turn = self.pending.range(self.next_polled..).chain(self.pending.range(..self.next_polled));
            let seats = in_turn.filter_map(|&rank| Some((rank, self.seats[usize::from(rank)].as_ref()?)));
            let ending = self.cue.serial == END_SERIAL;
            for (rank, seat) in seats.filter(|(_, seat)| ending || !seat.collecting).take(POLLED) {
                out.send(seat.address, Message::Cue(Cue { poll: true, ..self.cue }));
                self.next_polled = rank + 1;
            }
        }
    }

    fn seat(&self, rank: u16) -> Option<&Seat> {
        self.seats.get(usize::from(rank))?.as_ref()
    }

    fn present(&self) -> impl Iterator<Item = (u16, &Seat)> {
        (0..).zip(&self.seats).filter_map(|(rank, seat)| Some((rank, seat.as_ref().filter(|seat| !seat.gone)?)))
    }

    fn collection_patience(&self) -> Duration {
        self.plan.timeout.max(SILENCE) + self.plan.quiet_time
    }
}
