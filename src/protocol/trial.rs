//! The trials of `settle`, inside an ordinary run: the sender orders receivers into a fresh group and probes it, and
//! they say what they heard. Orders are repeated until a state shows them carried out.

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{
    account::ReadyBounds,
    message::{MAX_WAIT, ReceiverId},
    repeat::Repeat,
    tally::ReadyTimer,
};
use crate::model::GroupName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub trial: u32,
    pub step: Step,
    pub group: GroupName,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    Join,
    /// Leave, but stay attached, to hear what the switches still forward.
    Leave,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialProbe {
    pub trial: u32,
    pub sequence: u32,
    /// As in a run's probes.
    pub age: Duration,
    pub previous_age: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialState {
    pub receiver: ReceiverId,
    pub trial: u32,
    pub step: Step,
    pub serial: u32,
    /// `None` until the join is answered; an error holds the reason.
    pub join: Option<Result<Join, String>>,
    pub heard: Option<Heard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub took: Duration,
    pub ago: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heard {
    /// The sender's ages at the first probe heard, and at the one before.
    pub first: ReadyBounds,
    /// The sender's age at this end's join; zero if that came first.
    pub joined: Duration,
    /// Probes missing between the first and the last.
    pub missed: u32,
    /// From the leave to the last probe, and from the later of the two until now.
    pub after_leave: Option<(Duration, Duration)>,
}

impl TrialState {
    pub fn is_within_limits(&self) -> bool {
        let join = self.join.iter().flatten().flat_map(|join| [join.took, join.ago]);
        let heard = self.heard.iter().flat_map(|heard| [heard.first.min, heard.first.max, heard.joined]);
        join.chain(heard).all(|time| time <= MAX_WAIT)
    }
}

/// A receiver's record of one trial.
pub struct Witness {
    pub order: Order,
    serial: u32,
    /// When the join was asked for and answered.
    join: Option<Result<(Duration, Duration), String>>,
    probes: Option<Probes>,
    left_at: Option<Duration>,
}

struct Probes {
    timer: ReadyTimer,
    first: TrialProbe,
    latest: TrialProbe,
    latest_at: Duration,
    count: u32,
}

impl Witness {
    pub fn new(order: Order) -> Self {
        Self { order, serial: 0, join: None, probes: None, left_at: None }
    }

    pub fn joined(&mut self, outcome: Result<(Duration, Duration), String>) {
        self.join = Some(outcome);
    }

    /// Moves on to a later step of this trial.
    pub fn advance(&mut self, now: Duration, step: Step) {
        if step > self.order.step {
            self.order.step = step;
            self.left_at.get_or_insert(now);
        }
    }

    /// Returns whether this is the first probe, which the sender should hear of at once.
    pub fn hear(&mut self, now: Duration, probe: TrialProbe) -> bool {
        if probe.trial != self.order.trial {
            return false;
        }
        let Some(probes) = &mut self.probes else {
            let timer = ReadyTimer::new(now, probe.age, probe.previous_age);
            self.probes = Some(Probes { timer, first: probe, latest: probe, latest_at: now, count: 1 });
            return true;
        };
        probes.timer.refine(now, probe.age);
        probes.count = probes.count.saturating_add(1);
        if probe.sequence > probes.latest.sequence {
            (probes.latest, probes.latest_at) = (probe, now);
        }
        false
    }

    pub fn state(&mut self, now: Duration, receiver: ReceiverId) -> TrialState {
        self.serial = self.serial.saturating_add(1);
        let joined_at = self.join.iter().flatten().map(|&(_, at)| at).next();
        let heard = self.probes.as_ref().zip(joined_at).map(|(probes, joined_at)| Heard {
            first: ReadyBounds { min: probes.first.previous_age, max: probes.first.age },
            joined: probes.timer.lag(joined_at),
            missed: (probes.latest.sequence - probes.first.sequence).saturating_sub(probes.count - 1),
            after_leave: self.left_at.map(|left_at| {
                (probes.latest.age.saturating_sub(probes.timer.lag(left_at)), now - left_at.max(probes.latest_at))
            }),
        });
        let join = self.join.clone().map(|join| join.map(|(asked_at, at)| Join { took: at - asked_at, ago: now - at }));
        TrialState { receiver, trial: self.order.trial, step: self.order.step, serial: self.serial, join, heard }
    }
}

/// The sender's view of one receiver in one trial.
pub struct Seat {
    pub receiver: ReceiverId,
    order: Option<(Order, Repeat)>,
    pub state: Option<TrialState>,
    /// Its join event on the sender's clock, late by no more than the quickest state's journey.
    pub joined_at: Option<Duration>,
}

impl Seat {
    pub fn new(receiver: ReceiverId) -> Self {
        Self { receiver, order: None, state: None, joined_at: None }
    }

    pub fn give(&mut self, now: Duration, order: Order) {
        self.order = Some((order, Repeat::starting(now)));
    }

    /// An order is repeated even once it is obeyed, since each one is answered with the state.
    pub fn due(&mut self, now: Duration, rng: &mut Rng) -> Option<Order> {
        let (order, repeat) = self.order.as_mut()?;
        repeat.is_due(now, rng).then_some(*order)
    }

    pub fn deadline(&self) -> Duration {
        self.order.map_or(Duration::MAX, |(_, repeat)| repeat.at)
    }

    pub fn hear(&mut self, now: Duration, state: TrialState) {
        if self.order.is_none_or(|(order, _)| order.trial != state.trial) {
            return;
        }
        if let Some(Ok(join)) = &state.join {
            self.joined_at = self.joined_at.into_iter().chain([now.saturating_sub(join.ago)]).min();
        }
        if self.state.as_ref().is_none_or(|known| state.serial > known.serial) {
            self.state = Some(state);
        }
    }

    pub fn join(&self) -> Option<&Result<Join, String>> {
        self.state.as_ref()?.join.as_ref()
    }

    pub fn heard(&self) -> Option<Heard> {
        self.state.as_ref()?.heard
    }

    pub fn is_joining(&self) -> bool {
        self.order.is_some() && self.join().is_none()
    }

    pub fn is_detached(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.step == Step::Detach)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receivers_times_are_given_in_the_senders_ages_and_a_late_state_changes_nothing() {
        let ms = Duration::from_millis;
        let order = Order { trial: 7, step: Step::Join, group: GroupName::Address([239, 0, 0, 1].into()) };
        let (mut seat, mut witness) = (Seat::new(1), Witness::new(order));
        seat.give(ms(0), order);
        // The sender joined at 5,000 on the receiver's clock, and sends probe N at the age of N ms.
        let probe = |trial, age: u32| TrialProbe {
            trial,
            sequence: age,
            age: ms(age.into()),
            previous_age: ms(u64::from(age) - 1),
        };
        witness.joined(Ok((ms(5098), ms(5100))));
        let early = witness.state(ms(5101), 1);
        let firsts = [(6, 120), (7, 130), (7, 131), (7, 134)]
            .map(|(trial, age)| witness.hear(ms(5000 + u64::from(age)), probe(trial, age)));
        assert_eq!(firsts, [false, true, false, false]);
        witness.advance(ms(5134), Step::Leave);
        witness.hear(ms(5135), probe(7, 135));
        seat.hear(ms(201), witness.state(ms(5200), 1));
        seat.hear(ms(300), early);

        let first = ReadyBounds { min: ms(129), max: ms(130) };
        assert_eq!(seat.heard(), Some(Heard { first, joined: ms(100), missed: 2, after_leave: Some((ms(1), ms(65))) }));
        assert_eq!(seat.joined_at, Some(ms(101)));
    }
}
