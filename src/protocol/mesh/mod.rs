//! `mesh`: rank 0 cues every rank through the same stages, and collects their accounts.
//!
//! A rank talks only to rank 0, so its control traffic does not depend on how many others it hears. The driver feeds
//! a [`Node`] messages, calls [`Node::tick`], carries out [`Node::next_action`], and sleeps until [`Node::deadline`].

mod coordinator;
mod member;

use std::{collections::VecDeque, time::Duration};

pub use coordinator::{Coordinator, Seat, Trouble};
use fastrand::Rng;
pub use member::Ending;
use member::Member;
use serde::{Deserialize, Serialize};

use super::{
    account::StreamAccount,
    message::{Identity, Message, Probe, Total},
    receiver::Lanes,
    wire::{Control, RunId, Session},
};
use crate::model::Peer;

/// Their accounts together, a record for each pair, stay within what the collector takes.
pub const MAX_RANKS: u16 = 2048;
/// Past this many pairs, a rank gives the details of only a few faulty ones.
pub const DETAILED_PAIRS: usize = 4096;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Each sender's share of the time between probes, which holds every receiver to 4,000 probes a second.
const PROBE_SLOT: Duration = Duration::from_micros(250);
/// The time that each rank gets for an answer to a cue, so that rank 0's queue is not swamped.
const ANSWER_SLOT: Duration = Duration::from_micros(10);

#[derive(Clone, Debug)]
pub struct Plan {
    pub run: RunId,
    pub rank: u16,
    pub ranks: u16,
    /// In order, and each once.
    pub senders: Vec<u16>,
    pub all_at_once: bool,
    /// From each sender.
    pub count: u64,
    /// A hash of the flags that all ranks must share.
    pub flags: u64,
    pub identity: Identity,
    pub joined_at: Duration,
    pub timeout: Duration,
    pub quiet_time: Duration,
    pub share_group: bool,
}

impl Plan {
    /// Also how closely join-to-ready is known.
    pub fn probe_gap(&self) -> Duration {
        PROBE_SLOT * (self.senders.len() as u32).max(2)
    }

    pub fn sends(&self, rank: u16) -> bool {
        self.senders.binary_search(&rank).is_ok()
    }

    fn answer_spread(&self) -> Duration {
        ANSWER_SLOT * u32::from(self.ranks)
    }
}

/// The rank is part of the nonce, so that no two ranks of a job can draw the same.
pub fn run_id(session: Session, rank: u16, rng: &mut Rng) -> RunId {
    RunId { session, nonce: rng.u32(..) / u32::from(MAX_RANKS) * u32::from(MAX_RANKS) + u32::from(rank) }
}

pub fn rank_of(nonce: u32) -> u16 {
    (nonce % u32::from(MAX_RANKS)) as u16
}

/// Rank 0 to the group, or to one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cue {
    /// Rises with each stage.
    pub serial: u32,
    pub stage: Stage,
    /// Rank 0 is still waiting to hear that the stage is done.
    pub poll: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Senders probe, and every rank reports to rank 0.
    Gather,
    /// Senders probe at the data's size, until every rank has heard this many of them.
    Prove {
        senders: u16,
    },
    /// Done when a rank has emptied its receive queue.
    Flush,
    /// This rank blasts, or with `None` every sender.
    Send {
        rank: Option<u16>,
    },
    /// This many senders have finished; each rank freezes its account.
    Close {
        senders: u16,
    },
    /// For a rank that came too late, or was given up: it only waits for the end.
    Idle,
    End {
        exit_code: u8,
    },
}

