//! A follower's record of one trial of `settle`.

use std::time::Duration;

use crate::protocol::{
    message::{MemberId, Order, OrderKind, ReadyBounds, TrialDelivery, TrialJoin, TrialProbe, TrialState},
    tally::ReadyTimer,
};

pub struct Witness {
    pub order: Order,
    /// When the join was asked for and answered, or why it was refused.
    pub join: Option<Result<(Duration, Duration), String>>,
    serial: u32,
    /// The leader's join on this end's clock, and when the latest probe came.
    clock: Option<(ReadyTimer, Duration)>,
    groups: Vec<Option<Probes>>,
    left_at: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Probes {
    first: TrialProbe,
    latest: TrialProbe,
    count: u32,
}

impl Witness {
    pub fn new(order: Order) -> Self {
        Self { order, join: None, serial: 0, clock: None, groups: vec![None; order.groups.into()], left_at: None }
    }

    /// Moves on to a later order of this trial, and returns whether it was one.
    pub fn advance(&mut self, now: Duration, kind: OrderKind) -> bool {
        let is_later = kind > self.order.kind;
        if is_later {
            self.order.kind = kind;
            self.left_at.get_or_insert(now);
        }
        is_later
    }

    /// Returns whether every group has delivered with this probe, which the leader should hear of at once.
    pub fn hear(&mut self, now: Duration, probe: TrialProbe) -> bool {
        let group = self.groups.get_mut(usize::from(probe.group)).filter(|_| probe.trial == self.order.trial);
        let Some(group) = group else { return false };
        let (timer, latest_at) = self.clock.get_or_insert((ReadyTimer::new(now, probe.age, probe.previous_age), now));
        timer.refine(now, probe.age);
        let probes = group.get_or_insert(Probes { first: probe, latest: probe, count: 0 });
        probes.count = probes.count.saturating_add(1);
        if probe.sequence > probes.latest.sequence {
            (probes.latest, *latest_at) = (probe, now);
        }
        probes.count == 1 && self.groups.iter().all(Option::is_some)
    }

    pub fn state(&mut self, now: Duration, member: MemberId) -> TrialState {
        self.serial = self.serial.saturating_add(1);
        let timed = |(asked_at, at)| TrialJoin { took: at - asked_at, ago: now.saturating_sub(at) };
        let (join, delivery) = (self.join.clone().map(|join| join.map(timed)), self.delivery(now));
        TrialState { member, trial: self.order.trial, obeyed: self.order.kind, serial: self.serial, join, delivery }
    }

    fn delivery(&self, now: Duration) -> Option<TrialDelivery> {
        let (&(_, joined_at), (timer, latest_at)) = (self.join.as_ref()?.as_ref().ok()?, self.clock?);
        let groups = self.groups.iter().copied().collect::<Option<Vec<_>>>()?;
        let most = |age: fn(&Probes) -> Duration| groups.iter().map(age).max().unwrap_or_default();
        let missed =
            |probes: &Probes| (probes.latest.sequence - probes.first.sequence).saturating_sub(probes.count - 1);
        Some(TrialDelivery {
            first: ReadyBounds { min: most(|probes| probes.first.previous_age), max: most(|probes| probes.first.age) },
            joined: timer.lag(joined_at),
            missed: groups.iter().map(missed).fold(0, u32::saturating_add),
            after_leave: self.left_at.map(|left_at| {
                (most(|probes| probes.latest.age).saturating_sub(timer.lag(left_at)), now - left_at.max(latest_at))
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::GroupName;

    #[test]
    fn times_are_given_in_the_leaders_ages() {
        let ms = Duration::from_millis;
        let first_group = GroupName::Address([239, 0, 0, 1].into());
        let mut witness = Witness::new(Order { trial: 7, kind: OrderKind::Join, first_group, groups: 1 });
        // The leader joined at 5,000 on this clock, and sends probe N at the age of N ms.
        let hear = |witness: &mut Witness, trial, age: u64| {
            let probe = TrialProbe { trial, group: 0, sequence: age as u32, age: ms(age), previous_age: ms(age - 1) };
            witness.hear(ms(5000 + age), probe)
        };
        witness.join = Some(Ok((ms(5098), ms(5100))));
        let firsts = [(6, 120), (7, 130), (7, 131), (7, 134)].map(|(trial, age)| hear(&mut witness, trial, age));
        assert_eq!(firsts, [false, true, false, false]);
        witness.advance(ms(5134), OrderKind::Leave);
        hear(&mut witness, 7, 135);
        let first = ReadyBounds { min: ms(129), max: ms(130) };
        let delivery = TrialDelivery { first, joined: ms(100), missed: 2, after_leave: Some((ms(1), ms(65))) };
        assert_eq!(witness.state(ms(5200), 1).delivery, Some(delivery));
    }
}
