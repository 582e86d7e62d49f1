//! Control messages. Each carries state rather than a change of state, so any may be lost, doubled or late.

use std::{num::NonZeroU16, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    MAX_GROUPS, MAX_QPS, MAX_STREAMS,
    mesh::{Cue, RankState},
    trial::{Order, TrialProbe, TrialState},
    wire::MAX_SEQUENCE,
};
use crate::model::{Gates, Parameters, Port, Standing};

/// Drawn at random by each receiving process.
pub type ReceiverId = u64;

/// No wait that a peer asks for is longer.
pub const MAX_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Sender to group.
    Probe(Probe),
    /// Sender to group, once its queues have drained.
    Totals(Totals),
    /// Receiver to sender, on each change and as a heartbeat, until a reply comes.
    Status(Status),
    Reply(Reply),
    /// Sender to receiver: asks for one part of its account.
    Pull {
        offset: u32,
        bytes: u16,
        standing: Standing,
    },
    Part {
        receiver: ReceiverId,
        offset: u32,
        bytes: Vec<u8>,
    },
    /// Sender to receiver, until it says goodbye. A member gets the terms too, which the end may have overtaken.
    End(End, Option<Box<Terms>>),
    /// Receiver to sender: it has ended the run, or is leaving it.
    Bye {
        receiver: ReceiverId,
    },
    /// Receiver to the QP that sent a tagged message.
    Echo {
        receiver: ReceiverId,
        tag: NonZeroU16,
        sequence: u64,
    },
    /// Sender to receiver, in `settle`.
    Order(Order),
    /// Sender to a trial's group.
    TrialProbe(TrialProbe),
    /// Receiver to sender, on each change and in answer to each order.
    TrialState(TrialState),
    /// Rank 0 to the ranks of a `mesh`.
    Cue(Cue),
    RankState(RankState),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    pub purpose: Purpose,
    pub stream: u16,
    pub qps: u16,
    pub groups: u16,
    /// The time since the sender's join event.
    pub age: Duration,
    /// The age of this stream's probe before; zero for the first.
    pub previous_age: Duration,
    /// How many receivers may answer, so that they spread their answers.
    pub crowd: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Small, to find receivers.
    Search,
    /// Of the data's size, for each receiver to confirm.
    Proof { round: u16 },
    /// From the control QP during the blast, for receivers that come late.
    Beacon,
}

/// What each sending QP sent to each group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals(pub Vec<Total>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Total {
    pub messages: u64,
    pub span: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub receiver: ReceiverId,
    pub serial: u32,
    /// Sent until the sender's terms arrive.
    pub identity: Option<Box<Identity>>,
    /// The latest round of proof that came on every stream and QP.
    pub confirmed: Option<u16>,
    /// Packets of other programs, if any were heard lately.
    pub foreign: u64,
    pub progress: Progress,
    /// The length of the frozen account.
    pub account_bytes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub port: Port,
    /// Equal for two processes on one physical port, whatever their addresses and host names.
    pub port_key: u64,
    pub mtu_bytes: u16,
    pub qps: u16,
    pub groups: u16,
}

/// Running counts over all of a receiver's streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub received: u64,
    /// Skipped so far. Loss at the end shows only once something later arrives.
    pub missing: u64,
    /// The receiver's clock when it counted.
    pub at: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub serial: u32,
    pub standing: Standing,
    /// In answer to an identity.
    pub terms: Option<Box<Terms>>,
    /// Once the blast is over, in case the group no longer delivers.
    pub totals: Option<Totals>,
}

/// What a receiver needs to know of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub sender: Port,
    /// Shared by all runs of one `send`.
    pub invocation: u32,
    /// What is planned, in case the end is lost.
    pub sequel: Sequel,
    /// How long the sender may take to start its next run.
    pub patience: Duration,
    /// How long either end may be silent during the blast.
    pub max_silence: Duration,
    pub heartbeat: Duration,
    pub parameters: Parameters,
    pub gates: Gates,
    pub snapshot: SnapshotWish,
    /// Trials take the place of the blast.
    pub settling: bool,
}

/// What the sender wants of a receiver's snapshot, beyond the receiver's own flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotWish {
    pub port: bool,
    pub switch: bool,
    pub log: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub ending: Ending,
    pub sequel: Sequel,
}

/// What follows a run in the same invocation of `send`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sequel {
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
    /// The sender met an error of its own.
    Failed,
}

fn is_valid_shape(qps: u16, groups: u16) -> bool {
    (1..=MAX_QPS).contains(&qps)
        && (1..=MAX_GROUPS).contains(&groups)
        && usize::from(qps) * usize::from(groups) <= MAX_STREAMS
}

impl Totals {
    fn is_within_limits(&self) -> bool {
        self.0.len() <= MAX_QPS.into() && self.0.iter().all(|total| total.messages <= MAX_SEQUENCE)
    }

    pub fn of_stream(&self, stream: usize) -> Option<Total> {
        self.0.get(stream.checked_rem(self.0.len())?).copied()
    }
}

impl Identity {
    fn is_within_limits(&self) -> bool {
        is_valid_shape(self.qps, 1) && self.mtu_bytes >= 256
    }
}

impl Terms {
    fn is_within_limits(&self) -> bool {
        is_valid_shape(self.parameters.qps, self.parameters.groups)
            && self.patience.max(self.max_silence).max(self.heartbeat) <= MAX_WAIT
    }
}

impl Message {
    /// The answer to a `Pull`, unless that reaches past the account's end.
    pub fn part_of(account: &[u8], receiver: ReceiverId, offset: u32, bytes: u16) -> Option<Self> {
        let part = account.get(offset as usize..)?.get(..bytes.into())?;
        Some(Self::Part { receiver, offset, bytes: part.to_vec() })
    }

    /// Whether every number is one that this program could have sent, so that later arithmetic is safe.
    pub fn is_within_limits(&self) -> bool {
        match self {
            Self::Probe(probe) => {
                is_valid_shape(probe.qps, probe.groups)
                    && probe.stream < probe.qps * probe.groups
                    && probe.previous_age <= probe.age
                    && probe.age <= MAX_WAIT
            }
            Self::Totals(totals) => totals.is_within_limits(),
            Self::Status(status) => status.identity.as_deref().is_none_or(Identity::is_within_limits),
            Self::RankState(state) => {
                state.application.as_ref().is_none_or(|application| application.identity.is_within_limits())
                    && state.total.is_none_or(|total| total.messages <= MAX_SEQUENCE && total.span <= MAX_WAIT)
            }
            Self::Reply(reply) => {
                reply.totals.as_ref().is_none_or(Totals::is_within_limits)
                    && reply.terms.as_deref().is_none_or(Terms::is_within_limits)
            }
            Self::End(_, terms) => terms.as_deref().is_none_or(Terms::is_within_limits),
            Self::Order(order) => order.group.is_multicast(),
            Self::TrialProbe(probe) => probe.previous_age <= probe.age && probe.age <= MAX_WAIT,
            Self::TrialState(state) => state.is_within_limits(),
            Self::Pull { .. } | Self::Part { .. } | Self::Bye { .. } | Self::Echo { .. } | Self::Cue(_) => true,
        }
    }
}