/// A rank to rank 0: when it has done a stage, and as a heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankState {
    /// Sent until rank 0 has answered.
    pub application: Option<Box<Application>>,
    /// The serial of the latest stage that is done.
    pub done: u32,
    /// Packets of other programs, if any were heard lately.
    pub foreign: u64,
    pub total: Option<Total>,
    pub account_bytes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Application {
    pub identity: Identity,
    pub flags: u64,
    pub queue_depth: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankAccount {
    /// By the sender's nonce. A sender of which nothing was heard has no entry.
    pub streams: Vec<(u32, StreamAccount)>,
    pub queue_depth: u32,
    /// JSON, whose shape belongs to the report.
    pub details: String,
}

#[derive(Debug)]
pub enum Action {
    /// From the data QP, padded to the data's size if it is a proof.
    Probe(Probe),
    Multicast(Message),
    Unicast(Peer, Message),
    /// The probing is over, and data may come.
    Begin,
    /// Send the messages, and then call [`Node::sent`].
    Blast,
    /// The counts are final. Pass the details to [`Node::offer`].
    Frozen,
}

/// Rank 0's two halves talk without the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Address {
    Remote(Peer),
    Own,
}

#[derive(Default)]
struct Outbox {
    actions: VecDeque<Action>,
    own: VecDeque<Message>,
}

impl Outbox {
    fn send(&mut self, to: Address, message: Message) {
        match to {
            Address::Remote(peer) => self.actions.push_back(Action::Unicast(peer, message)),
            Address::Own => self.own.push_back(message),
        }
    }
}

/// One process: a member, and on rank 0 the coordinator too.
pub struct Node {
    pub plan: Plan,
    member: Member,
    coordinator: Option<Coordinator>,
    outbox: Outbox,
}

impl Node {
    pub fn new(now: Duration, plan: Plan, lanes: Lanes, mut rng: Rng) -> Self {
        let coordinator = (plan.rank == 0).then(|| Coordinator::new(now, plan.clone(), rng.fork()));
        Self { member: Member::new(now, plan.clone(), lanes, rng), coordinator, outbox: Outbox::default(), plan }
    }

    pub fn coordinator(&self) -> Option<&Coordinator> {
        self.coordinator.as_ref()
    }

    /// Set once this process may exit.
    pub fn ending(&self) -> Option<Ending> {
        self.member.ending.filter(|_| self.coordinator.as_ref().is_none_or(Coordinator::is_done))
    }

    pub fn stage(&self) -> Stage {
        self.coordinator.as_ref().map_or(self.member.cue.stage, Coordinator::stage)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.outbox.actions.pop_front()
    }

    pub fn deadline(&self) -> Duration {
        self.member.deadline().min(self.coordinator.as_ref().map_or(Duration::MAX, Coordinator::deadline))
    }

    pub fn hear(&mut self, now: Duration, on_group: bool, source: Peer, control: Control) {
        if control.run.session == self.plan.run.session {
            let from = Address::Remote(Peer { qpn: control.reply_to, ..source });
            self.deliver(now, on_group, from, control.run, control.message);
        }
    }

    fn deliver(&mut self, now: Duration, on_group: bool, from: Address, run: RunId, message: Message) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.hear(now, from, run, &message, &mut self.outbox);
        }
        self.member.hear(now, on_group, from, run, message, &mut self.outbox);
    }

    pub fn tick(&mut self, now: Duration) {
        loop {
            self.member.tick(now, &mut self.outbox);
            if let Some(coordinator) = &mut self.coordinator {
                coordinator.tick(now, &mut self.outbox);
            }
            let Some(message) = self.outbox.own.pop_front() else { return };
            self.deliver(now, false, Address::Own, self.plan.run, message);
        }
    }

    /// The SA has listed this port, or never will. Until then this rank confirms no proof.
    pub fn prepared(&mut self) {
        self.member.prepared = true;
    }

    pub fn sent(&mut self, now: Duration, total: Total) {
        self.member.sent(now, total);
    }

    pub fn offer(&mut self, now: Duration, details: String) {
        self.member.offer(now, details);
    }

    /// On rank 0, tells every rank how the job ended. It may be called in any stage.
    pub fn finish(&mut self, now: Duration, exit_code: u8) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.finish(now, exit_code);
            self.member.ending = Some(Ending::Told(exit_code));
        }
    }
}
