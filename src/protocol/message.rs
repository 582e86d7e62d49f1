//! Control messages. Each carries state rather than a change of state, so any may be lost, doubled or late.

use std::{num::NonZeroU16, ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{MAX_GROUPS, MAX_QPS, MAX_RANKS, MAX_SEQUENCE, MAX_STREAMS, MAX_WAIT, SILENCE};
use crate::model::{Gates, GroupName, Pace, Parameters, Port, Qpn, Standing};

/// Drawn at random by each following process.
pub type MemberId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Source to group.
    Probe(Probe),
    /// Leader to group. By unicast, it also asks a follower that has done the stage to say so again.
    Cue(Cue),
    /// Follower to leader: when it has done a stage, and as a heartbeat.
    Status(Status),
    Reply(Reply),
    /// Leader to follower: asks for one part of its account.
    Pull {
        offset: u32,
        bytes: u16,
        standing: Standing,
    },
    Part {
        member: MemberId,
        offset: u32,
        bytes: Vec<u8>,
    },
    /// Leader to follower, until it says goodbye. A member gets its terms too, which the end may have overtaken.
    End(End, Option<(Box<Terms>, Standing)>),
    /// Follower to leader: it has ended the run, or is leaving it.
    Bye {
        member: MemberId,
    },
    /// Follower to the QP that sent a tagged message.
    Echo {
        member: MemberId,
        tag: NonZeroU16,
        sequence: u64,
    },
    /// Source to group, before a blast that waits for its receivers. Leader to follower, for a source that is held up.
    Ask(Ask),
    /// Source to leader: these receivers have granted nothing for a while.
    HeldUp(Ask, Vec<u64>),
    /// Follower or leader to source.
    Credit(Credit),
    /// Follower to leader, in answer to its `Ask`.
    CreditToRelay(Credit),
    /// Leader to follower, in `settle`.
    Order(Order),
    /// Leader to a trial's group.
    TrialProbe(TrialProbe),
    /// Follower to leader, on each change and in answer to each order.
    TrialState(TrialState),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    /// The serial of the cue that asked for proof. Such a probe has the data's size; others are small.
    pub proof: Option<u32>,
    pub stream: u16,
    /// The time since the source's join event.
    pub age: Duration,
    /// The age of this stream's probe before; zero for the first.
    pub previous_age: Duration,
    /// How many followers may answer, so that they spread their answers.
    pub crowd: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ask {
    /// The source's nonce.
    pub source: u32,
    pub credit_qpn: Qpn,
    /// Messages that have left it, over all its QPs and groups.
    pub sent: u64,
    /// How many sources of its run send at once.
    pub sources: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credit {
    pub source: u32,
    /// See [`credit_id`].
    pub receiver: u64,
    pub lane: u16,
    pub lanes: u16,
    /// How many messages the source may have sent in all.
    pub limit: u64,
    /// It answers an `Ask`. If that is what ends a wait, a message or a credit was lost.
    pub is_answer: bool,
}

impl Credit {
    /// For a receiver that is no longer waited for.
    pub fn unlimited(source: u32, receiver: u64) -> Self {
        Self { source, receiver, lane: 0, lanes: 1, limit: u64::MAX, is_answer: true }
    }
}

/// How a source names a follower. A rank goes by its rank, since only rank 0 knows more of it.
pub fn credit_id(member: MemberId, place: Option<MeshPlace>) -> u64 {
    place.map_or(member, |place| place.rank().into())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cue {
    /// Rises with each stage.
    pub serial: u32,
    pub stage: Stage,
    pub crowd: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Sources probe, and followers make themselves known.
    #[default]
    Gather,
    /// This many sources probe at the data's size. Done when a follower has heard every stream of each.
    Prove {
        sources: u16,
    },
    /// Done when a follower has emptied its receive queues.
    Flush,
    Send(Turn),
    /// Followers join and leave groups as they are ordered.
    Trials,
    /// All sources together have sent this much. Done when a follower has frozen its account.
    Close(Totals),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turn {
    /// The sources among these ranks blast. Outside a mesh, it is every rank.
    pub ranks: Range<u16>,
    /// How many they are.
    pub sources: u16,
    /// Whether they wait for credits.
    pub credits: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// What each sending QP had for each group, `pace.unsent` included.
    pub qps: Vec<Total>,
    pub pace: Pace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Total {
    pub messages: u64,
    pub span: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub member: MemberId,
    pub serial: u32,
    /// Sent until the leader's terms arrive.
    pub identity: Option<Box<Identity>>,
    /// The serial of the latest stage that is done.
    pub done: u32,
    pub foreign: Foreign,
    /// It is gated in another run, whose messages this one's must not push out of its queue.
    pub is_busy: bool,
    pub queue_depth: u32,
    /// Set in a heartbeat. Only those are answered, which halves what a stage costs.
    pub progress: Option<Progress>,
    pub blast: BlastState,
    /// The length of the frozen account.
    pub account_bytes: Option<u32>,
}

/// What was heard lately of other programs in the group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Foreign {
    pub packets: u64,
    /// They have kept coming for a while, as a live feed's do.
    pub steady: bool,
    /// How much longer it takes to know that the latest packet was a stray one.
    pub in_doubt_for: Duration,
}

impl Foreign {
    /// Whether a run must not begin. One stray packet is no feed.
    pub fn forbids_start(self) -> bool {
        self.packets > 1
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlastState {
    #[default]
    NotBegun,
    Running,
    Ended(Totals),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub port: Port,
    /// Equal for two processes on one physical port, whatever their addresses and host names.
    pub port_key: u64,
    pub mtu_bytes: u16,
    pub qps: u16,
    pub groups: u16,
    pub place: Option<MeshPlace>,
    /// It is of another session, and follows the run only to be waited for.
    pub is_guest: bool,
}

/// What makes a follower a rank of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshPlace {
    /// Marks what it sends. It holds the rank, so that no two ranks of a job can draw the same.
    pub nonce: u32,
    /// A hash of the flags that all ranks must share.
    pub flags: u64,
}

impl MeshPlace {
    pub fn new(rank: u16, flags: u64, random: u32) -> Self {
        Self { nonce: random / u32::from(MAX_RANKS) * u32::from(MAX_RANKS) + u32::from(rank), flags }
    }

    pub fn rank(self) -> u16 {
        Self::rank_of(self.nonce)
    }

    pub fn rank_of(nonce: u32) -> u16 {
        (nonce % u32::from(MAX_RANKS)) as u16
    }
}

/// Running counts over all of a follower's streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub received: u64,
    /// Skipped so far. Loss at the end shows only once something later arrives.
    pub missing: u64,
    /// The follower's clock when it counted.
    pub at: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub serial: u32,
    pub standing: Standing,
    /// In answer to an identity.
    pub terms: Option<Box<Terms>>,
    /// In case the group does not deliver.
    pub cue: Cue,
}

/// What a follower needs to know of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub leader: Port,
    pub work: Work,
    /// Shared by all runs of one `send`.
    pub invocation: u32,
    /// What is planned, in case the end is lost.
    pub next_run: NextRun,
    /// How long the leader may take to write its report and start its next run.
    pub patience: Duration,
    /// How long either end may be silent during the work.
    pub max_silence: Duration,
    pub heartbeat: Duration,
    pub parameters: Parameters,
    pub gates: Gates,
    pub snapshot: SnapshotWish,
}

/// What a run does once its group is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Blasts,
    Trials,
}

/// What the leader wants of a follower's snapshot, beyond the follower's own flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotWish {
    pub port: bool,
    pub switch: bool,
    pub log: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub ending: Ending,
    pub next_run: NextRun,
    /// The ranks of a mesh exit with rank 0's status.
    pub exit_status: u8,
}

/// What follows a run in the same invocation of `send`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NextRun {
    None,
    Another,
    /// Another that takes this one's place, as in a rate search.
    Replacement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Complete,
    NotReady,
    GroupInUse,
    Interrupted,
    /// The leader met an error of its own.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub trial: u32,
    pub kind: OrderKind,
    pub first_group: GroupName,
    /// Consecutive ones.
    pub groups: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OrderKind {
    Join,
    /// Leave, but stay attached, to hear what the switches still forward.
    Leave,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialProbe {
    pub trial: u32,
    pub group: u16,
    /// Counts each group's probes.
    pub sequence: u32,
    /// As in a run's probes.
    pub age: Duration,
    pub previous_age: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialState {
    pub member: MemberId,
    pub trial: u32,
    pub obeyed: OrderKind,
    pub serial: u32,
    /// `None` until the join is answered; an error holds the reason.
    pub join: Option<Result<TrialJoin, String>>,
    /// `None` until a probe has come on every group.
    pub delivery: Option<TrialDelivery>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialJoin {
    pub took: Duration,
    pub ago: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialDelivery {
    /// The leader's ages at the first probe heard, and at the one before, in the slowest group.
    pub first: ReadyBounds,
    /// The leader's age at this end's join; zero if that came first.
    pub joined: Duration,
    /// Probes missing between the first and the last.
    pub missed: u32,
    /// From the leave to the last probe, and from the later of the two until now.
    pub after_leave: Option<(Duration, Duration)>,
}

/// Join-to-ready lies between the two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadyBounds {
    pub min: Duration,
    pub max: Duration,
}

fn is_valid_shape(qps: u16, groups: u16) -> bool {
    (1..=MAX_QPS).contains(&qps)
        && (1..=MAX_GROUPS).contains(&groups)
        && usize::from(qps) * usize::from(groups) <= MAX_STREAMS
}

impl Totals {
    pub fn is_within_limits(&self) -> bool {
        self.qps.len() <= MAX_QPS.into()
            && self.qps.iter().all(|total| total.messages <= MAX_SEQUENCE && total.span <= 2 * MAX_WAIT)
    }

    pub fn of_stream(&self, stream: usize) -> Option<Total> {
        self.qps.get(stream.checked_rem(self.qps.len())?).copied()
    }

    /// To each group.
    pub fn messages(&self) -> u64 {
        self.qps.iter().map(|total| total.messages).sum()
    }

    pub fn span(&self) -> Duration {
        self.qps.iter().map(|total| total.span).max().unwrap_or_default()
    }

    /// Of several sources together, each with `qps` QPs.
    pub fn sum<'a>(qps: u16, sources: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self { qps: vec![Total::default(); qps.into()], pace: Pace::default() };
        for source in sources {
            for (sum, total) in sum.qps.iter_mut().zip(&source.qps) {
                (sum.messages, sum.span) =
                    ((sum.messages + total.messages).min(MAX_SEQUENCE), sum.span.max(total.span));
            }
            sum.pace = sum.pace.with(source.pace);
        }
        sum
    }
}

impl Cue {
    fn is_within_limits(&self) -> bool {
        if let Stage::Close(totals) = &self.stage { totals.is_within_limits() } else { true }
    }
}

impl Terms {
    fn is_within_limits(&self) -> bool {
        is_valid_shape(self.parameters.qps, self.parameters.groups)
            && self.patience.max(self.max_silence).max(self.heartbeat) <= MAX_WAIT
    }
}

impl Order {
    /// `None` when they run past the last multicast address.
    pub fn group_names(&self) -> Option<Vec<GroupName>> {
        (0..self.groups).map(|step| self.first_group.offset(step.into())).collect()
    }
}

impl Message {
    /// Whether every number is one that this program could have sent, so that later arithmetic is safe.
    pub fn is_within_limits(&self) -> bool {
        let are_ages = |previous_age, age| previous_age <= age && age <= MAX_WAIT;
        match self {
            Self::Probe(probe) => usize::from(probe.stream) < MAX_STREAMS && are_ages(probe.previous_age, probe.age),
            Self::Cue(cue) => cue.is_within_limits(),
            Self::Status(status) => {
                status
                    .identity
                    .as_ref()
                    .is_none_or(|identity| is_valid_shape(identity.qps, 1) && identity.mtu_bytes >= 256)
                    && status.foreign.in_doubt_for <= SILENCE
                    && !matches!(&status.blast, BlastState::Ended(totals) if !totals.is_within_limits())
            }
            Self::Reply(reply) => {
                reply.cue.is_within_limits() && reply.terms.as_deref().is_none_or(Terms::is_within_limits)
            }
            Self::End(_, terms) => terms.as_ref().is_none_or(|(terms, _)| terms.is_within_limits()),
            Self::Ask(ask) | Self::HeldUp(ask, _) => ask.sent <= MAX_SEQUENCE * MAX_STREAMS as u64,
            Self::Credit(credit) | Self::CreditToRelay(credit) => credit.lane < credit.lanes && credit.lanes <= MAX_QPS,
            Self::Order(order) => {
                order.first_group.is_multicast() && is_valid_shape(1, order.groups) && order.group_names().is_some()
            }
            Self::TrialProbe(probe) => are_ages(probe.previous_age, probe.age),
            Self::TrialState(state) => {
                let join = state.join.iter().flatten().flat_map(|join| [join.took, join.ago]);
                let heard = state.delivery.iter().flat_map(|heard| [heard.first.min, heard.first.max, heard.joined]);
                join.chain(heard).all(|time| time <= MAX_WAIT)
            }
            Self::Pull { .. } | Self::Part { .. } | Self::Bye { .. } | Self::Echo { .. } => true,
        }
    }
}
