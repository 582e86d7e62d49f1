//! The schedule of `settle`. In each trial the leader orders its followers into fresh groups and probes those, and
//! the followers say what they heard. Orders are repeated, and each is answered with the follower's state.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use super::roster::Roster;
use crate::{
    model::{GroupName, JoinOrder, Port, Standing},
    protocol::{
        SILENCE,
        action::{Action, Event, Outbox, Refusal, TrialTimes},
        message::{MemberId, Message, Order, OrderKind, ReadyBounds, TrialDelivery, TrialProbe, TrialState},
        prober::Prober,
        repeat::Repeat,
        wire::RunId,
    },
};

/// Lets the fabric finish with one join before the next, and shows what the last one disturbs.
const REST: Duration = Duration::from_millis(50);
/// Traffic has stopped once no probe has come for this long, which is two gaps or more.
const QUIET: Duration = Duration::from_millis(100);
/// A switch that floods multicast never stops, and should not cost each trial its whole timeout.
const LEAVE_PATIENCE: Duration = Duration::from_secs(5);
/// How long the SA, the switches and the followers get to answer once the outcome is known.
const LAST_WORD: Duration = Duration::from_secs(1);
/// For the host's own answers, which have shorter limits of their own.
const HOST_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct TrialPlan {
    pub trials: u32,
    pub order: JoinOrder,
    /// Joined together in each trial.
    pub groups: u16,
    /// The pause between trials.
    pub gap: Duration,
    pub timeout: Duration,
    pub max_ready: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Pause(Duration),
    ChooseGroups,
    JoinLeader,
    OrderJoin(Who),
    AwaitJoins(Who),
    AwaitFlow(Who),
    AwaitDelivery,
    AwaitWatches,
    Leave,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Who {
    All,
    Only(usize),
    AllBut(usize),
}

/// The leader's view of one follower in one trial.
struct Seat {
    member: MemberId,
    port: Port,
    order: Option<(OrderKind, Repeat)>,
    state: Option<TrialState>,
    /// Its join event on the leader's clock, late by no more than the quickest state's journey.
    joined_at: Option<Duration>,
}

/// The leader's own membership of a trial's groups.
struct Probing {
    asked_at: Duration,
    joined_at: Duration,
    prober: Prober,
    /// To each group.
    sent: Vec<u32>,
}

pub struct Trials {
    pub plan: TrialPlan,
    /// The trial under way, from 0.
    pub number: u32,
    run: RunId,
    own_port: Port,
    seats: Vec<Seat>,
    /// What is left of the trial. The first is under way once `step_ends_at` is set.
    steps: VecDeque<Step>,
    step_ends_at: Option<Duration>,
    first_group: Option<GroupName>,
    probing: Option<Probing>,
    watched: bool,
    times: TrialTimes,
}

impl Trials {
    pub fn new(run: RunId, own_port: Port, plan: TrialPlan) -> Self {
        let (seats, steps, step_ends_at, first_group, probing, times) = Default::default();
        Self { plan, number: 0, run, own_port, seats, steps, step_ends_at, first_group, probing, watched: false, times }
    }

    fn receivers(&self) -> Vec<Port> {
        self.seats.iter().map(|seat| seat.port.clone()).collect()
    }

    pub fn use_groups(&mut self, first: GroupName) {
        self.first_group = Some(first);
    }

    pub fn watched(&mut self) {
        self.watched = true;
    }

    /// The send queue was full, so followers must not miss this probe's number.
    pub fn probe_not_sent(&mut self, group: u16) {
        if let Some(own) = &mut self.probing {
            own.sent[usize::from(group)] -= 1;
        }
    }

    pub(in crate::protocol) fn joined(&mut self, now: Duration, join: Result<(Duration, Duration), String>) {
        let (prober, sent) =
            (Prober::new(now, self.plan.groups.into()).for_gate(self.plan.max_ready), vec![0; self.plan.groups.into()]);
        match join {
            Ok((asked_at, joined_at)) => self.probing = Some(Probing { asked_at, joined_at, prober, sent }),
            Err(_) => self.times.refusal = Some(Refusal::Leader),
        }
    }

    pub(super) fn begin(&mut self, now: Duration, roster: &Roster) {
        let gated = roster.members().iter().filter(|member| member.standing == Standing::Gated);
        self.seats = gated.map(|member| Seat::new(member.id, member.identity.port.clone())).collect();
        (self.steps, self.step_ends_at) = (self.script(), Some(now));
    }

    fn script(&self) -> VecDeque<Step> {
        use Step::*;
        let newcomer = self.number as usize % self.seats.len().max(1);
        let (all, others, last) = (Who::All, Who::AllBut(newcomer), Who::Only(newcomer));
        let joins: &[Step] = match self.plan.order {
            JoinOrder::SenderLast => &[OrderJoin(all), AwaitJoins(all), Pause(REST), JoinLeader],
            JoinOrder::ReceiverLast => &[JoinLeader, Pause(REST), OrderJoin(all), AwaitJoins(all)],
            JoinOrder::Together => &[OrderJoin(all), JoinLeader, AwaitJoins(all)],
            JoinOrder::Traffic => &[
                JoinLeader,
                OrderJoin(others),
                AwaitJoins(others),
                AwaitFlow(others),
                Pause(REST),
                OrderJoin(last),
                AwaitJoins(last),
            ],
        };
        let ending = [AwaitDelivery, Pause(REST), AwaitWatches, Leave, Detach];
        [&[Pause(self.plan.gap), ChooseGroups], joins, &ending].concat().into()
    }

    /// A follower that has left the trials.
    pub(super) fn gone(&self, roster: &Roster) -> Option<Port> {
        let is_gone = |seat: &&Seat| roster.member(seat.member).is_none_or(|member| !member.is_present());
        (roster.census().heard < self.seats.len())
            .then(|| self.seats.iter().find(is_gone))?
            .map(|seat| seat.port.clone())
    }

    pub(super) fn hear(&mut self, now: Duration, state: &TrialState) {
        let is_its = |seat: &&mut Seat| seat.member == state.member && seat.order.is_some();
        let Some(seat) = self.seats.iter_mut().find(is_its).filter(|_| state.trial == self.number) else { return };
        match &state.join {
            Some(Ok(join)) => seat.joined_at = seat.joined_at.into_iter().chain([now.saturating_sub(join.ago)]).min(),
            Some(Err(reason)) => {
                self.times.refusal.get_or_insert(Refusal::Follower(seat.port.clone(), reason.clone()));
            }
            None => {}
        }
        if seat.state.as_ref().is_none_or(|known| state.serial > known.serial) {
            seat.state = Some(state.clone());
        }
    }

    pub(super) fn deadline(&self) -> Duration {
        let orders = self.seats.iter().filter_map(|seat| Some(seat.order?.1.at));
        let probe = self.probing.as_ref().map(|probing| probing.prober.at);
        orders.chain(probe).chain(self.step_ends_at).min().unwrap_or(Duration::MAX)
    }

    /// Returns whether the last trial is over.
    pub(super) fn tick(&mut self, now: Duration, roster: &Roster, rng: &mut Rng, out: &mut Outbox) -> bool {
        while let Some(&step) = self.steps.front() {
            let ends_at = self.step_ends_at.unwrap_or_else(|| now.saturating_add(self.enter(now, step, out)));
            self.step_ends_at = Some(ends_at);
            // Orders leave before a join that the next step asks for.
            self.send_due(now, roster, rng, out);
            let (done, refused) = (self.is_done(step), self.times.refusal.is_some() && step != Step::Detach);
            if !done && !refused && now < ends_at {
                return false;
            }
            self.steps.pop_front();
            self.step_ends_at = None;
            match step {
                Step::AwaitWatches if !self.measure() => self.steps = [Step::Detach].into(),
                Step::Leave => self.times.flow_after_leave = self.flow_after_leave(),
                Step::Detach => self.end_trial(out),
                Step::ChooseGroups | Step::JoinLeader | Step::AwaitJoins(_) | Step::AwaitFlow(_)
                    if !done || refused =>
                {
                    self.steps = [Step::Detach].into()
                }
                _ => {}
            }
        }
        true
    }

    /// Begins a step, and returns how long it may take.
    fn enter(&mut self, now: Duration, step: Step, out: &mut Outbox) -> Duration {
        match step {
            Step::Pause(time) => return time,
            Step::AwaitJoins(_) | Step::AwaitFlow(_) => return self.plan.timeout,
            Step::ChooseGroups => out.push_back(Action::Tell(Event::GroupsWanted)),
            Step::JoinLeader => out.extend(self.order(OrderKind::Join).map(|order| Action::Obey(self.run, order))),
            Step::OrderJoin(who) => self.give(now, OrderKind::Join, who),
            Step::AwaitDelivery => {
                let (own, receivers) = (vec![self.own_port.clone()], self.receivers());
                out.push_back(Action::Tell(Event::TrialJoined(match self.plan.order {
                    JoinOrder::SenderLast => own,
                    JoinOrder::ReceiverLast => receivers,
                    JoinOrder::Together => [receivers, own].concat(),
                    JoinOrder::Traffic => vec![receivers[self.number as usize % receivers.len()].clone()],
                })));
                return self.plan.timeout;
            }
            Step::AwaitWatches => {
                let patience = if self.is_done(Step::AwaitDelivery) { LAST_WORD } else { Duration::ZERO };
                out.push_back(Action::Tell(Event::TrialMeasured(patience)));
                return patience + SILENCE;
            }
            Step::Leave => {
                self.give(now, OrderKind::Leave, Who::All);
                self.probing.iter_mut().for_each(|probing| probing.prober.hurry(now));
                return self.plan.timeout.min(LEAVE_PATIENCE) + QUIET;
            }
            Step::Detach => {
                let unreached = self.seats.iter().filter(|seat| seat.delivery().is_none());
                (self.times.unreached, self.probing) = (unreached.map(|seat| seat.port.clone()).collect(), None);
                out.extend(self.order(OrderKind::Detach).map(|order| Action::Obey(self.run, order)));
                // A follower that misses this leaves at its next order, or at the end of the run.
                self.give(now, OrderKind::Detach, Who::All);
                return LAST_WORD;
            }
        }
        HOST_PATIENCE
    }

    fn is_done(&self, step: Step) -> bool {
        let all = |who: Who, holds: fn(&Seat) -> bool| {
            self.seats.iter().enumerate().all(|(index, seat)| !who.includes(index) || holds(seat))
        };
        match step {
            Step::Pause(_) => false,
            Step::ChooseGroups => self.first_group.is_some(),
            Step::JoinLeader => self.probing.is_some(),
            Step::OrderJoin(_) => true,
            Step::AwaitJoins(who) => all(who, |seat| seat.joined_at.is_some()),
            Step::AwaitFlow(who) => all(who, |seat| seat.delivery().is_some()),
            Step::AwaitDelivery => all(Who::All, |seat| seat.delivery().is_some()),
            Step::AwaitWatches => self.watched,
            Step::Leave => self.flow_after_leave().is_some(),
            Step::Detach => {
                all(Who::All, |seat| seat.state.as_ref().is_some_and(|state| state.obeyed == OrderKind::Detach))
            }
        }
    }

    /// Returns whether every follower had a delivery.
    fn measure(&mut self) -> bool {
        let Some(own) = &self.probing else { return false };
        // The probes place a follower's join best, since a state may wait before it is read.
        let join_of = |seat: &Seat| {
            let at = seat.delivery().map(|delivery| own.joined_at + delivery.joined).or(seat.joined_at)?;
            Some((at, seat.state.as_ref()?.join.as_ref()?.as_ref().ok()?.took))
        };
        let later = |last: (Duration, Duration), join: (Duration, Duration)| if join.0 > last.0 { join } else { last };
        let last = self.seats.iter().filter_map(join_of).fold((own.joined_at, own.joined_at - own.asked_at), later);
        let deliveries = || self.seats.iter().filter_map(Seat::delivery);
        let slowest = |age: fn(ReadyBounds) -> Duration| {
            let age = deliveries().map(|delivery| age(delivery.first)).max().unwrap_or_default();
            (own.joined_at + age).saturating_sub(last.0)
        };
        let delivered = self.is_done(Step::AwaitDelivery);
        self.times.first_delivery =
            delivered.then(|| ReadyBounds { min: slowest(|first| first.min), max: slowest(|first| first.max) });
        self.times.probes_lost_later = deliveries().map(|delivery| u64::from(delivery.missed)).sum();
        self.times.last_join = Some(last);
        delivered
    }

    fn flow_after_leave(&self) -> Option<Duration> {
        self.seats.iter().try_fold(Duration::ZERO, |longest, seat| {
            seat.delivery()?.after_leave.filter(|&(_, quiet)| quiet >= QUIET).map(|(flowed, _)| flowed.max(longest))
        })
    }

    fn end_trial(&mut self, out: &mut Outbox) {
        out.push_back(Action::Tell(Event::TrialEnded(std::mem::take(&mut self.times))));
        self.seats = self.seats.drain(..).map(|seat| Seat::new(seat.member, seat.port)).collect();
        (self.number, self.first_group, self.watched) = (self.number + 1, None, false);
        if self.number < self.plan.trials {
            self.steps = self.script();
        }
    }

    fn order(&self, kind: OrderKind) -> Option<Order> {
        Some(Order { trial: self.number, kind, first_group: self.first_group?, groups: self.plan.groups })
    }

    fn give(&mut self, now: Duration, kind: OrderKind, who: Who) {
        let chosen = self.seats.iter_mut().enumerate().filter(|(index, _)| who.includes(*index));
        chosen.for_each(|(_, seat)| seat.order = Some((kind, Repeat::starting(now))));
    }

    fn send_due(&mut self, now: Duration, roster: &Roster, rng: &mut Rng, out: &mut Outbox) {
        if let Some(own) = &mut self.probing {
            if self.seats.iter().any(|seat| seat.order.is_some() && seat.joined_at.is_none()) {
                own.prober.peer_joined(now, now);
            }
            if let Some((group, age, previous_age)) = own.prober.due(now, |_| own.joined_at) {
                let sequence = own.sent[group];
                let probe = TrialProbe { trial: self.number, group: group as u16, sequence, age, previous_age };
                own.sent[group] += 1;
                out.push_back(Action::TrialProbe(self.run, probe));
            }
        }
        let order = self.order(OrderKind::Join);
        for seat in &mut self.seats {
            if let Some((kind, repeat)) = &mut seat.order
                && repeat.is_due(now, rng)
                && let Some((order, member)) = order.zip(roster.member(seat.member))
            {
                out.push_back(Action::Unicast(
                    member.address,
                    self.run,
                    Message::Order(Order { kind: *kind, ..order }),
                ));
            }
        }
    }
}

impl Who {
    fn includes(self, seat: usize) -> bool {
        match self {
            Self::All => true,
            Self::Only(chosen) => seat == chosen,
            Self::AllBut(chosen) => seat != chosen,
        }
    }
}

impl Seat {
    fn new(member: MemberId, port: Port) -> Self {
        Self { member, port, order: None, state: None, joined_at: None }
    }

    fn delivery(&self) -> Option<TrialDelivery> {
        self.state.as_ref()?.delivery
    }
}
