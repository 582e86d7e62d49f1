//! What the state machines ask of the process around them, and what they tell it.

use std::{collections::VecDeque, time::Duration};

use super::{
    account::Account,
    credit::SharedWindow,
    message::{End, Message, Order, Probe, ReadyBounds, Terms, Totals, TrialProbe},
    wire::RunId,
};
use crate::model::{Peer, Port, Standing};

pub type Outbox = VecDeque<Action>;

pub enum Action {
    /// From the stream's own QP.
    Probe(RunId, Probe),
    TrialProbe(RunId, TrialProbe),
    /// From the control QP, to the first group.
    Multicast(RunId, Message),
    Unicast(Peer, RunId, Message),
    /// Ask the SA whether it lists this port too.
    AskSa(Port),
    /// Send the messages, which this many followers count, and call `Node::blast_ended`.
    StartBlast {
        run: RunId,
        receivers: usize,
        /// Set when each message must be claimed from it first.
        window: Option<SharedWindow>,
    },
    /// A follower is on the leader's port, and so has the same entry in the SA.
    ShareMembership,
    /// Replace the receive queues by ones of this depth, if the host allows.
    Resize(usize),
    /// Have every receive loop poll twice.
    WakeLanes,
    /// End the blast now, and call `Node::blast_ended`.
    StopBlast,
    /// Join a trial's groups and call `Node::trial_joined`; or leave them; or detach from them.
    Obey(RunId, Order),
    /// A leader was heard for the first time.
    Opened(RunId),
    /// Its terms arrived. Proof is confirmed only after `Node::prepared`.
    Welcomed(RunId, Box<Terms>),
    /// The counts are final, and the first message came then. Pass the host's details to `Node::offer`.
    Frozen(RunId, Option<Duration>),
    /// The run is over, and gets no report.
    Forget(RunId),
    Tell(Event),
}

/// News for the command.
#[derive(Debug)]
pub enum Event {
    /// A receiver answered from the leader's own port.
    LocalReceiver(Port),
    /// This leader's `--expect` named only other hosts.
    NotWanted(Port),
    /// A leader was heard, but it never answered.
    Unanswered,
    OtherSession,
    Served(Box<Served>),
    /// A leader had announced another run, which never began.
    CutShort(Box<Terms>),
    /// Pass the first of the next trial's groups to `Trials::use_groups`.
    GroupsWanted,
    /// Every join of the trial is answered, these ports' last. Watch the SA and the switches from now on.
    TrialJoined(Vec<Port>),
    /// Give those watches this long to finish, and call `Trials::watched`.
    TrialMeasured(Duration),
    TrialEnded(TrialTimes),
}

/// A run that a follower has served.
#[derive(Debug)]
pub struct Served {
    pub run: RunId,
    pub terms: Terms,
    pub standing: Standing,
    /// `None` when the leader's totals never came, so that nobody knows how many were sent.
    pub totals: Option<Totals>,
    /// Its details are empty if the run ended before they were offered.
    pub account: Account,
    /// The trials whose groups it joined.
    pub trials: u64,
    /// `None` when the leader fell silent or this end left.
    pub end: Option<End>,
}

/// What one trial of `settle` measured.
#[derive(Debug, Default)]
pub struct TrialTimes {
    /// The last join event on the leader's clock, and how long that join took. `None` if a join was not answered.
    pub last_join: Option<(Duration, Duration)>,
    pub refusal: Option<Refusal>,
    /// At the slowest follower, from the last join event.
    pub first_delivery: Option<ReadyBounds>,
    pub probes_lost_later: u64,
    pub unreached: Vec<Port>,
    pub flow_after_leave: Option<Duration>,
}

/// Whose join was refused.
#[derive(Debug)]
pub enum Refusal {
    Leader,
    Follower(Port, String),
}
